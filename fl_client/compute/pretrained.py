"""Tells whether the weights that an app's model is about to train have been trained before."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

_MARK = "_fedkeel_pretrained"


@contextmanager
def noting_loads() -> Iterator[set[nn.Parameter]]:
    """Yields a set, which gains each parameter that `load_state_dict` fills during the block."""
    loaded: set[nn.Parameter] = set()
    load = nn.Module._load_from_state_dict

    def noting(layer: nn.Module, state: dict[str, Any], prefix: str, *others: Any) -> None:
        load(layer, state, prefix, *others)
        loaded.update(p for n, p in layer.named_parameters(recurse=False) if prefix + n in state)

    with mock.patch.object(nn.Module, "_load_from_state_dict", noting):
        yield loaded


def mark_if_pretrained(model: nn.Module, loaded: set[nn.Parameter]) -> None:
    """Marks a stock model if most of what it trains was loaded, or a trained norm layer has learnt.

    A new head or adapter on a frozen base is trained from scratch, so such a model is not marked.
    """
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    is_loaded = 2 * sum(p.numel() for p in trained if p in loaded) > sum(map(Tensor.numel, trained))
    if is_loaded or any(map(_has_learnt, model.modules())):
        setattr(model, _MARK, True)


def is_pretrained(model: nn.Module) -> bool:
    return any(hasattr(layer, _MARK) for layer in model.modules())


def _has_learnt(layer: nn.Module) -> bool:
    """Whether this is a norm layer that trains, and that no longer has the values of a new one."""
    own = list(layer.parameters(recurse=False))
    is_norm = "Norm" in type(layer).__name__ and all(p.dim() == 1 for p in own)
    if not (is_norm and own and all(p.requires_grad for p in own)):
        return False
    if all(varies(parameter) for parameter in own):
        return True
    if not isinstance(layer, _NormBase) or layer.running_mean is None:
        return False
    # One batch is what it takes to give lazy layers their shapes.
    return bool(layer.running_mean.any() and layer.num_batches_tracked != 1)


def varies(tensor: Tensor) -> bool:
    """Whether a tensor holds more than one value."""
    return bool((tensor != tensor.flatten()[:1]).any())
