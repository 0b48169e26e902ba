"""Named groups of settings. A preset never changes, since a run must resume with what it had."""

from collections.abc import Sequence
from typing import Any

_PLAIN_START = {"first_share": 0.5, "start_from_data": False}  # As in the HBN paper.
PRESETS: dict[str, dict[str, Any]] = {
    # The settings that scored best in experiments/search.toml.
    "accurate": {
        "method": {
            "norm": "fedwon-hbn",
            "objective": "fedacg",
            "fedwon-hbn": _PLAIN_START,
            "hbn": _PLAIN_START,
        },
        "round": {"temper_stale": False},
        "training": {"lr": 0.003, "flip": True},
        "evaluation": {"average": 0.9},
    },
    # For `round.in_flight`. A momentum on the server adds to the delay of stale updates, so this
    # has none.
    "asynchronous": {
        "method": {"norm": "fedwon-hbn"},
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
