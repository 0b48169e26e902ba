"""Finding the images in a data folder."""

import os
from collections.abc import Iterator
from pathlib import Path

import structlog

from fedkeel.errors import UserError
from fedkeel.names import name_key
from fl_client.data.groups import Found, Group

log = structlog.get_logger()

EXTENSIONS = (".bmp", ".gif", ".jpeg", ".jpg", ".pgm", ".png", ".ppm", ".tif", ".tiff", ".webp")
_LAYOUT = "put images in train/<class>/ and perhaps test/<class>/, or in class folders"
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing"), "test"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
}
_STRAYS = ("__MACOSX", "__pycache__", "@eaDir", "$RECYCLE.BIN", "System Volume Information")


def hidden(name: str) -> bool:
    return name.startswith((".", "~$")) or name in (*_STRAYS, "lost+found")


def subfolders(folder: Path) -> list[Path]:
    found = [path for path in folder.iterdir() if not hidden(path.name) and path.is_dir()]
    return sorted(found, key=lambda path: (name_key(path.name), path.name))


def files_below(folder: Path, extensions: tuple[str, ...] = ("",)) -> Iterator[str]:
    def stop(error: OSError) -> None:
        raise error

    visited = set()  # Links are followed, and may lead in a circle.
    for parent, folders, files in os.walk(folder, onerror=stop, followlinks=True):
        if (real := os.path.realpath(parent)) in visited:
            folders.clear()
            continue
        visited.add(real)
        folders[:] = sorted(name for name in folders if not hidden(name))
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


def split_named(name: str) -> str | None:
    return _SPLITS.get(name_key(name))


def scan(root: Path) -> Found:
    children = subfolders(root)
    parts: dict[str, Path] = {}
    for child in children:
        if (key := split_named(child.name)) and parts.setdefault(key, child) != child:
            raise UserError(f"{parts[key]} and {child} are the same split; merge them")
    if "val" in parts and not class_folders(parts.get("test")):
        parts["test"] = parts["val"]
    found = Found(class_folders(parts.get("train")), class_folders(parts.get("test")))
    used = (parts.get("train"), parts.get("test") if found.test else None)
    for child in children if found.train else ():
        if child not in used and any(files_below(child, EXTENSIONS)):
            log.warning("images passed over, since they are in no split's classes", path=str(child))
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
