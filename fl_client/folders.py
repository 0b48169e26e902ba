"""Finding the images in a data folder, and giving them the federation's labels."""

import os
import unicodedata
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from fedkeel.config import class_key
from fedkeel.errors import UserError, nearest

EXTENSIONS = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_LAYOUT = "put images in train/<class>/ and perhaps test/<class>/, or in class folders"

Split = dict[Path, list[str]]  # The image files of each class folder that has any.


class Sample(NamedTuple):
    path: str
    label: int


class DataFolder(NamedTuple):
    train: Split
    test: Split


def _hidden(name: str) -> bool:
    return name.startswith(".") or name in ("__MACOSX", "__pycache__", "@eaDir")


def subfolders(folder: Path) -> list[Path]:
    found = [path for path in folder.iterdir() if path.is_dir() and not _hidden(path.name)]
    return sorted(found, key=lambda path: (class_key(path.name), path.name))


def _images(folder: Path) -> Iterator[str]:
    def stop(error: OSError) -> None:
        raise error

    for parent, folders, files in os.walk(folder, onerror=stop):
        folders[:] = [name for name in folders if not _hidden(name)]
        for name in files:
            if not _hidden(name) and name.lower().endswith(EXTENSIONS):
                yield os.path.join(parent, name)


def _split(folder: Path | None) -> Split:
    split: Split = {}
    seen: dict[str, Path] = {}
    for child in subfolders(folder) if folder else ():
        # The order decides the batches, so it must not hang on a name's case, form or extension.
        files = sorted(_images(child), key=lambda f: (class_key(os.path.splitext(f)[0]), f))
        if files:
            if (twin := seen.setdefault(class_key(child.name), child)) != child:
                raise UserError(f"{twin} and {child} are the same class; merge them")
            split[child] = files
    return split


def check_folder(root: Path) -> None:
    if not root.exists():
        raise UserError(f"the data folder {root} does not exist; check the path")
    if not root.is_dir():
        raise UserError(f"{root} is a file, not a data folder; if it is an archive, unpack it")


def scan(root: Path) -> DataFolder:
    check_folder(root)
    children = subfolders(root)
    parts: dict[str, Path] = {}
    for child in children:
        key = class_key(child.name)
        if key in ("train", "test") and parts.setdefault(key, child) != child:
            raise UserError(f"{parts[key]} and {child} are the same split; merge them")
    found = DataFolder(_split(parts.get("train")), _split(parts.get("test")))
    if not found.train and any(any(_images(c)) for c in children if c != parts.get("test")):
        # Class folders, of which one may be called "train"; or images that a split would miss.
        if found.test or [parts.get("train")] == children:
            raise UserError(
                f"{root} has images outside train/<class>/ and test/<class>/; {_LAYOUT}"
            )
        found = DataFolder(_split(root), {})
    if not (found.train or found.test):
        raise UserError(f"the data folder {root} holds no images in class folders; {_LAYOUT}")
    return found


def class_names(splits: Sequence[Split]) -> list[str]:
    """The classes that these splits hold, in alphabetical order."""
    names = {class_key(folder.name): folder.name for split in splits for folder in split}
    return [unicodedata.normalize("NFC", names[key]) for key in sorted(names)]


def label(split: Split, classes: Sequence[str]) -> list[Sample]:
    """Labels are places in the federation's list, whichever classes this folder holds."""
    labels = {class_key(name): index for index, name in enumerate(classes)}
    samples = []
    for folder, files in split.items():
        index = labels.get(class_key(folder.name))
        if index is None:
            guess = nearest(folder.name, classes)
            known = ", ".join(classes[:20]) + (", ..." if len(classes) > 20 else "")
            cure = f"rename it to {guess!r}" if guess else "rename it to one of them"
            raise UserError(
                f"the class folder {folder} is not among the federation's classes ({known}); "
                f"{cure}, or move it away"
            )
        samples += [Sample(file, index) for file in files]
    return sorted(samples, key=lambda sample: sample.label)
