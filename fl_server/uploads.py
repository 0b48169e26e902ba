"""Receiving an update: refuse it before its bytes if possible, spool it, check it, acknowledge."""

import asyncio
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, TypeVar

from fedkeel import wire
from fedkeel.blobs import DIGEST, Staged
from fedkeel.errors import Reason, Refusal, invalid
from fedkeel.manifest import Entry, layout_of
from fedkeel.tasks import Kind
from fedkeel.tensors import Layout
from fedkeel.v1 import federation_pb2 as pb
from fedkeel.v1 import tensor_pb2
from fl_server import door
from fl_server.core.federation import Caller, Claim
from fl_server.core.records import Task
from fl_server.driver import Driver
from fl_server.metrics import Metrics

Result = TypeVar("Result")


async def to_its_end(work: Awaitable[Result]) -> Result:
    """A cancelled call waits for this, so that no file is left half handed over."""
    future = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        await asyncio.wait([future])
        future.exception()  # Nobody is left to hear it.
        raise


async def _in_thread(work: Callable[..., Result], *args: Any) -> Result:
    return await to_its_end(asyncio.to_thread(work, *args))


@asynccontextmanager
async def refusing(driver: Driver, caller: Caller, claim: Claim) -> AsyncIterator[None]:
    """End the task if its result proves invalid."""
    try:
        yield
    except Refusal as refusal:
        if refusal.reason is Reason.INVALID:
            why = str(refusal)
            await driver.step(lambda core: core.refuse(caller, claim, why))
        raise


def _check_offer(offer: pb.Offer, expected: Layout) -> None:
    if not DIGEST.fullmatch(offer.bundle.digest):
        raise invalid("a digest is 64 lower-case hex digits")
    door.check_count("tensors", len(offer.bundle.tensors), len(expected.specs))
    door.check_layout(wire.read_layout(offer.bundle), expected)
    door.check_loss(offer.loss)


class Uploads:
    def __init__(self, driver: Driver, metrics: Metrics) -> None:
        self._driver = driver
        self._metrics = metrics
        self._calls: dict[int, asyncio.Task[Any]] = {}
        self._displaced: set[asyncio.Task[Any]] = set()

    async def receive(
        self,
        caller: Caller,
        offer: pb.Offer,
        chunks: AsyncIterator[tensor_pb2.Chunk],
        answer: Callable[[pb.SubmitUpdateResponse], Awaitable[None]],
    ) -> None:
        driver, digest = self._driver, offer.bundle.digest
        claim = Claim(offer.task, Kind.TRAINING, digest, offer.version)
        if claim.task in self._calls:  # Only the task's own client may take it over.
            await driver.step(lambda core: core.admit(caller, claim))
        async with self._alone(claim.task), refusing(driver, caller, claim):
            task = await driver.step(lambda core: core.admit(caller, claim))
            if task:
                entries, layout = self._expected(task)
                _check_offer(offer, layout)
                path, offset = await _in_thread(driver.spool.begin, task.id, digest, layout)
                await answer(pb.SubmitUpdateResponse(offset=offset))
                last = b""
                async for chunk in chunks:
                    data = chunk.data
                    if chunk.offset != offset or not 0 < len(data) <= wire.CHUNK_BYTES:
                        raise invalid(f"expected a chunk of at most 1 MiB at offset {offset}")
                    offset += len(data)
                    if offset > layout.size:
                        raise invalid(f"the upload is longer than its {layout.size} bytes")
                    if offset < layout.size:
                        await _in_thread(driver.spool.append, path, data)
                    else:  # It goes to the disk with the checks, in one trip to a thread.
                        last = data
                    self._metrics.bytes.labels("received").inc(len(data))
                if offset < layout.size:
                    return  # Broken off. What came stays for the next call.
                await to_its_end(self._accept(caller, claim, path, last, entries, offer.loss))
        await answer(pb.SubmitUpdateResponse(acknowledged=True))

    async def _accept(
        self,
        caller: Caller,
        claim: Claim,
        path: Path,
        last: bytes,
        entries: dict[str, Entry],
        loss: float,
    ) -> None:
        driver, digest = self._driver, claim.fingerprint

        def check() -> tuple[float, Staged]:
            driver.spool.append(path, last)
            update = driver.spool.finish(path, digest).held(wire.CHUNK_BYTES)
            norm = door.check_update(update, entries, driver.core.config)
            return norm, driver.blobs.adopt(Staged(path, digest))

        norm, staged = await asyncio.to_thread(check)
        await driver.step(lambda core: core.receive(caller, claim, digest, loss, norm), [staged])

    def _expected(self, task: Task) -> tuple[dict[str, Entry], Layout]:
        """An upload's tensors, and how they travel."""
        config, manifest = self._driver.core.config, self._driver.core.book.manifest
        assert manifest
        if task.kind is Kind.INITIAL:
            entries = manifest.first(from_file=bool(task.bundles))
            return entries, layout_of(entries)
        entries = config.update_entries(manifest, task.version)
        return entries, config.update_layout(manifest, task.version)

    @asynccontextmanager
    async def _alone(self, task: int) -> AsyncIterator[None]:
        """Take over from an earlier call, whose connection may be dead without our knowing."""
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
