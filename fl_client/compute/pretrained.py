"""Tells whether the weights that an app's model is about to train have been trained before."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest import mock

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _NormBase

_MARK, _LOADED = "_fedkeel_pretrained", "_fedkeel_loaded"


@contextmanager
def noting_loads() -> Iterator[None]:
    """Notes on each layer which of its parameters come from a state dict or a saved model."""
    load_state, load_file = nn.Module._load_from_state_dict, torch.load

    def noting_state(layer: nn.Module, state: dict[str, Any], prefix: str, *others: Any) -> None:
        load_state(layer, state, prefix, *others)
        filled = {name for name in layer._parameters if prefix + name in state}
        vars(layer)[_LOADED] = filled.union(vars(layer).get(_LOADED, ()))

    def noting_file(*arguments: Any, **keywords: Any) -> Any:
        saved = load_file(*arguments, **keywords)
        for layer in saved.modules() if isinstance(saved, nn.Module) else ():
            vars(layer)[_LOADED] = set(layer._parameters)
        return saved

    with (
        mock.patch.object(nn.Module, "_load_from_state_dict", noting_state),
        mock.patch.object(torch, "load", noting_file),
    ):
        yield


def mark_if_pretrained(model: nn.Module) -> None:
    """Marks a stock model if most of what it trains was loaded, or a trained norm layer has learnt.

    A new head or adapter on a frozen base is trained from scratch, so such a model is not marked.
    """
    loaded = {
        layer._parameters.get(name)
        for layer in model.modules()
        for name in vars(layer).pop(_LOADED, ())
    }
    trained = [parameter for parameter in model.parameters() if parameter.requires_grad]
    is_loaded = 2 * sum(p.numel() for p in trained if p in loaded) > sum(map(Tensor.numel, trained))
    if is_loaded or any(map(_has_learnt, model.modules())):
        setattr(model, _MARK, True)


def looks_pretrained(model: nn.Module) -> bool:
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
