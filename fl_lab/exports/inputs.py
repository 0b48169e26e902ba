"""The data that an export is used on."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedkeel.app import App
from fedkeel.batch import Batch
from fedkeel.config import Config
from fedkeel.errors import UserError
from fedkeel.tables import Table
from fl_client import data
from fl_client.data import folders, rows
from fl_client.data.base import Data
from fl_client.data.decoding import Pictures
from fl_client.data.images import Images


class Unlabelled(NamedTuple):
    data: Data
    names: list[str]  # Of each sample: its file, or its line.


def labelled(root: Path, config: Config, app: App) -> Data:
    """The test split or, if there is none, everything."""
    train, test = data.read(root, config, app, Pictures(config.model.image_size))
    return (test or train).checked()


def unlabelled(root: Path, config: Config, app: App) -> Unlabelled:
    """Every image at any depth, every row, or what the app gives."""
    model = config.model
    if app.data:
        own = labelled(root, config, app)
        return Unlabelled(own, [str(index) for index in range(len(own))])
    if model.label:
        features = model.features or ()
        files = sorted(file for split in rows.table_files(root) for file in split)
        tables = [Table.read(file, next(iter(features))) for file in files]
        values = [row for table in tables for row in table.numbers(features)]
        names = [f"{table.path}:{row.line}" for table in tables for row in table.rows]
        if not names:
            raise UserError(f"{root} has no rows below its header; add some")
        return Unlabelled(rows.Rows.of(values, [0] * len(values), model), names)
    folders.check_exists(root)
    paths = folders.images_below(root) if root.is_dir() else [str(root)]
    if not paths:
        raise UserError(f"{root} holds no images; check the path")
    images = Images.of(paths, [0] * len(paths), config, Pictures(model.image_size)).checked()
    return Unlabelled(images, [str(item) for item in images.items])


def in_order(samples: Data, config: Config) -> Iterator[Batch]:
    return samples.batches(np.arange(len(samples)), config.training.pass_batch_size, None)


def example(root: Path | None, config: Config, app: App) -> Any:
    """Inputs to trace a model with. A batch of one would fix that size."""
    if root is None:
        return None
    return next(unlabelled(root, config, app).data.batches(np.zeros(2, np.int64), 2, None)).inputs
