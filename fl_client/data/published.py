"""Data sets in the forms in which they are published. Each is known by its files."""

import os
import tempfile
from collections.abc import Callable, Iterator, Sequence
from gzip import BadGzipFile
from pathlib import Path
from typing import Any

import numpy as np

from fedkeel.errors import UserError
from fl_client.data import folders
from fl_client.data.groups import Found, Group, grouped

# What `fedkeel download` offers, with torchvision's name for each.
DOWNLOADS = {
    "cifar10": "CIFAR10",
    "cifar100": "CIFAR100",
    "mnist": "MNIST",
    "fashion-mnist": "FashionMNIST",
    "kmnist": "KMNIST",
    "svhn": "SVHN",
    "usps": "USPS",
}
_CIFARS = {"cifar-10-batches-py": "CIFAR10", "cifar-100-python": "CIFAR100"}
_DIGITS = [str(digit) for digit in range(10)]


def scan(root: Path) -> Found | None:
    readers: Sequence[Callable[[Path], Found | None]]
    readers = _cifar, _mnist, _digits, _tiny_imagenet, _domainnet
    try:
        return next(filter(None, (reader(root) for reader in readers)), None)
    except ModuleNotFoundError as error:
        raise UserError(f"reading {root} needs {error.name}; install it with pip") from None
    except (RuntimeError, ValueError, EOFError, BadGzipFile, AssertionError, LookupError) as error:
        raise UserError(f"{root} is damaged or incomplete ({error}); fetch it again") from None


def torchvision_splits(name: str, root: Path, download: bool = False) -> Iterator[Any]:
    """Torchvision checks the digest of each pickle before it loads it."""
    from torchvision import datasets

    for split in ("train", "test"):
        which = {"split": split} if name == "SVHN" else {"train": split == "train"}
        yield getattr(datasets, name)(root, download=download, **which)


def _groups(pixels: Any, targets: Any, classes: Sequence[str], root: Path) -> list[Group]:
    names = [name.replace("/", "-") for name in classes]  # A class must be able to name a folder.
    return grouped((names[target] for target in np.asarray(targets)), np.asarray(pixels), root)


def _cifar(root: Path) -> Found | None:
    for inner, name in _CIFARS.items():
        if (root / inner).is_dir() or root.resolve().name == inner:
            splits = torchvision_splits(name, root if (root / inner).is_dir() else root / "..")
            return Found(*(_groups(s.data, s.targets, s.classes, root) for s in splits))
    return None


def _mnist(root: Path) -> Found | None:
    """The four idx files, packed or not, here or where torchvision puts them."""
    stem = "train-images?idx3-ubyte*"
    places = {path.parent for up in ("", "raw/", "*MNIST/raw/") for path in root.glob(up + stem)}
    if len(places) > 1:
        raise UserError(f"{root} holds several data sets; name one, such as {min(places).parent}")
    if not places:
        return None
    from torchvision.datasets import KMNIST, FashionMNIST
    from torchvision.datasets.mnist import read_image_file, read_label_file
    from torchvision.datasets.utils import extract_archive

    (place,) = places
    whole = place.resolve()
    name = (whole.parent if whole.name == "raw" else whole).name.lower()
    classes = FashionMNIST.classes if "fashion" in name else _DIGITS
    classes = KMNIST.classes if "kmnist" in name else classes

    def unpacked(pattern: str, scratch: str) -> str:
        path = min((file for file in place.glob(pattern) if file.is_file()), default=None)
        if path is None:
            raise LookupError(f"no file is called {pattern}")
        if path.suffix != ".gz":
            return str(path)
        extract_archive(path, scratch)
        return str(Path(scratch, path.stem))

    with tempfile.TemporaryDirectory() as scratch:
        return Found(
            *(
                _groups(
                    read_image_file(unpacked(f"{split}-images?idx3-ubyte*", scratch)),
                    read_label_file(unpacked(f"{split}-labels?idx1-ubyte*", scratch)),
                    classes,
                    root,
                )
                for split in ("train", "t10k")
            )
        )


def _digits(root: Path) -> Found | None:
    if (root / "usps.bz2").is_file():
        splits = torchvision_splits("USPS", root)
        return Found(*(_groups(s.data, s.targets, _DIGITS, root) for s in splits))
    if (root / "train_32x32.mat").is_file():
        splits = torchvision_splits("SVHN", root)
        return Found(*(_groups(np.moveaxis(s.data, 1, 3), s.labels, _DIGITS, root) for s in splits))
    return None


def _lines(path: Path) -> list[str]:
    return [line.strip() for line in path.read_text("utf-8-sig").splitlines() if line.strip()]


def _tiny_imagenet(root: Path) -> Found | None:
    """Its test/ has no labels, so its validation images are the test set."""
    annotations = root / "val" / "val_annotations.txt"
    if not annotations.is_file():
        return None
    pairs = sorted(line.split()[:2] for line in _lines(annotations))
    files = (str(root / "val" / "images" / file) for file, _ in pairs)
    test = grouped((name for _, name in pairs), files, annotations)
    return Found(folders.class_folders(root / "train"), test)


def _domainnet(root: Path) -> Found | None:
    """Class folders, with lists beside them whose lines read `clipart/bee/1.jpg 29`."""
    root = Path(os.path.abspath(root))
    lists = [root.parent / f"{root.name}_{split}.txt" for split in ("train", "test")]
    if not all(path.is_file() for path in lists):
        return None

    def listed(path: Path) -> list[Group]:
        files = sorted(Path(line.rpartition(" ")[0]) for line in _lines(path))
        return grouped((f.parts[1] for f in files), (str(root.parent / f) for f in files), path)

    return Found(*map(listed, lists))
