"""`fedkeel run`, `history` and `export`."""

import json
import signal
import subprocess
import sys

import psutil
import pytest
from safetensors import safe_open

from fl_lab.local.run import threads_each
from tests.support import toy
from tests.support.daemons import BIN, contents, digests, fedkeel, history, wait_until, write_config
from tests.support.other_user import readable_by_others

# Stock PyTorch alone, as docs/exports.md shows it.
SCORE = """
import json, pathlib, sys
sys.modules["fedkeel"] = None
import numpy as np, torch
from PIL import Image
from safetensors import safe_open
from safetensors.torch import load_file
from torch import nn

def block(before, after):
    return nn.Conv2d(before, after, 3, padding=1), nn.BatchNorm2d(after), nn.ReLU(), nn.MaxPool2d(2)

model = nn.Sequential(*block(3, 16), *block(16, 32), *block(32, 64),
                      nn.Flatten(), nn.Linear(1024, 128), nn.ReLU(), nn.Linear(128, 10))
model.load_state_dict(load_file(sys.argv[1]), strict=True)
about = json.loads(safe_open(sys.argv[1], "pt").metadata()["fedkeel"])
files = sorted(pathlib.Path(sys.argv[2]).glob("*/*.png"))
x = np.stack([Image.open(f).convert("RGB").resize((32, 32), Image.BILINEAR) for f in files]) / 255
x = (x - about["preprocessing"]["mean"]) / about["preprocessing"]["std"]
guesses = model.eval()(torch.tensor(x).float().permute(0, 3, 1, 2)).argmax(1)
print(sum(about["classes"][g] == f.parent.name for g, f in zip(guesses, files)) / len(files))
"""


@pytest.fixture
def config(tmp_path, images):
    return write_config(
        tmp_path / "run.toml",
        rounds=6,
        model={"classes": None},
        round={"clients": 3, "deterministic": True},
        evaluation={"every": 2},
        simulation={"data": str(images), "clients": 5, "concentration": 1.0, "processes": 1},
    )


def run(config, out, *overrides):
    done = fedkeel("run", config, "--out", out, *(f"--set={item}" for item in overrides))
    assert done.returncode == 0, done.stderr
    return done


def score(out, images):
    assert fedkeel("export", out, "--out", out / "model.safetensors").returncode == 0
    command = [sys.executable, "-c", SCORE, out / "model.safetensors", images / "test"]
    return float(subprocess.check_output(command))


@pytest.mark.long
def test_digests_owe_nothing_to_processes_evaluation_or_interruptions(
    config, tmp_path, daemons, images
):
    calm, rough = tmp_path / "calm", tmp_path / "rough"
    schedule = "training.schedule=exponential"  # A cosine's rates depend on `rounds`.
    done = run(config, calm, schedule)
    assert "left" in done.stderr
    assert {path.name for path in readable_by_others(calm)} <= {
        "federation.toml",
        "run.json",
        "lock",
    }
    rows = history(calm)
    assert [row["accuracy"] is not None for row in rows] == [False, True] * 3
    assert rows[-1]["accuracy"] > 0.3
    assert f"accuracy {rows[-1]['accuracy']:.2%}" in done.stdout
    assert score(calm, images) == rows[-1]["accuracy"]
    with safe_open(calm / "model.safetensors", "np") as file:
        beside = json.loads(file.metadata()["fedkeel"])["statistics"]
    assert [len(beside[f"1.{name}"]) for name in ("share", "global_mean", "global_var")] == [16] * 3

    overrides = ["simulation.processes=2", "evaluation.every=1", "rounds=1000", schedule]
    for stop, status, reached in ((signal.SIGINT, 130, 1), (signal.SIGKILL, -9, 3)):
        process = daemons.start(
            BIN / "fedkeel", "run", config, "--out", rough, *(f"--set={o}" for o in overrides)
        )
        reached = max(reached, len(history(rough)) + 1)
        wait_until(lambda: len(history(rough)) >= reached)  # noqa: B023
        children = psutil.Process(process.popen.pid).children()
        assert len(children) == 3
        process.popen.send_signal(stop)
        assert process.wait() == status
        assert "Traceback" not in process.output
        if stop == signal.SIGINT:
            assert not any(child.is_running() for child in children)
        wait_until(lambda: all(map(has_ended, children)))  # noqa: B023
    run(config, rough, *overrides, f"rounds={max(6, len(history(rough)))}")
    assert digests(rough)[:6] == digests(calm)
    assert [row["accuracy"] for row in history(rough)[1:6:2]] == [r["accuracy"] for r in rows[1::2]]

    before = contents(calm)
    assert run(config, calm).stdout == done.stdout, "a finished run is only reported"
    for override, cause in (("seed=2", "its seed is 1, not 2"), ("rounds=5", "at least 6")):
        refusal = fedkeel("run", config, "--out", calm, "--set", override)
        assert (refusal.returncode, cause in refusal.stderr) == (1, True)
    assert contents(calm) == before
    table = fedkeel("history", calm).stdout.splitlines()
    assert table[6].split()[:2] == ["6", "3"]
    assert "clients took part" in table[-3]
    assert table[-2].startswith("18 of 18 draws")


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.long
def test_bn_learns_with_empty_and_tiny_clients_and_exports_its_score(config, tmp_path, images):
    skew = ("simulation.clients=40", "simulation.concentration=0.1", "round.clients=40")
    run(config, tmp_path / "out", "method.norm=bn", "round.deterministic=false", "rounds=4", *skew)
    rows = history(tmp_path / "out")
    assert all(row["samples"] == 200 and 20 < row["applied"] < 40 for row in rows)
    assert rows[-1]["loss"] < rows[0]["loss"]
    assert score(tmp_path / "out", images) == rows[-1]["accuracy"]


@pytest.mark.long
def test_a_resnet_trains_with_one_client_a_folder(config, tmp_path, device_data):
    import torchvision
    from safetensors.torch import load_file

    (tmp_path / "sites").mkdir()
    for site, held in (("north", "coat"), ("south", "bag")):
        device_data([held], [held], most=4).rename(tmp_path / "sites" / site)
    layout = (f"simulation.data={tmp_path / 'sites'}", "simulation.partition=folders")
    run(config, tmp_path / "out", "model.name=resnet18", "rounds=1", "round.clients=2", *layout)
    (row,) = history(tmp_path / "out")
    assert (row["staleness"].keys(), row["test_samples"]) == ({"north", "south"}, 8)
    fedkeel("export", tmp_path / "out", "--out", tmp_path / "m.safetensors")
    stock = torchvision.models.resnet18(num_classes=2)
    assert stock.state_dict().keys() == load_file(tmp_path / "m.safetensors").keys()


def test_a_run_that_diverges_stops_and_says_why(config, tmp_path):
    wild = ("--set=training.lr=1e9", "--set=training.clip=0")
    done = fedkeel("run", config, "--out", tmp_path / "out", *wild)
    assert done.returncode == 1
    assert "round 1 keeps failing" in done.stderr.splitlines()[-1]


@pytest.mark.parametrize(("batch", "processes", "threads"), [(4, 1, 1), (32, 2, 8), (32, 20, 1)])
def test_only_large_batches_get_the_spare_cores(batch, processes, threads):
    assert threads_each(toy.config(training={"batch_size": batch}), 16, processes) == threads
