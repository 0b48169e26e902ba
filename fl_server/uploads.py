"""Receiving an update: refuse it before its bytes if possible, spool it, check it, acknowledge."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from typing import Any, TypeVar

from fedkeel import wire
from fedkeel.blobs import Staged
from fedkeel.errors import Reason, Refusal, invalid
from fedkeel.manifest import Entry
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
        await driver.step(lambda core: core.admit(caller, claim))
        async with self._alone(claim.task), refusing(driver, caller, claim):
            # Asked again, because the call that this one replaced may have completed the task.
            task = await driver.step(lambda core: core.admit(caller, claim))
            if task:
                entries = self._entries(task)
                layout = self._check_offer(offer, entries)
                path, offset = await _in_thread(driver.spool.begin, task.id, digest, layout)
                await answer(pb.SubmitUpdateResponse(offset=offset))
                async for chunk in chunks:
                    data = chunk.data
                    if chunk.offset != offset or not 0 < len(data) <= wire.CHUNK_BYTES:
                        raise invalid(f"expected a chunk of at most 1 MiB at offset {offset}")
                    offset += len(data)
                    if offset > layout.size:
                        raise invalid(f"the upload is longer than its {layout.size} bytes")
                    await _in_thread(driver.spool.append, path, data)
                    self._metrics.bytes.labels("received").inc(len(data))
                if offset < layout.size:
                    return  # Broken off. What came stays for the next call.
                blob = await _in_thread(driver.spool.finish, path, digest)
                norm = await _in_thread(door.check_update, blob, entries, driver.core.config)
                await to_its_end(
                    self._accept(caller, claim, Staged(path, digest), offer.loss, norm)
                )
        await answer(pb.SubmitUpdateResponse(acknowledged=True))

    async def _accept(
        self, caller: Caller, claim: Claim, file: Staged, loss: float, norm: float
    ) -> None:
        staged = await asyncio.to_thread(self._driver.blobs.adopt, file)
        await self._driver.step(
            lambda c: c.receive(caller, claim, file.digest, loss, norm), [staged]
        )

    def _entries(self, task: Task) -> dict[str, Entry]:
        core = self._driver.core
        assert core.book.manifest
        if task.kind is Kind.INITIAL:
            return core.book.manifest.first(from_file=bool(task.bundles))
        return core.config.update_entries(core.book.manifest, task.version)

    def _check_offer(self, offer: pb.Offer, entries: dict[str, Entry]) -> Layout:
        if not re.fullmatch("[0-9a-f]{64}", offer.bundle.digest):
            raise invalid("a digest is 64 lower-case hex digits")
        door.check_count("tensors", len(offer.bundle.tensors), len(entries))
        layout = wire.read_layout(offer.bundle)
        door.check_layout(layout, entries)
        door.check_loss(offer.loss)
        return layout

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
