"""Moving bundles in chunks. After a break, each goes on from the bytes that have arrived."""

import asyncio
import itertools
from collections.abc import AsyncIterator, Collection

import numpy as np
from blake3 import blake3

from fedkeel import wire
from fedkeel.blobs import Blob, Blobs
from fedkeel.manifest import MAX_MODEL_BYTES, Manifest
from fedkeel.packing import unpacked
from fedkeel.tasks import Assignment
from fedkeel.tensors import Array, Arrays, Layout, digest_of
from fedkeel.v1 import federation_pb2 as pb
from fl_client.core import Upload
from fl_client.link import BrokenTransfer, Line, Link

# Beside those of the task in hand: an evaluation may be of an older version than the round's.
_SPARE_BUNDLES, _SPARE_BYTES = 4, 256 << 20


class DamagedDownload(Exception):
    pass


async def fetch(link: Link, caller: pb.Caller, digest: str) -> dict[str, Array]:
    data, hasher, have, tries = memoryview(b""), blake3(), 0, itertools.count()

    async def attempt(line: Line) -> Layout:
        nonlocal data, hasher, have
        layout = None
        request = pb.FetchRequest(caller=caller, digest=digest, offset=have, retry=next(tries) > 0)
        async for part in line.federation.Fetch(request):
            if part.HasField("bundle"):
                layout = wire.read_layout(part.bundle)
                if not have and layout.size <= MAX_MODEL_BYTES:
                    data, hasher = np.empty(layout.size, np.uint8).data, blake3(layout.header)
                continue
            chunk = part.chunk.data
            if not (layout and chunk and have + len(chunk) <= len(data) == layout.size):
                raise DamagedDownload(f"bundle {digest} does not fit its description")
            data[have : have + len(chunk)] = chunk
            hasher.update(chunk)  # A fraction of a millisecond, while it is still in the cache.
            have += len(chunk)
            link.metrics.bytes.labels("received").inc(len(chunk))
        if layout is None or have < layout.size:
            raise BrokenTransfer
        return layout

    layout = await link.call(attempt)
    if hasher.hexdigest() != digest:
        raise DamagedDownload(f"bundle {digest} does not match its digest")
    return layout.view(data)


class Bundles:
    """Each is fetched once for all of a process's clients."""

    def __init__(self, link: Link, manifest: Manifest, built: Arrays) -> None:
        self._link = link
        self._manifest = manifest
        self._kept = {digest_of(built): built}  # Least recently used first.
        self._fetching = asyncio.Lock()

    async def of(self, caller: pb.Caller, task: Assignment) -> dict[str, Array]:
        tensors: dict[str, Array] = {}
        async with self._fetching:
            self._make_room(task.bundles)
            for digest in task.bundles:
                bundle = self._kept.pop(digest, None)
                if bundle is None:
                    bundle = await fetch(self._link, caller, digest)
                    if (view := unpacked(bundle, self._manifest.entries)) is not bundle:
                        bundle = await asyncio.to_thread(dict, view)
                self._kept[digest] = bundle
                tensors |= bundle
        return tensors

    def _make_room(self, wanted: Collection[str]) -> None:
        sizes = {
            d: sum(a.nbytes for a in b.values()) for d, b in self._kept.items() if d not in wanted
        }
        while len(sizes) > _SPARE_BUNDLES or sum(sizes.values()) > _SPARE_BYTES:
            oldest = next(iter(sizes))
            del sizes[oldest], self._kept[oldest]


async def upload(link: Link, caller: pb.Caller, update: Upload, blobs: Blobs) -> None:
    tries = itertools.count()

    def begin() -> tuple[Blob, bytes]:
        source = blobs.open(update.digest)
        return source, source.read(0, wire.CHUNK_BYTES)

    async def attempt(line: Line) -> None:
        if retry := next(tries) > 0:
            blobs.doubt()  # The cause may be a file that has gone bad.
        source, first = await asyncio.to_thread(begin)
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
            for offset, length in wire.chunk_spans(await start, size, retry):
                data = (
                    await asyncio.to_thread(source.read, offset, length)
                    if offset
                    else first[:length]
                )
                message = pb.SubmitUpdateRequest()
                message.chunk.offset, message.chunk.data = offset, data
                yield message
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
