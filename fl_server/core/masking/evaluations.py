"""Evaluations whose moments and scores are masked. Each pass is a sum of its own."""

from collections.abc import Set

from fedkeel.privacy.shares import FEWEST_MEMBERS
from fedkeel.protocol.tasks import Kind
from fedkeel.settings.config import Config
from fl_server.core.clients.evaluators import Evaluators
from fl_server.core.clients.fleet import Fleet
from fl_server.core.effects import Abandoned, Masked, Product, Serve, Tally
from fl_server.core.evaluations import Evaluations, Stage
from fl_server.core.masking.sums import Abandon, Call, MaskedSums
from fl_server.core.policies.base import RoundPolicy
from fl_server.core.policies.best_effort import SCORE_TRIES
from fl_server.core.records import Client, Lane, Task, Version
from fl_server.core.state import RunState


def _scores_in_the_clear(client: Client) -> bool:
    """Returns whether a client is a central test set: it never trains, and asks for no masking."""
    return not (client.samples or client.fewest_in_sum)


class _CentralTestSets(Evaluators):
    """The part of an evaluation that is not masked."""

    def with_test_data(self) -> list[Client]:
        return [client for client in super().with_test_data() if _scores_in_the_clear(client)]

    def working(self) -> list[Task]:
        return [task for task in super().working() if not task.sum]

    def scores(self) -> list[Task]:
        return [task for task in super().scores() if not task.sum]


class MaskedEvaluations(Evaluations):
    def __init__(self, config: Config, state: RunState, fleet: Fleet, policy: RoundPolicy) -> None:
        super().__init__(config, state, fleet, policy)
        self.sums = MaskedSums(config, state, fleet, policy, Lane.EVALUATION)
        self._everyone = self.evaluators
        self._central = _CentralTestSets(state, fleet)
        self._tries = 0

    def _enter(self, stage: Stage | None) -> None:
        record = self.sums.current
        if record and Stage(record.version, record.kind) != stage:
            self.sums.end()
        if stage != self._stage:
            self._central.begin_attempt(0)
            self._tries = 0
        super()._enter(stage)

    def _free(self) -> list[Client]:
        return self.evaluators.without_task(self._fleet.available())

    def _issue(self, kind: Kind, version: Version, client: Client) -> Task:
        return self._state.issue(client, kind, Lane.EVALUATION, version.number, version.served)

    def _wait_without_deadline(self) -> None:
        self._await_unavailable()
        self.sums.restart_clock()

    def _collect_moments(self, version: Version) -> None:
        number, attempt = version.number, self.evaluators.attempt
        if self._fleet.unavailable and self._policy.quorum_needs_unavailable(frozenset(), number):
            self._wait_without_deadline()

        def recruit(asked: Set[str], counted: Set[str]) -> list[Client]:
            return self._policy.summands(
                number, attempt, self._free(), asked, counted, trains=False
            )

        call = Call(
            number,
            Kind.STATISTICS,
            recruit,
            lambda client: self._issue(Kind.STATISTICS, version, client),
            fewest=self._config.fewest_updates,
            quorum=self._rules.quorum or 0,
            target=self._rules.clients,
        )
        match self.sums.advance(call):
            case Masked() as masked:
                self._start(Serve(version, self.sums.survivors_tasks(Kind.STATISTICS), masked))
            case Abandon(why, lacks_clients):
                self._state.effects.notes.append(Abandoned(number, why))
                self.sums.end()
                if lacks_clients:
                    self._fleet.end_all_rests()
                self.evaluators.begin_attempt(attempt + 1)

    def _score(self, version: Version) -> None:
        central, policy = self._central, self._policy
        if self._fleet.unavailable and policy.scoring_needs_unavailable(central):
            self.awaits_unavailable = True
            central.restart_clocks()
        central.ask(policy.scorers(central), Kind.EVALUATION, version)
        central.note_work()
        has_ended, masked = self._sum_scores(version)
        if self.awaits_unavailable or not (has_ended and policy.scoring_is_complete(central)):
            return
        scores = central.scores() + (self.sums.survivors_tasks(Kind.EVALUATION) if masked else [])
        if masked or (scores and all(task.digest for task in scores)):
            self._start(Tally(version, scores, masked))
        else:
            self._record(version, scores, Product())

    def _sum_scores(self, version: Version) -> tuple[bool, Masked | None]:
        """Returns whether the masked part of an evaluation has ended, and its sum if it has one.

        A client's score is the same each time, so it never enters a second sum with other
        clients once shares of a first may be out.
        """
        holders = [c for c in self._everyone.with_test_data() if not _scores_in_the_clear(c)]
        is_fixed = not self._policy.allows_intervention
        if self.sums.current is None:
            if 0 < len(holders) < FEWEST_MEMBERS:
                self._give_up(version, f"a masked sum of scores needs {FEWEST_MEMBERS} clients")
            has_had_its_tries = version.scores_opened or self._tries >= SCORE_TRIES
            if len(holders) < FEWEST_MEMBERS or (has_had_its_tries and not is_fixed):
                return True, None
        fewest = len(holders) if is_fixed else FEWEST_MEMBERS
        # Once the scores are in, the others' shares can open the sum without an absent member.
        may_wait = self._fleet.unavailable and not self._is_revealing
        if may_wait and self._fleet.needs_unavailable(holders, frozenset(), fewest):
            self._wait_without_deadline()

        def recruit(asked: Set[str], counted: Set[str]) -> list[Client]:
            free = {c.name for c in self.evaluators.without_task(holders)} if is_fixed else None
            if free is None:
                free = {client.name for client in self._free()}
                free -= asked if len(counted) + len(free - asked) >= fewest else set()
            return [client for client in holders if client.name in free]

        def issue(client: Client) -> Task:
            return self._issue(Kind.EVALUATION, version, client)

        outcome = self.sums.advance(Call(version.number, Kind.EVALUATION, recruit, issue, fewest))
        if self._is_revealing and not version.scores_opened:
            version.scores_opened = True
            self._state.save(version)
        if isinstance(outcome, Abandon):
            is_hopeless = is_fixed and not self._splits_can_be_hidden(holders)
            self._tries += 1
            self._give_up(version, outcome.why)
            self.sums.end()
            return is_hopeless, None
        return outcome is not None, outcome

    @property
    def _is_revealing(self) -> bool:
        return self.sums.current is not None and self.sums.current.step is Kind.REVEAL

    @staticmethod
    def _splits_can_be_hidden(holders: list[Client]) -> bool:
        counts = (
            sum(bool(client.test_samples) for client in holders),
            sum(bool(client.validation_samples) for client in holders),
        )
        return max(counts) >= FEWEST_MEMBERS

    def _give_up(self, version: Version, why: str) -> None:
        what = f"the masked scores of round {version.number}: {why}"
        if self._state.run.last_failure != what:
            self._state.note_failure(what)
            self._state.effects.notes.append(Abandoned(version.number, what))

    def done(self, job: Serve | Tally, product: Product) -> None:
        super().done(job, product)
        self.sums.end()

    def spoiled(self, tasks: list[Task]) -> None:
        super().spoiled(tasks)
        self.sums.end()
