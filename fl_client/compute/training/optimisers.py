"""Makes a task's optimiser: the app's own, or the one that the settings name."""

import inspect
from collections.abc import Callable, Mapping
from fnmatch import fnmatchcase
from typing import Any

import torch
from torch import nn

from fedkeel.app import App, Task
from fedkeel.errors import UserError
from fedkeel.methods.training import Stepper
from fedkeel.settings.training import Training
from fl_client.compute.training.compiled import RecordableSgd
from fl_client.compute.training.sgd import Sgd


class Optimisers:
    """Makes optimisers for one model."""

    def __init__(self, training: Training, app: App, model: nn.Module) -> None:
        self._training = training
        self._own = app.optimiser
        self._rates = _rates(model, training.rates)

    def make(self, parameters: list[nn.Parameter], task: Task, compiled: bool) -> Stepper:
        training, lr = self._training, task.lr
        rates = [lr * self._rates.get(parameter, 1) for parameter in parameters]
        if not self._own and training.optimiser == "sgd":
            kind = RecordableSgd if compiled else Sgd
            return kind(parameters, rates, training.momentum, training.weight_decay)
        given: Any = parameters
        if training.rates:
            groups: dict[float, list[nn.Parameter]] = {}
            for parameter, rate in zip(parameters, rates, strict=True):
                groups.setdefault(rate, []).append(parameter)
            given = [{"params": group, "lr": rate} for rate, group in groups.items()]
        if not self._own:
            return torch.optim.AdamW(given, lr, weight_decay=training.weight_decay)
        return self._own(given, lr, **({"task": task} if _takes_task(self._own) else {}))


def _takes_task(function: Callable[..., Any]) -> bool:
    """Returns whether a function has an argument called `task`, after its first two."""
    return "task" in [*inspect.signature(function).parameters][2:]


def _rates(model: nn.Module, patterns: Mapping[str, float]) -> dict[nn.Parameter, float]:
    """Returns the multiple of the rate for each parameter that a pattern matches."""
    named = [(n, p) for n, p in model.named_parameters(remove_duplicate=False) if p.requires_grad]
    rates: dict[nn.Parameter, float] = {}
    for pattern, rate in patterns.items():
        matched = [parameter for name, parameter in named if fnmatchcase(name, pattern)]
        decided = [parameter for parameter in matched if parameter not in rates]
        if not matched:
            raise UserError(
                f"the pattern {pattern!r} in training.rates matches no trained parameter; their "
                f"names run from {named[0][0]!r} to {named[-1][0]!r}"
            )
        if not decided and pattern != "*":
            raise UserError(
                f"the pattern {pattern!r} in training.rates never applies, since the first match "
                "wins; move it before the wider patterns"
            )
        rates |= dict.fromkeys(decided, rate)
    return rates
