"""A run over sites that differ: baselines, personal models, and given weights as round 0."""

import json

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from fedkeel.settings.config_file import load, validate
from fl_lab.local import baselines
from fl_lab.local.plan import make_plan
from fl_lab.results import comparison
from tests.fl_lab.results.test_report import report
from tests.support.daemons import answer, complaint, history, succeeds

SIZES = {"large": 96, "small": 24}
SETTINGS = """
rounds = 4
model = { name = "app", label = "y", features = ["a", "b"], mean = [0, 0], std = [1, 1] }
round.deterministic = true
evaluation.every = 2
simulation = { data = "sites", partition = "folders", processes = 1, app = "app.py:app" }
"""
APP = """
import fedkeel
from torch import nn

def model(setup=None):
    return nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))

app = fedkeel.App(model=model)
"""


def table(site, split):
    """The sign of the first feature gives the class, but the other way round at the small site."""
    random = np.random.default_rng([SIZES[site], split == "test"])
    x = random.normal(size=(SIZES[site] if split == "train" else 50, 2)).round(3)
    return x, ((x[:, 0] > 0) ^ (site == "small")).astype(int)


def write_project(folder):
    for site in SIZES:
        (folder / "sites" / site).mkdir(parents=True)
        for split in ("train", "test"):
            rows = [f"{a},{b},{y}" for (a, b), y in zip(*table(site, split), strict=True)]
            (folder / "sites" / site / f"{split}.csv").write_text("\n".join(["a,b,y", *rows]))
    (folder / "app.py").write_text(APP)
    (folder / "run.toml").write_text(SETTINGS)
    return folder / "run.toml"


def accuracy(export, site):
    """Scores an export on a site's test rows, in plain PyTorch."""
    nn = torch.nn
    model = nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.ReLU(), nn.Linear(8, 2))
    model.load_state_dict(load_file(export))
    x, y = table(site, "test")
    return (model.eval()(torch.tensor(x).float()).argmax(1).numpy() == y).mean()


def export(run, *flags):
    answer("export", run, "--out", out := run / "model.safetensors", *flags)
    return out


@pytest.fixture(scope="module")
def studied(tmp_path_factory):
    """A run with personal models and baselines: its file, its folder and what it printed."""
    file = write_project(tmp_path_factory.mktemp("sites"))
    flags = "--baselines", "--set=serving.personal=true", "--set=serving.steps=150"
    return file, file.parent / "run", succeeds("run", file, "--out", file.parent / "run", *flags)


def test_a_personal_export_has_the_score_that_its_site_reported(studied):
    _, run, _ = studied
    reported = history(run)[-1]["client_accuracy"]
    for site in SIZES:
        assert accuracy(export(run, "--client", site), site) == pytest.approx(reported[site])
        assert reported[site] > 0.7


def test_the_shared_model_is_exported_without_the_personal_models_score(studied):
    _, run, _ = studied
    assert "accuracy" not in answer("export", run, "--out", out := run / "shared.safetensors")
    assert accuracy(out, "small") < 0.3


def test_a_personal_model_of_an_earlier_round_is_refused(studied):
    _, run, _ = studied
    flags = "--out", run / "old.safetensors", "--version=2", "--client=small"
    assert "keeps only the last" in complaint("export", run, *flags)


def test_each_baseline_trained_on_its_own_data_and_has_the_score_in_the_table(studied):
    _, run, printed = studied
    pooled = run / "baselines" / "pooled"
    assert [row["samples"] for row in history(pooled)] == [sum(SIZES.values())] * 4
    rows = report(run).table(2)
    assert [row["Site"] for row in rows] == [*SIZES, "Mean over sites"]
    for row, site in zip(rows, SIZES, strict=False):
        alone = run / "baselines" / "alone" / site
        assert [each["samples"] for each in history(alone)] == [SIZES[site]] * 4
        assert row["Alone"] == f"{accuracy(export(alone), site):.2%}"
        assert row["In one place"] == f"{accuracy(export(pooled), site):.2%}"
        assert row["Federated"] == f"{history(run)[-1]['client_accuracy'][site]:.2%}"
        assert row["Alone"] in printed


@pytest.mark.long
def test_given_weights_are_scored_as_round_0_and_history_keeps_its_rows(studied, tmp_path):
    file, run, _ = studied
    given = export(run / "baselines" / "alone" / "large")
    expected = np.mean([accuracy(given, site) for site in SIZES])
    printed = succeeds("run", file, "--out", tmp_path / "run", f"--set=model.weights={given}")
    assert f"Round 0, the starting model: accuracy {expected:.2%} on 100 test" in printed
    assert f"Round 0: accuracy {expected:.2%}" in answer("history", tmp_path / "run")
    rows = map(json.loads, answer("history", tmp_path / "run", "--json").splitlines())
    assert [row["round"] for row in rows] == [1, 2, 3, 4]
    assert f"{expected:.2%}" in report(tmp_path / "run").table(0)[0]["Starting model"]


def test_baselines_of_a_partition_get_the_budget_of_the_sites_that_were_drawn(tmp_path):
    file = write_project(tmp_path)
    divided = f"simulation.data={tmp_path / 'sites/large'}", "simulation.partition=iid"
    budget = "simulation.clients=8", "round.clients=2", "training.steps=3", "training.lr_decay=0.9"
    method = "method.norm=fixbn", "method.fixbn.after=20", "limits.update_norm=1"
    plan = make_plan(load(file, [*divided, *budget, *method, "rounds=40"]))
    assert {tester.name for _, tester in baselines._sites(plan)} == {"evaluator"}
    assert len(plan.data(baselines._pooled_share(plan)).train) == SIZES["large"]
    pooled = baselines._settings(plan, rounds=40, pooled_sites=8, roster=2)
    assert pooled.rounds * pooled.training.steps == 40 * 2 * 3
    assert pooled.training.lr_decay**pooled.rounds == pytest.approx(0.9**40)
    assert (pooled.norm.after, pooled.limits.update_norm) == (5, None)


def test_a_baseline_has_the_rule_of_a_private_run(images):
    privacy = {"level": "record", "epsilon": 8}
    simulation = {"data": str(images), "clients": 3}
    model = {"name": "simple-cnn", "classes": sorted(own.name for own in images.glob("train/*"))}
    tree = {"model": model, "privacy": privacy, "simulation": simulation}
    plan = make_plan(validate(tree, "the test"))
    alone = baselines._settings(plan, rounds=10, pooled_sites=1, roster=2)
    assert (alone.privacy.level, alone.method.rule, alone.lr) == (None, "fedavg", plan.config.lr)


def test_baselines_without_test_data_are_refused_before_any_training(tmp_path):
    file = write_project(tmp_path)
    for site in SIZES:
        (tmp_path / "sites" / site / "test.csv").unlink()
    assert "has test data" in complaint("run", file, "--out", tmp_path / "run", "--baselines")
    assert not (tmp_path / "run").exists()


def test_sites_without_a_metric_are_compared_by_their_test_loss():
    scores = {name: {"test loss": loss} for name, loss in (("alone", 3), ("federated", 2))}
    site = comparison.Site(
        name="a", train_samples=1, test_samples=1, pooled={"test loss": 1, "f1": 1}, **scores
    )
    (row,) = comparison.as_table(comparison.Comparison(round=1, shared_tests=False, sites=[site]))
    assert [*row.values()][3:] == ["test loss", "3", "2", "1"]


def test_a_baselines_schedule_is_scaled_and_it_is_scored_alike(tmp_path):
    divided = f"simulation.data={tmp_path / 'sites/large'}", "simulation.partition=iid"
    budget = "simulation.clients=8", "round.clients=2", "rounds=40", "simulation.holdout=0.25"
    schedule = "training.schedule=step", "training.warmup=8", "training.step_rounds=12"
    scoring = "evaluation.metrics=f1", "evaluation.validation=true", "evaluation.patience=2"
    plan = make_plan(load(write_project(tmp_path), [*divided, *budget, *schedule, *scoring]))
    alone = baselines._settings(plan, rounds=40, pooled_sites=1, roster=2)
    training, evaluation = alone.training, alone.evaluation
    assert (training.warmup, training.step_rounds, training.unused_keys()) == (2, 3, {})
    assert (evaluation.metrics, evaluation.validation, evaluation.patience) == (["f1"], True, None)


def test_a_score_that_a_site_lacks_is_left_blank_if_there_is_no_loss():
    scores = {"alone": {"a": 1}, "federated": {"b": 2}, "pooled": {"b": 3}}
    site = comparison.Site(name="x", train_samples=1, test_samples=1, **scores)
    rows = comparison.as_table(comparison.Comparison(round=1, shared_tests=False, sites=[site]))
    assert [[*row.values()][3:] for row in rows] == [["a", "1", "-", "-"], ["b", "-", "2", "3"]]
