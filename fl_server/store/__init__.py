"""Where a run is kept. `interface.py` says what a store does, and each kind implements that."""

from pathlib import Path

from fl_server.store.interface import Store
from fl_server.store.sqlite import SqliteStore


def store_of(folder: Path) -> Store:
    """Returns the store of the run that has this folder. Nothing is read or created yet."""
    return SqliteStore(folder)
