"""A store's blobs as files in a folder."""

from pathlib import Path
from typing import IO

from fedkeel.tensors.blobs import DIGEST, Blobs, DamagedBlob, Staged
from fl_server.store.interface import BlobStore


class FolderBlobs(Blobs, BlobStore):
    def __init__(self, folder: Path) -> None:
        super().__init__(folder)
        self.place = str(folder)

    def discard(self, staged: Staged) -> None:
        staged.path.unlink()

    def digests(self) -> set[str]:
        return set(self._names(DIGEST))

    def file(self, digest: str) -> IO[bytes]:
        try:
            return (self.folder / digest).open("rb")
        except FileNotFoundError:
            raise DamagedBlob(self.folder / digest) from None
