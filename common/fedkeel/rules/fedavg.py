"""Federated averaging (McMahan et al., 2017)."""

from fedkeel.manifest import DELTA
from fedkeel.rules.base import Rule
from fedkeel.tensors import Arrays
from fedkeel.updates import Updates


class FedAvg(Rule):
    def apply(self, weights: Arrays, state: Arrays, updates: Updates) -> tuple[Arrays, Arrays]:
        return {name: w + updates.mean(DELTA, name) for name, w in weights.items()}, state
