"""Marking the pixels of a disc in a noisy picture, with a loss, optimiser and metric of its own.

    python examples/segmentation/app.py scans    # writes made-up pictures
    fedkeel run examples/segmentation/federation.toml --set simulation.data=scans --out runs/scans

Each .npz file holds an image and its mask.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils.data import Dataset

import fedkeel


class Scans(Dataset):
    """Read from disk one at a time, so they need not fit in memory."""

    def __init__(self, folder: Path) -> None:
        self.files = sorted(folder.glob("*.npz"))

    def __len__(self) -> int:
        return len(self.files)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        with np.load(self.files[index]) as scan:
            return {"image": scan["image"][None], "mask": scan["mask"][None].astype(np.float32)}


def model(setup: fedkeel.Setup) -> nn.Module:
    layers: list[nn.Module] = []
    for before in (1, 8):
        layers += [nn.Conv2d(before, 8, 3, padding=1), nn.BatchNorm2d(8), nn.ReLU()]
    return nn.Sequential(*layers, nn.Conv2d(8, 1, 1))


def overlap(logits: Tensor, mask: Tensor) -> Tensor:
    """Intersection over union, for each picture."""
    guess, truth = logits.flatten(1) > 0, mask.flatten(1) > 0
    return (guess & truth).sum(1) / (guess | truth).sum(1).clamp(min=1)


app = fedkeel.App(
    model=model,
    data=lambda folder, setup: (Scans(folder / "train"), Scans(folder / "test")),
    loss=nn.functional.binary_cross_entropy_with_logits,
    optimiser=torch.optim.Adam,
    metrics={"iou": overlap},
)


def make_up(root: Path) -> None:
    random, grid = np.random.default_rng(0), np.indices((24, 24))
    for split, count in (("train", 150), ("test", 30)):
        (root / split).mkdir(parents=True)
        for index in range(count):
            centre = random.uniform(6, 18, (2, 1, 1))
            mask = np.hypot(*(grid - centre)) < random.uniform(3, 7)
            image = mask + random.normal(0, 0.7, mask.shape)
            np.savez(root / split / f"{index:03}.npz", image=image, mask=mask)


if __name__ == "__main__":
    make_up(Path(sys.argv[1]))
