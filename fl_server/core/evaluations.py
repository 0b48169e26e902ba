"""Evaluations: give a version its serving statistics if it lacks them, and then have it scored."""

from itertools import islice
from typing import NamedTuple

from fedkeel.protocol.tasks import TEST, VALIDATION, Kind
from fedkeel.settings.config import Config
from fl_server.core.clients.evaluators import Evaluators
from fl_server.core.clients.fleet import Fleet
from fl_server.core.effects import (
    Abandoned,
    BudgetsSpent,
    Evaluated,
    Product,
    Serve,
    StoppedEarly,
    Tally,
)
from fl_server.core.policies.base import RoundPolicy
from fl_server.core.records import MOVES, Lane, Scores, Status, Task, Version
from fl_server.core.retries import Retries
from fl_server.core.scoring.pooling import MASKED, pooled
from fl_server.core.state import RunState

BACKLOG = 4  # Versions that may wait for evaluation, each holding its blobs on disk.
MOST_UNSCORED = 100  # Clients that a version's record names for a failing evaluation.


class Stage(NamedTuple):
    """The version that is being worked on, and whether it is being measured or scored."""

    version: int
    kind: Kind


class Evaluations:
    """Evaluates versions one at a time, oldest first, while rounds go on."""

    def __init__(self, config: Config, state: RunState, fleet: Fleet, policy: RoundPolicy) -> None:
        self._config = config
        self._rules = config.round
        self._state = state
        self._fleet = fleet
        self._policy = policy
        self.evaluators = Evaluators(state, fleet)
        self.job: Serve | Tally | None = None
        self.retries = Retries(state)
        self.awaits_unavailable = False  # Too few devices are within their owners' terms.
        self._stage: Stage | None = None
        if state.run.version >= state.last_round and state.run.version in state.versions:
            self.consider(state.current)  # A restart may find the last version unscored.

    def due(self) -> list[Version]:
        """Returns the versions that wait for their evaluation, oldest first."""
        versions = (version for version in self._state.versions.values() if version.due)
        return sorted(versions, key=lambda version: version.number)

    def consider(self, version: Version) -> None:
        """Queues an unscored version if it is the last, or if `evaluation.every` asks for it.

        First weights that are not random are scored too, since training may only make them worse.
        """
        every = self._config.evaluation.every
        is_last = version.number >= self._state.last_round
        is_regular = every > 0 and version.number > 0 and version.number % every == 0
        is_given = version.number == 0 and (
            self._config.model.weights or self._state.run.pretrained
        )
        has_room = self._policy.waits_for_evaluations or len(self.due()) < BACKLOG
        if not version.scored and (is_last or is_given or (is_regular and has_room)):
            version.due = True
            self._state.save(version)

    @property
    def _precedes_next_round(self) -> bool:
        """Whether each evaluation must end before the next round begins.

        That round would change the personal state that is scored, or patience may call it off.
        """
        order_matters = bool(self._config.personal or self._config.evaluation.patience)
        return self._policy.waits_for_evaluations and order_matters

    @property
    def holds_rounds(self) -> bool:
        """Whether rounds must stand still until evaluations have caught up."""
        if not self._policy.waits_for_evaluations:
            return False
        due = self.due()
        backlog = 0 if self._precedes_next_round else BACKLOG
        return len(due) > backlog or any(map(self._needs_measuring, due))

    def _needs_measuring(self, version: Version) -> bool:
        """Returns whether a version lacks serving statistics that no round is going to give it."""
        if version.serving is not None:
            return False
        is_being_trained = self._state.run.version == version.number < self._state.last_round
        round_measures_it = (
            is_being_trained
            and self._config.norm.measures
            and not self._precedes_next_round
            and version.sent == version.weights
        )
        return not round_measures_it

    def advance(self) -> None:
        """Takes the oldest due version as far as it can go, and the next if that one is done."""
        self.awaits_unavailable = False
        while not (self.job or self.retries.waiting):
            version = next(iter(self.due()), None)
            if version and version.serving is not None:
                self._enter(Stage(version.number, Kind.EVALUATION))
                self._score(version)
            elif version and self._needs_measuring(version):
                self._enter(Stage(version.number, Kind.STATISTICS))
                self._measure(version)
            else:
                self._enter(None)
            if version is None or version.due:
                return

    def _enter(self, stage: Stage | None) -> None:
        """Begins a stage unless it has begun, and withdraws the tasks of any other."""
        if stage is not None and stage == self._stage:
            return
        self._stage = stage
        self.evaluators.begin_attempt(0)
        for task in self._state.select(Lane.EVALUATION, *MOVES):
            if not task.sum and Stage(task.version, task.kind) != stage:
                self._fleet.withdraw(task)

    def _measure(self, version: Version) -> None:
        """Collects moments for serving alone. They never move the training statistics."""
        state, budgets = self._state, self._fleet.budgets
        if self._config.privacy.epsilon is not None:
            trainers = [client for client in self._policy.population() if not client.blocked]
            paid = {task.client for task in state.select(Lane.EVALUATION, *MOVES)}
            if budgets.are_spent(trainers, paid, False, version.number):
                state.effects.notes.append(BudgetsSpent(version.number, training=False))
                state.note_failure("too few clients have privacy budget left to measure it")
                self._record(version, [], Product())
                return
        self._collect_moments(version)

    def _start(self, job: Serve | Tally) -> None:
        self.job = job
        self._state.effects.jobs.append(job)

    def _collect_moments(self, version: Version) -> None:
        rules, evaluators = self._rules, self.evaluators
        moments = evaluators.moments()
        measured = {task.client for task in moments}
        if self._fleet.unavailable and self._policy.quorum_needs_unavailable(
            measured, version.number
        ):
            self._await_unavailable()
        expired = self._policy.timed_out(evaluators.elapsed, rules.deadline_s)
        if len(moments) < rules.clients and not expired:
            measurers = self._policy.measurers(evaluators, version.number)
            evaluators.ask(measurers, Kind.STATISTICS, version)
        more_may_come = evaluators.working() and not expired
        needed = rules.clients if more_may_come else rules.fewest
        if len(moments) >= needed:
            self._start(Serve(version, moments))
        elif expired:
            self._abandon_measuring(version, len(moments))

    def _await_unavailable(self) -> None:
        """Keeps the deadline from coming, since it would only punish the devices' owners."""
        self.awaits_unavailable = True
        self.evaluators.restart_clocks()

    def _abandon_measuring(self, version: Version, received: int) -> None:
        why = f"{received} clients measured it for serving, and the quorum is {self._rules.fewest}"
        self._state.effects.notes.append(Abandoned(version.number, why))
        # The next attempt measures the same weights, so these tasks' moments stay welcome.
        for task in self.evaluators.working():
            task.overdue = True
            if task.status is Status.OPEN:
                self._fleet.release(task)
        self._fleet.end_all_rests()
        self.evaluators.begin_attempt(self.evaluators.attempt + 1)

    def _score(self, version: Version) -> None:
        evaluators = self.evaluators
        if self._fleet.unavailable and self._policy.scoring_needs_unavailable(evaluators):
            self._await_unavailable()
        evaluators.ask(self._policy.scorers(evaluators), Kind.EVALUATION, version)
        evaluators.note_work()
        if self.awaits_unavailable or not self._policy.scoring_is_complete(evaluators):
            return
        scores = evaluators.scores()
        if scores and all(task.digest for task in scores):  # They came with class counts.
            self._start(Tally(version, scores))
        else:
            self._record(version, scores, Product())

    def _record(self, version: Version, scores: list[Task], tallied: Product) -> None:
        """Ends a version's evaluation with these scores, of which there may be none."""
        state = self._state
        version.due, version.reviewed = False, True
        splits = {task.client: task.score.splits for task in scores if not task.sum}
        splits[MASKED] = tallied.summed_scores
        holders = [c for c in self.evaluators.with_test_data() if c.name not in splits]

        def of_split(split: str, held: int) -> Scores:
            """`held` is the samples of the clients that gave no score in the clear."""
            by_client = {client: own[split] for client, own in splits.items() if split in own}
            summed = by_client[MASKED].samples if MASKED in by_client else 0
            label_std = self._config.model.label_std
            return pooled(by_client, max(held - summed, 0), tallied.scores.get(split), label_std)

        version.test = of_split(TEST, sum(client.test_samples for client in holders))
        validation = of_split(VALIDATION, sum(client.validation_samples for client in holders))
        version.validation = validation if validation.samples else None
        failing = (c for c in state.clients.values() if c.evaluation_error and not c.blocked)
        version.unscored = {c.name: c.evaluation_error for c in islice(failing, MOST_UNSCORED)}
        for task in scores:
            state.move(task, Status.APPLIED)
        state.save(version)
        counted = state.ranking.add(version)
        criterion, seconds = state.ranking.criterion, self.evaluators.elapsed
        too_small = not counted and criterion.merit(version) is not None
        unranked = criterion.why_unranked(version)
        state.effects.notes.append(Evaluated(version, seconds, too_small, unranked))
        if counted:
            self._stop_if_out_of_patience()
        state.retire_versions()

    def _stop_if_out_of_patience(self) -> None:
        """Counts an evaluation, and stops the run if too many have brought no new best."""
        state, patience = self._state, self._config.evaluation.patience
        # The run's own count starts again at each stop, so a run that goes on has its patience.
        state.run.unimproved = min(state.run.unimproved + 1, state.ranking.unimproved)
        state.save(state.run)
        if patience and state.run.unimproved >= patience and state.run.version < state.last_round:
            if self._precedes_next_round:
                state.stop_after(state.run.version)
            else:  # The next round is already open, and still closes.
                state.stop_after(state.run.version + 1)
            state.effects.notes.append(StoppedEarly(state.last_round, patience))

    def done(self, job: Serve | Tally, product: Product) -> None:
        """Stores the serving statistics or the metrics that the job has made."""
        self.job = None
        self.retries.succeeded()
        if isinstance(job, Tally):
            self._record(job.base, job.scores, product)
            return
        job.base.serving = product.statistics
        self._state.note_bounded(job.base.number, product.bounded, job.base)
        self._state.save(job.base)
        self._fleet.budgets.show_in_newest()
        for task in job.moments:
            self._state.move(task, Status.APPLIED)

    def spoiled(self, tasks: list[Task]) -> None:
        """Discards the results that the job could not use, so that they are asked for again."""
        if isinstance(self.job, Tally):
            self._stage = None  # A stage asks each client only so often.
        self.job = None
        for task in tasks:
            self._state.move(task, Status.DISCARDED)
