"""Lists the folders, files and images at a place, without what other programs left there."""

import os
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from PIL import Image, ImageFile

from fedkeel.errors import UserError
from fedkeel.names import name_key

# Pillow only recognises an MPEG, and hands an EPS, which is a program, to Ghostscript.
_NOT_DECODED = ("EPS", "MPEG")
_SYSTEM_FOLDERS = (
    "__MACOSX",
    "__pycache__",
    "@eaDir",
    "$RECYCLE.BIN",
    "System Volume Information",
    "lost+found",
)


@cache
def image_formats() -> tuple[str, ...]:
    """Returns the formats that the installed Pillow, with any plug-in, decodes by itself."""
    Image.init()
    stubs = {kind.format for kind in ImageFile.StubImageFile.__subclasses__()}
    return tuple(name for name in Image.ID if name not in stubs and name not in _NOT_DECODED)


@cache
def image_extensions() -> tuple[str, ...]:
    formats = (*image_formats(), "MPO")  # JPEG's reader opens those.
    return tuple(
        ending for ending, name in Image.registered_extensions().items() if name in formats
    )


def hidden(name: str) -> bool:
    """Returns whether a file or folder is hidden, or was left by another program."""
    return name.startswith((".", "~$")) or name in _SYSTEM_FOLDERS


def subfolders(folder: Path) -> list[Path]:
    found = [path for path in folder.iterdir() if not hidden(path.name) and path.is_dir()]
    return sorted(found, key=lambda path: (name_key(path.name), path.name))


def files_below(folder: Path, extensions: tuple[str, ...] = ("",)) -> Iterator[str]:
    """Yields the files at any depth that have one of these extensions and are not hidden."""

    def reraise(error: OSError) -> None:
        raise error

    visited = set()  # Links are followed, and may lead in a circle.
    for parent, folders, files in os.walk(folder, onerror=reraise, followlinks=True):
        real = os.path.realpath(parent)
        if real in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not hidden(name))
        for name in files:
            if not hidden(name) and name.lower().endswith(extensions):
                yield os.path.join(parent, name)


def images_below(folder: Path) -> list[str]:
    return sorted(files_below(folder, image_extensions()), key=image_order)


def image_order(file: str) -> tuple[str, str]:
    # The order decides the batches, so it must not depend on a name's case, form or extension.
    return name_key(os.path.splitext(file)[0]), file


def has_images(folder: Path) -> bool:
    return any(files_below(folder, image_extensions()))


def check_exists(root: Path) -> None:
    if not root.exists():
        raise UserError(f"the data folder {root} does not exist; check the path")


def check_folder(root: Path) -> None:
    check_exists(root)
    if not root.is_dir():
        raise UserError(
            f"{root} is a file, not a data folder; if it is an archive, unpack it, "
            'and if it is a table, set model.label, with name = "mlp"'
        )
