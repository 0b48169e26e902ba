"""A site gets a fitted model only where its own inputs call for one."""

import json
import threading
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch import nn
from torch.utils.data import TensorDataset

from fedkeel.exports import Export
from fedkeel.settings.config_file import validate
from fl_client.compute.fitting import fit_if_better, score_if_fitted
from fl_client.data.datasets import Examples
from fl_client.job import Job
from fl_lab.results import comparison
from tests.support.daemons import answer, succeeds, wait_until, write_config
from tests.support.in_process import InProcessRun, samples
from tests.support.standing import Standing

THREE = {"classes": ["a", "b", "c"]}


@pytest.fixture(scope="module")
def trained():
    datasets = [samples(60, 0), samples(60, 1)]
    return InProcessRun(datasets=datasets, model_table=THREE, rounds=6).run()


def job_on(run, train, test):
    train, test = (Examples.of(dataset, run.app) for dataset in (train, test))
    return Job("c0", run.version.number, run.model, {}, train, test, threading.Event())


def with_classes(dataset, counts):
    inputs, labels = dataset.tensors
    kept = torch.cat([torch.where(labels == label)[0][:n] for label, n in enumerate(counts)])
    return TensorDataset(inputs[kept], labels[kept])


def test_a_site_with_inputs_of_its_own_gets_a_better_model_whatever_its_test_samples(trained):
    trainer, train = trained.trainers["c0"], samples(60, 2, shift=1)
    job = job_on(trained, train, samples(200, 3, shift=1))
    shared, fitted = trainer.evaluate(job), score_if_fitted(trainer, job)
    assert fitted.means["accuracy"] > shared.means["accuracy"] + 0.2
    first = trainer.slot.differences_from(job.shared)
    assert fit_if_better(trainer, job_on(trained, train, samples(9, 4, shift=-5)))
    again = trainer.slot.differences_from(job.shared)
    assert all(np.array_equal(first[name], again[name]) for name in first)


@pytest.mark.parametrize(
    ("losses", "is_fitted"),
    [
        ((1.0, 0.8), True),
        ((1.0, 0.95), False),
        ((0.009, 0.002), True),
        ((0.009, 0.004), False),
        ((0.0, 0.0), False),
        ((np.nan, 0.1), False),
    ],
)
def test_the_loss_must_fall_by_an_amount_or_a_factor(trained, monkeypatch, losses, is_fitted):
    monkeypatch.setattr("fl_client.compute.fitting.STEPS", 1)
    monkeypatch.setattr("fl_client.compute.fitting._balanced_loss", Mock(side_effect=losses))
    job = job_on(trained, samples(60, 2), samples(9, 3))
    assert (fit_if_better(trained.trainers["c0"], job) is not None) == is_fitted


@pytest.mark.parametrize(
    "train",
    [
        samples(60, 2),
        with_classes(samples(300, 2), [60, 8, 4]),
        with_classes(samples(90, 2, shift=1), [20, 20, 0]),
    ],
    ids=["like the others", "another mix of classes", "a class short"],
)
def test_other_sites_keep_the_shared_model(trained, train):
    assert fit_if_better(trained.trainers["c0"], job_on(trained, train, train)) is None


def test_a_site_whose_fitting_diverges_keeps_the_shared_model(trained, monkeypatch):
    monkeypatch.setattr("fl_client.compute.fitting.LR_SCALE", 1e39)
    train = samples(60, 2, shift=1)
    assert fit_if_better(trained.trainers["c0"], job_on(trained, train, train)) is None


def test_no_model_is_fitted_under_a_privacy_level():
    tree = {"model": {"name": "simple-cnn"} | THREE}
    assert validate(tree, "").may_fit_to_sites
    assert not validate(tree | {"privacy": {"level": "record", "epsilon": 8}}, "").may_fit_to_sites


def rows(site, split):
    """The first feature gives the class. The small site measures it from another zero."""
    random = np.random.default_rng([len(site), len(split)])
    x = random.normal(size=(40 if (site, split) == ("small", "train") else 300, 2))
    return np.add(x, [2 * (site == "small"), 0]).round(3), (x[:, 0] > 0).astype(int)


@pytest.fixture
def sites(tmp_path):
    for site in ("big", "small"):
        (tmp_path / "sites" / site).mkdir(parents=True)
        for split in ("train", "test"):
            lines = [f"{a},{b},{y}" for (a, b), y in zip(*rows(site, split), strict=True)]
            (tmp_path / "sites" / site / f"{split}.csv").write_text("\n".join(["a,b,y", *lines]))
    (tmp_path / "app.py").write_text(
        "import fedkeel\nfrom torch import nn\n"
        "app = fedkeel.App(model=lambda setup: nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2)))"
    )
    return tmp_path / "sites"


def accuracy(file, site):
    """Scores an export in plain PyTorch."""
    model = nn.Sequential(nn.BatchNorm1d(2), nn.Linear(2, 2))
    model.load_state_dict(load_file(file))
    x, y = rows(site, "test")
    return (model.eval()(torch.tensor(x).float()).argmax(1).numpy() == y).mean()


MODEL = {"name": "app", "label": "y", "features": ["a", "b"], "classes": ["0", "1"]}
MODEL |= {"mean": [0, 0], "std": [1, 1]}


@pytest.mark.long
def test_a_device_ends_with_a_fitted_model_unless_its_owner_declines(daemons, sites, tmp_path):
    server = daemons.server(rounds=3, model=MODEL, round={"clients": 3, "deterministic": True})
    devices = {"big": ("big",), "small": ("small",), "declines": ("small", "--no-fit")}
    files = {name: tmp_path / f"{name}.safetensors" for name in devices}
    app = "--app", tmp_path / "app.py"
    clients = [
        daemons.client(server.address, name, sites / site, *app, "--model-out", files[name], *flags)
        for name, (site, *flags) in devices.items()
    ]
    for process in (server, *clients):
        process.finish()
    answer("export", daemons.state, "--out", shared := tmp_path / "shared.safetensors")
    torch.testing.assert_close(load_file(files["declines"]), load_file(shared), rtol=0, atol=0)
    assert Export.read(files["declines"]).about == Export.read(shared).about
    assert accuracy(files["small"], "small") > 0.85 > 0.7 > accuracy(shared, "small")
    about = Export.read(files["small"]).about
    assert (about["clients"], about["accuracy"]) == (["small"], None)
    assert "model fitted to this site" in clients[1].output


@pytest.mark.long
def test_a_promoted_model_is_fitted_and_a_declined_fit_is_not_scored(daemons, sites, tmp_path):
    standing, app = Standing(daemons), ("--app", tmp_path / "app.py")
    standing.start()
    daemons.client(standing.address, "big", sites / "big", *app, "--stay")
    daemons.client(standing.address, "declines", sites / "small", *app, "--stay", "--no-fit")
    write_config(standing.file, rounds=3, model=MODEL, round={"clients": 2, "deterministic": True})
    standing.fleet.submit(standing.file, "first", baselines=True)
    assert standing.fleet.wait("first")["promotion"].startswith("promoted")
    file = tmp_path / "small.safetensors"
    daemons.client(standing.address, "small", sites / "small", *app, "--stay", "--model-out", file)
    wait_until(file.exists)
    answer("export", standing.state, "--out", shared := tmp_path / "shared.safetensors")
    assert accuracy(file, "small") > 0.85 > 0.7 > accuracy(shared, "small")
    told = json.loads((daemons.folder / "declines" / "baseline.json").read_text())
    assert told["federated"]["accuracy"] == pytest.approx(accuracy(shared, "small"))


@pytest.mark.long
def test_local_baselines_score_and_export_the_fitted_model(sites, tmp_path):
    (file := tmp_path / "run.toml").write_text(
        'rounds = 3\nround.deterministic = true\nmodel = { name = "app", label = "y", '
        'features = ["a", "b"], mean = [0, 0], std = [1, 1] }\n'
        'simulation = { data = "sites", partition = "folders", processes = 1, app = "app.py:app" }'
    )
    printed = succeeds("run", file, "--out", run := tmp_path / "run", "--baselines")
    small = next(site for site in comparison.read(run).sites if site.name == "small")
    fitted = accuracy(run / "baselines" / "fitted" / "small.safetensors", "small")
    assert small.federated["accuracy"] == pytest.approx(fitted)
    assert fitted > small.shared["accuracy"] + 0.2
    assert "Shared model" in printed
