"""An export in memory, and the safetensors file that holds one. Neither needs torch."""

import json
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass
from itertools import chain, islice
from pathlib import Path
from typing import Any

import numpy as np
from safetensors import SafetensorError, safe_open
from safetensors.numpy import save

from fedkeel import spending
from fedkeel.app import App
from fedkeel.errors import UserError
from fedkeel.process.disk import check_format
from fedkeel.settings.config import Config, Recipe
from fedkeel.settings.config_file import validate
from fedkeel.settings.model import ENCODING_KEYS, HIGH_BYTE
from fedkeel.settings.schema import with_schema_of
from fedkeel.tensors.bundles import Array, Arrays, Layout, read_safetensors
from fedkeel.tensors.manifest import Manifest
from fedkeel.tensors.packing import unpacked
from fedkeel.trees import xgboost_json
from fedkeel.trees.forest import Forest, checked_forest

FORMAT = 3
LACKING = ("built", "local", "whole")  # Keys of the description, with digests of what is left out.
KEY = "fedkeel"
_SPENT = "spent"  # The key of the releases that went into a model, for runs that start from it.
SAFETENSORS, PROGRAM, ONNX, XGBOOST = SUFFIXES = ".safetensors", ".pt2", ".onnx", ".json"


def form_of(path: Path) -> str:
    """Returns the file's suffix, which must be that of one of the forms."""
    if path.suffix.lower() not in SUFFIXES or path.is_dir():
        raise UserError(
            f"{path} is not the name of a .safetensors, .pt2 or .onnx file, nor of a .json file "
            "for trees; try model.safetensors"
        )
    return path.suffix.lower()


def describe(config: Recipe) -> dict[str, Any]:
    """Returns what is needed to rebuild the model and prepare its inputs."""
    model, (mean, std) = config.model, config.model.scaling
    inputs: dict[str, Any]
    inputs = {"features": model.features} if model.is_table else {"image_size": model.image_size}
    inputs |= {key: getattr(model, key) for key in ENCODING_KEYS if getattr(model, key)}
    if (model.categories or model.missing) and not model.is_trees:
        inputs["inputs"] = [each.name for each in model.inputs]
    metrics = config.evaluation.metrics
    return {
        "format": FORMAT,
        "model": model.name,
        "norm": config.method.norm,
        "classes": model.classes,
        **({"task": model.task, "label": model.label} if model.is_regression else {}),
        "preprocessing": inputs | ({} if model.is_trees else {"mean": mean, "std": std}),
        "settings": {
            "seed": config.seed,
            "model": model.model_dump(mode="json", exclude={"weights", "frozen"}),
            "method": config.client_methods,
            **({"evaluation": {"metrics": metrics}} if metrics else {}),
        },
    }


def read_about(text: str | bytes | None, path: Path) -> dict[str, Any]:
    """Parses and checks the description that an export file carries, and gives today's format."""
    try:
        about = json.loads(text or "")
        is_older = about["format"] in range(1, FORMAT)
        if not is_older:
            check_format(about["format"], FORMAT, path)
        config = validate(about["settings"], str(path))
        if is_older and not config.model.is_table:  # With no range, it read only the high byte.
            about["settings"]["model"].setdefault("pixel_range", HIGH_BYTE)
        return dict(about, format=FORMAT)
    except (ValueError, KeyError, TypeError):
        raise not_an_export(path) from None


def ancestry_of(path: Path) -> spending.Ancestry | None:
    """Returns what a safetensors file's model has cost, or None if Fedkeel did not write the file.

    Nothing can show that another fleet's devices held other data, so every export counts.
    """
    if path.suffix.lower() == XGBOOST:
        return spending.read_ancestry(json.dumps(Export.read(path).about), _SPENT)
    with safe_open(path, "np") as file:
        about = (file.metadata() or {}).get(KEY)
    return None if about is None else spending.read_ancestry(about, _SPENT)


def about_of(path: Path) -> dict[str, Any] | None:
    """Returns the description in a file of first weights, if that is an export."""
    if path.suffix.lower() == XGBOOST:
        return Export.read(path).about
    try:
        with safe_open(path, "np") as file:
            about = (file.metadata() or {}).get(KEY, "")
    except (SafetensorError, OSError):
        return None
    return read_about(about, path) if '"settings"' in about else None


def with_schema_of_weights(config: Config) -> Config:
    """Has an export that is only scored, or whose trees are added to, read its data as it did."""
    file = Path(config.model.weights or "")
    is_wanted = file.is_file() and (config.model.is_trees or config.only_scores)
    about = about_of(file) if is_wanted else None
    return with_schema_of(config, config_of(about), str(file)) if about else config


def first_weights_file(
    tensors: Arrays, ancestry: spending.Ancestry | None
) -> tuple[int, Iterator[bytes | memoryview]]:
    """Returns the size and the pieces of a safetensors file that `ancestry_of` can read."""
    layout = Layout.of(tensors)
    listing = json.loads(layout.header[8:])
    if ancestry is not None:
        listing["__metadata__"] = {KEY: json.dumps({_SPENT: spending.to_plain(ancestry)})}
    text = json.dumps(listing).encode()
    text += b" " * (-len(text) % 8)
    header = len(text).to_bytes(8, "little") + text
    return len(header) + layout.size, chain([header], islice(layout.pieces(tensors), 1, None))


def without_epsilon(about: dict[str, Any]) -> None:
    """Takes back the privacy claim of a model that has since seen data with no noise."""
    if about.pop(_SPENT, None) or "epsilon" in about:
        about["epsilon"] = None


def not_an_export(path: Path) -> UserError:
    return UserError(f"{path} is damaged, or not one of Fedkeel's exports; run `fedkeel export`")


def check_app(about: dict[str, Any], app: App, *needed: str) -> None:
    """Raises a UserError if the app lacks a `needed` part that the model was trained with."""
    for part in needed:
        if part in about.get("app", ()) and not getattr(app, part):
            raise UserError(f"this model was trained with an app's own {part}; give that --app")


def config_of(about: dict[str, Any]) -> Config:
    return Config.model_validate(about["settings"])


@dataclass(frozen=True)
class Export:
    tensors: dict[str, Array]  # A state dict for stock layers.
    about: dict[str, Any]  # The description: settings, classes, preprocessing and score.

    @classmethod
    def read(cls, path: Path) -> "Export":
        path.stat()  # A missing file gets the system's own error.
        if path.suffix.lower() == XGBOOST:
            return cls._of_xgboost(path)
        try:
            tensors, metadata = read_safetensors(path)
        except (SafetensorError, KeyError):
            raise not_an_export(path) from None
        return cls(tensors, read_about(metadata.get(KEY), path))

    @classmethod
    def _of_xgboost(cls, path: Path) -> "Export":
        try:
            parsed = json.loads(path.read_bytes())
            about = read_about(xgboost_json.attributes_of(parsed).get(KEY), path)
            return cls(xgboost_json.read(parsed, config_of(about).model)._asdict(), about)
        except (LookupError, TypeError, ValueError, OverflowError, RecursionError):
            raise not_an_export(path) from None

    def to_xgboost(self) -> bytes:
        model = config_of(self.about).model
        return xgboost_json.written(self.forest, model, {KEY: json.dumps(self.about)})

    @property
    def forest(self) -> Forest:
        return checked_forest(self.tensors, config_of(self.about).model)

    @property
    def is_whole(self) -> bool:
        """Whether it holds every tensor. If not, the app's model gives the others."""
        return self.about.keys().isdisjoint(LACKING)

    @property
    def beside(self) -> dict[str, Array]:
        """The normalisation statistics that stock layers have no place for."""
        return {name: np.float32(v) for name, v in self.about.get("statistics", {}).items()}  # type: ignore[misc]

    def to_safetensors(self) -> bytes:
        tensors = {name: np.array(array, order="C") for name, array in self.tensors.items()}
        return save(tensors, metadata={"format": "pt", KEY: json.dumps(self.about)})


def stock_export(
    recipe: Recipe,
    manifest: Manifest,
    served: Arrays,
    owners: Mapping[str, Arrays],
    *,
    number: int,
    weights: str,
    accuracy: float | None = None,
    epsilon: float | None = None,
    ancestry: spending.Ancestry = spending.UNKNOWN_ANCESTRY,
    app_parts: Collection[str] = (),
    local: Arrays | None = None,
) -> Export:
    """Converts the tensors that version `number` is served with to those of stock PyTorch layers.

    `owners` has the personal tensors of each chosen client. Those of several are averaged.
    `weights` is the version's digest, and `local` holds the frozen tensors that never travel.
    `ancestry` has the releases behind `epsilon`.
    """
    tensors = dict(unpacked(served, manifest.entries))
    for name in manifest.entries:
        if any(name in own for own in owners.values()):
            values = [own[name] if name in own else tensors[name] for own in owners.values()]
            tensors[name] = np.mean(values, axis=0, dtype=float).astype(values[0].dtype)
    tensors |= {alias: tensors[name] for alias, name in manifest.aliases.items() if name in tensors}
    stock, statistics = recipe.norm.to_stock({**(local or {}), **tensors})
    about = describe(recipe) | {
        "round": number,
        "weights": weights,
        "clients": sorted(owners),
        "accuracy": accuracy,
        # Among the tensors, these would make a strict load into the stock model fail.
        "statistics": {name: array.tolist() for name, array in statistics.items()},
        "app": sorted(app_parts),
    }
    if level := recipe.privacy.level:
        level_of_all = spending.level_of(ancestry, level)
        about |= {"epsilon": epsilon, "delta": recipe.privacy.delta, "level": level_of_all}
    if epsilon is not None:
        about[_SPENT] = spending.to_plain({spending.ANYONE: spending.worst_of(ancestry)})
    if manifest.local and not local:
        about["local"] = manifest.local
    if built := {name: digest for name, digest in manifest.built.items() if name not in tensors}:
        built |= {alias: built[name] for alias, name in manifest.aliases.items() if name in built}
        about["built"] = built
    if "data" in app_parts:
        about["preprocessing"] = None
    return Export(recipe.objective.to_stock(stock, manifest), about)
