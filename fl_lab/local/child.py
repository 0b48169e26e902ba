"""The child's side of a process that `processes.Child` starts.

The parent sends the arguments as one line of JSON on standard input, then any attached bytes, and
then holds that pipe open. The child ends when the pipe closes, so it never outlives its parent. It
answers on a second pipe, with one JSON object a line. Its log is for people, and the parent never
reads it.
"""

import json
import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

import structlog
from structlog.typing import EventDict

from fedkeel.process import command


def traceback_in(logger: Any, level: str, event: EventDict) -> str:
    """Returns the traceback that a log entry holds, or ""."""
    traceback = structlog.processors.format_exc_info(logger, level, dict(event)).get("exception")
    return traceback.rstrip("\n") + "\n" if traceback else ""


class Parent:
    """The process that started this one. The last command-line argument is the pipe to it."""

    def __init__(self) -> None:
        descriptor = int(sys.argv.pop())
        os.set_inheritable(descriptor, False)
        self._pipe = os.fdopen(descriptor, "wb")
        self.attachment = b""  # What came with the arguments.

    def read_arguments(self) -> Any:
        """Waits for the arguments. From then on, this process ends as soon as the parent does."""

        def end_with_parent() -> None:
            # The raw descriptor, because a thread that holds sys.stdin's lock spoils a normal exit.
            os.read(0, 1)
            os._exit(1)

        line = sys.stdin.buffer.readline()
        if not line.endswith(b"\n"):
            os._exit(1)
        arguments, attached = json.loads(line)
        self.attachment = sys.stdin.buffer.read(attached)
        if len(self.attachment) < attached:
            os._exit(1)
        threading.Thread(target=end_with_parent, daemon=True).start()
        return arguments

    def tell(self, **facts: object) -> None:
        """Sends values that the parent can look up by name, with `Child.told`."""
        with suppress(BrokenPipeError):
            self._pipe.write(json.dumps(facts).encode() + b"\n")
            self._pipe.flush()

    @contextmanager
    def reporting(self) -> Iterator[None]:
        """Works like `command.reporting`, and also tells the parent the error and any traceback.

        Call it after logging has been set up.
        """
        processors = structlog.get_config()["processors"]
        structlog.configure([self._tell_traceback, *processors])
        try:
            with command.reporting():
                yield
        except SystemExit as stop:
            if isinstance(stop.code, str):
                if notes := getattr(stop.__context__, "__notes__", None):
                    self.tell(traceback="".join(notes))
                self.tell(error=stop.code.removeprefix("error: "))
            raise

    def _tell_traceback(self, logger: Any, level: str, event: EventDict) -> EventDict:
        """A log processor. A daemon logs the traceback of an error that it survives."""
        if traceback := traceback_in(logger, level, event):
            self.tell(traceback=traceback)
        return event
