"""A student with a moving-average teacher trains as it does in plain PyTorch."""

import copy

import pytest
import torch
from torch import nn
from torch.nn import functional
from torch.optim.swa_utils import AveragedModel

from fedkeel import App
from tests.support.in_process import InProcessRun, module, same, samples, small_cnn

LR = 0.05


class Pair(nn.Module):
    def __init__(self, how):
        super().__init__()
        self.how, self.student = how, small_cnn()
        if how == "averaged":
            self.teacher = AveragedModel(self.student)
        elif how == "built apart":
            self.teacher = small_cnn().requires_grad_(False)
        else:
            self.teacher = copy.deepcopy(self.student).requires_grad_(False)

    def train(self, mode=True):
        super().train(mode)
        if self.how == "in eval mode":
            self.teacher.eval()
        return self

    def forward(self, x):
        return self.student(x)


def fit(pair, batches):
    optimiser = torch.optim.SGD(pair.student.parameters(), LR)
    for x, y in batches:
        with torch.no_grad():
            wanted = pair.teacher(x)  # In train mode, that moves the teacher's own statistics.
        output = pair(x)
        optimiser.zero_grad()
        (functional.cross_entropy(output, y) + functional.mse_loss(output, wanted)).backward()
        optimiser.step()
        with torch.no_grad():
            for kept, new in zip(pair.teacher.parameters(), pair.student.parameters(), strict=True):
                kept.lerp_(new, 0.3)
            if pair.how == "in eval mode":
                for name, buffer in pair.teacher.named_buffers():
                    buffer.copy_(pair.student.get_buffer(name))


@pytest.mark.parametrize("frozen", ["auto", "sent"])
@pytest.mark.parametrize("norm", ["hbn", "bn"])
@pytest.mark.parametrize("how", ["copied", "in eval mode", "built apart", "averaged"])
def test_two_rounds_are_those_of_plain_federated_averaging(how, norm, frozen):
    sites = [samples(8, 0), samples(8, 1, shift=1)]
    app = App(model=lambda setup: Pair(how), train=lambda pair, batches, task: fit(pair, batches))
    settings = {"training": {"batch_size": 8}, "frozen": frozen}
    run = InProcessRun({"norm": norm}, sites, app=app, **settings)
    plain = module(run.trainers["c0"].slot.first_weights().tensors, lambda: Pair(how)).train()
    for _ in range(2):
        local = [copy.deepcopy(plain) for _ in sites]
        for pair, site in zip(local, sites, strict=True):
            fit(pair, [site.tensors])
        one, other = (pair.state_dict() for pair in local)
        plain.load_state_dict({name: (one[name] + other[name]) / 2 for name in one})
    same(run.run().stock().state_dict(), plain.state_dict())


def blocks():
    def block():
        return nn.Sequential(nn.Conv2d(2, 2, 1), nn.BatchNorm2d(2))

    return nn.Sequential(block().requires_grad_(False), block(), small_cnn())


def distilling():
    pair = Pair("built apart")
    pair.teacher[1].running_mean.fill_(0.5)
    return pair


@pytest.mark.parametrize(("build", "hybrid"), [(blocks, 3), (distilling, 2)])
def test_a_frozen_block_or_a_pretrained_teacher_is_no_such_pair(build, hybrid):
    run = InProcessRun(model=lambda setup: build())
    assert len(run.manifest.layers) == hybrid
    assert not run.trainers["c0"].notes
