"""Joins a Ray cluster."""

import logging
import os
import socket
from collections.abc import Iterator
from contextlib import contextmanager

from fedkeel.errors import UserError
from fedkeel.process.address import Address

NODE_LOSSES = 5  # How often one piece of work is started again after its node is lost.
_CONNECT_S = 10


@contextmanager
def joined(address: str) -> Iterator[list[dict[str, float]]]:
    """Stays in the cluster during the block. Yields the resources of each of its nodes.

    It never starts a head, since a head asks cloud metadata addresses what it runs on.
    """
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise UserError("--ray needs Ray; install Fedkeel with the extra [ray]") from None
    # Ray would read this itself, and take "local" as an order to start a head.
    if address == "auto":
        address = os.environ.get("RAY_ADDRESS") or address
    try:
        if address != "auto":  # Ray itself would go on dialling for minutes.
            head = Address.parse(address.removeprefix("ray://"), "--ray")
            socket.create_connection((head.host, head.port), _CONNECT_S).close()
        ray.init(address, log_to_driver=False, logging_level=logging.ERROR)
    except (OSError, RuntimeError) as error:  # The second, for another version of Ray or Python.
        raise UserError(
            f"cannot join a Ray cluster at {address} ({error}); "
            "give the address that `ray start --head` printed, and its token"
        ) from None
    try:
        yield [node["Resources"] for node in ray.nodes() if node["Alive"]]
    finally:
        ray.shutdown()
