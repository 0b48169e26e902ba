"""Stores `task.state`, which an app keeps for one client, among that client's own tensors."""

import io
from collections import Counter, OrderedDict
from typing import Any

import numpy as np
import torch
from torch.utils._pytree import tree_map_only

from fedkeel.errors import TaskError
from fedkeel.tensors.bundles import Array, Arrays
from fedkeel.tensors.manifest import Channel

_KEY = Channel("app").key("state")


def read_state(personal: Arrays, device: torch.device) -> dict[str, Any]:
    """Returns the stored state. Tensors that were not on the CPU are put on `device`."""
    if _KEY not in personal:
        return {}

    def placed(storage: Any, location: str) -> Any:
        return storage if location == "cpu" else storage.to(device=device)

    return dict(torch.load(io.BytesIO(personal[_KEY].tobytes()), placed, weights_only=True))


def stored_state(state: dict[str, Any]) -> dict[str, Array]:
    """Returns what `read_state` reads, or raises a TaskError that names a value it could not."""
    if not state:
        return {}
    state = tree_map_only(np.generic, lambda number: number.item(), state)
    if not _is_plain(state):
        key = next(key for key, value in state.items() if not _is_plain({key: value}))
        raise TaskError(
            f"task.state[{key!r}] is or holds an object that cannot be stored; keep tensors, "
            "numbers, text, and lists and dicts of those, such as an optimiser's state_dict()"
        )
    torch.save(state, file := io.BytesIO())
    return {_KEY: np.frombuffer(file.getvalue(), np.uint8)}


def _is_plain(value: Any) -> bool:
    if type(value) in (dict, OrderedDict, Counter):
        return all(map(_is_plain, (*value, *value.values())))
    if type(value) in (list, tuple, set):
        return all(map(_is_plain, value))
    return type(value) in (type(None), bool, int, float, str, torch.Tensor, torch.nn.Parameter)
