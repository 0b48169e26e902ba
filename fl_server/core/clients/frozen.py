"""Frozen tensors that clients build for themselves, and that the server knows only by digest.

The first client to join sets their digests. A client that has built some of them otherwise waits to
join until another has supplied those, and is then given them with every task.
"""

from collections.abc import Iterable, Mapping
from dataclasses import replace

from fedkeel.protocol.tasks import Kind
from fedkeel.settings.config import Config
from fl_server.core.clients.fleet import Fleet
from fl_server.core.records import WORKABLE, Client, Lane, Status, Task
from fl_server.core.state import RunState


class FrozenTensors:
    """Which tensors are wanted is not stored, since a client that waits asks again."""

    def __init__(self, config: Config, state: RunState, fleet: Fleet) -> None:
        self._norm = config.norm
        self._deadline_s = config.round.deadline_s
        self._state = state
        self._fleet = fleet
        self._wanted: set[str] = set()

    @property
    def _built(self) -> Mapping[str, str]:
        return self._state.manifest.built if self._state.manifest else {}

    def differing(self, digests: Mapping[str, str]) -> list[str]:
        """Returns the run's frozen tensors that a client with these digests has built otherwise."""
        return [name for name, digest in self._built.items() if digests.get(name) != digest]

    def lacking(self, names: Iterable[str]) -> list[str]:
        """Returns those of these tensors that the server does not have."""
        held = {name for supplied in self._state.run.supplied.values() for name in supplied}
        return [name for name in names if name in self._built and name not in held]

    def ask_for(self, names: Iterable[str]) -> None:
        self._wanted.update(names)
        self._fleet.has_changed = True

    def bundles_for(self, client: Client) -> tuple[str, ...] | None:
        """Returns the blobs that a client needs with every model, or None while some are lost."""
        if not client.differs:
            return ()
        if lost := self.lacking(client.differs):
            self.ask_for(lost)
            return None
        differs, supplied = set(client.differs), self._state.run.supplied
        return tuple(digest for digest, names in supplied.items() if differs.intersection(names))

    def advance(self) -> None:
        """Asks one client at a time for the wanted tensors."""
        state, fleet = self._state, self._fleet
        if not self._wanted or state.run.version < 0:
            return
        for task in state.select(Lane.SUPPLY, *WORKABLE):
            if task.client in fleet.online and state.age_of(task) < self._deadline_s:
                return
            if task.client in fleet.online:
                fleet.blame(state.clients[task.client])
            fleet.withdraw(task)
        self._wanted = set(self.lacking(self._wanted))
        holders = [c for c in fleet.available() if self._wanted.isdisjoint(c.differs)]
        if self._wanted and not holders and self._norm.exchanges(state.run.version):
            holders = self._free_a_holder()
        if self._wanted and holders:
            client = min(holders, key=lambda client: client.failures)
            task = state.issue(client, Kind.SUPPLY, Lane.SUPPLY, 0, ())
            task.tensors = sorted(self._wanted)

    def _free_a_holder(self) -> list[Client]:
        """Takes one out of an exchange, in which it would await the client that awaits it."""
        for task in self._state.select(Lane.ROUND, *WORKABLE, kind=Kind.TRAINING):
            client = self._state.clients[task.client]
            if client.name in self._fleet.online and self._wanted.isdisjoint(client.differs):
                self._fleet.withdraw(task)
                return [client]
        return []

    def end(self) -> None:
        """Withdraws any request, which would keep its client from fetching the last model."""
        for task in self._state.select(Lane.SUPPLY, *WORKABLE):
            self._fleet.withdraw(task)

    def supplied(self, task: Task) -> None:
        """Takes in the result of a supply task."""
        state = self._state
        state.run.supplied[task.digest] = task.tensors
        state.save(state.run)
        state.move(task, Status.APPLIED)
        state.effects.woken.update(c.name for c in state.clients.values() if c.differs)

    def first_weights_hold(self, names: Iterable[str]) -> None:
        """Notes the frozen tensors that came with version 0, and so travel with it."""
        state, held = self._state, set(names)
        if state.manifest and held:
            built = {name: digest for name, digest in self._built.items() if name not in held}
            state.manifest = state.effects.manifest = replace(state.manifest, built=built)

    def lose(self, digest: str) -> None:
        if self._state.run.supplied.pop(digest, None):
            self._state.save(self._state.run)
