"""Validates all that clients send. What fails a check never reaches a round."""

import math
from collections.abc import Container, Iterator, Sequence
from contextlib import contextmanager

import numpy as np
import structlog

from fedkeel.errors import Refusal, invalid
from fedkeel.methods import buffers
from fedkeel.protocol import wire
from fedkeel.protocol.tasks import MAX_NAME, is_client_name
from fedkeel.settings import privacy_checks
from fedkeel.settings.config import Config
from fedkeel.tensors.blobs import DamagedBlob
from fedkeel.tensors.bundles import FLOATS, Array, Arrays, Layout, slices, sum_of_squares
from fedkeel.tensors.manifest import (
    DELTA,
    MAX_MODEL_BYTES,
    Entry,
    Manifest,
    Role,
    layout_of,
    tensor_digest,
)
from fedkeel.tensors.moments import Statistics
from fedkeel.tensors.packing import unpacked

log = structlog.get_logger()

MAX_SAMPLES = 10**9
MAX_TENSORS = 10_000
MAX_LISTING_BYTES = 3 << 20  # The names and shapes of a bundle must fit one message.
MAX_COUNT = 10**15
MAX_EXCHANGED, MAX_KEY = 65_536, 300
# Far above what training gives, and low enough that sums and squares stay finite in float32.
MAX_CHANGE = 1e6
MAX_VALUE = 1e15
MAX_VARIANCE = MAX_VALUE**2


def check_join(name: str, *samples: int) -> None:
    if not is_client_name(name):
        raise invalid(f"a client's name is printable text of 1 to {MAX_NAME} bytes")
    if max(samples) > MAX_SAMPLES:
        raise invalid(f"a client holds at most {MAX_SAMPLES} samples")


def check_count(what: str, found: int, expected: int) -> None:
    """Refuses a message with far too many items, before time is spent on unpacking it.

    A count that is only a little wrong passes, and gets a more exact error later.
    """
    if found > 2 * expected + 1000:
        raise invalid(f"{found} {what} are far more than are expected")


def check_manifest(manifest: Manifest, config: Config) -> None:
    """Validates the first client's manifest. All later ones must equal it."""
    if len(manifest.local) > 64:
        raise invalid("the digest of the frozen weights is too long")
    constants = set(manifest.names(Role.CONSTANT))
    if any(name not in constants or len(d) > 64 for name, d in manifest.built.items()):
        raise invalid("a tensor that is built is not a constant, or its digest is too long")
    if manifest.built and config.model.frozen != "auto":
        raise invalid(f"under model.frozen = {config.model.frozen!r} no tensor is left as built")
    if not manifest.names(Role.TRAINED):
        raise invalid("the model has no trained tensor")
    if layout_of(manifest.entries).size > MAX_MODEL_BYTES or len(manifest.entries) > MAX_TENSORS:
        raise invalid(f"a model is at most {MAX_MODEL_BYTES >> 30} GiB, in {MAX_TENSORS} tensors")
    for name in (*manifest.entries, *manifest.aliases):
        if not name.isprintable() or "/" in name or name == "__metadata__":
            raise invalid(f"{name!r:.200} cannot name a tensor")
    if unknown := {*manifest.aliases.values()} - manifest.entries.keys():
        raise invalid(f"{min(unknown)!r:.200} has another name, but is not in the model")
    for name, (spec, role, _) in manifest.entries.items():
        if role is not Role.CONSTANT and spec.dtype not in FLOATS:
            raise invalid(f"{name!r:.200} is {role}, so it must hold floating-point numbers")
    if not all(map(config.norm.layer_statistics, manifest.layers)):
        raise invalid(f"the measured layers do not fit the norm {config.method.norm}")
    for layer, channels in manifest.layers.items():
        for name in config.norm.layer_statistics(layer):
            entry = manifest.entries.get(name)
            if not entry or entry.role is not Role.STATISTIC or entry.spec.shape != (channels,):
                raise invalid(f"the statistic {name!r:.200} of {channels} channels is missing")
    for name in (config.method.norm, config.method.objective) if config.privacy.level else ():
        if privacy_checks.extra_channels(config.chosen[name], manifest, config.rounds):
            raise invalid(privacy_checks.sends_more(name))
    _check_listings(manifest, config)


def _check_listings(manifest: Manifest, config: Config) -> None:
    """Refuses a model whose tensors' names and shapes would not fit one message."""
    every_buffer = {buffers.MEAN.key(name) for name in manifest.names(Role.CONSTANT)}
    _, update = expected_update(every_buffer, manifest, config, 0)
    down = config.transfer.down
    model = Layout(
        spec
        for entry in manifest.entries.values()
        for spec in (down.specs(entry) if down else [entry.spec])
    )
    messages = (
        wire.manifest_message(manifest),
        wire.bundle_message(update, ""),
        wire.bundle_message(model, ""),
    )
    if max(message.ByteSize() for message in messages) > MAX_LISTING_BYTES:
        raise invalid(
            f"the names of the model's tensors take over {MAX_LISTING_BYTES >> 20} MiB; "
            "give its modules shorter names"
        )


@contextmanager
def _refusing_on_method_error() -> Iterator[None]:
    """Turns an error in an installed method into a refusal, so that the server goes on."""
    try:
        yield
    except (Refusal, OSError, MemoryError, DamagedBlob):
        raise
    except (Exception, SystemExit) as error:
        log.exception("a method failed on the server")
        raise invalid(
            f"the server's method raised {type(error).__name__}: {error!s:.200}"
        ) from None


def expected_update(
    offered: Container[str], manifest: Manifest, config: Config, version: int
) -> tuple[dict[str, Entry], Layout]:
    """Returns the entries and layout of an update, with those buffers that it offers."""
    changed = {} if config.privacy.level else buffers.entries_in(offered, manifest)
    with _refusing_on_method_error():
        entries = config.update_entries(manifest, version)
        specs = config.update_layout(manifest, version).specs.values()
    return entries | changed, Layout([*specs, *(entry.spec for entry in changed.values())])


def expected_statistics(offered: Container[str], manifest: Manifest) -> Layout:
    """Returns the layout of uploaded moments, for those layers that they offer."""
    reached = {name: width for name, width in manifest.layers.items() if f"count/{name}" in offered}
    return Statistics.layout(reached)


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


def _check_values(name: str, values: Array, entry: Entry) -> None:
    low, high = (0, MAX_VARIANCE) if entry.variance else (-MAX_VALUE, MAX_VALUE)
    _check_range(repr(name), values, low, high)


def check_first_weights(arrays: Arrays, entries: dict[str, Entry]) -> None:
    """Validates all but the constants, which may hold an attention mask's minus infinity."""
    for name, entry in entries.items():
        if entry.role is not Role.CONSTANT:
            for values in slices(arrays, name):
                _check_values(name, values, entry)


def check_built(arrays: Arrays, manifest: Manifest) -> None:
    """Validates frozen tensors that a client supplies."""
    for name in arrays:
        if tensor_digest(arrays[name]) != manifest.built.get(name):
            raise invalid(f"{name!r} is not the frozen tensor that the run began with")


def check_update(arrays: Arrays, entries: dict[str, Entry], config: Config) -> float:
    """Validates an update's values, and returns the length of its change to trained tensors."""
    arrays = unpacked(arrays, entries)
    squares = 0.0
    for name, entry in entries.items():
        for values in slices(arrays, name):
            if name.startswith(DELTA.key("")):
                part = sum_of_squares(values)
                if not part <= MAX_CHANGE**2:  # Otherwise every value is in range.
                    _check_range(repr(name), values, -MAX_CHANGE, MAX_CHANGE)
                squares += part
            elif not buffers.is_buffer(name):
                _check_values(name, values, entry)
            elif name.endswith("running_var"):  # Other buffers may be partly infinite by design.
                _check_values(name, values, entry._replace(variance=True))
    with _refusing_on_method_error():
        if why := config.norm.objection(arrays) or config.objective.objection(arrays):
            raise invalid(str(why))
    return math.sqrt(squares)


def check_exchange(key: str, values: Sequence[float]) -> Array:
    """Validates a client's part of an exchange, and returns its values."""
    if len(key) > MAX_KEY or len(values) > MAX_EXCHANGED:
        raise invalid(f"an exchange takes {MAX_EXCHANGED} values, under a key of {MAX_KEY}")
    array = np.array(values, np.float64)
    _check_range(repr(key), array, -math.inf, math.inf)
    # Not refused: one client's large mean makes every honest client's variance larger still.
    return array.clip(-MAX_VALUE, MAX_VALUE)


def check_statistics(statistics: Statistics, manifest: Manifest, held: int) -> None:
    """Validates a client's moments. `held` is its number of training samples."""
    if not 1 <= statistics.samples <= held:
        raise invalid(f"{statistics.samples} samples were measured, of {held} held")
    if unknown := statistics.layers.keys() - manifest.layers.keys():
        raise invalid(f"layer {min(unknown)!r:.200} is not expected")
    for name, layer in statistics.layers.items():
        channels = manifest.layers[name]
        if any(v.shape != (channels,) for v in (layer.mean, layer.centred_squares, layer.share)):
            raise invalid(f"layer {name!r} must have {channels} values in each field")
        if not 1 <= layer.count <= MAX_COUNT:
            raise invalid(f"layer {name!r} has a count of {layer.count}")
        _check_range(f"the mean of {name!r}", layer.mean, -MAX_VALUE, MAX_VALUE)
        _check_range(f"the variance of {name!r}", layer.variance, 0, MAX_VARIANCE)
        _check_range(f"the share of {name!r}", layer.share, 0, 1)
