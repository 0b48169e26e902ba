"""The questions that the core asks of a policy."""

from abc import ABC, abstractmethod
from collections.abc import Set
from enum import Enum, auto
from typing import ClassVar

from fedkeel.settings.config import Config
from fl_server.core.clients.cohort import Cohort
from fl_server.core.clients.evaluators import Evaluators
from fl_server.core.clients.fleet import Fleet
from fl_server.core.records import Client, Task
from fl_server.core.state import RunState


class Decision(Enum):
    """What to do with the open round."""

    WAIT = auto()
    COMMIT = auto()
    EXTEND = auto()  # Its deadline has passed. It keeps its updates, and gets another.
    ABANDON = auto()  # Its deadline has passed. It drops its updates, and starts again.


class RoundPolicy(ABC):
    """Decides which clients are given work, and how long they are waited for.

    A policy keeps no state of its own. `elapsed` is the time since the open attempt began.
    """

    # Whether an operator may block a client or roll back. If not, no older versions are kept.
    allows_intervention: ClassVar[bool]
    # Whether rounds wait for evaluations that lag behind. If not, some of those are skipped.
    waits_for_evaluations: ClassVar[bool]

    def __init__(self, config: Config, state: RunState, fleet: Fleet, cohort: Cohort) -> None:
        self._rules = config.round
        self._fewest_members = config.fewest_updates
        self._state = state
        self._fleet = fleet
        self._cohort = cohort

    # Drawing a cohort.

    @abstractmethod
    def fill(self, elapsed: float) -> None:
        """Gives tasks to the clients that the open round still needs."""

    @abstractmethod
    def population(self) -> list[Client]:
        """Returns the clients that rounds draw from, online or not."""

    @abstractmethod
    def can_reassign(self, task: Task) -> bool:
        """Returns whether another client may take the place of this task's, if that has gone."""

    @abstractmethod
    def summands(
        self,
        version: int,
        attempt: int,
        free: list[Client],
        asked: Set[str],
        counted: Set[str],
        trains: bool,
    ) -> list[Client]:
        """Returns the clients to add to a masked sum that has those in `counted` already."""

    # Closing a round.

    @abstractmethod
    def decide(self, elapsed: float) -> Decision:
        """Returns what to do with the open round now."""

    @abstractmethod
    def timed_out(self, waited: float, limit: float) -> bool:
        """Returns whether an exchange or an evaluation should stop waiting for clients."""

    def toward_target(self) -> int:
        """Returns how many of the received updates count toward `round.clients`.

        A stale update joins the round, but does not count. Otherwise stale updates would close
        rounds early, make the fresh cohort late in turn, and pile up.
        """
        return self._cohort.count_updates(self._state.run.version)

    def end_attempt(self) -> None:
        """Stops counting on the tasks that a committed or abandoned attempt leaves unfinished."""
        for task in self._cohort.working():
            self._fleet.release(task)

    def _ready_to_commit(self, expired: bool = False) -> bool:
        """Returns whether the round has met its target, or has its quorum and can get no more."""
        cohort = self._cohort
        on_target = self.toward_target() >= self._rules.clients
        if on_target and not any(task.awaited for task in cohort.working()):
            return True
        has_quorum = cohort.count_updates() >= self._rules.fewest
        # With nobody at work and nobody left to draw, the deadline would bring nothing more.
        return has_quorum and (expired or not cohort.count_working())

    # Evaluating a version.

    @abstractmethod
    def measurers(self, evaluators: Evaluators, version: int) -> list[Client]:
        """Returns the clients to ask now for the moments that a version is served with."""

    @abstractmethod
    def scorers(self, evaluators: Evaluators) -> list[Client]:
        """Returns the clients to ask now for a score."""

    @abstractmethod
    def scoring_is_complete(self, evaluators: Evaluators) -> bool:
        """Returns whether to end an evaluation with the scores that it has."""

    # Waiting for devices that are outside their owners' terms.

    @abstractmethod
    def quorum_needs_unavailable(self, counted: Set[str], version: int) -> bool:
        """Returns whether too few are available to train or to measure this version."""

    @abstractmethod
    def scoring_needs_unavailable(self, evaluators: Evaluators) -> bool:
        """Returns whether too few are available to score a version."""

    # Naming the clients that hold the run back. Those in `counted` are at work or have finished.

    @abstractmethod
    def missing_trainers(self, counted: Set[str]) -> list[str]:
        """Returns the clients that could give the open round the quorum that it lacks."""

    @abstractmethod
    def missing_measurers(self, counted: Set[str], version: int) -> list[str]:
        """Returns the clients without which a version gets no serving statistics."""

    @abstractmethod
    def missing_scorers(self, counted: Set[str], evaluators: Evaluators) -> list[str]:
        """Returns the clients without which an evaluation does not end."""
