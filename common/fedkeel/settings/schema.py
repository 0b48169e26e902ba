"""A model's schema: the settings that say how samples become numbers, and where they come from."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from fedkeel.errors import UserError
from fedkeel.privacy.shares import FEWEST_MEMBERS
from fedkeel.settings.config import Config, Round
from fedkeel.settings.config_file import put, validate
from fedkeel.settings.model import ENCODING_KEYS, Model

SCHEMA_KEYS = (
    *("task", "classes", "features", "mean", "std", "label_mean", "label_std"),
    *ENCODING_KEYS,
)
SURVEYED_KEYS = (*(f"model.{key}" for key in SCHEMA_KEYS), "round.clients", "round.roster")


def why_incomplete(model: Model) -> str | None:
    """Says which key a server lacks, if no survey is to give it."""
    is_open = model.classes is None and not model.is_regression
    if is_open and (model.built_in or (model.label and not model.features)):
        return 'the class list is missing; add classes = ["cat", "dog"] under [model]'
    if model.is_table and model.features is None:
        return 'the columns are not listed; add features = ["age", "dose"] under [model]'
    if model.is_table and not (model.mean and model.std):
        return "the features have no scale; add a mean and a std for each under [model]"
    if model.built_in and model.is_regression and None in (model.label_mean, model.label_std):
        return "the label has no scale; add label_mean and label_std under [model]"
    return None


def with_keys(config: Config, values: Mapping[str, Any], source: str) -> Config:
    """Sets dotted keys as the file would, so that the defaults which depend on them follow."""
    tree = config.model_dump(exclude_unset=True)
    for key, value in values.items():
        put(tree, key, value)
    return validate(tree, source)


def for_a_server(config: Config) -> Config:
    """Returns a new run's settings, which begin with a survey if they lack a schema."""
    level = config.privacy.level
    why = why_incomplete(config.model)
    if level and (why or (config.survey and not (config.model.classes or config.model.label_std))):
        raise UserError(
            "under privacy.level the schema must be in the file, with values that are public: "
            + (why or "add classes under [model]")
        )
    if why and not config.survey:
        config = config.with_values({"survey": "first"})
    return with_roster(config) if config.survey != "first" else config


def with_roster(config: Config) -> Config:
    """Has a run that asks every site wait for as many as the file names in `round.clients`."""
    if config.asks_everyone and config.sets("round.clients") and not config.round.roster:
        return config.with_values({"round.roster": config.round.clients})
    return config


def with_cohort(config: Config, devices: int) -> Config:
    """Lowers a cohort that the file leaves out to the number of devices that can train."""
    if config.sets("round.clients"):
        return config
    fewest = max(config.fewest_in_sum() if config.privacy.masking else 1, config.round.quorum or 1)
    clients = min(Round().clients, max(devices or FEWEST_MEMBERS, fewest))
    return config.with_values({"round.clients": clients})


def after_survey(config: Config, found: Mapping[str, Any]) -> Config:
    """Returns the settings that a run trains with, given what its survey found."""
    values = {f"model.{key}": value for key, value in found["model"].items()}
    config = with_keys(config, values | {"survey": None}, "with the fleet's data")
    return with_cohort(with_roster(config), found["trainers"])


def with_schema_of(config: Config, trained: Config, source: str) -> Config:
    """Fills in the keys that the file leaves out from the settings that weights were trained with.

    If those weights are only to be scored, or are trees, any other value is refused.
    The first also keep their methods, which decide the form that they have.
    """
    values = {f"model.{key}": getattr(trained.model, key) for key in SCHEMA_KEYS}
    if config.only_scores or config.model.is_trees:
        values |= {
            f"model.{key}": getattr(trained.model, key) for key in ("name", "image_size", "stem")
        }
        for key, value in values.items():
            if config.sets(key) and value is not None and config.value_of(key) != value:
                raise UserError(
                    f"{source} was trained with another {key}, {value!r:.200}; remove that key"
                )
    left_out = {k: v for k, v in values.items() if v is not None and not config.sets(k)}
    if config.only_scores:
        left_out |= {"method": trained.client_methods}
        left_out |= (
            {} if config.sets("model.settings") else {"model.settings": trained.model.settings}
        )
    return with_keys(config, left_out, f"with the schema of {source}")


def line_of(model: Model) -> str:
    """Returns a digest that is the same for two models if one can take the other's place."""
    inputs = model.features if model.is_table else model.image_size
    task = [model.name, model.is_regression, model.label, model.classes, inputs]
    return hashlib.sha256(json.dumps(task).encode()).hexdigest()[:16]
