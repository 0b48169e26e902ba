"""What an objective may do. Its fields are its settings, under [method.<name>]."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable
from typing import TYPE_CHECKING, ClassVar

from fedkeel.manifest import Channel
from fedkeel.settings import Settings

if TYPE_CHECKING:
    from torch import Tensor, nn


class Objective(Settings):
    """Wraps the computation of one step's gradients. Clipping and the step itself follow."""

    channels: ClassVar[tuple[Channel, ...]] = ()  # What it adds to an update.

    @abstractmethod
    def gradients(self, model: nn.Module, loss: Callable[[], Tensor]) -> Tensor:
        """Leave gradients on the model's parameters, and return the loss to report.

        Each call of `loss` runs the model on the step's batch.
        """
