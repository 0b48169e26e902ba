"""Opening SQLite files so that a commit is durable, on local and network file systems."""

import sqlite3
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import psutil

from fl_server.store.interface import StoreFailure, damaged

_BUSY_S = 30
# The starts of the names of file systems that several hosts, or a host and its guest, may share.
_SHARED = (
    "nfs", "cifs", "smb", "afp", "afs", "webdav", "davfs", "9p", "virtiofs", "vboxsf", "prl_fs",
    "ceph", "gluster", "lustre", "gpfs", "beegfs", "panfs", "wekafs", "gfs", "ocfs",
    "fuse", "macfuse", "osxfuse",
)  # fmt: skip


def on_network(folder: Path) -> bool:
    """Returns whether a folder is on a file system that several hosts may share."""
    place = folder.resolve()
    # Of several file systems on one mount point, the last is the one in use.
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    kind = next((kinds[path] for path in (place, *place.parents) if path in kinds), "")
    return kind.startswith(_SHARED)


def is_damage(error: sqlite3.DatabaseError) -> bool:
    """Returns whether the file's content is at fault, and not the disk, a lock or a permission."""
    code = getattr(error, "sqlite_errorcode", 0) & 0xFF
    content = sqlite3.SQLITE_CORRUPT, sqlite3.SQLITE_NOTADB, sqlite3.SQLITE_TOOBIG
    # Our statements are fixed, so SQLITE_ERROR means a damaged name of a table or a column.
    return code in (*content, sqlite3.SQLITE_ERROR)


@contextmanager
def explained(path: Path) -> Iterator[None]:
    """Turns SQLite's errors into a UserError that says what to do."""
    try:
        yield
    except sqlite3.ProgrammingError:
        raise
    except sqlite3.DatabaseError as error:
        if is_damage(error) or not isinstance(error, sqlite3.OperationalError):
            raise damaged(path, error) from None
        remedy = "check the disk's free space and the folder's permissions, and run again"
        raise StoreFailure(f"{path}: {error}; {remedy}") from None


def _connect(path: Path, mode: str) -> sqlite3.Connection:
    uri = f"{path.absolute().as_uri()}?mode={mode}"
    db = sqlite3.connect(uri, uri=True, timeout=_BUSY_S, check_same_thread=False)
    db.text_factory = bytes  # Damaged text may not be UTF-8.
    try:
        db.execute("PRAGMA fullfsync = ON")  # On macOS, fsync leaves data in the drive's cache.
        db.execute("SELECT count(*) FROM sqlite_master").fetchone()
    except UnicodeDecodeError:  # SQLite's message quotes the damaged name.
        db.close()
        raise damaged(path, "malformed database schema") from None
    except sqlite3.Error:
        db.close()
        raise
    return db


@contextmanager
def reading(path: Path) -> Iterator[sqlite3.Connection]:
    """Opens a file in one transaction, so its view is consistent while another process writes."""
    with explained(path):
        try:
            db = _connect(path, "ro")
        except sqlite3.OperationalError as error:
            if error.sqlite_errorcode != sqlite3.SQLITE_READONLY_ROLLBACK:
                raise
            db = _connect(path, "rw")  # A writer was killed in mid-commit, which must be undone.
        with closing(db):
            db.execute("BEGIN")
            yield db


@contextmanager
def writing(path: Path) -> Iterator[sqlite3.Connection]:
    """Opens or creates a file that no other process writes."""
    with explained(path), closing(_connect(path, "rwc")) as db:
        # A write-ahead log needs memory that all its users share, which two hosts cannot have.
        db.execute(f"PRAGMA journal_mode = {'DELETE' if on_network(path.parent) else 'WAL'}")
        # EXTRA flushes as FULL does, and also flushes the removal of a rollback journal.
        db.execute("PRAGMA synchronous = EXTRA")
        yield db
        # Leave one file with no log beside it, which can be copied or read from a read-only disk.
        with suppress(sqlite3.OperationalError):  # A reader has it open.
            db.execute("PRAGMA busy_timeout = 0")
            db.execute("PRAGMA journal_mode = DELETE")
