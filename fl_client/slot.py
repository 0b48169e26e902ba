"""A model slot: one model in memory, which any of a process's clients can borrow."""

from collections.abc import Iterable

import torch
from torch import nn

from fedkeel import seeds
from fedkeel.config import Recipe
from fedkeel.manifest import Entry, Manifest, Role
from fedkeel.models import MODELS
from fedkeel.norms.base import Norm
from fedkeel.tensors import Array, Arrays, Spec


def build_model(recipe: Recipe) -> nn.Module:
    """The model at its first weights. They depend on the seed alone, not on the norm or device."""
    torch.manual_seed(seeds.derive(recipe.seed, "first weights"))
    stock = MODELS[recipe.model.name].build(len(recipe.model.classes or ()))
    return recipe.norm.convert(stock)


def describe(model: nn.Module, norm: Norm) -> Manifest:
    entries = {}
    for name, tensor in model.state_dict(keep_vars=True).items():
        path, _, leaf = name.rpartition(".")
        role = norm.roles(model.get_submodule(path)).get(leaf)
        role = role or (Role.TRAINED if tensor.requires_grad else Role.CONSTANT)
        variance = role is Role.STATISTIC and leaf.endswith("_var")
        entries[name] = Entry(Spec.of(name, tensor.detach().numpy()), role, variance)
    return Manifest(entries, norm.measured_layers(model))


class Slot:
    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        self._recipe = recipe
        self.model = build_model(recipe)
        self.manifest = describe(self.model, recipe.norm)
        self.model.to(device)
        self._first_personal = self.read(self.manifest.names(Role.PERSONAL))

    def first_weights(self) -> dict[str, Array]:
        state = build_model(self._recipe).state_dict()
        return {name: state[name].numpy() for name in self.manifest.shared()}

    def load(self, shared: Arrays, personal: Arrays) -> None:
        """Set every tensor, so that nothing is left of the last client."""
        arrays = {**shared, **self._first_personal, **personal}
        self.model.load_state_dict({n: torch.from_numpy(arrays[n]) for n in self.manifest.entries})

    def read(self, names: Iterable[str]) -> dict[str, Array]:
        state = self.model.state_dict()
        layout = torch.contiguous_format
        return {n: state[n].to("cpu", copy=True, memory_format=layout).numpy() for n in names}
