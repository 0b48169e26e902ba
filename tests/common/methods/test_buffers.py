"""Buffers that training changes, buffers that it leaves, and batch norm held in eval mode."""

import numpy as np
import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset

from fedkeel import App, UserError
from fedkeel.methods import buffers
from fedkeel.methods.updates import Averaging, Update, Updates
from fedkeel.tensors.bundles import Spec
from fedkeel.tensors.manifest import Entry, Manifest, Role
from tests.support.in_process import InProcessRun, samples, small_cnn

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning", "ignore::DeprecationWarning")


def points(count, seed):
    x = torch.randn(count, 10, generator=torch.Generator().manual_seed(seed))
    y = torch.arange(count) % 5
    x[torch.arange(count), y] += 3
    return TensorDataset(2 * x + 3, y)


class Codebook(nn.Module):
    """Vector quantisation whose codes follow a moving average, through `.data` as is usual."""

    def __init__(self):
        super().__init__()
        self.register_buffer("codes", torch.zeros(24, 10))
        self.register_buffer("sizes", torch.ones(24))
        self.register_buffer("sums", torch.randn(24, 10) + 3)
        self.codes.copy_(self.sums)

    def forward(self, x):
        nearest = functional.one_hot(torch.cdist(x, self.codes).argmin(1), 24).float()
        if self.training:
            self.sizes.data.lerp_(nearest.sum(0), 0.05)
            self.sums.data.lerp_(nearest.T @ x, 0.05)
            self.codes = self.sums / self.sizes[:, None]
        return nearest @ self.codes - 3


def spectral(wrap):
    hidden = wrap(nn.Linear(10, 32)), nn.ReLU(), wrap(nn.Linear(32, 32)), nn.ReLU()
    return nn.Sequential(*hidden, nn.Linear(32, 5))


def instance_norm():
    norm = nn.InstanceNorm1d(1, track_running_stats=True)
    return nn.Sequential(nn.Unflatten(1, (1, 10)), norm, nn.Flatten(), nn.Linear(10, 5))


def quantised():
    from torch.ao import quantization

    model = nn.Sequential(quantization.QuantStub(), nn.Linear(10, 16), nn.ReLU(), nn.Linear(16, 5))
    model.qconfig = quantization.get_default_qat_qconfig("x86")
    return quantization.prepare_qat(model)


CHANGING = {
    "spectral": lambda: spectral(nn.utils.spectral_norm),
    "parametrized": lambda: spectral(nn.utils.parametrizations.spectral_norm),
    "instance": instance_norm,
    "codebook": lambda: nn.Sequential(Codebook(), nn.Linear(10, 5)),
    "quantised": quantised,
}
TRAINING = {"batch_size": 8, "lr": 0.005}


def federated(build, method=(), **settings):
    datasets = [points(200, 1), points(120, 2)]
    return InProcessRun(
        method, datasets, lambda setup: build(), rounds=6, training=TRAINING, **settings
    ).run()


@torch.no_grad()
def accuracy(model):
    x, y = points(1000, 3).tensors
    return float((model.eval()(x).argmax(1) == y).float().mean())


@pytest.mark.parametrize("kind", CHANGING)
def test_the_served_model_is_as_good_as_one_trained_in_one_place(kind):
    federation = federated(CHANGING[kind])
    torch.manual_seed(0)
    central = CHANGING[kind]()
    central.load_state_dict({name: torch.tensor(a) for name, a in federation.first.items()})
    optimiser = torch.optim.SGD(central.parameters(), 0.005, 0.9)
    for _ in range(6):
        for x, y in DataLoader(points(200, 1) + points(120, 2), 16, shuffle=True):
            optimiser.zero_grad()
            functional.cross_entropy(central(x), y).backward()
            optimiser.step()
    assert accuracy(central) > 0.6
    assert accuracy(federation.stock()) > accuracy(central) - 0.04
    constants = federation.blobs[federation.version.constants]
    assert any(
        not np.array_equal(federation.model[name], first) for name, first in constants.items()
    )


@pytest.mark.parametrize("settings", [{}, {"evaluation": {"average": 0.9}}])
@pytest.mark.parametrize("objective", ["plain", "moon"])
@pytest.mark.parametrize("kind", ["spectral", "parametrized"])
def test_served_spectral_layers_have_a_norm_of_one(kind, objective, settings):
    model = federated(CHANGING[kind], {"objective": objective}, **settings).stock()
    accuracy(model)
    for layer in (model[0], model[2]):
        assert torch.linalg.matrix_norm(layer.weight, 2).item() == pytest.approx(1, abs=0.01)


def test_a_transposed_convolution_is_normalised_along_its_own_axis():
    def build(setup):
        layer = nn.utils.spectral_norm(nn.ConvTranspose2d(2, 2, 3))
        return nn.Sequential(layer, nn.Flatten(), nn.Linear(128, 3))

    model = InProcessRun(model=build).run().stock()
    model(torch.zeros(1, 2, 6, 6))
    matrix = model[0].weight.transpose(0, 1).flatten(1)
    assert torch.linalg.matrix_norm(matrix, 2).item() == pytest.approx(1, abs=0.01)


def merged(channel, old, *sent, staleness=0):
    manifest = Manifest({"b": Entry(Spec.of("b", old), Role.CONSTANT)}, {})
    each = [Update({channel.key("b"): np.array(v, old.dtype)}, w, staleness) for v, w in sent]
    return buffers.merge({"b": old}, manifest, Updates([*each, Update({}, 99)], Averaging()))["b"]


def test_each_kind_of_buffer_combines_in_its_own_way():
    zeros, unseen = np.zeros(2, np.float32), np.full(2, np.inf, np.float32)
    assert merged(buffers.MEAN, zeros, ([4, 0], 3), ([0, 8], 1)).tolist() == [3, 2]
    assert merged(buffers.MEAN, zeros, ([4, 4], 1), staleness=3).tolist() == [2, 2]
    assert merged(buffers.MIN, unseen, ([4, np.inf], 3), ([1, np.inf], 1)).tolist() == [1, np.inf]
    assert merged(buffers.MAX, zeros, ([4, 0], 3), ([1, 8], 1)).tolist() == [4, 8]
    assert merged(buffers.MEAN, zeros, ([np.nan, 2], 1), ([np.inf, 4], 1)).tolist() == [0, 3]
    assert merged(buffers.MEAN, np.array(10), (20, 1), (40, 2)) == 40, "it may be an index"
    assert merged(buffers.WHOLE, zeros, ([4, 0], 3), ([0, 8], 1)).tolist() == [4, 0]
    assert merged(buffers.MEAN, np.arange(3), ([2, 0, 1], 2), ([1, 2, 0], 1)).tolist() == [2, 0, 1]
    assert merged(buffers.MEAN, np.array(False), (True, 1), (True, 1))


FIXED = {
    "mask": torch.full((3, 3), -torch.inf).triu(1),
    "filler": torch.full((2,), torch.finfo(torch.float32).min),
    "unknown": torch.tensor(torch.nan),
    "places": torch.arange(4).expand(3, 4),
    "hashes": torch.tensor([2**62]),
    "short": torch.ones(2, dtype=torch.int16),
    "phases": torch.ones(2, dtype=torch.complex64),
    "rough": torch.ones(2, dtype=torch.bfloat16),
    "empty": torch.zeros(0),
}


@pytest.mark.parametrize("method", [{}, {"objective": "moon"}, {"objective": "fedsam"}])
def test_a_buffer_that_never_changes_may_hold_anything_and_travels_once(method):
    def build(setup):
        model = small_cnn()
        for name, tensor in FIXED.items():
            model.register_buffer(name, tensor)
        return model

    federation = InProcessRun(method, model=build, evaluation={"average": 0.5}).run()
    assert (
        federation.version.weights
        == InProcessRun(method, evaluation={"average": 0.5}).run().version.weights
    )
    exported = {name: federation.stock().get_buffer(name) for name in FIXED}
    torch.testing.assert_close(exported, FIXED, rtol=0, atol=0, equal_nan=True)


class Counting(nn.Module):
    def __init__(self, persistent=False, grows=False):
        super().__init__()
        self.grows = grows
        self.register_buffer("seen", torch.zeros(1), persistent)

    def forward(self, x):
        self.seen = torch.cat([self.seen, self.seen]) if self.grows else self.seen + 1
        return x + self.seen[0]


def test_a_buffer_outside_the_state_dict_stays_with_its_client():
    federation = InProcessRun(model=lambda setup: nn.Sequential(Counting(), small_cnn())).run()
    slot = federation.trainers["c0"].slot
    assert slot.changed_unstored() == ["0.seen"]
    slot.load(federation.model, {})
    assert slot.model[0].seen == 0
    # Two rounds, of two and of three batches.
    assert [own["unstored/0.seen"].item() for own in federation.personal.values()] == [4, 6]


def test_a_buffer_that_changes_its_shape_is_named():
    with pytest.raises(UserError, match=r"shape of the buffer '0\.seen'"):
        InProcessRun(model=lambda setup: nn.Sequential(Counting(True, True), small_cnn())).run()


class Ring(nn.Module):
    """MoCo's queue of unit vectors. Its pointer is written in place, or replaced."""

    def __init__(self, size, dtype):
        super().__init__()
        self.head = nn.Linear(10, 5)
        self.register_buffer("keys", functional.normalize(torch.randn(size, 10)))
        self.register_buffer("at", torch.zeros(1, dtype=dtype))

    def forward(self, x):
        if self.training:
            self.keys[(self.at.long() + torch.arange(len(x))) % len(self.keys)] = (
                functional.normalize(x)
            )
            self.at[0] = (self.at + len(x)) % len(self.keys)
        return self.head(x)


@pytest.mark.parametrize("dtype", [torch.int64, torch.float32])
@pytest.mark.parametrize("size", [24, 40], ids=["moved", "back where it was"])
def test_a_queue_and_its_pointer_come_whole_from_one_site(size, dtype):
    sites = [points(200, 1), points(120, 2)]
    run = InProcessRun(
        (), sites, lambda setup: Ring(size, dtype), rounds=1, training=TRAINING
    ).run()
    assert run.model["at"] == 200 % size
    largest = functional.normalize(sites[0].tensors[0])
    assert torch.cdist(torch.tensor(run.model["keys"]), largest).min(1).values.max() < 1e-2


class Holding(nn.Sequential):
    def __init__(self, how):
        super().__init__(*small_cnn())
        self.how = how
        self[1].running_mean.fill_(0.5)
        self[1].running_var.fill_(2)
        if how == "built so":
            self[1].eval()
        elif how == "patched":
            self[1].eval().train = lambda mode=True: None
        elif how == "no momentum":
            self[1].momentum = 0
        elif how == "not tracking":
            self[1].track_running_stats = False

    def train(self, mode=True):
        super().train(mode)
        if self.how == "by name" or (self.how == "by type" and isinstance(self[1], nn.BatchNorm2d)):
            self[1].eval()
        return self

    def forward(self, x):
        if self.how == "in forward":
            self[1].eval()
        return super().forward(x)


@pytest.mark.parametrize("norm", ["hbn", "bn", "fedbn", "fbn", "fedtan", "gn", "fixbn"])
@pytest.mark.parametrize(
    "how", ["by name", "by type", "built so", "patched", "no momentum", "not tracking"]
)
def test_batch_norm_that_the_model_holds_keeps_its_statistics_and_learns_its_scale(how, norm):
    stock = InProcessRun({"norm": norm}, model=lambda setup: Holding(how)).run().stock()
    assert stock[1].running_mean.tolist() == [0.5] * 4
    assert stock[1].running_var.tolist() == [2] * 4
    assert (stock[1].weight != 1).all()
    assert norm == "gn" or (stock[4].running_var != 1).all(), "the other layer is federated"


def test_a_held_layer_trains_as_in_plain_pytorch():
    def build(setup=None):
        return nn.Sequential(*[*Holding("built so")][:3], nn.Flatten(), nn.Linear(64, 3))

    data = samples(4, 0)
    federation = InProcessRun(
        datasets=[data], model=build, rounds=1, training={"lr": 0.1, "clip": 0.0}
    ).run()
    plain = build()
    plain.load_state_dict({name: torch.tensor(a) for name, a in federation.first.items()})
    functional.cross_entropy(plain(data.tensors[0]), data.tensors[1]).backward()
    torch.optim.SGD(plain.parameters(), 0.1).step()
    torch.testing.assert_close(federation.stock().state_dict(), plain.state_dict())


def test_a_model_that_comes_in_eval_mode_is_not_held_and_one_that_holds_in_forward_is_told():
    def pretrained(setup):
        return nn.Sequential(small_cnn().eval())

    assert len(InProcessRun(model=pretrained).manifest.layers) == 2
    with pytest.raises(UserError, match=r"batch norm '1' in eval mode"):
        InProcessRun(app=App(model=lambda setup: Holding("in forward"))).run()


class Counted(nn.Linear):
    """Moving averages whose ratio is a mean, beside a count of steps."""

    def __init__(self, counter):
        super().__init__(1, 3)
        self.register_buffer("embed_avg", torch.zeros(1))
        self.register_buffer("cluster_size", torch.full((1,), 0.5))
        self.register_buffer(counter, torch.zeros((), dtype=torch.long))
        self.counter = counter

    def forward(self, x):
        if self.training:
            getattr(self, self.counter).add_(1)
            self.embed_avg.lerp_(x.sum(0), 0.9)
            self.cluster_size.lerp_(x.new_tensor([len(x)]), 0.9)
        return super().forward(x)


@pytest.mark.parametrize(("counter", "mean"), [("steps", (3 * 1 + 1 * 5) / 4), ("position", 1)])
def test_a_layers_averages_stay_together_and_a_count_of_steps_does_not_hold_them(counter, mean):
    sites = [
        TensorDataset(torch.full((size, 1), value), torch.zeros(size, dtype=torch.long))
        for size, value in ((96, 1.0), (32, 5.0))
    ]
    model = InProcessRun((), sites, lambda setup: Counted(counter), rounds=1).run().model
    assert model["embed_avg"] / model["cluster_size"] == pytest.approx(mean, rel=1e-4)
    assert model[counter] == 24
