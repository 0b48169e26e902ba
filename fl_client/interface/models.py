"""Builds, scores and runs a trained model outside a federation, as a client would.

A `model` here is anything that can be called like a module and has `parameters()`.
"""

import math
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import nn
from torch.nn.functional import pad

from fedkeel.app import App
from fedkeel.batch import Batch
from fedkeel.errors import TaskError, UserError
from fedkeel.nn._arrays import as_tensor, load_tensors, to_array
from fedkeel.protocol.tasks import Score
from fedkeel.settings.config import Config
from fedkeel.tensors.bundles import Array
from fl_client.apps import running
from fl_client.compute.batching import Batching
from fl_client.compute.building import stock_model
from fl_client.compute.outputs import logits_of, loss_of
from fl_client.compute.scoring.classification import DefaultLoss
from fl_client.compute.scoring.scorer import Scorer
from fl_client.compute.unheld import unheld
from fl_client.data.base import Data


def unloaded_model(config: Config, app: App) -> nn.Module:
    """Returns the model in the form that an export fits, with the weights that the app gives."""
    return config.norm.stock_form(config.objective.stock_form(stock_model(config, app)))


def arrays_of(source: nn.Module | Mapping[str, torch.Tensor]) -> dict[str, Array]:
    """Returns a copy of a model's state dict, or of some tensors."""
    tensors = source.state_dict() if isinstance(source, nn.Module) else source
    return {name: to_array(tensor) for name, tensor in tensors.items()}


def build_model(config: Config, app: App, state_dict: Mapping[str, Array]) -> nn.Module:
    """Returns the model with stock PyTorch layers and these weights, in eval mode."""
    tensors = {name: as_tensor(array) for name, array in state_dict.items()}
    errors = []
    for each in (app, unheld(app)):
        model = unloaded_model(config, each)
        try:
            load_tensors(model, tensors, strict=True)
        except RuntimeError as error:
            errors.append(" ".join(str(error).split())[:300])
        else:
            return model.eval()
    raise UserError(f"the weights do not fit the model ({errors[0]}); check --app")


def model_inputs(model: Any, app: App, batch: Batch) -> Any:
    """Returns the arguments that the model takes for a reader's batch, without any labels."""
    return Batching(app, model).unpacked(batch, with_labels=False).inputs


def batches_to_measure(
    model: nn.Module, app: App, samples: Data, batches: Iterable[Batch]
) -> Iterator[Batch]:
    """Returns a reader's batches of `samples` as a statistics task would hand them to the model."""
    return map(_batching(model, app, samples).for_moments, batches)


def _batching(model: Any, app: App, samples: Data) -> Batching:
    batching = Batching(app, model)
    if batching.must_try_step:
        batching.try_step(model, samples)
    return batching


def score(model: Any, config: Config, app: App, samples: Data) -> Score:
    with running("scoring the model"):
        return Scorer(config, app, _batching(model, app, samples)).score(model, samples)


def _output(model: Any, batching: Batching, batch: Batch) -> Any:
    """Returns the model's output for a batch, with its inputs prepared as they were in the run."""
    if not batching.only_evaluate_knows_inputs:
        return batching.unpacked(batch, with_labels=False).through(model)
    given: list[Any] = []
    with model.register_forward_hook(lambda *call: given.append(call[2])):
        batching.for_moments(batch).through(model)
    return given[0] if len(given) == 1 else None


@torch.no_grad()
def needs_its_own_loss(model: nn.Module, app: App, batch: Batch) -> bool:
    """Returns whether the model computes a loss that the default one would not give."""
    batching = Batching(app, model)
    if not batching.gives_labels:
        return False
    prepared = batching.unpacked(batch)
    output = prepared.through(model)
    try:
        own, default = loss_of(output), DefaultLoss()(logits_of(output), prepared.target)
    except (TaskError, IndexError):
        return True
    tolerance = 0.02 if default.itemsize == 2 else 1e-5
    return own is not None and not math.isclose(own, default, rel_tol=tolerance)


@torch.no_grad()
def outputs(model: Any, app: App, batches: Iterable[Batch]) -> torch.Tensor:
    """Returns the model's outputs for all the batches, as one tensor.

    Outputs for each token of padded sequences are filled with NaN, up to the longest batch.
    """
    with running("the model"):
        batching = Batching(app, model)
        each = [logits_of(_output(model, batching, batch)) for batch in batches]
        tensors = [tensor for tensor in each if tensor is not None]
        if all(tensor.dim() == 3 and tensor.is_floating_point() for tensor in tensors):
            longest = max((tensor.shape[1] for tensor in tensors), default=0)
            tensors = [pad(t, (0, 0, 0, longest - t.shape[1]), value=torch.nan) for t in tensors]
        if len({tensor.shape[1:] for tensor in tensors}) != 1:
            raise UserError(
                "this model gives several outputs, or outputs of different sizes; "
                "load the export in a script of your own"
            )
        return torch.cat(tensors)
