"""Starting from `model.weights`: a safetensors file of the stock batch-norm model."""

from pathlib import Path

import numpy as np
from safetensors import SafetensorError
from safetensors.numpy import load_file

from fedkeel.config import Config
from fedkeel.errors import Reason, Refusal, UserError
from fedkeel.manifest import Manifest, layout_of
from fedkeel.tensors import Array, Layout
from fl_server import door


def read_first_weights(config: Config) -> dict[str, Array] | None:
    """The shared tensors of version 0, if a file gives them."""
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
    return config.norm.from_stock(arrays)


def check_fit(weights: dict[str, Array], manifest: Manifest) -> None:
    if difference := Layout.of(weights).difference(layout_of(manifest.shared())):
        raise Refusal(
            Reason.MODEL_MISMATCH,
            f"the server's model.weights does not fit this model, where {difference}",
        )
    door.check_tensors(weights, manifest.shared())
