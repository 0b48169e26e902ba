"""Checks that the local time is the owner's. The C library falls back on UTC without a word."""

import os
import re
import time
import zoneinfo
from pathlib import Path

from fedkeel.errors import UserError
from fedkeel.process.machine import in_container

_POSIX_RULE = re.compile(r"UTC$|GMT$|([A-Za-z]{3,}|<[^>]+>)[+-]?[0-9]")  # As in CET-1CEST.
_CURE = "set TZ to the owner's zone, as in TZ=Europe/Berlin or TZ=UTC"


def check_time_zone() -> None:
    """Raises a UserError if a window would be read in UTC though nobody asked for that."""
    name = os.environ.get("TZ", "").removeprefix(":")
    if name:
        folders = [own] if (own := os.environ.get("TZDIR")) else zoneinfo.TZPATH
        if not (_POSIX_RULE.match(name) or any(os.path.isfile(Path(f, name)) for f in folders)):
            raise UserError(
                f"--window is in local time, but this system does not know the zone {name!r:.80}; "
                f"install its package tzdata if that is missing, and {_CURE}"
            )
        return
    time.tzset()
    if in_container() and time.tzname[0] == "UTC":
        raise UserError(f"--window is in local time, but this container has no time zone; {_CURE}")
