"""A real device against the CPU. `make test-gpu` runs these; without a CUDA device they skip.

FEDKEEL_TEST_DEVICE names another device. With "cpu", everything but the device is tried.
"""

import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from torch import nn

from fedkeel import App
from fedkeel.methods.norms import NORMS
from fedkeel.methods.objectives import OBJECTIVES
from fl_client.compute import devices
from fl_client.compute.torch_settings import configure
from fl_client.compute.trainer import Trainer
from tests.fl_client.compute.test_trainer import job, make
from tests.support.daemons import digests, history, succeeds
from tests.support.in_process import InProcessRun, small_cnn

NAME = os.environ.get("FEDKEEL_TEST_DEVICE", "cuda:0")
pytestmark = pytest.mark.skipif(
    NAME.startswith("cuda") and not torch.cuda.is_available(),
    reason="PyTorch finds no CUDA device here, so nothing was tested on a GPU",
)


@pytest.fixture
def device():
    """Set up as a client does it. The settings are the process's, so they are put back."""
    with torch.backends.cudnn.flags(enabled=True):
        chosen = devices.choose_device(NAME)
        configure(make()[0], chosen, torch.get_num_threads())
        yield chosen


def run_on(device, method=(), **settings):
    federation = InProcessRun(method, **settings)
    federation.trainers = {
        name: Trainer(federation.config, federation.app, device) for name in federation.trainers
    }
    return federation.run()


def assert_alike(found, expected):
    for name, values in expected.model.items():
        np.testing.assert_allclose(found.model[name], values, rtol=2e-3, atol=2e-4, err_msg=name)
    assert found.version.test_loss == pytest.approx(expected.version.test_loss, rel=2e-3)


@pytest.mark.parametrize(
    ("norm", "objective"), [*((n, "plain") for n in NORMS), *(("hbn", o) for o in OBJECTIVES)]
)
def test_two_rounds_give_what_the_cpu_gives(device, norm, objective, monkeypatch):
    # Some methods draw noise on the device, whose generator gives other numbers than the CPU's.
    randn, randperm = torch.randn, torch.randperm
    monkeypatch.setattr(torch, "randn", lambda *a, device=None, **k: randn(*a, **k).to(device))
    monkeypatch.setattr(torch, "randperm", lambda n, device=None: randperm(n).to(device))
    method = {"norm": norm, "objective": objective}
    assert_alike(run_on(device, method), InProcessRun(method).run())


@pytest.mark.parametrize("norm", ["hbn", "bn", "gn", "fedtan"])
@pytest.mark.parametrize("objective", ["plain", "fedsam", "feddr"])
def test_bfloat16_trains_nearly_as_float32_does(device, norm, objective):
    method = {"norm": norm, "objective": objective}
    narrow, wide = (
        run_on(device, method, training={"precision": "bfloat16"}),
        InProcessRun(method).run(),
    )
    assert narrow.version.weights != wide.version.weights
    assert narrow.version.loss == pytest.approx(wide.version.loss, rel=0.05)


def test_an_apps_weighted_loss_numpy_metric_and_expanded_input(device):
    def app():
        return App(
            model=lambda setup: small_cnn().to(setup.device),
            loss=nn.CrossEntropyLoss(torch.tensor([1.0, 2, 3])),
            metrics={"accuracy": lambda out, target: out.numpy().argmax(1) == target.numpy()},
            unpack=lambda batch: (batch[0][:, :1].expand(-1, 2, -1, -1), batch[1]),
        )

    assert_alike(run_on(device, app=app()), InProcessRun(app=app()).run())


def test_binary_cross_entropy_in_bfloat16(device):
    def loss(output, target):
        return nn.functional.binary_cross_entropy(output[:, 0].sigmoid(), (target == 0).float())

    app = App(model=small_cnn, loss=loss)
    narrow = run_on(device, app=app, training={"precision": "bfloat16"})
    assert narrow.version.loss == pytest.approx(InProcessRun(app=app).run().version.loss, rel=0.05)


@pytest.mark.parametrize("precision", ["float32", "bfloat16"])
@pytest.mark.parametrize("norm", ["hbn", "bn", "gn"])
def test_cuda_graphs_give_what_plain_steps_do(device, images, norm, precision):
    def update(recorded):
        settings = {"steps": 8, "cuda_graphs": recorded, "precision": precision}
        config, trainer = make(norm, device=device, **settings)
        configure(config, device, None)
        assert trainer.replays == (recorded and device.type == "cuda")
        changes = trainer.train(job(trainer, images)).update
        return np.concatenate([v.ravel() for k, v in changes.items() if k.startswith("delta/")])

    with ThreadPoolExecutor(1) as thread:  # The stream for recording is that thread's alone.
        plain, replayed = thread.map(update, (False, True))
    tolerance = 0.02 if precision == "float32" else 0.2
    assert np.linalg.norm(replayed - plain) < tolerance * np.linalg.norm(plain)


def test_the_starter_project_learns_and_repeats_bit_for_bit(tmp_path):
    succeeds("init", cwd=tmp_path)
    # At this size its adaptive pooling has uneven windows.
    settings = "round.deterministic=true", "round.roster=3", "model.image_size=28", "rounds=4"
    for out in ("first", "second"):
        flags = (f"--set={setting}" for setting in settings)
        succeeds("run", "federation.toml", "--out", out, "--device", NAME, *flags, cwd=tmp_path)
    assert f"computing device={NAME}" in log_of(tmp_path / "first").replace("'", "")
    assert digests(tmp_path / "first") == digests(tmp_path / "second")
    rows = history(tmp_path / "first")
    assert rows[-1]["loss"] < rows[0]["loss"]


def log_of(run):
    return (run / "logs" / "clients-0.log").read_text()


def test_a_federation_of_this_device_and_a_cpu(daemons, device_data):
    server = daemons.server(rounds=3, round={"clients": 2, "quorum": 2})
    clients = [
        daemons.client(server.address, name, device_data(classes, classes), "--device", where)
        for name, where, classes in (("a", NAME, ["bag", "coat"]), ("b", "cpu", ["bag", "shirt"]))
    ]
    for process in (*clients, server):
        process.finish()
    rows = history(daemons.state)
    assert [row["applied"] for row in rows] == [2, 2, 2]
    assert rows[-1]["loss"] < rows[0]["loss"]


FAULTY = """
import torch, fedkeel
calls = []
def loss(output, target):
    if not calls:
        calls.append(1)
        {}
    return torch.nn.functional.cross_entropy(output, target)
app = fedkeel.App(loss=loss)
"""


def faulty_client(daemons, data, folder, fault):
    (folder / "faulty.py").write_text(FAULTY.format(fault))
    server = daemons.server(rounds=1, round={"clients": 1})
    flags = "--app", folder / "faulty.py", "--device", NAME
    return server, daemons.client(server.address, "a", data, *flags)


def test_running_out_of_memory_fails_one_task(daemons, device_data, tmp_path):
    fault = "output.new_empty(1 << 50)"
    server, client = faulty_client(daemons, device_data(["bag"]), tmp_path, fault)
    client.finish()
    server.finish()
    assert "ran out of memory; free some there" in server.output
    assert len(history(daemons.state)) == 1


@pytest.mark.skipif(NAME == "mps", reason="only CUDA has such errors")
def test_a_device_side_assert_ends_the_client(daemons, device_data, tmp_path):
    fault = "torch.nn.functional.cross_entropy(output, target + 1000).item()"
    if NAME == "cpu":
        fault = "raise RuntimeError('CUDA error: device-side assert triggered')"
    server, client = faulty_client(daemons, device_data(["bag"]), tmp_path, fault)
    assert client.wait() == 1, client.output
    assert "error: stuck: CUDA has failed" in client.output
    server.expect("stuck: CUDA has failed")
