"""Adaptive server optimisers. As in the paper, they have no bias correction."""

import numpy as np
from pydantic import Field

from fedkeel.methods.base import About
from fedkeel.methods.rules.base import Rule
from fedkeel.methods.updates import Updates
from fedkeel.tensors.bundles import Array, Arrays
from fedkeel.tensors.manifest import Channel

_FIRST, _SECOND = Channel("m"), Channel("v")


class FedAdam(Rule):
    """Adam on the server, with the clients' average change as its gradient."""

    about = About(
        "Reddi and others, ICLR 2021", keeps="two moments the size of the model, on the server"
    )
    has_momentum = True
    needs_single_values = False

    eta: float = Field(default=0.01, gt=0, le=1000, description="The server's learning rate.")
    tau: float = Field(default=0.001, ge=1e-12, le=1000, description="Floors the divisor.")
    beta1: float = Field(default=0.9, ge=0, lt=1, description="Decay of the first moment.")
    beta2: float = Field(default=0.99, ge=0, lt=1, description="Decay of the second.")

    def second_moment(self, old: Array, square: Array) -> Array:
        """Returns the next second moment, given the square of this round's change."""
        return self.beta2 * old + (1 - self.beta2) * square

    def init(self, weights: Arrays) -> Arrays:
        return {
            channel.key(name): np.full(w.shape, value, np.float32)
            for name, w in weights.items()
            for channel, value in ((_FIRST, 0), (_SECOND, self.tau**2))
        }

    def apply(self, weights: Arrays, state: Arrays, updates: Updates) -> tuple[Arrays, Arrays]:
        moved, moments = {}, {}
        for name, w in weights.items():
            change, m, v = updates.change(name), _FIRST.key(name), _SECOND.key(name)
            moments[m] = self.beta1 * state[m] + (1 - self.beta1) * change
            moments[v] = self.second_moment(state[v], change**2)
            moved[name] = w + self.eta * moments[m] / (np.sqrt(moments[v]) + self.tau)
        return moved, moments


class FedYogi(FedAdam):
    """FedAdam, with a second moment that moves by bounded steps."""

    def second_moment(self, old: Array, square: Array) -> Array:
        moved: Array = old - (1 - self.beta2) * square * np.sign(old - square)
        return moved
