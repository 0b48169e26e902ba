"""The base class of normalisation methods, with every hook that one may override."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, ClassVar

from fedkeel.batch import Batch
from fedkeel.methods.base import ClientMethod
from fedkeel.methods.training import LocalTraining
from fedkeel.methods.updates import Averaging, Updates
from fedkeel.tensors.bundles import Array, Arrays
from fedkeel.tensors.manifest import Manifest, Role
from fedkeel.tensors.moments import Moments

if TYPE_CHECKING:
    from torch import nn


class Norm(ClientMethod):
    """A normalisation method. By default it leaves the model as it is, and keeps no statistics."""

    lr: ClassVar[float] = 0.01  # The default learning rate.
    needs_single_values = False

    @property
    def measures(self) -> bool:
        """Whether a round has a statistics phase."""
        return False

    def measures_average(self, version: int) -> bool:
        """Returns whether this version's averaged weights need a pass to measure statistics."""
        return self.measures

    def exchanges(self, version: int) -> bool:
        """Returns whether the cohort that trains this version calls `Site.exchange`."""
        return False

    # On a client.

    def convert(self, model: nn.Module) -> nn.Module:
        """Turns a stock batch-norm model into the one that is trained."""
        return model

    def start_from_trained(self, model: nn.Module) -> None:
        """Readies a converted model whose first weights came trained, or raises a UserError."""

    def roles(self, layer: nn.Module) -> Mapping[str, Role]:
        """Returns the roles of one module's own tensors.

        A parameter that is not listed is trained, and a buffer that is not listed is constant.
        """
        return {}

    def measured_layers(self, model: nn.Module) -> dict[str, int]:
        """Returns the number of channels of each layer whose moments are sent."""
        return {}

    def sample_size(self, samples: int) -> int:
        """Returns how many of a client's samples a statistics task measures."""
        return samples

    def measure(self, model: nn.Module, batches: Iterable[Batch]) -> dict[str, Moments]:
        """Returns the moments of each measured layer's input over these batches."""
        return {}

    def begin(self, task: LocalTraining) -> None:
        """Runs before a training task's first step."""

    def end(self, task: LocalTraining) -> None:
        """Runs after a task's last step, and puts the tensors that `sends` names in `task.sent`."""

    def freeze(self, model: nn.Module) -> None:
        """Sets the train and eval modes of a copy that `LocalTraining.reference` makes."""
        model.eval()

    def adopt(self, model: nn.Module, batches: Iterable[Batch]) -> None:
        """Fits the model to the inputs of a client that has never trained, before it evaluates."""

    # On the server.

    def layer_statistics(self, layer: str) -> list[str]:
        """Returns the names of a measured layer's statistics, which hold one value a channel."""
        return []

    def training_statistics(self, model: Arrays, layer: str) -> tuple[Array, Array] | None:
        """Returns the shared mean and variance that a layer trains with, for monitoring."""
        return None

    def pool(self, parts: Sequence[Moments], averaging: Averaging) -> Moments:
        """Returns one layer's moments over all clients, from each client's own."""
        return averaging.pool(parts)

    def merge(self, model: Arrays, manifest: Manifest, version: int, updates: Updates) -> Arrays:
        """Returns the statistics that change when the updates to a version are applied."""
        return {}

    def advance(self, model: Arrays, version: int, pooled: Mapping[str, Moments]) -> Arrays:
        """Returns the training statistics that change, given the moments pooled for a version."""
        return {}

    def adjust_first_weights(self, model: Arrays) -> Arrays:
        """Returns tensors that replace or add to those of version 0, personal ones included."""
        return {}

    def first_statistics(self, model: Arrays, pooled: Mapping[str, Moments]) -> Arrays:
        """Returns training statistics that replace those which `advance` gives for version 0."""
        return {}

    def serve(self, model: Arrays, pooled: Mapping[str, Moments]) -> Arrays:
        """Returns the tensors that replace `model`'s for evaluation, given its pooled moments."""
        return {}

    # In an export.

    def to_stock(self, served: Arrays) -> tuple[dict[str, Array], dict[str, Array]]:
        """Returns a state dict for stock PyTorch layers, and the tensors to keep beside it."""
        return dict(served), {}

    def stock_form(self, model: nn.Module) -> nn.Module:
        """Turns a stock batch-norm model into one that loads the state dict of `to_stock`."""
        return model

    def adapt(
        self, model: nn.Module, beside: Arrays, batches: Iterable[Batch]
    ) -> dict[str, Array] | None:
        """Returns running statistics for an exported model on new data, or None if it has none.

        `beside` holds the extra tensors that `to_stock` returned.
        """
        return None


def layers_with(model: Iterable[str], leaf: str) -> list[str]:
    """Returns the paths of the layers that have a tensor called `leaf`."""
    return [name.removesuffix(f".{leaf}") for name in model if name.endswith(f".{leaf}")]
