"""What both ends of a federation share. The public Python interface is `fedkeel.nn`."""

import importlib
from types import ModuleType


def __getattr__(name: str) -> ModuleType:
    # `fedkeel.nn` loads on first use, because the server runs without torch.
    if name == "nn":
        return importlib.import_module("fedkeel.nn")
    raise AttributeError(f"module 'fedkeel' has no attribute {name!r}")
