"""Telling a machine's state from one second of vibration, across sites whose sensors differ.

    python examples/vibration/app.py sites    # writes made-up readings
    fedkeel run examples/vibration/federation.toml --set simulation.data=sites --out runs/vibration

Each site has train.csv and test.csv, with the columns state and t0 to t127.
"""

import sys
from pathlib import Path

import numpy as np
import torch
from torch import nn
from torch.utils.data import Dataset, TensorDataset

import fedkeel

COLUMNS = ["state", *(f"t{tick}" for tick in range(128))]


def model(setup: fedkeel.Setup) -> nn.Module:
    layers: list[nn.Module] = []
    for before in (1, 16):
        layers += [nn.Conv1d(before, 16, 9, stride=2), nn.BatchNorm1d(16), nn.ReLU()]
    head = nn.Linear(16, len(setup.classes))
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), head)


def data(folder: Path, setup: fedkeel.Setup) -> tuple[Dataset, Dataset]:
    def read(name: str) -> Dataset:
        table = torch.from_numpy(fedkeel.read_table(folder / name, COLUMNS))
        return TensorDataset(table[:, None, 1:], table[:, 0].long())

    return read("train.csv"), read("test.csv")


app = fedkeel.App(model=model, data=data)


def make_up(root: Path) -> None:
    random, time = np.random.default_rng(0), np.linspace(0, 2 * np.pi, 128)
    for site, gain in (("mill", 0.5), ("quarry", 1), ("wharf", 2)):
        (root / site).mkdir(parents=True)
        for name, count in (("train.csv", 120), ("test.csv", 60)):
            states, phases = random.integers(3, size=(count, 1)), random.uniform(0, 7, (count, 1))
            waves = np.sin((5 + 10 * states) * time + phases) + random.normal(0, 0.5, (count, 128))
            rows, header = np.hstack([states, gain * waves]), ",".join(COLUMNS)
            np.savetxt(root / site / name, rows, "%.3g", ",", header=header, comments="")


if __name__ == "__main__":
    make_up(Path(sys.argv[1]))
