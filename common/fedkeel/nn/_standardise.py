"""Scaled weight standardisation (Brock, De and Smith, 2021), for any convolution."""

from functools import partial

import torch
from torch import Tensor, nn

CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)


def standardise(conv: nn.Module, kappa: float, eps: float, gain: float = 1.0) -> None:
    """Makes `conv` run with standardised filters times a learnt gain. `weight` is unchanged."""
    weight = conv.get_parameter("weight")
    gains = torch.full((len(weight),), gain, dtype=weight.dtype)
    conv.register_parameter("gain", nn.Parameter(gains, weight.requires_grad))
    conv.register_forward_pre_hook(partial(_use_standardised_weight, kappa, eps))
    conv.register_forward_hook(_restore_weight, always_call=True)


def standardised(weight: Tensor, gain: Tensor, kappa: float, eps: float) -> Tensor:
    """Returns filters that each have a mean of 0 and a length of `kappa` times their gain."""
    rows = weight.flatten(1)
    scale = gain * (kappa * rows.shape[1] ** -0.5)
    filters: Tensor = nn.functional.layer_norm(rows, rows.shape[1:], eps=eps) * scale[:, None]
    return filters.view(weight.shape)


def is_centred(weight: Tensor) -> bool:
    """Returns whether the filters are not all 0, and each has a mean of 0, but for rounding."""
    rows = weight.detach().flatten(1).float()
    return bool(rows.any() and (rows.mean(1).abs() <= 0.01 * rows.abs().mean(1)).all())


@torch.no_grad()
def keep_lengths(conv: nn.Module, kappa: float, eps: float) -> None:
    """Sets the gains with which standardising leaves centred filters as they are."""
    rows = conv.get_parameter("weight").flatten(1).float()
    spread = (rows.shape[1] * (rows.var(1, correction=0) + eps)).sqrt()
    conv.get_parameter("gain").copy_(spread / kappa)


def _use_standardised_weight(kappa: float, eps: float, conv: nn.Module, _: object) -> None:
    # An instance attribute hides the parameter during the call, whatever the class's forward.
    weight, gain = conv._parameters["weight"], conv._parameters["gain"]
    assert weight is not None
    assert gain is not None
    vars(conv)["weight"] = standardised(weight, gain, kappa, eps)


def _restore_weight(conv: nn.Module, *_: object) -> None:
    vars(conv).pop("weight", None)
