"""The connection to the server. Every call is repeated until the server answers it."""

import asyncio
import random
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, NamedTuple, TypeVar, cast

import grpc
import structlog
from pydantic import ValidationError

from fedkeel import transport, wire
from fedkeel.blobs import Blob
from fedkeel.config import Recipe
from fedkeel.errors import Reason, Refusal, UserError
from fedkeel.tensors import Array, Layout
from fedkeel.transport import Address
from fedkeel.v1 import federation_pb2 as pb
from fedkeel.v1 import federation_pb2_grpc, tensor_pb2
from fl_client.core import Upload
from fl_client.metrics import Metrics

if TYPE_CHECKING:
    from fedkeel.v1.federation_pb2_grpc import FederationServiceAsyncStub

log = structlog.get_logger()

CALL_S = 60
FIRST_RETRY_S = 0.1

Answer = TypeVar("Answer")

_REASONS = {f"REFUSAL_{reason.name}": reason for reason in Reason}
_PASSING = (Reason.BUSY, Reason.DAMAGED_TRANSFER)


class BrokenTransfer(Exception):
    """A stream ended early, without an error."""


class DamagedDownload(Exception):
    pass


class Description(NamedTuple):
    federation: str
    recipe: Recipe


def refusal_in(error: grpc.aio.AioRpcError) -> Refusal | None:
    name = (error.trailing_metadata() or grpc.aio.Metadata()).get(transport.REFUSAL_KEY)
    reason = _REASONS.get(str(name))
    return Refusal(reason, error.details() or "") if reason else None


class Link:
    def __init__(self, address: Address, metrics: Metrics) -> None:
        self._address = address
        self._metrics = metrics
        # A proxy that is set for the web cannot reach this machine's own ports.
        proxy = [("grpc.enable_http_proxy", 0)] if address.is_loopback else []
        self._channel = grpc.aio.insecure_channel(str(address), transport.CLIENT_OPTIONS + proxy)
        stub = federation_pb2_grpc.FederationServiceStub(self._channel)
        self.stub = cast("FederationServiceAsyncStub", stub)
        self.retry_s = 1.0
        self._reachable = True

    async def close(self) -> None:
        await self._channel.close()

    async def call(self, attempt: Callable[[], Awaitable[Answer]]) -> Answer:
        """The answer, or the server's Refusal."""
        longest = FIRST_RETRY_S
        while True:
            try:
                answer = await attempt()
            except grpc.aio.AioRpcError as error:
                refusal = refusal_in(error)
                if refusal and refusal.reason not in _PASSING:
                    raise refusal from None
                self._note_trouble(error)
            except BrokenTransfer:
                pass
            else:
                if not self._reachable:
                    self._reachable = True
                    log.info("server reached", server=str(self._address))
                return answer
            self._metrics.retries.inc()
            await asyncio.sleep(random.uniform(0, longest))
            longest = min(2 * longest, self.retry_s)

    def _note_trouble(self, error: grpc.aio.AioRpcError) -> None:
        if error.code() is grpc.StatusCode.UNIMPLEMENTED:
            raise UserError(f"{self._address} is not a Fedkeel server; check --server")
        if self._reachable:
            self._reachable = False
            log.info("waiting for the server", server=str(self._address), why=error.details())

    async def describe(self) -> Description:
        request = pb.DescribeRequest(protocol=wire.PROTOCOL)
        answer = await self.call(lambda: self.stub.Describe(request, timeout=CALL_S))
        self.retry_s = max(FIRST_RETRY_S, answer.retry_s)
        if not re.fullmatch("[0-9a-f]{1,64}", answer.federation):
            raise UserError(f"{self._address} gave no valid federation id; check --server")
        try:
            return Description(answer.federation, Recipe.model_validate_json(answer.settings))
        except ValidationError as error:
            first = error.errors()[0]
            raise UserError(
                f"this client cannot follow the server's {'.'.join(map(str, first['loc']))} "
                f"({first['msg']}); install the server's version of Fedkeel"
            ) from None

    async def fetch(self, caller: pb.Caller, digest: str) -> dict[str, Array]:
        """Download a bundle. After a break it goes on from the bytes that it has."""
        data = bytearray()

        async def attempt() -> Layout:
            layout = None
            request = pb.FetchRequest(caller=caller, digest=digest, offset=len(data))
            async for part in self.stub.Fetch(request):
                if part.HasField("bundle"):
                    layout = wire.read_layout(part.bundle)
                    continue
                chunk = part.chunk.data
                if not (layout and chunk and len(data) + len(chunk) <= layout.size):
                    raise DamagedDownload(f"bundle {digest} does not fit its description")
                data.extend(chunk)
                self._metrics.bytes.labels("received").inc(len(chunk))
            if layout is None or len(data) < layout.size:
                raise BrokenTransfer
            return layout

        layout = await self.call(attempt)
        if await asyncio.to_thread(layout.digest, data) != digest:
            raise DamagedDownload(f"bundle {digest} does not match its digest")
        return layout.view(data)

    async def upload(
        self, caller: pb.Caller, upload: Upload, open_blob: Callable[[], Blob]
    ) -> None:
        """Send an update. After a break it goes on from the bytes that the server has."""

        async def attempt() -> None:
            blob = await asyncio.to_thread(open_blob)
            offer = pb.Offer(
                caller=caller,
                task=upload.task,
                version=upload.version,
                bundle=wire.bundle_message(blob.layout, blob.digest),
                loss=upload.loss,
            )
            start: asyncio.Future[int] = asyncio.get_running_loop().create_future()

            async def parts() -> AsyncIterator[pb.SubmitUpdateRequest]:
                yield pb.SubmitUpdateRequest(offer=offer)
                for offset in range(await start, blob.layout.size, wire.CHUNK_BYTES):
                    data = await asyncio.to_thread(blob.read, offset, wire.CHUNK_BYTES)
                    yield pb.SubmitUpdateRequest(chunk=tensor_pb2.Chunk(offset=offset, data=data))
                    self._metrics.bytes.labels("sent").inc(len(data))

            acknowledged = False
            try:
                async for answer in self.stub.SubmitUpdate(parts()):
                    acknowledged = answer.acknowledged
                    if not start.done():
                        start.set_result(blob.layout.size if acknowledged else answer.offset)
            finally:
                if not start.done():
                    start.set_result(blob.layout.size)
            if not acknowledged:
                raise BrokenTransfer

        await self.call(attempt)

    async def leave(self, caller: pb.Caller) -> None:
        """Tried once: if it is lost, the lease runs out instead."""
        with suppress(grpc.aio.AioRpcError):
            await self.stub.Leave(pb.LeaveRequest(caller=caller), timeout=3)
