"""Hybrid Batch Normalisation (Chen, Xu, Wu and Kittler, 2025). docs/hbn.md has the method."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from fedkeel.manifest import Role
from fedkeel.moments import Moments
from fedkeel.norms.base import Norm
from fedkeel.tensors import Array, Arrays

if TYPE_CHECKING:
    from torch import Tensor, nn

_ROLES = {
    "alpha": Role.PERSONAL,
    "global_mean": Role.STATISTIC,
    "global_var": Role.STATISTIC,
    "running_mean": Role.STATISTIC,
    "running_var": Role.STATISTIC,
}


class Hbn(Norm):
    measures = True

    # Slow on purpose: the gradient treats G as constant, and a G that followed the weights
    # would undo part of each round's work.
    momentum: float = Field(default=0.002, ge=0, le=1)
    sample: int = Field(default=64, ge=0)  # 0: all of a client's data.

    def convert(self, model: nn.Module) -> nn.Module:
        from fedkeel.nn._convert import convert

        return convert(model)

    def roles(self, layer: nn.Module) -> Mapping[str, Role]:
        from fedkeel.nn._layer import HybridBatchNorm

        return _ROLES if isinstance(layer, HybridBatchNorm) else {}

    def measured_layers(self, model: nn.Module) -> dict[str, int]:
        from fedkeel.nn._calibrate import hybrid_layers

        return {name: layer.num_features for name, layer in hybrid_layers(model).items()}

    def sample_size(self, samples: int) -> int:
        return min(self.sample or samples, samples)

    def measure(self, model: nn.Module, batches: Iterable[Tensor]) -> dict[str, Moments]:
        from fedkeel.nn._calibrate import measure

        return measure(model, batches)

    def layer_statistics(self, layer: str) -> list[str]:
        return [f"{layer}.{name}" for name, role in _ROLES.items() if role is Role.STATISTIC]

    def advance(self, model: Arrays, pooled: Mapping[str, Moments]) -> dict[str, Array]:
        moved = {}
        for layer, moments in pooled.items():
            for name, target in (("global_mean", moments.mean), ("global_var", moments.variance)):
                old = model[f"{layer}.{name}"].astype(np.float64)
                moved[f"{layer}.{name}"] = (1 - self.momentum) * old + self.momentum * target
        return moved

    def serve(self, model: Arrays, pooled: Mapping[str, Moments]) -> dict[str, Array]:
        served = {}
        for layer, moments in pooled.items():
            mean, var = moments.serving(model[f"{layer}.global_mean"], model[f"{layer}.global_var"])
            served[f"{layer}.running_mean"] = mean
            served[f"{layer}.running_var"] = var
            served[f"{layer}.share"] = moments.share
        return served

    def from_stock(self, stock: Arrays) -> dict[str, Array]:
        model = dict(stock)
        for layer in _layers(stock, ".running_var"):
            model.pop(f"{layer}.num_batches_tracked", None)
            for moment in ("mean", "var"):
                if f"{layer}.running_{moment}" in stock:
                    model[f"{layer}.global_{moment}"] = stock[f"{layer}.running_{moment}"]
        return model

    def to_stock(self, served: Arrays) -> tuple[dict[str, Array], dict[str, Array]]:
        stock, beside = dict(served), {}
        for layer in _layers(served, ".global_var"):
            stock[f"{layer}.num_batches_tracked"] = np.zeros((), np.int64)
            for name in (f"{layer}.global_mean", f"{layer}.global_var", f"{layer}.share"):
                beside[name] = stock.pop(name)
        return stock, beside


def _layers(model: Arrays, suffix: str) -> list[str]:
    return [name.removesuffix(suffix) for name in model if name.endswith(suffix)]
