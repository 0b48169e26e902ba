"""The interface that every kind of data gives the trainer."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

import numpy as np

from fedkeel.batch import Batch
from fedkeel.settings.training import Training
from fedkeel.tensors.bundles import Array


class Data(ABC):
    """The samples of one split, in a fixed order."""

    notes: Sequence[str] = ()  # On what the reader passed over. Only the training split has any.

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def labels(self) -> Array | None:
        """Returns each sample's class number, or None if the targets are not class numbers."""

    @abstractmethod
    def subset(self, indices: Array) -> Self: ...

    @abstractmethod
    def joined(self, others: Sequence[Self]) -> Self:
        """Returns these samples followed by those of `others`, which are of the same kind."""

    @abstractmethod
    def batches(
        self, order: Array, size: int, random: np.random.Generator | None
    ) -> Iterator[Batch]:
        """Yields the samples that `order` indexes, in batches of up to `size`, on the CPU.

        If `random` is given, images are augmented with it.
        """

    def sample(self, index: int, random: np.random.Generator | None) -> Any:
        """Returns one sample, as a PyTorch Dataset would."""
        batch = next(self.batches(np.array([index]), 1, random))
        return batch.inputs[0], batch.target[0].item()

    def size_of(self, batch: Batch) -> int:
        """Returns how many samples one of these batches holds."""
        return len(batch.target)

    @abstractmethod
    def fingerprint(self) -> object:
        """Returns a value that changes with the samples, as far as that is cheap to tell."""

    @abstractmethod
    def write(self, folder: Path, split: str) -> None:
        """Stores the samples in a data folder, so that they are read back in the same order."""

    def checked(self) -> Self:
        """Returns this data without the samples that cannot be read."""
        return self

    def training(self, training: Training, random: np.random.Generator) -> Iterator[Batch]:
        """Yields one task's batches. Each epoch is shuffled, and its remainder is dropped."""
        size = training.batch_size

        def epoch() -> Iterator[Batch]:
            order = random.permutation(len(self))
            # Fewer samples than one batch are repeated to fill it, so that every norm can train.
            batch_count = max(len(order) // size, 1)
            return self.batches(np.resize(order, batch_count * size), size, random)

        # A number of steps takes as many epochs as it needs.
        epochs = itertools.count() if training.steps else range(training.epochs or 1)
        batches = (batch for _ in epochs for batch in epoch())
        return itertools.islice(batches, self.batch_count(training))

    def batch_count(self, training: Training) -> int:
        """Returns how many batches `training` yields."""
        if training.steps:
            return training.steps * training.accumulate
        return (training.epochs or 1) * max(len(self) // training.batch_size, 1)


class Splits(NamedTuple):
    train: Data
    test: Data
    validation: Data

    @property
    def notes(self) -> Sequence[str]:
        """A few lines on the files, sheets and columns at this place that are not used."""
        return self.train.notes

    def checked(self) -> "Splits":
        return Splits(*(split.checked() for split in self))
