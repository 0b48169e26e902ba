"""What identifies a sweep's cell, and which score its curve follows."""

import json
import tempfile
from pathlib import Path

import pytest

from fedkeel.errors import UserError
from fl_lab.sweep import cells, tables
from fl_lab.sweep.grid import Row, config_of, read_sweep
from fl_lab.sweep.sweeper import Sweeper
from fl_server.core.effects import Effects
from fl_server.core.records import Run, Scores, Version
from fl_server.storage.ledger import Ledger
from fl_server.store import store_of
from tests.support import toy
from tests.support.paths import ROOT


def result(folder, test, validated=(), **evaluation):
    """Returns the result of a run whose rounds have these metrics, and no loss."""
    config, folder = toy.config(evaluation=evaluation), Path(tempfile.mkdtemp(dir=folder))
    with Ledger.writing(store_of(folder), cells.settings_of(config), tls=False) as ledger:
        for number, metrics in enumerate(test, 1):
            version = Version(number, "w", "w")
            version.test = Scores(9, 9, None, metrics)
            version.validation = Scores(5, 5, None, validated[number - 1]) if validated else None
            ledger.save(Effects(run=Run(version=number), versions={number: version}))
    return cells.result_of(config, "", folder)


def test_stored_cells_keep_their_keys():
    names = {path.stem for path in (ROOT / "experiments" / "results").glob("*.json")}
    assert cells.stored(ROOT / "experiments").keys() == names != set()


def test_the_order_of_rates_is_kept_and_makes_another_cell(tmp_path):
    (file := tmp_path / "sweep.toml").write_text("""
        model.name = "simple-cnn"
        [sweep.cases]
        one.training.rates = { "fc.*" = 10, "*" = 1 }
        other.training.rates = { "*" = 1, "fc.*" = 10 }
    """)
    configs = [config_of(row.cells[0]) for row in read_sweep(file).rows]
    assert [[*config.training.rates] for config in configs] == [["fc.*", "*"], ["*", "fc.*"]]
    stored = [json.loads(json.dumps(cells.settings_of(config))) for config in configs]
    assert cells.key_of(stored[0], "") != cells.key_of(stored[1], "")


def test_a_curve_follows_best_in_its_direction(tmp_path):
    test = [{"accuracy": 0.5, "mae": mae} for mae in (3.0, 1.0, 2.0)]
    low = result(tmp_path, test, best="mae")
    assert (low.measure, low.curve, low.best) == ("mae", [(1, 3), (2, 1), (3, 2)], 1)
    assert result(tmp_path, test, best="mae", direction="max").best == 3
    assert result(tmp_path, [{"mAP": 0.5}]).curve == [(1, 0.5)]
    with pytest.raises(UserError, match=r"set evaluation\.best to one of a, b"):
        result(tmp_path, [{"a": 1.0, "b": 2.0}])


def test_validation_picks_the_round_and_the_rate_and_test_is_reported(tmp_path, monkeypatch):
    def of(test, validation):
        curves = ([{"mae": value} for value in values] for values in (test, validation))
        return result(tmp_path, *curves, best="mae", validation=True)

    probes = {0.1: of([1.0, 1.0], [9.0, 8.0]), 0.2: of([5.0, 4.0], [2.0, 3.0])}
    assert (probes[0.2].best, probes[0.2].late_mean(1)) == (5, 4)
    cells.store(tmp_path, "0" * 16, probes[0.2])
    assert [stored.best for stored in cells.stored(tmp_path).values()] == [5]
    (file := tmp_path / "sweep.toml").write_text("sweep.tune.rates = [0.1, 0.2]")
    sweeper = Sweeper(sweep := read_sweep(file), tmp_path)
    monkeypatch.setattr(sweeper, "_probe_outcomes", lambda row: probes)
    assert sweeper._final_cells(sweep.rows[0]) == [{"training.lr": 0.2}]
    line = tables.Line(Row({"case": "a"}, [{}]), 0.2, [probes[0.2]], ["0"], probes)
    assert tables._tuning_table([line], 1) == [{"case": "a", "0.1": "8", "0.2": "3"}]
