"""Batch normalisation."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, ClassVar

from fedkeel.batch import Batch
from fedkeel.methods.base import About
from fedkeel.methods.norms.base import Norm
from fedkeel.methods.training import LocalTraining
from fedkeel.methods.updates import Summed, Updates
from fedkeel.tensors.bundles import Array, Arrays
from fedkeel.tensors.manifest import Channel, Entry, Manifest, Role
from fedkeel.tensors.moments import Moments

if TYPE_CHECKING:
    from torch import nn

RUNNING = Channel("running")
STATISTICS = ("running_mean", "running_var")
_SAMPLE = 64  # The samples that a client measures, the same as HBN's default.


class StockBatchNorm(Norm):
    """The base of norms that keep PyTorch's own batch-norm layers in the model."""

    def layer_roles(self) -> Mapping[str, Role]:
        """Returns the roles of a batch-norm layer's tensors."""
        return dict.fromkeys(STATISTICS, Role.STATISTIC)

    def roles(self, layer: nn.Module) -> Mapping[str, Role]:
        from fedkeel.nn._convert import batch_norms

        is_batch_norm = "" in batch_norms(layer)  # A module's path within itself is "".
        return self.layer_roles() if is_batch_norm else {}

    def measured_layers(self, model: nn.Module) -> dict[str, int]:
        from fedkeel.nn._convert import batch_norms

        if Role.STATISTIC not in self.layer_roles().values():  # The statistics are personal.
            return {}
        return {name: layer.num_features for name, layer in batch_norms(model).items()}

    def layer_statistics(self, layer: str) -> list[str]:
        return [f"{layer}.{leaf}" for leaf in STATISTICS]

    def adapt(self, model: nn.Module, beside: Arrays, batches: Iterable[Batch]) -> dict[str, Array]:
        from fedkeel.nn._calibrate import calibrate_stock
        from fedkeel.nn._convert import batch_norms

        calibrate_stock(model, batches)
        return running_statistics(batch_norms(model))


def running_statistics(layers: Mapping[str, nn.Module]) -> dict[str, Array]:
    """Returns a copy of these layers' running means and variances, by tensor name."""
    from fedkeel.nn._arrays import to_array

    return {
        f"{name}.{leaf}": to_array(layer.get_buffer(leaf))
        for name, layer in layers.items()
        for leaf in STATISTICS
    }


class Bn(StockBatchNorm):
    """Batch norm, with its running statistics averaged."""

    about = About("Ioffe and Szegedy, ICML 2015", traffic="running statistics up")
    needs_single_values = False
    summed: ClassVar = {RUNNING: Summed.BY_SAMPLES}

    def averages(self, version: int) -> bool:
        """Returns whether the running statistics move while this version is trained."""
        return True

    def measures_average(self, version: int) -> bool:
        # Weights that were trained under frozen statistics must be evaluated under them too.
        return self.averages(version - 1)

    def sample_size(self, samples: int) -> int:
        return min(_SAMPLE, samples)

    def measure(self, model: nn.Module, batches: Iterable[Batch]) -> dict[str, Moments]:
        from fedkeel.nn._calibrate import measure
        from fedkeel.nn._convert import batch_norms

        return measure(model, batch_norms(model), batches)

    def serve(self, model: Arrays, pooled: Mapping[str, Moments]) -> Arrays:
        return {
            f"{layer}.{leaf}": value
            for layer, moments in pooled.items()
            for leaf, value in zip(STATISTICS, (moments.mean, moments.variance), strict=True)
        }

    def sends(self, manifest: Manifest, version: int) -> dict[str, Entry]:
        return RUNNING.like(manifest.of(Role.STATISTIC)) if self.averages(version) else {}

    def begin(self, task: LocalTraining) -> None:
        from fedkeel.nn._convert import batch_norms

        for layer in batch_norms(task.model).values():
            layer.training = self.averages(task.version)

    def end(self, task: LocalTraining) -> None:
        from fedkeel.nn._convert import batch_norms

        if not self.averages(task.version):
            return
        for name, layer in batch_norms(task.model).items():
            for leaf in STATISTICS:
                task.sent[RUNNING.key(f"{name}.{leaf}")] = layer.get_buffer(leaf)

    def merge(self, model: Arrays, manifest: Manifest, version: int, updates: Updates) -> Arrays:
        names = manifest.names(Role.STATISTIC) if self.averages(version) else ()
        return {name: updates.mix(RUNNING, name, model[name]) for name in names}
