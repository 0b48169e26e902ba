"""Deterministic rounds: the seed alone decides who works, and each is awaited without limit."""

from collections.abc import Set

from fedkeel.protocol.tasks import Kind
from fl_server.core.clients.evaluators import Evaluators
from fl_server.core.policies.base import Decision, RoundPolicy
from fl_server.core.records import Client, Task


class DeterministicPolicy(RoundPolicy):
    """Nothing that depends on timing, or on an operator, may change the weights or the scores."""

    allows_intervention = False
    waits_for_evaluations = True

    def fill(self, elapsed: float) -> None:
        run = self._state.run
        if not run.drawn:
            run.drawn = [client.name for client in self._cohort_of(run.version)]
        if self._cohort.count_working() + self._cohort.count_updates() >= len(run.drawn):
            return
        engaged = self._cohort.engaged()
        for name in run.drawn:
            if name not in engaged and not self._fleet.sidelined(name):
                client = self._state.clients[name]
                self._cohort.await_if_often_late(self._cohort.enlist(client))

    def population(self) -> list[Client]:
        clients = self._state.clients.values()
        return [client for client in clients if client.samples and client.rostered]

    def _cohort_of(self, version: int, trains: bool = True) -> list[Client]:
        """Returns the clients that work on a version, which are the same in every attempt."""
        return self._fleet.draw(self.population(), self._rules.clients, version, 0, trains)

    def summands(
        self,
        version: int,
        attempt: int,
        free: list[Client],
        asked: Set[str],
        counted: Set[str],
        trains: bool,
    ) -> list[Client]:
        cohort = self._cohort_of(version, trains)
        if trains:
            self._state.run.drawn = [client.name for client in cohort]
        wanted = [c for c in cohort if c.name not in counted and not self._fleet.sidelined(c.name)]
        return wanted[: self._rules.clients - len(counted)]

    def can_reassign(self, task: Task) -> bool:
        return task.kind is Kind.INITIAL  # Any client makes the same first weights.

    def decide(self, elapsed: float) -> Decision:
        return Decision.COMMIT if self._ready_to_commit() else Decision.WAIT

    def timed_out(self, waited: float, limit: float) -> bool:
        return False

    def measurers(self, evaluators: Evaluators, version: int) -> list[Client]:
        return evaluators.without_task(self._cohort_of(version, trains=False))

    def scorers(self, evaluators: Evaluators) -> list[Client]:
        return evaluators.without_task(evaluators.with_test_data())

    def scoring_is_complete(self, evaluators: Evaluators) -> bool:
        return len(evaluators.scores()) >= len(evaluators.with_test_data())

    def quorum_needs_unavailable(self, counted: Set[str], version: int) -> bool:
        return self._fleet.needs_unavailable(self._cohort_of(version), counted, self._rules.clients)

    def scoring_needs_unavailable(self, evaluators: Evaluators) -> bool:
        holders, scored = evaluators.with_test_data(), {task.client for task in evaluators.scores()}
        return self._fleet.needs_unavailable(holders, scored, len(holders))

    def missing_trainers(self, counted: Set[str]) -> list[str]:
        return [name for name in self._state.run.drawn if name not in counted]

    def missing_measurers(self, counted: Set[str], version: int) -> list[str]:
        return self._fleet.names_online_first(self._cohort_of(version, False), without=counted)

    def missing_scorers(self, counted: Set[str], evaluators: Evaluators) -> list[str]:
        return self._fleet.names_online_first(evaluators.with_test_data(), without=counted)
