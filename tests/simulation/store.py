"""The memory store, with crashes between its writes, and its rows read back for the oracle."""

from contextlib import contextmanager

from pydantic import TypeAdapter

from fl_server.core.records import Run, Task, Version
from fl_server.storage.ledger import Ledger
from fl_server.store.memory import MemoryStore

RUN = TypeAdapter(Run)
READERS = {"tasks": TypeAdapter(Task), "versions": TypeAdapter(Version)}


class Crash(Exception):
    pass


class CrashingStore(MemoryStore):
    def __init__(self):
        super().__init__()
        self.run, self.manifest, self.tasks, self.versions = Run(), None, {}, {}
        self._writes_left = self._on_commit = None
        self.blobs.publish = self._counted(self.blobs.publish)

    @contextmanager
    def writing(self):
        with super().writing() as writer:
            commit = writer.commit

            def watched(rows):
                commit(rows := list(rows))
                self._read_back(writer, rows)
                if self._on_commit:
                    self._on_commit()

            writer.commit, writer.collect = map(self._counted, (watched, writer.collect))
            yield writer

    @contextmanager
    def crashing_after(self, writes, on_commit):
        """The block crashes after so many writes, or else at its end. With None, it does not."""
        self._writes_left, self._on_commit = writes, on_commit
        try:
            yield
        finally:
            self._writes_left = self._on_commit = None
        if writes is not None:
            raise Crash

    def _counted(self, write):
        def counted(what):
            if self._writes_left == 0:
                raise Crash
            if self._writes_left:
                self._writes_left -= 1
            write(what)

        return counted

    def _read_back(self, reader, rows):
        for table, key, *_ in rows:
            text = reader.get(table, key)
            if table in READERS and text:
                getattr(self, table)[key] = READERS[table].validate_json(text)
            elif table in READERS:
                getattr(self, table).pop(key, None)
            elif (table, key) == ("meta", "run"):
                self.run = RUN.validate_json(text)
            elif (table, key) == ("meta", "manifest"):
                self.manifest = Ledger(self, reader).manifest()
