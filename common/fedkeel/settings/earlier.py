"""What earlier releases gave the keys that a file left out.

A ledger stores every setting, and needs this only to tell such a value from one that a user chose.
A queued run and a sweep of format 1 stored only the keys that were set, and are migrated with it.
"""

from typing import Any

from fedkeel.settings.config import Config

_WORDS_OF_ERRORS = {
    *("loss", "error", "err", "nll", "perplexity", "ppl", "brier", "ece", "distance"),
    *("mae", "mse", "rmse", "mape", "wer", "cer", "fid", "hd95"),
}


def earlier_values(config: Config) -> dict[str, Any]:
    """Returns, by dotted key, the earlier default of each key that `config` leaves out."""
    values: dict[str, Any] = {
        "training.flip": True,
        "evaluation.validation": False,
        "model.frozen": "sent",
    }
    was_lowered = config.method.norm == "hbn" and config.training.optimiser == "sgd"
    if config.lr_follows_model or (config.model.weights and not was_lowered):
        values["training.lr"] = config.usual_lr
    return {key: value for key, value in values.items() if not config.sets(key)}


def with_earlier_keys(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns a ledger's or a result's settings, with the keys that Fedkeel 0.1 lacked."""
    settings = with_earlier_direction(settings)
    return settings | {
        "defaults": settings.get("defaults", 1),
        "model": {"frozen": "sent"} | settings["model"],
        "evaluation": {"validation": False} | settings.get("evaluation", {}),
    }


def with_earlier_direction(settings: dict[str, Any]) -> dict[str, Any]:
    """Returns stored settings with the direction that their `evaluation.best` was given."""
    table = settings.get("evaluation", {})
    if not table.get("best") or table.get("direction"):
        return settings
    is_error = _WORDS_OF_ERRORS.intersection(table["best"].lower().split("_"))
    return settings | {"evaluation": table | {"direction": "min" if is_error else "max"}}
