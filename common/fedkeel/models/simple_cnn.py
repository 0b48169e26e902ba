"""The HBN paper's small network for 32x32 images."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fedkeel.models.base import ModelSettings

if TYPE_CHECKING:
    from torch import nn


def simple_cnn(settings: ModelSettings) -> nn.Module:
    """Builds the network as one flat Sequential, so an export loads with a few lines of PyTorch."""
    from torch import nn

    layers: list[nn.Module] = []
    for before, after in ((3, 16), (16, 32), (32, 64)):
        layers += [
            nn.Conv2d(before, after, 3, padding=1),
            nn.BatchNorm2d(after),
            nn.MaxPool2d(2),  # Before the ReLU: the result is the same, for a quarter of its work.
            nn.ReLU(),
        ]
    layers += [nn.Flatten(), nn.Linear(1024, 128), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(128, settings.outputs))
