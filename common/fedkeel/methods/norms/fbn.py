"""Federated batch normalisation."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING, Literal

from pydantic import Field

from fedkeel.methods.base import About
from fedkeel.methods.norms import training_moments
from fedkeel.methods.norms.bn import StockBatchNorm
from fedkeel.methods.training import LocalTraining
from fedkeel.methods.updates import Updates
from fedkeel.tensors.bundles import Arrays
from fedkeel.tensors.manifest import Entry, Manifest

if TYPE_CHECKING:
    from torch import Tensor


class Fbn(StockBatchNorm):
    """Every client normalises by shared running statistics, which the server corrects."""

    about = About(
        "Guerraoui, Pinot, Rizk, Stephan and Taiani, arXiv 2024",
        traffic="each layer's moments up",
        limits="can diverge in deep networks; a stale update's moments are ignored",
        approximation="the original takes one step a round; here a task's batches count as one",
    )
    needs_single_values = False
    summed = training_moments.SUMMED

    momentum: float = Field(default=0.1, gt=0, le=1, description="How far statistics move a round.")
    form: Literal["original", "hbn-repo"] = Field(
        default="original",
        description="hbn-repo: plain averages of batch moments, with the spread between clients "
        "taken about the new running mean.",
    )

    def sends(self, manifest: Manifest, version: int) -> dict[str, Entry]:
        return training_moments.entries(manifest)

    def begin(self, task: LocalTraining) -> None:
        import torch

        from fedkeel.nn._convert import batch_norms

        layers = batch_norms(task.model)
        seen: dict[str, list[Tensor]] = defaultdict(list)
        counts: dict[str, int] = defaultdict(int)

        def record(name: str, x: Tensor) -> None:
            seen[name].append(training_moments.batch_moments(x))
            counts[name] += x.numel() // x.shape[1]

        def send_moments() -> None:
            for name, layer in layers.items():
                batches = torch.stack(seen[name] or [torch.zeros(2, layer.num_features)])
                moments = batches.mean(0)
                if self.form == "original":
                    moments[1] += batches[:, 0].var(0, correction=0)  # The spread between batches.
                task.sent |= training_moments.pack(
                    name, counts[name], moments, torch.zeros_like(moments[0])
                )

        for layer in layers.values():
            layer.training = False
        task.watch(layers, record)
        task.cleanup.callback(send_moments)

    def merge(self, model: Arrays, manifest: Manifest, version: int, updates: Updates) -> Arrays:
        rate = self.momentum
        is_hbn_repo = self.form == "hbn-repo"
        moved = {}
        for layer in manifest.layers:
            parts = training_moments.unpack(updates, layer, by_samples=is_hbn_repo)
            if not parts:
                continue
            pooled = updates.averaging.pool(parts)
            mean = (1 - rate) * model[f"{layer}.running_mean"] + rate * pooled.mean
            variance = pooled.variance
            if is_hbn_repo:
                variance += pooled.count / max(pooled.count - 1, 1) * (pooled.mean - mean) ** 2
            old_variance = model[f"{layer}.running_var"]
            moved[f"{layer}.running_mean"] = mean
            moved[f"{layer}.running_var"] = (1 - rate) * old_variance + rate * variance
        return moved
