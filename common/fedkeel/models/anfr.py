"""ANFR (Siomos, Passerat-Palmbach and Tarroni, TMLR 2025): a ResNet-50 with no norm layers.

Standardised convolutions keep its variances steady, and channel attention damps the channels on
which clients disagree.
"""

from __future__ import annotations

from typing import TYPE_CHECKING

from fedkeel.models.base import ModelSettings

if TYPE_CHECKING:
    from torch import Tensor, nn


_KAPPA, _EPS = 1.71396, 1e-5  # Kappa undoes what a ReLU takes from the variance.
_ALPHA = 0.2  # The branch's weight, so each block adds its square to the variance.
_STAGES = ((3, 256), (4, 512), (6, 1024), (3, 2048))  # Blocks, and output channels.


def anfr(settings: ModelSettings) -> nn.Module:
    """Builds the network, with stages of 3, 4, 6 and 3 bottleneck blocks."""
    from torch import nn

    from fedkeel.nn._standardise import standardise

    def conv(before: int, after: int, side: int, stride: int = 1, gain: float = 1) -> nn.Module:
        layer = nn.Conv2d(before, after, side, stride, side // 2)
        nn.init.kaiming_normal_(layer.weight, nonlinearity="linear")
        nn.init.zeros_(layer.get_parameter("bias"))
        standardise(layer, _KAPPA, _EPS, gain)
        return layer

    class Block(nn.Module):
        def __init__(self, before: int, after: int, stride: int, variance: float) -> None:
            super().__init__()
            self.scale = variance**-0.5
            middle = after // 4
            self.branch = nn.Sequential(
                conv(before, middle, 1),
                nn.ReLU(),
                conv(middle, middle, 3, stride),
                nn.ReLU(),
                conv(middle, after, 1, gain=0),
            )
            self.attention = nn.Sequential(
                nn.Linear(after, after // 16), nn.ReLU(), nn.Linear(after // 16, after)
            )
            pool = nn.AvgPool2d(stride, ceil_mode=True, count_include_pad=False)
            self.shortcut = nn.Sequential(pool, conv(before, after, 1)) if before != after else None

        def forward(self, x: Tensor) -> Tensor:
            h = x.relu() * self.scale
            y: Tensor = self.branch(h)
            y = y * self.attention(y.mean((2, 3))).sigmoid()[..., None, None]
            skipped: Tensor = x if self.shortcut is None else self.shortcut(h)
            return skipped.add(y, alpha=2 * _ALPHA)

    small = settings.stem == "small"
    layers = [conv(3, 64, 3)] if small else [conv(3, 64, 7, 2), nn.MaxPool2d(3, 2, 1)]
    width, variance = 64, 1.0
    for stage, (depth, after) in enumerate(_STAGES):
        for index in range(depth):
            starts_stage = index == 0
            stride = 2 if starts_stage and stage > 0 else 1
            layers.append(Block(width, after, stride, variance))
            width = after
            if starts_stage:  # Its shortcut takes the rescaled input, whose variance is 1.
                variance = 1.0
            variance += _ALPHA**2
    head = nn.Linear(width, settings.outputs)
    return nn.Sequential(*layers, nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), head)
