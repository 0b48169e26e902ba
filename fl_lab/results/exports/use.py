"""`fedkeel predict` and `evaluate`."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple, TextIO

import numpy as np

from fedkeel.aggregators.scores import metrics_of
from fedkeel.app import App
from fedkeel.errors import UserError
from fedkeel.exports import SAFETENSORS, check_app, config_of, form_of
from fedkeel.protocol.tasks import TEST
from fedkeel.settings.config import Config
from fedkeel.tensors.bundles import Array
from fedkeel.tensors.class_counts import ClassCounts
from fedkeel.trees.gradients import logits
from fl_client.interface import running
from fl_client.interface.data import Data, read_unlabelled
from fl_lab.results import tables
from fl_lab.results.exports import forms, inputs
from fl_server.interface.stored import Scores

_MOST_COLUMNS = 1000


class Predictions(NamedTuple):
    names: list[str]  # Of the samples.
    values: Array  # The model's outputs.
    classes: list[str] | None  # If the outputs are their scores.
    label: str | None  # If the one output is that column's value.


def evaluate(path: Path, root: Path, app: App) -> Scores:
    """Scores an export as a client would, with the metrics that its run listed."""
    if app.step or app.evaluate:
        _check_is_module(path)
    model, about = forms.load(path, app)
    config = config_of(about)
    check_app(about, app, *forms.INPUT_PARTS, "loss", "step", "evaluate")
    if about.get("own_loss") and not app.loss:
        raise UserError("this model computes its own loss, which only a .safetensors file keeps")
    samples = inputs.labelled(root, config, app)
    if config.model.is_trees:
        from fl_client.interface import trees

        score = trees.score(config, model(samples), samples)
    else:
        from fl_client.interface import models

        score = models.score(model, config, app, samples)
    counts = ClassCounts.from_arrays(score.class_counts, TEST)
    return Scores(
        samples=score.samples,
        loss=score.loss,
        metrics=metrics_of(score, config),
        confusion=[] if counts.confusion is None else counts.confusion.tolist(),
    )


def _check_is_module(path: Path) -> None:
    if form_of(path) != SAFETENSORS:
        raise UserError("an app's step and evaluate need the model itself; use a .safetensors file")


def predict(path: Path, root: Path, app: App) -> Predictions:
    model, about = forms.load(path, app)
    config = config_of(about)
    check_app(about, app, *forms.INPUT_PARTS)
    parts = set(about.get("app", ()))
    if {"train", "evaluate"} <= parts and parts.isdisjoint({"step", "unpack"}):
        check_app(about, app, "train", "evaluate")  # They may prepare the inputs.
        _check_is_module(path)
    samples, names = read_unlabelled(root, config, app)
    values = _outputs(model, config, app, samples)
    classes = config.model.classes
    one_score_per_class = values.shape[1:] == (len(classes or ()),)
    has_own_loss = "loss" in about.get("app", ())  # Then the outputs may mean anything.
    classes = classes if one_score_per_class and not has_own_loss else None
    is_measurement = config.model.is_regression and values.size == len(values)
    return Predictions(names, values, classes, config.model.label if is_measurement else None)


def _outputs(model: Any, config: Config, app: App, samples: Data) -> Array:
    if config.model.is_trees:
        margins = model(samples)
        return np.array((margins if config.model.is_regression else logits(margins)).T, np.float32)
    import torch

    from fedkeel.nn._arrays import to_array
    from fl_client.interface import models

    outputs = models.outputs(model, app, inputs.in_order(samples, config))
    if outputs.dtype in (torch.float16, torch.bfloat16):
        outputs = outputs.float()
    with running("the model"):
        return to_array(outputs)


def write_predictions(file: TextIO, predictions: Predictions) -> None:
    """Writes CSV: each sample's likeliest class, its predicted value, or all of its outputs."""
    names, values, classes, label = predictions
    rows = _class_rows(names, values, classes) if classes else _output_rows(names, values, label)
    tables.write_csv(file, rows)


def _class_rows(names: list[str], scores: Array, classes: list[str]) -> Iterator[tables.Row]:
    weights = np.exp(scores - scores.max(1, keepdims=True))
    probabilities = weights / weights.sum(1, keepdims=True)
    for name, row in zip(names, probabilities, strict=True):
        yield {"sample": name, "class": classes[row.argmax()], "probability": f"{row.max():.4f}"}


def _output_rows(names: list[str], values: Array, label: str | None) -> Iterator[tables.Row]:
    width = math.prod(values.shape[1:])
    if width > _MOST_COLUMNS:
        raise UserError(f"each output has {width} values; save them with --out FILE.npy")
    headings = [f"predicted {label}"] if label else [f"output{index}" for index in range(width)]
    for name, row in zip(names, values.reshape(len(names), width), strict=True):
        yield {"sample": name, **dict(zip(headings, row, strict=True))}
