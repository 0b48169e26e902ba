"""`task.state` belongs to one client, and `batches.dataset` can feed a loader of the app's own."""

import copy

import numpy as np
import pytest
import torch
from torch.nn import functional
from torch.utils.data import DataLoader, WeightedRandomSampler

from fedkeel import App, UserError
from tests.support.in_process import InProcessRun, module, same, samples, small_cnn


def no_norm(setup=None):
    return small_cnn(norm=lambda width: torch.nn.Identity())


def step(model, optimiser, x, y):
    optimiser.zero_grad()
    functional.cross_entropy(model(x), y).backward()
    optimiser.step()


def test_each_client_goes_on_with_its_own_adam():
    def train(model, batches, task):
        optimiser = torch.optim.Adam(model.parameters(), 0.01)
        if task.state:
            optimiser.load_state_dict(task.state["adam"])
        for x, y in batches:
            step(model, optimiser, x, y)
        task.state.update(adam=optimiser.state_dict(), tasks=task.state.get("tasks", 0) + 1)
        return {"tasks": task.state["tasks"]}

    sites = [samples(8, 0), samples(8, 1, shift=1)]
    app = App(model=no_norm, train=train)
    run = InProcessRun((), sites, app=app, rounds=3, training={"batch_size": 8})
    run.trainers["c1"] = run.trainers["c0"]  # As in one process.
    local = [copy.deepcopy(module(run.first, no_norm)) for _ in sites]
    optimisers = [torch.optim.Adam(model.parameters(), 0.01) for model in local]
    for _ in range(3):
        for model, optimiser, site in zip(local, optimisers, sites, strict=True):
            step(model, optimiser, *site.tensors)
        one, other = (model.state_dict() for model in local)
        mean = {name: (one[name] + other[name]) / 2 for name in one}
        for model in local:
            model.load_state_dict(mean)
    same(run.run().model, mean)
    assert run.version.train_metrics == {"tasks": 3}


@pytest.mark.parametrize("value", [torch.nn.Linear(1, 1), [np.zeros(2)], {"f": print}])
def test_what_cannot_be_stored_is_named(value):
    app = App(model=no_norm, train=lambda _, __, task: task.state.update(fine=1, odd=value))
    with pytest.raises(UserError, match=r"task.state\['odd'\]"):
        InProcessRun(app=app).run()


@pytest.mark.parametrize(("training", "size"), [({}, 8), ({"epochs": 2}, 16), ({"steps": 3}, 12)])
def test_the_dataset_holds_the_samples_of_one_reading(training, size):
    data, seen = samples(10, 0), []

    def train(model, batches, task):
        labels = torch.tensor([y for _, y in batches.dataset])
        assert labels.tolist() == batches.dataset.targets
        sampler = WeightedRandomSampler(labels == labels[0], len(labels))
        seen.extend((x, y, labels[0]) for x, y in DataLoader(batches.dataset, 1, sampler=sampler))

    InProcessRun((), [data], app=App(model=no_norm, train=train), rounds=1, training=training).run()
    assert len(seen) == size
    for x, y, wanted in seen:
        (place,) = (data.tensors[0] == x).flatten(1).all(1).nonzero()
        assert y == data.tensors[1][place] == wanted
