"""The stages of a run's life, and every legal move between them."""

from enum import StrEnum, auto


class Stage(StrEnum):
    QUEUED = auto()
    CANCELLED = auto()  # It ended before it started.
    RUNNING = auto()
    STOPPING = auto()  # An operator has ordered it to end after its open round.
    COMPLETE = auto()  # It is over and still open, and its devices are hearing so.
    ANSWERING = auto()  # They have heard, or had their time to. Late ones may still ask it.
    CUT_SHORT = auto()  # It has ended and cannot answer, so the server tells its devices.
    CLOSED = auto()
    DELETED = auto()


MOVES = {
    Stage.QUEUED: {Stage.RUNNING, Stage.CANCELLED, Stage.DELETED},
    Stage.CANCELLED: {Stage.DELETED},
    Stage.RUNNING: {Stage.STOPPING, Stage.COMPLETE, Stage.CUT_SHORT},
    Stage.STOPPING: {Stage.RUNNING, Stage.COMPLETE, Stage.CUT_SHORT},
    Stage.COMPLETE: {Stage.ANSWERING, Stage.CUT_SHORT, Stage.CLOSED, Stage.DELETED},
    Stage.ANSWERING: {Stage.CLOSED, Stage.DELETED},
    Stage.CUT_SHORT: {Stage.CLOSED, Stage.DELETED},
    Stage.CLOSED: {Stage.DELETED},
    Stage.DELETED: set(),
}
ANSWERS = {Stage.COMPLETE, Stage.ANSWERING}  # It is over, and its core still answers devices.
