"""The work of a task: measuring, training and evaluating."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext, suppress
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import structlog
import torch
from torch import Tensor, nn

from fedkeel import seeds
from fedkeel.app import App, Task
from fedkeel.batch import Batch
from fedkeel.errors import TaskError
from fedkeel.methods.objectives.plain import Plain
from fedkeel.methods.training import LocalTraining, Recording, Stepper
from fedkeel.nn._arrays import as_tensor, to_array
from fedkeel.nn._calibrate import calibrate_all
from fedkeel.privacy import accounting
from fedkeel.privacy.clipped_moments import ClippedMoments
from fedkeel.protocol.passes import Ask
from fedkeel.protocol.tasks import ACCURACY, Kind, Score
from fedkeel.settings.config import Recipe
from fedkeel.settings.training import Training as TrainingSettings
from fedkeel.tensors.bundles import DTYPES, Array, Arrays
from fedkeel.tensors.manifest import DELTA, Channel, Role
from fedkeel.tensors.moments import Statistics
from fedkeel.tensors.packing import unpacked
from fl_client.app_state.generators import generators_in, reseed, seed_everything
from fl_client.app_state.snapshot import Snapshot
from fl_client.app_state.variables import Variables
from fl_client.compute.app_checks import check_app
from fl_client.compute.batching import Batches, Batching, Samples
from fl_client.compute.features import sums_of_features
from fl_client.compute.model_slot import ModelSlot
from fl_client.compute.scoring.scorer import Scorer
from fl_client.compute.training import dp_sgd, graphs
from fl_client.compute.training.compiled import CompiledStep
from fl_client.compute.training.optimisers import Optimisers
from fl_client.compute.training.own_loop import Report, run_own_loop
from fl_client.compute.training.task_state import read_state, stored_state
from fl_client.data.base import Data
from fl_client.job import Built, Job, alone

log = structlog.get_logger()

ADOPTION_SAMPLES = 512  # The most that a client measures, to get statistics of its own.

# A method's own state, and the error of packing. Both are stored with the personal tensors, and so
# are kept exactly when their update is applied.
_KEPT, _OWED = Channel("kept"), Channel("owed")
_UNSTORED = Channel("unstored")  # Buffers outside the state dict, which stay with their client.


class Training(NamedTuple):
    """The result of training: the update to send, and the personal state to keep."""

    update: dict[str, Array]
    personal: dict[str, Array]
    loss: float | None
    samples: int
    reported: Mapping[str, float]  # By an app's own loop.


class Trainer:
    """Measures, trains and evaluates. A result depends only on its job, not on earlier ones."""

    def __init__(self, recipe: Recipe, app: App, device: torch.device) -> None:
        check_app(recipe, app)
        self.slot = slot = ModelSlot(recipe, app, device)
        self.notes: list[str] = []  # What was concluded from the app's model, for its user.
        if recipe.lr_follows_model and slot.is_pretrained():
            recipe = recipe.with_values({"training.lr": recipe.fine_tuning_lr})
            self.notes.append(f"the app's model is pretrained, so training.lr is {recipe.lr:g}")
        if slot.has_teacher and recipe.method.norm != "bn":
            self.notes.append(
                "part of the app's model is a copy that takes no gradient, such as a mean teacher, "
                f"so both keep plain batch norm in place of {recipe.method.norm}"
            )
        self.recipe, self.app, self.device = recipe, app, device
        self._generators = Variables(app, slot.model).generators if app != App() else []
        self._state: dict[str, Any] = {}  # The app's, for the client whose task is in hand.
        self._batching = Batching(app, slot.model, device, slot.channels_last)
        self.scorer = Scorer(recipe, app, self._batching, device)
        self._optimisers = Optimisers(recipe.training, app, slot.model)
        training = recipe.training
        is_plain = training.optimiser == "sgd" and not training.class_weights
        # An app's code may branch, or wait for the GPU, which a replay would not.
        can_replay = is_plain and app == App()
        self.replays = can_replay and training.cuda_graphs and device.type == "cuda"
        self.compiles = can_replay and training.compile and device.type == "cpu"
        if training.compile and not self.compiles:
            log.warning("not compiled", why="that needs a CPU, SGD, no class weights and no app")

    def built(self) -> Built:
        manifest = self.slot.manifest
        return Built(
            self.recipe, manifest, self.slot.read(manifest.names(Role.CONSTANT)), self.notes
        )

    def count(self, job: Job, kind: str, ask: Ask) -> Mapping[str, Any]:
        """Answers the one pass of a network, for `training.fit_head`."""
        if kind != Kind.FEATURES or job.version or not self.recipe.training.fit_head:
            raise TaskError(f"the server's {kind} task does not fit the run's settings")
        self._begin(job, "features")
        size = 1 if self._by_record else self.recipe.training.pass_batch_size
        batches = self.feed(job, job.train.batches(np.arange(len(job.train)), size, None))
        return sums_of_features(
            self.slot.model.eval(), batches, self.recipe, ask.shapes["cross"][0]
        )

    def _begin(self, job: Job, purpose: str) -> np.random.Generator:
        """Loads the job's weights and seeds every generator. Returns the job's own generator."""
        self.slot.load(job.shared, job.personal)
        if self._batching.must_try_step and purpose != "training":
            model = self.slot.model
            with Snapshot(model, self.app).restored() if self._by_record else nullcontext():
                self._batching.try_step(model, job.any_data)
            self.slot.load(job.shared, job.personal)
        self._version = job.version
        seed = seeds.derive(self.recipe.seed, job.version, job.client, purpose)
        if job.salt:
            seed = seeds.derive(seed, job.salt)
        seed_everything(seed)
        of_data = generators_in([job.train, job.test, job.validation] if self.app.data else ())
        reseed([*self._generators, *of_data], seed)
        return np.random.default_rng(seed)

    def feed(self, job: Job, batches: Iterator[Batch]) -> Iterator[Batch]:
        """Makes batches ready for the model and the loss."""
        return map(self._batching.for_loss, _until_stopped(job, batches))

    def read(
        self, job: Job, data: Data, order: Array, random: np.random.Generator | None = None
    ) -> Iterator[Batch]:
        """Returns these samples in large batches, for a pass that only looks at the layers."""
        batches = data.batches(order, self.recipe.training.pass_batch_size, random)
        return map(self._batching.for_moments, _until_stopped(job, batches))

    def measure(self, job: Job, first: Sequence[str] = ()) -> Statistics:
        """Returns the moments of a sample of the data, augmented as it is in training.

        `first` names the layers that are to get their first statistics, under a privacy level.
        """
        random, norm = self._begin(job, "statistics"), self.recipe.norm
        if self._by_record:
            return self._measure_by_record(job, random, first)
        size = norm.sample_size(len(job.train))
        sample = random.permutation(len(job.train))[:size]
        batches = self.read(job, job.train, sample, random)
        return Statistics(len(sample), norm.measure(self.slot.model, batches))

    @property
    def _by_record(self) -> bool:
        return self.recipe.privacy.level == "record"

    def _records(
        self, job: Job, random: np.random.Generator, prepare: Callable[[Batch], Batch]
    ) -> dp_sgd.Alone | dp_sgd.Together:
        def read(order: Array, size: int) -> Iterator[Batch]:
            return map(prepare, _until_stopped(job, job.train.batches(order, size, random)))

        return dp_sgd.passes_for(self.slot.model, self.recipe, self.app, job.train, read)

    def _measure_by_record(
        self, job: Job, random: np.random.Generator, first: Sequence[str]
    ) -> Statistics:
        norm, size = self.recipe.norm, job.stated_samples or len(job.train)
        manifest, cost = self.slot.manifest, self.recipe.costs(size).moments
        if first:
            cost = accounting.cost_of_first_statistics(self.recipe, manifest.layers)
        return dp_sgd.private_moments(
            norm,
            ClippedMoments(norm, manifest, job.shared, first),
            self._records(job, random, self._batching.for_moments),
            len(job.train),
            size,
            cost,
        )

    def _steps_by_record(self, site: "_Site", task: LocalTraining) -> None:
        parameters = [p for p in task.model.parameters() if p.requires_grad]
        size = site.job.stated_samples or len(site.job.train)
        site.records_read = dp_sgd.private_steps(
            task,
            self.optimiser(parameters, task.lr),
            self._records(site.job, site.random, self._batching.for_loss),
            len(site.job.train),
            size,
            self.recipe.costs(size).update,
            self.recipe.privacy.fixed_clip or 1,
        )

    def train(self, job: Job) -> Training:
        """Trains the received weights on the client's data, as the norm and objective say."""
        recipe, slot = self.recipe, self.slot
        random = self._begin(job, "training")
        slot.load_unstored(self._tensors(job.personal, _UNSTORED.key("")))
        task, site = self._local_training(job, random)
        if self._by_record:
            self._run(task, site, partial(self._steps_by_record, site))
            report = Report(None)
        else:
            report = self._run(task, site, recipe.objective.train)
        recipe.norm.end(task)
        if not self.app.train:
            slot.check_modes()
        update, personal = self._changes(job)
        update |= self._sent(task) | slot.changed_buffers(job.shared)
        personal |= slot.read(slot.manifest.names(Role.PERSONAL))
        personal |= {_KEPT.key(name): to_array(tensor) for name, tensor in task.kept.items()}
        # A method may keep a whole state dict, whose constants may hold anything.
        constants = {_KEPT.key(name) for name in slot.manifest.names(Role.CONSTANT)}
        if not all(np.isfinite(v).all() for name, v in personal.items() if name not in constants):
            raise _diverged()
        personal |= stored_state(self._state)
        for name in slot.changed_unstored():
            personal[_UNSTORED.key(name)] = to_array(slot.model.get_buffer(name))
        samples = site.records_read + site.batches_read * recipe.training.batch_size
        return Training(update, personal, report.loss, samples, report.figures)

    def _run(
        self, task: LocalTraining, site: "_Site", steps: Callable[[LocalTraining], None]
    ) -> Report:
        """Trains by the app's own loop if it has one, and otherwise by `steps`."""
        with task.cleanup:
            self.recipe.norm.begin(task)
            if self.app.train:
                report = self._run_own_loop(task, site)
            else:
                steps(task)
                report = Report(task.mean_loss if task.has_losses else None)
        if not math.isfinite(report.loss or 0):
            raise _diverged()
        return report

    def _run_own_loop(self, task: LocalTraining, site: "_Site") -> Report:
        assert self.app.train
        if task.after_gradients or task.rates:
            raise TaskError(
                f"{self.recipe.method.norm}, as it is set, must see each step, which the app's own "
                "train hides; use another norm, or give the app a step in place of train"
            )

        def start() -> Iterator[Any]:
            for batch in _until_stopped(site.job, site.unprepared()):
                self.slot.hold_norms()  # The loop may have called model.train().
                yield self._batching.whole(batch)

        data, training = site.job.train, site.training
        count, size = data.batch_count(training), training.batch_size
        random = site.random.spawn(1)[0]  # The task's own numbers are left as they are.

        def order() -> Array:
            """Takes from each epoch as many samples as its batches hold."""
            each = max(len(data) // size, 1) * size
            epochs = range(math.ceil(count * size / each))
            drawn = [np.resize(random.permutation(len(data)), each) for _ in epochs]
            return np.sort(np.concatenate(drawn)[: count * size])

        def before_sample() -> None:
            site.job.go_on()
            self.slot.hold_norms()

        dataset = Samples(data, count * size, order, before_sample, random)
        batches = Batches(start, count, size, dataset)
        report = run_own_loop(self.app.train, task.model, batches, self._app_task(task.lr))
        self.slot.check_local_tensors()
        if not site.batches_read and dataset.was_read:  # Through a loader of the app's own.
            site.batches_read = count
        task.step = site.batches_read
        return report

    def _app_task(self, lr: float) -> Task:
        trained = {n: p for n, p in self.slot.model.named_parameters() if p.requires_grad}
        settings = dict(self.recipe.model.settings)
        return Task(
            round=self._version + 1,
            rounds=self.recipe.rounds,
            lr=lr,
            device=self.device,
            settings=settings,
            parameters=trained,
            state=self._state,
        )

    def _local_training(
        self, job: Job, random: np.random.Generator, steps: int | None = None
    ) -> tuple[LocalTraining, "_Site"]:
        """Returns a task on the loaded model. `steps` replaces the settings' epochs or steps."""
        training = self.recipe.training
        if steps:
            training = training.model_copy(update={"steps": steps})
        site = _Site(self, job, random, training)
        self._state = read_state(job.personal, self.device)
        model, trained = self.slot.training(), self.slot.manifest.names(Role.TRAINED)
        parameters: dict[str, Any] = self.slot.tensors()
        task = LocalTraining(
            model,
            {name: parameters[name] for name in trained},
            job.version,
            self.recipe,
            site,
            self,
            received=self._tensors(job.shared, ""),
            kept=self._tensors(job.personal, _KEPT.key("")),
        )
        return task, site

    def _sent(self, task: LocalTraining) -> dict[str, Array]:
        """Returns what the methods add to the update, in the types that the server expects."""
        sent = {name: to_array(tensor) for name, tensor in task.sent.items()}
        expected = self.recipe.update_entries(self.slot.manifest, task.version) if sent else {}
        for name in sent.keys() & expected.keys():
            sent[name] = sent[name].astype(DTYPES[expected[name].spec.dtype], copy=False)
        return sent

    def optimiser(
        self, parameters: list[nn.Parameter], lr: float, recorded: bool = False
    ) -> Stepper:
        return self._optimisers.make(parameters, self._app_task(lr), recorded and self.compiles)

    def precision(self) -> AbstractContextManager[object]:
        if self.recipe.training.precision == "float32":
            return nullcontext()
        # No cache of cast weights: an objective may move them in mid-step.
        return torch.autocast(self.device.type, torch.bfloat16, cache_enabled=False)

    def recording(self) -> Recording | None:
        if self.compiles:
            return CompiledStep()
        return graphs.Recording() if self.replays else None

    def _changes(self, job: Job) -> tuple[dict[str, Array], dict[str, Array]]:
        """Returns the change to each trained tensor, and the error that packing it made.

        The client adds that error to its next update. That of a rotated one has no bias to mend.
        """
        manifest, changes = self.slot.manifest, {}
        entries = DELTA.like(manifest.of(Role.TRAINED))
        for name, weights in self.slot.read(manifest.names(Role.TRAINED)).items():
            weights = weights.astype(DTYPES[entries[DELTA.key(name)].spec.dtype], copy=False)
            weights -= job.shared[name]
            if not np.isfinite(weights).all():
                raise _diverged()
            if _OWED.key(DELTA.key(name)) in job.personal:
                weights += job.personal[_OWED.key(DELTA.key(name))]
            changes[DELTA.key(name)] = weights
        if (packing := self.recipe.update_packing) is None:
            return changes, {}
        seed = seeds.derive(self.recipe.seed, job.version, job.client, "rotation") % 2**62
        packed = packing.pack(changes, entries.values(), seed)
        if packing.is_rotated:
            return packed, {}
        arrived = unpacked(packed, entries)
        return packed, {_OWED.key(n): changes[n] - arrived[n] for n in changes if n not in packed}

    def _tensors(self, arrays: Arrays, prefix: str) -> dict[str, Tensor]:
        """Returns a method's state among `arrays`. Its names hold a "/"; the model's do not."""
        return {
            name.removeprefix(prefix): as_tensor(array).to(self.device, copy=True)
            for name, array in arrays.items()
            if "/" in name and name.startswith(prefix)
        }

    def evaluate(self, job: Job, batch_size: int | None = None) -> Score:
        """Scores the received model on the client's samples, and leaves it in the slot."""
        model = self.served(job)
        return self.scorer.score(model, job.test, job.validation, batch_size, job.go_on)

    def count_right(self, job: Job) -> Score:
        """Scores each sample alone, so that none can change what another adds, or fail the task.

        A split's samples are those that have an accuracy.
        """
        model, scores = self.served(job), []
        for data in (job.test, job.validation):
            each = []
            for index in range(len(data or ())):
                assert data
                with suppress(TaskError):
                    own = self.scorer.score(
                        model, data.subset(np.array([index])), None, 1, job.go_on
                    )
                    each.append(own.means.get(ACCURACY, -1))
            each = [accuracy for accuracy in each if 0 <= accuracy <= 1]
            scores.append(Score(len(each), None, {ACCURACY: sum(each)} if each else {}))
        return scores[0]._replace(validation=scores[1] if scores[1].samples else None)

    def own_model(self, job: Job) -> dict[str, Array]:
        """Returns the tensors in which this client's own served model differs from the job's."""
        self.served(job)
        return self.slot.differences_from(job.shared)

    def served(self, job: Job) -> nn.Module:
        """Loads the received model, fits it to this client as the settings say, and returns it.

        The first weights, version 0, are scored without `serving.personal`.
        """
        random = self._begin(job, "evaluation")
        if not job.personal:
            own = job.any_data
            sample = random.permutation(len(own))[:ADOPTION_SAMPLES]
            self.recipe.norm.adopt(self.slot.model.eval(), self.read(job, own, sample))
        if job.version > 0 and self.recipe.serving.personal and job.train:
            self._personalise(job, random, self.recipe.serving.steps, self.recipe)
        return self.slot.model.eval()

    def fitted(self, job: Job, steps: int, lr_scale: float) -> nn.Module:
        """Returns the received model after so many more steps, at a multiple of the first rate."""
        steady = {"training.schedule": "exponential", "training.lr_decay": 1, "training.warmup": 0}
        recipe = self.recipe.with_values(steady | {"training.lr": self.recipe.lr * lr_scale})
        self._personalise(job, self._begin(job, "fitting"), steps, recipe)
        return self.slot.model.eval()

    def _personalise(
        self, job: Job, random: np.random.Generator, steps: int, recipe: Recipe
    ) -> None:
        """Trains the loaded model on the client's data, and gives it that data's statistics."""
        if steps:
            self._version = job.version - 1  # An app is told of the round that made this version.
            task, site = self._local_training(job._replace(exchange=alone), random, steps)
            task.recipe = recipe
            if recipe.training.schedule == "cosine":  # It has reached 0 after the last round.
                task.version -= 1
            self._run(task, site, Plain().train)
        sample = random.permutation(len(job.train))[:ADOPTION_SAMPLES]
        calibrate_all(self.slot.model, self.read(job, job.train, sample, random))


def _until_stopped(job: Job, batches: Iterator[Batch]) -> Iterator[Batch]:
    for batch in batches:
        job.go_on()
        yield batch


def _diverged() -> TaskError:
    return TaskError("training diverged; lower training.lr")


@dataclass
class _Site:
    """Gives a method access to one job's data and loss. It implements `Site`."""

    trainer: Trainer
    job: Job
    random: np.random.Generator
    training: TrainingSettings
    batches_read: int = 0
    records_read: int = 0  # By DP-SGD.

    def unprepared(self) -> Iterator[Batch]:
        """Yields one pass of the task's batches, as the reader gives them."""
        for batch in self.job.train.training(self.training, self.random):
            self.batches_read += 1
            yield batch

    def batches(self) -> Iterator[Batch]:
        return self.trainer.feed(self.job, self.unprepared())

    def all_data(self) -> Iterator[Batch]:
        data, size = self.job.train, self.training.pass_batch_size
        return self.trainer.feed(self.job, data.batches(np.arange(len(data)), size, None))

    def class_counts(self, classes: int) -> Tensor:
        if (labels := self.job.train.labels()) is None:
            raise TaskError("this objective needs one class number for each sample; use another")
        return torch.tensor(
            np.bincount(labels[labels >= 0], minlength=classes), device=self.trainer.device
        )

    def first_state(self) -> Mapping[str, Tensor]:
        return self.trainer.slot.first_state

    def loss(self, output: Any, target: Any) -> Tensor:
        return self.trainer.scorer.loss(output, target)

    def exchange(self, key: str, values: Tensor) -> tuple[Tensor, int]:
        average, members = self.job.exchange(key, to_array(values).reshape(-1))
        return values.new_tensor(average).view_as(values), members
