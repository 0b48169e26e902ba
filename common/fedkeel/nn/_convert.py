"""Swapping a model's batch-norm layers for others."""

import warnings
from collections.abc import Callable
from typing import TypeVar, cast

import torch
from torch import Tensor, nn
from torch.nn.modules.batchnorm import _BatchNorm as BatchNorm

from fedkeel.nn._layer import HybridBatchNorm
from fedkeel.nn._teachers import all_batch_norms, teachers

Model = TypeVar("Model", bound=nn.Module)

_HELD = "_fedkeel_held"  # Marks a held layer. As an attribute, it survives a deep copy.
_STOCK_FORWARDS = (BatchNorm.forward, nn.SyncBatchNorm.forward)
# timm's batch norms that include a dropout and an activation. Matching names avoids importing timm.
_WITH_ACTIVATION = ("BatchNormAct2d.forward", "SyncBatchNormAct.forward")


def convert(model: Model) -> Model:
    """Replace every batch-norm layer of `model` by a `HybridBatchNorm`, and return the model.

    In eval mode it predicts what it did before. Shared layers stay shared, and frozen parameters
    frozen. Make the optimiser afterwards, so that it gets the hybrid factors.

    A layer that cannot be converted is named in a ValueError, and the model is then left as it
    was. A fixed affine stand-in, such as torchvision's FrozenBatchNorm2d, is named in a warning.
    """
    converted = swap_batch_norms(model, hybrid, frozen_too=True)
    fixed = stand_ins(converted)
    if fixed:
        warnings.warn(
            f"left as they are, since they are not PyTorch's batch norm: {', '.join(fixed)}",
            stacklevel=2,
        )
    return converted


def stand_ins(model: nn.Module) -> list[str]:
    """Returns the paths of layers that only imitate batch norm, such as FrozenBatchNorm2d."""
    return [
        name
        for name, layer in model.named_modules()
        if "BatchNorm" in type(layer).__name__
        and not isinstance(layer, HybridBatchNorm | BatchNorm)
        and "running_var" in layer._buffers
    ]


def is_frozen(layer: nn.Module) -> bool:
    """Returns whether `layer` is a batch norm whose scale and shift are frozen.

    A federation then freezes its statistics too.
    """
    own = list(layer.parameters(recurse=False)) if isinstance(layer, BatchNorm) else []
    return bool(own) and not any(parameter.requires_grad for parameter in own)


def mark_held_layers(model: nn.Module, students_too: bool = True) -> None:
    """Marks the batch-norm layers whose statistics the model keeps fixed, and sets train mode.

    Such a layer is in eval mode under a parent that trains, or after the model's own `train()`; or
    it has been told not to move its running statistics.

    A teacher's layers and, with `students_too`, its student's are left as they are too, but go on
    moving their statistics.
    """
    pairs = list(teachers(model))
    in_eval = {layer for layer in model.modules() if model.training and not layer.training}
    for parent in model.modules():
        for child in parent.children():
            if isinstance(child, BatchNorm) and parent.training and not child.training:
                setattr(child, _HELD, "eval")
    model.train()
    for layer in model.modules():
        if isinstance(layer, BatchNorm) and layer.running_mean is not None:
            if not layer.training:
                setattr(layer, _HELD, "eval")
                continue
            statistics_fixed = layer.momentum == 0 or not layer.track_running_stats
            if statistics_fixed and not is_held(layer):
                setattr(layer, _HELD, "statistics")
    for teacher, student in pairs:
        for ours, theirs in zip(*map(all_batch_norms, (teacher, student)), strict=False):
            if is_held(theirs) and not is_paired(theirs):
                continue
            if ours in in_eval:
                setattr(ours, _HELD, "eval")
            elif not hasattr(ours, _HELD):
                setattr(ours, _HELD, "paired")
            if students_too:
                setattr(theirs, _HELD, "paired")


def is_paired(layer: nn.Module) -> bool:
    """Returns whether this batch norm trains as it is, since it is a teacher's or a student's."""
    return getattr(layer, _HELD, None) == "paired"


def is_held(layer: nn.Module) -> bool:
    """Returns whether a federation leaves this batch-norm layer and its statistics as they are."""
    return hasattr(layer, _HELD) or is_frozen(layer)


def stays_in_eval(layer: nn.Module) -> bool:
    """Returns whether this layer must be in eval mode even while the model trains."""
    return getattr(layer, _HELD, None) == "eval" or (is_frozen(layer) and not is_paired(layer))


def batch_norms(model: nn.Module) -> dict[str, BatchNorm]:
    """Returns the batch-norm layers that keep running statistics and are not held, by path."""
    return {
        name: layer
        for name, layer in model.named_modules()
        if isinstance(layer, BatchNorm) and layer.track_running_stats and not is_held(layer)
    }


def swap_batch_norms(
    model: Model, make: Callable[[BatchNorm], nn.Module], frozen_too: bool = False
) -> Model:
    """Replaces each batch-norm layer by `make(layer)`, and returns the model.

    Held layers are skipped unless `frozen_too` is set. A layer that is shared stays shared. If any
    layer cannot be replaced, none is.
    """
    places = [
        (name, module)
        for name, module in model.named_modules(remove_duplicate=False)
        if isinstance(module, BatchNorm) and (frozen_too or not is_held(module))
    ]
    swaps: dict[nn.Module, nn.Module] = {}
    for name, layer in places:
        try:
            swaps[layer] = _replacement(layer, make)
        except ValueError as error:
            raise ValueError(f"cannot convert layer {name!r}: {error}") from None
    for name, layer in places:
        if not name:  # The model is itself a batch-norm layer.
            return cast(Model, swaps[layer])
        model.set_submodule(name, swaps[layer])
    return model


def _replacement(old: BatchNorm, make: Callable[[BatchNorm], nn.Module]) -> nn.Module:
    """Returns `make(old)`, or raises ValueError if replacing `old` would lose some behaviour."""
    forward = type(old).forward
    activates = forward.__module__.startswith("timm.") and forward.__qualname__ in _WITH_ACTIVATION
    if forward not in _STOCK_FORWARDS and not activates:
        raise ValueError(f"{type(old).__name__} has a forward of its own, which a swap would drop")
    if isinstance(old, nn.modules.lazy.LazyModuleMixin):
        raise ValueError("it is lazy; run the model once first")
    if old._forward_hooks or old._forward_pre_hooks:
        raise ValueError("it has hooks, which a swap would drop; register them afterwards")
    new = make(old).train(old.training)
    if activates:
        new.add_module("drop", old.get_submodule("drop"))
        new.add_module("act", old.get_submodule("act"))
        new.register_forward_hook(_activate)
    return new


def _activate(layer: nn.Module, _: object, output: Tensor) -> Tensor:
    """Applies the dropout and activation of a timm layer. It is the replacement's forward hook."""
    activated: Tensor = layer.get_submodule("act")(layer.get_submodule("drop")(output))
    return activated


def running_statistics(old: BatchNorm) -> tuple[Tensor, Tensor]:
    """Returns a layer's running mean and variance, or raises ValueError if it has none."""
    if old.running_mean is None or old.running_var is None:
        raise ValueError("it keeps no running statistics, so its predictions would change")
    return old.running_mean, old.running_var


@torch.no_grad()
def hybrid(old: BatchNorm) -> HybridBatchNorm:
    """Returns a hybrid layer that has `old`'s scale and shift, and starts from its statistics."""
    mean, variance = running_statistics(old)
    new = HybridBatchNorm(old.num_features, old.eps, device=mean.device, dtype=mean.dtype)
    new.weight, new.bias = old.weight, old.bias
    new.alpha.requires_grad_(not is_frozen(old))
    new.global_mean.copy_(mean)
    new.running_mean.copy_(mean)
    new.global_var.copy_(variance)
    new.running_var.copy_(variance)
    return new


def plain(old: BatchNorm) -> BatchNorm:
    """Returns `old` with no activation inside, so that a hook sees the normalised values."""
    new = _AnyBatchNorm(old.num_features, old.eps, old.momentum)
    new.weight, new.bias = old.weight, old.bias
    new.running_mean, new.running_var = running_statistics(old)
    return new


class _AnyBatchNorm(BatchNorm):
    """Batch norm for inputs with any number of dimensions."""

    def _check_input_dim(self, x: Tensor) -> None:
        pass
