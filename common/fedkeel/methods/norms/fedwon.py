"""FedWon, alone and with HBN."""

from __future__ import annotations

from typing import TYPE_CHECKING

import numpy as np
from pydantic import Field

from fedkeel.errors import UserError
from fedkeel.methods.base import About
from fedkeel.methods.norms.base import Norm, layers_with
from fedkeel.methods.norms.hbn import Hbn
from fedkeel.methods.training import LocalTraining
from fedkeel.tensors.bundles import Array, Arrays

if TYPE_CHECKING:
    from torch import nn

_EPS = 1e-6


class _Standardising(Norm):
    """A mixin that standardises every convolution's filters, and can clip gradients by row."""

    kappa: float = Field(default=1, gt=0, le=100, description="A filter's length at a gain of 1.")
    clip: float = Field(
        default=0,
        ge=0,
        description="Most that a row's gradient may be, as a fraction of the row; 0 for no limit.",
    )

    def convert(self, model: nn.Module) -> nn.Module:
        from fedkeel.nn._standardise import CONVOLUTIONS, standardise

        for layer in model.modules():
            if isinstance(layer, CONVOLUTIONS):
                standardise(layer, self.kappa, _EPS)
        return super().convert(model)

    def start_from_trained(self, model: nn.Module) -> None:
        """Goes on from filters that were standardised, as those of its exports are, and no others.

        Standardised after its training, an ImageNet ResNet-18 scored at chance.
        """
        from fedkeel.nn._standardise import CONVOLUTIONS, is_centred, keep_lengths

        layers = [layer for layer in model.modules() if isinstance(layer, CONVOLUTIONS)]
        centred = [layer for layer in layers if is_centred(layer.weight)]
        if layers and not centred:
            raise UserError(
                "the model comes trained, and a norm that standardises its convolutions would undo "
                'that; set method.norm = "hbn", or remove the preset that chose the norm'
            )
        for layer in centred:
            keep_lengths(layer, self.kappa, _EPS)

    def begin(self, task: LocalTraining) -> None:
        from fedkeel.nn._head import linear_layers

        super().begin(task)
        if self.clip:
            linear = list(linear_layers(task.model).values())
            head = set(linear[-1].parameters()) if linear else set()
            body = [parameter for parameter in task.shared.values() if parameter not in head]
            task.after_gradients.append(lambda: _clip_rows(body, self.clip))

    def to_stock(self, served: Arrays) -> tuple[dict[str, Array], dict[str, Array]]:
        stock, beside = super().to_stock(served)
        for layer in layers_with(served, "gain"):
            weight = stock.get(f"{layer}.weight")
            if weight is not None and weight.ndim >= 3:  # Only convolutions were standardised.
                rows = weight.reshape(len(weight), -1).astype(np.float64)
                spread = np.sqrt(rows.shape[1] * (rows.var(1) + _EPS))
                scale = self.kappa * stock.pop(f"{layer}.gain") / spread
                rows = (rows - rows.mean(1, keepdims=True)) * scale[:, None]
                stock[f"{layer}.weight"] = rows.reshape(weight.shape).astype(weight.dtype)
        return stock, beside


def _clip_rows(parameters: list[nn.Parameter], most: float) -> None:
    """Clips each row's gradient to `most` times the row's own length.

    This is adaptive gradient clipping (Brock, De, Smith and Simonyan, 2021).
    """
    from torch.linalg import vector_norm

    for parameter in parameters:
        if parameter.grad is not None:
            row = [*range(1, parameter.dim())] or None  # A vector is one row.
            weights = vector_norm(parameter.detach(), dim=row, keepdim=True).clamp(min=1e-3)
            gradients = vector_norm(parameter.grad, dim=row, keepdim=True).clamp(min=1e-6)
            parameter.grad *= (most * weights / gradients).clamp(max=1)


class FedWon(_Standardising):
    """No normalisation layers; the convolutions' filters are standardised instead."""

    about = About(
        "Zhuang and Lyu, ICLR 2024",
        approximation="kappa = 1, no clipping by default, and sparing the head are not confirmed",
    )
    lr = 0.003

    def convert(self, model: nn.Module) -> nn.Module:
        return super().convert(self.stock_form(model))

    def stock_form(self, model: nn.Module) -> nn.Module:
        from torch import nn

        from fedkeel.nn._convert import swap_batch_norms

        return swap_batch_norms(model, lambda _: nn.Identity())


class FedWonHbn(_Standardising, Hbn):
    """FedWon's standardised convolutions, with HBN where batch norm stood."""

    about = Hbn.about._replace(
        source="Zhuang and Lyu, ICLR 2024; Chen, Xu, Wu and Kittler, ICML 2025",
        approximation="as fedwon; and how HBN's authors combine the two is not confirmed",
    )
    lr = 0.003
