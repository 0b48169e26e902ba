"""A run's settings as text: to compare runs, and as the fields of a form."""

import json
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from fedkeel.settings.config import Config
from fedkeel.settings.config_file import validate
from fl_server.interface.local import stored_settings

# What a form always shows, with what each means.
USUAL = {
    "model.name": "mlp, trees, simple-cnn, one of torchvision's, or app",
    "model.label": "For a table, the column to predict",
    "rounds": "0 only scores the starting model",
    "round.clients": "Devices in each round",
    "training.lr": "The learning rate",
    "training.batch_size": "",
    "method.norm": "hbn, bn, gn and others",
    "privacy.masking": "true unless it is set to false",
    "privacy.level": "client or record, for differential privacy",
    "privacy.epsilon": "Each device's budget in this run",
}
_OF_FLAGS = "survey", "sites", "baselines", "promotion", "simulation"
_USERS_TABLES = "rates", "categories"  # Their keys are no settings.


def _leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for key, value in tree.items():
        if isinstance(value, dict) and key not in _USERS_TABLES:
            yield from _leaves(value, f"{prefix}{key}.")
        elif value not in (None, {}):
            yield prefix + key, value


def _toml(value: Any) -> str:
    if isinstance(value, dict):
        return "{" + ", ".join(f"{_toml(key)} = {_toml(own)}" for key, own in value.items()) + "}"
    return json.dumps(value, ensure_ascii=False, default=str)


def as_texts(tree: Mapping[str, Any]) -> dict[str, str]:
    """Returns each value by its dotted key, as `--set` would take it."""
    return {key: own if isinstance(own, str) else _toml(own) for key, own in _leaves(tree)}


def _resolved(config: Config) -> dict[str, Any]:
    return stored_settings(config.with_values({"model.weights": None}))


def flat(config: Config) -> dict[str, str]:
    return as_texts(_resolved(config))


def differing(runs: Sequence[Mapping[str, str]], are_shared: bool = False) -> list[str]:
    """Returns the keys whose values differ. With `are_shared`, only those that all runs have."""
    keys = dict.fromkeys(key for run in runs for key in run)
    values = {key: {run.get(key) for run in runs} for key in keys}
    return [key for key, own in values.items() if len(own) > 1 and not (are_shared and None in own)]


def _for_a_file(tree: Mapping[str, Any], is_top: bool = True) -> dict[str, Any]:
    return {
        key: _for_a_file(value, False) if isinstance(value, dict) else value
        for key, value in tree.items()
        if value is not None and not (is_top and key in _OF_FLAGS)
    }


def to_repeat(config: Config) -> dict[str, Any]:
    """Returns a file that gives a run's settings again, with few keys if those are enough."""
    config = config.with_values({"model.weights": None})
    few = _for_a_file(config.model_dump(mode="json", exclude_defaults=True))
    few.setdefault("privacy", {})["masking"] = config.privacy.masking  # A server's default differs.
    few.setdefault("method", {})["rule"] = config.method.rule  # Its default follows other keys.
    whole = _for_a_file(_resolved(config))
    return few if _for_a_file(_resolved(validate(few, "the earlier run"))) == whole else whole


def without(tree: Mapping[str, Any], keys: Sequence[str], prefix: str = "") -> dict[str, Any]:
    return {
        key: without(value, keys, f"{prefix}{key}.") if isinstance(value, dict) else value
        for key, value in tree.items()
        if prefix + key not in keys
    }


class Field(NamedTuple):
    key: str
    value: str
    hint: str


def fields(tree: Mapping[str, Any], typed: Mapping[str, str]) -> list[Field]:
    values = dict.fromkeys(USUAL, "") | as_texts(tree)
    return [Field(key, typed.get(key, own), USUAL.get(key, "")) for key, own in values.items()]


def blamed(error: str, keys: Sequence[str]) -> str | None:
    """Returns the key that an error is about: the first that it names, perhaps by its last part."""
    table, _, text = error.partition(": ")
    named: list[str] = re.findall(r"[\w.-]*\w", error)
    named += [f"{table}.{word}" for word in re.findall(r"\w+", text)]
    return next((key for key in named if key in keys), None)
