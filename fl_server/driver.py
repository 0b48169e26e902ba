"""The one driver of the core: apply events, store their effects, and only then answer."""

import asyncio
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import structlog

from fedkeel.blobs import Blobs, DamagedBlob, Staged
from fedkeel.config import Config
from fedkeel.errors import Refusal
from fedkeel.tensors import Arrays
from fl_server.aggregation import Aggregation, NotFinite
from fl_server.core.effects import Effects, Job
from fl_server.core.federation import Federation, inputs
from fl_server.first_weights import read_first_weights
from fl_server.ledger import BLOBS, Ledger
from fl_server.reports import Reports
from fl_server.spool import Spool

log = structlog.get_logger()

TICK_S = 0.1
_HELD_BYTES = 32 << 20  # Of the blobs that one job reads. Larger ones stay on disk.

Answer = TypeVar("Answer")


class _Step(NamedTuple):
    event: Callable[[Federation], Any]
    staged: Sequence[Staged]
    answer: asyncio.Future[Any]


class Driver:
    """Events that arrive during one write to the ledger share the next."""

    def __init__(
        self,
        config: Config,
        folder: Path,
        ledger: Ledger,
        reports: Reports,
    ) -> None:
        self.core = Federation(config, ledger.snapshot(), time.monotonic())
        self.blobs = Blobs(folder / BLOBS)
        self.spool = Spool(folder / "spool")
        self.finished = asyncio.Event()  # The run is over, and its clients know or are gone.
        self.blobs.drop_staged()
        if self.core.book.versions:  # Damage is better found now than in the middle of a round.
            for digest in self.core.book.current.essential - {""}:
                self.blobs.open(digest)
        elif stock := read_first_weights(config):
            staged = self.blobs.stage(stock)
            self.blobs.publish([staged])
            self.core.start_from(staged.digest)
        self._ledger = ledger
        self._reports = reports
        self._steps: list[_Step] = []
        self._stirred = asyncio.Event()
        self._wakers: dict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._uploading: Counter[int] = Counter()
        self._jobs: asyncio.Queue[Job] = asyncio.Queue()
        self._failure: BaseException | None = None
        self._over_since: float | None = None

    async def step(
        self, event: Callable[[Federation], Answer], staged: Sequence[Staged] = ()
    ) -> Answer:
        """Apply an event. Its effects, and the `staged` blobs, are durable when this returns."""
        answer: asyncio.Future[Answer] = asyncio.get_running_loop().create_future()
        self._steps.append(_Step(event, staged, answer))
        self._stirred.set()
        return await answer

    def waker(self, client: str) -> asyncio.Event:
        """Set at the client's next news."""
        return self._wakers[client]

    def wake_all(self) -> None:
        while self._wakers:
            self._wakers.popitem()[1].set()

    @contextmanager
    def uploading(self, task: int) -> Iterator[None]:
        """Spare a task's spooled upload while a call uses it, even if the task ends."""
        self._uploading += Counter([task])
        try:
            yield
        finally:
            self._uploading -= Counter([task])

    def fail(self, error: BaseException) -> None:
        """Stop the server: its disk cannot be trusted to keep what it would acknowledge."""
        self._failure = error
        self._stirred.set()

    async def run(self) -> None:
        """Returns only by raising."""
        loop = asyncio.get_running_loop()
        jobs = asyncio.create_task(self._run_jobs())
        try:
            with ThreadPoolExecutor(1) as writer:
                while self._failure is None:
                    steps, self._steps = self._steps, []
                    self._stirred.clear()
                    self.core.at(time.monotonic())
                    outcomes = [self._apply(step) for step in steps]
                    effects = self.core.settle()
                    staged = [blob for step in steps for blob in step.staged]
                    if staged or effects.writes:
                        await loop.run_in_executor(writer, self._store, staged, effects)
                    self._announce(steps, outcomes, effects)
                    if effects.collect:  # Nobody waits for it, but later writes queue behind it.
                        spared = {*self.core.book.live, *self._uploading}
                        pinned = self.core.book.pinned()
                        collecting = loop.run_in_executor(writer, self._collect, pinned, spared)
                        collecting.add_done_callback(self._check)
                    with suppress(TimeoutError):
                        async with asyncio.timeout(TICK_S):
                            await self._stirred.wait()
            raise self._failure
        finally:
            jobs.cancel()

    def _apply(self, step: _Step) -> Any:
        try:
            return step.event(self.core)
        except Refusal as refusal:
            return refusal

    def _store(self, staged: list[Staged], effects: Effects) -> None:
        self.blobs.publish(staged)
        if effects.writes:
            self._ledger.save(effects)

    def _collect(self, pinned: set[str], spared: set[int]) -> None:
        self.blobs.keep_only(pinned)
        self.spool.keep_only(spared)

    def _check(self, work: asyncio.Future[None]) -> None:
        if not work.cancelled() and (error := work.exception()):
            self.fail(error)

    def _announce(self, steps: list[_Step], outcomes: list[Any], effects: Effects) -> None:
        for step, outcome in zip(steps, outcomes, strict=True):
            if step.answer.cancelled():
                continue
            if isinstance(outcome, Refusal):
                step.answer.set_exception(outcome)
            else:
                step.answer.set_result(outcome)
        for client in effects.woken & self._wakers.keys():
            self._wakers.pop(client).set()
        for job in effects.jobs:
            self._jobs.put_nowait(job)
        self._reports.observe(self.core, effects)
        if self.core.over:
            now = self.core.book.now
            self._over_since = self._over_since or now
            lingered = now - self._over_since >= 2 * self.core.config.round.lease_s
            if lingered or not self.core.fleet.online:
                self.finished.set()

    async def _run_jobs(self) -> None:
        try:
            while True:
                await self._run_job(await self._jobs.get())
        except Exception as error:
            self.fail(error)

    async def _run_job(self, job: Job) -> None:
        staged: list[Staged] = []

        def read(digest: str) -> Arrays:
            return self.blobs.open(digest).held(_HELD_BYTES // (len(inputs(job)) + 4))

        def write(arrays: Arrays) -> str:
            staged.append(self.blobs.stage(arrays))
            return staged[-1].digest

        manifest = self.core.book.manifest
        assert manifest
        work = Aggregation(self.core.config, manifest, read, write)
        try:
            product = await asyncio.to_thread(work.run, job)
        except (OSError, MemoryError):
            raise
        except Exception as error:
            digest = error.digest if isinstance(error, DamagedBlob) else None
            if digest and all(digest != task.digest for task in inputs(job)):
                await self.lose(digest)
                digest = None
            elif not isinstance(error, DamagedBlob | NotFinite):
                # Stored results would cause the same error after a restart, so they must go.
                log.exception("aggregation failed")
            why = f"a stored result was damaged ({digest})" if digest else str(error)
            await self.step(lambda core: core.spoiled(job, digest, why), staged)
        else:
            await self.step(lambda core: core.done(job, product), staged)

    async def lose(self, digest: str) -> None:
        """Go on without a damaged blob, or raise if the run cannot."""
        damage = DamagedBlob(self.blobs.folder / digest)
        if not await self.step(lambda core: core.lose(digest)):
            raise damage
        log.error("going on without a damaged blob", path=str(self.blobs.folder / digest))
