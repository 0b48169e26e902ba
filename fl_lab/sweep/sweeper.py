"""Runs a sweep: first the probes that pick each row's learning rate, then the rows."""

import sys
from collections.abc import Iterable
from concurrent.futures import FIRST_COMPLETED, wait
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from pathlib import Path

from fedkeel.errors import UserError
from fedkeel.process.disk import claim
from fedkeel.settings.earlier import with_earlier_defaults, with_earlier_preset
from fedkeel.settings.privacy_checks import refusal_note
from fl_lab.local.progress import Bar
from fl_lab.sweep import cells, migration
from fl_lab.sweep.cells import RUNS, Cell, Result
from fl_lab.sweep.grid import RATE, Row, Sweep, Values, config_of
from fl_lab.sweep.pools import Submit, arguments_for
from fl_lab.sweep.progress import SweepProgress
from fl_lab.sweep.tables import Line, Outcome, failures, score_text, write_tables

_TICK_S = 2
_TUNING = "picking rates"


def _news(result: Result, late: int, is_probe: bool) -> str:
    """Describes a cell's late mean. That of a probe is the one by which its rate is judged."""
    if is_probe and result.validation:
        score = score_text(result, result.for_choosing.late_mean(late))
        return f"validation {result.measure.split()[-1]} {score}"
    return f"{result.measure} {score_text(result, result.late_mean(late))}"


@dataclass
class Sweeper:
    """Runs the cells that have no result in `out` yet, and keeps the tables there up to date."""

    sweep: Sweep
    out: Path
    device: str = "auto"
    _cells: cells.Cells = field(default_factory=cells.Cells)
    _cell_cache: dict[str, Cell | str] = field(default_factory=dict)
    _outcomes: dict[str, Result | str] = field(default_factory=dict)  # Text says why it failed.
    _earlier: int | None = None  # The defaults of the earlier release that began the sweep.

    def run(self, pool: AbstractContextManager[Submit] | None) -> list[Line]:
        """Runs the sweep, and returns its lines. With no pool, it only writes the tables."""
        rows = self.sweep.rows
        made = [self._cell(values) for row in rows for values in row.cells]
        if not any(isinstance(cell, Cell) for cell in made):
            raise UserError(f"no cell can run: {made[0]}")
        with claim(self.out):
            self._outcomes.update(cells.stored(self.out))
            # A sweep goes on under the defaults that it began with, so its cells stay comparable.
            if earlier := migration.earlier_defaults(self.out):
                self._earlier, self._cell_cache = earlier, {}
                print(
                    f"note: an earlier release began {self.out}, and its defaults hold where the "
                    "file sets none; choose another --out for today's",
                    file=sys.stderr,
                )
            migration.rename_finished(self.out)
            self._note_what_a_server_refuses()
            if pool:
                for refusal in failures(self._write_tables()):
                    print(f"warning: {refusal}", file=sys.stderr)
                with pool as submit:
                    later = sum(cell.config.rounds for cell in made if isinstance(cell, Cell))
                    probes = (
                        (f"{row.name}, trying rate {rate:g}", values)
                        for row in rows
                        for rate, values in self.sweep.probes(row).items()
                    )
                    self._run_stage(_TUNING, probes, submit, later)
                    finals = (
                        (row.name, values) for row in rows for values in self._final_cells(row)
                    )
                    self._run_stage("sweep", finals, submit, 0)
            return self._write_tables()

    def _note_what_a_server_refuses(self) -> None:
        """Prints one line, however many rows could not be deployed as they are."""
        notes = {
            row.name: note
            for row in self.sweep.rows
            for cell in map(self._cell, row.cells)
            if isinstance(cell, Cell) and (note := refusal_note(cell.config))
        }
        for name, note in [*notes.items()][:1]:
            more = f", the first of {len(notes)} such rows" if len(notes) > 1 else ""
            print(f"{note} (in {name}{more})", file=sys.stderr)

    def _cell(self, values: Values) -> Cell | str:
        """Returns the cell with these settings, or the reason why it cannot run."""
        if (text := repr(values)) not in self._cell_cache:
            try:
                config = config_of(with_earlier_preset(values) if self._earlier else values)
                if self._earlier:
                    config = with_earlier_defaults(config, self._earlier)
                self._cell_cache[text] = self._cells.of(config)
            except (UserError, OSError) as error:
                self._cell_cache[text] = str(error)
        return self._cell_cache[text]

    def _outcome(self, values: Values) -> Outcome:
        cell = self._cell(values)
        return self._outcomes.get(cell.key) if isinstance(cell, Cell) else cell

    def _probe_outcomes(self, row: Row) -> dict[float, Outcome]:
        """Returns the outcome of the row's probe at each rate."""
        return {rate: self._outcome(values) for rate, values in self.sweep.probes(row).items()}

    def _final_cells(self, row: Row) -> list[Values]:
        """Returns the settings of the row's cells, or none until its probes have picked a rate."""
        if not (probed := self._probe_outcomes(row)):
            return row.cells
        late = self.sweep.options.late
        merits = {
            rate: outcome.sign * outcome.for_choosing.late_mean(late)
            for rate, outcome in probed.items()
            if isinstance(outcome, Result)
        }
        if not merits:
            return []
        best_rate = max(merits, key=lambda rate: merits[rate])
        finals = [values | {RATE: best_rate} for values in row.cells]
        # A failed probe is not stored, so after a restart it looks as if it had not run. But if one
        # of the row's cells has an outcome, then all of its probes had ended.
        probes_ended = all(probed.values()) or any(map(self._outcome, finals))
        return finals if probes_ended else []

    def _run_stage(
        self, label: str, named: Iterable[tuple[str, Values]], submit: Submit, later: int
    ) -> None:
        """Runs those of the named cells that have no outcome yet, and waits for them all.

        `later` is the number of rounds in the next stage, for the estimate of the time left.
        """
        options, waiting = self.sweep.options, {}
        for name, values in named:
            if isinstance(cell := self._cell(values), Cell) and cell.key not in self._outcomes:
                waiting[cell.key] = f"{name}, seed {cell.config.seed}", cell
        migration.rename_unfinished(self.out, (cell for _, cell in waiting.values()))
        rounds = {self.out / RUNS / key: cell.config.rounds for key, (_, cell) in waiting.items()}
        with Bar(label) as bar:
            progress = SweepProgress(bar, rounds, later)
            running = {
                submit(arguments_for(cell, self.out, self.device, options.cpus)): key
                for key, (_, cell) in waiting.items()
            }
            while running:
                progress.tick()
                for future in wait(running, _TICK_S, FIRST_COMPLETED).done:
                    key, lost = running.pop(future), future.exception()
                    self._outcomes[key] = outcome = repr(lost) if lost else future.result()
                    if isinstance(outcome, Result):
                        cells.store(self.out, key, outcome)
                        news = _news(outcome, options.late, is_probe=label == _TUNING)
                    else:
                        news = f"failed: {outcome}"
                    failed = isinstance(outcome, str)
                    progress.ended(self.out / RUNS / key, f"{waiting[key][0]}: {news}", failed)
                    self._write_tables()

    def _write_tables(self) -> list[Line]:
        """Writes the tables as they stand, and returns their lines."""
        lines = [self._line(row) for row in self.sweep.rows]
        write_tables(lines, self.sweep.options.late, self.out)
        return lines

    def _line(self, row: Row) -> Line:
        probed, finals = self._probe_outcomes(row), self._final_cells(row)
        if not finals:
            # Either a probe has yet to run, or all have failed and the first one says why.
            reason = None if None in probed.values() else str(next(iter(probed.values())))
            return Line(row, None, [reason] * len(row.cells), [], probed)
        made = [cell for cell in map(self._cell, finals) if isinstance(cell, Cell)]
        rate = made[0].config.lr if made else None
        return Line(row, rate, [*map(self._outcome, finals)], [cell.key for cell in made], probed)
