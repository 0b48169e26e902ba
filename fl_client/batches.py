"""Batches for a model: ordered, augmented and normalised."""

import itertools
from collections.abc import Iterator

import numpy as np
import torch
from numpy.lib.stride_tricks import sliding_window_view
from torch import Tensor

from fedkeel.config import Recipe
from fedkeel.tensors import Array
from fl_client.images import Images

Batch = tuple[Tensor, Tensor]

_BLOCK_PIXELS = 1 << 18  # Tiny batches are prepared many at a time, up to this many pixels.


class Batches:
    def __init__(self, recipe: Recipe, device: torch.device) -> None:
        self._training = recipe.training
        self._device = device
        self._mean = torch.tensor(recipe.model.mean, device=device).view(3, 1, 1)
        self._std = torch.tensor(recipe.model.std, device=device).view(3, 1, 1)

    def training(self, images: Images, random: np.random.Generator) -> Iterator[Batch]:
        """One task's batches: shuffled each epoch, with the remainder dropped."""
        size, steps = self._training.batch_size, self._training.steps

        def epoch() -> Iterator[Batch]:
            order = random.permutation(len(images))
            # Less than one batch is repeated to fill one, which every norm can train on.
            order = np.resize(order, max(len(order) // size, 1) * size)
            return self.of(images, order, size, random)

        epochs = itertools.count() if steps else range(self._training.epochs or 1)
        return itertools.islice((batch for _ in epochs for batch in epoch()), steps)

    def of(
        self, images: Images, order: Array, size: int, random: np.random.Generator | None
    ) -> Iterator[Batch]:
        """These samples in batches of up to `size`; with `random`, augmented."""
        block = size * max(_BLOCK_PIXELS // (size * images.pixels.shape[1] ** 2), 1)
        for start in range(0, len(order), block):
            chosen = order[start : start + block]
            pixels = images.pixels[chosen]
            if random:
                pixels = self._augment(pixels, random)
            inputs = torch.from_numpy(pixels).to(self._device).permute(0, 3, 1, 2).contiguous()
            inputs = (inputs / 255 - self._mean) / self._std
            labels = torch.from_numpy(images.labels[chosen]).to(self._device)
            yield from zip(inputs.split(size), labels.split(size), strict=True)

    def _augment(self, pixels: Array, random: np.random.Generator) -> Array:
        count, side, pad = len(pixels), pixels.shape[1], self._training.crop
        if pad:
            padded = np.pad(pixels, ((0, 0), (pad, pad), (pad, pad), (0, 0)))
            crops = sliding_window_view(padded, (side, side, 3), axis=(1, 2, 3))
            top, left = random.integers(2 * pad + 1, size=(2, count))
            pixels = crops[np.arange(count), top, left, 0]
        if self._training.flip:
            flipped = random.random(count) < 0.5
            pixels[flipped] = pixels[flipped, :, ::-1]
        return pixels
