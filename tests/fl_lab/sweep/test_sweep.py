"""`fedkeel sweep`: its file, its runs and its tables."""

import csv
import json
import shutil
import statistics
import sys

import pytest

from fedkeel.errors import UserError
from fl_lab.sweep import tables
from fl_lab.sweep.cells import Cells, Result
from fl_lab.sweep.grid import Row, config_of, read_sweep
from fl_lab.sweep.pools import within_allotment
from fl_lab.sweep.progress import committed
from tests.support.daemons import BIN, answer, complaint, contents, fedkeel, history, wait_until
from tests.support.reports import Page

TINY = """
rounds = 2
model.name = "simple-cnn"
training.steps = 4
round = { clients = 2, deterministic = true }
evaluation.every = 1
simulation = { clients = 2, partition = "iid" }
"""


@pytest.fixture
def write(tmp_path, images):
    def write(text):
        (tmp_path / "base").mkdir(exist_ok=True)
        (tmp_path / "base" / "tiny.toml").write_text(
            TINY.replace("{ clients = 2, p", '{ data = "d", clients = 2, p')
        )
        if not (tmp_path / "base" / "d").exists():
            (tmp_path / "base" / "d").symlink_to(images)
        (file := tmp_path / "sweep.toml").write_text(f'[sweep]\nbase = "base/tiny.toml"\n{text}')
        return file

    return write


def rows(out):
    with (out / "table.csv").open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def test_cases_cross_the_grid_and_an_override_replaces_an_axis(write, tmp_path):
    file = write("""
        grid = { seed = [1, 2, 2], "method.norm" = ["bn", "gn"], simulation.data = ["here"] }
        cases = { plain = {}, prox = { method.objective = "fedprox", rounds = 7 } }
    """)
    found = read_sweep(file).rows
    assert [row.short_name for row in found] == [
        f"{case}, {norm}, here" for case in ("plain", "prox") for norm in ("bn", "gn")
    ]
    configs = [*map(config_of, found[-1].cells)]
    expected = [(seed, 7, "gn+fedprox+muon") for seed in (1, 2)]
    assert [(c.seed, c.rounds, c.title) for c in configs] == expected
    assert configs[0].simulation.data == str(tmp_path / "here")
    (only,) = read_sweep(file, ["method.norm=ln", "seed=9", "rounds=3"], ["prox"]).rows
    assert [(c.seed, c.rounds, c.title) for c in map(config_of, only.cells)] == [
        (9, 3, "ln+fedprox+muon")
    ]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("grid.training.rate = [1]", "unknown key 'training.rate'"),
        ("gird.seed = [1]", "did you mean 'sweep.grid'"),
        ("tune.rate = [0.1]", "did you mean 'sweep.tune.rates'"),
        ("tune = {}", "sweep.tune.rates is missing"),
        ("grid.seed = 1", "must list its values"),
        ("grid.seed = []", "must list its values"),
        ("cases = [1]", "sweep.cases must be a table"),
        ("grid.rounds = [1]\ncases.a.rounds = 2", "both the grid and 'a' set rounds"),
        ("tune.rates = [0.1]\ngrid.training.lr = [1]", "picks training.lr"),
        ("tune.rates = [0.1]\n[simulation]\nholdout = 0.2", "the very samples that are reported"),
        ('grid.method.norm = ["hbm"]', "did you mean 'hbn'"),
        ('grid.simulation.data = ["nowhere"]', "nowhere"),
        (f"grid = {{ seed = {[*range(101)]}, rounds = {[*range(1, 101)]} }}", "over 10,000 cells"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_file_is_refused_and_nothing_is_written(write, tmp_path, text, message):
    assert message in complaint("sweep", write(text), "--out", tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_a_cell_is_known_by_what_decides_its_result(write, tmp_path, images):
    (values,) = read_sweep(write("")).rows[0].cells
    shutil.copytree(images, copy := tmp_path / "copy")
    (copy / "train" / "Thumbs.db").write_text("x")

    def key(**changes):
        return Cells().of(config_of(values | changes)).key

    moved = {"simulation.data": str(copy)}
    assert key() == key(**moved, **{"training.lr": 0.005, "simulation.processes": 2})
    assert key() != key(seed=2)
    picture = next(copy.glob("train/*/*.png"))
    picture.write_bytes(picture.read_bytes()[::-1])
    assert key() != key(**moved)


def test_other_apps_and_other_scalings_are_other_cells(write, tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    for folder in "ab":
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "twin.py").write_text(
            f"import fedkeel\nx = y = fedkeel.App()  # {folder}"
        )
    (tmp_path / "t.csv").write_text("f,class\n" + "5,a\n9,b\n" * 4)
    file = write("""
        [sweep.cases]
        ax.simulation.app = "a/twin.py:x"
        ay.simulation.app = "a/twin.py:y"
        bx.simulation.app = "b/twin.py:x"
        scaled = {}
        raw.model = { mean = [0], std = [1] }
    """)
    table = (
        "model.name=mlp",
        "model.label=class",
        "model.features=f",
        f"simulation.data={tmp_path}/t.csv",
    )
    found = read_sweep(file, table).rows
    assert len({Cells().of(config_of(row.cells[0])).key for row in found}) == 5


@pytest.mark.long
def test_a_killed_sweep_resumes_repeats_nothing_and_goes_past_failures(write, daemons, tmp_path):
    file = write("""
        grid.seed = [1, 2]
        cases.good.rounds = 12
        cases.diverging.training = { lr = 1e9, clip = 0 }
        cases.impossible.method = { objective = "scaffold", rule = "median" }
    """)
    command = "sweep", file, "--out", (out := tmp_path / "out")
    sweep = daemons.start(BIN / "fedkeel", *command, "--workers=1")
    sweep.expect(r"good, seed 1: accuracy .* left")
    wait_until(lambda: sum(committed(folder) > 0 for folder in out.glob("runs/*/")) == 2)
    sweep.kill()
    (first,) = out.glob("results/*")
    shutil.rmtree(out / "runs" / first.stem)
    assert "| 1 of 2 " in complaint(*command, "--dry-run")

    done = fedkeel(*command)
    assert (done.returncode, done.stderr.splitlines()[-1][:26]) == (1, "error: 4 of 6 cells failed")
    assert "diverging: round 1 keeps failing" in done.stdout
    assert "impossible: its settings: scaffold" in done.stdout
    assert not (out / "runs" / first.stem).exists(), "a finished cell ran again"

    good, diverging, _ = rows(out)
    results = [json.loads(path.read_text()) for path in out.glob("results/*")]
    lates = [statistics.mean(score for _, score in r["curve"][-5:]) for r in results]
    assert float(good["late_mean"]) == pytest.approx(statistics.mean(lates), abs=1e-6)
    assert float(good["late_deviation"]) == pytest.approx(statistics.stdev(lates), abs=1e-6)
    assert (good["seeds"], diverging["seeds"], diverging["failed"]) == ("2", "0", "2")
    (second,) = (result for result in results if result["seed"] == 2)
    assert second["curve"] == [
        [row["round"], row["accuracy"]] for row in history(out / good["runs"].split()[1])
    ]
    assert (second["settings"]["rounds"], len(second["data"])) == (12, 64)
    assert second["versions"].keys() == {"fedkeel", "torch"}
    assert sum(map(len, Page(out / "plots.html").charts.values())) == 2


@pytest.mark.long
def test_a_rate_is_picked_on_held_out_training_data(write, tmp_path):
    file = write("late = 1\ntune = { rates = [1e-9, 0.01], holdout = 0.25, settings.rounds = 4 }")
    command = "sweep", file, "--out", (out := tmp_path / "out")
    assert fedkeel(*command).returncode == 0
    (row,) = rows(out)
    assert row["rate"] == "0.01"
    runs = {f"runs/{folder.name}": history(folder)[-1] for folder in out.glob("runs/*/")}
    assert runs.pop(row["runs"])["test_samples"] == 200
    assert [(last["round"], last["test_samples"]) for last in runs.values()] == [(4, 50)] * 2
    paths = out.glob("results/*")
    (poor,) = (p for p in paths if json.loads(p.read_text())["settings"]["training"]["lr"] < 0.01)
    before = contents(out / "runs")
    assert "on validation data" in answer(*command)
    assert contents(out / "runs") == before
    poor.unlink()  # As if it had failed.
    answer(*command, "--dry-run")
    assert rows(out) == [row]


def test_names_stay_text_in_every_table(tmp_path):
    name = "=cmd|<script>*a*\n"
    result = Result({}, 1, "", {}, "test loss", [(1, 3.0), (2, 1.0), (3, 2.0)], "", 0)
    line = tables.Line(Row({"case": name}, [{}]), 0.1, [result], ["0"], {})
    tables.write_tables([line], 2, tmp_path)
    (row,) = rows(tmp_path)
    assert (row["case"][:3], row["late_mean"], row["best_mean"]) == ("'=c", "1.5", "1.0")
    assert r"| =cmd\|\<script\>\*a\*\\n |" in (tmp_path / "table.md").read_text()
    assert "<script>" not in Page(tmp_path / "plots.html").source


def test_mistakes_in_the_command_are_named(write, tmp_path):
    file = write("cases.good = {}\ncases.long.rounds = 9")
    with pytest.raises(UserError, match="'good' and 'long' are the same"):
        read_sweep(file, ["rounds=3"])
    with pytest.raises(UserError, match="did you mean 'good'"):
        read_sweep(file, wanted=["god"])
    assert "give it to `fedkeel sweep`" in complaint("run", file, "--out", tmp_path / "out")
    assert "leave --workers out" in complaint("sweep", file, "--ray=auto", "--workers=2")


def test_a_ray_cell_that_asks_for_no_gpu_takes_none():
    def device(given, gpus):
        return within_allotment({"device": given}, gpus)["device"]

    assert [device("auto", 0), device("auto", 0.5), device("cuda:1", 0)] == [
        "cpu",
        "auto",
        "cuda:1",
    ]
