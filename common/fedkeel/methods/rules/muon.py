"""Muon on the server: the round's mean change is orthogonalised, and clients look ahead."""

import math

import numpy as np
from pydantic import Field

from fedkeel.methods.base import About
from fedkeel.methods.rules.base import Rule
from fedkeel.methods.rules.orthogonal import orthogonalised
from fedkeel.methods.updates import Updates
from fedkeel.tensors.bundles import Array, Arrays

_SWINGING = 0.5  # The cosine from which nothing is evened. A network's is mostly within 0.2.


class Muon(Rule):
    """Evens out each matrix's mean change over its directions, and adds a Nesterov momentum."""

    about = About(
        "Jordan and others, 2024; the look-ahead is FedACG's",
        keeps="a momentum, on the server",
        approximation="Muon is an optimiser of single steps; its use on whole rounds is ours",
    )
    lr_scale = 0.5
    has_momentum = True
    needs_single_values = False

    momentum: float = Field(default=0.7, ge=0, lt=1, description="What a step keeps of the last.")
    reach: float = Field(
        default=2, ge=1, le=100, description="Most that a change grows in length as it is evened."
    )

    def init(self, weights: Arrays) -> Arrays:
        return {name: np.zeros_like(w) for name, w in weights.items()}

    def broadcast(self, weights: Arrays, state: Arrays) -> Arrays:
        return {name: w + self.momentum * state[name] for name, w in weights.items()}

    def apply(self, weights: Arrays, state: Arrays, updates: Updates) -> tuple[Arrays, Arrays]:
        # A full momentum makes a stream of stale updates swing ever more widely. A longer reach
        # makes up for some of the momentum that is dropped.
        kept = updates.tempering**2
        reach = self.reach / max(kept, 0.5)
        steps = {}
        for name in weights:
            change, last_step = updates.change(name), state[name]
            if change.ndim > 1 and (share := _share_to_even(change, last_step, kept < 1)):
                change = share * orthogonalised(change, reach) + (1 - share) * change
            steps[name] = self.momentum * last_step + change
        moved = {name: w + steps[name] for name, w in weights.items()}
        return moved, steps if kept == 1 else {name: kept * step for name, step in steps.items()}


def _share_to_even(change: Array, last_step: Array, is_stale: bool) -> float:
    """Returns how much of a change to orthogonalise: none, if its tensor swings about its goal.

    Evening suits a network, whose weak directions have far to go. Its change is then at about a
    right angle to the last step. In a simple model that clients train to the end, evening
    overshoots. The next change then points back or, if it is stale, on along the same swing.
    """
    along = _dot(change, last_step)
    if not (along < 0 or (is_stale and along > 0)):
        return 1
    cosine = along / math.sqrt(_dot(change, change) * _dot(last_step, last_step))
    return max(1 - (cosine / _SWINGING) ** 2, 0)


def _dot(first: Array, second: Array) -> float:
    return float(np.multiply(first, second, dtype=float).sum())
