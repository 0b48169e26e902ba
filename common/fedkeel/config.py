"""A federation's settings. docs/configuration.md describes each key."""

import math
import unicodedata
from collections.abc import Iterable
from functools import partial
from typing import TYPE_CHECKING, Annotated, Self

from pydantic import AfterValidator, Field, create_model, field_validator, model_validator

from fedkeel.errors import nearest
from fedkeel.manifest import DELTA, Channel
from fedkeel.models import MODELS
from fedkeel.norms import NORMS
from fedkeel.norms.base import Norm
from fedkeel.objectives import OBJECTIVES
from fedkeel.objectives.base import Objective
from fedkeel.rules import RULES
from fedkeel.rules.base import Rule
from fedkeel.settings import Settings

MAX_CLIENTS = 10_000
PARTITIONS = ("iid", "dirichlet", "shards", "folders")


def class_key(name: str) -> str:
    """Class names that differ only in case or Unicode form are the same class."""
    return unicodedata.normalize("NFC", unicodedata.normalize("NFD", name.strip()).casefold())


def _choose(choices: Iterable[str], given: str) -> str:
    """The choice that `given` spells, whatever its case and hyphens."""
    squash = str.maketrans("", "", "-_ ")
    for choice in choices:
        if choice.translate(squash) == given.lower().translate(squash):
            return choice
    guess = nearest(given, choices)
    hint = f"did you mean {guess!r}? The choices are" if guess else "choose one of"
    raise ValueError(f"{given!r} is not known; {hint} {', '.join(choices)}")


def _one_of(choices: Iterable[str]) -> AfterValidator:
    return AfterValidator(partial(_choose, choices))


Count = Annotated[int, Field(ge=1, le=10**9)]
Clients = Annotated[int, Field(ge=1, le=MAX_CLIENTS)]
Positive = Annotated[float, Field(gt=0, le=10**9)]


class Model(Settings):
    name: Annotated[str, _one_of(MODELS)]
    classes: list[str] | None = Field(default=None, min_length=2, max_length=30_000)
    image_size: int = Field(default=32, ge=8, le=1024)
    mean: list[float] = Field(default=[0.4914, 0.4822, 0.4465], min_length=3, max_length=3)
    std: list[Positive] = Field(default=[0.2023, 0.1994, 0.2010], min_length=3, max_length=3)
    weights: str | None = None

    @field_validator("classes")
    @classmethod
    def _distinct(cls, classes: list[str] | None) -> list[str] | None:
        seen: dict[str, str] = {}
        for name in classes or ():
            key = class_key(name)
            if not key:
                raise ValueError("a class has an empty name; name it or remove it")
            if key in seen:
                raise ValueError(f"{seen[key]!r} and {name!r} are the same class; remove one")
            seen[key] = name
        return classes

    @model_validator(mode="after")
    def _fits(self) -> Self:
        size = MODELS[self.name].image_size
        if size not in (None, self.image_size):
            raise ValueError(f"{self.name} takes only image_size = {size}; remove that key")
        return self


class _Method(Settings):
    norm: Annotated[str, _one_of(NORMS)] = "hbn"
    objective: Annotated[str, _one_of(OBJECTIVES)] = "plain"
    rule: Annotated[str, _one_of(RULES)] = "fedavg"


if TYPE_CHECKING:
    Method = _Method
else:
    # Each method's own settings are a table under its name, as in [method.hbn].
    Method = create_model(
        "Method",
        __base__=_Method,
        **{name: (kind, kind()) for name, kind in (NORMS | OBJECTIVES | RULES).items()},
    )


class Training(Settings):
    batch_size: int = Field(default=4, ge=1, le=65_536)
    epochs: Count | None = None
    steps: Count | None = None
    lr: float | None = Field(default=None, ge=0, le=10**9)
    lr_decay: float = Field(default=0.998, gt=0, le=1)
    momentum: float = Field(default=0.9, ge=0, lt=1)
    weight_decay: float = Field(default=0, ge=0, le=1)
    clip: float = Field(default=10, ge=0)
    crop: int = Field(default=4, ge=0, le=256)
    flip: bool = True

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        # One epoch is the default, so it gives way to steps.
        if self.steps and (self.epochs or 1) > 1:
            raise ValueError("both epochs and steps are set; remove one")
        return self


class Round(Settings):
    clients: Clients = 10
    quorum: Clients | None = None
    deadline_s: Positive = 600
    max_staleness: int = Field(default=2, ge=0, le=1000)
    deterministic: bool = False
    roster: Clients | None = None
    lease_s: float = Field(default=20, ge=0.5, le=86_400)
    over_select: float = Field(default=1, ge=1, le=10)
    barrier: bool = False
    in_flight: Clients | None = None

    @property
    def fewest(self) -> int:
        """The quorum in force."""
        if self.deterministic:
            return self.clients
        return self.quorum or math.ceil(self.clients * 7 / 10)

    @property
    def cohort(self) -> int:
        return math.ceil(round(self.clients * self.over_select, 6))

    @model_validator(mode="after")
    def _consistent(self) -> Self:
        if self.quorum and self.quorum > self.clients:
            raise ValueError(
                f"quorum ({self.quorum}) is more than clients ({self.clients}); lower the quorum"
            )
        if self.deterministic and self.roster and self.roster < self.clients:
            raise ValueError(
                f"deterministic mode draws {self.clients} clients from a roster of "
                f"{self.roster}; raise the roster"
            )
        if self.deterministic and (self.in_flight or self.over_select > 1):
            raise ValueError("deterministic mode waits for all; remove in_flight and over_select")
        if self.in_flight and (self.barrier or self.over_select > 1):
            raise ValueError("with in_flight there is no cohort; remove barrier and over_select")
        return self


class Evaluation(Settings):
    every: int = Field(default=10, ge=0)


class Limits(Settings):
    weight_ratio: float = Field(default=20, ge=1)
    update_ratio: float = Field(default=20, ge=1)
    update_norm: Positive | None = None


class Simulation(Settings):
    data: str | None = None
    clients: int = Field(default=100, ge=1, lt=MAX_CLIENTS)
    partition: Annotated[str, _one_of(PARTITIONS)] = "dirichlet"
    concentration: float = Field(default=0.6, ge=0.001, le=10**9)
    shards: Count = 1
    processes: int | None = Field(default=None, ge=1, le=256)


class Recipe(Settings):
    """The settings that clients are sent."""

    seed: int = Field(default=1, ge=0, lt=2**63)
    rounds: Count = 100
    model: Model
    method: Method = Field(default_factory=Method)
    training: Training = Field(default_factory=Training)
    round: Round = Field(default_factory=Round)

    @property
    def norm(self) -> Norm:
        norm: Norm = getattr(self.method, self.method.norm)
        return norm

    @property
    def objective(self) -> Objective:
        objective: Objective = getattr(self.method, self.method.objective)
        return objective

    @property
    def rule(self) -> Rule:
        rule: Rule = getattr(self.method, self.method.rule)
        return rule

    @property
    def channels(self) -> tuple[Channel, ...]:
        return (DELTA, *self.norm.channels, *self.objective.channels)

    @property
    def lr(self) -> float:
        """The learning rate of round 1."""
        return self.norm.lr if self.training.lr is None else self.training.lr


class Config(Recipe):
    """A whole file."""

    evaluation: Evaluation = Field(default_factory=Evaluation)
    limits: Limits = Field(default_factory=Limits)
    simulation: Simulation = Field(default_factory=Simulation)

    def recipe_json(self) -> str:
        """Only what was set, so that a client fails on no key that the federation does not use."""
        return self.model_dump_json(
            exclude_unset=True,
            include={
                **dict.fromkeys(("seed", "rounds", "method", "training"), True),
                "model": set(Model.model_fields) - {"weights"},
                "round": {"deterministic"},
            },
        )
