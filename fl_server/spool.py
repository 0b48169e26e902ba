"""Uploads in progress. They live on disk, so they take no memory and outlast a broken call."""

import os
from collections.abc import Collection
from pathlib import Path

from fedkeel.blobs import Blob, DamagedBlob
from fedkeel.disk import make_folder
from fedkeel.errors import Reason, Refusal
from fedkeel.tensors import Layout


class Spool:
    """One file a task: the start of the blob that the upload will become."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder

    def begin(self, task: int, digest: str, layout: Layout) -> tuple[Path, int]:
        """The upload's file, and how many bytes of the data it has."""
        make_folder(self._folder)
        path = self._folder / f"{task}-{digest}"
        for other in self._folder.glob(f"{task}-*"):
            if other != path:
                other.unlink(missing_ok=True)
        size = path.stat().st_size - len(layout.header) if path.exists() else -1
        if not 0 <= size <= layout.size:
            path.write_bytes(layout.header)
            size = 0
        return path, size

    def append(self, path: Path, data: bytes) -> None:
        with path.open("ab") as file:
            file.write(data)

    def finish(self, path: Path, digest: str) -> Blob:
        """Check a whole upload against its digest, and flush it."""
        try:
            blob = Blob(path, digest)
        except DamagedBlob:
            path.unlink(missing_ok=True)
            raise Refusal(Reason.DAMAGED_TRANSFER, "the bytes do not match their digest") from None
        with path.open("rb") as file:
            os.fsync(file.fileno())
        return blob

    def keep_only(self, tasks: Collection[int]) -> None:
        for path in self._folder.glob("[0-9]*-" + "[0-9a-f]" * 64):
            task = path.name.partition("-")[0]
            if task.isdecimal() and int(task) not in tasks:
                path.unlink(missing_ok=True)
