"""The client's state machine. It has no I/O and no clock.

`take_part` is a generator. It yields effects, such as Poll or Save, and the driver carries each one
out and sends back its outcome. The process may die at any yield: starting again from the last saved
journal is always correct.
"""

from collections.abc import Generator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from fedkeel.errors import Reason
from fedkeel.protocol.tasks import Assignment, Kind, PollAnswer, Result, Served

LONGEST_POSTPONEMENT = 8  # Tasks in a row that may go before a newly served model.
FINAL_TRIES = 3  # To write the model once the run is over.


@dataclass(frozen=True)
class Kept:
    """Names the personal state that one training task left."""

    task: int = 0
    digest: str = ""  # "": the model's own first values.


@dataclass(frozen=True)
class Upload:
    """Names a stored update that is to be sent."""

    task: int
    version: int
    digest: str
    loss: float | None
    reported: Mapping[str, float] = field(default_factory=dict)  # By an app's own training loop.


@dataclass(frozen=True)
class Journal:
    """What a client stores. A change to these fields is a change to its format."""

    applied: Kept = Kept()
    candidate: Kept | None = None  # Becomes `applied` only if the server applies its update.
    outbox: Upload | None = None  # Sent again after a restart, never trained again.

    @property
    def tasks(self) -> list[int]:
        return [kept.task for kept in (self.applied, self.candidate) if kept]

    @property
    def digests(self) -> set[str]:
        return {part.digest for part in (self.applied, self.candidate, self.outbox) if part}


class Trained(NamedTuple):
    """A result that is on the disk: the digests of its tensors and of its personal state."""

    update: str
    personal: str
    loss: float | None
    reported: Mapping[str, float] = {}


class Failure(NamedTuple):
    """The result of a task that could not be done."""

    why: str


class Join(NamedTuple):
    """Effect: join the federation, naming the tasks whose personal state is on disk."""

    stored_tasks: list[int]


class Poll(NamedTuple):
    """Effect: ask the server for work and for a verdict. The outcome is a PollAnswer."""

    undecided_task: int
    served_version: int = 0  # The last that the client has tried to write.


class Deliver(NamedTuple):
    """Effect: write the served model, with this personal state. The outcome is whether it was."""

    served: Served
    personal: str
    is_final: bool = False  # Its run is over.


class Work(NamedTuple):
    """Effect: do a task. The outcome is its result, a Failure, or None if it was cancelled."""

    task: Assignment
    personal: str


class Submit(NamedTuple):
    """Effect: send a result until the server answers. The outcome is None, or a Reason."""

    task: int
    result: Upload | Result | Failure
    then: Poll  # The effect that follows, which may share its call.
    is_update: bool = False


class Save(NamedTuple):
    """Effect: write the journal to disk."""

    journal: Journal


class ReportLoss(NamedTuple):
    """Effect: log that the server applied a task whose personal state is not on this disk."""

    task: int


Effect = Join | Poll | Deliver | Work | Submit | Save | ReportLoss


def _without_spend(wanted: Deliver) -> Deliver:
    """Leaves out the epsilon. It grows while a model is served, and that is no new model."""
    return wanted._replace(served=wanted.served._replace(epsilon=None, spent=""))


class _Deliveries:
    """Decides when to write the served model. Nothing is stored, so a restart writes it again."""

    def __init__(self) -> None:
        self.tried_version = 0
        self._written: Deliver | None = None
        self._postponed = 0
        self._final_tries = 0

    def follow(self, answer: PollAnswer, personal: str) -> Generator[Effect, Any, bool]:
        """Writes the model if it has changed. Returns whether the final one needs another try."""
        wanted = Deliver(answer.served, personal, answer.over) if answer.served else None
        if wanted is None or _without_spend(wanted) == self._written:
            return False
        # A round waits for the task, and nobody for the model. But some clients are never idle.
        if answer.task and self._postponed < LONGEST_POSTPONEMENT:
            self._postponed += 1
            return False
        self._postponed, self.tried_version = 0, wanted.served.version
        if (yield wanted):
            self._written = _without_spend(wanted)
            return False
        self._final_tries += answer.over
        return answer.over and self._final_tries < FINAL_TRIES


def take_part(journal: Journal) -> Generator[Effect, Any, None]:
    """Joins, then polls and works until the run is over and its last verdict is saved."""
    saved, deliveries = journal, _Deliveries()

    def next_poll() -> Poll:
        return Poll(journal.candidate.task if journal.candidate else 0, deliveries.tried_version)

    yield Join(journal.tasks)
    while True:
        if outbox := journal.outbox:
            is_update = journal.candidate is not None and journal.candidate.task == outbox.task
            refusal = yield Submit(outbox.task, outbox, next_poll(), is_update)
            if refusal is Reason.CONFLICT:  # A copy of this client did the task differently.
                journal = saved = Journal(journal.applied)
                yield Save(journal)
        poll_answer: PollAnswer = yield next_poll()
        if missing := {poll_answer.applied_task, poll_answer.undecided_task} - {0, *journal.tasks}:
            yield ReportLoss(max(missing))
        task, journal = poll_answer.task, _settle(journal, poll_answer)
        # A verdict can be asked for again, so its save can wait for that of the next update.
        about_to_train = task is not None and task.kind == Kind.TRAINING
        if journal != saved and not about_to_train:
            saved = journal
            yield Save(journal)
        if (yield from deliveries.follow(poll_answer, journal.applied.digest)):
            continue
        if poll_answer.over:
            return
        if task is None:
            continue
        result = yield Work(task, journal.applied.digest)
        if isinstance(result, Trained):
            upload = Upload(task.id, task.version, result.update, result.loss, result.reported)
            journal = replace(journal, outbox=upload)
            if task.kind == Kind.TRAINING:
                journal = replace(journal, candidate=Kept(task.id, result.personal))
            saved = journal
            yield Save(journal)
        elif result is not None:
            yield Submit(task.id, result, next_poll())


def _settle(journal: Journal, poll_answer: PollAnswer) -> Journal:
    """Returns the journal after the server's verdict on this client's last update.

    The update in the outbox has been answered by then, so the outbox is emptied.
    """
    stored = {kept.task: kept for kept in (journal.applied, journal.candidate) if kept}
    applied = stored.get(poll_answer.applied_task, Kept(poll_answer.applied_task))
    if not poll_answer.undecided_task:
        return Journal(applied)
    # With a lost disk there is nothing to keep, but the verdict is still to be waited for.
    return Journal(
        applied, stored.get(poll_answer.undecided_task, Kept(poll_answer.undecided_task))
    )
