"""Runs the core: applies events, stores their effects, and only then answers."""

import asyncio
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeVar

import structlog

from fedkeel.errors import Reason, Refusal, UserError
from fedkeel.methods import errors as method_errors
from fedkeel.settings.config import Config
from fedkeel.tensors.blobs import Blobs, DamagedBlob, Staged
from fedkeel.tensors.bundles import Arrays
from fl_server.aggregation.jobs import Aggregation, NotFinite
from fl_server.core.effects import Effects, Job, Product
from fl_server.core.federation import Federation, inputs
from fl_server.settling import Settling
from fl_server.storage import recovery
from fl_server.storage.ledger import BLOBS, Ledger
from fl_server.storage.spool import Spool
from fl_server.waking import Wakers

log = structlog.get_logger()

SCRUB_S = 3600  # Between checks of the kept models.
_HELD_BYTES = 32 << 20  # One job's memory for blobs. A blob over its share stays on disk.

Answer = TypeVar("Answer")


class NoOpenRun(Refusal):
    """Asks a caller to try again, since its run has been closed or the next is not yet open."""

    def __init__(self, why: str) -> None:
        super().__init__(Reason.BUSY, f"{why}; wait")


class Reporter(Protocol):
    """Is told of all effects once they are stored, for the log and the metrics."""

    def observe(self, core: Federation, effects: Effects) -> None: ...


class _Step(NamedTuple):
    """An event that waits to be applied, the blobs to store with it, and its caller's answer."""

    event: Callable[[Federation], Any]
    staged: Sequence[Staged]
    routine: bool
    answer: asyncio.Future[Any]


class Driver:
    """Gives the core its clock, its disk and its aggregation jobs.

    Events that arrive during one write to the ledger share the next write.
    """

    def __init__(
        self,
        config: Config,
        folder: Path,
        ledger: Ledger,
        reporter: Reporter,
        first_weights: Arrays | None = None,
        blocked: Collection[str] = (),
    ) -> None:
        for damage in ledger.repaired:
            log.warning("ledger rewritten after damage", damage=damage)
        with method_errors.explained():
            self.core = Federation(config, ledger.snapshot(), time.monotonic(), blocked)
        self._folder = folder
        self.blobs = Blobs(folder / BLOBS)
        self.spool = Spool(folder / "spool", self.blobs)
        self.wakers = Wakers()
        self.finished = asyncio.Event()  # The run is over, and its clients know or are gone.
        self.blobs.drop_staged()
        if self.core.state.run.version >= 0:
            recovery.check_newest(folder, self.core.state)
        elif first_weights:
            staged = self.blobs.stage(first_weights)
            self.blobs.publish([staged])
            self.core.start_from(staged.digest)
        self._ledger = ledger
        self._reporter = reporter
        self._steps: list[_Step] = []
        self._has_work = asyncio.Event()
        self._settling = Settling()
        self._uploading: Counter[int] = Counter()  # The open calls of each task's upload.
        self._jobs: asyncio.Queue[Job] = asyncio.Queue()
        self._failure: BaseException | None = None
        self._over_since: float | None = None
        self._closed = False

    async def step(
        self,
        event: Callable[[Federation], Answer],
        staged: Sequence[Staged] = (),
        routine: bool = False,
    ) -> Answer:
        """Applies an event. Its effects, and the `staged` blobs, are durable when this returns.

        A `routine` event, such as a heartbeat, makes the core settle only if it has brought news.
        """
        if self._closed:
            raise NoOpenRun("the run has been closed")
        answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._steps.append(_Step(event, staged, routine, answer))
        self._has_work.set()
        return await answer

    @contextmanager
    def uploading(self, task: int) -> Iterator[None]:
        """Keeps a task's spooled upload while a call uses it, even if the task ends."""
        self._uploading[task] += 1
        try:
            yield
        finally:
            self._uploading[task] -= 1
            if not self._uploading[task]:
                del self._uploading[task]

    def fail(self, error: BaseException) -> None:
        """Stops the server, whose disk cannot be trusted to keep what it would acknowledge."""
        self._failure = error
        self._has_work.set()

    async def run(self) -> None:
        """Drives the core until it is cancelled, or until an error stops the server."""
        loop = asyncio.get_running_loop()
        chores = self._run_jobs(), self._scrub(), self.wakers.keep_waking()
        background = [asyncio.create_task(chore) for chore in chores]
        steps: list[_Step] = []
        for task in background:
            task.add_done_callback(self._fail_on_error)
        try:
            with ThreadPoolExecutor(1) as writer:
                while self._failure is None:
                    steps, self._steps = self._steps, []
                    self._has_work.clear()
                    with method_errors.explained():
                        self.core.at(time.monotonic())
                        outcomes = [self._apply(step) for step in steps]
                        effects = self._settle_if_due(steps)
                    staged = [blob for step in steps for blob in step.staged]
                    if staged or effects.writes:
                        await loop.run_in_executor(writer, self._store, staged, effects)
                    self._announce(steps, outcomes, effects)
                    self._stop_if_given_up()
                    if effects.collect:  # Nobody waits for it, but later writes queue behind it.
                        spared = {*self.core.state.live, *self._uploading}
                        pinned = self.core.state.pinned()
                        collecting = loop.run_in_executor(writer, self._collect, pinned, spared)
                        collecting.add_done_callback(self._fail_on_error)
                    wait_s = self._settling.due_at - time.monotonic()
                    timer = loop.call_later(max(wait_s, 0.001), self._has_work.set)
                    await self._has_work.wait()
                    timer.cancel()
            raise self._failure
        finally:
            for task in background:
                task.cancel()
            self._close([*steps, *self._steps])
            self.blobs.drop_spares()

    def _settle_if_due(self, steps: list[_Step]) -> Effects:
        settling = self._settling
        settling.has_news |= self.core.has_news or not all(step.routine for step in steps)
        if time.monotonic() < settling.due_at:
            return self.core.take_effects()
        with settling.timed():
            return self.core.settle()

    def _close(self, steps: list[_Step]) -> None:
        """Ends every call that waits for this run, since the server may go on to another."""
        self._closed = True
        for step in steps:
            if not step.answer.done():
                step.answer.set_exception(NoOpenRun("the run has been closed"))
                step.answer.exception()  # Its caller may be gone, which is nothing to log.
        self.wakers.wake_all()

    def _stop_if_given_up(self) -> None:
        if last := self.core.given_up:
            raise UserError(
                f"the aggregation of round {last.round} failed {last.in_a_row} times in a row, "
                f"last with {last.why}; fix the method, or roll back, and start again"
            )

    def _apply(self, step: _Step) -> Any:
        """Returns the event's answer, or the refusal that it raised."""
        try:
            return step.event(self.core)
        except Refusal as refusal:
            return refusal

    def _store(self, staged: list[Staged], effects: Effects) -> None:
        self.blobs.publish(staged)
        if effects.writes:
            self._ledger.save(effects)

    def _collect(self, pinned: set[str], spared: set[int]) -> None:
        """Deletes the blobs that are not `pinned`, and the uploads of tasks not `spared`."""
        self.blobs.keep_only(pinned)
        self.spool.keep_only(spared)
        if self.core.rounds.finished:
            self.blobs.drop_spares()

    def _fail_on_error(self, work: asyncio.Future[None]) -> None:
        if not work.cancelled() and (error := work.exception()):
            self.fail(error)

    def _announce(self, steps: list[_Step], outcomes: list[Any], effects: Effects) -> None:
        """Answers the callers, wakes clients, queues jobs and reports, once all is stored."""
        for step, outcome in zip(steps, outcomes, strict=True):
            if step.answer.cancelled():
                continue
            if isinstance(outcome, Refusal):
                step.answer.set_exception(outcome)
            else:
                step.answer.set_result(outcome)
        self.wakers.wake(effects.woken)
        for job in effects.jobs:
            self._jobs.put_nowait(job)
        self._reporter.observe(self.core, effects)
        if self.core.over:
            now = self.core.state.now
            self._over_since = self._over_since or now
            rules = self.core.config.round
            # A device that is fetching the last model has as long as it would for a task.
            extra_s = rules.deadline_s if self.core.state.downloads else 0
            if now - self._over_since >= 2 * rules.lease_s + extra_s or not self.core.fleet.online:
                self.finished.set()

    async def _run_jobs(self) -> None:
        while True:
            await self._run_job(await self._jobs.get())

    async def _run_job(self, job: Job) -> None:
        """Runs a job in a thread, and tells the core how it ended."""
        staged: list[Staged] = []
        outcome = await asyncio.to_thread(self._aggregate, job, staged)
        if isinstance(outcome, Product):
            await self.step(lambda core: core.done(job, outcome), staged)
        elif isinstance(outcome, DamagedBlob):
            digest = outcome.digest
            is_result = any(digest == task.digest for task in inputs(job))
            if not is_result:
                await self.lose(digest)
            why = f"a stored {'result' if is_result else 'model'} was damaged ({digest})"
            spoiled = digest if is_result else None
            await self.step(lambda core: core.spoiled(job, spoiled, why), staged)
        else:
            await self.step(lambda core: core.failed(job, outcome), staged)

    def _aggregate(self, job: Job, staged: list[Staged]) -> Product | DamagedBlob | str:
        """Returns what the job made, the blob that it could not read, or why it failed.

        A failed write of a blob stops the server. Any other error, a method's own OSError
        included, fails only the job.
        """
        failed_writes: list[OSError] = []

        def read(digest: str) -> Arrays:
            blobs_read = len(inputs(job)) + 4  # The results, and the blobs of their base version.
            return self.blobs.open(digest).held(_HELD_BYTES // blobs_read)

        def write(arrays: Arrays) -> str:
            try:
                staged.append(self.blobs.stage(arrays))
            except OSError as error:
                failed_writes.append(error)
                raise
            return staged[-1].digest

        manifest = self.core.state.manifest
        assert manifest
        try:
            return Aggregation(self.core.config, manifest, read, write).run(job)
        except DamagedBlob as damage:
            return damage
        except NotFinite as error:
            return str(error)
        except (Exception, SystemExit) as error:
            if failed_writes:
                raise failed_writes[0] from None
            return method_errors.describe(error)

    async def _scrub(self) -> None:
        """Checks the kept models now and then, so that a damaged one is found before its use."""

        def kept(core: Federation) -> set[str]:
            return {digest for version in core.state.versions.values() for digest in version.blobs}

        while True:
            for digest in await self.step(kept):
                # Check twice: a clean-up may delete the blob, and a job may write it again.
                if (
                    await self._is_damaged(digest)
                    and digest in await self.step(kept)
                    and await self._is_damaged(digest)
                ):
                    await self.lose(digest)
            await asyncio.sleep(SCRUB_S)

    async def _is_damaged(self, digest: str) -> bool:
        return bool(await asyncio.to_thread(recovery.damaged_blobs, self._folder, [digest]))

    async def lose(self, digest: str) -> None:
        """Goes on without a damaged blob, or raises if the run cannot."""
        if not await self.step(lambda core: core.lose(digest)):
            raise recovery.newest_lost(self._folder, self.core.state, digest)
        log.error("going on without a damaged blob", path=str(self.blobs.folder / digest))
