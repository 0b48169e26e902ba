"""SphereFed: hyperspherical federated learning."""

from __future__ import annotations

from typing import ClassVar, Self

import numpy as np
from pydantic import Field

from fedkeel.methods.base import About
from fedkeel.methods.objectives.base import Closing
from fedkeel.methods.objectives.frozen import FixedGeometry
from fedkeel.methods.recipe import RecipeView
from fedkeel.methods.training import LocalTraining
from fedkeel.methods.updates import Summed
from fedkeel.tensors.bundles import Arrays, Spec
from fedkeel.tensors.manifest import Channel, Entry, Manifest, Role, join

_SUMS = Channel("sums")


class SphereFed(FixedGeometry):
    """Trains unit features under a fixed head; the last round fits the head in closed form."""

    about = About(
        "Dong, Zhang, Li and Kung, ECCV 2022",
        traffic="in the last round, features^2 + features x classes sums up",
        limits="as feddr; its fit shows which classes a client holds, and is not for fedtan",
        approximation="rebuilt from the abstract; and only one cohort's data fits the head",
    )
    lr_scale = 3
    needs_single_values = False
    summed: ClassVar = {_SUMS: Summed.EQUALLY}

    ridge: float = Field(default=0.1, gt=0, le=10**9, description="Keeps the fit regular.")
    fit_round: int | None = Field(
        default=None, ge=0, description="The round that fits the head, or 0; by default the last."
    )

    def resolved(self, rounds: int) -> Self:
        return self.model_copy(update={"fit_round": rounds}) if self.fit_round is None else self

    def conflict(self, recipe: RecipeView) -> str | None:
        if self.fit_round and recipe.rule.centre:
            return (
                f"fits its head to plain sums, which {recipe.method.rule} cannot protect; "
                'use method.spherefed.fit_round = 0, or method.rule = "fedavg"'
            )
        if self.fit_round and recipe.norm.exchanges(self.fit_round - 1):
            return (
                f"takes no step in the round that fits its head, and {recipe.method.norm} waits "
                'for one; use method.spherefed.fit_round = 0, or method.norm = "fedtan2"'
            )
        return super().conflict(recipe)

    def train(self, task: LocalTraining) -> None:
        from torch.nn.functional import mse_loss, normalize, one_hot

        from fedkeel.nn._head import head_of

        head = head_of(task.model).weight
        if task.version + 1 != self.fit_round:
            for batch in task.steps():
                outputs = normalize(task.features(batch)[0]) @ head.T
                task.backward(mse_loss(outputs, one_hot(batch.target, len(head)).to(outputs)))
            return
        # The round that fits the head takes no step, and sends the sums of a least-squares fit.
        model = task.reference()
        gram = head.new_zeros(head.shape[1], head.shape[1])
        cross = head.new_zeros(head.shape)
        for batch in task.site.all_data():
            units = normalize(task.features(batch, model)[0].to(head))
            gram += units.T @ units
            cross += one_hot(batch.target, len(head)).to(units).T @ units
        task.sent |= {_SUMS.key("gram"): gram.float(), _SUMS.key("cross"): cross.float()}

    def sends(self, manifest: Manifest, version: int) -> dict[str, Entry]:
        head = manifest.entries.get(join(manifest.head, "weight"))
        if version + 1 != self.fit_round or head is None:
            return {}
        features = head.spec.shape[1:]
        shapes = {"gram": features + features, "cross": head.spec.shape}
        return _SUMS.like(Entry(Spec(n, "F32", s), Role.STATISTIC) for n, s in shapes.items())

    def advance(self, state: Arrays, closing: Closing) -> tuple[Arrays, Arrays]:
        fresh = closing.updates.fresh()
        if closing.version + 1 != self.fit_round or not fresh:
            return {}, state
        gram, cross = (fresh.total(_SUMS, name).astype(float) for name in ("gram", "cross"))
        head = np.linalg.lstsq(gram + self.ridge * np.eye(len(gram)), cross.T)[0].T
        # The head fits these weights, so neither late work nor a momentum may move them.
        return {**closing.before, join(closing.manifest.head, "weight"): head}, state
