"""Named groups of settings. A preset never changes, since a run must resume with what it had."""

from typing import Any

PRESETS: dict[str, dict[str, Any]] = {
    # The settings that scored best in experiments/search.toml.
    "accurate": {
        "defaults": 1,
        "method": {"norm": "fedwon-hbn", "objective": "fedacg"},
        "training": {"lr": 0.003},
        "evaluation": {"average": 0.9},
    },
    # For `round.in_flight`. A momentum on the server adds to the delay of stale updates, so this
    # has none.
    "asynchronous": {
        "defaults": 2,
        "method": {"norm": "fedwon-hbn"},
        "training": {"lr": 0.003},
        "evaluation": {"average": 0.7},
    },
}
