"""Errors that people read, and errors that cross the wire."""

import difflib
from collections.abc import Iterable
from enum import StrEnum, auto


class UserError(Exception):
    """A problem that the operator can fix. Its message names the cause and the cure."""


class TaskError(UserError):
    """Why a task failed, in words that quote no data. Only such text is told to the server."""


class Reason(StrEnum):
    """Why the server refuses a call. proto/fedkeel/v1/refusal.proto documents each."""

    PROTOCOL = auto()
    WRONG_FEDERATION = auto()
    MODEL_MISMATCH = auto()
    NOT_JOINED = auto()
    SUPERSEDED = auto()
    UNKNOWN_TASK = auto()
    STATISTICS_REQUIRED = auto()
    TASK_ENDED = auto()
    STALE = auto()
    CONFLICT = auto()
    INVALID = auto()
    UNKNOWN_DIGEST = auto()
    DAMAGED_TRANSFER = auto()
    BUSY = auto()
    FORBIDDEN = auto()


class Refusal(Exception):
    """The server's no."""

    def __init__(self, reason: Reason, message: str) -> None:
        super().__init__(message)
        self.reason = reason


def invalid(message: str) -> Refusal:
    return Refusal(Reason.INVALID, message)


def nearest(word: str, choices: Iterable[str]) -> str | None:
    """The choice that `word` most likely stands for, if any is close."""
    folded = {choice.casefold(): choice for choice in choices}
    matches = difflib.get_close_matches(word.casefold(), folded, n=1)
    return folded[matches[0]] if matches else None
