"""Decides whether a device is within its owner's hours and condition, and notices a change."""

import asyncio
import math
import time
from collections.abc import Callable
from datetime import datetime

from fedkeel.errors import UserError
from fl_client.terms import condition
from fl_client.terms.condition import Objection
from fl_client.terms.time_zone import check_time_zone
from fl_client.terms.window import Window

LOOK_S = 1.0  # Between looks at the clock.
ASK_S = 5.0  # From the end of one run of the command to the start of the next.


def _local_time() -> datetime:
    time.tzset()  # A laptop's time zone may change while the client runs.
    return datetime.now()


class Availability:
    """With neither a window nor a command, a device is always available."""

    def __init__(
        self,
        window: str | None = None,
        only_if: str | None = None,
        local_time: Callable[[], datetime] = _local_time,
    ) -> None:
        if only_if is not None and (not only_if.strip() or "\0" in only_if):
            raise UserError("--only-if holds no command; give one, or leave it out")
        self._window = None if window is None else Window.parse(window)
        if self._window and local_time is _local_time:
            check_time_zone()
        self.command = only_if
        self._local_time = local_time
        self._answer: Objection | None = None
        self._ask_at = -math.inf

    async def objection(self) -> Objection | None:
        """Returns why the device may not work now, or None. The command runs only in the window."""
        if self._window and not self._window.is_open(self._local_time()):
            return Objection(f"it is outside its window, {self._window}")
        if self.command and time.monotonic() >= self._ask_at:
            self._answer = await condition.ask(self.command)
            self._ask_at = time.monotonic() + ASK_S
        return self._answer

    async def change_from(self, before: Objection | None) -> Objection | None:
        """Waits until `objection` gives something else, and returns that."""
        if not (self._window or self.command):
            await asyncio.Event().wait()
        while (now := await self.objection()) == before:
            await asyncio.sleep(LOOK_S)
        return now
