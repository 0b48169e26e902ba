"""Uploads: first weights, updates, large moments and class counts. They can resume."""

import asyncio
import hashlib
from abc import abstractmethod
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import lru_cache
from typing import Any, NamedTuple

import structlog

from fedkeel.errors import Reason, Refusal, invalid
from fedkeel.process.command import one_line
from fedkeel.protocol import wire
from fedkeel.protocol.tasks import Kind, Score
from fedkeel.settings.config import Config
from fedkeel.tensors.blobs import DIGEST, Staged
from fedkeel.tensors.bundles import Arrays, Layout
from fedkeel.tensors.manifest import Manifest, layout_of
from fedkeel.tensors.moments import Statistics
from fedkeel.v1 import federation_pb2 as pb
from fedkeel.v1 import tensor_pb2
from fl_server.api import privacy_validation, score_validation, validation
from fl_server.api.submissions import Checked, Submission, submit, uninterrupted
from fl_server.core.federation import Caller, Claim
from fl_server.core.records import Task
from fl_server.driver import Driver
from fl_server.monitoring.metrics import Metrics
from fl_server.storage.spool import damaged_transfer

log = structlog.get_logger()

MAX_NOTE = 1000

Answer = Callable[[pb.SubmitUpdateResponse], Awaitable[None]]


class _Expected(NamedTuple):
    """What an upload must be."""

    layout: Layout
    check: Callable[[Arrays], float | None]  # Validates its values, and returns an update's length.


def _expected(
    task: Task, offered: Layout, manifest: Manifest, config: Config, score: Score | None
) -> _Expected:
    """Returns what a task's upload must be. `offered` says which optional tensors it has."""
    if score:
        if not config.evaluation.metrics:
            raise invalid("no class counts are wanted; call SubmitEvaluation")
        layout = score_validation.expected_class_counts(offered, score, config.evaluation)
        return _Expected(layout, score_validation.check_class_counts)
    if task.kind is Kind.INITIAL:
        left_out = set(task.tensors) - offered.specs.keys()
        first = {n: e for n, e in manifest.first(bool(task.bundles)).items() if n not in left_out}
        return _Expected(
            layout_of(first), lambda arrays: validation.check_first_weights(arrays, first)
        )
    if task.kind is Kind.SUPPLY:
        wanted = {name: manifest.entries[name] for name in task.tensors}
        return _Expected(layout_of(wanted), lambda arrays: validation.check_built(arrays, manifest))
    if task.kind is Kind.STATISTICS:

        def check(arrays: Arrays) -> None:
            statistics = Statistics.from_arrays(arrays, manifest.layers)
            validation.check_statistics(statistics, manifest, task.samples)

        return _Expected(validation.expected_statistics(offered.specs, manifest), check)
    return _expected_update(offered, manifest, config, task.version)


def _expected_update(
    offered: Layout, manifest: Manifest, config: Config, version: int
) -> _Expected:
    entries, layout = validation.expected_update(offered.specs, manifest, config, version)
    return _Expected(layout, lambda arrays: validation.check_update(arrays, entries, config))


class _Shared:
    """What the uploads of one run have in common."""

    def __init__(self, driver: Driver, metrics: Metrics) -> None:
        self.driver = driver
        self.metrics = metrics
        self.usual_update = lru_cache(4)(self._usual_update)

    def _usual_update(self, version: int) -> _Expected:
        """Returns what an update to a version must be, if it has no changed buffers."""
        core = self.driver.core
        assert core.state.manifest
        return _expected_update(Layout(()), core.state.manifest, core.config, version)


class _Upload(Submission):
    """What the two forms of an upload share: the offer, and the checks."""

    def __init__(self, shared: _Shared, offer: pb.Offer) -> None:
        self._driver = shared.driver
        self._metrics = shared.metrics
        self._usual_update = shared.usual_update
        self._offer = offer
        self._digest = offer.bundle.digest
        self._form = ""  # Of a masked bundle. Only those of one form can be added up.
        self.note = ""  # What the client says of the first weights, once those have passed.
        self._score = wire.read_score(offer.score) if offer.HasField("score") else None
        if self._score:
            self.claim = Claim(offer.task, Kind.EVALUATION, self._digest + repr(self._score))
        elif offer.statistics:
            self.claim = Claim(offer.task, Kind.STATISTICS, self._digest)
        else:
            self.claim = Claim(offer.task, Kind.TRAINING, self._digest, offer.version)

    @abstractmethod
    def _check_and_stage(self, reusable: bool) -> tuple[Staged, float | None]:
        """Checks the data against its digest, and then its values. Runs in a thread."""

    async def check(self, task: Task) -> Checked:
        # Only jobs read an update. First weights may be a version's blob too.
        blob, length = await asyncio.to_thread(self._check_and_stage, task.kind is Kind.TRAINING)
        if task.kind is Kind.INITIAL:
            self.note = self._offer.note
        loss = None if self._offer.without_loss else self._offer.loss
        reported = dict(sorted(self._offer.reported.items()))
        return Checked(blob, loss, length or 0.0, self._score, reported, self._form)

    def _check_offer(self, task: Task) -> _Expected:
        """Refuses what can be refused before any bytes come, and returns what they must be."""
        offer = self._offer
        config, manifest = self._driver.core.config, self._driver.core.state.manifest
        assert manifest
        if not DIGEST.fullmatch(offer.bundle.digest):
            raise invalid("a digest is 64 lower-case hex digits")
        if task.sum:
            return self._check_masked_offer(task)
        if self._score:
            score_validation.check_score(self._score, task.samples)
        score_validation.check_figures(offer.reported)
        if task.kind is Kind.TRAINING:
            expected = self._usual_update(task.version)
        else:
            expected = _expected(task, Layout(()), manifest, config, self._score)
        most = len(expected.layout.specs) + len(manifest.entries)
        validation.check_count("tensors", len(offer.bundle.tensors), most)
        offered = wire.read_layout(offer.bundle)
        if task.kind is not Kind.TRAINING or offered.specs != expected.layout.specs:
            expected = _expected(task, offered, manifest, config, self._score)
            validation.check_layout(offered, expected.layout)
        validation.check_loss(offer.loss)
        return expected._replace(layout=offered)  # It is the same, and has its header cached.

    def _check_masked_offer(self, task: Task) -> _Expected:
        core = self._driver.core
        validation.check_count("tensors", len(self._offer.bundle.tensors), 0)
        offered = wire.read_layout(self._offer.bundle)
        layout = privacy_validation.masked_layout(task, offered, core.state, core.config)
        validation.check_layout(offered, layout)
        self._score, self._form = None, hashlib.sha256(layout.header).hexdigest()[:16]
        return _Expected(layout, lambda arrays: None)


class _WholeUpload(_Upload):
    """An upload that has come in one message."""

    def __init__(self, shared: _Shared, offer: pb.Offer, data: bytes) -> None:
        super().__init__(shared, offer)
        self._data = data

    async def transfer(self, task: Task) -> bool:
        self._expected = self._check_offer(task)
        size = self._expected.layout.size
        if not len(self._data) == size <= wire.CHUNK_BYTES:
            raise invalid(f"expected all {size} bytes, and at most 1 MiB")
        self._metrics.bytes.labels("received").inc(size)
        return True

    def _check_and_stage(self, reusable: bool) -> tuple[Staged, float | None]:
        arrays = self._expected.layout.view(self._data)
        blob = self._driver.blobs.stage(arrays, reusable)
        try:
            if blob.digest != self._digest:
                raise damaged_transfer()
            return blob, self._expected.check(arrays)
        except Refusal:
            self._driver.blobs.discard(blob)
            raise


class _StreamedUpload(_Upload):
    """One call's attempt at an upload, which goes on from the bytes that earlier calls left."""

    def __init__(
        self,
        shared: _Shared,
        offer: pb.Offer,
        chunks: AsyncIterator[tensor_pb2.Chunk],
        answer: Answer,
    ) -> None:
        super().__init__(shared, offer)
        self._chunks = chunks
        self._answer = answer
        self._last_chunk = b""

    async def transfer(self, task: Task) -> bool:
        """Checks the offer, tells the client where to go on from, and spools its chunks."""
        self._expected = self._check_offer(task)
        layout, reusable = self._expected.layout, task.kind is Kind.TRAINING
        self._file = await uninterrupted(
            asyncio.to_thread(self._driver.spool.begin, task.id, self._digest, layout, reusable)
        )
        offset = self._file.received
        await self._answer(pb.SubmitUpdateResponse(offset=offset))
        async for chunk in self._chunks:
            data = chunk.data
            if chunk.offset != offset or not 0 < len(data) <= wire.CHUNK_BYTES:
                raise invalid(f"expected a chunk of at most 1 MiB at offset {offset}")
            offset += len(data)
            if offset > layout.size:
                raise invalid(f"the upload is longer than its {layout.size} bytes")
            if offset < layout.size:
                loop = asyncio.get_running_loop()
                await uninterrupted(loop.run_in_executor(None, self._file.append, data))
            else:  # `check` writes it, which saves one trip to a thread.
                self._last_chunk = data
            self._metrics.bytes.labels("received").inc(len(data))
        return offset == layout.size

    def _check_and_stage(self, reusable: bool) -> tuple[Staged, float | None]:
        self._file.append(self._last_chunk)
        blob = self._file.finish()
        length = self._expected.check(blob.held(wire.CHUNK_BYTES))
        return self._driver.blobs.adopt(Staged(blob.path, self._digest, reusable)), length


class Uploads:
    """Receives uploads, with at most one call at a time for each task."""

    def __init__(self, driver: Driver, metrics: Metrics) -> None:
        self._driver = driver
        self._shared = _Shared(driver, metrics)
        self._calls: dict[int, asyncio.Task[Any]] = {}  # By task.
        self._displaced: set[asyncio.Task[Any]] = set()  # Calls that a newer one has cancelled.

    async def receive(
        self,
        caller: Caller,
        offer: pb.Offer,
        chunks: AsyncIterator[tensor_pb2.Chunk],
        answer: Answer,
    ) -> None:
        """Acknowledges an upload once it is durable. If it breaks off, its bytes stay spooled."""
        upload = _StreamedUpload(self._shared, offer, chunks, answer)
        if await self._submit(caller, upload):
            await answer(pb.SubmitUpdateResponse(acknowledged=True))

    async def receive_whole(self, caller: Caller, offer: pb.Offer, data: bytes) -> None:
        """Returns once an upload that came in one message is durable."""
        await self._submit(caller, _WholeUpload(self._shared, offer, data))

    async def _submit(self, caller: Caller, upload: _Upload) -> bool:
        task = upload.claim.task
        if task in self._calls:  # Only the task's own client may take it over.
            await self._driver.step(lambda core: core.admit(caller, upload.claim))
        async with self._as_only_call(task):
            is_durable = await submit(self._driver, caller, upload)
        if is_durable and upload.note:
            note = one_line(upload.note[:MAX_NOTE])
            log.info("first weights loaded", client=caller.client, note=note)
        return is_durable

    @asynccontextmanager
    async def _as_only_call(self, task: int) -> AsyncIterator[None]:
        """Cancels any earlier call for this task, whose connection may have died unnoticed."""
        while earlier := self._calls.get(task):
            if earlier not in self._displaced:
                self._displaced.add(earlier)
                earlier.cancel()
            await asyncio.wait([earlier])
        current = asyncio.current_task()
        assert current
        self._calls[task] = current
        try:
            with self._driver.uploading(task):
                yield
        except asyncio.CancelledError:
            if current in self._displaced:  # If its client is still there, it must hear a status.
                current.uncancel()
                raise Refusal(Reason.BUSY, "a newer call has taken this upload over") from None
            raise
        finally:
            self._displaced.discard(current)
            del self._calls[task]
