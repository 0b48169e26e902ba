"""Runs the tasks of a process's clients: fetches the model, computes, and stores the result."""

import asyncio
import concurrent.futures
import itertools
import math
import threading
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple, Self, TypeVar

import numpy as np
import structlog

from fedkeel.errors import Refusal, TaskError
from fedkeel.protocol import regression, transport
from fedkeel.protocol.tasks import (
    ACCURACY,
    MASKING_STEPS,
    PRETRAINED,
    Assignment,
    Kind,
    MaskedValues,
    Reply,
    Score,
)
from fedkeel.tensors.blobs import Blobs, DamagedBlob
from fedkeel.tensors.bundles import Array, Arrays, digest_of
from fedkeel.tensors.manifest import Manifest, Role
from fedkeel.tensors.moments import Statistics
from fedkeel.v1 import federation_pb2 as pb
from fl_client.app_state.isolation import Isolation
from fl_client.apps import own_traceback
from fl_client.client_state import ClientState
from fl_client.compute.devices import determinism_advice, lasting_fault, memory_advice
from fl_client.compute.model_slot import FirstWeights
from fl_client.compute.trainer import Exchange, Job, Stopped, Trainer, Training, alone
from fl_client.compute.trainer_pool import TrainerPool
from fl_client.connection.link import CALL_S, Link
from fl_client.connection.transfers import Bundles, DamagedDownload
from fl_client.core import Failure, Trained, Work
from fl_client.metrics import Metrics
from fl_client.personal_model import PersonalModel
from fl_client.privacy.guard import Guard
from fl_client.unfit import unfit_on_error
from fl_client.watchdog import Stuck

log = structlog.get_logger()

_STOP_CHECK_S = 0.1

Result = Trained | Statistics | Score | Reply | MaskedValues | Failure | None
Done = TypeVar("Done", Training, Statistics, Score)


class _Built(NamedTuple):
    """What is known of the model once it has been built."""

    manifest: Manifest
    constants: dict[str, Array]
    notes: list[str]


def _built(trainer: Trainer) -> _Built:
    manifest = trainer.slot.manifest
    return _Built(manifest, trainer.slot.read(manifest.names(Role.CONSTANT)), trainer.notes)


async def _reply(guard: Guard | None, task: Assignment) -> Reply | Failure:
    """Answers a step of a masked sum, which needs no model."""
    if guard is None:
        return Failure(f"the run has no privacy.masking, so it has no {task.kind} task")
    replying = asyncio.ensure_future(asyncio.to_thread(guard.reply, task))
    try:
        return await asyncio.shield(replying)
    except TaskError as error:
        return Failure(str(error))
    finally:
        await asyncio.wait([replying])  # Also when cancelled, since it writes to the folder.


def _never(key: str, values: Array) -> tuple[Array, int]:
    raise TaskError("a method exchanges values in mid-step, which [privacy] cannot cover")


def _outcome(result: Training | Statistics | Score) -> object:
    """Returns what the server would take from a result."""
    if isinstance(result, Score):
        return [(split.loss, split.totals) for split in result.splits.values()]
    return digest_of(result.update if isinstance(result, Training) else result.to_arrays())


def _rounded(loss: float | None) -> float | None:
    return None if loss is None else round(loss, 4)


class TaskRunner:
    """Turns a task into a result. All clients of a process share one."""

    def __init__(
        self, trainers: TrainerPool, built: _Built, link: Link, metrics: Metrics, cache: Blobs
    ) -> None:
        self.manifest = built.manifest
        self.note = ""  # What was loaded of model.weights, if this process made the first weights.
        self.notes = built.notes
        self.isolation: Isolation | None = None  # Only simulated clients share an app.
        self._trainers = trainers
        self._link = link
        self._metrics = metrics
        # A client that has built the same frozen weights itself never fetches them.
        self.bundles = Bundles(link, built.manifest, built.constants, cache)
        for kind in Kind:
            metrics.phase.labels(kind)

    @classmethod
    async def open(cls, trainers: TrainerPool, link: Link, metrics: Metrics, cache: Blobs) -> Self:
        return cls(trainers, await trainers.use(_built), link, metrics, cache)

    async def do(self, client_state: ClientState, work: Work, stop: threading.Event) -> Result:
        """Returns the task's result, a Failure, or None if the work was stopped."""
        if client_state.guard:
            with unfit_on_error():  # The device then sits the run out, and is drawn no more.
                client_state.guard.check_own_budget(work.task, len(client_state.data.train))
        if work.task.kind in MASKING_STEPS:
            return await _reply(client_state.guard, work.task)
        if work.task.kind is Kind.SUPPLY:
            frozen = {name: self.bundles.built[name] for name in work.task.tensors}
            return Trained(await asyncio.to_thread(client_state.folder.put, frozen), "", None)
        try:
            shared = await self.bundles.of(client_state.caller, work.task)
        except DamagedDownload as error:
            return Failure(str(error))
        exchange = self._exchange(client_state.caller, work.task, stop)
        try:
            return await self._trainers.use(
                lambda trainer: self._compute(trainer, client_state, work, shared, stop, exchange),
                f"the {work.task.kind} task",
            )
        except (RuntimeError, MemoryError) as error:  # While a further slot was being made.
            self._check_device(error)
            if advice := memory_advice(error, self._trainers.device):
                return Failure(advice)
            raise

    def _check_device(self, error: BaseException) -> None:
        """Raises Stuck if the error has left CUDA unusable for this process."""
        if fault := lasting_fault(error, self._trainers.device):
            log.error("stuck", why=f"CUDA has failed ({fault})", exception=own_traceback(error))
            raise Stuck(
                f"CUDA has failed for the rest of this process ({fault}); start the client again "
                "and, if this repeats, look for a bad label or index with --device cpu"
            )

    def _exchange(self, caller: pb.Caller, task: Assignment, stop: threading.Event) -> Exchange:
        """Returns a function with which the training thread averages over the cohort."""
        loop, steps = asyncio.get_running_loop(), itertools.count()

        async def average(request: pb.ExchangeRequest) -> tuple[Array, int]:
            timeout = transport.POLL_S + CALL_S
            while True:
                answer = await self._link.call(
                    lambda stubs: stubs.federation.Exchange(request, timeout=timeout)
                )
                if answer.members:
                    for direction in ("sent", "received"):
                        self._metrics.bytes.labels(direction).inc(8 * len(answer.values))
                    return np.array(answer.values), answer.members

        def exchange(key: str, values: Array) -> tuple[Array, int]:
            request = pb.ExchangeRequest(
                caller=caller, task=task.id, step=next(steps), key=key, values=values.tolist()
            )
            future = asyncio.run_coroutine_threadsafe(average(request), loop)
            with self._trainers.standing_aside():
                while not concurrent.futures.wait([future], _STOP_CHECK_S).done:
                    if stop.is_set():
                        future.cancel()
                        raise Stopped
            try:
                return future.result()
            except (Refusal, concurrent.futures.CancelledError):
                raise Stopped from None  # The next poll tells what has happened.

        return exchange

    def _compute(
        self,
        trainer: Trainer,
        client_state: ClientState,
        work: Work,
        shared: Arrays,
        stop: threading.Event,
        exchange: Exchange,
    ) -> Result:
        """Runs in a compute thread. Turns an error in the task into a Failure."""
        kind, client, data = work.task.kind, client_state.caller.client, client_state.data
        if kind is Kind.INITIAL:  # Weights that do not fit end the client: no other task can come.
            first = self._first_weights(trainer, shared, work.task.tensors)
            reported = {PRETRAINED: 1.0} if first.pretrained else {}
            return Trained(client_state.folder.put(first.tensors), "", None, reported)
        try:
            personal = dict(client_state.folder.blobs.open(work.personal)) if work.personal else {}
        except DamagedBlob as error:
            log.error("personal state lost; starting it afresh", client=client, why=str(error))
            personal = {}
        if not (data.test or data.validation if kind is Kind.EVALUATION else data.train):
            return Failure(f"the client no longer holds data for {kind}")
        version, validation = work.task.version, data.validation
        job = Job(
            client, version, shared, personal, data.train, data.test, stop, exchange, validation
        )
        guard = client_state.guard
        try:
            if guard:
                job = job._replace(salt=guard.admit(work.task, len(data.train)), exchange=_never)
            with (
                self._metrics.phase.labels(kind).track_inprogress(),
                self._metrics.phase_seconds.labels(kind).time(),
            ):
                result = self._perform(trainer, kind, job)
            sent = self._guarded(guard, work.task, job, result) if guard else result
        except Stopped:
            return None
        except TaskError as error:
            return Failure(str(error))
        except (Exception, SystemExit) as error:
            self._check_device(error)
            if advice := memory_advice(error, trainer.device) or determinism_advice(error):
                return Failure(advice)
            log.error("task crashed", client=client, kind=str(kind), exception=own_traceback(error))
            # The error's text may quote a sample, so it stays on the device.
            return Failure(f"{type(error).__name__}; the client's log has the traceback")
        if isinstance(sent, Training):
            put = client_state.folder.put
            update, personal_state = put(sent.update, is_update=True), put(sent.personal)
            return Trained(update, personal_state, sent.loss, sent.reported)
        if kind is Kind.EVALUATION and trainer.recipe.serving.personal:
            own = trainer.slot.differences_from(shared)
            PersonalModel(client_state.folder.folder).save(work.task.bundles, own)
        return sent

    def _guarded(
        self, guard: Guard, task: Assignment, job: Job, result: Training | Statistics | Score
    ) -> Training | Statistics | Score | MaskedValues:
        """Returns a result as [privacy] lets it leave the device."""
        samples = len(job.train)
        if isinstance(result, Statistics):
            return guard.moments(task, samples, self.manifest, job.shared, result)
        if isinstance(result, Score):
            return guard.score(task, result)
        update = guard.update(task, samples, self.manifest, result.update, result.loss)
        return result._replace(update=dict(update), loss=None, reported={})

    def _first_weights(
        self, trainer: Trainer, stock: Arrays, frozen: Sequence[str]
    ) -> FirstWeights:
        first = trainer.slot.first_weights(stock, frozen)
        self.note = first.note
        if stock:
            log.info("first weights loaded", note=self.note)
        self.bundles.keep_constants_of(first.tensors)
        return first

    def _apart(self, trainer: Trainer, kind: Kind, job: Job, work: Callable[[Job], Done]) -> Done:
        """Does the work so that no other client's task is affected by it."""
        if self.isolation is None:
            return work(job)
        recipe = trainer.recipe
        is_repeatable = (trainer.device.type == "cpu" or recipe.round.deterministic) and not (
            recipe.privacy.level == "record" or recipe.norm.exchanges(job.version)
        )

        def repeats_alike(first: Done) -> bool:
            second = work(job._replace(exchange=alone))
            return not is_repeatable or _outcome(first) == _outcome(second)

        model = trainer.slot.model
        return self.isolation.run(job.client, kind, model, partial(work, job), repeats_alike)

    def _perform(self, trainer: Trainer, kind: Kind, job: Job) -> Training | Statistics | Score:
        """Calls the trainer, and records the task in the log and the metrics."""
        metrics = self._metrics
        result: Training | Statistics | Score
        if kind is Kind.STATISTICS:
            result = self._apart(trainer, kind, job, trainer.measure)
        elif kind is Kind.TRAINING:
            began = time.monotonic()
            result = self._apart(trainer, kind, job, trainer.train)
            metrics.pace = result.samples / (time.monotonic() - began)
            number, loss = job.version + 1, _rounded(result.loss)
            metrics.round.set(number)
            metrics.loss.set(math.nan if result.loss is None else result.loss)
            log.info("trained", client=job.client, round=number, samples=result.samples, loss=loss)
        else:
            result = self._apart(trainer, kind, job, trainer.evaluate)
            means = regression.finished(result.means, trainer.recipe.model.label_std)
            if ACCURACY in means:
                metrics.accuracy.set(means[ACCURACY])
            shown = {name: round(mean, 4) for name, mean in means.items()}
            loss = _rounded(result.loss)
            log.info("evaluated", client=job.client, round=job.version, loss=loss, metrics=shown)
        metrics.samples.labels(kind).inc(result.samples)
        return result
