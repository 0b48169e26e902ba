"""Reads a data folder as a client would, and fetches published data sets."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import structlog

from fedkeel.app import App
from fedkeel.errors import UserError
from fedkeel.process.disk import new_folder
from fedkeel.settings.config import Config
from fl_client import data
from fl_client.data import folders, npz, published, tables, unused
from fl_client.data.base import Data as Data
from fl_client.data.base import Splits as Splits
from fl_client.data.decoding import ImageCache
from fl_client.data.images import Images

log = structlog.get_logger()


class Unlabelled(NamedTuple):
    data: Data
    names: list[str]  # For each sample: its file, its line, or its index in an array.


def read_labelled(root: Path, config: Config, app: App) -> Splits:
    """Returns the training and test samples at `root`."""
    found = data.read_to_score(root, config, app, ImageCache.for_model(config.model))
    for note in found.notes:
        log.warning("data passed over", what=note)
    return found


def read_unlabelled(root: Path, config: Config, app: App) -> Unlabelled:
    """Returns every image at any depth below `root`, or every row. No label is needed."""
    if config.model.is_table:
        return Unlabelled(*tables.unlabelled(root, config.model))
    folders.check_exists(root)
    image_cache = ImageCache.for_model(config.model)
    if arrays := npz.every_image(root):
        images = Images.of(
            list(arrays.values()), [0] * len(arrays), config, image_cache, app.transform
        )
        return Unlabelled(images, list(arrays))
    paths = folders.images_below(root) if root.is_dir() else [str(root)]
    if not paths:
        raise UserError(f"{root} holds no images; check the path")
    for note in unused.files_at(root, paths):
        log.warning("data passed over", what=note)
    images = Images.of(paths, [0] * len(paths), config, image_cache, app.transform).checked()
    return Unlabelled(images, [str(item) for item in images.items])


def client_folders(root: Path) -> list[Path]:
    """Returns the data folders in `root`, one for each client."""
    folders.check_folder(root)
    return folders.subfolders(root)


def files_beyond_fingerprint(root: Path, splits: Splits, app: App) -> Iterable[str]:
    """Returns the files whose content can change while the splits' fingerprints stay the same."""
    if app.data:  # An app may read any file.
        return sorted(folders.files_below(root)) if root.is_dir() else [str(root)]
    items = (item for split in splits if isinstance(split, Images) for item in split.items)
    return (item for item in items if isinstance(item, str))


def download(name: str, out: Path) -> None:
    """Fetches a published data set into a new or empty folder."""
    key = name.strip().lower().replace("_", "-").replace("cifar-", "cifar")
    kind = published.DOWNLOADS.get(key)
    if kind is None:
        raise UserError(f"{name!r} is not known; choose one of {', '.join(published.DOWNLOADS)}")
    with new_folder(out) as draft:
        try:
            list(published.torchvision_splits(kind, draft, download=True))
        except ModuleNotFoundError as error:
            raise UserError(f"reading {name} needs {error.name}; install it with pip") from None
        except (OSError, RuntimeError) as error:
            raise UserError(
                f"cannot download {name} ({' '.join(str(error).split())[:200]}); check the "
                "network, or fetch it elsewhere and give its folder as the data"
            ) from None
