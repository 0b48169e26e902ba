"""Federated averaging with momentum."""

import numpy as np
from pydantic import Field

from fedkeel.methods.base import About
from fedkeel.methods.rules.base import Rule
from fedkeel.methods.updates import Updates
from fedkeel.tensors.bundles import Arrays


class FedAvgM(Rule):
    """FedAvg, with momentum on the server."""

    about = About(
        "Hsu, Qi and Brown, arXiv 2019",
        keeps="a momentum, on the server",
        limits="steps grow up to 1 / (1 - momentum) times",
        approximation="the default momentum is not confirmed as the authors'",
    )
    lr_scale = 0.3
    has_momentum = True
    needs_single_values = False

    momentum: float = Field(default=0.9, ge=0, lt=1, description="What a step keeps of the last.")

    def init(self, weights: Arrays) -> Arrays:
        return {name: np.zeros_like(w) for name, w in weights.items()}

    def apply(self, weights: Arrays, state: Arrays, updates: Updates) -> tuple[Arrays, Arrays]:
        steps = {name: self.momentum * state[name] + updates.change(name) for name in weights}
        return {name: w + steps[name] for name, w in weights.items()}, steps
