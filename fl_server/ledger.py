"""The ledger: the core's records in SQLite, one JSON object a row."""

import json
import secrets
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from pydantic import TypeAdapter, ValidationError

from fedkeel import wire
from fedkeel.disk import check_format, sync_folder
from fedkeel.errors import UserError
from fedkeel.manifest import Manifest
from fedkeel.v1 import tensor_pb2
from fl_server.core.effects import Effects
from fl_server.core.records import Client, Run, Snapshot, Task, Version

FORMAT = 1
LEDGER = "ledger.sqlite"
BLOBS = "blobs"

_SCHEMA = (
    "CREATE TABLE meta (key TEXT PRIMARY KEY, record NOT NULL)",
    "CREATE TABLE clients (key TEXT PRIMARY KEY, record TEXT NOT NULL)",
    "CREATE TABLE tasks (key INTEGER PRIMARY KEY, record TEXT NOT NULL)",
    "CREATE TABLE versions (key INTEGER PRIMARY KEY, record TEXT NOT NULL)",
)
_READERS: dict[type, TypeAdapter[Any]] = {k: TypeAdapter(k) for k in (Run, Client, Task, Version)}

Record = TypeVar("Record", Run, Client, Task, Version)


@contextmanager
def _explained(path: Path) -> Iterator[None]:
    try:
        yield
    except sqlite3.ProgrammingError:
        raise
    except sqlite3.DatabaseError as error:
        cure = "restore the state folder from a backup"
        if isinstance(error, sqlite3.OperationalError):
            cure = "check the disk's free space and the folder's permissions, and run again"
        raise UserError(f"{path}: {error}; {cure}") from None


class Ledger:
    def __init__(self, connection: sqlite3.Connection, path: Path) -> None:
        self._db = connection
        self._path = path

    @classmethod
    @contextmanager
    def reading(cls, folder: Path) -> Iterator["Ledger | None"]:
        """One consistent view, even while a server writes. None if the folder has no ledger."""
        path = folder / LEDGER
        if not path.is_file():
            yield None
            return
        with _explained(path):
            db = sqlite3.connect(f"{path.absolute().as_uri()}?mode=ro", uri=True, timeout=30)
            try:
                db.execute("BEGIN")
                (found,) = db.execute("PRAGMA user_version").fetchone()
                if found:
                    check_format(found, FORMAT, path)
                yield cls(db, path) if found else None
            finally:
                db.close()

    @classmethod
    @contextmanager
    def writing(cls, folder: Path, settings: dict[str, Any], tls: bool) -> Iterator["Ledger"]:
        """Open or create the ledger of a folder that this process has locked."""
        path = folder / LEDGER
        with _explained(path):
            db = sqlite3.connect(path, timeout=30, check_same_thread=False)
            try:
                db.execute("PRAGMA journal_mode = WAL")
                db.execute("PRAGMA synchronous = FULL")
                ledger = cls(db, path)
                with db:
                    db.execute("BEGIN IMMEDIATE")
                    if db.execute("PRAGMA user_version").fetchone() == (0,):
                        for statement in _SCHEMA:
                            db.execute(statement)
                        db.execute(f"PRAGMA user_version = {FORMAT}")
                        ledger._put("meta", "federation", secrets.token_hex(8))
                        ledger._put("meta", "run", json.dumps(vars(Run())))
                    ledger._put("meta", "settings", json.dumps(settings))
                    ledger._put("meta", "tls", int(tls))
                sync_folder(folder)
                yield ledger
                # One plain file can be copied, and read from a read-only disk.
                with suppress(sqlite3.OperationalError):  # A reader has it open.
                    db.execute("PRAGMA busy_timeout = 0")
                    db.execute("PRAGMA journal_mode = DELETE")
            finally:
                db.close()

    def _put(self, table: str, key: str | int, record: str | bytes | int) -> None:
        self._db.execute(f"INSERT OR REPLACE INTO {table} VALUES (?, ?)", (key, record))

    def _meta(self, key: str) -> Any:
        row = self._db.execute("SELECT record FROM meta WHERE key = ?", (key,)).fetchone()
        return row[0] if row else None

    def _records(self, kind: type[Record], query: str, *values: int) -> Iterator[Record]:
        for (text,) in self._db.execute(query, values):
            try:
                yield _READERS[kind].validate_json(text)
            except ValidationError:
                raise sqlite3.DatabaseError("a record is damaged") from None

    def copy_to(self, other: sqlite3.Connection) -> None:
        self._db.backup(other)

    def federation(self) -> str:
        return str(self._meta("federation"))

    def settings(self) -> dict[str, Any]:
        """Those that the server last started with."""
        return dict(json.loads(self._meta("settings")))

    def uses_tls(self) -> bool:
        """Whether the server did when it last started."""
        return bool(self._meta("tls"))

    def run(self) -> Run:
        (run,) = self._records(Run, "SELECT record FROM meta WHERE key = 'run'")
        return run

    def clients(self) -> list[Client]:
        return list(self._records(Client, "SELECT record FROM clients ORDER BY key"))

    def versions(self, first: int = 1) -> list[Version]:
        return list(self._versions(first))

    def _versions(self, first: int) -> Iterator[Version]:
        query = "SELECT record FROM versions WHERE key >= ? ORDER BY key"
        return self._records(Version, query, first)

    def manifest(self) -> Manifest | None:
        stored = self._meta("manifest")
        return wire.read_manifest(tensor_pb2.Manifest.FromString(stored)) if stored else None

    def snapshot(self) -> Snapshot:
        tasks = list(self._records(Task, "SELECT record FROM tasks"))
        return Snapshot(self.run(), self.manifest(), self.clients(), tasks, self._versions(0))

    def save(self, effects: Effects) -> None:
        """Store all of the changes or none. They are on the disk when this returns."""
        with _explained(self._path), self._db:
            if effects.run:
                self._put("meta", "run", json.dumps(vars(effects.run)))
            if effects.manifest:
                message = wire.manifest_message(effects.manifest)
                self._put("meta", "manifest", message.SerializeToString())
            tables: dict[str, Mapping[Any, object]] = {
                "clients": effects.clients,
                "tasks": effects.tasks,
                "versions": effects.versions,
            }
            for table, records in tables.items():
                for key, record in records.items():
                    if record is None:
                        self._db.execute(f"DELETE FROM {table} WHERE key = ?", (key,))
                    else:
                        self._put(table, key, json.dumps(vars(record)))
