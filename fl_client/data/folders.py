"""Finding the images in a data folder."""

import os
from collections.abc import Iterator
from pathlib import Path

from fedkeel.errors import UserError
from fedkeel.names import name_key
from fl_client.data.groups import Found, Group

EXTENSIONS = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_LAYOUT = "put images in train/<class>/ and perhaps test/<class>/, or in class folders"
_STRAYS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information")


def hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name in (*_STRAYS, "lost+found")


def subfolders(folder: Path) -> list[Path]:
    found = [path for path in folder.iterdir() if not hidden(path.name) and path.is_dir()]
    return sorted(found, key=lambda path: (name_key(path.name), path.name))


def files_below(folder: Path, extensions: tuple[str, ...] = ("",)) -> Iterator[str]:
    def stop(error: OSError) -> None:
        raise error

    for parent, folders, files in os.walk(folder, onerror=stop):
        folders[:] = [name for name in folders if not hidden(name)]
        for name in files:
            if not hidden(name) and name.lower().endswith(extensions):
                yield os.path.join(parent, name)


def images_below(folder: Path) -> list[str]:
    # The order decides the batches, so it must not hang on a name's case, form or extension.
    files = files_below(folder, EXTENSIONS)
    return sorted(files, key=lambda file: (name_key(os.path.splitext(file)[0]), file))


def class_folders(folder: Path | None) -> list[Group]:
    groups = []
    seen: dict[str, Path] = {}
    for child in subfolders(folder) if folder else ():
        if files := images_below(child):
            if (twin := seen.setdefault(name_key(child.name), child)) != child:
                raise UserError(f"{twin} and {child} are the same class; merge them")
            groups.append(Group(child.name, f"the class folder {child}", files))
    return groups


def check_exists(root: Path) -> None:
    if not root.exists():
        raise UserError(f"the data folder {root} does not exist; check the path")


def check_folder(root: Path) -> None:
    check_exists(root)
    if not root.is_dir():
        raise UserError(
            f"{root} is a file, not a data folder; if it is an archive, unpack it, "
            "and if it is a table, set model.label"
        )


def scan(root: Path) -> Found:
    children = subfolders(root)
    parts: dict[str, Path] = {}
    for child in children:
        key = name_key(child.name)
        if key in ("train", "test") and parts.setdefault(key, child) != child:
            raise UserError(f"{parts[key]} and {child} are the same split; merge them")
    found = Found(class_folders(parts.get("train")), class_folders(parts.get("test")))
    others = (child for child in children if child != parts.get("test"))
    if not found.train and any(any(files_below(child, EXTENSIONS)) for child in others):
        # Class folders, of which one may be called "train"; or images that a split would miss.
        if found.test or [parts.get("train")] == children:
            raise UserError(
                f"{root} has images outside train/<class>/ and test/<class>/; {_LAYOUT}"
            )
        found = Found(class_folders(root), [])
    if not (found.train or found.test):
        cure = "for a table, set model.label" if any(files_below(root, (".csv",))) else _LAYOUT
        raise UserError(f"the data folder {root} holds no images in class folders; {cure}")
    return found
