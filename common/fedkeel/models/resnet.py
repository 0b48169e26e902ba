"""Torchvision's ResNet, untrained, with its ImageNet stem, as in the HBN paper."""

from __future__ import annotations

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from torch import nn


def resnet18(classes: int) -> nn.Module:
    import torchvision

    model: nn.Module = torchvision.models.resnet18(num_classes=classes)
    return model
