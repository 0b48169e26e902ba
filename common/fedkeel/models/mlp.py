"""A small network for the rows of a table."""

from __future__ import annotations

from typing import TYPE_CHECKING

from fedkeel.models.base import ModelSettings

if TYPE_CHECKING:
    from torch import nn


WIDTH = 64


def mlp(settings: ModelSettings) -> nn.Module:
    """Builds a network of two hidden layers, each with batch norm."""
    from torch import nn

    layers: list[nn.Module] = []
    for before in (len(settings.inputs), WIDTH):
        layers += [nn.Linear(before, WIDTH), nn.BatchNorm1d(WIDTH), nn.ReLU()]
    return nn.Sequential(*layers, nn.Linear(WIDTH, settings.outputs))
