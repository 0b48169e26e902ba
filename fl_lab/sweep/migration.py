"""Takes over a sweep that an earlier release began, whose cells had other keys and defaults."""

import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from fedkeel.errors import UserError
from fedkeel.process.disk import reading_json, write_json
from fedkeel.settings.earlier import is_earlier
from fl_lab.local.plan import make_plan
from fl_lab.local.run import RUN_FILE
from fl_lab.results import history
from fl_lab.sweep.cells import RUNS, Cell, key_of, result_files, stored
from fl_server.interface.local import began_with, committed_rounds, stored_settings
from fl_server.interface.stored import read_settings

_SWEEP_FILE, _SWEEP_FORMAT = "sweep.json", 2
_EARLIER_KEY = "[0-9a-f]" * 16


def earlier_defaults(out: Path) -> int | None:
    """Returns which defaults the sweep in `out` has, if an earlier release began it.

    Call it before any cell runs, with the folder locked: it stores the answer for later.
    """
    path = out / _SWEEP_FILE
    if not path.exists():
        write_json(path, _SWEEP_FORMAT, {"defaults": 1 if _begun_by_first_release(out) else None})
    complaint = "is damaged; restore it, or choose another --out"
    with reading_json(path, _SWEEP_FORMAT, complaint, older=[1]) as content:
        defaults: int | None = content["defaults"]
    return defaults


def _begun_by_first_release(out: Path) -> bool:
    """Returns whether Fedkeel 0.1, which stored no `defaults`, began the sweep in this folder.

    Results of several releases together were copied in, and say nothing of how the sweep began.
    """

    def is_its(settings: dict[str, Any]) -> bool:
        return is_earlier(settings) and "defaults" not in settings

    results = stored(out).values()
    if results and all(is_its(result.settings) for result in results):
        return True
    servers = (out / RUNS).glob(f"*/{history.SERVER}")
    return any(is_its(read_settings(s)) for s in servers if committed_rounds(s))


def rename_finished(out: Path) -> None:
    """Gives each result, and its run, the key that its settings have today."""
    for path, result in [*result_files(out)]:
        if (key := key_of(result.settings, result.data)) != path.stem:
            _rename_run(out, path.stem, key)
            path.replace(path.with_stem(key))


def rename_unfinished(out: Path, cells: Iterable[Cell]) -> None:
    """Gives each of these cells the run that an earlier release left of it, if there is one."""
    left = {
        folder: began_with(read_settings(folder), str(folder))
        for folder in (out / RUNS).glob(_EARLIER_KEY)
        if committed_rounds(folder / history.SERVER)
    }
    for cell in cells:
        for folder, began in left.items():
            is_alike = (began.seed, began.title) == (cell.config.seed, cell.config.title)
            if not is_alike or not folder.exists() or (out / RUNS / cell.key).exists():
                continue
            with suppress(UserError):  # The cell will report it.
                plan = make_plan(cell.config)
                ours = key_of(stored_settings(plan.config), plan.fingerprint())
                data = json.loads((folder / RUN_FILE).read_text())["data"]
                if ours == key_of(began.model_dump(mode="json"), data):
                    _rename_run(out, folder.name, cell.key)


def _rename_run(out: Path, old: str, new: str) -> None:
    for suffix in (".log", ""):
        source, target = (out / RUNS / f"{key}{suffix}" for key in (old, new))
        if source.exists() and not target.exists():
            source.rename(target)
