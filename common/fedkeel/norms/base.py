"""What a norm may do. Its fields are its settings, under [method.<name>]."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, ClassVar

from fedkeel.manifest import Channel, Manifest, Role
from fedkeel.moments import Moments
from fedkeel.settings import Settings
from fedkeel.tensors import Array, Arrays
from fedkeel.updates import Updates

if TYPE_CHECKING:
    from torch import Tensor, nn


class Norm(Settings):
    """By default a norm leaves the model as it is, and keeps no statistics."""

    lr: ClassVar[float] = 0.01  # The default learning rate.
    measures: ClassVar[bool] = False  # Whether a round has a statistics phase.
    channels: ClassVar[tuple[Channel, ...]] = ()  # What it adds to an update.

    # On a client.

    def convert(self, model: nn.Module) -> nn.Module:
        """Turn a stock batch-norm model into the one that is trained."""
        return model

    def roles(self, layer: nn.Module) -> Mapping[str, Role]:
        """Roles of one module's own tensors. Other parameters are trained, and buffers constant."""
        return {}

    def measured_layers(self, model: nn.Module) -> dict[str, int]:
        """The channels of each layer that `measure` reports."""
        return {}

    def sample_size(self, samples: int) -> int:
        """How many of a client's samples it measures."""
        return samples

    def measure(self, model: nn.Module, batches: Iterable[Tensor]) -> dict[str, Moments]:
        return {}

    # On the server.

    def layer_statistics(self, layer: str) -> list[str]:
        """The tensors that a measured layer must have, each with one value per channel."""
        return []

    def merge(self, model: Arrays, manifest: Manifest, updates: Updates) -> dict[str, Array]:
        """The statistics that change with a round's updates."""
        return {}

    def advance(self, model: Arrays, pooled: Mapping[str, Moments]) -> dict[str, Array]:
        """The statistics that change with a round's pooled moments."""
        return {}

    def serve(self, model: Arrays, pooled: Mapping[str, Moments]) -> dict[str, Array]:
        """What to lay over `model` to evaluate it, given moments measured under it."""
        return {}

    def from_stock(self, stock: Arrays) -> dict[str, Array]:
        """The shared tensors of the converted model, from the state dict of a stock one."""
        return dict(stock)

    def to_stock(self, served: Arrays) -> tuple[dict[str, Array], dict[str, Array]]:
        """A state dict for stock PyTorch layers, and the tensors to keep beside it."""
        return dict(served), {}
