"""Each rule's identity."""

import tracemalloc

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn

from fedkeel.methods.norms.bn import RUNNING
from fedkeel.methods.rules import RULES
from fedkeel.methods.updates import Averaging, Update, Updates
from fedkeel.tensors.blobs import Blobs
from fedkeel.tensors.moments import Moments
from tests.support.in_process import InProcessRun, module, same, samples, small_cnn


def updates(rule, *changes, staleness=0):
    each = [
        Update({"delta/w": np.float32([change])}, 10**index, staleness)
        for index, change in enumerate(changes)
    ]
    return Updates(each, Averaging(centre=rule.centre))


def path(rule, *changes):
    """The weight after each of several rounds of one update."""
    weights = {"w": np.zeros(1, np.float32)}
    state, found = rule.init(weights), []
    for change in changes:
        weights, state = rule.apply(weights, state, updates(rule, change))
        found.append(weights["w"].item())
    return found


def test_one_full_batch_fedavg_step_is_centralised_gradient_descent():
    def bare(setup=None):
        return small_cnn(norm=nn.Identity)

    data = [samples(8, seed) for seed in range(3)]
    federation = InProcessRun({}, data, bare, training={"batch_size": 8, "clip": 0, "lr": 0.1})
    central = module(federation.first, bare)
    x, y = (torch.cat(parts) for parts in zip(*(d.tensors for d in data), strict=True))
    nn.functional.cross_entropy(central(x), y).backward()
    torch.optim.SGD(central.parameters(), 0.1).step()
    same(federation.run(1).model, central.state_dict())


def test_fedavgm_is_fedavg_at_zero_and_otherwise_keeps_going():
    still = InProcessRun({"rule": "fedavgm", "fedavgm": {"momentum": 0}}, training={"lr": 0.01})
    assert still.run().version.weights == InProcessRun().run().version.weights
    assert path(RULES["fedavgm"](), 1, 0, 1) == pytest.approx([1, 1.9, 3.71])


@pytest.mark.parametrize(
    ("name", "second"),
    [
        ("fedadam", [0.99e-6 + 0.01, 0.9801e-6 + 0.0099 + 0.000025]),
        ("fedyogi", [0.010001, 0.009976]),
    ],
)
def test_adaptive_rules_have_no_bias_correction_and_rest_without_a_change(name, second):
    assert path(RULES[name](), 0, 0) == [0, 0]
    steps = 0.01 * np.array([0.1, 0.09 + 0.005]) / (np.sqrt(second) + 0.001)
    assert path(RULES[name](), 1, 0.05) == pytest.approx(np.cumsum(steps), rel=1e-5)


@pytest.mark.parametrize("rule", ["fedavgm", "fedadam", "fedyogi"])
def test_statistics_never_pass_through_an_optimiser(rule):
    federation = InProcessRun({"norm": "bn", "rule": rule}).run()
    sent = [update["running/4.running_var"] for update in federation.updates.values()]
    same(federation.model, {"4.running_var": np.average(sent, 0, [8, 12])})


def centre(name, *changes, staleness=0, **settings):
    return updates(RULES[name](**settings), *changes, staleness=staleness).change("w").item()


def test_robust_rules_ignore_weights_and_discount_stale_changes():
    assert centre("median", 1, 2, 4, 100) == 3
    assert centre("median", 1, 2, 100) == 2
    assert centre("trimmed-mean", 1, 2, 9, trim=0) == 4
    assert centre("trimmed-mean", -50, 1, 2, 9, 50) == 4
    assert centre("median", 8, 8, staleness=3) == 4


@given(
    st.sampled_from(["median", "trimmed-mean"]),
    st.lists(st.floats(1, 2, width=32), min_size=8, max_size=8),
    st.lists(st.floats(-1e6, 1e6, width=32), min_size=2, max_size=2),
)
def test_tolerated_outliers_cannot_leave_the_honest_range(name, honest, false):
    rule, values = RULES[name](), [*honest, *false]
    low, high = min(honest) - 1e-6, max(honest) + 1e-6
    assert low <= centre(name, *values) <= high

    averaging = Averaging(centre=rule.centre)
    sent = [Update({"running/v": np.array([value])}, abs(value) + 1) for value in values]
    assert low <= Updates(sent, averaging).mix(RUNNING, "v", np.zeros(1)) <= high

    parts = [Moments(10, np.array([v]), np.array([10 * abs(v)]), np.array([0.5])) for v in values]
    pooled = averaging.pool(parts)
    assert low <= pooled.mean <= high
    assert low <= pooled.centred_squares / pooled.count <= high + (high - low) ** 2


def test_robust_pooling_with_nothing_trimmed_is_exact_for_equal_counts():
    parts = [Moments(4, *np.array([[m], [s], [0.5]])) for m, s in ((1, 2), (5, 3), (0, 9))]
    robust = Averaging(centre=RULES["trimmed-mean"](trim=0).centre).pool(parts)
    assert robust.variance == pytest.approx(Averaging().pool(parts).variance)


def test_a_median_takes_the_same_memory_whatever_the_cohort(tmp_path):
    values = np.random.default_rng(0).random(1 << 21, np.float32)
    blobs = Blobs(tmp_path)
    blobs.publish([staged := blobs.stage({"delta/w": values})])

    def peak(clients):
        each = [Update(blobs.open(staged.digest), 1)] * clients
        tracemalloc.start()
        found = Updates(each, Averaging(centre=RULES["median"]().centre)).change("w")
        most = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        np.testing.assert_array_equal(found, values)
        return most

    assert peak(24) < 1.2 * peak(3)


def test_muon_at_a_vector_is_nesterovs_momentum_as_pytorch_has_it():
    """PyTorch's parameter is the point that clients train from."""
    rule, weight = RULES["muon"](), nn.Parameter(torch.zeros(1))
    optimiser = torch.optim.SGD([weight], 1, rule.momentum, nesterov=True)
    weights = {"w": np.zeros(1, np.float32)}
    state = rule.init(weights)
    for change in (1, -0.5, 2, 0):
        weight.grad = torch.tensor([-change], dtype=torch.float32)
        optimiser.step()
        weights, state = rule.apply(weights, state, updates(rule, change))
        assert rule.broadcast(weights, state)["w"] == pytest.approx(weight.item())


@pytest.mark.parametrize("staleness", [0, 1, 2, 3, 5])
@pytest.mark.parametrize("shape", [(1,), (2, 40), (16, 16)])
def test_muon_settles_where_clients_train_to_the_end(shape, staleness):
    """Each change leads all the way to the goal, so any longer step overshoots it."""
    rule, weights = RULES["muon"](), {"w": np.random.default_rng(0).normal(size=shape)}
    state = rule.init(weights)
    sent = [weights["w"]] * (staleness + 1)
    for _ in range(400):
        update = Update({"delta/w": -sent[-1 - staleness]}, 1, staleness, tempered=True)
        weights, state = rule.apply(weights, state, Updates([update], Averaging()))
        sent.append(rule.broadcast(weights, state)["w"])
    assert np.abs(weights["w"]).max() < 1e-3
