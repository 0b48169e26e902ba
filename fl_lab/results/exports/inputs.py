"""Reads the data that an export is scored, run or traced on."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fedkeel.app import App
from fedkeel.batch import Batch
from fedkeel.settings.config import Config
from fl_client.interface.data import Data, read_labelled, read_unlabelled

_EXAMPLE_SAMPLES = 24


def labelled(root: Path, config: Config, app: App) -> Data:
    """Returns the test split or, if there is none, all the samples."""
    train, test, validation = read_labelled(root, config, app)
    return (test or validation or train).checked()


def in_order(samples: Data, config: Config) -> Iterator[Batch]:
    return samples.batches(np.arange(len(samples)), config.training.pass_batch_size, None)


def examples(root: Path, config: Config, app: App) -> list[Batch]:
    """Returns batches to trace a model with, and to try it on. They differ in size.

    None holds one sample alone, which would fix the batch size.
    """
    data = read_unlabelled(root, config, app).data
    spread = np.linspace(0, len(data) - 1, _EXAMPLE_SAMPLES).astype(np.int64)
    return [*data.batches(spread, 2, None), *data.batches(spread[::5], _EXAMPLE_SAMPLES, None)]
