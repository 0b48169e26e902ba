"""What a rule may do. Its fields are its settings, under [method.<name>]."""

from abc import abstractmethod

from fedkeel.settings import Settings
from fedkeel.tensors import Arrays
from fedkeel.updates import Updates


class Rule(Settings):
    """Pure functions over the trained tensors. A rule never sees statistics.

    Its state commits with each model version.
    """

    def init(self, weights: Arrays) -> Arrays:
        """The first state."""
        return {}

    def broadcast(self, weights: Arrays, state: Arrays) -> Arrays:
        """The weights that clients train from."""
        return weights

    @abstractmethod
    def apply(self, weights: Arrays, state: Arrays, updates: Updates) -> tuple[Arrays, Arrays]:
        """The next weights and the next state."""
