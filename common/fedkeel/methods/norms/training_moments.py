"""Moments that are taken during training, and travel with the update."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np

from fedkeel.methods.updates import Summed, Updates
from fedkeel.tensors.bundles import Arrays, Spec
from fedkeel.tensors.manifest import Channel, Entry, Manifest, Role
from fedkeel.tensors.moments import Moments

if TYPE_CHECKING:
    from torch import Tensor

_MEAN, _VARIANCE, _SHARE, _COUNT = map(Channel, ("mean", "variance", "share", "count"))
SUMMED = dict.fromkeys((_MEAN, _VARIANCE, _SHARE, _COUNT), Summed.AS_MOMENTS)


def entries(manifest: Manifest) -> dict[str, Entry]:
    """Returns the tensors that carry every measured layer's moments in an update."""
    return {
        channel.key(layer): Entry(
            Spec(channel.key(layer), "F64", () if channel is _COUNT else (channels,)),
            Role.STATISTIC,
            variance=channel is not _MEAN,
        )
        for layer, channels in manifest.layers.items()
        for channel in (_MEAN, _VARIANCE, _SHARE, _COUNT)
    }


def batch_moments(x: Tensor) -> Tensor:
    """Returns two rows: each channel's mean, and its biased variance."""
    import torch

    from fedkeel.nn import _fused

    return torch.stack(_fused.batch_moments(x))


def pack(layer: str, count: float, moments: Tensor, share: Tensor) -> dict[str, Tensor]:
    """Returns one layer's moments as tensors of an update. A count of 0 means it never ran."""
    import torch

    mean, variance = moments
    values = {_MEAN: mean, _VARIANCE: variance, _SHARE: share.detach(), _COUNT: torch.tensor(count)}
    return {channel.key(layer): value.cpu().double() for channel, value in values.items()}


def unpack(updates: Updates, layer: str, by_samples: bool = False) -> list[Moments]:
    """Returns one layer's moments from each fresh update whose client ran it.

    Their count is the number of values that the layer saw or, with `by_samples`, the client's
    number of samples.
    """

    def read(arrays: Arrays, count: float) -> Moments:
        mean, variance, share = (arrays[c.key(layer)] for c in (_MEAN, _VARIANCE, _SHARE))
        return Moments(count, mean, count * variance, np.minimum(share, 1))

    parts = []
    for update in updates.with_moments(_COUNT):
        values_seen = float(update.arrays[_COUNT.key(layer)])
        if values_seen >= 1:
            parts.append(read(update.arrays, update.weight if by_samples else values_seen))
    return parts
