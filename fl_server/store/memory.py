"""A store in memory, for tests and the fault simulation. It is for one thread."""

import itertools
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from blake3 import blake3

from fedkeel.tensors.blobs import Blob, DamagedBlob, Staged
from fedkeel.tensors.bundles import Array, Arrays, Layout
from fl_server.store.interface import TABLES, BlobStore, Fenced, Key, Reader, Row, Store, Writer

Tables = dict[str, dict[Key, bytes]]


class _HeldBlob(Blob):
    def __init__(self, arrays: Arrays) -> None:
        self.layout = Layout.of(arrays)
        header, *pieces = self.layout.pieces(arrays)
        self._data = b"".join(pieces)
        self.digest = blake3(bytes(header) + self._data).hexdigest()

    def slice(self, name: str, start: int, stop: int) -> Array:
        return self.layout.view(self._data)[name].reshape(-1)[start:stop].copy()

    def read(self, offset: int, size: int) -> bytes:
        return self._data[offset : offset + size]


class MemoryBlobs(BlobStore):
    place = "memory"

    def __init__(self) -> None:
        self.staged: dict[Path, Blob] = {}
        self._published: dict[str, Blob] = {}
        self._numbers = itertools.count()

    def stage(self, arrays: Arrays, reusable: bool = False) -> Staged:
        path = Path(str(next(self._numbers)))
        self.staged[path] = blob = _HeldBlob(arrays)
        return Staged(path, blob.digest)

    def discard(self, staged: Staged) -> None:
        del self.staged[staged.path]

    def publish(self, staged: Collection[Staged]) -> None:
        self._published |= {blob.digest: self.staged.pop(blob.path) for blob in staged}

    def open(self, digest: str, recheck: bool = False) -> Blob:
        if digest not in self._published:
            raise DamagedBlob(Path(self.place, digest))
        return self._published[digest]

    def digests(self) -> set[str]:
        return set(self._published)

    def keep_only(self, digests: Iterable[str]) -> None:
        for digest in self.digests().difference(digests):
            del self._published[digest]


class _Reader(Reader):
    def __init__(self, store: "MemoryStore") -> None:
        self.format, self._tables, self.damage = store.format, store.tables, set()

    def get(self, table: str, key: Key) -> bytes | None:
        return self._tables[table].get(key)

    def all(self, table: str) -> dict[Key, bytes]:
        return dict(self._tables[table])


class _Writer(_Reader, Writer):
    def __init__(self, store: "MemoryStore") -> None:
        super().__init__(store)
        self._store, self._epoch = store, store.epoch

    def _check_epoch(self) -> None:
        if self._epoch != self._store.epoch:
            raise Fenced(self._store.place)

    def _lay_over(self, before: Tables, rows: Iterable[Row]) -> None:
        tables = {table: dict(before.get(table, {})) for table in TABLES}  # Readers keep theirs.
        for table, key, record, _ in rows:
            if record is None:
                tables[table].pop(key, None)
            else:
                tables[table][key] = record.encode() if isinstance(record, str) else record
        self._check_epoch()
        self._store.tables = self._tables = tables

    def commit(self, rows: Iterable[Row]) -> None:
        self._lay_over(self._tables, rows)

    def replace(self, format: int, rows: Iterable[Row]) -> None:
        self._lay_over({}, rows)
        self._store.format = self.format = format

    def collect(self, kept: Collection[str]) -> None:
        self._check_epoch()
        self._store.blobs.keep_only(kept)


class MemoryStore(Store):
    name = place = "memory"
    blobs: MemoryBlobs

    def __init__(self) -> None:
        self.epoch = 0
        self.delete()

    def exists(self) -> bool:
        return self._exists

    @contextmanager
    def reading(self) -> Iterator[Reader | None]:
        yield _Reader(self) if self.format else None

    @contextmanager
    def writing(self) -> Iterator[Writer]:
        self.epoch, self._exists = self.epoch + 1, True
        self.blobs.staged.clear()
        yield _Writer(self)

    def delete(self) -> None:
        self.epoch, self._exists, self.format = self.epoch + 1, False, 0
        self.tables: Tables = {}
        self.blobs = MemoryBlobs()
