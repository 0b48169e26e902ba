"""Batch normalisation (Ioffe and Szegedy, 2015), with running statistics averaged."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from fedkeel.manifest import Channel, Manifest, Role
from fedkeel.norms.base import Norm
from fedkeel.tensors import Array, Arrays
from fedkeel.updates import Updates

if TYPE_CHECKING:
    from torch import nn

# Values, not changes: a stale change could take a variance below zero, and a mix of values cannot.
RUNNING = Channel("running", Role.STATISTIC, relative=False)


class Bn(Norm):
    channels = (RUNNING,)

    def roles(self, layer: nn.Module) -> Mapping[str, Role]:
        from torch.nn.modules.batchnorm import _BatchNorm

        if not isinstance(layer, _BatchNorm):
            return {}
        return {"running_mean": Role.STATISTIC, "running_var": Role.STATISTIC}

    def merge(self, model: Arrays, manifest: Manifest, updates: Updates) -> dict[str, Array]:
        return {
            name: (1 - updates.mass) * model[name] + updates.mean(RUNNING, name)
            for name in manifest.names(Role.STATISTIC)
        }
