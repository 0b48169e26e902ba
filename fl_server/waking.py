"""Ends the long polls of clients for which there is news, at a pace that the server can bear.

A client that is woken soon dials, fetches and submits. If a large cohort did so all at once, every
other call would queue behind that.
"""

import asyncio
import time
from collections import defaultdict, deque
from collections.abc import Set

_AT_ONCE = 16  # So many are woken with no delay.
_BATCHES = 100  # More are woken in at most this many batches.
_LEAST_BATCH = 2
_PAUSE_S, _MOST_PAUSES = 0.01, 5  # Between batches. Pauses go on while the process is busy.
_BUSY = 0.6  # Of a core.


class Wakers:
    """Holds an event for each client that waits."""

    def __init__(self) -> None:
        self._waiting: dict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._urgent: dict[str, asyncio.Event] = defaultdict(asyncio.Event)
        self._due: deque[asyncio.Event] = deque()
        self._has_due = asyncio.Event()

    def of(self, client: str, urgent: bool = False) -> asyncio.Event:
        """Returns an event that is set when there is next news for this client.

        An `urgent` one is never put off. It is for a client that waits in the middle of a step.
        """
        return (self._urgent if urgent else self._waiting)[client]

    def wake(self, clients: Set[str]) -> None:
        for name in self._urgent.keys() & clients:
            self._urgent.pop(name).set()
        events = [self._waiting.pop(name) for name in clients if name in self._waiting]
        if len(events) <= _AT_ONCE:
            for event in events:
                event.set()
        else:
            self._due.extend(events)
            self._has_due.set()

    def wake_all(self) -> None:
        for event in (*self._urgent.values(), *self._waiting.values(), *self._due):
            event.set()
        self._urgent.clear()
        self._waiting.clear()
        self._due.clear()

    async def keep_waking(self) -> None:
        """Wakes the large groups, until it is cancelled."""
        while await self._has_due.wait():
            self._has_due.clear()
            batch = _LEAST_BATCH
            while self._due:
                batch = max(batch, len(self._due) // _BATCHES)
                for _ in range(min(batch, len(self._due))):
                    self._due.popleft().set()
                await _pause()


async def _pause() -> None:
    for _ in range(_MOST_PAUSES):
        cpu_s, began = time.process_time(), time.monotonic()
        await asyncio.sleep(_PAUSE_S)
        if time.process_time() - cpu_s < _BUSY * (time.monotonic() - began):
            return
