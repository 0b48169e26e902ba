"""Limits on open calls and on calls a second. Real use stays far below them."""

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from fedkeel.errors import Reason, Refusal

# For one client, and for all callers together that have not joined.
CLIENT_CALLS, CLIENT_RATE = 16, 500
STRANGER_CALLS, STRANGER_RATE = 256, 2000


@dataclass
class Allowance:
    """A count of open calls, and a token bucket that holds one second's worth."""

    calls: int
    rate: int
    _open: int = 0
    _spent: float = 0.0
    _at: float = field(default_factory=time.monotonic)

    @contextmanager
    def use(self) -> Iterator[None]:
        now = time.monotonic()
        self._spent = max(self._spent - (now - self._at) * self.rate, 0)
        self._at = now
        if self._open >= self.calls:
            raise Refusal(Reason.BUSY, f"more than {self.calls} calls are open; wait")
        if self._spent + 1 > self.rate:
            raise Refusal(Reason.BUSY, f"more than {self.rate} calls a second; wait")
        self._spent += 1
        self._open += 1
        try:
            yield
        finally:
            self._open -= 1


class Guard:
    """Only a client that has joined has an allowance of its own, so names cost no memory."""

    def __init__(self) -> None:
        self.strangers = Allowance(STRANGER_CALLS, STRANGER_RATE)
        self._clients: dict[str, Allowance] = {}

    def client(self, name: str) -> Allowance:
        if name not in self._clients:
            self._clients[name] = Allowance(CLIENT_CALLS, CLIENT_RATE)
        return self._clients[name]
