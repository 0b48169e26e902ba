"""Turns the settings that earlier releases stored into today's.

They had a key `defaults`, which chose between two sets of defaults, and some other defaults have
changed since. Ordinary settings now say all of that.
"""

from typing import Any

from fedkeel.settings.config import Config
from fedkeel.settings.presets import PRESETS

_WORDS_OF_ERRORS = {
    *("loss", "error", "err", "nll", "perplexity", "ppl", "brier", "ece", "distance"),
    *("mae", "mse", "rmse", "mape", "wer", "cer", "fid", "hd95"),
}
_CHANGED_SINCE = {
    "method.rule": "fedavg",
    "round.weighting": "samples",
    "training.schedule": "exponential",
    "training.crop": 4,
    "training.flip": True,
    "evaluation.validation": False,
    "model.frozen": "sent",
    "privacy.clip": 1.0,
}
_DEFAULTS_1 = {
    "training.scale_lr": False,
    "round.temper_stale": False,
    **{f"method.{norm}.first_share": 0.5 for norm in ("hbn", "fedwon-hbn")},
    **{f"method.{norm}.start_from_data": False for norm in ("hbn", "fedwon-hbn")},
}
CHANGED_KEYS = (*_CHANGED_SINCE, *_DEFAULTS_1)
# What `preset = "accurate"` stood for.
_ACCURATE = {
    "method.norm": "fedwon-hbn",
    "method.objective": "fedacg",
    **{key: value for key, value in _DEFAULTS_1.items() if key != "training.scale_lr"},
    "training.lr": 0.003,
    "training.flip": True,
    "evaluation.average": 0.9,
}
# What `preset = "asynchronous"` gave a run with `model.weights` too.
_STANDARDISING = {"method.norm": "fedwon-hbn", "training.lr": 0.003}


def is_earlier(settings: dict[str, Any]) -> bool:
    """Returns whether an earlier release stored these settings."""
    return "scale_lr" not in settings.get("training", {})


def with_earlier_defaults(config: Config, defaults: int) -> Config:
    """Returns the settings with what an earlier release gave the keys that they leave out."""
    values: dict[str, Any] = dict(_CHANGED_SINCE)
    was_lowered = config.method.norm == "hbn" and config.training.optimiser == "sgd"
    if defaults == 1:
        values |= _DEFAULTS_1
    elif not (was_lowered if config.model.weights else config.model.built_in):
        values["training.scale_lr"] = False
    return config.with_values({key: value for key, value in values.items() if not config.sets(key)})


def with_earlier_preset(values: dict[str, Any]) -> dict[str, Any]:
    """Returns a file's dotted keys, with its preset spelt out if that has changed."""
    preset = str(values.get("preset")).strip().lower()
    if preset == "asynchronous":
        return _STANDARDISING | values
    if preset != "accurate":
        return values
    return _ACCURATE | {key: value for key, value in values.items() if key != "preset"}


def kept_of_preset(stored: Config, config: Config) -> list[str]:
    """Returns the keys that differ only because the run began under its preset's earlier form."""
    if config.preset == "asynchronous" and stored.method.norm == "fedwon-hbn":
        return [key for key in _STANDARDISING if not config.sets(key)]
    if config.preset != "accurate" or stored.method.rule == "muon":
        return []
    now = {
        f"{table}.{name}": value
        for table in ("round", "training")
        for name, value in PRESETS["accurate"][table].items()
    }
    from_preset = [key for key in now.keys() - _ACCURATE if config.value_of(key) == now[key]]
    return sorted([*from_preset, *(key for key in _ACCURATE if not config.sets(key))])


def with_earlier_direction(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns stored settings with the direction that their `evaluation.best` was given."""
    table = settings.get("evaluation", {})
    if not table.get("best") or table.get("direction"):
        return settings
    is_error = _WORDS_OF_ERRORS.intersection(table["best"].lower().split("_"))
    return settings | {"evaluation": table | {"direction": "min" if is_error else "max"}}
