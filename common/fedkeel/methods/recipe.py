"""What a method may read of a federation's settings.

The settings depend on the methods, since each method adds a table to them. So methods do not
import `fedkeel.settings`: they are typed against these protocols, which its `Recipe` satisfies.
docs/configuration.md describes each key.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, Protocol

from fedkeel.methods.updates import Centre

if TYPE_CHECKING:
    from torch import nn


class BuiltInModel(Protocol):
    @property
    def features(self) -> int:
        """How many features enter the model's head."""


class ModelTable(Protocol):
    name: str
    task: str | None
    classes: list[str] | None
    image_size: int
    pixel_range: list[int] | str | None
    stem: str
    label: str | None
    features: list[str] | None
    categories: dict[str, list[str]] | None
    missing: list[str] | None
    decimal: str | None
    mean: list[float] | None
    std: list[float] | None
    label_mean: float | None
    label_std: float | None
    weights: str | None
    frozen: str
    settings: dict[str, Any]

    @property
    def built_in(self) -> BuiltInModel | None:
        """The built-in model that `name` names, or None if an app builds the model."""

    @property
    def is_regression(self) -> bool:
        """Whether the target is a measurement, and not a class."""


class MethodTable(Protocol):
    norm: str
    objective: str
    rule: str


class TrainingTable(Protocol):
    batch_size: int
    pass_batch_size: int
    epochs: int | None
    steps: int | None
    lr: float | None
    lr_decay: float
    momentum: float
    weight_decay: float
    clip: float
    crop: int
    flip: bool
    precision: str
    cuda_graphs: bool
    compile: bool
    accumulate: int
    schedule: str
    warmup: int
    step_rounds: int | None
    step_decay: float
    rates: dict[str, float]
    optimiser: str
    label_smoothing: float
    class_weights: list[float] | None

    def lr_factor(self, version: int, rounds: int) -> float: ...


class RoundTable(Protocol):
    clients: int
    quorum: int | None
    deadline_s: float
    max_staleness: int
    deterministic: bool
    roster: int | None
    lease_s: float
    over_select: float
    barrier: bool
    in_flight: int | None
    weighting: str


class TransferTable(Protocol):
    upload: str
    keep: float
    download: str


class ChosenNorm(Protocol):
    """What other methods ask of the run's `Norm`."""

    def exchanges(self, version: int) -> bool: ...

    def freeze(self, model: nn.Module) -> None: ...


class ChosenObjective(Protocol):
    """What other methods ask of the run's `Objective`."""

    @property
    def replayable(self) -> bool: ...

    @property
    def trains_body_first(self) -> bool: ...


class ChosenRule(Protocol):
    """What other methods ask of the run's `Rule`."""

    @property
    def centre(self) -> Centre | None: ...

    @property
    def has_momentum(self) -> bool: ...


class RecipeView(Protocol):
    """The `recipe` that a method is handed: the tables of settings, and the chosen methods."""

    seed: int
    rounds: int

    @property
    def model(self) -> ModelTable: ...

    @property
    def method(self) -> MethodTable: ...

    @property
    def training(self) -> TrainingTable: ...

    @property
    def round(self) -> RoundTable: ...

    @property
    def transfer(self) -> TransferTable: ...

    @property
    def norm(self) -> ChosenNorm: ...

    @property
    def objective(self) -> ChosenObjective: ...

    @property
    def rule(self) -> ChosenRule: ...

    @property
    def lr(self) -> float:
        """The learning rate of round 1."""
