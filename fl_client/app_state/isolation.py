"""Keeps the simulated clients of one process from passing anything on through the app's variables.

Each task finds the variables as its own client left them, as it would on a real device. But they do
not outlast a restart, so an app whose results plainly depend on them is refused.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from torch import nn

from fedkeel.app import App
from fedkeel.errors import TaskError
from fl_client.app_state.variables import Binding, Path, Variables

Result = TypeVar("Result")


class Isolation:
    """Stands between the tasks of a process. `note` is told of each variable that changes."""

    def __init__(self, app: App, note: Callable[[str], None]) -> None:
        self._app = app
        self._note = note
        self._set_by_data: dict[tuple[int, Any], Binding] = {}
        self._of_folder: dict[str, list[Binding]] = {}
        self._of_client: dict[str, list[Binding]] = {}
        self._left_by: dict[str, Variables] = {}  # By client that has changed any.
        self._harmless: set[tuple[str, str]] = set()  # Kinds of task, with what they may change.
        self._refusals: dict[str, str] = {}  # By kind of task.

    @contextmanager
    def reading(self, folder: str) -> Iterator[None]:
        """Remembers what the app's data function sets, such as a site's class weights."""
        before = Variables(self._app)
        yield
        self._set_by_data |= {(id(each.holder), each.key): each for each in before.changes()}
        self._of_folder[folder] = list(self._set_by_data.values())

    def has_read(self, client: str, folder: str) -> None:
        self._of_client.setdefault(client, self._of_folder[folder])

    def run(
        self,
        client: str,
        kind: str,
        model: nn.Module,
        work: Callable[[], Result],
        repeats_alike: Callable[[Result], bool],
    ) -> Result:
        """Does a task. `repeats_alike` does it again, and says whether the result is the same."""
        if kind in self._refusals:
            raise TaskError(self._refusals[kind])
        for binding in self._of_client.get(client, ()) if len(self._of_folder) > 1 else ():
            binding.apply()
        before = shared = Variables(self._app, model)
        try:
            if client in self._left_by:
                self._left_by[client].restore()
                before = Variables(self._app, model)
            result = work()
            after = Variables(self._app, model)
            names = {_name(path) for path in _changed(before, after)}
            if {(kind, name) for name in names} - self._harmless:
                is_alike = repeats_alike(result)
                again = Variables(self._app, model)
                # A large array that is changed in place cannot be put back.
                in_place = (p for p, array in before.arrays.items() if again.arrays.get(p) is array)
                if not is_alike or _changed(after, again).intersection(in_place):
                    self._refusals[kind] = _refusal(names)
                    raise TaskError(self._refusals[kind])
                self._harmless |= {(kind, name) for name in names}
                self._note(
                    f"the app changes {_listed(names)}, which each simulated client has to itself, "
                    "and a restart loses; keep what must last in task.state"
                )
            if names or client in self._left_by:
                self._left_by[client] = after
            return result
        finally:
            shared.restore()


def _changed(before: Variables, after: Variables) -> set[Path]:
    paths = before.values.keys() | after.values.keys()
    return {path for path in paths if before.values.get(path) != after.values.get(path)}


def _name(path: Path) -> str:
    return ".".join(path[:2]) if path[0] == "model" else path[0]


def _listed(names: set[str]) -> str:
    return ", ".join(f"`{name}`" for name in sorted(names)[:5])


def _refusal(names: set[str]) -> str:
    return (
        f"the app carries {_listed(names)} from one task to the next, which simulated clients "
        "would share; keep that in task.state, as in task.state['adam'] = optimiser.state_dict()"
    )
