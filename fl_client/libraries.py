"""Tells the code of installed libraries from a user's own."""

import functools
import site
import sysconfig
from pathlib import Path

FEDKEEL = ("fedkeel", "fl_client", "fl_lab", "fl_server")
_FOLDERS = (sysconfig.get_path("stdlib"), *site.getsitepackages(), site.getusersitepackages())


def is_library(path: Path, module: str) -> bool:
    """Whether a module's file or folder is Python's, or lies where pip has put it."""
    if "site-packages" in path.parts or any(map(path.is_relative_to, _FOLDERS)):
        return True
    depth = module.count(".") + (path.stem == "__init__")
    return depth < len(path.parents) and _holds_distributions(path.parents[depth])


@functools.cache
def _holds_distributions(folder: Path) -> bool:
    """Whether pip has installed into a folder, as it does with --target."""
    return any(folder.glob("*.dist-info"))
