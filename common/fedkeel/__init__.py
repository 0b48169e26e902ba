"""Code that the server and the clients share.

The public names are those in `__all__`, `fedkeel.nn`, `fedkeel.methods` and `fl_client.run`.
"""

import importlib
from typing import TYPE_CHECKING, Any

from fedkeel.app import App, Setup
from fedkeel.errors import UserError

if TYPE_CHECKING:
    from fedkeel.tables.cells import read_table

__all__ = ["App", "Setup", "UserError", "read_table"]


def __getattr__(name: str) -> Any:
    # These load on first use: the server runs without torch, and --help without numpy.
    if name in ("methods", "nn"):
        return importlib.import_module(f"fedkeel.{name}")
    if name == "read_table":
        return importlib.import_module("fedkeel.tables.cells").read_table
    raise AttributeError(f"module 'fedkeel' has no attribute {name!r}")
