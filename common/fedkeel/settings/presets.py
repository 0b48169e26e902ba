"""Named groups of settings. If one changes, `earlier.py` keeps what stored runs had of it."""

from collections.abc import Sequence
from typing import Any

_PLAIN_START = {"first_share": 0.5, "start_from_data": False}  # As in the HBN paper.
PRESETS: dict[str, dict[str, Any]] = {
    # The method of the HBN paper.
    "paper": {
        "method": {"rule": "fedavg", "fedwon-hbn": _PLAIN_START, "hbn": _PLAIN_START},
        "training": {"scale_lr": False},
    },
    # For long runs of a convolutional network on photographs.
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

_CIFAR_10 = {
    *("airplane", "automobile", "bird", "cat", "deer"),
    *("dog", "frog", "horse", "ship", "truck"),
}
_SOME_OF_CIFAR_100 = {"aquarium_fish", "lawn_mower", "maple_tree", "pickup_truck", "sweet_pepper"}


def is_cifar(classes: Sequence[str]) -> bool:
    """Returns whether these are the classes of CIFAR-10 or -100, which the HBN paper mirrors."""
    names = {name.lower() for name in classes}
    return names == _CIFAR_10 or (len(names) == 100 and names >= _SOME_OF_CIFAR_100)
