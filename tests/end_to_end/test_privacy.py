"""Masking and differential privacy over the real daemons."""

import json
import runpy
import shutil
import signal

import numpy as np
import pytest
from safetensors import safe_open
from safetensors.numpy import load_file

from fedkeel.exports import ancestry_of
from fedkeel.tensors.blobs import Blobs
from fl_lab.local.demo import CLASSES
from tests.support import tripwire
from tests.support.daemons import answer, complaint, digests, history, wait_until, write_config
from tests.support.paths import ROOT

NAMES = "north", "south", "east", "west"
MASKED = {"privacy": {"masking": True}, "evaluation": {"every": 0}}
FIXED = {"clients": 4, "deterministic": True, "lease_s": 4}


def toys(daemons, address):
    return [daemons.toy_client(address, name) for name in NAMES]


@pytest.mark.long
def test_kills_at_any_step_change_no_digest(daemons):
    server = daemons.server(rounds=12, round=FIXED, **MASKED)
    for process in (*toys(daemons, server.address), server):
        process.finish()
    calm = digests(daemons.state)

    daemons.folder = daemons.folder / "killed"
    daemons.state = daemons.folder / "server"
    server = daemons.server(rounds=12, round=FIXED, **MASKED)
    address = server.address
    server.command[server.command.index("127.0.0.1:0")] = address
    clients = toys(daemons, address)
    for turn, victim in enumerate([server, clients[0], server, clients[1], clients[2]]):
        wait_until(lambda turn=turn: len(history(daemons.state)) > 2 * turn)
        victim.kill()
        for file in daemons.state.glob("blobs/*") if victim is server else ():
            names = set(Blobs(file.parent).open(file.name)) if len(file.name) == 64 else set()
            assert not any(name.startswith(("delta/", "moments/")) for name in names)
        victim.start()
    for process in (*clients, server):
        process.finish()
    assert digests(daemons.state) == calm


def test_a_round_goes_on_without_a_client_that_dies_after_dealing_its_shares(daemons):
    server = daemons.server(rounds=2, round={"clients": 4, "quorum": 3, "lease_s": 1.5}, **MASKED)
    sending = "fl_client.privacy.guard:Guard.reply", "before", 1, "args[1].kind == 'values'"
    dying = daemons.toy_client(server.address, "west", tripwire.prelude(*sending))
    for process in (*(daemons.toy_client(server.address, n) for n in NAMES[:3]), server):
        process.finish()
    assert dying.wait() == -signal.SIGKILL
    first = history(daemons.state)[0]
    assert (first["attempts"], sorted(first["staleness"])) == (1, ["east", "north", "south"])


def test_a_device_refuses_a_run_without_the_masking_that_it_requires(daemons, device_data):
    server = daemons.server(round={"clients": 1})
    client = daemons.client(
        server.address, "a", device_data(["bag"], most=2), "--require-masking=3", allow_clear=False
    )
    assert "the run has no privacy.masking" in client.error()


def test_a_devices_model_states_its_epsilon(daemons, device_data, tmp_path):
    privacy = {"level": "client", "noise": 2}
    server = daemons.server(rounds=2, round={"clients": 1}, privacy=privacy)
    data, model = device_data(["bag"], most=4), tmp_path / "model.safetensors"
    shutil.copytree(data / "train/bag", data / "train/unlisted")  # It must not turn unfit.
    client = daemons.client(server.address, "a", data, "--model-out", model)
    client.finish()
    assert "4 records do not fit" in client.output
    server.finish()
    about = json.loads(safe_open(model, "np").metadata()["fedkeel"])
    assert about["epsilon"] == history(daemons.state)[-1]["epsilon"] > 0
    assert (about["level"], about["delta"]) == ("client", 1e-5)
    assert ancestry_of(model)[""].epsilon(1e-5) == about["epsilon"]


@pytest.fixture
def file(images, tmp_path):
    return write_config(
        tmp_path / "federation.toml",
        rounds=1,
        round={"clients": 4},
        evaluation={"every": 1, "metrics": ["f1"]},
        simulation={"data": str(images), "clients": 4, "processes": 1},
    )


# Muon strengthens a change's weak directions, and the masks' rounding with them.
@pytest.mark.parametrize(("rule", "tolerance"), [("fedavg", 1e-6), ("muon", 2e-5)])
def test_a_masked_run_matches_a_clear_one(file, tmp_path, rule, tolerance):
    models = []
    for masking in ("true", "false"):
        flags = f"--set=privacy.masking={masking}", f"--set=method.rule={rule}"
        answer("run", file, "--out", run := tmp_path / masking, *flags)
        answer("export", run, "--out", run / "model.safetensors")
        models.append((load_file(run / "model.safetensors"), *history(run)))
    (masked, masked_row), (clear, clear_row) = models
    for name, array in clear.items():
        np.testing.assert_allclose(masked[name], array, 1e-3, tolerance, err_msg=name)
    assert masked_row["loss"] == pytest.approx(clear_row["loss"])
    assert masked_row["metrics"] == pytest.approx(clear_row["metrics"], abs=0.011)


def test_epsilon_reaches_check_the_history_the_report_and_the_export(file, images, tmp_path):
    private = [f"--set=privacy.{key}" for key in ("level=record", "epsilon=19", "masking=true")]
    said = answer("check", file, "--data", images, *private)
    assert "gives each record epsilon 18." in said or "gives each record epsilon 19" in said
    answer("run", file, "--out", run := tmp_path / "run", *private)
    (row,) = history(run)
    assert (row["loss"], row["test_samples"]) == (None, 200)
    assert 14 < row["epsilon"] <= 19
    devices = map(json.loads, answer("privacy", run, "--json").splitlines())
    assert max(device["epsilon"] for device in devices) == row["epsilon"]
    answer("report", run, "--out", tmp_path / "report.html")
    assert f"masked, epsilon {row['epsilon']:.3g}" in (tmp_path / "report.html").read_text()
    answer("export", run, "--out", tmp_path / "model.safetensors")
    about = json.loads(safe_open(tmp_path / "model.safetensors", "np").metadata()["fedkeel"])
    assert (about["epsilon"], about["classes"]) == (row["epsilon"], [*CLASSES])

    write_config(file, model={"classes": None}, simulation={"data": str(images)})
    why = complaint("run", file, "--out", tmp_path / "other", *private)
    assert "model.classes may not be taken from the data" in why


@pytest.mark.long
def test_the_example_recovers_images_from_an_upload_only_in_the_clear(tmp_path):
    outcomes = runpy.run_path(str(ROOT / "examples" / "leak.py"))["main"](tmp_path / "leak.png")
    clear, masked, _ = outcomes.values()
    assert clear.recovered >= len(clear.likeness) / 2
    assert masked.likeness.max() < 0.25
