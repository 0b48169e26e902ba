"""The hybrid layer's training pass, as a plain formula and on PyTorch's batch-norm kernels."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor

_BACKWARD = torch.ops.aten.native_batch_norm_backward.default
_LEAST_SHARE = 1e-12  # Stands in for 0, where the backward kernel would divide by it.
_wants_formula = ContextVar("wants_formula", default=False)


@contextmanager
def as_formula() -> Iterator[None]:
    """Makes the layer use ordinary operations in this block, which a compiler can fuse."""
    token = _wants_formula.set(True)
    try:
        yield
    finally:
        _wants_formula.reset(token)


def hybrid(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    alpha: Tensor,
    global_mean: Tensor,
    global_var: Tensor,
    eps: float,
) -> Tensor:
    """Returns the layer's output in training, on the fast kernels wherever they apply."""
    device_fits = x.is_cpu or x.is_cuda
    half_into_float32 = x.itemsize == 2 and alpha.itemsize == 4
    dtypes_fit = alpha.itemsize >= 4 and (x.dtype is alpha.dtype or half_into_float32)
    tracing = torch.compiler.is_compiling() or torch._C._are_functorch_transforms_active()
    tracing = tracing or _wants_formula.get()
    use_kernels = device_fits and dtypes_fit and not tracing and x.numel() > 0
    function = _Fused.apply if use_kernels else formula
    return function(x, weight, bias, alpha, global_mean, global_var, eps)


def formula(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    alpha: Tensor,
    global_mean: Tensor,
    global_var: Tensor,
    eps: float,
) -> Tensor:
    """Returns the same output from ordinary operations, which work on any device and trace."""
    # Half-precision squares overflow, so the arithmetic is in float32 at least.
    wide = x.to(torch.promote_types(x.dtype, torch.float32))
    other_axes = [0, *range(2, x.dim())]
    per_channel = [-1] + [1] * (x.dim() - 2)
    batch_mean = wide.mean(other_axes)
    centred = wide - batch_mean.view(per_channel)
    batch_var = (centred * centred).mean(other_axes)

    global_share = torch.sigmoid(alpha.to(wide.dtype))  # 1 - a, where a is the batch's share.
    scale = torch.rsqrt(torch.lerp(batch_var, global_var.to(wide.dtype), global_share) + eps)
    if weight is not None:
        scale = scale * weight
    # x - m = (x - batch_mean) + (1 - a) (batch_mean - global_mean)
    shift = global_share * (batch_mean - global_mean) * scale
    if bias is not None:
        shift = shift + bias
    return torch.addcmul(shift.view(per_channel), centred, scale.view(per_channel)).to(x.dtype)


def batch_moments(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns each channel's mean and biased variance, in float32 at least, with no gradient."""
    x = x.detach()
    if x.itemsize < 4:
        x = x.float()
    if not (x.is_cpu or x.is_cuda):
        variance, mean = torch.var_mean(x, [0, *range(2, x.dim())], correction=0)
        return mean, variance
    return torch.batch_norm_update_stats(x, None, None, 0)


class _Fused(torch.autograd.Function):
    """Computes `formula` and its gradients with batch norm's own kernels, which is quicker."""

    @staticmethod
    def forward(ctx: Any, *inputs: Any) -> Tensor:
        x, weight, bias, alpha, global_mean, global_var, eps = inputs
        batch_mean, batch_var = batch_moments(x)
        global_share = alpha.sigmoid()
        mean, var = (
            batch_mean.lerp(global_mean, global_share),
            batch_var.lerp(global_var, global_share),
        )
        ctx.save_for_backward(*inputs[:-1])
        ctx.kept = eps, batch_mean, batch_var, global_share, mean, var
        return torch.native_batch_norm(x, weight, bias, mean, var, False, 0, eps)[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor | None, ...]:
        (g,) = gradients
        eps, batch_mean, batch_var, global_share, mean, var = ctx.kept
        inputs = ctx.saved_tensors
        x, weight, bias, alpha, global_mean, global_var = inputs
        if torch.is_grad_enabled():  # Second derivatives are wanted, and only `formula` has them.
            needed = [t for t, need in zip(inputs, ctx.needs_input_grad, strict=False) if need]
            found = iter(torch.autograd.grad(formula(*inputs, eps), needed, g, create_graph=True))  # type: ignore[call-arg]
            return tuple(next(found) if need else None for need in ctx.needs_input_grad)

        # With r = 1 / sqrt(v + eps), N values a channel and the batch's share a:
        #   dx = weight r (g - a mean(g) - a r d_weight (x - batch_mean) / N)
        # Batch norm's kernel, told that r is sqrt(a) r, gives that up to a constant a channel.
        share = alpha.neg().sigmoid_()
        root = share.clamp(min=_LEAST_SHARE).sqrt_()
        r = (var + eps).rsqrt_()
        scale = r if weight is None else weight * r
        wanted = [ctx.needs_input_grad[0], True, True]  # Which of dx, d_weight and d_bias.
        gain = root.reciprocal() if weight is None else weight / root
        dx, d_weight, d_bias = _BACKWARD(g, x, gain, None, None, mean, root * r, True, eps, wanted)
        d_weight.div_(root)
        slope = d_weight * r
        gap = batch_mean - global_mean
        if dx is not None:
            constant = torch.addcmul(d_bias, share * slope, gap).mul_(global_share).mul_(scale)
            dx.add_(constant.view(-1, *[1] * (x.dim() - 2)), alpha=x.shape[1] / x.numel())
        d_alpha = torch.addcmul(d_bias * gap, slope, batch_var - global_var, value=0.5)
        d_alpha.mul_(scale).mul_(share).mul_(global_share)
        if weight is None:
            d_weight = None
        if bias is None:
            d_bias = None
        return dx, d_weight, d_bias, d_alpha, None, None, None
