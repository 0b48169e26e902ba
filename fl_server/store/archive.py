"""A run in a zip file. Whatever store it came from, it has the files of a SQLite store."""

import tempfile
import zipfile
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from shutil import copyfileobj
from typing import IO

from fl_server.store.sqlite import BLOBS, LEDGER, SqliteStore

NAMES = rf"ledger\.sqlite|{BLOBS}/[0-9a-f]{{64}}"  # A pattern for all that `add` writes.


@contextmanager
def scratch_store() -> Iterator[SqliteStore]:
    """Yields a temporary store, to copy a run's rows into."""
    with tempfile.TemporaryDirectory() as folder:
        yield SqliteStore(Path(folder))


def add(
    archive: zipfile.ZipFile, rows: SqliteStore, blobs: Mapping[str, IO[bytes]], prefix: str = ""
) -> None:
    """Adds the rows of a scratch store, and blobs by digest, with `prefix` before their names."""
    with rows.path.open("rb") as ledger:
        files = {f"{BLOBS}/{digest}": file for digest, file in blobs.items()} | {LEDGER: ledger}
        for name, source in files.items():
            with archive.open(prefix + name, "w", force_zip64=True) as target:
                copyfileobj(source, target)
