"""Bundles on disk: safetensors files, each named by its SHA-256."""

import hashlib
import os
import uuid
from collections.abc import Collection, Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedkeel.disk import make_folder, sync_folder
from fedkeel.errors import UserError
from fedkeel.tensors import DTYPES, Array, Arrays, Layout, Stored


class DamagedBlob(UserError):
    def __init__(self, path: Path) -> None:
        super().__init__(
            f"{path} is missing or damaged (its SHA-256 should be its name); "
            "restore it from a backup"
        )
        self.digest = path.name


class Staged(NamedTuple):
    """A whole bundle, flushed to disk, that is not yet among the blobs."""

    path: Path
    digest: str


class Blob(Stored):
    """A bundle in a file, checked against its digest, and read one tensor at a time."""

    def __init__(self, path: Path, digest: str) -> None:
        self.path = path
        self.digest = digest
        try:
            with path.open("rb") as file:
                if hashlib.file_digest(file, "sha256").hexdigest() != digest:
                    raise DamagedBlob(path)
                file.seek(0)
                self.layout = Layout.from_json(file.read(int.from_bytes(file.read(8), "little")))
                self._start = file.tell()
        except FileNotFoundError:
            raise DamagedBlob(path) from None

    def slice(self, name: str, start: int, stop: int) -> Array:
        dtype = DTYPES[self.layout.specs[name].dtype]
        offset = self._start + self.layout.offsets[name] + start * dtype.itemsize
        return np.fromfile(self.path, dtype, stop - start, offset=offset)

    def read(self, offset: int, size: int) -> bytes:
        """Bytes of the data, counted from its start."""
        with self.path.open("rb") as file:
            file.seek(self._start + offset)
            return file.read(size)


class Blobs:
    """A folder of blobs. Stage, publish, then record the digest: in that order nothing is lost."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder

    def open(self, digest: str) -> Blob:
        return Blob(self.folder / digest, digest)

    def _staging_path(self) -> Path:
        make_folder(self.folder)
        return self.folder / f".{uuid.uuid4().hex}"

    def adopt(self, file: Staged) -> Staged:
        """Stage a file that was written elsewhere on the same disk."""
        return Staged(file.path.replace(self._staging_path()), file.digest)

    def stage(self, arrays: Arrays) -> Staged:
        path = self._staging_path()
        hasher = hashlib.sha256()
        try:
            with path.open("wb") as file:
                for piece in Layout.of(arrays).pieces(arrays):
                    hasher.update(piece)
                    file.write(piece)
                file.flush()
                os.fsync(file.fileno())
        except OSError:
            path.unlink(missing_ok=True)
            raise
        return Staged(path, hasher.hexdigest())

    def publish(self, staged: Collection[Staged]) -> None:
        if staged:
            make_folder(self.folder)
            for path, digest in staged:
                path.replace(self.folder / digest)
            sync_folder(self.folder)

    def keep_only(self, digests: Iterable[str]) -> None:
        """Delete every other blob. Staged files stay."""
        kept = set(digests)
        for path in self.folder.glob("[0-9a-f]" * 64):
            if path.name not in kept:
                path.unlink()

    def drop_staged(self) -> None:
        """Delete what a killed process left half done."""
        for path in self.folder.glob("." + "[0-9a-f]" * 32):
            path.unlink()
