"""Torchvision's networks, untrained and without dropout, as in the HBN paper.

Their ImageNet stems shrink a 32x32 image to 1x1 maps. The small stems keep more of it.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from fedkeel.models.base import ModelSettings

if TYPE_CHECKING:
    from torch import nn


def _torchvision(name: str, settings: ModelSettings, **options: float) -> Any:
    from torchvision.models import get_model

    return get_model(name, num_classes=settings.outputs, **options)


def resnet(name: str, settings: ModelSettings) -> nn.Module:
    from torch import nn

    model: nn.Module = _torchvision(name, settings)
    if settings.stem == "small":
        model.conv1 = nn.Conv2d(3, 64, 3, padding=1, bias=False)
        model.maxpool = nn.Identity()
    return model


def vgg(name: str, settings: ModelSettings) -> nn.Module:
    from torch import nn

    model: nn.Module = _torchvision(name, settings, dropout=0)
    if settings.stem == "small":  # VGG has no stride to remove, but need not pool up to 7x7.
        model.avgpool = nn.AdaptiveAvgPool2d(1)
        model.set_submodule("classifier.0", nn.Linear(512, 4096))
    return model


def mobilenet_v2(settings: ModelSettings) -> nn.Module:
    model: nn.Module = _torchvision("mobilenet_v2", settings, dropout=0)
    if settings.stem == "small":
        for strided in ("features.0.0", "features.2.conv.1.0"):
            vars(model.get_submodule(strided))["stride"] = (1, 1)
    return model
