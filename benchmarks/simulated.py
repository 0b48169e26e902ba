"""A federation in one process and in simulated time, for benchmarks of accuracy.

It has the real core, checks, aggregation, guards and trainer. There are no sockets and no files.
"""

import heapq
import itertools
import threading
from collections import Counter

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedkeel import App
from fedkeel.aggregators import aggregator_for
from fedkeel.aggregators.base import Scope
from fedkeel.errors import Refusal, TaskError
from fedkeel.models.simple_cnn import simple_cnn
from fedkeel.protocol.tasks import MASKING_STEPS, Kind
from fedkeel.settings.config import Recipe, Simulation
from fedkeel.settings.config_file import validate
from fedkeel.settings.model import Model
from fedkeel.tensors.bundles import digest_of
from fedkeel.tensors.packing import unpacked
from fl_client.compute.trainer import Trainer
from fl_client.data.datasets import Examples
from fl_client.handlers import private
from fl_client.handlers.runner import HANDLERS
from fl_client.job import Job
from fl_client.privacy.demands import Demands
from fl_client.privacy.guard import Guard
from fl_lab.local import partitions
from fl_lab.local.demo import CLASSES, sample_splits
from fl_server.aggregation.jobs import Aggregation
from fl_server.core.records import Snapshot
from fl_server.federation.events import Caller, Claim, Federation
from tests.support.memory_disk import MemoryDisk
from tests.support.results import hand_in

EVALUATOR = "evaluator"
TICK_S, HEARTBEAT_S, STEP_S = 0.1, 2.0, 0.1
_LONGEST_ROUND_S = 5000


def small_mlp(setup=None):
    layers = [[nn.Linear(n, 64), nn.BatchNorm1d(64), nn.ReLU()] for n in (14 * 14, 64)]
    return nn.Sequential(*layers[0], *layers[1], nn.Linear(64, len(CLASSES)))


def cnn(setup=None):
    return simple_cnn(Model(name="simple-cnn", classes=list(CLASSES)))


MODELS = {"mlp": small_mlp, "simple-cnn": cnn}


def demo_images(model: str, clients: int, seed: int, validation: bool = False):
    """Returns each client's images at Dirichlet 0.6, and those to score on.

    With `validation`, these are a fifth of the training images, which no client then has.
    """
    splits = {}
    for name, pixels in sample_splits().items():
        x = (torch.from_numpy(pixels).flatten(0, 1)[:, None] / 255 - 0.29) / 0.35
        if model == "mlp":
            x = nn.functional.avg_pool2d(x, 2).flatten(1)
        else:
            x = nn.functional.interpolate(x, 32, mode="bilinear").expand(-1, 3, -1, -1)
        splits[name] = x, torch.arange(len(CLASSES)).repeat_interleave(pixels.shape[1])
    (x, y), scored = splits["train"], splits["test"]
    if validation:
        kept, held = partitions.hold_out(y.numpy(), 0.2, seed)
        (x, y), scored = (x[kept], y[kept]), (x[held], y[held])
    parts = partitions.partition(y.numpy(), Simulation(clients=clients), seed)
    own = {f"client-{n:04}": TensorDataset(x[part], y[part]) for n, part in enumerate(parts)}
    return own, TensorDataset(*scored)


class SimulatedRun:
    """`datasets` has each client's training samples. One more client only scores, on `scored`.

    A subclass may say how long tasks take, who vanishes, and what a client makes of its update.
    """

    def __init__(self, model, datasets, scored, settings):
        torch.set_num_threads(1)
        rules = {"roster": len(datasets) + 1} | settings["round"]
        tree = {"model": {"name": "app"}, **settings, "round": rules}
        tree["method"] = {"rule": "fedavg"} | settings.get("method", {})
        self.config = validate(tree, "the run")
        self.core, app = Federation(self.config, Snapshot(), 0), App(model=model)
        self.recipe = Recipe.model_validate_json(self.config.recipe_json())
        self.trainer = Trainer(self.config, app, torch.device("cpu"))
        self.manifest = self.trainer.slot.manifest
        self.built = self.trainer.slot.read(self.manifest.built)
        nothing = Examples.of((), app)
        self.data = {name: (Examples.of(own, app), nothing) for name, own in datasets.items()}
        self.data[EVALUATOR] = nothing, Examples.of(scored, app)
        self.guards = {
            name: Guard(self.recipe, Demands(), "run", MemoryDisk())
            for name in self.data
            if self.config.privacy.masking
        }
        self.versions, self.failures, self.blobs = {}, Counter(), {}
        self._personal, self._working, self._away = {}, {}, set()
        self._events, self._order, self._woken = [], itertools.count(), set()
        self.now = self._committed_at = 0.0
        for name, (train, test) in self.data.items():
            self.core.join(Caller(name, 1), self.manifest, len(train), len(test), [])

    def seconds(self, name, task):
        return STEP_S

    def away_for(self, name, task):
        """Returns how long a client goes silent when it is given this task, which it then loses."""
        return 0

    def altered(self, name, task, update):
        return update

    def run(self):
        self._after(0, self._heartbeat)
        self._after(0, self._tick)
        while not self.core.over:
            self.now, _, action, arguments = heapq.heappop(self._events)
            self.core.at(self.now)
            action(*arguments)
            self._settle()
            woken, self._woken = self._woken, set()
            for name in sorted(woken - self._working.keys() - self._away):
                self._poll(name)
            if self.now - self._committed_at > _LONGEST_ROUND_S:
                raise RuntimeError(f"the run stands still: {self.core.state.run.last_failure}")
        return self

    def accuracy(self, last=1):
        """Returns the mean of the last evaluations, in percent."""
        scores = [version.accuracy for version in self.versions.values() if version.scored]
        return 100 * float(np.mean(scores[-last:]))

    def _after(self, seconds, action, *arguments):
        heapq.heappush(self._events, (self.now + seconds, next(self._order), action, arguments))

    def _tick(self):
        self._after(TICK_S, self._tick)

    def _heartbeat(self):
        self._after(HEARTBEAT_S, self._heartbeat)
        for name, task in list(self._working.items()):
            if not self.core.heartbeat(Caller(name, 1), task.id):
                del self._working[name]
        self._woken.update(self.data)

    def _write(self, arrays):
        self.blobs[digest := digest_of(arrays)] = dict(arrays)
        return digest

    def _settle(self):
        while True:
            effects = self.core.settle()
            self._woken.update(effects.woken)
            if not effects.jobs:
                return
            for job in effects.jobs:
                work = Aggregation(self.config, self.manifest, self.blobs.get, self._write)
                self.core.done(job, work.run(job))
            if (version := self.core.state.current).number not in self.versions:
                self.versions[version.number], self._committed_at = version, self.now

    def _poll(self, name):
        if not (task := self.core.poll(Caller(name, 1)).task):
            return
        if away := self.away_for(name, task):
            self._away.add(name)
            self._after(away, self._away.remove, name)
        else:
            self._working[name] = task
            self._after(self.seconds(name, task), self._finish, name, task)

    def _finish(self, name, task):
        if self._working.get(name) is not task:
            return
        del self._working[name]
        self._woken.add(name)
        caller = Caller(name, 1)
        if not self.core.heartbeat(caller, task.id):
            return
        claim = Claim(task.id, "result", task.version if task.kind == Kind.TRAINING else None)
        try:
            hand_in(self.core, caller, claim, self._result(name, task), self._write)
        except (TaskError, Refusal) as error:
            self.failures[str(error)] += 1
            self.core.fail(caller, task.id, str(error))

    def _result(self, name, task):
        (train, test), guard = self.data[name], self.guards.get(name)
        scope = Scope(self.recipe, self.manifest, task.version, samples=len(train))
        if task.kind in MASKING_STEPS:
            return guard.reply(task, scope)
        stored = {key: array for own in task.bundles for key, array in self.blobs[own].items()}
        shared = dict(unpacked(stored, self.manifest.entries))
        shared = shared if task.kind == Kind.INITIAL else self.built | shared
        personal = self._personal.get(self.core.state.clients[name].applied_task, {})
        job = Job(name, task.version, shared, personal, train, test, threading.Event())
        scope = scope._replace(model=shared)

        def compute(job):
            computed = HANDLERS[task.kind](task, self.trainer).compute(job)
            if task.kind != Kind.TRAINING:
                return computed
            return computed._replace(value=self.altered(name, task, computed.value))

        if guard and task.kind != Kind.INITIAL:
            computed, result = private.released(guard, task, scope, job, compute)
        else:
            computed = compute(job)
            result = aggregator_for(task.kind, scope).encode(computed.value)
        self._personal[task.id] = computed.personal
        return result._replace(figures={}) if task.kind == Kind.INITIAL else result
