"""The built-in models, with stock batch norm. The table loads without torch."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, NamedTuple

from fedkeel.models.resnet import resnet18
from fedkeel.models.simple_cnn import simple_cnn

if TYPE_CHECKING:
    from torch import nn


class Architecture(NamedTuple):
    build: Callable[[int], nn.Module]  # From the number of classes.
    image_size: int | None = None  # The only size that it takes, if it takes only one.


MODELS = {
    "simple-cnn": Architecture(simple_cnn, image_size=32),
    "resnet18": Architecture(resnet18),
}
