"""A server's state as one zip file, taken while it runs; and a new state folder made from one."""

import hashlib
import json
import re
import sqlite3
import tempfile
import time
import zipfile
import zlib
from contextlib import ExitStack, closing
from pathlib import Path
from shutil import copyfileobj
from typing import IO

from blake3 import blake3

from fedkeel.blobs import Blobs, DamagedBlob
from fedkeel.config_file import validate
from fedkeel.disk import check_format, drafting, new_folder
from fedkeel.errors import UserError
from fl_server.authority import AUTHORITY
from fl_server.core.book import Book
from fl_server.core.records import MOVES, Status
from fl_server.ledger import BLOBS, LEDGER, Ledger

FORMAT = 1
_INDEX = "backup.json"
_ACCESS = (AUTHORITY, "names/*.json", "invitations/*.pem")
_NAME = re.compile(
    r"ledger\.sqlite|authority\.json|(blobs|names|invitations)/[0-9a-f]+(\.json|\.pem)?"
)
_TRIES = 20


def back_up(state: Path, out: Path) -> int:
    """Returns the round that it holds. Work in progress is left out."""
    if out.suffix.lower() != ".zip":
        raise UserError(f"--out {out} is not the name of a .zip file; try backup.zip")
    for tries_left in reversed(range(_TRIES)):
        with tempfile.TemporaryDirectory() as scratch, ExitStack() as stack:
            book = _copy_ledger(state, Path(scratch))
            try:  # An open file outlasts the server's collecting it.
                blobs = {
                    d: stack.enter_context((state / BLOBS / d).open("rb")) for d in book.pinned()
                }
            except FileNotFoundError:
                if tries_left:
                    continue
                raise
            for digest, file in blobs.items():
                if hashlib.file_digest(file, blake3).hexdigest() != digest:  # type: ignore[type-var]
                    raise DamagedBlob(state / BLOBS / digest)
                file.seek(0)
            files: dict[str, IO[bytes]] = {f"{BLOBS}/{d}": file for d, file in blobs.items()}
            files[LEDGER] = stack.enter_context(Path(scratch, LEDGER).open("rb"))
            _write(out, state, files)
            break
    return max(book.run.version, 0)


def _copy_ledger(state: Path, folder: Path) -> Book:
    """A copy in which every unfinished task has ended."""
    with Ledger.reading(state) as ledger:
        if ledger is None:
            raise UserError(f"{state} holds no run; name a server's --state folder")
        with closing(sqlite3.connect(folder / LEDGER)) as copy:
            ledger.copy_to(copy)
        settings, tls = ledger.settings(), ledger.uses_tls()
    with Ledger.writing(folder, settings, tls) as ledger:
        book = Book(ledger.snapshot(), 0, validate(settings, str(state)))
        for task in list(book.live.values()):
            book.move(
                task,
                Status.DISCARDED if Status.DISCARDED in MOVES[task.status] else Status.CANCELLED,
            )
        book.run.drawn, book.run.barrier, book.run.members = [], "", []
        book.save(book.run)
        ledger.save(book.effects)
    return book


def _write(out: Path, state: Path, files: dict[str, IO[bytes]]) -> None:
    # Private, since it holds the authority's key.
    with drafting(out, 0o600) as file, zipfile.ZipFile(file, "w") as archive:
        for name, source in files.items():
            with archive.open(name, "w", force_zip64=True) as target:
                copyfileobj(source, target)
        for path in (path for pattern in _ACCESS for path in state.glob(pattern)):
            archive.writestr(path.relative_to(state).as_posix(), path.read_bytes())
        archive.writestr(_INDEX, json.dumps({"format": FORMAT, "files": archive.namelist()}))


def restore(backup: Path, state: Path) -> int:
    """Into a new or empty folder, which stays so unless the whole backup is sound."""
    backup.stat()
    with new_folder(state) as draft:
        try:
            _unpack(backup, draft)
        except (
            zipfile.BadZipFile,
            zlib.error,
            KeyError,
            ValueError,
            TypeError,
            EOFError,
            NotImplementedError,
        ) as error:
            raise UserError(
                f"{backup} is damaged, or is no backup ({error}); use another"
            ) from None
        with Ledger.reading(draft) as ledger:
            if ledger is None:
                raise UserError(f"{backup} holds no ledger; use another backup")
            settings, tls = ledger.settings(), ledger.uses_tls()
        with Ledger.writing(draft, settings, tls) as ledger:
            book = Book(ledger.snapshot(), 0, validate(settings, str(backup)))
            try:
                for digest in book.pinned():
                    Blobs(draft / BLOBS).open(digest)
            except DamagedBlob as error:
                raise UserError(f"{backup} is damaged ({error.digest}); use another") from None
            # Devices have gone on since, so no task id may come twice, and each must join again.
            book.run.next_task = max(book.run.next_task, time.time_ns() // 1000)
            book.run.state_lost = True
            book.save(book.run)
            for client in book.clients.values():
                client.restored = True
                book.save(client)
            ledger.save(book.effects)
    return max(book.run.version, 0)


def _unpack(backup: Path, folder: Path) -> None:
    with zipfile.ZipFile(backup) as archive:
        index = json.loads(archive.read(_INDEX))
        check_format(index["format"], FORMAT, backup)
        for name in index["files"]:
            if not _NAME.fullmatch(name):
                raise ValueError(f"it names {name!r:.80}")
            (folder / name).parent.mkdir(exist_ok=True)
            # Reading to the end checks the file's CRC.
            with archive.open(name) as source, drafting(folder / name, 0o600) as target:
                copyfileobj(source, target)
