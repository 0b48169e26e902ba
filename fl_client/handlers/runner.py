"""Runs the tasks of a process's clients: fetches the model, computes, and stores the result."""

import asyncio
import concurrent.futures
import itertools
import threading
import time
from collections.abc import Awaitable, Callable
from functools import partial
from typing import TYPE_CHECKING, Self, TypeAlias

import numpy as np
import structlog

from fedkeel.aggregators import AGGREGATORS
from fedkeel.aggregators.base import Scope
from fedkeel.aggregators.gains import Rival
from fedkeel.errors import Refusal, TaskError, UserError
from fedkeel.privacy import group
from fedkeel.protocol import transport
from fedkeel.protocol.tasks import (
    EXCHANGE,
    MASKING_STEPS,
    TEST,
    TRAINING,
    TRAINING_LOSS,
    VALIDATION,
    Assignment,
    Kind,
    Result,
)
from fedkeel.tensors.blobs import Blobs, DamagedBlob
from fedkeel.tensors.bundles import Array, Arrays, digest_of
from fedkeel.v1 import federation_pb2 as pb
from fl_client.apps import own_traceback
from fl_client.client_state import ClientState
from fl_client.connection.diagnosis import Unreachable
from fl_client.connection.link import CALL_S, Link
from fl_client.connection.transfers import Bundles, DamagedDownload, fetch
from fl_client.core import Failure, Trained, Work
from fl_client.counter import Counter
from fl_client.handlers import private
from fl_client.handlers.base import Computed, Handler, Worker
from fl_client.handlers.baseline import CompareWithAlone
from fl_client.handlers.contest import CompareWithRival
from fl_client.handlers.evaluation import Evaluate
from fl_client.handlers.passes import Count
from fl_client.handlers.training import Measure, Train
from fl_client.handlers.weights import BuildFirstWeights, SupplyFrozen
from fl_client.job import Built, Exchange, Job, RivalScore, Stopped, alone
from fl_client.metrics import Metrics
from fl_client.privacy.groups import DataChanged
from fl_client.privacy.guard import Guard
from fl_client.unfit import Unfit, unfit_on_error
from fl_client.watchdog import Stuck

if TYPE_CHECKING:  # A run with no network loads no PyTorch.
    from fl_client.app_state.isolation import Isolation
    from fl_client.compute.trainer_pool import TrainerPool

Workers: TypeAlias = "TrainerPool | Counter"

log = structlog.get_logger()

HANDLERS: dict[str, type[Handler]] = {
    Kind.INITIAL: BuildFirstWeights,
    Kind.SUPPLY: SupplyFrozen,
    Kind.STATISTICS: Measure,
    Kind.FIRST_STATISTICS: Measure,
    Kind.TRAINING: Train,
    Kind.EVALUATION: Evaluate,
    Kind.BASELINE: CompareWithAlone,
    Kind.CONTEST: CompareWithRival,
    **dict.fromkeys((Kind.SURVEY, Kind.ODDITIES, Kind.HISTOGRAMS, Kind.FEATURES), Count),
}
_STOP_CHECK_S = 0.1

Outcome = Trained | Result | Failure | None
ScoreRival = Callable[[ClientState, Rival, Arrays, threading.Event], Awaitable[RivalScore]]


async def _reply(guard: Guard | None, task: Assignment, scope: Scope) -> Result | Failure:
    """Answers a step of a masked sum, which needs no model."""
    if guard is None:
        return Failure(f"the run has no privacy.masking, so it has no {task.kind} task")
    replying = asyncio.ensure_future(asyncio.to_thread(guard.reply, task, scope))
    try:
        return await asyncio.shield(replying)
    except TaskError as error:
        return Failure(str(error))
    except UserError as error:
        raise Unfit(error, str(error)) from None
    finally:
        await asyncio.wait([replying])  # Also when cancelled, since it writes to the folder.


class TaskRunner:
    """Turns a task into a result. All clients of a process share one."""

    def __init__(
        self, trainers: Workers, built: Built, link: Link, metrics: Metrics, cache: Blobs
    ) -> None:
        self.manifest, self._recipe = built.manifest, built.recipe
        self.note = ""  # What was loaded of model.weights, if this process made the first weights.
        self.notes = built.notes
        self.isolation: Isolation | None = None  # Only simulated clients share an app.
        self.score_rival: ScoreRival | None = None
        self.may_fit = True
        self._trainers = trainers
        self._link = link
        self._metrics = metrics
        # A client that has built the same frozen weights itself never fetches them.
        self.bundles = Bundles(link, built.manifest, built.constants, cache)
        for kind in Kind:
            metrics.phase.labels(kind)

    @classmethod
    async def open(cls, trainers: Workers, link: Link, metrics: Metrics, cache: Blobs) -> Self:
        return cls(trainers, await trainers.use(lambda own: own.built()), link, metrics, cache)

    async def do(self, client_state: ClientState, work: Work, stop: threading.Event) -> Outcome:
        """Returns the task's result, a Failure, or None if the work was stopped."""
        kind, samples = work.task.kind, len(client_state.data.train)
        if kind not in HANDLERS and kind not in MASKING_STEPS:
            return Failure(f"this device has no handler for {kind!r:.80} tasks")
        scope = Scope(
            self._recipe, self.manifest, work.task.version, samples=samples, size=work.task.size
        )
        if client_state.guard:
            with unfit_on_error():  # The device then sits the run out, and is drawn no more.
                scope = client_state.guard.scope(self.manifest, work.task, client_state.sizes)
                client_state.guard.budget.check_own(work.task, scope)
        if kind in MASKING_STEPS:
            return await _reply(client_state.guard, work.task, scope)
        try:
            scope = scope._replace(model=await self.bundles.of(client_state.caller, work.task))
        except DamagedDownload as error:
            return Failure(str(error))
        data, exchange = client_state.data, self._exchange(client_state, work.task, stop)
        name, version = client_state.caller.client, work.task.version
        job = Job(name, version, scope.model, {}, data.train, data.test, stop, exchange)
        job = job._replace(may_fit=self.may_fit)
        if kind == Kind.CONTEST:
            rival = await self._rival(client_state, work.task, stop)
            if not isinstance(rival, RivalScore):
                return rival
            job, scope = job._replace(rival=rival), scope._replace(rival=rival.weights)
        try:
            return await self._trainers.use(
                lambda trainer: self._compute(trainer, client_state, work, scope, job),
                f"the {work.task.kind} task",
            )
        except (RuntimeError, MemoryError) as error:  # While a further slot was being made.
            if advice := self._trainers.advice_on(error):
                return Failure(advice)
            raise

    async def _rival(
        self, client: ClientState, task: Assignment, stop: threading.Event
    ) -> RivalScore | Failure | None:
        if not (self.score_rival and task.tensors) or self._recipe.privacy.level:
            return Failure("the server's contest does not fit the run's settings")
        try:
            told, *bundles = [await fetch(self._link, client.caller, own) for own in task.tensors]
            tensors = {name: array for bundle in bundles for name, array in bundle.items()}
            return await self.score_rival(client, Rival.from_bundle(told), tensors, stop)
        except Stopped:
            return None
        except (Refusal, Stuck, Unreachable):
            raise
        except (Exception, SystemExit) as error:  # Its text may quote a sample.
            log.error("promoted model not scored", exception=own_traceback(error))
            return Failure("it cannot score the promoted model; its own log says why")

    def _exchange(self, client: ClientState, task: Assignment, stop: threading.Event) -> Exchange:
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
                caller=client.caller,
                task=task.id,
                step=next(steps),
                key=key,
                values=values.tolist(),
            )
            if client.sent:
                client.sent.note(EXCHANGE, request.ByteSize(), detail=key)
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
        trainer: Worker,
        client_state: ClientState,
        work: Work,
        scope: Scope,
        job: Job,
    ) -> Outcome:
        """Runs in a compute thread. Turns an error in a task that reads data into a Failure."""
        task, client, data = work.task, client_state.caller.client, client_state.data
        handler, reads = HANDLERS[task.kind](task, trainer), AGGREGATORS[task.kind].reads
        if not reads:  # Weights that do not fit end the client: no other task can come.
            return self._built_from_nothing(handler.compute(job), job, task, client_state)
        try:
            personal = dict(client_state.folder.blobs.open(work.personal)) if work.personal else {}
        except DamagedBlob as error:
            log.error("personal state lost; starting it afresh", client=client, why=str(error))
            personal = {}
        splits = {TRAINING: data.train, TEST: data.test, VALIDATION: data.validation}
        if not any(splits[split] for split in reads):
            return Failure(f"the client no longer holds data for {task.kind}")
        job, guard = job._replace(personal=personal, validation=data.validation), client_state.guard
        if group.NUMBER in scope.model:
            job = job._replace(train=data.fixed_for(int(scope.model[group.NUMBER][0])))
        compute = partial(self._perform, handler, scope, client_state)
        try:
            if guard:
                computed, result = private.released(guard, task, scope, job, compute)
            else:
                computed = compute(job)
                result = AGGREGATORS[task.kind](scope).encode(computed.value)
        except Stopped:
            return None
        except TaskError as error:
            return Failure(str(error))
        except DataChanged as error:
            raise Unfit(error, str(error)) from None
        except (Exception, SystemExit) as error:
            if advice := self._trainers.advice_on(error):
                return Failure(advice)
            log.error("task crashed", client=client, kind=task.kind, exception=own_traceback(error))
            # The error's text may quote a sample, so it stays on the device.
            return Failure(f"{type(error).__name__}; the client's log has the traceback")
        return (
            _stored(result, computed.personal, client_state, is_update=True)
            if handler.is_stored
            else result
        )

    def _built_from_nothing(
        self, computed: Computed, job: Job, task: Assignment, client_state: ClientState
    ) -> Trained:
        if task.kind == Kind.INITIAL:
            self.note = computed.note
            self.bundles.keep_constants_of(computed.value.arrays)
            if job.shared:
                log.info("first weights loaded", note=self.note)
        return _stored(computed.value, {}, client_state, is_update=False)

    def _perform(
        self, handler: Handler, scope: Scope, client_state: ClientState, job: Job
    ) -> Computed:
        """Computes a value, and records that in the log and the metrics."""
        metrics, kind, began = self._metrics, handler.task.kind, time.monotonic()
        is_apart = self.isolation and self._recipe.has_network
        with (
            metrics.phase.labels(kind).track_inprogress(),
            metrics.phase_seconds.labels(kind).time(),
        ):
            computed = self._apart(handler, job, scope) if is_apart else handler.compute(job)
        if self._recipe.privacy.level == "record":  # The true count would tell of the records.
            computed = computed._replace(samples=scope.samples)
        metrics.samples.labels(kind).inc(computed.samples)
        handler.report(job, computed, time.monotonic() - began, metrics, client_state.folder)
        return computed

    def _apart(self, handler: Handler, job: Job, scope: Scope) -> Computed:
        """Does the work so that no other simulated client's task is affected by it."""
        assert self.isolation
        trainer, recipe, kind = handler.network, self._recipe, handler.task.kind
        is_repeatable = (trainer.device.type == "cpu" or recipe.round.deterministic) and not (
            recipe.privacy.level == "record" or recipe.norm.exchanges(job.version)
        )

        def taken_from(computed: Computed) -> object:
            """Returns what the server would take in. An app's own figures may hold a time."""
            arrays, figures = AGGREGATORS[kind](scope).encode(computed.value)
            return digest_of(arrays), None if handler.is_stored else figures

        def repeats_alike(first: Computed) -> bool:
            second = handler.compute(job._replace(exchange=alone))
            return not is_repeatable or taken_from(first) == taken_from(second)

        work = partial(handler.compute, job)
        return self.isolation.run(job.client, kind, trainer.slot.model, work, repeats_alike)


def _stored(
    result: Result, personal: Arrays, client_state: ClientState, is_update: bool
) -> Trained:
    put, figures = client_state.folder.put, dict(result.figures)
    loss = figures.pop(TRAINING_LOSS, None)
    return Trained(put(result.arrays, is_update), put(personal), loss, figures)
