"""Turns away devices that speak another revision of the protocol, and remembers which they are."""

import structlog

from fedkeel.errors import Reason, Refusal
from fedkeel.protocol import wire
from fedkeel.settings.config import MAX_CLIENTS

log = structlog.get_logger()


class Mismatches:
    """Nothing here is stored. To a run such a device is offline, so the run waits for it."""

    def __init__(self) -> None:
        self.why: dict[str, str] = {}  # By device, for an operator.

    def check(self, device: str, revision: int) -> None:
        """Refuses a device unless it speaks the server's revision."""
        if revision == wire.REVISION:
            self.drop(device)
            return
        age, other = ("an older", "device") if revision < wire.REVISION else ("a newer", "server")
        why = f"the device runs {age} Fedkeel than the server; upgrade the {other}"
        if self.why.get(device) != why:
            log.warning("device turned away", client=device, why=why)
            if len(self.why) >= MAX_CLIENTS:
                self.drop(next(iter(self.why)))
            self.why[device] = why
        raise Refusal(Reason.PROTOCOL, why)

    def drop(self, device: str) -> None:
        self.why.pop(device, None)
