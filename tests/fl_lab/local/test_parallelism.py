"""How many processes share a machine's cores and GPUs."""

from types import SimpleNamespace

import pytest
import torch

from fedkeel.settings.config_file import validate
from fl_lab.local import parallelism
from fl_lab.local.parallelism import cells_at_a_time, client_processes, usable_gpus
from fl_lab.sweep.grid import Options
from fl_lab.sweep.pools import gpus_for_a_cell
from tests.support.daemons import complaint, write_config
from tests.support.machine import pretend


@pytest.mark.parametrize(
    ("model", "given", "cpus", "gpus", "processes"),
    [
        ("resnet50", None, 16, 0, 16),
        ("resnet50", None, 64, 0, 20),
        ("resnet50", None, 64, 2, 2),
        ("resnet50", 6, 64, 2, 6),
        ("simple-cnn", None, 64, 2, 8),
        ("simple-cnn", None, 3, 2, 3),
    ],
)
def test_a_gpu_gets_one_copy_of_a_large_model(model, given, cpus, gpus, processes):
    tables = {"model": {"name": model}, "round": {"clients": 20}}
    config = validate(tables | {"simulation": {"processes": given} if given else {}}, "the test")
    plan = SimpleNamespace(config=config, shares=[SimpleNamespace(train=range(8))] * 100)
    assert client_processes(plan, cpus, gpus) == processes


def test_a_sweep_gives_each_gpu_one_process(monkeypatch):
    monkeypatch.setattr(parallelism, "cores", lambda: 64)
    assert [cells_at_a_time(*each) for each in ((1, 0), (4, 0), (1, 2), (4, 2))] == [64, 16, 2, 1]


def test_a_cell_on_ray_takes_a_gpu_unless_it_is_told_otherwise():
    with_gpu, apart = [{"CPU": 4, "GPU": 1}], [{"CPU": 4}, {"CPU": 1, "GPU": 1}]
    assert gpus_for_a_cell(Options(), with_gpu, "auto") == 1
    assert gpus_for_a_cell(Options(), with_gpu, "cpu") == 0
    assert gpus_for_a_cell(Options(gpus=0), with_gpu, "auto") == 0
    assert gpus_for_a_cell(Options(gpus=0.5), with_gpu, "auto") == 0.5
    assert gpus_for_a_cell(Options(cpus=2), apart, "auto") == 0


def test_gpus_are_counted_without_taking_memory_on_one(monkeypatch, tmp_path):
    pretend(monkeypatch, tmp_path, {"dev/nvidia0": ""})
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 3)
    monkeypatch.setattr(torch, "ones", None)
    assert [usable_gpus("auto"), usable_gpus("cpu")] == [3, 0]


@pytest.mark.skipif(torch.accelerator.is_available(), reason="PyTorch must find no GPU")
def test_a_run_stops_at_a_gpu_that_pytorch_cannot_use(images, monkeypatch, tmp_path):
    pretend(monkeypatch, tmp_path, {"dev/nvidia0": ""})
    file = write_config(tmp_path / "f.toml", simulation={"data": str(images), "clients": 10})
    assert "has a GPU, but cuda:0 cannot compute" in complaint("run", file, "--out", tmp_path / "o")
    assert not (tmp_path / "o").exists()
