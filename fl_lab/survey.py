"""Reading local data before a run, and taking from it what the federation's file leaves out."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from fedkeel.app import App
from fedkeel.config import Config
from fedkeel.config_file import validate
from fedkeel.errors import UserError
from fl_client import data
from fl_client.data import rows
from fl_client.data.base import Splits
from fl_client.data.decoding import Pictures
from fl_client.data.groups import Found, class_names

_MOST_CLASSES_GUESSED = 1000  # In a table's label column.


def survey(config: Config, app: App, places: Sequence[Path]) -> tuple[Config, dict[Path, Splits]]:
    pictures = Pictures(config.model.image_size)
    if app.data:
        return config, {place: data.read(place, config, app, pictures) for place in places}
    model = config.model
    if model.label and not model.features:
        config = _with(config, places, features=rows.other_columns(places[0], model.label))
    found = {place: data.find(place, config.model) for place in places}
    if not model.classes:
        config = _with(config, places, classes=_classes(found, tabular=bool(model.label)))
    values = [item for each in found.values() for group in each.train for item in group.items]
    if model.label and values and not (model.mean or model.std):
        mean, std = np.mean(values, 0, float), np.std(values, 0, float)
        config = _with(config, places, mean=_short(mean), std=_short(np.where(std > 0, std, 1)))
    return config, {place: data.labelled(each, config, pictures) for place, each in found.items()}


def _with(config: Config, places: Sequence[Path], **model: Any) -> Config:
    tree = config.model_dump(exclude_unset=True)
    tree["model"] |= model
    return validate(tree, f"with the data in {places[0]}")


def _short(values: Any) -> list[float]:
    return [float(f"{value:.6g}") for value in values]


def _classes(found: dict[Path, Found], tabular: bool) -> list[str]:
    place = next(iter(found))
    classes = class_names(group for each in found.values() for group in each.train)
    if not classes:
        raise UserError(f"{place} holds no training images or rows; put them in train/")
    if len(classes) == 1:
        cure = (
            "check model.label" if tabular else "name the folder that holds train/ or the classes"
        )
        raise UserError(f"{place} holds only the class {classes[0]!r}; {cure}")
    if tabular and len(classes) > _MOST_CLASSES_GUESSED:
        raise UserError(
            f"model.label has {len(classes)} different values in {place}, so it looks like a "
            "measurement; regression needs an app, or list model.classes"
        )
    return classes
