"""Moving bundles in chunks. After a break, each goes on from the bytes that have arrived."""

import asyncio
from collections.abc import AsyncIterator, Callable

from fedkeel import wire
from fedkeel.blobs import Blob
from fedkeel.tensors import Array, Layout
from fedkeel.v1 import federation_pb2 as pb
from fedkeel.v1 import tensor_pb2
from fl_client.core import Upload
from fl_client.link import BrokenTransfer, Line, Link


class DamagedDownload(Exception):
    pass


async def fetch(link: Link, caller: pb.Caller, digest: str) -> dict[str, Array]:
    data = bytearray()

    async def attempt(line: Line) -> Layout:
        layout = None
        request = pb.FetchRequest(caller=caller, digest=digest, offset=len(data))
        async for part in line.federation.Fetch(request):
            if part.HasField("bundle"):
                layout = wire.read_layout(part.bundle)
                continue
            chunk = part.chunk.data
            if not (layout and chunk and len(data) + len(chunk) <= layout.size):
                raise DamagedDownload(f"bundle {digest} does not fit its description")
            data.extend(chunk)
            link.metrics.bytes.labels("received").inc(len(chunk))
        if layout is None or len(data) < layout.size:
            raise BrokenTransfer
        return layout

    layout = await link.call(attempt)
    if await asyncio.to_thread(layout.digest, data) != digest:
        raise DamagedDownload(f"bundle {digest} does not match its digest")
    return layout.view(data)


async def upload(
    link: Link, caller: pb.Caller, update: Upload, open_blob: Callable[[], Blob]
) -> None:
    async def attempt(line: Line) -> None:
        source = await asyncio.to_thread(open_blob)  # Checked each time: it may have gone bad.
        offer = pb.Offer(
            caller=caller,
            task=update.task,
            version=update.version,
            bundle=wire.bundle_message(source.layout, source.digest),
            loss=update.loss,
        )
        size = source.layout.size
        start: asyncio.Future[int] = asyncio.get_running_loop().create_future()

        async def parts() -> AsyncIterator[pb.SubmitUpdateRequest]:
            yield pb.SubmitUpdateRequest(offer=offer)
            for offset, length in wire.chunk_spans(await start, size):
                data = await asyncio.to_thread(source.read, offset, length)
                yield pb.SubmitUpdateRequest(chunk=tensor_pb2.Chunk(offset=offset, data=data))
                link.metrics.bytes.labels("sent").inc(len(data))

        acknowledged = False
        try:
            async for answer in line.federation.SubmitUpdate(parts()):
                acknowledged = answer.acknowledged
                if not start.done():
                    start.set_result(size if acknowledged else answer.offset)
        finally:
            if not start.done():
                start.set_result(size)
        if not acknowledged:
            raise BrokenTransfer

    await link.call(attempt)
