"""One model in memory, into which each task loads its own weights."""

from collections.abc import Collection, Iterable, Mapping
from functools import cached_property
from typing import NamedTuple

import structlog
import torch
from torch import Tensor, nn

from fedkeel.app import App
from fedkeel.errors import TaskError
from fedkeel.nn._arrays import as_tensor, load_tensors, to_array
from fedkeel.nn._calibrate import hybrid_layers
from fedkeel.nn._convert import is_paired, stand_ins, stays_in_eval
from fedkeel.settings.config import Recipe
from fedkeel.tensors.bundles import Array, Arrays
from fedkeel.tensors.manifest import Role, tensor_digest
from fl_client.app_state.generators import own_randomness
from fl_client.app_state.snapshot import Snapshot
from fl_client.compute.adaptive_pooling import slice_adaptive_pools
from fl_client.compute.building import (
    build_model,
    describe,
    digests_under_another_seed,
    local_tensors,
)
from fl_client.compute.changed_buffers import changed_buffers, same, write_marks
from fl_client.compute.pretrained import looks_pretrained, varies
from fl_client.compute.unheld import is_unheld
from fl_client.data.batches import takes_whole_batches

log = structlog.get_logger()


class FirstWeights(NamedTuple):
    """The weights of version 0."""

    tensors: dict[str, Array]
    note: str  # What was taken from a file.
    pretrained: bool  # Whether some are not random, so that the model may be of use as it is.


class ModelSlot:
    """Holds the model, and moves tensors between it and named arrays."""

    def __init__(self, recipe: Recipe, app: App, device: torch.device) -> None:
        self._recipe = recipe
        self._app = app
        self._device = device
        self.model, _ = build_model(recipe, app, device=str(device))
        self.manifest = describe(self.model, recipe)
        self._is_unheld = is_unheld(self.model)
        self.has_teacher = any(map(is_paired, self.model.modules()))
        self._marks: dict[str, tuple[Tensor, int]] = {}
        # Much faster on a CPU, but an app's model may call view(), which that would break.
        own_code = app.model or app.data or app.collate or app.unpack or takes_whole_batches(app)
        # On MPS, batch norm's gradients are wrong in this layout before PyTorch 2.14.
        self.channels_last = not (own_code or recipe.model.is_table or device.type == "mps")
        if device.type == "mps":
            self.model.to(memory_format=torch.contiguous_format)
        if device.type == "mps" or (device.type != "cpu" and recipe.round.deterministic):
            slice_adaptive_pools(self.model)
        self.model.to(device)
        if self.channels_last:
            self.model.to(memory_format=torch.channels_last)
        if fixed := stand_ins(self.model):
            log.warning("layers left as they are, since they are not batch norm", layers=fixed)
        self._in_eval = [layer for layer in self.model.modules() if stays_in_eval(layer)]
        self._trainable = {p: p.requires_grad for p in self.model.parameters()}
        self._local = local_tensors(self.model, recipe)
        self._spoiled = ""  # The name of one of those that has changed, and cannot be reset.
        self._first_personal = self.read(self.manifest.names(Role.PERSONAL))
        stored = {id(tensor) for tensor in self.tensors().values()}
        self._first_unstored = {
            name: buffer.detach().clone()
            for name, buffer in self.model.named_buffers()
            if id(buffer) not in stored and not buffer.is_sparse
        }
        # DP-SGD must not find what an earlier pass, such as an evaluation's, left in the model.
        by_record = app.model and recipe.privacy.level == "record"
        self._as_built = Snapshot(self.model) if by_record else None

    @cached_property
    def _reseeded(self) -> dict[str, str]:
        """The digests of an app's tensors under another seed, which take a whole build to get."""
        return digests_under_another_seed(self._recipe, self._app) if self._app.model else {}

    def is_pretrained(self) -> bool:
        """Whether the weights that it trains came trained. Ask before a task loads others.

        Some must also not be the seed's, as they would be after any initialisation.
        """
        return looks_pretrained(self.model) and any(
            self._is_unseeded(name, parameter)
            for name, parameter in self.tensors().items()
            if parameter.requires_grad
        )

    def _has_frozen_base(self) -> bool:
        return any(
            self._is_unseeded(name, parameter)
            for name, parameter in self.model.named_parameters()
            if parameter.dim() > 1 and not parameter.requires_grad
        )

    def _is_unseeded(self, name: str, parameter: Tensor) -> bool:
        """Whether a parameter holds several values, and the same ones under another seed."""
        other = self._reseeded.get(name)
        return bool(other) and varies(parameter) and tensor_digest(to_array(parameter)) == other

    def tensors(self) -> dict[str, Tensor]:
        """Returns the model's state dict, with its own tensors and not copies."""
        return self.model.state_dict(keep_vars=True)

    def local_tensors(self) -> dict[str, Array]:
        """Returns copies of the frozen parameters that never travel."""
        return self.read(self._local)

    def first_weights(
        self, stock: Arrays | None = None, may_stay: Collection[str] = ()
    ) -> FirstWeights:
        """Builds the weights of version 0, from the seed or from a file's tensors.

        Of the frozen tensors in `may_stay`, it leaves out those that every client builds.
        """
        reseeded = self._reseeded
        model, note = build_model(self._recipe, self._app, stock)
        if stock or self.is_pretrained() or self._has_frozen_base():
            self._recipe.norm.start_from_trained(model)
        state = model.state_dict()
        tensors = {name: to_array(state[name]) for name in self.manifest.first(bool(stock))}
        digests = {name: tensor_digest(tensors[name]) for name in tensors if name in reseeded}
        unseeded = {name for name, digest in digests.items() if digest == reseeded[name]}
        weights = (name for name, parameter in model.named_parameters() if parameter.dim() > 1)
        pretrained = any(name in unseeded and varies(state[name]) for name in weights)
        staying = {name for name in may_stay if digests.get(name) == self.manifest.built[name]}
        # A few random layers beside a pretrained base travel, since no file has them.
        sizes = {name: tensors[name].nbytes for name in staying}
        if 2 * sum(sizes[name] for name in staying & unseeded) > sum(sizes.values()):
            staying &= unseeded
        sent = {name: array for name, array in tensors.items() if name not in staying}
        return FirstWeights(sent, note, pretrained)

    @cached_property
    def first_state(self) -> dict[str, Tensor]:
        """The state dict that the seed gives."""
        with own_randomness(self._device):  # Building reseeds, and only the first task builds.
            model, _ = build_model(self._recipe, self._app)
        return dict(model.state_dict())

    @torch.no_grad()
    def load(self, shared: Arrays, personal: Arrays) -> None:
        """Set every tensor, so that nothing is left of the last client."""
        self.check_local_tensors()
        self.model.train()  # Some adapters merge into their weights for eval mode.
        if self._as_built:
            self._as_built.restore()
        for parameter, is_trained in self._trainable.items():  # An app's loop may have changed it.
            parameter.requires_grad_(is_trained)
            parameter.grad = None
        arrays = {**self._first_personal, **shared, **personal}
        state = {name: as_tensor(arrays[name]) for name in self.manifest.entries}
        for name, tensor in self.tensors().items():
            if name in state and tensor.shape != state[name].shape:  # A cache that has grown.
                tensor.data = tensor.new_empty(state[name].shape)
        load_tensors(self.model, state, strict=False)
        for name in self.changed_unstored():
            self.model.get_buffer(name).copy_(self._first_unstored[name])
        if constants := self.manifest.names(Role.CONSTANT):
            tensors = self.tensors()
            self._marks = write_marks({name: tensors[name] for name in constants})

    @torch.no_grad()
    def load_unstored(self, kept: Mapping[str, Tensor]) -> None:
        """Gives buffers outside the state dict the values that this client's training left."""
        for name, buffer in self.model.named_buffers() if kept else ():
            if name in kept and kept[name].shape == buffer.shape:
                buffer.copy_(kept[name])

    def differences_from(self, shared: Arrays) -> dict[str, Array]:
        """Returns the model's tensors that `shared` lacks, or holds other values for."""
        self.model.train()  # An adapter that merged into its weights for eval mode must unmerge.
        state = self.tensors()
        return self.read(
            name
            for name in self.manifest.entries
            if name not in shared or not same(state[name].detach().cpu(), as_tensor(shared[name]))
        )

    def changed_unstored(self) -> list[str]:
        """Names the buffers outside the state dict whose values have changed.

        Buffers whose shape has changed are caches, and are not named.
        """
        now = dict(self.model.named_buffers()) if self._first_unstored else {}
        return [
            name
            for name, first in self._first_unstored.items()
            if name in now and now[name].shape == first.shape and not same(now[name], first)
        ]

    def training(self) -> nn.Module:
        """Returns the model in train mode, but for the layers that stay in eval mode."""
        self.model.train()
        self.hold_norms()
        return self.model

    def hold_norms(self) -> None:
        """Puts the layers that keep their statistics back in eval mode."""
        for layer in self._in_eval:
            layer.training = False

    def check_local_tensors(self) -> None:
        """Fails this task and all later ones if a parameter that never travels was trained."""
        trained = (name for name, tensor in self._local.items() if tensor.grad is not None)
        self._spoiled = self._spoiled or next(trained, "")
        if self._spoiled:
            raise TaskError(
                f"the app trains {self._spoiled!r}, which is frozen at first; "
                'with model.frozen = "local" it must stay so'
            )

    def check_modes(self) -> None:
        """Fails the task if the model put a hybrid layer in eval mode while it trained."""
        if self._is_unheld:
            return
        for name, layer in hybrid_layers(self.model).items():
            if not layer.training:
                raise TaskError(
                    f"the model puts its batch norm {name!r} in eval mode while it trains; "
                    "do that in its train() method, so that the layer is left as it is"
                )

    def read(self, names: Iterable[str]) -> dict[str, Array]:
        """Returns copies of these tensors."""
        state = self.tensors()
        return {name: to_array(state[name]) for name in names}

    def changed_buffers(self, received: Arrays) -> dict[str, Array]:
        """Returns the buffers that training has changed, named for their channels."""
        return changed_buffers(self.model, received, self._marks) if self._marks else {}
