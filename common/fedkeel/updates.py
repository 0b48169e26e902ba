"""A round's updates, as methods see them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from fedkeel.manifest import Channel
from fedkeel.tensors import Array, Arrays


class Update(NamedTuple):
    arrays: Arrays
    weight: float  # Its client's samples, capped.
    staleness: int = 0
    shrink: float = 1.0  # Brings the change within the limit on an update's norm.


class Updates:
    """Weighted means over updates, which are read one tensor at a time.

    Sums run in the order given and in float64, so that they do not depend on arrival order.
    """

    def __init__(self, updates: Sequence[Update]) -> None:
        self._updates = updates
        # The total is undiscounted, or the discount would cancel.
        total = sum(update.weight for update in updates)
        self._parts = [u.weight / total / (1 + u.staleness) ** 0.5 for u in updates]

    @property
    def mass(self) -> float:
        """The sum of the mean's coefficients: 1, less the discounts for staleness."""
        return min(sum(self._parts), 1.0)

    def mean(self, channel: Channel, tensor: str) -> Array:
        total: Array = np.zeros(())
        for update, part in zip(self._updates, self._parts, strict=True):
            factor = part * update.shrink if channel.relative else part
            total = total + np.multiply(update.arrays[channel.key(tensor)], factor, dtype=float)
        return total
