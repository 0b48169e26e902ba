"""Writes the trained part of a model from `peft` as that library's adapter. It needs no torch."""

import json
import re
from pathlib import Path
from typing import Any

from fedkeel.errors import UserError
from fedkeel.exports import Export
from fedkeel.process.disk import replace_file

ADAPTER, ADAPTER_CONFIG = "adapter_model.safetensors", "adapter_config.json"

# Where the name of peft's adapter stands in a LoRA model's tensors, and what its files have there.
_ADAPTER_NAME = (
    (r"\.modules_to_save\.default\.", "."),
    (r"(\.lora_magnitude_vector)\.default\.weight$", r"\1"),
    (r"(\.lora_\w+)\.default\b", r"\1"),
)


def with_adapter_names(export: Export) -> Export:
    """Returns an export that lacks its base, with peft's names if it is a LoRA model's."""
    tensors = export.tensors
    is_peft = any(name.startswith("base_model.") for name in tensors)
    if not (is_peft and any("default" in name.split(".") for name in tensors)):
        return Export(tensors, export.about | {"adapter": False})
    for pattern, plain in _ADAPTER_NAME:
        tensors = {re.sub(pattern, plain, name): array for name, array in tensors.items()}
    if any("default" in name.split(".") for name in tensors):
        raise UserError("only peft can name this adapter's tensors; export it with --app")
    return Export(tensors, export.about | {"adapter": True})


def adapter_config(model: Any) -> str | None:
    """Returns the text of a peft model's settings, or None for any other model."""
    if not any(kind.__name__ == "PeftModel" for kind in type(model).__mro__):
        return None
    config = model.peft_config[model.active_adapter].to_dict() | {"inference_mode": True}
    return json.dumps(config, indent=2, sort_keys=True, default=sorted)


def write_adapter(export: Export, config: str | None, path: Path) -> None:
    """Writes the file and, if it has the name that peft looks for, its settings beside it."""
    if config and path.name == ADAPTER:
        replace_file(path.with_name(ADAPTER_CONFIG), config.encode())
    replace_file(path, export.to_safetensors())
