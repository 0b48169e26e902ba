"""A federation in one process: the real core, validation, aggregation and trainer; no sockets."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from itertools import count

import numpy as np
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedkeel import App
from fedkeel.aggregators import aggregator_for
from fedkeel.aggregators.base import Scope
from fedkeel.exports import stock_export
from fedkeel.protocol.tasks import MASKING_STEPS, Kind
from fedkeel.settings.config import Recipe
from fedkeel.settings.config_file import validate
from fedkeel.tensors.bundles import digest_of
from fedkeel.tensors.packing import unpacked
from fl_client.compute.trainer import Trainer
from fl_client.data.datasets import Examples
from fl_client.handlers import private
from fl_client.handlers.runner import HANDLERS
from fl_client.job import Job
from fl_client.privacy.demands import Demands
from fl_client.privacy.guard import Guard, Sizes
from fl_lab.results.exports.forms import module_of
from fl_server.aggregation.jobs import Aggregation
from fl_server.api import validation
from fl_server.core.records import Snapshot
from fl_server.federation.events import Caller, Claim, Federation
from fl_server.programs.training.exchange import Contribution
from tests.support.memory_disk import MemoryDisk
from tests.support.results import hand_in

CLASSES = 3


def small_cnn(setup=None, norm=nn.BatchNorm2d):
    return nn.Sequential(
        *(nn.Conv2d(2, 4, 3), norm(4), nn.ReLU(), nn.Conv2d(4, 4, 3), norm(4), nn.ReLU()),
        *(nn.Flatten(), nn.Linear(16, 8), nn.Tanh(), nn.Linear(8, CLASSES)),
    )


def samples(size, seed, shift=0.0):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(CLASSES, (size,), generator=generator)
    inputs = torch.randn(size, 2, 6, 6, generator=generator) + labels.view(-1, 1, 1, 1) + shift
    return TensorDataset(inputs, labels)


class InProcessRun:
    def __init__(self, method=(), datasets=None, model=small_cnn, app=None, **settings):
        self.datasets = datasets or [samples(8, 0), samples(12, 1, shift=1)]
        self.app = app or App(model=model)
        if self.app.collate or self.app.unpack:  # The datasets stand for the app's own.
            self.app = replace(self.app, data=lambda folder, setup: None)
        self.disks = settings.pop("disks", {})  # Devices' privacy files, from an earlier run.
        self._scores_start = settings.pop("scores_start", False)
        rules = {"clients": len(self.datasets), "roster": len(self.datasets), "deterministic": True}
        tree = {
            "model": {"name": "app", "frozen": settings.pop("frozen", "sent")}
            | settings.pop("model_table", {}),
            "method": dict(method),
            "rounds": 2,
            **settings,
            "round": rules | settings.get("round", {}),
        }
        if "level" not in tree.get("privacy", {}):
            tree["method"] = {"rule": "fedavg"} | tree["method"]  # Plain PyTorch can follow it.
        self.config = validate(tree, "the test")
        self.core = Federation(self.config, Snapshot(), 0)
        self.blobs, self.updates, self.personal, self._candidates = {}, {}, {}, {}
        self.exchanges = 0
        self._turn = threading.Condition()
        self.trainers = {
            f"c{index}": Trainer(self.config, self.app, torch.device("cpu"))
            for index in range(len(self.datasets))
        }
        self.data = {
            name: Examples.of(dataset, self.app)
            for name, dataset in zip(self.trainers, self.datasets, strict=True)
        }
        self.guards, privacy = {}, self.config.privacy
        self._recipe = recipe = Recipe.model_validate_json(self.config.recipe_json())
        for name in self.trainers if privacy.masking or privacy.level else ():
            disk = self.disks.setdefault(name, MemoryDisk())
            self.guards[name] = Guard(recipe, Demands(), f"run {id(self)}", disk)
        self.manifest = self.trainers["c0"].slot.manifest
        self._built = self.trainers["c0"].slot.read(self.manifest.built)
        validation.check_manifest(self.manifest, self.config)
        for name, data in self.data.items():
            sizes = Sizes(len(data), len(data), 0)
            sizes = self.guards[name].stated(sizes) if self.guards else sizes
            self.core.join(Caller(name, 1), self.manifest, *sizes[:2], [])
            self._report_spend(name)
        self.run(0)
        self.first = self.model

    @property
    def version(self):
        return self.core.state.current

    @property
    def model(self):
        return self.read(*self.version.served)

    def read(self, *digests):
        raw = {name: array for digest in digests for name, array in self.blobs[digest].items()}
        return dict(unpacked(raw, self.manifest.entries))

    def stock(self, client="c0"):
        """The export, as a module."""
        owners = {client: self.personal[client]} if self.config.personal else {}
        return module_of(self.export(owners), self.app)

    def export(self, owners=None):
        manifest = self.core.state.manifest
        return stock_export(self.config, manifest, self.model, owners or {}, number=0, weights="")

    def run(self, version=None):
        """To that version or, with none, to the end of the run."""
        self._settle()
        while not (self.core.over if version is None else self.core.state.run.version >= version):
            tasks = {name: self.core.poll(Caller(name, 1)).task for name in self.trainers}
            work = [(name, task) for name, task in tasks.items() if task]
            assert work, "nobody has a task"
            with ThreadPoolExecutor(
                len(work), initializer=torch.set_num_threads, initargs=(1,)
            ) as pool:
                list(pool.map(lambda pair: self._do(*pair), work))
        return self

    def _report_spend(self, name):
        if self.guards:
            self.core.report_spend(Caller(name, 1), self.guards[name].budget.spend)

    def _write(self, arrays):
        self.blobs[digest := digest_of(arrays)] = dict(arrays)
        return digest

    def _settle(self):
        while jobs := self.core.settle().jobs:
            for job in jobs:
                work = Aggregation(self.config, self.manifest, self.blobs.get, self._write)
                self.core.done(job, work.run(job))
        for name, client in self.core.state.clients.items():
            self.personal[name] = self._candidates.get(client.applied_task, {})

    def _do(self, name, task):
        caller, trainer, data, steps = (
            Caller(name, 1),
            self.trainers[name],
            self.data[name],
            count(),
        )

        def exchange(key, values):
            part = Contribution(next(steps), key, np.array(values, float))
            self.core.exchange(caller, task.id, part)
            self._settle()
            self._turn.notify_all()
            average = self._turn.wait_for(lambda: self.core.exchange(caller, task.id, part), 20)
            self.exchanges += name == "c0"
            return average.values, average.members

        with self._turn:
            built = {} if task.kind == Kind.INITIAL else self._built
            shared, stop = built | self.read(*task.bundles), threading.Event()
            job = Job(name, task.version, shared, self.personal[name], data, data, stop, exchange)
            result = self._result(trainer, task, job)
            if task.id in self.core.state.live:  # A masked sum may have gone on without it.
                version = task.version if task.kind == Kind.TRAINING else None
                hand_in(self.core, caller, Claim(task.id, "r", version), result, self._write)
            self._settle()

    def _result(self, trainer, task, job):
        guard, handler = self.guards.get(job.client), HANDLERS.get(task.kind)
        scope = Scope(self._recipe, self.manifest, task.version, job.shared, samples=len(job.train))
        if guard:
            sizes = Sizes(len(job.train), len(job.test), 0)
            scope = guard.scope(self.manifest, task, sizes)._replace(model=job.shared)
        if task.kind in MASKING_STEPS:
            return guard.reply(task, scope)
        if guard and task.kind != Kind.INITIAL:
            compute = handler(task, trainer).compute
            computed, result = private.released(guard, task, scope, job, compute)
        else:
            computed = handler(task, trainer).compute(job)
            result = aggregator_for(task.kind, scope).encode(computed.value)
        if task.kind == Kind.INITIAL and not self._scores_start:
            result = result._replace(figures={})
        if task.kind == Kind.TRAINING:
            self.updates[job.client] = computed.value.arrays
            self._candidates[task.id] = computed.personal
        return result


def same(found, expected, exactly=False, but=()):
    """Every tensor of `expected`, whether arrays or a state dict."""
    for name, value in expected.items():
        if not name.endswith(("num_batches_tracked", *but)):
            tolerances = {"rtol": 0, "atol": 0} if exactly else {"rtol": 1e-4, "atol": 1e-5}
            np.testing.assert_allclose(found[name], value, err_msg=name, **tolerances)


def module(arrays, build=small_cnn):
    model = build()
    model.load_state_dict({name: torch.tensor(a) for name, a in arrays.items()}, strict=False)
    return model
