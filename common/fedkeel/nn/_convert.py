"""Swapping a model's batch-norm layers for others."""

from collections.abc import Callable
from typing import TypeVar, cast

import torch
from torch import nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm

from fedkeel.nn._layer import HybridBatchNorm

Model = TypeVar("Model", bound=nn.Module)

_STOCK = (nn.BatchNorm1d, nn.BatchNorm2d, nn.BatchNorm3d, nn.SyncBatchNorm)


def convert(model: Model) -> Model:
    """Replace every batch-norm layer of `model` by a `HybridBatchNorm`, and return the model.

    In eval mode it predicts what it did before. Make the optimiser afterwards, so that it gets
    the hybrid factors. A layer that cannot be converted is named in a ValueError, and the model
    is then left as it was.
    """
    return swap_batch_norms(model, _hybrid)


def swap_batch_norms(model: Model, make: Callable[[BatchNorm], nn.Module]) -> Model:
    """Replace each batch-norm layer by `make(layer)`. A layer that is shared stays shared."""
    places = [
        (name, module)
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, BatchNorm)
    ]
    swaps: dict[nn.Module, nn.Module] = {}
    for name, layer in places:
        try:
            if type(layer) not in _STOCK:
                # A subclass may do more, such as an activation, which a swap would drop.
                raise ValueError(f"{type(layer).__name__} is not one of PyTorch's stock layers")
            swaps[layer] = make(layer).train(layer.training)
        except ValueError as error:
            raise ValueError(f"cannot convert layer {name!r}: {error}") from None
    for name, layer in places:
        if not name:
            return cast(Model, swaps[layer])
        model.set_submodule(name, swaps[layer])
    return model


@torch.no_grad()
def _hybrid(old: BatchNorm) -> HybridBatchNorm:
    mean, variance = old.running_mean, old.running_var
    if mean is None or variance is None:
        raise ValueError("it keeps no running statistics, so its predictions would change")
    new = HybridBatchNorm(old.num_features, old.eps, device=mean.device, dtype=mean.dtype)
    new.weight, new.bias = old.weight, old.bias
    new.global_mean.copy_(mean)
    new.running_mean.copy_(mean)
    new.global_var.copy_(variance)
    new.running_var.copy_(variance)
    return new
