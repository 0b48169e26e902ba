"""Class weights give the weighted objective, whatever the batch and the skew."""

import numpy as np
import pytest
import torch
from sklearn.linear_model import LogisticRegression
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

from fedkeel import App
from tests.support.in_process import InProcessRun
from tests.support.scoring import scorer


def site(common, rare, seed):
    y = torch.tensor([0] * common + [1] * rare)
    x = torch.randn(len(y), 1, generator=torch.Generator().manual_seed(seed)) + y[:, None] - 0.5
    return TensorDataset(x, y)


def zeros(setup):
    model = nn.Linear(1, 2)
    nn.init.zeros_(model.weight)
    nn.init.zeros_(model.bias)
    return model


@pytest.mark.parametrize("batch", [1, 4, 24])
def test_any_cut_into_batches_gives_the_gradient_of_pytorchs_weighted_loss(batch):
    weights = torch.tensor([1.0, 2.0, 9.0])
    logits = torch.randn(24, 3, generator=torch.Generator().manual_seed(0)).requires_grad_()
    target = torch.tensor([0] * 18 + [1] * 4 + [2] * 2)
    loss = scorer(App(), 3, training={"class_weights": weights.tolist()}).loss
    ours = sum(map(loss, logits.split(batch), target.split(batch)))
    (found,), (wanted,) = (
        torch.autograd.grad(each, logits)
        for each in (ours, functional.cross_entropy(logits, target, weights))
    )
    torch.testing.assert_close(found / found.norm(), wanted / wanted.norm())


def test_sites_of_one_class_each_reach_scikit_learns_weighted_optimum():
    sites = [site(96, 0, 0), site(0, 96, 1)]  # Each takes one step a round, on all that it has.
    training = {"class_weights": [1, 3], "batch_size": 96, "lr": 1, "momentum": 0, "lr_decay": 1}
    model = InProcessRun((), sites, zeros, rounds=40, training=training).run().model
    x, y = (torch.cat(each).numpy() for each in zip(*(s.tensors for s in sites), strict=True))
    best = LogisticRegression(C=1e9, class_weight={0: 1, 1: 3}).fit(x, y)
    found = [np.diff(model[name].ravel()).item() for name in ("weight", "bias")]
    assert found == pytest.approx([best.coef_.item(), best.intercept_.item()], abs=0.05)


def test_the_limit_on_a_gradient_does_not_take_a_heavy_classs_weight_back():
    def step(data):
        training = {"class_weights": [1, 100], "batch_size": 1, "lr": 0.001}
        run = InProcessRun((), [data], zeros, rounds=1, training=training).run()
        return np.abs(run.model["bias"]).max()

    assert step(site(0, 1, 0)) / step(site(1, 0, 0)) == pytest.approx(100)


@pytest.mark.parametrize("weights", [[0.001, 1], [1, 1000]])
def test_weights_that_are_not_inverse_to_the_frequencies_do_not_blow_training_up(weights):
    sites = [site(60, 60, 0), site(60, 60, 1)]
    run = InProcessRun((), sites, zeros, rounds=4, training={"class_weights": weights}).run()
    x, y = sites[0].tensors
    assert functional.cross_entropy(run.stock()(x), y, torch.tensor(weights) * 1.0) < 0.02
