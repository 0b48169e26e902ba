"""Measuring the inputs of a model's hybrid layers."""

from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from functools import partial

import torch
from torch import Tensor, nn

from fedkeel.moments import Moments
from fedkeel.nn._layer import HybridBatchNorm
from fedkeel.tensors import Array

Batch = Tensor | Sequence[Tensor]


def calibrate(model: nn.Module, batches: Iterable[Batch]) -> None:
    """Set the serving statistics of every hybrid layer from `batches` of training data.

    A batch is an input tensor, or a tuple or list that starts with one, so a DataLoader will do.
    Nothing else in the model changes, and its layers keep their train or eval mode.
    """
    layers = hybrid_layers(model)
    if not layers:
        raise ValueError("the model has no HybridBatchNorm layer; call fedkeel.nn.convert first")
    measured = measure(model, batches)
    if not measured:
        raise ValueError("no sample reached a hybrid layer; pass at least one batch")
    for name, moments in measured.items():
        layer = layers[name]
        mean, variance = moments.serving(_float64(layer.global_mean), _float64(layer.global_var))
        layer.running_mean.copy_(torch.from_numpy(mean))
        layer.running_var.copy_(torch.from_numpy(variance))
        layer._needs_calibration = False


def hybrid_layers(model: nn.Module) -> dict[str, HybridBatchNorm]:
    return {name: m for name, m in model.named_modules() if isinstance(m, HybridBatchNorm)}


@torch.no_grad()
def measure(model: nn.Module, batches: Iterable[Batch]) -> dict[str, Moments]:
    """The moments of each hybrid layer's input. Those layers normalise as in training."""
    layers = hybrid_layers(model)
    device = next(model.parameters()).device
    measured: dict[str, Moments] = {}

    def record(name: str, layer: HybridBatchNorm, inputs: tuple[Tensor, ...]) -> None:
        if inputs[0].numel():
            moments = _moments(inputs[0], 1 - torch.sigmoid(layer.alpha))
            measured[name] = measured[name].merged(moments) if name in measured else moments

    with ExitStack() as restore:
        for module in model.modules():
            restore.callback(setattr, module, "training", module.training)
            module.training = isinstance(module, HybridBatchNorm)
        for name, layer in layers.items():
            restore.enter_context(layer.register_forward_pre_hook(partial(record, name)))
        for batch in batches:
            model((batch if isinstance(batch, Tensor) else batch[0]).to(device))
    return measured


def _moments(x: Tensor, share: Tensor) -> Moments:
    x = x.to(torch.promote_types(x.dtype, torch.float32))
    others = [0, *range(2, x.dim())]
    mean = x.mean(others, keepdim=True)
    squares = (x - mean).square_().sum(others)
    count = x.numel() // x.shape[1]
    return Moments(count, _float64(mean.flatten()), _float64(squares), _float64(share))


def _float64(tensor: Tensor) -> Array:
    return tensor.detach().cpu().double().numpy()
