"""Named groups of settings. If one changes, `earlier.py` keeps what stored runs had of it."""

from collections.abc import Mapping, Sequence
from typing import Any

from fedkeel.models import MODELS
from fedkeel.settings.choices import choose
from fedkeel.settings.model import APP, TASKS

_PLAIN_START = {"first_share": 0.5, "start_from_data": False}  # As in the HBN paper.
PRESETS: dict[str, dict[str, Any]] = {
    # The method of the HBN paper.
    "paper": {
        "method": {"rule": "fedavg", "fedwon-hbn": _PLAIN_START, "hbn": _PLAIN_START},
        "training": {"scale_lr": False},
    },
    # For long runs of a convolutional network on photographs. But see `preset_for`.
    "accurate": {
        "method": {"norm": "fedwon-hbn", "muon": {"momentum": 0.85}},
        "round": {"weighting": "uniform"},
        "training": {
            "lr": 0.003,
            "schedule": "cosine",
            "weight_decay": 0.0003,
            "label_smoothing": 0.2,
            "crop": 2,
            "flip": True,
        },
    },
    # For `round.in_flight`. A momentum on the server adds to the delay of stale updates, so this
    # has none.
    "asynchronous": {
        "method": {"norm": "fedwon-hbn", "rule": "fedavg"},
        "training": {"lr": 0.003, "flip": True},
        "evaluation": {"average": 0.7},
    },
}

# The defaults of a built-in model of images under Muon, each with the keys that call it off.
FOR_IMAGES: dict[str, tuple[Any, tuple[str, ...]]] = {
    "training.schedule": ("cosine", ("training.lr_decay",)),
    "training.crop": (2, ()),
    # A larger site takes more steps, so weighting it by its samples would count its size twice.
    "round.weighting": ("uniform", ("training.steps",)),
}

_CIFAR_10 = {
    *("airplane", "automobile", "bird", "cat", "deer"),
    *("dog", "frog", "horse", "ship", "truck"),
}
_SOME_OF_CIFAR_100 = {"aquarium_fish", "lawn_mower", "maple_tree", "pickup_truck", "sweet_pepper"}


def preset_for(name: str, model: Mapping[str, Any]) -> dict[str, Any]:
    """Returns a preset, without the parts of it that would harm a file's [model].

    Standardising changes what trained filters compute, so no preset does that to `model.weights`.
    """
    preset = PRESETS[name]
    if name == "asynchronous" and model.get("weights"):  # The rate goes with the norm.
        return preset | {"method": {"rule": "fedavg"}, "training": {"flip": True}}
    if name != "accurate":
        return preset
    built_in = MODELS.get(choose((*MODELS, APP), model["name"]))
    if built_in and built_in.tabular:
        return {}
    if model.get("weights"):
        return {"training": {"flip": True}}
    if model.get("task") and choose(TASKS, model["task"]) == "regression":
        return preset | {"training": preset["training"] | {"label_smoothing": 0}}
    return preset


def is_cifar(classes: Sequence[str]) -> bool:
    """Returns whether these are the classes of CIFAR-10 or -100, which the HBN paper mirrors."""
    names = {name.lower() for name in classes}
    return names == _CIFAR_10 or (len(names) == 100 and names >= _SOME_OF_CIFAR_100)
