"""The files in experiments/: each loads, and the cheap ones run in a tiny form."""

import re
import runpy
import shutil

import pytest
import torch

from fedkeel.methods.catalogue import KINDS
from fl_lab.sweep import cells, migration
from fl_lab.sweep.grid import config_of, read_sweep
from tests.support.daemons import succeeds
from tests.support.in_process import InProcessRun
from tests.support.paths import ROOT

FOLDER = ROOT / "experiments"
FILES = sorted(FOLDER.glob("*.toml"))


def configs(file):
    sweep = read_sweep(file)
    return [config_of(v) for row in sweep.rows for v in (*row.cells, *sweep.probes(row).values())]


@pytest.mark.parametrize("file", FILES, ids=lambda file: file.stem)
def test_every_cell_loads_and_no_two_are_the_same(file):
    found = configs(file)
    assert len({config.model_dump_json() for config in found}) == len(found) > 0


@pytest.mark.parametrize(("name", "finished"), [("headline", 4), ("stale", 18)])
def test_copied_results_are_found_and_change_no_default(name, finished, tmp_path):
    """They come from several releases. `stale` relies on the newest defaults."""
    shutil.copytree(FOLDER / "results", tmp_path / "results")
    assert migration.earlier_defaults(tmp_path) is None
    results = cells.stored(tmp_path)
    digests = {result.data for result in results.values()}
    settings = [cells.settings_of(config) for config in configs(FOLDER / f"{name}.toml")]
    found = [s for s in settings if any(cells.key_of(s, data) in results for data in digests)]
    assert len(found) == finished


def test_every_method_has_its_short_run():
    named = {name for config in configs(FOLDER / "methods.toml") for name in config.chosen}
    assert named >= {name for table in KINDS.values() for name in table}


@pytest.mark.long
def test_every_method_of_every_file_trains_a_toy_model():
    without_level = (c for file in FILES for c in configs(file) if not c.privacy.level)
    methods = {config.method.model_dump_json(): config.method for config in without_level}
    for method in methods.values():
        assert (
            InProcessRun(method.model_dump(exclude_unset=True)).run().version.accuracy is not None
        )


@pytest.mark.parametrize(
    ("name", "rates"),
    [
        ("headline", {"hbn": 0.01, "bn": 0.01, "fedacg": 0.003}),
        ("ablations", {"fixed-share": 0.01}),
    ],
)
@pytest.mark.long
def test_a_tiny_form_runs(name, rates, images, tmp_path):
    tiny = f"simulation.data={images}", "rounds=1", "seed=1", "simulation.clients=10"
    flags = [*(f"--case={case}" for case in rates), *(f"--set={item}" for item in tiny)]
    table = succeeds("sweep", FOLDER / f"{name}.toml", "--out", tmp_path, *flags)
    assert "not run" not in table
    assert len([*tmp_path.glob("results/*")]) == len(rates)
    for case, rate in rates.items():
        assert re.search(rf"\| {case} +\| {rate} +\|", table)


def test_the_illustration_shows_what_each_normalisation_does(tmp_path):
    script = runpy.run_path(FOLDER / "two_clusters.py")
    _, own, common, hybrid = script["panels"]().values()

    def gap(clusters):
        return float((clusters[0].mean() - clusters[1].mean()).abs())

    assert gap(own) < 1e-4 < 1 < gap(hybrid) < gap(common)
    assert torch.cat(common).std(0).tolist() == pytest.approx([1, 1], abs=1e-3)
    script["main"](tmp_path / "figure.svg")
    assert (tmp_path / "figure.svg").read_text().count("h0") == 4 * 500
