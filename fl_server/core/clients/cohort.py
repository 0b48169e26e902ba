"""The open round's cohort: which clients are at work, and which results have come in."""

from fedkeel.protocol.tasks import Kind
from fedkeel.settings.config import Config
from fl_server.core.clients.fleet import Fleet
from fl_server.core.records import Client, Lane, Status, Task
from fl_server.core.state import RunState

MISSES_BEFORE_WAIT = 3


class Cohort:
    """Reads and issues the tasks of the round lane. The policy decides who gets one."""

    def __init__(self, config: Config, state: RunState, fleet: Fleet) -> None:
        self._config = config
        self._state = state
        self._fleet = fleet

    def working(self, kind: Kind | None = None) -> list[Task]:
        """Returns the unfinished tasks that the round counts on."""
        return self._state.select(Lane.ROUND, Status.HELD, Status.OPEN, kind=kind)

    def count_working(self, kind: Kind | None = None) -> int:
        return self._state.count(Lane.ROUND, Status.HELD, Status.OPEN, kind=kind)

    def count_updates(self, version: int | None = None) -> int:
        """Returns how many updates wait: all of them, or those that began at `version`."""
        return self._state.count(Lane.ROUND, Status.RECEIVED, kind=Kind.TRAINING, version=version)

    def updates(self) -> list[Task]:
        """Returns the training tasks whose updates wait to be applied."""
        return self._state.received(Lane.ROUND, Kind.TRAINING)

    def moments(self) -> list[Task]:
        """Returns the statistics tasks whose moments wait to be pooled."""
        return self._state.received(Lane.ROUND, Kind.STATISTICS)

    def past_deadline(self, task: Task) -> bool:
        return self._state.age_of(task) >= self._config.round.deadline_s

    def engaged(self) -> set[str]:
        """Returns the clients that have a task to do, or an update that awaits its verdict."""
        return {
            task.client
            for task in self._state.live.values()
            if task.lane is Lane.ROUND
            and (task.kind is Kind.TRAINING or task.status is not Status.RECEIVED)
        }

    def free(self) -> list[Client]:
        """Returns the available clients that are not engaged."""
        engaged = self.engaged()
        return [client for client in self._fleet.available() if client.name not in engaged]

    def enlist(self, client: Client) -> Task:
        """Gives a client its first task of the round: to measure if the norm does, or to train."""
        state, version = self._state, self._state.current
        kind = Kind.STATISTICS if self._config.norm.measures else Kind.TRAINING
        bundles = [version.constants, version.sent]
        if self._config.objective.sends_state:
            bundles.append(version.objective_state)
        task = state.issue(client, kind, Lane.ROUND, version.number, filter(None, bundles))
        client.drawn += 1
        state.save(client)
        return task

    def await_if_often_late(self, task: Task) -> None:
        """Has the round wait for a new task, if its client's work keeps going stale.

        Faster clients would otherwise close every round before a slow one's data could count.
        Each wait in vain makes the next four times rarer.
        """
        client = self._state.clients[task.client]
        if client.misses >= MISSES_BEFORE_WAIT * 4**client.waits:
            task.awaited = True
            client.misses = 0
            client.waits += 1
            self._state.save(client)
