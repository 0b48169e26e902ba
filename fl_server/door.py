"""Checks on all that clients send. What fails one never reaches a round."""

import math
import re
from collections.abc import Sequence

import numpy as np

from fedkeel.config import Config
from fedkeel.errors import invalid
from fedkeel.manifest import DELTA, MAX_MODEL_BYTES, Entry, Manifest, Role, layout_of
from fedkeel.moments import Statistics
from fedkeel.packing import unpacked
from fedkeel.tasks import ACCURACY, MAX_METRICS, MAX_NAME, METRIC_NAME, Score, is_client_name
from fedkeel.tensors import DTYPES, Array, Arrays, Layout, slices, sum_of_squares

MAX_SAMPLES = 10**9
MAX_TENSORS = 10_000
MAX_COUNT = 10**15
MAX_EXCHANGED, MAX_KEY = 65_536, 300
# Far above what training gives, and low enough that sums and squares stay finite in float32.
MAX_CHANGE = 1e6
MAX_VALUE = 1e15
MAX_VARIANCE = MAX_VALUE**2


def check_join(name: str, samples: int, test_samples: int) -> None:
    if not is_client_name(name):
        raise invalid(f"a client's name is printable text of 1 to {MAX_NAME} bytes")
    if max(samples, test_samples) > MAX_SAMPLES:
        raise invalid(f"a client holds at most {MAX_SAMPLES} samples")


def check_count(what: str, found: int, expected: int) -> None:
    """Before a message is unpacked, which takes time. A near miss gets a better error later."""
    if found > 2 * expected + 1000:
        raise invalid(f"{found} {what} are far more than are expected")


def check_manifest(manifest: Manifest, config: Config) -> None:
    """For the first manifest, which all later ones must equal."""
    if not manifest.names(Role.TRAINED):
        raise invalid("the model has no trained tensor")
    if layout_of(manifest.entries).size > MAX_MODEL_BYTES or len(manifest.entries) > MAX_TENSORS:
        raise invalid(f"a model is at most {MAX_MODEL_BYTES >> 30} GiB, in {MAX_TENSORS} tensors")
    for name in (*manifest.entries, *manifest.aliases):
        if not name.isprintable() or "/" in name or name == "__metadata__":
            raise invalid(f"{name!r:.200} cannot name a tensor")
    if strays := {*manifest.aliases.values()} - manifest.entries.keys():
        raise invalid(f"{min(strays)!r:.200} has another name, but is not in the model")
    for name, (spec, role, _) in manifest.entries.items():
        if role is not Role.CONSTANT and DTYPES[spec.dtype].kind != "f":
            raise invalid(f"{name!r:.200} is {role}, so it must hold floating-point numbers")
    if not all(map(config.norm.layer_statistics, manifest.layers)):
        raise invalid(f"the measured layers do not fit the norm {config.method.norm}")
    for layer, channels in manifest.layers.items():
        for name in config.norm.layer_statistics(layer):
            entry = manifest.entries.get(name)
            if not entry or entry.role is not Role.STATISTIC or entry.spec.shape != (channels,):
                raise invalid(f"the statistic {name!r:.200} of {channels} channels is missing")


def check_layout(layout: Layout, expected: Layout) -> None:
    if difference := expected.difference(layout):
        raise invalid(f"tensor {difference}")


def check_loss(loss: float) -> None:
    if not abs(loss) <= MAX_VALUE:
        raise invalid(f"the loss is {loss}")


def _check_range(name: str, values: Array, low: float, high: float) -> None:
    if values.size:
        least, most = float(values.min()), float(values.max())  # NaN if any value is.
        if not math.isfinite(least) or not math.isfinite(most):
            raise invalid(f"{name} is not finite")
        if least < low or most > high:
            worst = least if least < low else most
            raise invalid(f"{name} holds {worst:g}, which is outside {low:g} to {high:g}")


def check_update(arrays: Arrays, entries: dict[str, Entry], config: Config) -> float:
    """Returns the length of the change that an update makes to the trained tensors."""
    squares, arrays = 0.0, unpacked(arrays, entries)
    for name, entry in entries.items():
        for values in slices(arrays, name):
            if name.startswith(DELTA.key("")):
                part = sum_of_squares(values)
                if not part <= MAX_CHANGE**2:  # Otherwise every value is in range.
                    _check_range(repr(name), values, -MAX_CHANGE, MAX_CHANGE)
                squares += part
            elif entry.variance:
                _check_range(repr(name), values, 0, MAX_VARIANCE)
            else:
                _check_range(repr(name), values, -MAX_VALUE, MAX_VALUE)
    if why := config.norm.objection(arrays) or config.objective.objection(arrays):
        raise invalid(why)
    return math.sqrt(squares)


def check_exchange(key: str, values: Sequence[float]) -> Array:
    if len(key) > MAX_KEY or len(values) > MAX_EXCHANGED:
        raise invalid(f"an exchange takes {MAX_EXCHANGED} values, under a key of {MAX_KEY}")
    array = np.array(values, np.float64)
    _check_range(repr(key), array, -math.inf, math.inf)
    # Not refused: one client's large mean makes every honest client's variance larger still.
    return array.clip(-MAX_VALUE, MAX_VALUE)


def check_statistics(statistics: Statistics, manifest: Manifest, held: int) -> None:
    if not 1 <= statistics.samples <= held:
        raise invalid(f"{statistics.samples} samples were measured, of {held} held")
    if strays := statistics.layers.keys() - manifest.layers.keys():
        raise invalid(f"layer {min(strays)!r:.200} is not expected")
    for name, layer in statistics.layers.items():
        channels = manifest.layers[name]
        if any(v.shape != (channels,) for v in (layer.mean, layer.centred_squares, layer.share)):
            raise invalid(f"layer {name!r} must have {channels} values in each field")
        if not statistics.samples <= layer.count <= MAX_COUNT:
            raise invalid(f"layer {name!r} has a count of {layer.count}")
        _check_range(f"the mean of {name!r}", layer.mean, -MAX_VALUE, MAX_VALUE)
        _check_range(f"the variance of {name!r}", layer.variance, 0, MAX_VARIANCE)
        _check_range(f"the share of {name!r}", layer.share, 0, 1)


def check_score(score: Score, held: int) -> None:
    correct = score.totals.get(ACCURACY, 0)
    if not (1 <= score.samples <= held and 0 <= correct <= score.samples):
        raise invalid(f"{correct:g} correct of {score.samples} scored, with {held} held")
    if len(score.totals) > MAX_METRICS:
        raise invalid(f"a score has at most {MAX_METRICS} metrics")
    for name, total in score.totals.items():
        if not (re.fullmatch(METRIC_NAME, name) and abs(total) <= MAX_VALUE * score.samples):
            raise invalid(f"the metric {name!r:.80} is {total}, or has no valid name")
    check_loss(score.loss)
