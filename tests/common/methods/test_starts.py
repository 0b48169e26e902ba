"""What HBN's start, tempered stale updates and `round.weighting` do to a run's numbers."""

import numpy as np
import pytest
import torch
from torch import nn

from fedkeel.methods.objectives.base import Closing
from fedkeel.methods.objectives.fedacg import FedAcg
from fedkeel.methods.updates import Averaging, Update, Updates
from fedkeel.tensors.manifest import DELTA
from tests.support.in_process import InProcessRun, same, samples, small_cnn


@pytest.mark.parametrize("staleness", [1, 2, 3, 5, 20])
def test_a_stream_of_stale_updates_settles_only_under_the_tempered_discount(staleness):
    def last_swing(tempered):
        """Each update would take the model that it began from exactly to 0."""
        discount = Update({}, 1, staleness, tempered=tempered).discount
        path = [1.0] * (staleness + 1)
        for _ in range(5000):
            path.append(path[-1] - discount * path[-1 - staleness])
        return max(map(abs, path[-200:]))

    assert last_swing(tempered=True) < 0.01
    assert (last_swing(tempered=False) < 0.01) == (staleness <= 2)


@pytest.mark.parametrize(("tempered", "kept"), [(False, 1), (True, 0.8)])
def test_fedacg_keeps_less_momentum_when_updates_are_stale(tempered, kept):
    updates = Updates([Update({}, 1, age, tempered=tempered) for age in (0, 1)], Averaging())
    closing = Closing(None, 0, {"w": np.zeros(1)}, {"w": np.ones(1)}, updates, 2, False)
    assert FedAcg().advance({}, closing)[1]["momentum/w"] == pytest.approx(kept)


@pytest.mark.parametrize(("weighting", "weights"), [("samples", [8, 24]), ("uniform", [1, 1])])
def test_weighting_decides_how_much_a_small_site_counts(weighting, weights):
    datasets = [samples(8, 0), samples(24, 1, shift=1)]
    run = InProcessRun(datasets=datasets, rounds=1, round={"weighting": weighting}).run()
    changes = [run.updates[name][DELTA.key("0.weight")] for name in ("c0", "c1")]
    expected = run.first["0.weight"] + np.average(changes, 0, weights)
    np.testing.assert_allclose(run.model["0.weight"], expected, atol=1e-6)
    # The first layer's served mean is half of the pooled one, and half of the training statistic.
    convolve = nn.Conv2d(2, 4, 3)
    convolve.load_state_dict({k: torch.tensor(run.model[f"0.{k}"]) for k in ("weight", "bias")})
    means = [convolve(each.tensors[0]).mean((0, 2, 3)).detach() for each in datasets]
    served = (np.average(means, 0, weights) + run.model["1.global_mean"]) / 2
    np.testing.assert_allclose(run.model["1.running_mean"], served, atol=0.01)


def first_layer_inputs(run):
    """Returns the first norm layer's inputs under the first weights, a row for each channel."""
    inputs = torch.cat([dataset.tensors[0] for dataset in run.datasets])
    weight, bias = (torch.tensor(run.first[f"0.{leaf}"]) for leaf in ("weight", "bias"))
    return nn.functional.conv2d(inputs, weight, bias).transpose(0, 1).flatten(1).numpy()


def scaled_cnn(setup=None):
    """Its first channel has a large variance, and the others small ones."""
    model = small_cnn()
    with torch.no_grad():
        model[0].weight.mul_(torch.tensor([10, 0.3, 0.3, 0.3]).view(4, 1, 1, 1))
    return model


@pytest.mark.parametrize("barrier", [False, True])
def test_training_statistics_start_from_the_data_where_its_variance_is_small(barrier):
    run = InProcessRun(
        model=scaled_cnn, round={"barrier": barrier}, training={"batch_size": 8}
    ).run(1)
    rows = first_layer_inputs(run)
    rates = np.array([0.002, 1, 1, 1])
    expected = {
        "1.global_mean": rates * rows.mean(1),
        "1.global_var": 1 + rates * (rows.var(1, ddof=1) - 1),
    }
    same(run.model, expected)
    after_round_1 = run.model["1.global_var"]
    np.testing.assert_allclose(run.run().model["1.global_var"][1:], after_round_1[1:], atol=0.01)


@pytest.mark.parametrize(
    ("momentum", "from_data", "batch"), [(0.002, False, 8), (0.002, True, 4), (0.0, True, 8)]
)
def test_they_do_not_if_told_so_or_with_tiny_batches_or_no_momentum(momentum, from_data, batch):
    method = {"hbn": {"momentum": momentum, "start_from_data": from_data}}
    run = InProcessRun(method, model=scaled_cnn, training={"batch_size": batch}).run(1)
    same(run.model, {"1.global_var": 1 + momentum * (first_layer_inputs(run).var(1, ddof=1) - 1)})


def half_pretrained(setup=None):
    model = scaled_cnn()
    model[1].running_var.fill_(0.5)
    return model


@pytest.mark.parametrize(
    ("method", "shares"),
    [({}, (0.01, 0.5)), ({"hbn": {"first_share": 0.5}}, (0.5, 0.5))],
)
def test_only_a_pretrained_layer_starts_with_a_small_share(method, shares):
    run = InProcessRun(method, model=half_pretrained, training={"lr": 0.0}).run()
    for layer, share in zip(("1", "4"), shares, strict=True):
        np.testing.assert_allclose(run.model[f"{layer}.share"], share, rtol=1e-4)
    np.testing.assert_allclose(run.model["1.global_var"][1:], 0.5, atol=0.01)
    assert not any(name.endswith("alpha") for name in run.stock().state_dict())
