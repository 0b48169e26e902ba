"""The task's own loss, and nothing more."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING

from fedkeel.objectives.base import Objective

if TYPE_CHECKING:
    from torch import Tensor, nn


class Plain(Objective):
    def gradients(self, model: nn.Module, loss: Callable[[], Tensor]) -> Tensor:
        value = loss()
        value.backward()
        return value.detach()
