"""The tasks and results that the two cores exchange. federation.proto documents each field."""

from collections.abc import Mapping
from enum import StrEnum, auto
from typing import Any, NamedTuple

from fedkeel.errors import UserError

MAX_NAME = 64  # In bytes of UTF-8, which is what a certificate's common name holds.
# To be run or scored, an export may need the app if it set one of these.
APP_PARTS = ("data", "loss", "collate", "unpack", "transform", "step", "train", "evaluate")
MAX_METRICS = 16
METRIC_NAME = "[A-Za-z0-9_]{1,32}"
LOSS = "test-loss"  # The loss's key in `Score.counts`. No metric can have this name.
NOT_A_MEAN = -1  # The count of a metric such as F1, whose clients' values cannot be pooled.
ACCURACY = "accuracy"  # The metric that history and monitoring show.
PRETRAINED = "pretrained"  # Reported with first weights that are not all random.
TEST, VALIDATION = SPLITS = "test", "validation"  # The samples that an evaluation scores.


class Kind(StrEnum):
    """The kinds of task that a client can be given."""

    INITIAL = auto()
    STATISTICS = auto()
    TRAINING = auto()
    EVALUATION = auto()
    # The steps of a masked sum that carry no values.
    KEYS = auto()
    SHARES = auto()
    REVEAL = auto()
    SUPPLY = auto()  # Of frozen tensors that another client has built otherwise.


MASKING_STEPS = (Kind.KEYS, Kind.SHARES, Kind.REVEAL)


class Peer(NamedTuple):
    """A member of a masked sum, as one of its neighbours is told of it."""

    place: int
    keys: bytes
    sealed: bytes = b""  # Its shares for that neighbour.
    survived: bool = False


class Masking(NamedTuple):
    """What a member must know for a task of a masked sum."""

    sum: int
    is_round: bool
    size: int = 0
    place: int = 0
    peers: tuple[Peer, ...] = ()
    survivors: int = 0
    weight: float = 0
    longest_update: float = 0
    splits: tuple[str, ...] = ()
    is_repeat: bool = False


class Reply(NamedTuple):
    """The result of one of the `MASKING_STEPS`."""

    kind: Kind
    content: bytes


class MaskedValues(NamedTuple):
    """The result of a statistics or evaluation task in a masked sum."""

    kind: Kind
    arrays: Mapping[str, Any]


class Assignment(NamedTuple):
    """A task, as its client sees it."""

    id: int
    kind: Kind
    version: int
    bundles: tuple[str, ...]
    masking: Masking | None = None
    tensors: tuple[str, ...] = ()


class Served(NamedTuple):
    """The newest version that can be evaluated or exported."""

    version: int
    bundles: tuple[str, ...]
    weights: str  # The digest by which history and exports name it.
    accuracy: float | None = None  # On all clients' test samples, once it has been scored.
    epsilon: float | None = None  # The greatest spend of any client so far.


class PollAnswer(NamedTuple):
    """The server's answer to a poll: its verdict on earlier updates, and the next task if any."""

    applied_task: int
    undecided_task: int
    task: Assignment | None
    over: bool
    served: Served | None = None  # Only for a client that has asked for the model.


class Score(NamedTuple):
    """The result of an evaluation task, on the test samples. There may be none of those."""

    samples: int
    loss: float | None  # The mean loss. An app's own evaluation may have none.
    totals: dict[str, float]  # Each metric's value, times the samples.
    # What each metric and the loss are a mean over, such as tokens; by default, the samples.
    counts: Mapping[str, float] = {}
    validation: "Score | None" = None  # The same, on the validation samples.
    class_counts: Mapping[str, Any] = {}  # The tensors of `ClassCounts`, for both splits.

    @property
    def splits(self) -> dict[str, "Score"]:
        """The score of each split that has samples."""
        both = {TEST: self, VALIDATION: self.validation}
        return {name: score for name, score in both.items() if score and score.samples}

    @property
    def means(self) -> dict[str, float]:
        return {name: total / self.samples for name, total in self.totals.items()}


def is_client_name(name: str) -> bool:
    return name.isprintable() and 0 < len(name.encode()) <= MAX_NAME and name == name.strip()


def check_client_name(name: str) -> None:
    """Raises a UserError unless a name that an operator gave can name a client."""
    if not is_client_name(name):
        raise UserError(
            f"{name!r} cannot name a client; give printable text of 1 to {MAX_NAME} bytes"
        )
