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
from fl_server import door
from fl_server.core.federation import Caller, Claim
from fl_server.driver import Driver
from fl_server.metrics import Metrics

Result = TypeVar("Result")


async def _finishing(work: Callable[..., Result], *args: Any) -> Result:
    """Run in a thread. A cancelled call waits for it before letting go of the file."""
    future = asyncio.get_running_loop().run_in_executor(None, work, *args)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        await asyncio.wait([future])
        raise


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

    async def receive(
        self,
        caller: Caller,
        offer: pb.Offer,
        requests: AsyncIterator[pb.SubmitUpdateRequest],
        answer: Callable[[pb.SubmitUpdateResponse], Awaitable[None]],
    ) -> None:
        driver, digest = self._driver, offer.bundle.digest
        claim = Claim(offer.task, Kind.TRAINING, digest, offer.version)
        await driver.step(lambda core: core.admit(caller, claim))
        async with self._alone(claim.task), refusing(driver, caller, claim):
            # Asked again, because the call that this one replaced may have completed the task.
            task = await driver.step(lambda core: core.admit(caller, claim))
            if task:
                entries = self._entries(task.kind)
                layout = self._check_offer(offer, entries)
                path, offset = await _finishing(driver.spool.begin, task.id, digest, layout)
                await answer(pb.SubmitUpdateResponse(offset=offset))
                async for request in requests:
                    data = request.chunk.data
                    if request.chunk.offset != offset or not 0 < len(data) <= wire.CHUNK_BYTES:
                        raise invalid(f"expected a chunk of at most 1 MiB at offset {offset}")
                    offset += len(data)
                    if offset > layout.size:
                        raise invalid(f"the upload is longer than its {layout.size} bytes")
                    await _finishing(driver.spool.append, path, data)
                    self._metrics.bytes.labels("received").inc(len(data))
                if offset < layout.size:
                    return  # Broken off. What came stays for the next call.
                blob = await _finishing(driver.spool.finish, path, digest)
                norm = await _finishing(door.check_tensors, blob, entries)
                staged = await _finishing(driver.blobs.adopt, Staged(path, digest))
                await driver.step(
                    lambda core: core.receive(caller, claim, digest, offer.loss, norm), [staged]
                )
        await answer(pb.SubmitUpdateResponse(acknowledged=True))

    def _entries(self, kind: Kind) -> dict[str, Entry]:
        core = self._driver.core
        assert core.book.manifest
        if kind is Kind.INITIAL:
            return core.book.manifest.shared()
        return core.book.manifest.update(core.config.channels)

    def _check_offer(self, offer: pb.Offer, entries: dict[str, Entry]) -> Layout:
        if not re.fullmatch("[0-9a-f]{64}", offer.bundle.digest):
            raise invalid("a digest is 64 lower-case hex digits")
        layout = wire.read_layout(offer.bundle)
        door.check_layout(layout, entries)
        door.check_loss(offer.loss)
        return layout

    @asynccontextmanager
    async def _alone(self, task: int) -> AsyncIterator[None]:
        """Take over from an earlier call, whose connection may be dead without our knowing."""
        while earlier := self._calls.get(task):
            earlier.cancel()
            await asyncio.wait([earlier])
        current = asyncio.current_task()
        assert current
        self._calls[task] = current
        try:
            with self._driver.uploading(task):
                yield
        finally:
            del self._calls[task]
