"""A federation's settings. docs/configuration.md describes each key."""

import math
from collections.abc import Mapping
from contextlib import suppress
from functools import cached_property, reduce
from typing import TYPE_CHECKING, Annotated, Any, Literal, Self

from pydantic import AfterValidator, Field, create_model, model_validator

from fedkeel.methods import errors as method_errors
from fedkeel.methods.catalogue import KINDS
from fedkeel.methods.norms.base import Norm
from fedkeel.methods.norms.bn import Bn
from fedkeel.methods.norms.hbn import Hbn
from fedkeel.methods.objectives.base import Objective
from fedkeel.methods.objectives.combined import Combined, acts_on_server
from fedkeel.methods.objectives.plain import Plain
from fedkeel.methods.rules.base import Rule
from fedkeel.methods.updates import Averaging
from fedkeel.models import MODELS
from fedkeel.names import matches
from fedkeel.privacy import accounting, shares
from fedkeel.privacy.settings import Privacy
from fedkeel.settings.choices import choose, choose_objectives, one_of
from fedkeel.settings.evaluation import Evaluation
from fedkeel.settings.model import APP, TASKS, Model
from fedkeel.settings.presets import FOR_IMAGES, PRESETS, is_cifar, preset_for
from fedkeel.settings.privacy_checks import why_not_private
from fedkeel.settings.training import ADAMW_LR, Count, Training
from fedkeel.settings_base import Settings
from fedkeel.tensors.bundles import Layout
from fedkeel.tensors.class_counts import MAX_CLASSES as MAX_COUNTED_CLASSES
from fedkeel.tensors.manifest import DELTA, Entry, Manifest, Role
from fedkeel.tensors.packing import BLOCK, Packing

MAX_CLIENTS = 10_000  # That one run holds at a time.
MAX_DEVICES = 1_000_000
FINE_TUNING_LR_SCALE = 0.1
_REGRESSION_SHARE, _REGRESSION_LR_SCALE = 0.01, 0.3  # Measured in docs/results.md.
_RULES_FOR_HIGHER_LR = "fedavg", "muon"  # Those under which larger batches were tried.
_ASYNCHRONOUS_AVERAGE = 0.7
_FOLLOWING = {"momentum", "warm_start", "moments"}  # HBN's settings for moments in every round.
_NOISED_RULE = {"rule": "fedavgm", "fedavgm": {"momentum": 0.7}}
PARTITIONS = ("iid", "dirichlet", "shards", "folders")


def _with_defaults(tree: Any, defaults: dict[str, Any]) -> Any:
    """Returns a parsed file, with the values in `defaults` for the keys that it leaves out."""
    filled = dict(tree)
    for name, default in defaults.items():
        given = tree.get(name, default)
        are_tables = isinstance(default, dict) and isinstance(given, dict)
        filled[name] = _with_defaults(given, default) if are_tables else given
    return filled


def _with_value(table: Any, key: str, value: Any) -> Any:
    name, _, rest = key.partition(".")
    inner = _with_value(getattr(table, name), rest, value) if rest else value
    return table.model_copy(update={name: inner})


Clients = Annotated[int, Field(ge=1, le=MAX_CLIENTS)]
Positive = Annotated[float, Field(gt=0, le=10**9)]


class _Method(Settings):
    """The keys of [method] that choose the norm, the objective and the rule."""

    norm: Annotated[str, one_of(KINDS["norm"])] = "hbn"
    objective: Annotated[str, AfterValidator(choose_objectives)] = "plain"
    rule: Annotated[str, one_of(KINDS["rule"])] = "fedavg"  # But see `Recipe._default_rule`.

    @property
    def objectives(self) -> list[str]:
        return self.objective.split("+")

    @property
    def on_clients(self) -> list[str]:
        """The names of the norm and of each objective."""
        return [self.norm, *self.objectives]


if TYPE_CHECKING:
    Method = _Method
else:
    # Each method's own settings are a table under its name, as in [method.hbn].
    _tables = {
        name: (method, method()) for methods in KINDS.values() for name, method in methods.items()
    }
    Method = create_model("Method", __base__=_Method, **_tables)


class Round(Settings):
    """The [round] table: how many clients a round draws, and when it closes."""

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
    temper_stale: bool = True
    weighting: Annotated[str, one_of(("samples", "uniform"))] = "samples"

    @property
    def fewest(self) -> int:
        """The fewest updates that a round may close with: by default, 70% of `clients`."""
        if self.deterministic:
            return self.clients
        return self.quorum or math.ceil(self.clients * 7 / 10)

    @property
    def cohort(self) -> int:
        """The number of clients that a round draws, counting over-selection."""
        return math.ceil(round(self.clients * self.over_select, 6))

    @model_validator(mode="after")
    def _check_consistent(self) -> Self:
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


class Transfer(Settings):
    """The [transfer] table: how updates and models are packed for the network."""

    upload: Annotated[str, one_of(("exact", "float16", "int8", "int4", "top-k", "compact"))] = (
        "exact"
    )
    keep: float = Field(default=0.25, gt=0, lt=0.5)
    download: Annotated[str, one_of(("exact", "float16", "int8", "compact"))] = "exact"

    def _packing(self, form: str, compact: Packing) -> Packing | None:
        packings = {
            "float16": Packing("F16"),
            "int8": Packing("I8"),
            "int4": Packing("U8"),
            "top-k": Packing("I8", kept=math.ceil(self.keep * BLOCK)),
            "compact": compact,
        }
        return packings.get(form)

    @property
    def up(self) -> Packing | None:
        """The packing of uploads, or None if they are exact."""
        return self._packing(self.upload, compact=Packing("U8", is_rotated=True))

    @property
    def down(self) -> Packing | None:
        """The packing of downloads, or None if they are exact."""
        return self._packing(self.download, compact=Packing("I8", is_coarse=True))


class Serving(Settings):
    """The [serving] table: whether each client fits the federation's model to its own data."""

    personal: bool = False
    steps: int = Field(default=0, ge=0, le=10**9)

    @model_validator(mode="after")
    def _check_steps_are_personal(self) -> Self:
        if self.steps and not self.personal:
            raise ValueError("steps fine-tune each client's own model; add personal = true")
        return self


class Limits(Settings):
    """The [limits] table: how far one client may move a round's result."""

    weight_ratio: float = Field(default=20, ge=1)
    update_ratio: float = Field(default=20, ge=1)
    statistics_ratio: float = Field(default=20, ge=1, le=10**15)
    update_norm: Positive | None = None


class Simulation(Settings):
    """The [simulation] table: the data and the clients of a run on one machine."""

    data: str | None = None
    app: str | None = None
    clients: int = Field(default=100, ge=1, lt=MAX_CLIENTS)
    partition: Annotated[str, one_of(PARTITIONS)] = "dirichlet"
    concentration: float = Field(default=0.6, ge=0.001, le=10**9)
    shards: Count = 1
    holdout: float = Field(default=0, ge=0, lt=1)
    processes: int | None = Field(default=None, ge=1, le=256)


class Recipe(Settings):
    """The settings that clients are sent."""

    seed: int = Field(default=1, ge=0, lt=2**63)
    rounds: int = Field(default=100, ge=0, le=10**9)
    # No file sets this. A run is only a survey, or is still in the one that gives its schema.
    survey: Literal["only", "first"] | None = None
    model: Model
    method: Method = Field(default_factory=Method)
    training: Training = Field(default_factory=Training)
    round: Round = Field(default_factory=Round)
    transfer: Transfer = Field(default_factory=Transfer)
    serving: Serving = Field(default_factory=Serving)
    evaluation: Evaluation = Field(default_factory=Evaluation)
    privacy: Privacy = Field(default_factory=Privacy)

    @cached_property
    def chosen(self) -> dict[str, Any]:
        """The run's norm, objectives and rule, keyed by their names."""
        names = *self.method.on_clients, self.method.rule
        return {name: getattr(self.method, name).resolved(self.rounds) for name in names}

    @property
    def only_scores(self) -> bool:
        """If so, the model has the form of its methods' export, and no method acts on it."""
        return not (self.rounds or self.survey == "only" or self.training.fit_head)

    @property
    def norm(self) -> Norm:
        norm: Norm = Bn() if self.only_scores else self.chosen[self.method.norm]
        return norm

    @property
    def objective(self) -> Objective:
        return Plain() if self.only_scores else self.named_objective

    @property
    def named_objective(self) -> Objective:
        """The objective that the settings name, also in a run that only scores."""
        parts: tuple[Objective, ...] = tuple(self.chosen[name] for name in self.method.objectives)
        return Combined.model_construct(parts=parts) if len(parts) > 1 else parts[0]

    @property
    def client_methods(self) -> dict[str, Any]:
        """The [method] table without its rule: all that decides the form of a model."""
        tables = {
            name: self.chosen[name].model_dump(mode="json") for name in self.method.on_clients
        }
        return {"norm": self.method.norm, "objective": self.method.objective} | tables

    @property
    def rule(self) -> Rule:
        rule: Rule = self.chosen[self.method.rule]
        return rule

    @property
    def title(self) -> str:
        """A label such as "hbn+fedprox", which leaves out the default objective and rule."""
        if self.survey == "only" or self.model.is_trees:
            return "survey" if self.survey == "only" else self.model.name
        return "+".join(name for name in self.chosen if name not in ("plain", "fedavg"))

    @property
    def has_network(self) -> bool:
        """Whether devices build a PyTorch model."""
        return not (self.survey or self.model.is_trees)

    @property
    def asks_everyone(self) -> bool:
        """Whether every site takes part, and no cohort is drawn."""
        return not (self.has_network and self.rounds)

    @property
    def trains_personal_layers(self) -> bool:
        """Whether each client keeps some layers to itself, so that no one model serves all."""
        return self.norm.personal or self.objective.personal

    @property
    def personal(self) -> bool:
        """Whether each client ends with a model of its own."""
        return self.trains_personal_layers or self.serving.personal

    @property
    def may_fit_to_sites(self) -> bool:
        """Whether a site may fit the finished model to its data, with nothing set in [serving].

        Under a privacy level, that would put data with no noise into the site's model.
        """
        is_classifier = self.has_network and self.rounds and self.model.classes
        has_own_loss = "loss" in self.objective.overrides
        return bool(is_classifier) and not (self.personal or self.privacy.level or has_own_loss)

    @property
    def measures_first(self) -> bool:
        """Whether new layers' statistics are measured, with noise, before round 1."""
        return bool(self.privacy.level and isinstance(self.norm, Hbn) and self.norm.start_from_data)

    @property
    def correlates_noise(self) -> bool:
        """Only one party that adds all the noise can. A `noise` that is set stays as it is."""
        privacy = self.privacy
        return privacy.level == "client" and not (privacy.masking or privacy.noise)

    def fewest_in_sum(self, is_split: bool = True) -> int:
        """Returns the fewest members of a masked sum, which a robust rule splits into groups."""
        groups = self.rule.fewest_values if is_split and self.rule.centre else 1
        return shares.FEWEST_MEMBERS * groups

    @property
    def usual_lr(self) -> float:
        """The learning rate of round 1, for a model that is trained from scratch."""
        if self.training.lr is not None:
            return self.training.lr
        if self.training.optimiser == "adamw":
            return ADAMW_LR
        return float(f"{self.norm.lr * self.objective.lr_scale * self.rule.lr_scale:.6g}")

    @property
    def fine_tuning_lr(self) -> float:
        """The default rate of a pretrained model."""
        return float(f"{self.usual_lr * FINE_TUNING_LR_SCALE:.6g}")

    @property
    def lr(self) -> float:
        """The learning rate of round 1."""
        return self.usual_lr

    @property
    def lr_follows_model(self) -> bool:
        """Whether the rate depends on the app's model being pretrained, which only clients see."""
        return self.training.lr is None and self.training.scale_lr and self.model.name == APP

    def value_of(self, key: str) -> Any:
        """Returns the value of a key such as "training.lr"."""
        return reduce(getattr, key.split("."), self)

    def sets(self, key: str) -> bool:
        """Returns whether a key such as "training.lr" was given a value."""
        table, _, leaf = key.rpartition(".")
        return leaf in self.value_of(table).model_fields_set

    def _set_default(self, key: str, value: object) -> None:
        """The key stays unset, so it follows later keys, and a stored run keeps what it has."""
        table, name = key.split(".")
        vars(self)[table] = vars(self)[table].model_copy(update={name: value})
        vars(self)[table].model_fields_set.remove(name)

    def with_values(self, values: Mapping[str, Any]) -> Self:
        """Returns these settings with some keys, such as "training.lr", set to valid values."""
        changed = self
        for key, value in values.items():
            changed = _with_value(changed, key, value)
            vars(changed).pop("chosen", None)  # The copy has it cached.
        return changed

    @property
    def planned_privacy(self) -> Privacy:
        """The [privacy] table, with how many rounds each client is expected to train in."""
        if self.privacy.participations or not self.privacy.level:
            return self.privacy
        # One client on the roster may only evaluate.
        cohort, trainers = self.round.cohort, (self.round.roster or 0) - 1
        each = math.ceil(self.rounds * cohort / max(trainers, cohort))
        return self.privacy.model_copy(update={"participations": max(each, 1)})

    def costs(self, samples: int) -> accounting.Costs:
        """Returns what one update and one set of moments release, from a client of this size."""
        return accounting.costs(self, samples)

    def update_entries(self, manifest: Manifest, version: int) -> dict[str, Entry]:
        """Returns the tensors that an update to this version must hold."""
        return (
            DELTA.like(manifest.of(Role.TRAINED))
            | self.norm.sends(manifest, version)
            | self.objective.sends(manifest, version)
        )

    def update_layout(self, manifest: Manifest, version: int) -> Layout:
        """Returns the layout of an update as it is sent. Only changes to the model are packed."""
        entries, packing = self.update_entries(manifest, version), self.update_packing
        changes = {name for name in entries if packing and name.startswith(DELTA.key(""))}
        packed = packing.specs(entries[name] for name in changes) if packing else []
        return Layout(
            [*packed, *(own.spec for name, own in entries.items() if name not in changes)]
        )

    @property
    def update_packing(self) -> Packing | None:
        """An update that is held for a masked sum is exact. It is made compact as it is masked."""
        return None if self.privacy.masking else self.transfer.up

    @model_validator(mode="before")
    @classmethod
    def _default_norm_for_model(cls, tree: Any) -> Any:
        """Makes "bn", which changes no layer, the default for a model without batch norm."""
        with suppress(LookupError, TypeError, ValueError, AttributeError):  # Reported later.
            if not MODELS[choose(MODELS, tree["model"]["name"])].batch_norm:
                return _with_defaults(tree, {"method": {"norm": "bn"}})
        return tree

    @model_validator(mode="before")
    @classmethod
    def _defaults_for_level(cls, tree: Any) -> Any:
        """Has HBN normalise by its first statistics alone, and gives a planned noise a momentum.

        Noised moments are too rough to stand in for a batch's when the model is served. A
        momentum on the server lets the clip, and so each round's noise, be smaller.
        """
        with suppress(LookupError, TypeError, ValueError, AttributeError):  # Reported later.
            method, privacy = tree.get("method", {}), tree["privacy"]
            norm, level = choose(KINDS["norm"], method.get("norm", "hbn")), privacy["level"].strip()
            if isinstance(KINDS["norm"][norm](), Hbn):
                own = method.get(norm, {})
                follows = own.get("share", "global") != "global" or {*own} & _FOLLOWING
                defaults = {"share": "global", "local": "pass" if follows else "first"}
                method = _with_defaults(method, {norm: defaults})
            is_plain = choose_objectives(method.get("objective", "plain")) == "plain"
            if (
                level.lower() == "client"
                and is_plain
                and not (privacy.get("noise") or "rule" in method)
            ):
                method = _with_defaults(method, _NOISED_RULE)
            return tree | {"method": method}
        return tree

    @model_validator(mode="before")
    @classmethod
    def _default_share_for_regression(cls, tree: Any) -> Any:
        """Starts HBN with a small batch share, if the built-in model of tables is a regression.

        Taking a tiny batch's mean off its rows hides how large their values are.
        """
        with suppress(LookupError, TypeError, ValueError, AttributeError):  # Reported later.
            model, method = tree["model"], tree.get("method", {})
            is_regression = choose(TASKS, model["task"]) == "regression"
            is_hbn = choose(KINDS["norm"], method.get("norm", "hbn")) == "hbn"
            if is_regression and is_hbn and MODELS[choose(MODELS, model["name"])].tabular:
                small = {"hbn": {"first_share": _REGRESSION_SHARE}}
                return tree | {"method": _with_defaults(method, small)}
        return tree

    @model_validator(mode="after")
    def _default_rule(self) -> Self:
        """Makes Muon the rule of a network, apart from the cases that docs/methods.md lists."""
        model, method = self.model, self.method
        trains_network = self.rounds and self.survey != "only" and not model.is_trees
        is_of_table = model.built_in and model.built_in.tabular
        has_own_step = any(acts_on_server(type(getattr(method, n))) for n in method.objectives)
        is_decided = self.sets("method.rule") or self.privacy.level or has_own_step
        if trains_network and not (is_of_table or is_decided):
            self._set_default("method.rule", "muon")
        return self

    @model_validator(mode="after")
    def _check_methods_combine(self) -> Self:
        with method_errors.calling():
            conflicts = {name: method.conflict(self) for name, method in self.chosen.items()}
            centre, norm = self.rule.centre, self.norm
            # The server's core calls these hooks. Call them now, so a faulty one fails early.
            _ = norm.measures, norm.exchanges(0), norm.measures_average(1)
        for name, why in conflicts.items():
            if why and not self.only_scores:
                raise ValueError(f"{name} {why}")
        if self.transfer.upload == "top-k" and centre:
            raise ValueError(
                f"{self.method.rule} would take the zeros of top-k updates for the clients' "
                'opinion; use transfer.upload = "int8"'
            )
        if self.serving.steps and "loss" in self.objective.overrides:
            raise ValueError(
                f"serving.steps fine-tunes with the usual loss, and {self.method.objective} has "
                "its own; remove serving.steps"
            )
        self._check_training_fits()
        self._check_trees_fit()
        built_in = self.model.built_in
        if built_in and not built_in.batch_norm and self.method.norm != "bn":
            raise ValueError(
                f"{self.model.name} has no batch-norm layer for {self.method.norm} to replace; "
                'use method.norm = "bn", which leaves it as it is, or model.name = "resnet50"'
            )
        return self

    def _check_trees_fit(self) -> None:
        """Refuses the settings of a network for trees, on which they would have no effect."""
        method = self.method
        unused = {
            "method.norm": method.norm != "bn",
            "method.objective": method.objective != "plain",
            "method.rule": method.rule != "fedavg" and not self.privacy.level,
            "training.fit_head": self.training.fit_head,
            "training.class_weights": self.training.class_weights,
            "[transfer]": self.transfer.up or self.transfer.down,
            "serving.personal": self.serving.personal,
            "evaluation.average": self.evaluation.average,
            "round.in_flight": self.round.in_flight,
        }
        for key in (key for key in unused if unused[key] and self.model.is_trees):
            raise ValueError(f"{key} does not apply to trees; remove it, and see [model.settings]")

    def _check_training_fits(self) -> None:
        """Refuses [training] keys that the objective or the classes leave no room for."""
        training, objective, classes = self.training, self.method.objective, self.model.classes
        is_plain_sgd = training.optimiser == "sgd" and not training.rates
        if "optimiser" in self.objective.overrides and not is_plain_sgd:
            raise ValueError(
                f"{objective} needs SGD at one rate; remove training.optimiser and training.rates"
            )
        if "loss" in self.objective.overrides and training.changes_loss:
            raise ValueError(
                f"{objective} has its own loss; remove label_smoothing and class_weights"
            )
        if training.fit_head and ("loss" in self.objective.overrides or self.personal):
            raise ValueError("training.fit_head needs one plain head for all sites; remove it")
        if training.class_weights and classes and len(training.class_weights) != len(classes):
            raise ValueError(
                f"training.class_weights has {len(training.class_weights)} values; give one for "
                f"each of the {len(classes)} classes, in their order: {', '.join(classes[:20])}"
            )
        if self.model.is_regression and (training.changes_loss or self.evaluation.metrics):
            raise ValueError(
                "class_weights, label_smoothing and evaluation.metrics are for classes; remove "
                "them, since a regression reports rmse, mae and r2 by itself"
            )
        if self.model.is_regression and "loss" in self.objective.overrides:
            raise ValueError(f'{objective} has a loss for classes; use the objective "plain"')
        if self.evaluation.metrics and len(classes or ()) > MAX_COUNTED_CLASSES:
            raise ValueError(f"evaluation.metrics takes at most {MAX_COUNTED_CLASSES} classes")


class Config(Recipe):
    """All the settings of a federation's file: the recipe, and those that clients are not sent."""

    # The preset's name is never stored or sent; the settings that it fills in are.
    preset: Annotated[str, one_of(PRESETS)] | None = Field(default=None, exclude=True)
    sites: str | None = Field(default=None, min_length=1, max_length=1000)
    baselines: bool = False
    # What becomes of a submitted run's best model, if it is no worse than the promoted one.
    promotion: Literal["automatic", "manual"] | None = None
    limits: Limits = Field(default_factory=Limits)
    simulation: Simulation = Field(default_factory=Simulation)

    @model_validator(mode="before")
    @classmethod
    def _fill_from_preset(cls, tree: Any) -> Any:
        with suppress(LookupError, TypeError, ValueError, AttributeError):  # Reported later.
            return _with_defaults(tree, preset_for(choose(PRESETS, tree["preset"]), tree["model"]))
        return tree

    @model_validator(mode="before")
    @classmethod
    def _default_flip_for_cifar(cls, tree: Any) -> Any:
        with suppress(LookupError, TypeError, ValueError, AttributeError):  # Reported later.
            if is_cifar(tree["model"]["classes"]):
                return _with_defaults(tree, {"training": {"flip": True}})
        return tree

    @model_validator(mode="after")
    def _defaults_for_images(self) -> Self:
        """Gives a built-in model of images the defaults that were chosen for it under Muon.

        They are for training from scratch.
        """
        built_in = self.model.built_in
        if self.method.rule != "muon" or not built_in or built_in.tabular or self.model.weights:
            return self
        for key, (value, unless) in FOR_IMAGES.items():
            if not any(map(self.sets, (key, *unless))):
                self._set_default(key, value)
        return self

    @model_validator(mode="after")
    def _check_privacy(self) -> Self:
        if why := why_not_private(self):
            raise ValueError(why)
        if self.baselines and not self.rounds:
            raise ValueError("--baselines trains each site as long as the run, which has no rounds")
        privacy = self.privacy
        if privacy.level == "client" and privacy.epsilon and privacy.noise and self.has_network:
            costs = self.costs(1)
            least = [costs.update, *[costs.moments] * 2 * self.norm.measures]
            if (needed := accounting.epsilon(least, privacy.delta)) > privacy.epsilon:
                raise ValueError(
                    f"one round at this privacy.noise takes an epsilon of {needed:.3g}; raise "
                    "privacy.noise or privacy.epsilon"
                )
        return self

    def is_for(self, device: str) -> bool:
        """Returns whether a device's name matches `sites`."""
        return matches(self.sites, device)

    @property
    def fewest_updates(self) -> int:
        """The fewest clients with which a round can close."""
        return max(self.round.fewest, self.fewest_in_sum() if self.privacy.masking else 1)

    def longest_under_noise(self, adapted_clip: float) -> float:
        """Returns the shorter of an adaptive clip and `limits.update_norm`, or 0 for neither."""
        return min(filter(None, [adapted_clip, self.limits.update_norm]), default=0)

    @property
    def averaging(self) -> Averaging:
        """How the server combines clients' values under these limits and this rule."""
        is_uniform = self.round.weighting == "uniform"
        return Averaging(self.limits.weight_ratio, self.rule.centre, is_uniform)

    @property
    def average(self) -> float:
        """`evaluation.average`, or its default."""
        if self.tempers_stale_updates and "average" not in self.evaluation.model_fields_set:
            return _ASYNCHRONOUS_AVERAGE
        return self.evaluation.average

    @property
    def tempers_stale_updates(self) -> bool:
        """Whether the defaults are those for training in which most updates are stale."""
        return self.round.temper_stale and bool(self.round.in_flight)

    @property
    def starts_statistics_from_data(self) -> bool:
        """Whether `Norm.first_statistics` applies.

        It speeds learning up, which pays where steps are few or discounted. Long runs of
        synchronous rounds at a batch of 4 end lower with it.
        """
        if self.privacy.level:  # Noised moments are too rough for that.
            return False
        return self.tempers_stale_updates or self.training.batch_size > 4

    @property
    def lr(self) -> float:
        """The learning rate of round 1. The default depends on the model and the batch."""
        if self.training.lr is not None or not self.training.scale_lr:
            return self.usual_lr
        if self.model.weights:
            return self.fine_tuning_lr
        built_in = self.model.built_in
        if not (built_in and self.method.norm == "hbn" and self.training.optimiser == "sgd"):
            return self.usual_lr
        scale = _REGRESSION_LR_SCALE if built_in.tabular and self.model.is_regression else 1
        if self.method.objective == "plain" and self.method.rule in _RULES_FOR_HIGHER_LR:
            scale *= min(max(math.sqrt(self.training.batch_size / 4), 1), 2)
        return self.usual_lr if scale == 1 else float(f"{self.usual_lr * scale:.2g}")

    @property
    def lr_follows_model(self) -> bool:
        return super().lr_follows_model and not self.model.weights

    @property
    def known_lr(self) -> float | None:
        """The rate as it is sent and stored: None if clients are to choose it."""
        return None if self.lr_follows_model else self.lr

    def recipe_json(self) -> str:
        """Returns the recipe as clients are sent it."""
        recipe = self.with_values({"training.lr": self.known_lr, "privacy": self.planned_privacy})
        whole = "seed", "rounds", "survey", "training", "transfer", "serving", "privacy"
        return recipe.model_dump_json(
            include={
                **dict.fromkeys(whole, True),
                "method": {*KINDS, *self.chosen},
                "model": set(Model.model_fields) - {"weights"},
                "round": {"deterministic", "clients", "over_select"},
                "evaluation": {"metrics", "validation", *["every"] * bool(self.privacy.level)},
            }
        )
