"""The client daemon. `run` starts one from Python."""

from fl_client.start import run

__all__ = ["run"]
