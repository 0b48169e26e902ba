"""One batch, in the form that any model takes."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

if TYPE_CHECKING:
    import torch
    from torch import nn


class Batch(NamedTuple):
    inputs: Any  # A tensor; or a tuple, list or dict of the model's arguments.
    target: Any

    def through(self, model: nn.Module) -> Any:
        if isinstance(self.inputs, Mapping):
            return model(**self.inputs)
        return model(*self.inputs) if isinstance(self.inputs, tuple | list) else model(self.inputs)

    def to(self, device: torch.device) -> Batch:
        return Batch(_moved(self.inputs, device), _moved(self.target, device))


def _moved(value: Any, device: torch.device) -> Any:
    if isinstance(value, Mapping):
        return {key: _moved(item, device) for key, item in value.items()}
    if isinstance(value, tuple | list):
        return [_moved(item, device) for item in value]
    if device.type == "cuda" and hasattr(value, "pin_memory"):
        # Pinned, so that the copy waits for nothing.
        return value.pin_memory().to(device, non_blocking=True)
    return value.to(device) if hasattr(value, "to") else value
