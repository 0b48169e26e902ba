"""Finds the buffers that a task has changed, and chooses how the server is to combine each."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm

from fedkeel.errors import TaskError
from fedkeel.methods import buffers
from fedkeel.nn._arrays import as_tensor, to_array
from fedkeel.tensors.bundles import Array, Arrays
from fedkeel.tensors.manifest import Channel

_AVERAGES = {"running", "mean", "var", "std", "avg", "average", "ema"}
_STORES = {"queue", "bank"}
_COUNTERS = {"count", "counts", "counter", "step", "steps", "iter", "iters", "n", "num", "updates"}
_COUNTED = {*_STORES, "memory", "ring", "history", "buffer", "sum", "sums", "total", "totals"}
_EXTREMES = {"min_val": buffers.MIN, "max_val": buffers.MAX}


def same(one: Tensor, other: Tensor) -> bool:
    """Whether two tensors are equal, counting NaN as equal to itself."""
    return one.equal(other) or bool(((one == other) | (one.isnan() & other.isnan())).all())


def write_marks(tensors: Mapping[str, Tensor]) -> dict[str, tuple[Tensor, int]]:
    """Returns what shows later that a tensor was written to, even with the value that it had."""
    return {name: (tensor, tensor._version) for name, tensor in tensors.items()}


def changed_buffers(
    model: nn.Module, received: Arrays, marks: Mapping[str, tuple[Tensor, int]]
) -> dict[str, Array]:
    """Returns those of the marked tensors that the server must hear of, named for their channels.

    A pointer means something only beside the queue that it points into, and a count beside its sum.
    So if training writes such whole numbers, their layer's buffers go together, and unmixed.
    """
    state, layers = model.state_dict(keep_vars=True), dict(model.named_modules())
    # Batch norm's count of batches means nothing in a federation, whose norm pools its own way.
    counts = {id(m.num_batches_tracked) for m in layers.values() if isinstance(m, BatchNorm)}
    changed, written, indexed = set(), {}, set()
    for name, (marked, version) in marks.items():
        tensor = state[name]
        if id(tensor) in counts:
            continue
        before = as_tensor(received[name]).to(tensor.device)
        after = _checked(name, tensor, before)
        if not same(after, before):
            if (before.isfinite() & after.isnan()).any():
                raise TaskError(f"the buffer {name!r} has diverged; lower training.lr")
            changed.add(name)
        if name in changed or tensor is not marked or tensor._version != version:
            written[name] = after
            if _is_index(name, tensor, before, name in changed):
                indexed.add(name)
    together = {_layer_of(name) for name in indexed if _binds_its_layer(name, changed)}
    sent = {}
    for name, after in written.items():
        is_bound = _layer_of(name) in together
        channel = _channel(name, state[name], layers.get(_layer_of(name)), is_bound, indexed)
        if name in changed or (channel == buffers.WHOLE and is_bound):
            sent[channel.key(name)] = to_array(after)
    return sent


def _binds_its_layer(index: str, changed: set[str]) -> bool:
    """Whether the other buffers of its layer depend on an index. A count of steps stands alone."""
    beside = {w for name in changed if _layer_of(name) == _layer_of(index) for w in _words(name)}
    if _COUNTERS.intersection(_words(index)):
        return bool(_COUNTED & (beside - {*_words(index)}))
    return bool(beside)


def _checked(name: str, tensor: Tensor, before: Tensor) -> Tensor:
    if tensor.shape != before.shape:
        raise TaskError(
            f"training changes the shape of the buffer {name!r}; give it its full size at "
            "first, or register it with persistent=False if it is a cache"
        )
    return tensor.detach().to(before.dtype)


def _layer_of(name: str) -> str:
    return name.rpartition(".")[0]


def _words(name: str) -> list[str]:
    return name.rpartition(".")[2].lower().split("_")


def _is_mixable(name: str, tensor: Tensor) -> bool:
    """Whether a tensor is a weight, an average or an extreme, even if its values are whole."""
    is_named = _AVERAGES.intersection(_words(name)) or name.rpartition(".")[2] in _EXTREMES
    return isinstance(tensor, nn.Parameter) or bool(is_named)


def _is_index(name: str, tensor: Tensor, before: Tensor, has_changed: bool) -> bool:
    """Whether a buffer holds indices, counts or flags. Some models keep those as floats."""
    if not tensor.is_floating_point():
        return not tensor.is_complex()
    if _is_mixable(name, tensor) or not (has_changed or tensor.numel() == 1):
        return False
    return all(torch.equal(values, values.round()) for values in (before, tensor))


def _channel(
    name: str, tensor: Tensor, layer: nn.Module | None, is_bound: bool, indexed: set[str]
) -> Channel:
    # A quantisation observer keeps the extremes of its inputs, unless it keeps a moving average.
    extreme = _EXTREMES.get(name.rpartition(".")[2])
    if extreme and not hasattr(layer, "averaging_constant"):
        return extreme
    is_unmixed = name in indexed or _STORES.intersection(_words(name))
    if is_unmixed or (is_bound and not isinstance(tensor, nn.Parameter)):
        return buffers.WHOLE
    return buffers.MEAN
