"""Several objectives as one, such as "fedacg+fedsam"."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import TYPE_CHECKING

from fedkeel.methods.objectives.base import Adjustment, Closing, Objective
from fedkeel.methods.objectives.plain import Plain
from fedkeel.methods.training import LocalTraining
from fedkeel.methods.updates import Summed, Updates
from fedkeel.tensors.bundles import Array, Arrays
from fedkeel.tensors.manifest import Channel, Entry, Manifest, Role

if TYPE_CHECKING:
    from torch import nn

# Only one part may do each of these, and it does so by overriding any of the hooks.
_STEPS, _MODEL, _SERVER = "run the steps", "change the model", "act on the server"
_HOOKS = {
    _STEPS: ("train",),
    _MODEL: ("prepare", "roles", "to_stock", "stock_form"),
    _SERVER: ("sends", "objection", "init", "broadcast", "weigh", "advance"),
}


def _does(kind: type[Objective], job: str) -> bool:
    base = Adjustment if issubclass(kind, Adjustment) else Objective
    return any(getattr(kind, hook) is not getattr(base, hook) for hook in _HOOKS[job])


def acts_on_server(kind: type[Objective]) -> bool:
    return _does(kind, _SERVER)


def why_not_combined(kinds: Mapping[str, type[Objective]]) -> str | None:
    """Returns why these objectives, by their names, cannot be one."""
    for job in _HOOKS:
        if len(rivals := [name for name, kind in kinds.items() if _does(kind, job)]) > 1:
            return f"{rivals[0]} and {rivals[1]} both {job}; remove one"
    return None


class Combined(Objective):
    """Hands each hook to the one part that overrides it. Any number of parts adjust the steps."""

    parts: tuple[Objective, ...]

    def _part_to(self, job: str) -> Objective:
        return next((part for part in self.parts if _does(type(part), job)), Plain())

    @property
    def lr_scale(self) -> float:  # type: ignore[override]
        return math.prod(part.lr_scale for part in self.parts)

    @property
    def personal(self) -> bool:  # type: ignore[override]
        return any(part.personal for part in self.parts)

    @property
    def sends_state(self) -> bool:  # type: ignore[override]
        return any(part.sends_state for part in self.parts)

    @property
    def trains_body_first(self) -> bool:  # type: ignore[override]
        return all(part.trains_body_first for part in self.parts)

    @property
    def replayable(self) -> bool:  # type: ignore[override]
        return all(part.replayable for part in self.parts)

    @property
    def overrides(self) -> tuple[str, ...]:  # type: ignore[override]
        return tuple(name for part in self.parts for name in part.overrides)

    @property
    def summed(self) -> Mapping[Channel, Summed]:  # type: ignore[override]
        return self._part_to(_SERVER).summed

    def train(self, task: LocalTraining) -> None:
        leader = self._part_to(_STEPS)
        for part in self.parts:
            if isinstance(part, Adjustment) and part is not leader:
                part.adjust(task)
        leader.train(task)

    def prepare(self, model: nn.Module) -> nn.Module:
        return self._part_to(_MODEL).prepare(model)

    def roles(self, model: nn.Module) -> Mapping[str, Role]:
        return self._part_to(_MODEL).roles(model)

    def to_stock(self, served: dict[str, Array], manifest: Manifest) -> dict[str, Array]:
        return self._part_to(_MODEL).to_stock(served, manifest)

    def stock_form(self, model: nn.Module) -> nn.Module:
        return self._part_to(_MODEL).stock_form(model)

    def sends(self, manifest: Manifest, version: int) -> dict[str, Entry]:
        return self._part_to(_SERVER).sends(manifest, version)

    def objection(self, update: Arrays) -> str | None:
        return self._part_to(_SERVER).objection(update)

    def init(self, weights: Arrays) -> Arrays:
        return self._part_to(_SERVER).init(weights)

    def broadcast(self, weights: Arrays, state: Arrays) -> Arrays:
        return self._part_to(_SERVER).broadcast(weights, state)

    def weigh(self, updates: Updates) -> Updates:
        return self._part_to(_SERVER).weigh(updates)

    def advance(self, state: Arrays, closing: Closing) -> tuple[Arrays, Arrays]:
        return self._part_to(_SERVER).advance(state, closing)
