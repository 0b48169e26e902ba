"""Federated averaging."""

from fedkeel.methods.base import About
from fedkeel.methods.rules.base import Rule
from fedkeel.methods.updates import Updates
from fedkeel.tensors.bundles import Arrays


class FedAvg(Rule):
    """Adds the clients' changes, averaged by their samples."""

    about = About("McMahan, Moore, Ramage, Hampson and Agüera y Arcas, AISTATS 2017")
    needs_single_values = False

    def apply(self, weights: Arrays, state: Arrays, updates: Updates) -> tuple[Arrays, Arrays]:
        return {name: w + updates.change(name) for name, w in weights.items()}, state
