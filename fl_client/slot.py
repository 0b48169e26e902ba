"""A model slot: one model in memory, which any of a process's clients can borrow."""

from collections.abc import Iterable
from functools import cached_property

import structlog
import torch
from torch import Tensor, nn

from fedkeel.app import App
from fedkeel.config import Recipe
from fedkeel.manifest import Role
from fedkeel.nn._convert import is_frozen, stand_ins
from fedkeel.tensors import Array, Arrays
from fl_client.building import build_model, describe
from fl_client.devices import own_randomness

log = structlog.get_logger()


def to_array(tensor: Tensor) -> Array:
    return tensor.detach().to("cpu", copy=True, memory_format=torch.contiguous_format).numpy()


class Slot:
    def __init__(self, recipe: Recipe, app: App, device: torch.device) -> None:
        self._recipe = recipe
        self._app = app
        self._device = device
        self.model = build_model(recipe, app)
        self.manifest = describe(self.model, recipe)
        # Much faster on a CPU, but an app's model may call view(), which that would break.
        self.channels_last = not (app.model or app.data or recipe.model.label)
        self.model.to(device)
        if self.channels_last:
            self.model.to(memory_format=torch.channels_last)
        if fixed := stand_ins(self.model):
            log.warning("layers left as they are, since they are not batch norm", layers=fixed)
        self._frozen = [layer for layer in self.model.modules() if is_frozen(layer)]
        self._first_personal = self.read(self.manifest.names(Role.PERSONAL))

    def first_weights(self, stock: Arrays | None = None) -> dict[str, Array]:
        state = build_model(self._recipe, self._app, stock).state_dict()
        return {name: to_array(state[name]) for name in self.manifest.first(bool(stock))}

    @cached_property
    def first_state(self) -> dict[str, Tensor]:
        with own_randomness(self._device):  # Building reseeds, and only the first task builds.
            return dict(build_model(self._recipe, self._app).state_dict())

    def load(self, shared: Arrays, personal: Arrays) -> None:
        """Set every tensor, so that nothing is left of the last client."""
        arrays = {**self._first_personal, **shared, **personal}
        state = {name: torch.from_numpy(arrays[name]) for name in self.manifest.entries}
        self.model.load_state_dict(state, strict=False)

    def training(self) -> nn.Module:
        self.model.train()
        for layer in self._frozen:
            layer.training = False
        return self.model

    def read(self, names: Iterable[str]) -> dict[str, Array]:
        state = self.model.state_dict()
        return {name: to_array(state[name]) for name in names}
