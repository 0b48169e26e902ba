"""PyTorch's fused SGD step. Its Optimizer class would first spend seconds importing a compiler."""

import torch
from torch import nn
from torch.optim.sgd import sgd


class Sgd:
    def __init__(
        self, parameters: list[nn.Parameter], lr: float, momentum: float, weight_decay: float
    ) -> None:
        self._parameters = parameters
        self._velocities = [torch.zeros_like(p) if momentum else None for p in parameters]
        self._lr, self._momentum, self._weight_decay = lr, momentum, weight_decay

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        reached = [(i, p.grad) for i, p in enumerate(self._parameters) if p.grad is not None]
        sgd(
            [self._parameters[index] for index, _ in reached],
            [grad for _, grad in reached],
            [self._velocities[index] for index, _ in reached],
            fused=True,
            weight_decay=self._weight_decay,
            momentum=self._momentum,
            lr=self._lr,
            dampening=0,
            nesterov=False,
            maximize=False,
        )
