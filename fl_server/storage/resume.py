"""Decides whether the run in a state folder may resume under the given settings."""

import hashlib
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import structlog

from fedkeel.errors import UserError
from fedkeel.methods.catalogue import KINDS
from fedkeel.settings.config import Config
from fedkeel.settings.config_file import from_stored
from fedkeel.settings.earlier import CHANGED_KEYS, is_earlier, kept_of_preset
from fedkeel.settings.model import HIGH_BYTE
from fedkeel.settings.schema import SURVEYED_KEYS, after_survey, with_keys
from fl_server.programs.survey import SCHEMA
from fl_server.storage.ledger import Ledger
from fl_server.store import store_of

log = structlog.get_logger()

# Keys that a restart may change. They affect no stored model.
_FREE = (
    "rounds",
    "evaluation.",
    "limits.",
    "round.",
    "simulation.data",
    "simulation.app",
    "simulation.processes",
)
_NEVER_FREE = ("round.deterministic", "round.barrier", "evaluation.validation")
# In deterministic mode these decide the weights too.
_DECISIVE = ("round.clients", "round.weighting", "limits.")
# The defaults that a privacy level fills in, as they were and as they are.
_OF_A_LEVEL = {
    "method.rule": ("fedavg", "fedavgm"),
    **{f"method.{norm}.local": ("pass", "first") for norm in ("hbn", "fedwon-hbn")},
}
# Changes to these keys are reported first, since the defaults of other keys follow from them.
_CAUSES = {f"method.{kind}" for kind in KINDS}


def resolved_settings(config: Config) -> dict[str, Any]:
    """Returns the settings with every default filled in, and no paths.

    The rate of an app's model stays unset, since it depends on whether that is pretrained.
    """
    settings = config.model_dump(mode="json")
    settings["training"] |= {"lr": config.known_lr, "epochs": config.training.epochs or 1}
    settings["evaluation"] |= {"average": config.average}
    if best := config.evaluation.best:
        settings["evaluation"]["direction"] = config.evaluation.direction_of(best)
    settings["privacy"] = config.planned_privacy.model_dump(mode="json")
    settings["simulation"] |= {"data": None, "app": None}
    settings["model"]["weights"] = None
    settings["model"] |= dict(zip(("mean", "std"), config.model.scaling, strict=True))
    settings["method"] = {kind: settings["method"][kind] for kind in KINDS} | {
        name: method.model_dump(mode="json") for name, method in config.chosen.items()
    }
    return settings


def stored_settings(config: Config) -> dict[str, Any]:
    """Returns the settings as the ledger keeps them. `model.weights` is its file's SHA-256."""
    settings = resolved_settings(config)
    if config.model.weights:
        with open(config.model.weights, "rb") as file:
            digest = hashlib.file_digest(file, "sha256").hexdigest()
        settings["model"]["weights"] = f"sha256:{digest}"
    return settings


def _flat(tree: dict[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        # The keys of these two are the user's own, and may come and go.
        if key == "rates":  # The first pattern that matches wins, so their order counts.
            yield prefix + key, [*value.items()]
        elif isinstance(value, dict) and key not in ("settings", "categories"):
            yield from _flat(value, f"{prefix}{key}.")
        else:
            yield prefix + key, value


def check_unused(folder: Path) -> None:
    """Refuses a folder with no ledger that holds blobs, a local run or a client's state."""
    store = store_of(folder)
    if store.blobs.digests():
        raise UserError(
            f"{store.blobs.place} holds models, but {store.place} is missing or empty; "
            "restore that file, or use a new folder"
        )
    if store_of(folder / "server").exists():
        raise UserError(f"the server's state is in {folder / 'server'}; give that as --state")
    if (folder / "journal.json").exists():
        raise UserError(f"{folder} holds a client's state; give the server a folder of its own")


def began_with(settings: dict[str, Any], source: str) -> Config:
    """Returns the settings that a ledger holds."""
    config = from_stored(settings, source)
    has_half = getattr(config.norm, "first_share", None) == 0.5
    if is_earlier(settings) and settings.get("defaults") == 2 and has_half:
        # That release stored this value for an unset share too.
        return config.with_values({f"method.{config.method.norm}.first_share": None})
    return config


def with_stored_defaults(folder: Path, config: Config) -> Config:
    """Returns the settings with the defaults that the folder's run began with."""
    with Ledger.reading(store_of(folder)) as ledger:
        if ledger is None:
            return config
        stored = began_with(ledger.settings(), str(folder))
    keys = *CHANGED_KEYS, "privacy.participations"
    left_out = [key for key in keys if not config.sets(key)] + kept_of_preset(stored, config)
    for key, (then, now) in _OF_A_LEVEL.items() if stored.privacy.level else ():
        left_out += [key] if (stored.value_of(key), config.value_of(key)) == (then, now) else []
    kept = {k: stored.value_of(k) for k in left_out if stored.value_of(k) != config.value_of(k)}
    if kept:
        log.info("this run keeps the settings that it began with", kept=kept)
    if not config.sets("privacy.masking"):
        kept["privacy.masking"] = stored.privacy.masking
    return config.with_values(kept)


def with_surveyed(folder: Path, config: Config) -> Config:
    """Returns settings that are to begin with a survey, completed by it if it has taken place."""
    with Ledger.reading(store_of(folder)) as ledger:
        if ledger is None or config.survey != "first":
            return config
        found, settings = ledger.run().findings.get(SCHEMA), ledger.settings()
    if settings.get("survey"):
        return after_survey(config, found) if found else config
    stored = began_with(settings, str(folder))
    taken = {key: stored.value_of(key) for key in SURVEYED_KEYS if not config.sets(key)}
    taken = {key: value for key, value in taken.items() if value is not None}
    return with_keys(config, taken | {"survey": None}, f"with the schema of {folder}")


def _spells_out(key: str, value: Any) -> bool:
    """Whether a value only states what a run without that key has been doing."""
    leaf = key.rpartition(".")[2]
    return leaf == "classes" or (leaf, value) == ("pixel_range", HIGH_BYTE)


def check_resume(folder: Path, config: Config) -> None:
    """Raises a UserError unless a run can start or resume in the folder. Nothing is written."""
    with Ledger.reading(store_of(folder)) as ledger:
        if ledger is None:
            check_unused(folder)
            return
        run, joined, stored = ledger.run(), bool(ledger.clients()), ledger.settings()
    if stored.get("survey"):  # It has learnt nothing yet that other settings could spoil.
        return
    if joined and (stored["rounds"] == 0) != (config.rounds == 0):
        raise UserError(
            f"{folder} holds a run with rounds = {stored['rounds']}, and a run either trains or "
            "only scores; use another folder"
        )
    # Through Config, so that a key added since the ledger was made has its default.
    before = dict(_flat(began_with(stored, str(folder)).model_dump(mode="json")))
    as_written = before | dict(_flat(stored))
    fixed = _NEVER_FREE + (_DECISIVE if config.round.deterministic and run.started else ())
    now = sorted(_flat(stored_settings(config)), key=lambda item: item[0] not in _CAUSES)
    for key, value in now:
        free = key.startswith(_FREE) and not key.startswith(fixed)
        free |= key == "model.weights" and run.version < 0
        free |= before[key] is None and _spells_out(key, value)
        if value not in (before[key], as_written[key]) and not free:
            place = store_of(folder).place
            afresh = "use a new folder" if joined else f"delete {place}, since nobody has joined"
            raise UserError(
                f"{folder} holds another federation: its {key} is {before[key]!r:.120}, "
                f"not {value!r:.120}; restore that setting to resume, or {afresh}"
            )
    if config.rounds < run.version:
        raise UserError(
            f"{folder} has already committed round {run.version}; "
            f"set rounds to at least {run.version}, or use a new folder"
        )
