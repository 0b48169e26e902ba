"""Shows a run's progress: as a bar on a terminal or in a notebook, and as plain lines elsewhere."""

import html
import sys
import time
from collections import deque
from collections.abc import Iterable
from importlib import import_module
from typing import Any, Self

from rich.console import Console
from rich.progress import BarColumn, Progress, TextColumn

from fl_lab.results.history import describe_evaluation, duration
from fl_server.interface.stored import Version

_WINDOW = 30  # Rounds from which the time left is estimated.


def show_line(line: str) -> None:
    """Prints to standard error, except in a notebook, which would show that as a warning."""
    print(line, file=sys.stdout if Console().is_jupyter else sys.stderr, flush=True)


class _NotebookBar:
    """An HTML bar that is replaced in place. Rich's own would need ipywidgets."""

    def __init__(self, label: str) -> None:
        self._label = label
        self._output: Any = None

    def start(self) -> None:
        display = import_module("IPython.display").display
        self._output = display(self._forms(0, 1, "starting"), raw=True, display_id=True)

    def update(self, done: int, total: int, detail: str) -> None:
        self._output.update(self._forms(done, total, detail), raw=True)

    def _forms(self, done: int, total: int, detail: str) -> dict[str, str]:
        bar = f'<progress value="{done}" max="{total}"></progress>'
        return {
            "text/html": f"<div>{html.escape(self._label)} {bar} {html.escape(detail)}</div>",
            "text/plain": f"{self._label} {detail}",
        }


class Bar:
    """A progress bar, drawn on a terminal or in a notebook. Lines from `say` are always printed."""

    def __init__(self, label: str) -> None:
        self._console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
        self._notebook = _NotebookBar(label) if self._console.is_jupyter else None
        self.shown = self._console.is_jupyter or self._console.is_terminal
        self._bar = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=20),
            TextColumn("{task.fields[detail]}", markup=False),
            console=self._console,
            transient=True,
            # Otherwise what a program's other threads print would go to standard error.
            redirect_stdout=sys.stdout.isatty(),
        )
        self._task = self._bar.add_task(label, total=None, detail="starting")

    def __enter__(self) -> Self:
        if self.shown:
            (self._notebook or self._bar).start()
        return self

    def __exit__(self, *_: object) -> None:
        if self.shown and not self._notebook:
            self._bar.stop()

    def update(self, done: int, total: int, detail: str) -> None:
        if self._notebook:
            self._notebook.update(done, total, detail)
        else:
            self._bar.update(self._task, completed=done, total=total, detail=detail)

    def say(self, line: str) -> None:
        if self._notebook:
            show_line(line)
        else:
            self._console.print(line)


class RunProgress:
    """Shows each round as it is committed, and each score as it arrives."""

    def __init__(self, bar: Bar, label: str, rounds: int, done: int) -> None:
        self._bar = bar
        self._label = label
        self._rounds = rounds
        self._done = done
        self._scored = done or -1  # A new run may score its first weights, as round 0.
        self._marks: deque[tuple[float, int]] = deque(maxlen=_WINDOW)  # Times and rounds.
        self._noted: set[str] = set()

    @property
    def first_wanted(self) -> int:
        """The first round whose evaluation has not been shown yet."""
        return self._scored + 1

    def note(self, notes: Iterable[str]) -> None:
        """Shows each note once, however many processes give it."""
        for note in notes:
            if note not in self._noted:
                self._noted.add(note)
                self._bar.say(f"note: {note}")

    def show(self, versions: list[Version]) -> None:
        """Shows what is new in the versions, which start at `first_wanted`."""
        if versions and (newest := versions[-1]).number > self._done:
            self._done = newest.number
            detail = f"round {newest.number}/{self._rounds}"
            if newest.loss is not None:
                detail += f"  loss {newest.loss:.3f}"
            if newest.number < self._rounds:
                detail += f"  {duration(self._time_left(newest))} left"
            self._bar.update(newest.number, self._rounds, detail)
            if not self._bar.shown:
                self._bar.say(f"{self._label} {detail}")
        for version in versions:
            if version.due:
                break
            self._scored = version.number
            if version.scored:
                score = describe_evaluation(version)
                self._bar.say(f"{self._label} round {version.number}/{self._rounds}  {score}")

    def _time_left(self, newest: Version) -> float:
        """Returns the seconds left, at the pace of the last few rounds."""
        now = time.monotonic()
        self._marks.append((now, newest.number))
        then, number = self._marks[0]
        pace = (now - then) / (newest.number - number) if newest.number > number else newest.seconds
        return pace * (self._rounds - newest.number)
