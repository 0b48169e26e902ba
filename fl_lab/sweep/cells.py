"""Identifies a sweep's cells by their settings and data, and stores their results."""

import hashlib
import json
from collections.abc import Sequence
from functools import reduce
from importlib.metadata import version
from operator import getitem
from pathlib import Path
from statistics import fmean
from typing import Any, NamedTuple

from fedkeel.errors import UserError
from fedkeel.privacy.settings import Privacy
from fedkeel.process.disk import reading_json, write_json
from fedkeel.protocol.tasks import ACCURACY
from fedkeel.settings.config import NEWEST_DEFAULTS, Config
from fedkeel.settings.config_file import from_stored
from fedkeel.settings.directions import direction_of
from fedkeel.settings.earlier import earlier_values
from fedkeel.settings.evaluation import Evaluation
from fedkeel.settings.model import ENCODING_KEYS
from fedkeel.settings.presets import is_cifar
from fl_lab.local.plan import Plan, make_plan
from fl_lab.results import history
from fl_lab.sweep.grid import Values, config_of
from fl_server.interface.local import committed_rounds, stored_settings
from fl_server.interface.stored import Criterion, Version, read_settings

FORMAT = 1
_SWEEP_FORMAT = 2
RESULTS, RUNS = "results", "runs"
TEST_LOSS = "test loss"
_SWEEP_FILE = "sweep.json"
# The settings that Fedkeel 0.1 lacked, each with the value that changes nothing. Keys name stored
# folders, so at that value a setting is left out of them.
_ADDED_SETTINGS: dict[str, Any] = {
    "defaults": 1,
    "limits.statistics_ratio": 20,
    "round.weighting": "samples",
    "serving": {"personal": False, "steps": 0},
    **{f"model.{key}": None for key in ENCODING_KEYS},
    **{f"model.{key}": None for key in ("task", "label_mean", "label_std")},
    "model.frozen": "sent",
    "evaluation.best": None,
    "evaluation.direction": None,
    "evaluation.metrics": [],
    "evaluation.validation": False,
    "privacy": Privacy().model_dump(mode="json"),
    "training.accumulate": 1,
    "training.class_weights": None,
    "training.compile": False,
    "training.label_smoothing": 0,
    "training.optimiser": "sgd",
    "training.rates": [],
    "training.schedule": "exponential",
    "training.step_decay": 0.1,
    "training.step_rounds": None,
    "training.warmup": 0,
}


class Cell(NamedTuple):
    """One run. Cells with the same key give the same result, so only one of them is run."""

    key: str
    config: Config
    data: str  # The digest of its data.


def settings_of(config: Config) -> dict[str, Any]:
    """Returns the settings as a result stores them."""
    settings = stored_settings(config)
    if config.model.label:  # Unset, a table's scaling comes from its data, not from a default.
        settings["model"] |= {"mean": config.model.mean, "std": config.model.std}
    if _leaves_first_share_to_the_model(config):
        del settings["method"][config.method.norm]["first_share"]
    return settings


def _leaves_first_share_to_the_model(config: Config) -> bool:
    """Whether HBN's first share is unset, and so depends on whether the model is pretrained."""
    norm = config.norm
    is_unset = hasattr(norm, "first_share") and "first_share" not in norm.model_fields_set
    return config.defaults >= 2 and is_unset


def key_of(settings: dict[str, Any], data: str) -> str:
    """Returns a cell's key: a digest of its settings and data.

    The settings pass through Config, so one that was added since a result was stored has its
    default.
    """
    config = from_stored(settings, "a result")
    identity = config.model_dump(exclude={"simulation": {"processes"}})
    if (best := config.evaluation.best) and config.evaluation.direction == direction_of(best):
        identity["evaluation"]["direction"] = None
    # The way that frozen tensors travel changes no result, and the data's digest has the splits.
    if config.model.frozen == "auto":
        identity["model"]["frozen"] = "sent"
    identity["evaluation"]["validation"] = bool(config.evaluation.validation)
    # The first pattern that matches wins, so their order counts. Sorting keys would lose it.
    identity["training"]["rates"] = [*config.training.rates.items()]
    for key, neutral in _ADDED_SETTINGS.items():
        *tables, leaf = key.split(".")
        table = reduce(getitem, tables, identity)
        if table[leaf] == neutral:
            del table[leaf]
    if _leaves_first_share_to_the_model(config):
        identity["method"][config.method.norm]["first_share"] = None
    return hashlib.sha256(json.dumps([identity, data], sort_keys=True).encode()).hexdigest()[:16]


def digest_of(plan: Plan) -> str:
    """Returns a digest of a plan's data.

    It includes the pixel range, so a result from only the high 8 bits of images is not reused.
    """
    digest, pixel_range = plan.digest(), plan.config.model.pixel_range
    if not pixel_range:
        return digest
    return hashlib.sha256(f"{digest}{pixel_range}".encode()).hexdigest()


class Cells:
    """Makes cells. It remembers each data folder's digest, so that it reads the folder once."""

    def __init__(self) -> None:
        self._digests: dict[str, str] = {}
        self._cifar: set[str] = set()

    def of(self, config: Config) -> Cell:
        simulation, model = config.simulation, config.model
        reading = model.model_dump(
            include={"task", "classes", "label", "features", "settings", *ENCODING_KEYS}
        )
        layout = simulation.partition == "folders", config.evaluation.validation
        source = repr((simulation.data, simulation.app, layout, reading))
        if source not in self._digests:
            self._digests[source] = digest_of(plan := make_plan(config))
            if is_cifar(plan.config.model.classes or ()):
                self._cifar.add(source)
        if source in self._cifar and not config.sets("training.flip"):
            config = config.with_values({"training.flip": True})  # As its run will find.
        data = self._digests[source]
        return Cell(key_of(settings_of(config), data), config, data)


class Result(NamedTuple):
    """What a finished cell has scored, as stored in `results/`."""

    settings: dict[str, Any]
    seed: int
    data: str
    versions: dict[str, str]
    measure: str  # The figure that ranks the run's versions.
    curve: list[tuple[int, float]]  # Each evaluation, with its round.
    weights: str  # The last round's digest.
    seconds: float  # The time spent in rounds.
    higher_is_better: bool | None = None  # None in results that only knew accuracy and loss.
    validation: Sequence[tuple[int, float]] = ()  # The same figure, under `evaluation.validation`.

    @property
    def sign(self) -> int:
        """1 if a higher score is better, and -1 if a lower one is."""
        if self.higher_is_better is None:
            return 1 if self.measure == ACCURACY else -1
        return 1 if self.higher_is_better else -1

    @property
    def for_choosing(self) -> "Result":
        """The same result, with the scores that a choice may rest on as its curve."""
        return self._replace(curve=list(self.validation)) if self.validation else self

    @property
    def best(self) -> float:
        """The score of the best round. Validation scores pick that round, if there are any."""
        scores = dict(self.curve)
        # Of equal rounds the latest wins, as on the server.
        ranked = [
            (self.sign * s, number) for number, s in self.for_choosing.curve if number in scores
        ]
        return scores[max(ranked)[1]]

    def late_mean(self, count: int) -> float:
        """Returns the mean of the last `count` scores, but of none in the run's first half."""
        second_half = self.curve[len(self.curve) // 2 :]
        return fmean(score for _, score in second_half[-count:])


def result_of(config: Config, data: str, folder: Path) -> Result:
    """Reads the result of the finished run in `folder`."""
    stored_history, rules = history.read(folder), config.evaluation
    rounds, scored = stored_history.versions, stored_history.comparable_with_best
    deciding = stored_history.best and stored_history.criterion.deciding(stored_history.best)
    if not deciding:
        if names := ", ".join(rounds[-1].metrics):
            raise UserError(f"there is no accuracy or loss; set evaluation.best to one of {names}")
        raise UserError("no round was evaluated; add test data, or set simulation.holdout")
    name, _ = deciding
    is_loss = name in ("loss", "test_loss")
    measure = TEST_LOSS if is_loss else name
    curve = _curve(scored, rules.model_copy(update={"best": name, "validation": False}))
    validation = _curve(scored, rules.model_copy(update={"best": name, "validation": True}))
    if not curve:  # There are validation samples alone.
        measure, curve = f"validation {'loss' if is_loss else name}", validation
    return Result(
        settings_of(config),
        config.seed,
        data,
        {package: version(package) for package in ("fedkeel", "torch")},
        measure,
        curve,
        rounds[-1].weights,
        round(sum(v.seconds for v in rounds), 1),
        rules.direction_of(name) == "max",
        validation,
    )


def _curve(versions: Sequence[Version], rules: Evaluation) -> list[tuple[int, float]]:
    """Returns the figure that would decide under these rules, for each version that has it."""
    criterion = Criterion(rules)
    return [(v.number, figure[1]) for v in versions if (figure := criterion.deciding(v))]


def store(out: Path, key: str, result: Result) -> None:
    write_json(out / RESULTS / f"{key}.json", FORMAT, result._asdict())


class Kept(NamedTuple):
    """The defaults that a sweep began with, which hold for all of its cells."""

    defaults: int = NEWEST_DEFAULTS
    earlier: bool = False  # It began with the values of `earlier_values`.

    def config_of(self, values: Values) -> Config:
        kept = {} if self.defaults == NEWEST_DEFAULTS else {"defaults": self.defaults}
        config = config_of(kept | values)
        return config.with_values(earlier_values(config)) if self.earlier else config

    def __str__(self) -> str:
        return f"defaults = {self.defaults}" + " as an earlier release had it" * self.earlier


def kept_defaults(out: Path) -> Kept:
    """Returns the defaults that the sweep in `out` began with.

    Call it before any cell runs, with the folder locked: it stores the answer for later.
    """
    path = out / _SWEEP_FILE
    if not path.exists():
        kept = Kept(1, earlier=True) if _begun_by_first_release(out) else Kept()
        write_json(path, _SWEEP_FORMAT, kept._asdict())
    complaint = "is damaged; restore it, or choose another --out"
    with reading_json(path, _SWEEP_FORMAT, complaint, older=[1]) as content:
        return Kept(content["defaults"], content["format"] == 1 or content["earlier"])


def _begun_by_first_release(out: Path) -> bool:
    """Returns whether Fedkeel 0.1, which stored no `defaults`, began the sweep in this folder.

    Results of several releases together were copied in, and say nothing of how the sweep began.
    """
    results = stored(out).values()
    if results and all("defaults" not in result.settings for result in results):
        return True
    servers = (out / RUNS).glob(f"*/{history.SERVER}")
    return any("defaults" not in read_settings(s) for s in servers if committed_rounds(s))


def stored(out: Path) -> dict[str, Result]:
    """Returns the results in a sweep's folder, by their cells' keys."""
    found = {}
    for path in (out / RESULTS).glob("[0-9a-f]" * 16 + ".json"):
        with reading_json(path, FORMAT, "is damaged; delete it, and run again") as content:
            result = Result(**{name: content[name] for name in Result._fields if name in content})
            found[key_of(result.settings, result.data)] = result
    return found
