"""Rebuild the demo's Fashion-MNIST sample from the published files.

    python scripts/make_sample.py /usr/share/datasets/fashion-mnist

That folder comes with Debian's dataset-fashion-mnist. The sample is the first images of each class.
"""

import gzip
import sys
from pathlib import Path

import numpy as np

PER_CLASS = {"train": ("train", 600), "test": ("t10k", 200)}
TARGET = Path(__file__).parents[1] / "fl_lab" / "sample" / "fashion-mnist.npz"


def read_idx(path: Path, header: int) -> np.ndarray:
    return np.frombuffer(gzip.decompress(path.read_bytes()), np.uint8, offset=header)


def main(source: Path) -> None:
    splits = {}
    for split, (prefix, count) in PER_CLASS.items():
        images = read_idx(source / f"{prefix}-images-idx3-ubyte.gz", 16).reshape(-1, 28, 28)
        labels = read_idx(source / f"{prefix}-labels-idx1-ubyte.gz", 8)
        splits[split] = np.stack([images[labels == label][:count] for label in range(10)])
    np.savez_compressed(TARGET, **splits)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
