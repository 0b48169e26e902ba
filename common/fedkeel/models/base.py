"""What a built-in model is built from."""

from collections.abc import Sized
from typing import Protocol


class ModelSettings(Protocol):
    """The part of the [model] table that decides a built-in model's shape."""

    stem: str
    label_mean: float | None
    label_std: float | None

    @property
    def outputs(self) -> int:
        """How many values the model gives for a sample."""

    @property
    def is_regression(self) -> bool:
        """Whether the target is a measurement, and not a class."""

    @property
    def inputs(self) -> Sized:
        """The numbers that a row of a table becomes."""
