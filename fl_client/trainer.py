"""The work of a task: measuring, training and evaluating."""

import math
import threading
from collections.abc import Iterator
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from fedkeel import seeds
from fedkeel.config import Recipe
from fedkeel.manifest import Role
from fedkeel.moments import Statistics
from fedkeel.tasks import Score
from fedkeel.tensors import Array, Arrays
from fl_client.batches import Batch, Batches
from fl_client.images import Images
from fl_client.slot import Slot

MEASURING_BATCH = 64
EVALUATION_BATCH = 64


class Stopped(Exception):
    """The work is no longer wanted."""


class Diverged(Exception):
    pass


class Job(NamedTuple):
    client: str
    version: int
    shared: Arrays
    personal: Arrays
    images: Images
    stop: threading.Event


class Training(NamedTuple):
    update: dict[str, Array]
    personal: dict[str, Array]
    loss: float
    samples: int


class Trainer:
    """A result depends on its job alone, never on the jobs that came before."""

    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        self._recipe = recipe
        self._batches = Batches(recipe, device)
        self.slot = Slot(recipe, device)

    def _begin(self, job: Job, purpose: str) -> np.random.Generator:
        self.slot.load(job.shared, job.personal)
        seed = seeds.derive(self._recipe.seed, job.version, job.client, purpose)
        torch.manual_seed(seed)
        return np.random.default_rng(seed)

    def measure(self, job: Job) -> Statistics:
        """Moments of a sample, augmented as in training, since that is what the layers see."""
        random, norm = self._begin(job, "statistics"), self._recipe.norm
        sample = random.permutation(len(job.images))[: norm.sample_size(len(job.images))]
        batches = _until(job.stop, self._batches.of(job.images, sample, MEASURING_BATCH, random))
        return Statistics(len(sample), norm.measure(self.slot.model, (x for x, _ in batches)))

    def train(self, job: Job) -> Training:
        random, recipe = self._begin(job, "training"), self._recipe
        training, model = recipe.training, self.slot.model.train()
        parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        optimiser = torch.optim.SGD(
            parameters,
            lr=recipe.lr * training.lr_decay**job.version,
            momentum=training.momentum,
            weight_decay=training.weight_decay,
            fused=True,
        )
        total: Tensor | float = 0.0
        steps = 0
        for inputs, labels in _until(job.stop, self._batches.training(job.images, random)):
            optimiser.zero_grad()
            total += recipe.objective.gradients(model, partial(_loss, model, inputs, labels))
            if training.clip:
                nn.utils.clip_grad_norm_(parameters, training.clip, foreach=True)
            optimiser.step()
            steps += 1
        loss = float(total) / steps
        personal = self.slot.read(self.slot.manifest.names(Role.PERSONAL))
        if not (math.isfinite(loss) and all(np.isfinite(v).all() for v in personal.values())):
            raise Diverged("training diverged; lower training.lr")
        return Training(self._update(job.shared), personal, loss, steps * training.batch_size)

    def _update(self, before: Arrays) -> dict[str, Array]:
        update = {}
        for channel in self._recipe.channels:
            for name, value in self.slot.read(self.slot.manifest.names(channel.role)).items():
                if channel.relative:
                    value -= before[name]
                update[channel.key(name)] = value
        return update

    @torch.no_grad()
    def evaluate(self, job: Job) -> Score:
        self._begin(job, "evaluation")
        model, order = self.slot.model.eval(), np.arange(len(job.images))
        correct, loss = 0, 0.0
        batches = self._batches.of(job.images, order, EVALUATION_BATCH, None)
        for inputs, labels in _until(job.stop, batches):
            logits = model(inputs)
            correct += int((logits.argmax(1) == labels).sum())
            loss += float(nn.functional.cross_entropy(logits, labels, reduction="sum"))
        return Score(len(order), correct, loss / len(order))


def _loss(model: nn.Module, inputs: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(model(inputs), labels)


def _until(stop: threading.Event, batches: Iterator[Batch]) -> Iterator[Batch]:
    for batch in batches:
        if stop.is_set():
            raise Stopped
        yield batch
