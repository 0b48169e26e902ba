"""Starting from `model.weights`: a safetensors file of the stock batch-norm model."""

from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from fedkeel.config import Config
from fedkeel.errors import UserError
from fedkeel.tensors import Array, Layout


def read_first_weights(config: Config) -> dict[str, Array] | None:
    """The tensors of the file, if one is named. A client fits them to the method."""
    path = config.model.weights
    if path is None:
        return None
    if not Path(path).is_file():
        raise UserError(f"model.weights: {path} is not a file; name a .safetensors file")
    try:
        arrays = load_file(path)
        Layout.of(arrays)
    except (SafetensorError, TypeError, KeyError, AttributeError) as error:
        raise UserError(
            f"model.weights: cannot use {path} ({error}); save the state dict as float32 "
            "with safetensors.torch.save_file"
        ) from None
    for name, array in arrays.items():
        if not np.isfinite(array).all():
            raise UserError(f"model.weights: {name!r} in {path} is not finite; use another file")
    return arrays
