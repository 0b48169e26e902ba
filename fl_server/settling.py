"""Decides when the driver lets the core settle, so that a large fleet cannot fill its processor.

Settling draws cohorts, closes rounds and ends leases, and some of that looks at every client.
Events are applied, stored and answered at once, whether or not the core has settled since.
"""

import time
from collections.abc import Iterator
from contextlib import contextmanager

TICK_S = 0.1  # With no news the core still settles this often, since time has passed.
_QUICK_S = 0.002  # After settling that was this quick, the next may follow at once.
_REST_RATIO = (
    19  # Otherwise it rests this many times as long, and so takes a twentieth of the time.
)
_LONGEST_REST_S = 0.5


class Settling:
    """Times are those of `time.monotonic`."""

    def __init__(self) -> None:
        self.has_news = True
        self._next_tick = self._rests_until = 0.0

    @property
    def due_at(self) -> float:
        return max(self._rests_until, 0 if self.has_news else self._next_tick)

    @contextmanager
    def timed(self) -> Iterator[None]:
        """Wraps one settling, and sets the time of the next."""
        began = time.thread_time()
        yield
        took, now = time.thread_time() - began, time.monotonic()
        rest_s = min(_REST_RATIO * took, _LONGEST_REST_S) if took > _QUICK_S else 0
        self.has_news, self._next_tick, self._rests_until = False, now + TICK_S, now + rest_s
