"""A model of a few numbers, so that the server can be tested without torch."""

import numpy as np

from fedkeel.protocol.tasks import TRAINING_LOSS, Kind, Result
from fedkeel.settings.config import Config
from fedkeel.tensors.bundles import Spec
from fedkeel.tensors.manifest import Entry, Manifest, Role
from fedkeel.tensors.moments import Moments, Statistics

_NORM_TENSORS = {
    "hbn": ["alpha", "global_mean", "global_var", "running_mean", "running_var"],
    "bn": ["running_mean", "running_var"],
    "fedtan": ["running_mean", "running_var"],
    "gn": [],
}


def config(norm="hbn", **settings):
    model = {"name": "simple-cnn", "classes": ["a", "b"]}
    method = settings.pop("method", {"norm": norm})
    if "level" not in settings.get("privacy", {}):
        method = {"rule": "fedavg"} | method  # Toy weights then add up by hand.
    return Config.model_validate({"model": model, "method": method, **settings})


def manifest(norm="hbn", width=2):
    entries = {"w": Entry(Spec("w", "F32", (width,)), Role.TRAINED)}
    for leaf in _NORM_TENSORS[norm]:
        role = Role.PERSONAL if leaf == "alpha" else Role.STATISTIC
        entries[f"n.{leaf}"] = Entry(Spec(f"n.{leaf}", "F32", (1,)), role, leaf.endswith("var"))
    return Manifest(entries, {"n": 1} if norm == "hbn" else {})


def first_weights(norm="hbn", width=2):
    shared = manifest(norm, width).first(from_file=False)
    return {name: np.full(e.spec.shape, e.variance, np.float32) for name, e in shared.items()}


def update(change, norm="hbn", width=2, mean=0.0, var=1.0):
    arrays = {"delta/w": np.full(width, change, np.float32)}
    if norm in ("bn", "fedtan"):
        arrays["running/n.running_mean"] = np.array([mean], np.float32)
        arrays["running/n.running_var"] = np.array([var], np.float32)
    return arrays


def statistics(samples=4, count=None, mean=0.0, squares=3.0, share=0.5):
    values = (np.array([value], np.float64) for value in (mean, squares, share))
    return Statistics(samples, {"n": Moments(samples if count is None else count, *values)})


def measured(own=None):
    return Result((own or statistics()).to_arrays())


def figures(task, loss):
    return {TRAINING_LOSS: loss} if task.kind == Kind.TRAINING else {}
