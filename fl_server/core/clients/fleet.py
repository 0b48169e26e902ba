"""Which clients can be given work, and in what order they are drawn."""

import itertools
from collections.abc import Collection, Iterable, Set

from fedkeel import seeds
from fedkeel.settings.config import MAX_CLIENTS, Config
from fl_server.core.clients.budgets import Budgets
from fl_server.core.clients.watchdog import Watchdog
from fl_server.core.effects import Rested
from fl_server.core.records import WORKABLE, Client, Excuse, Standing, Status, Task
from fl_server.core.state import RunState

FAILURES_BEFORE_REST = 3
LONGEST_REST = 16  # In leases or deadlines.


class Fleet:
    """Tracks each client's lease, rests and excuse.

    Nothing here is stored: after a restart every client has one lease in which to show up.
    """

    def __init__(self, config: Config, state: RunState, blocked: Collection[str] = ()) -> None:
        self._config = config
        self._state = state
        self.online = dict.fromkeys(state.clients, state.now)  # Last heard, longest silent first.
        self.left: set[str] = set()  # Those that have said that they are leaving.
        self._occupied: set[str] = set()  # Perhaps still at work on a task that has ended.
        self._rest_until: dict[str, float] = {}
        self.has_changed = False  # Some client's standing has, since the core last settled.
        self.watchdog = Watchdog(config, state)
        self.budgets = Budgets(config, state)
        self.blocked = set(blocked)  # Each of these is blocked when it first joins.
        # These two may name devices that have not joined. The longest silent come first.
        self.excuses: dict[str, Excuse] = {}
        self.unavailable: dict[str, float] = {}  # When each last said so.

    def heard(self, name: str) -> None:
        """Renews a client's lease, unless it has left."""
        if name not in self.left:
            self.has_changed |= self.online.pop(name, None) is None
            self.online[name] = self._state.now

    def heartbeat(self, name: str, task_id: int) -> None:
        self.heard(name)
        if name in self.online:
            self.watchdog.heartbeat(name, task_id, name in self._occupied)

    def idle(self, name: str) -> None:
        """Notes that a client has joined or polled, and so is working on nothing."""
        self.has_changed |= name in self._occupied
        self.left.discard(name)
        self._occupied.discard(name)
        self._drop_excuse(name)
        self._state.downloads.pop(name, None)
        self.watchdog.progressed(name)
        self.heard(name)

    def leave(self, name: str) -> None:
        self.left.add(name)
        self.watchdog.forget(name)
        self.online.pop(name, None)
        self._state.downloads.pop(name, None)

    def excuse(self, name: str, excuse: Excuse) -> None:
        """Takes a device out of the draw until it joins or polls, with no failure counted."""
        self.has_changed |= self.excuses.get(name) != excuse
        self._drop_excuse(name)
        if len(self.excuses) >= MAX_CLIENTS:
            self._drop_excuse(next(iter(self.excuses)))
        self.excuses[name] = excuse
        if excuse.standing is Standing.UNAVAILABLE:
            self.unavailable[name] = self._state.now
        if name in self._state.clients:
            self.leave(name)
            for task in list(self._state.tasks_of[name].values()):
                if task.status in (Status.HELD, *WORKABLE):
                    self.withdraw(task)

    def _drop_excuse(self, name: str) -> None:
        self.excuses.pop(name, None)
        self.unavailable.pop(name, None)

    @property
    def unfit(self) -> set[str]:
        """The devices that sit this run out."""
        if len(self.excuses) == len(self.unavailable):  # Usually so, and quick in a large fleet.
            return set()
        return self.excuses.keys() - self.unavailable.keys()

    def forget(self, name: str) -> None:
        self.leave(name)
        self.left.discard(name)
        self.blocked.discard(name)
        self._occupied.discard(name)
        self._drop_excuse(name)
        self.end_rest(name)

    def lapsed(self) -> list[str]:
        """Takes the clients whose lease has run out offline, and returns their names.

        An unavailable device that has fallen silent is offline too, but it held no task.
        """
        for name in self._silent_for_a_lease(self.unavailable):
            self._drop_excuse(name)
        names = self._silent_for_a_lease(self.online)
        for name in names:
            del self.online[name]
            self.watchdog.forget(name)
            self._state.downloads.pop(name, None)
        return names

    def _silent_for_a_lease(self, last_heard: dict[str, float]) -> list[str]:
        names = []
        for name, heard in last_heard.items():
            if self._state.now - heard < self._config.round.lease_s:
                break
            names.append(name)
        return names

    def needs_unavailable(self, clients: Iterable[Client], counted: Set[str], needed: int) -> bool:
        """Returns whether `needed` of the clients come together only once some are available again.

        Those in `counted` have done their part, wherever they are now.
        """
        present = away = 0
        for client in clients:
            standing = self.standing(client)
            if client.name in counted or standing in (Standing.ONLINE, Standing.RESTING):
                present += 1
            elif standing is Standing.UNAVAILABLE:
                away += 1
            if present >= needed:
                return False
        return present < needed <= present + away

    def withdraw(self, task: Task, status: Status = Status.CANCELLED) -> None:
        """Ends a task whose result is no longer wanted."""
        if task.status is Status.RECEIVED:
            status = Status.DISCARDED
        elif task.status in WORKABLE:
            self._occupied.add(task.client)
        self._state.move(task, status)

    def release(self, task: Task) -> None:
        """Stops counting on a task, so that another client can take its place."""
        if task.status is Status.HELD:
            self.withdraw(task)
        else:
            self._state.move(task, Status.LATE)

    def blame(self, client: Client, overdue: bool = False) -> None:
        """Counts a failure, and rests a client that keeps failing: it is not drawn for a while.

        A rest is measured in what the failure cost: a deadline if `overdue`, or else a lease.
        """
        rules = self._config.round
        client.failures += 1
        self._state.save(client)
        if client.failures >= FAILURES_BEFORE_REST:
            doublings = min(client.failures - FAILURES_BEFORE_REST, 32)
            unit = rules.deadline_s if overdue else rules.lease_s
            seconds = unit * min(2**doublings, LONGEST_REST)
            self._rest_until[client.name] = self._state.now + seconds
            self._state.effects.notes.append(Rested(client.name, seconds))

    def end_all_rests(self) -> None:
        """Ends every rest, for when there is no quorum without the resting clients."""
        self._rest_until.clear()

    def end_rest(self, name: str) -> None:
        self._rest_until.pop(name, None)

    def resting(self, name: str) -> bool:
        return name in self._rest_until and self._state.now < self._rest_until[name]

    def sidelined(self, name: str) -> bool:
        """Returns whether a client gets no task for now, even in a deterministic run."""
        return name in self.excuses or self.resting(name)

    def standing(self, client: Client) -> Standing:
        if client.blocked:
            return Standing.BLOCKED
        if excuse := self.excuses.get(client.name):
            return excuse.standing
        if client.name not in self.online:
            return Standing.OFFLINE
        if client.name in self.watchdog.stuck:
            return Standing.STUCK
        return Standing.RESTING if self.resting(client.name) else Standing.ONLINE

    def available(self) -> list[Client]:
        """Returns the clients that can be given a task now."""
        clients = (self._state.clients[name] for name in self.online)
        return [
            client
            for client in clients
            if client.name not in self._occupied and self.standing(client) is Standing.ONLINE
        ]

    def draw(
        self, clients: Iterable[Client], count: int, version: int, attempt: int, trains: bool = True
    ) -> list[Client]:
        """Returns up to `count` of the clients that hold training data, drawn uniformly.

        Each has a seeded place in a queue, so a replacement is simply the next in line. Clients
        with less than one batch stand at the back: they are drawn only to fill a cohort.

        Under a privacy budget, only clients that can afford to train, or else to measure, are
        drawn. Those that have trained least come first, so that budgets run out together.
        """
        seed, batch = self._config.seed, self._config.training.batch_size

        has_budget = self._config.privacy.epsilon is not None

        def place(client: Client) -> tuple[bool, int, int]:
            seeded = seeds.derive(seed, version, attempt, client.name, "draw")
            return client.samples < batch, client.applied if has_budget else 0, seeded

        queue = sorted((client for client in clients if client.samples), key=place)
        able = (client for client in queue if self.budgets.can_afford(client, trains, version))
        return list(itertools.islice(able, max(count, 0)))

    def names_online_first(self, clients: Iterable[Client], without: Set[str]) -> list[str]:
        """Returns the names of those that are neither blocked nor in `without`, for an operator.

        Online clients come first, since nothing else in the status points to them.
        """
        names = (c.name for c in clients if not c.blocked and c.name not in without)
        return sorted(names, key=lambda name: (name not in self.online, name))
