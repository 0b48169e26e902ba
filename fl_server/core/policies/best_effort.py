"""What deadline and asynchronous rounds share: they make do with the clients that are there."""

from collections.abc import Set

from fl_server.core.clients.evaluators import Evaluators
from fl_server.core.policies.base import RoundPolicy
from fl_server.core.records import WORKABLE, Client, Lane, Task

SCORE_TRIES = 3  # How often one client is asked for its score of one version.
OFFLINE_LEASES = 3  # How long an evaluation waits while every client with test data is offline.


class BestEffortPolicy(RoundPolicy):
    """Draws from the available clients, replaces those that go, and limits every wait."""

    allows_intervention = True
    waits_for_evaluations = False

    def population(self) -> list[Client]:
        return [client for client in self._state.clients.values() if client.samples]

    def can_reassign(self, task: Task) -> bool:
        return True

    def timed_out(self, waited: float, limit: float) -> bool:
        return waited >= limit

    def _draw(self, places: int) -> list[Client]:
        """Returns the clients to add to the open round, so that at most `places` are at work."""
        rules, run, cohort = self._rules, self._state.run, self._cohort
        working = cohort.count_working()
        vacancies = places - working
        if vacancies <= 0 or self.toward_target() >= rules.clients:
            return []
        free, drawn = cohort.free(), set(run.drawn)
        fresh = [client for client in free if client.name not in drawn]
        chosen = self._fleet.draw(fresh, vacancies, run.version, run.attempt)
        run.drawn += [client.name for client in chosen]
        # A client that has failed in this attempt is drawn again only if the quorum needs it.
        short_of_quorum = rules.fewest - working - cohort.count_updates()
        still_needed = min(short_of_quorum, vacancies) - len(chosen)
        if still_needed > 0:
            again = [client for client in free if client.name in drawn]
            chosen += self._fleet.draw(again, still_needed, run.version, run.attempt)
        return chosen

    def summands(
        self,
        version: int,
        attempt: int,
        free: list[Client],
        asked: Set[str],
        counted: Set[str],
        trains: bool,
    ) -> list[Client]:
        draw, free = self._fleet.draw, [client for client in free if client.name not in counted]
        fresh = [client for client in free if client.name not in asked]
        chosen = draw(fresh, self._rules.cohort - len(counted), version, attempt, trains)
        # A client that has failed in this attempt is drawn again only if the quorum needs it.
        again = [client for client in free if client.name in asked]
        short = self._fewest_members - len(counted) - len(chosen)
        return chosen + draw(again, short, version, attempt, trains)

    def measurers(self, evaluators: Evaluators, version: int) -> list[Client]:
        rules, fleet = self._rules, self._fleet
        engaged = len(evaluators.moments()) + len(evaluators.working())
        if engaged >= rules.cohort:
            return []
        free = evaluators.without_task(fleet.available())
        fresh = [client for client in free if client.name not in evaluators.times_asked]
        if chosen := fleet.draw(fresh, rules.cohort - engaged, version, evaluators.attempt, False):
            return chosen
        short_of_quorum = max(rules.fewest - engaged, 0)
        return fleet.draw(free, short_of_quorum, version, evaluators.attempt, False)

    def _with_tries_left(self, evaluators: Evaluators) -> set[str]:
        names = (client.name for client in evaluators.with_test_data())
        return {name for name in names if evaluators.times_asked[name] < SCORE_TRIES}

    def scorers(self, evaluators: Evaluators) -> list[Client]:
        if self.timed_out(evaluators.elapsed, self._rules.deadline_s):
            return []
        wanted = self._with_tries_left(evaluators)
        free = evaluators.without_task(self._fleet.available())
        return [client for client in free if client.name in wanted]

    def scoring_is_complete(self, evaluators: Evaluators) -> bool:
        if self.timed_out(evaluators.elapsed, self._rules.deadline_s):
            return True
        if evaluators.working():
            return False
        if evaluators.scores() or not self._with_tries_left(evaluators):
            return True
        return self.timed_out(evaluators.idle_for, OFFLINE_LEASES * self._rules.lease_s)

    def quorum_needs_unavailable(self, counted: Set[str], version: int) -> bool:
        return self._fleet.needs_unavailable(self.population(), counted, self._rules.fewest)

    def scoring_needs_unavailable(self, evaluators: Evaluators) -> bool:
        scored = {task.client for task in evaluators.scores()}
        return self._fleet.needs_unavailable(evaluators.with_test_data(), scored, needed=1)

    def missing_trainers(self, counted: Set[str]) -> list[str]:
        free = {client.name for client in self._cohort.free()}
        return self._fleet.names_online_first(self.population(), without=counted | free)

    def missing_measurers(self, counted: Set[str], version: int) -> list[str]:
        if len(counted) >= self._rules.fewest:
            return []
        return self._fleet.names_online_first(self.population(), without=counted)

    def missing_scorers(self, counted: Set[str], evaluators: Evaluators) -> list[str]:
        if self._state.select(Lane.EVALUATION, *WORKABLE):
            return []  # The evaluation ends when those at work have finished.
        return self._fleet.names_online_first(evaluators.with_test_data(), without=counted)
