"""A model that an app loads pretrained gets a lower rate, and may stay the best."""

import copy

import pytest
import torch
from torch import nn

from fedkeel import App, UserError
from fedkeel.settings.config_file import validate
from fl_client.compute.model_slot import ModelSlot
from fl_client.compute.trainer import Trainer
from tests.support.in_process import InProcessRun, module, samples, small_cnn


def trained(build):
    torch.manual_seed(5)
    model, (x, y) = build(), samples(200, 9).tensors
    optimiser = torch.optim.Adam(model.parameters(), 0.02)
    for _ in range(40):
        optimiser.zero_grad()
        nn.functional.cross_entropy(model(x), y).backward()
        optimiser.step()
    model.zero_grad()
    return model


def plain():
    return nn.Sequential(nn.Flatten(), nn.Linear(72, 8), nn.ReLU(), nn.Linear(8, 3))


def layer_normed():
    return nn.Sequential(nn.Flatten(), nn.Linear(72, 8), nn.LayerNorm(8), nn.Linear(8, 3))


@pytest.fixture(scope="module")
def builders(tmp_path_factory):
    saved = {build: trained(build) for build in (plain, layer_normed, small_cnn)}

    def loaded(build):
        (model := build()).load_state_dict(saved[build].state_dict())
        return model

    def with_new_head():
        model = loaded(small_cnn).requires_grad_(False)
        model[-1] = nn.Linear(8, 3)
        return model

    def seeded():
        torch.manual_seed(0)
        return small_cnn()

    def run_once():
        (model := small_cnn())(samples(4, 0).tensors[0])
        return model

    def initialised():
        for parameter in (model := layer_normed()).parameters():
            nn.init.uniform_(parameter, -0.08, 0.08)
        model.load_state_dict(model.state_dict())
        return model

    torch.save(saved[plain], whole := tmp_path_factory.mktemp("saved") / "whole.pt")
    return {
        "initialised": initialised,
        "saved whole": lambda: torch.load(whole, weights_only=False),
        "loaded and copied": lambda: copy.deepcopy(loaded(plain)),
        "loaded": lambda: loaded(plain),
        "loaded, with batch norm": lambda: loaded(small_cnn),
        "copied": lambda: copy.deepcopy(saved[layer_normed]),
        "frozen, with a new head": with_new_head,
        "new": small_cnn,
        "seeded": seeded,
        "run once": run_once,
    }


@pytest.mark.parametrize(
    ("kind", "settings", "rate"),
    [
        ("loaded", {}, 0.001),
        ("loaded, with batch norm", {}, 0.001),
        ("copied", {}, 0.001),
        ("loaded", {"training": {"lr": 0.3}}, 0.3),
        ("loaded", {"training": {"scale_lr": False}}, 0.01),
        ("frozen, with a new head", {}, 0.01),
        ("saved whole", {}, 0.001),
        ("loaded and copied", {}, 0.001),
        ("initialised", {}, 0.01),
        ("new", {}, 0.01),
        ("seeded", {}, 0.01),
        ("run once", {}, 0.01),
    ],
)
def test_the_default_rate(builders, kind, settings, rate):
    rates = []
    app = App(model=lambda setup: builders[kind](), train=lambda _, __, task: rates.append(task.lr))
    run = InProcessRun(app=app, rounds=1, **settings).run()
    assert rates == [rate] * 2
    assert bool(run.trainers["c0"].notes) == (rate == 0.001)


@pytest.mark.parametrize("kind", ["loaded", "loaded, with batch norm"])
def test_a_ruined_runs_best_is_the_model_that_the_app_loaded(builders, kind):
    training = {"optimiser": "adamw", "lr": 3}
    sites = [samples(40, 0), samples(40, 1)]
    run = InProcessRun(
        (), sites, lambda setup: builders[kind](), training=training, scores_start=True
    ).run()
    best, model = run.core.state.best_kept, builders[kind]().eval()
    x, y = map(torch.cat, zip(*(site.tensors for site in sites), strict=True))
    assert best.number == 0
    assert best.accuracy == pytest.approx((model(x).argmax(1) == y).float().mean().item())
    torch.testing.assert_close(module(run.read(*best.served), builders[kind]).eval()(x), model(x))


def test_random_first_weights_are_not_scored():
    assert not InProcessRun(scores_start=True).core.state.run.pretrained


@pytest.mark.parametrize(("training", "builds"), [({}, 2), ({"lr": 0.3}, 1)])
def test_a_model_is_built_again_only_to_choose_the_rate(builders, training, builds):
    setups = []

    def model(setup):
        setups.append(setup)
        return builders["loaded"]()

    config = validate({"model": {"name": "app"}, "training": training}, "")
    Trainer(config, App(model=model), torch.device("cpu"))
    assert len(setups) == builds


def standardising(build, norm="fedwon-hbn"):
    config = validate({"model": {"name": "app"}, "method": {"norm": norm}}, "the test")
    return ModelSlot(config, App(model=lambda setup: build()), torch.device("cpu"))


@pytest.mark.parametrize("norm", ["fedwon", "fedwon-hbn"])
def test_trained_filters_are_never_standardised(builders, norm):
    for name in ("loaded, with batch norm", "frozen, with a new head"):
        with pytest.raises(UserError, match="the model comes trained"):
            standardising(builders[name], norm).first_weights()
    file = {name: tensor.numpy() for name, tensor in trained(small_cnn).state_dict().items()}
    with pytest.raises(UserError, match="the model comes trained"):
        standardising(small_cnn, norm).first_weights(file)
    for name in ("new", "seeded", "run once"):
        assert (standardising(builders[name], norm).first_weights().tensors["0.gain"] == 1).all()
    assert standardising(builders["loaded"], norm).first_weights().pretrained, "no convolution"


def test_a_run_goes_on_from_standardised_filters_as_they_are():
    earlier = InProcessRun({"norm": "fedwon-hbn"}, training={"lr": 0.3}).run().stock().eval()
    assert abs(earlier[3].weight.flatten(1).norm(dim=1) - 1).max() > 0.02
    slot = standardising(small_cnn)
    file = {name: tensor.numpy() for name, tensor in earlier.state_dict().items()}
    slot.load(slot.first_weights(file).tensors, {})
    x = samples(8, 3).tensors[0]
    torch.testing.assert_close(slot.model.eval()(x), earlier(x), rtol=1e-4, atol=1e-5)
