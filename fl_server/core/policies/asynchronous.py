"""Asynchronous rounds: `round.in_flight` clients always train, whichever version they began on."""

from fl_server.core.policies.base import Decision
from fl_server.core.policies.best_effort import BestEffortPolicy


class AsynchronousPolicy(BestEffortPolicy):
    """Commits whenever `round.clients` updates have come. The deadline is each task's own."""

    def fill(self, elapsed: float) -> None:
        for task in self._cohort.working():
            if self._cohort.past_deadline(task):
                task.overdue = True
                self._fleet.release(task)
        assert self._rules.in_flight
        for client in self._draw(places=self._rules.in_flight):
            self._cohort.enlist(client)

    def toward_target(self) -> int:
        """Counts every update, since most are stale."""
        return self._cohort.count_updates()

    def decide(self, elapsed: float) -> Decision:
        if self._ready_to_commit():
            return Decision.COMMIT
        return Decision.EXTEND if elapsed >= self._rules.deadline_s else Decision.WAIT

    def end_attempt(self) -> None:
        """Leaves the unfinished tasks as they are, since the next round counts on them."""
