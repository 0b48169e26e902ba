"""`fedkeel export`: a safetensors file that stock PyTorch layers load."""

import json
from pathlib import Path
from typing import NamedTuple

from safetensors.numpy import save

from fedkeel.blobs import Blobs, DamagedBlob
from fedkeel.config import Config
from fedkeel.disk import make_folder, replace_file
from fedkeel.errors import UserError
from fedkeel.tensors import Array
from fl_lab.history import open_ledger, state_folder
from fl_server.core.records import Version
from fl_server.ledger import BLOBS, Ledger

FORMAT = 1


class Export(NamedTuple):
    version: Version
    passed_over: DamagedBlob | None  # Why a newer version was not taken.


def export(folder: Path, out: Path) -> Export:
    """Write the newest version that has its serving statistics."""
    if out.suffix.lower() != ".safetensors" or out.is_dir():
        raise UserError(
            f"--out {out} is not the name of a .safetensors file; try model.safetensors"
        )
    blobs = Blobs(state_folder(folder) / BLOBS)
    while True:
        with open_ledger(folder) as ledger:
            config = Config.model_validate(ledger.settings())
            versions = _servable(ledger)
        if not versions:
            raise UserError(f"{folder} has no trained model with its statistics yet; let it run on")
        damage = None
        for version in reversed(versions):
            try:
                content = _content(config, version, _read(blobs, version))
            except DamagedBlob as error:
                damage = damage or error
                continue
            make_folder(out.absolute().parent)
            replace_file(out, content)
            return Export(version, damage)
        # A running server collects old versions, perhaps faster than they were read.
        with open_ledger(folder) as ledger:
            if damage and _servable(ledger)[-1].number == versions[-1].number:
                raise damage


def _servable(ledger: Ledger) -> list[Version]:
    return [version for version in ledger.versions() if version.serving is not None]


def _read(blobs: Blobs, version: Version) -> dict[str, Array]:
    served: dict[str, Array] = {}
    for digest in filter(None, (version.weights, version.serving)):
        try:
            served.update(blobs.open(digest))
        except FileNotFoundError:
            raise DamagedBlob(blobs.folder / digest) from None
    return served


def _content(config: Config, version: Version, served: dict[str, Array]) -> bytes:
    stock, beside = config.norm.to_stock(served)
    model = config.model
    about = {
        "format": FORMAT,
        "model": model.name,
        "norm": config.method.norm,
        "classes": model.classes,
        "preprocessing": {"image_size": model.image_size, "mean": model.mean, "std": model.std},
        "round": version.number,
        "weights": version.weights,
        "accuracy": version.accuracy,
        # Not among the tensors, or a strict load into the stock model would fail.
        "statistics": {name: array.tolist() for name, array in beside.items()},
    }
    return save(stock, metadata={"format": "pt", "fedkeel": json.dumps(about)})
