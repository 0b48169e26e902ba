"""A regression's loss and metrics, over all sites together and for each."""

import pytest
import torch
from sklearn import metrics
from torch import nn
from torch.utils.data import TensorDataset

from fedkeel import UserError
from tests.support.in_process import InProcessRun

SCALED = {"task": "regression", "label_mean": 2e5, "label_std": 5e4}


class Price(nn.Linear):
    def forward(self, x):
        return 2e5 + 5e4 * super().forward(x)  # A column, where the targets are a row.


def site(size, seed):
    random = torch.Generator().manual_seed(seed)
    x = torch.randn(size, 2, generator=random) + seed - 1
    return TensorDataset(x, 2e5 + 4e4 * x[:, 0] + 1e4 * torch.randn(size, generator=random))


def by_scikit_learn(model, *sites):
    x, y = map(torch.cat, zip(*(each.tensors for each in sites), strict=True))
    pair = y.double().numpy(), model(x).detach().double().numpy().ravel()
    return {
        "rmse": metrics.root_mean_squared_error(*pair),
        "mae": metrics.mean_absolute_error(*pair),
        "r2": metrics.r2_score(*pair),
    }


@pytest.mark.parametrize("masking", [False, True])
def test_the_metrics_are_scikit_learns_on_the_pooled_samples(masking):
    sites = [site(40, 0), site(90, 1), site(70, 2)]
    settings = {"model_table": SCALED, "privacy": {"masking": masking}, "rounds": 3}
    run = InProcessRun((), sites, lambda setup: Price(2, 1), **settings).run()
    wanted = by_scikit_learn(run.stock(), *sites)
    assert run.version.metrics == pytest.approx(wanted, rel=1e-5)
    assert run.version.test_loss == pytest.approx((wanted["rmse"] / 5e4) ** 2, rel=1e-4)
    assert wanted["rmse"] < 1.3e4, "the noise is 1e4"
    assert run.core.state.ranking.criterion.deciding(run.version)[0] == "rmse"
    if not masking:
        own = run.version.client_metrics["c1"]
        assert own == pytest.approx(by_scikit_learn(run.stock(), sites[1]), rel=1e-5)


def test_equal_labels_have_no_r_squared():
    flat = TensorDataset(torch.zeros(8, 2), torch.full((8,), 1234.5))
    run = InProcessRun((), [flat], lambda setup: Price(2, 1), model_table=SCALED).run()
    assert run.version.metrics.keys() == {"rmse", "mae"}


def test_outputs_that_would_broadcast_are_refused():
    with pytest.raises(UserError, match="one output for each target"):
        InProcessRun((), [site(8, 0)], lambda setup: Price(2, 4), model_table=SCALED).run()
