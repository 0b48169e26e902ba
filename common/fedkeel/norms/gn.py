"""Group normalisation (Wu and He, 2018), and layer normalisation as its case of one group."""

from __future__ import annotations

from typing import TYPE_CHECKING, ClassVar

from fedkeel.norms.base import Norm
from fedkeel.tensors import Array, Arrays

if TYPE_CHECKING:
    from torch import nn
    from torch.nn.modules.batchnorm import _BatchNorm

_RUNNING = (".running_mean", ".running_var", ".num_batches_tracked")


class Gn(Norm):
    lr = 0.005
    groups: ClassVar[int] = 2

    def convert(self, model: nn.Module) -> nn.Module:
        from torch import nn

        from fedkeel.nn._convert import swap_batch_norms

        def group_norm(old: _BatchNorm) -> nn.Module:
            new = nn.GroupNorm(self.groups, old.num_features, old.eps)
            new.weight, new.bias = old.weight, old.bias
            return new

        return swap_batch_norms(model, group_norm)

    def from_stock(self, stock: Arrays) -> dict[str, Array]:
        return {name: array for name, array in stock.items() if not name.endswith(_RUNNING)}


class Ln(Gn):
    groups = 1
