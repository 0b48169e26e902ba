"""The last release begins a run, and today's code ends it under the settings that it began with."""

import json
import shutil

import pytest

from fl_lab.admin.connection import connect
from fl_server.fleet.runs import Runs
from tests.compatibility.releases import finish
from tests.compatibility.test_released_code import assert_close_weights, assert_same_rounds, history
from tests.support.daemons import answer, wait_until

FROZEN_APP = """
from torch import nn
import fedkeel

def model(setup):
    frozen = nn.Linear(len(setup.features), 8).requires_grad_(False)
    return nn.Sequential(frozen, nn.ReLU(), nn.Linear(8, len(setup.classes)))

app = fedkeel.App(model=model)
"""


@pytest.mark.long
def test_a_run_on_images_goes_on_mirroring_them(stored, today, last, images):
    data = f"simulation.data={images}"
    finish(
        last.run("images.toml", "run", data, "rounds=1"), last.run("images.toml", "reference", data)
    )
    today.run("images.toml", "run", data).finish()
    assert_same_rounds(stored / "run", stored / "reference", rounds=2)


def test_a_masked_run_goes_on_to_the_released_weights_but_for_rounding(stored, today, last):
    masked = "privacy.masking=true", "simulation.clients=3", "round.clients=3"
    last.run("table.toml", "run", *masked, "rounds=1").finish()
    shutil.copytree(stored / "run", stored / "reference")
    finish(today.run("table.toml", "run", *masked), last.run("table.toml", "reference", *masked))
    found, expected = history(stored / "run"), history(stored / "reference")
    assert (len(found), found[0]["weights"]) == (2, expected[0]["weights"])
    for key in ("loss", "test_loss", "test_samples"):
        assert found[-1][key] == pytest.approx(expected[-1][key], rel=1e-4), key
    assert_close_weights(stored / "run", stored / "reference")


@pytest.mark.long
def test_a_run_keeps_an_identifier_and_its_frozen_tensors_and_a_sweep_its_cells(
    stored, today, last
):
    for file in (stored / "sites/north").rglob("*.csv"):
        header, *lines = file.read_text().splitlines()
        numbered = [f"{number},{line}" for number, line in enumerate(lines)]
        file.write_text("\n".join([f"id,{header}", *numbered]))
    (stored / "frozen_app.py").write_text(FROZEN_APP)
    app = f"{stored / 'frozen_app.py'}:app"
    own = "model.name=app", f"simulation.app={app}"
    sweep = "sweep", stored / "sweep.toml", "--out", stored / "new-sweep"
    sweep += (f"--set=simulation.data={stored / 'sites/south'}",)
    finish(last.run("table.toml", "run", *own, "rounds=1"), last.fedkeel(*sweep))
    shutil.copytree(stored / "run", stored / "reference")
    finish(today.run("table.toml", "run", *own), last.run("table.toml", "reference", *own))
    assert_same_rounds(stored / "run", stored / "reference", rounds=2)

    export = stored / "trained.safetensors"
    last.fedkeel("export", stored / "reference", "--trained-only", "--out", export).finish()
    score = json.loads(answer("evaluate", export, stored / "sites/north", "--json", "--app", app))
    assert score["loss"] == pytest.approx(history(stored / "run")[-1]["test_loss"], rel=1e-5)

    # One cell has lost its result, as if the sweep was killed just before that was written.
    before = {file: json.loads(file.read_text()) for file in stored.glob("new-sweep/results/*")}
    min(before).unlink()
    again = today.fedkeel(*sweep)
    again.finish()
    assert again.output.count("seed 1") == 1
    after = [json.loads(file.read_text()) for file in stored.glob("new-sweep/results/*")]
    assert {each["weights"] for each in after} == {each["weights"] for each in before.values()}
    assert len([*stored.glob("new-sweep/runs/*/")]) == 2


@pytest.mark.long
def test_a_queue_is_backed_up_and_restored_and_then_run(stored, today, last):
    server = last.start("fl_server", "--state", stored / "old", "--listen", "127.0.0.1:0")
    server.expect("listening")
    for name in ("one", "two"):
        flags = "--to", stored / "old", "--name", name, "--set=rounds=2"
        last.fedkeel("submit", stored / "fleet.toml", *flags).finish()
    last.fedkeel("backup", stored / "old", "--out", stored / "queue.zip").finish()
    answer("restore", stored / "queue.zip", "--state", state := stored / "new")

    shutil.rmtree(stored / "devices")
    server = today.start("fl_server", "--state", state, "--listen", "127.0.0.1:0")
    flags = "--stay", "--allow-clear"
    devices = [today.fleet_client(server, n, "--id", n, *flags) for n in ("north", "south")]
    fleet = connect(state)
    wait_until(lambda: {r["state"] for r in fleet.runs()} == {"finished"} or not devices[0].running)
    assert [(run["state"], run["round"]) for run in fleet.runs()] == [("finished", 2)] * 2
    for record in Runs(state).all():
        config = record.config()
        assert (config.model.frozen, config.evaluation.validation) == ("sent", False)
