"""Packs a run's history, and perhaps one model, into a zip file that reads as a run's folder."""

import sqlite3
import tempfile
import zipfile
from contextlib import ExitStack, closing
from pathlib import Path
from shutil import copyfileobj
from typing import IO

from fedkeel.errors import UserError
from fedkeel.tensors.blobs import DIGEST
from fl_server.fleet.runs import RunRecord
from fl_server.storage.ledger import BLOBS, LEDGER, Ledger
from fl_server.storage.results import read_model

_TRIES = 20


def pack(record: RunRecord, version: str, out: IO[bytes]) -> None:
    """Writes the zip file. `version` is "last", "best", a round's number, or "" for no model."""
    label = f"run {record.name!r}"
    for tries_left in reversed(range(_TRIES)):
        with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
            copy = Path(scratch)
            with Ledger.reading(record.folder) as ledger:
                if ledger is None:
                    raise UserError(f"{label} has no history yet; let it run on")
                with closing(sqlite3.connect(copy / LEDGER)) as db:
                    ledger.copy_to(db)
                    db.execute("PRAGMA journal_mode = DELETE")
                newest = ledger.run().version
            files: dict[str, IO[bytes]] = {}
            try:
                if version:
                    # The model is chosen by the copy, since that is all that its reader will have.
                    (copy / BLOBS).symlink_to((record.folder / BLOBS).absolute())
                    model = read_model(copy, version, label)
                    if model.passed_over and tries_left and _has_moved_on(record.folder, newest):
                        continue
                    for digest in model.bundles:
                        blob = (copy / BLOBS / digest).open("rb")
                        files[f"{BLOBS}/{digest}"] = stack.enter_context(blob)
            except (UserError, FileNotFoundError):
                # A running server may have deleted the model since the ledger was copied.
                if tries_left and _has_moved_on(record.folder, newest):
                    continue
                raise
            files[LEDGER] = stack.enter_context((copy / LEDGER).open("rb"))
            with zipfile.ZipFile(out, "w") as archive:
                for name, source in files.items():
                    with archive.open(name, "w", force_zip64=True) as target:
                        copyfileobj(source, target)
            return


def _has_moved_on(folder: Path, version: int) -> bool:
    with Ledger.reading(folder) as ledger:
        return ledger is not None and ledger.run().version != version


def unpack_run(packed: IO[bytes], folder: Path) -> None:
    """Extracts what `pack` wrote, and refuses any other name."""
    (folder / BLOBS).mkdir(parents=True)
    try:
        with zipfile.ZipFile(packed) as archive:
            for name in archive.namelist():
                if name != LEDGER and not DIGEST.fullmatch(name.removeprefix(f"{BLOBS}/")):
                    raise zipfile.BadZipFile
                with archive.open(name) as source, (folder / name).open("wb") as target:
                    copyfileobj(source, target)
    except (zipfile.BadZipFile, EOFError):
        raise UserError("the server's copy of the run arrived damaged; try again") from None
