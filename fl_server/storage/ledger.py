"""The ledger: the core's records in SQLite, one JSON object a row.

Format 2 adds checksums and second copies (rows.py). Formats 2 and 3 add fields that have defaults,
so an earlier ledger is read as it is. Opening a ledger for writing rewrites it, in one transaction,
if it has an earlier format or any damage.
"""

import json
import secrets
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, TypeVar

from google.protobuf.message import DecodeError
from pydantic import TypeAdapter, ValidationError

from fedkeel.errors import Refusal, UserError
from fedkeel.process.disk import check_format, sync_folder
from fedkeel.protocol import wire
from fedkeel.tensors.manifest import Manifest
from fedkeel.v1 import tensor_pb2
from fl_server.core.effects import Effects
from fl_server.core.records import Client, Run, Snapshot, Task, Version
from fl_server.storage import database
from fl_server.storage.rows import Key, Rows

FORMAT = 3
LEDGER = "ledger.sqlite"
BLOBS = "blobs"

_UNCHECKED_FORMAT = 1  # It has no checksums.
_MOST_LISTED = 20  # Rounds in one message.
_DRAFT = f".{LEDGER}.draft"
_READERS: dict[type, TypeAdapter[Any]] = {
    kind: TypeAdapter(kind) for kind in (Run, Client, Task, Version, dict, list)
}

Record = TypeVar("Record")


class Ledger:
    """Reads and writes the core's records. Open one with `reading` or `writing`."""

    def __init__(self, connection: sqlite3.Connection, path: Path, version: int = FORMAT) -> None:
        self._db = connection
        self._path = path
        self._rows = Rows(connection, checked=version != _UNCHECKED_FORMAT)
        self.missing_rounds: set[int] = set()  # The damaged ones among those read so far.
        self.repaired: list[str] = []  # The damage that was found when it was opened for writing.

    @classmethod
    def _existing(cls, db: sqlite3.Connection, path: Path) -> "tuple[Ledger | None, int]":
        """Returns the ledger in a database, or None if that is new, and its format."""
        (found,) = db.execute("PRAGMA user_version").fetchone()
        if found not in range(FORMAT):
            check_format(found, FORMAT, path)
        if found == 0:
            return None, found
        return cls(db, path, found), found

    @classmethod
    @contextmanager
    def reading(cls, folder: Path) -> Iterator["Ledger | None"]:
        """Yields a consistent view, even while a server writes, or None if there is no ledger."""
        path = folder / LEDGER
        if not path.is_file():
            yield None
            return
        with database.reading(path) as db:
            yield cls._existing(db, path)[0]

    @classmethod
    @contextmanager
    def writing(cls, folder: Path, settings: dict[str, Any], tls: bool) -> Iterator["Ledger"]:
        """Opens or creates the ledger of a folder that this process has locked."""
        path = folder / LEDGER
        with database.writing(path) as db:
            old, version = cls._existing(db, path)
            ledger = cls(db, path)
            ledger.repaired = old.damage() if old else []
            if old and (ledger.repaired or version != FORMAT):
                old._rewrite()
            with db:
                db.execute("BEGIN IMMEDIATE")
                if not old:
                    ledger._create(secrets.token_hex(8), Run())
                ledger._put("meta", "settings", json.dumps(settings))
                ledger._put("meta", "tls", str(int(tls)))
            sync_folder(folder)
            yield ledger

    # Reading.

    def _parsed(self, kind: type[Record], table: str, text: bytes | None) -> Record | None:
        """Returns the record in a row, or None if the row is missing or damaged."""
        if text is None:
            return None
        try:
            record: Record = _READERS[kind].validate_json(text)
        except ValidationError:
            self._rows.damage.add(f"a row of {table} is damaged")
            return None
        return record

    def _needed(self, what: str, record: Record | None) -> Record:
        """Returns a record that the run cannot do without, or raises if it is None."""
        if record is None:
            raise database.damaged(self._path, f"the record of {what} is damaged")
        return record

    def _meta(self, key: str) -> bytes | None:
        return self._rows.get("meta", key)

    def _all(self, kind: type[Record], table: str) -> list[Record]:
        """Returns a table's records that have a sound copy, and raises if one cannot be parsed.

        To skip one could drop a client's state, or forget that it is blocked.
        """
        texts = self._rows.all(table).values()
        return [self._needed(f"one of the {table}", self._parsed(kind, table, t)) for t in texts]

    def federation(self) -> str:
        """Returns the federation's id."""
        stored = self._needed("the federation's id", self._meta("federation"))
        return stored.decode(errors="replace")

    def settings(self) -> dict[str, Any]:
        """Returns the settings that the server last started with."""
        return self._needed("the settings", self._parsed(dict, "meta", self._meta("settings")))

    def uses_tls(self) -> bool:
        """Returns whether the server used TLS when it last started."""
        return self._meta("tls") == b"1"

    def run(self) -> Run:
        return self._needed("the run", self._parsed(Run, "meta", self._meta("run")))

    def clients(self) -> list[Client]:
        return sorted(self._all(Client, "clients"), key=lambda client: client.name)

    def version(self, number: int) -> Version | None:
        """Returns a version's record, or None if that is damaged."""
        version = self._parsed(Version, "versions", self._rows.get("versions", number))
        if version and version.number == number:
            return version
        self.missing_rounds.add(number)
        return None

    def versions(self, first: int = 1) -> list[Version]:
        """Returns the versions from `first` on. Damaged ones go into `missing_rounds` instead."""
        return list(self._versions(first))

    def _versions(self, first: int) -> Iterator[Version]:
        # One at a time, because a scan of the table would end at its first damaged page.
        return filter(None, map(self.version, range(max(first, 0), self.run().version + 1)))

    def manifest(self) -> Manifest | None:
        """Returns the model's manifest, or None if no client has given one yet."""
        stored, manifest = self._meta("manifest"), None
        if stored is None and self.run().version < 0:
            return None
        if stored:
            with suppress(DecodeError, Refusal, ValueError):
                manifest = wire.read_manifest(tensor_pb2.Manifest.FromString(stored))
        return self._needed("the model's tensors", manifest)

    def snapshot(self) -> Snapshot:
        """Returns all that the core needs to start again."""
        clients = self.clients()
        names = {client.name for client in clients}
        # A task that is lost is done again.
        found = (self._parsed(Task, "tasks", text) for text in self._rows.all("tasks").values())
        tasks = [task for task in found if task and task.client in names]
        return Snapshot(self.run(), self.manifest(), clients, tasks, self._versions(0))

    # Damage.

    def written_off(self) -> list[int]:
        """Returns the rounds whose records were already lost when the ledger was last rewritten."""
        return self._parsed(list, "meta", self._meta("lost")) or []

    def damage(self) -> list[str]:
        """Reads everything, and returns what is damaged. Raises if the run cannot go on."""
        self._rows.check()
        self.federation()
        self.settings()
        for _ in self.snapshot().versions:
            pass
        lost = sorted(self.missing_rounds - {*self.written_off()})
        found = sorted(self._rows.damage)
        if lost:
            found.append(describe_lost(lost))
        return found

    def _rewrite(self) -> None:
        """Replaces the file's content with all that is sound in it, in the present format."""
        draft = self._path.with_name(_DRAFT)
        draft.unlink(missing_ok=True)
        try:
            with closing(sqlite3.connect(draft)) as db:
                db.execute("PRAGMA journal_mode = OFF")
                new, snapshot = Ledger(db, draft), self.snapshot()
                with db:
                    new._create(self.federation(), snapshot.run)
                    new._put("meta", "settings", json.dumps(self.settings()))
                    new._put("meta", "tls", str(int(self.uses_tls())))
                    new._write(
                        Effects(
                            manifest=snapshot.manifest,
                            clients={client.name: client for client in snapshot.clients},
                            tasks={task.id: task for task in snapshot.tasks},
                        )
                    )
                    for version in snapshot.versions:
                        new._write(Effects(versions={version.number: version}))
                    new._put("meta", "lost", json.dumps(sorted(self.missing_rounds)))
                db.backup(self._db)
        finally:
            draft.unlink(missing_ok=True)

    # Writing.

    def copy_to(self, other: sqlite3.Connection) -> None:
        self._db.backup(other)

    def _create(self, federation: str, run: Run) -> None:
        self._rows.create()
        self._db.execute(f"PRAGMA user_version = {FORMAT}")
        self._put("meta", "federation", federation)
        self._put("meta", "run", json.dumps(run, default=vars))

    def _put(self, table: str, key: Key, record: str | bytes, twice: bool = True) -> None:
        self._rows.put(table, key, record, twice)

    def save(self, effects: Effects) -> None:
        """Stores all of the changes or none. They are on the disk when this returns."""
        try:
            with self._db:
                self._write(effects)
        except sqlite3.DatabaseError as error:
            if database.is_damage(error):
                remedy = "start the server again, which repairs what it can"
                raise UserError(f"{self._path}: {error}; {remedy}") from None
            with database.explained(self._path):
                raise

    def _write(self, effects: Effects) -> None:
        if effects.run:
            self._put("meta", "run", json.dumps(effects.run, default=vars))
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
                    self._rows.delete(table, key)
                else:
                    only_history = isinstance(record, Version) and record.retired
                    text = json.dumps(record, default=vars)
                    self._put(table, key, text, twice=not only_history)


def describe_lost(rounds: list[int]) -> str:
    """Returns a message that names the rounds whose records are lost."""
    listed = ", ".join(map(str, rounds[:_MOST_LISTED]))
    if len(rounds) > _MOST_LISTED:
        listed += f" and {len(rounds) - _MOST_LISTED} more"
    noun = "rounds" if len(rounds) > 1 else "round"
    return f"the history of {noun} {listed} is lost"
