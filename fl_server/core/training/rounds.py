"""Rounds: open one, take moments and then updates, and commit or abandon it."""

from collections.abc import Sequence

from fedkeel.protocol.tasks import PRETRAINED, Kind
from fedkeel.settings.config import Config
from fl_server.core.clients.cohort import Cohort
from fl_server.core.clients.fleet import Fleet
from fl_server.core.effects import (
    Abandoned,
    Barrier,
    BudgetsSpent,
    Commit,
    Committed,
    Job,
    Masked,
    Product,
    Start,
)
from fl_server.core.policies.base import Decision, RoundPolicy
from fl_server.core.records import MOVES, Lane, Status, Task, Version
from fl_server.core.retries import Retries
from fl_server.core.scoring.pooling import mean_loss, mean_reports
from fl_server.core.state import RunState
from fl_server.core.training.extension import RoundExtension


class Rounds:
    """Runs one round after another. The policy draws each cohort, and says when to close.

    Timers are not stored: a restart gives the open round a whole deadline again.
    """

    def __init__(
        self,
        config: Config,
        state: RunState,
        fleet: Fleet,
        cohort: Cohort,
        policy: RoundPolicy,
        retries: Retries,
        extensions: Sequence[RoundExtension],
    ) -> None:
        self._config = config
        self._rules = config.round
        self._state = state
        self._fleet = fleet
        self._policy = policy
        self._extensions = extensions
        self.cohort = cohort
        self.retries = retries
        self.job: Job | None = None  # The aggregation that is running.
        self.awaits_unavailable = False  # Too few devices are within their owners' terms.
        self._attempt_began: float | None = None
        self._round_began: float | None = None
        # The settings may have changed, and with fewer rounds the open one may not be wanted.
        self._end_outdated_tasks()
        if self.finished:
            self._end_attempt(next_attempt=0)

    @property
    def finished(self) -> bool:
        """Whether the last round has been committed."""
        return self._state.run.version >= self._state.last_round

    def missing(self) -> int:
        """Returns how many more clients must join before round 1."""
        unfit = self._fleet.unfit
        clients = [client for client in self._state.clients.values() if client.name not in unfit]
        roster = self._rules.roster or self._rules.clients
        # A block can be lifted later, but not in a deterministic run.
        may_unblock = self._policy.allows_intervention
        trainers = sum(1 for c in clients if c.samples and (may_unblock or not c.blocked))
        return max(roster - len(clients), min(roster, self._rules.clients) - trainers, 0)

    def advance(self) -> None:
        """Takes the open round as far as the results so far and the time allow."""
        state = self._state
        self.awaits_unavailable = self._needs_unavailable()
        if self.job or self.finished or self.retries.waiting:
            return
        if state.run.paused:  # The round gets a whole deadline again afterwards.
            self._attempt_began = self._round_began = None
            return
        if state.run.version < 0:
            self._get_first_weights()
            return
        if not state.run.started:
            if self.missing():
                return
            self._close_roster()
        if not self._out_of_budget():
            self._advance_attempt(self._time_attempt())

    def _out_of_budget(self) -> bool:
        """Ends the run, and returns True, if too few clients have privacy budget left."""
        state, budgets = self._state, self._fleet.budgets
        if self._config.privacy.epsilon is None:
            return False
        trainers = [client for client in self._policy.population() if not client.blocked]
        if not budgets.are_spent(trainers, self.cohort.engaged(), True, state.run.version):
            return False
        state.stop_after(state.run.version)
        state.effects.notes.append(BudgetsSpent(state.run.version, training=True))
        self._end_attempt(next_attempt=0)
        self._end_outdated_tasks()
        budgets.show_in_newest()
        return True

    def _advance_attempt(self, elapsed: float) -> None:
        if not any(extension.freezes_cohort() for extension in self._extensions):
            self._policy.fill(elapsed)
        for extension in self._extensions:
            if why := extension.advance(elapsed):
                self._abandon(why)
                return
        self._close(elapsed)
        still_open = not self.job and self._attempt_began is not None
        if still_open:
            self._pass_barrier(elapsed)

    def _needs_unavailable(self) -> bool:
        """Returns whether the run can go on once, and only once, unavailable devices are back."""
        state, fleet = self._state, self._fleet
        if not fleet.unavailable or self.job or self.finished or state.run.paused:
            return False
        if not state.run.started and (missing := self.missing()):
            return missing <= len(fleet.unavailable.keys() - state.clients.keys())
        if not state.run.started:  # Any one client can make the first weights.
            return fleet.needs_unavailable(state.clients.values(), frozenset(), needed=1)
        delivered = {task.client for task in self.cohort.updates()}
        return self._policy.quorum_needs_unavailable(delivered, state.run.version)

    def _close_roster(self) -> None:
        state = self._state
        state.run.started = True
        state.save(state.run)
        for client in state.clients.values():
            client.rostered = not client.blocked
            state.save(client)

    def _time_attempt(self) -> float:
        """Returns the seconds since the attempt began, and starts its clock if it is new."""
        now = self._state.now
        if self._attempt_began is None:
            self._attempt_began = now
            for extension in self._extensions:
                extension.attempt_started()
        if self._round_began is None:
            self._round_began = now
        if self.awaits_unavailable:  # It keeps its updates, and gets a whole deadline afterwards.
            self._attempt_began = now
        return now - self._attempt_began

    def _start(self, job: Job) -> None:
        self.job = job
        self._state.effects.jobs.append(job)

    def _get_first_weights(self) -> None:
        """Asks one client at a time for the first weights, and makes version 0 of them."""
        state = self._state
        if self._config.model.weights and not state.run.stock:
            return
        if uploads := state.received(Lane.ROUND, Kind.INITIAL):
            self._start(Start(uploads[0]))
        elif tasks := self.cohort.working():
            if self.cohort.past_deadline(tasks[0]):
                self._fleet.release(tasks[0])
        elif clients := self.cohort.free():
            client = min(clients, key=lambda client: client.failures)
            task = state.issue(client, Kind.INITIAL, Lane.ROUND, 0, filter(None, [state.run.stock]))
            assert state.manifest
            task.tensors = list(state.manifest.built)

    # The statistics phase.

    def measured(self, task: Task, status_before: Status) -> None:
        """Gives a client whose moments were accepted its training task.

        Under a norm that measures, nothing else creates a training task.
        """
        state = self._state
        client = state.clients[task.client]
        client.measured = task.version
        state.save(client)
        is_current = task.version == state.run.version
        is_repeat = any(
            (other.lane, other.kind, other.status) == (task.lane, task.kind, task.status)
            for other in state.tasks_of[task.client].values()
            if other is not task
        )
        if not is_current or is_repeat or state.run.barrier:
            state.move(task, Status.DISCARDED)
        status = Status.HELD if self._rules.barrier and is_current else status_before
        training = state.issue(
            client, Kind.TRAINING, Lane.ROUND, task.version, task.bundles, status
        )
        training.samples, training.sum = task.samples, task.sum
        training.awaited, training.overdue = task.awaited, task.overdue

    def _pass_barrier(self, elapsed: float) -> None:
        """Pools the moments once enough have come, and then lets the held tasks train."""
        state, rules = self._state, self._rules
        held = state.select(Lane.ROUND, Status.HELD)
        if not held:
            return
        if state.run.barrier:
            for task in held:
                task.bundles.append(state.run.barrier)
                state.move(task, Status.OPEN)
            return
        moments = self.cohort.moments()
        on_target = len(held) + self._policy.toward_target() >= rules.clients
        has_quorum = len(held) + self.cohort.count_updates() >= rules.fewest
        # Stragglers get half the deadline, which leaves the other half for training.
        measuring_over = (
            not self.cohort.count_working(Kind.STATISTICS) or elapsed >= rules.deadline_s / 2
        )
        if moments and (on_target or (measuring_over and has_quorum)):
            self._start(Barrier(state.current, moments))

    # Closing.

    def _close(self, elapsed: float) -> None:
        """Commits, extends or abandons the round, if the policy says so."""
        match self._policy.decide(elapsed):
            case Decision.COMMIT:
                self._start_commit(self.cohort.updates(), self.cohort.moments())
            case Decision.EXTEND:
                self._fleet.end_all_rests()
                self._attempt_began = self._state.now
            case Decision.ABANDON:
                self._fleet.end_all_rests()
                received, quorum = len(self.cohort.updates()), self._rules.fewest
                self._abandon(f"{received} updates by the deadline, and the quorum is {quorum}")

    def _start_commit(
        self, updates: list[Task], moments: list[Task], masked: Masked | None = None
    ) -> None:
        base = self._state.current
        # The round's moments can serve the base only if they were measured on what is served.
        can_serve = base.sent == base.weights and len(moments) >= self._rules.fewest
        job = Commit(
            base,
            updates,
            moments,
            serve=base.serving is None and can_serve,
            clients=len(self._policy.population()),
            masked=masked,
        )
        for extension in self._extensions:
            job = extension.before_commit(job)
        self._start(job)

    def _abandon(self, why: str) -> None:
        """Discards the attempt's updates, so that the round is tried again."""
        state = self._state
        state.effects.notes.append(Abandoned(state.run.version + 1, why))
        dropped = self.cohort.updates()
        # Moments stay true of this version, but a barrier pools those of one cohort.
        if self._rules.barrier:
            dropped += self.cohort.moments()
        for task in dropped:
            state.move(task, Status.DISCARDED)
        self._end_attempt(next_attempt=state.run.attempt + 1)

    def _end_attempt(self, next_attempt: int) -> None:
        for extension in self._extensions:
            extension.attempt_ended()
        self._policy.end_attempt()
        run = self._state.run
        run.attempt = next_attempt
        run.drawn, run.barrier, run.bounded = [], "", {}
        self._attempt_began = None
        self._state.save(run)
        self._state.effects.collect = True

    # The ends of jobs.

    def done(self, job: Start | Commit | Barrier, product: Product) -> None:
        """Takes in what a job has made: a barrier's statistics, or the next version."""
        state = self._state
        self.job = None
        if isinstance(job, Barrier):
            self._store_barrier(job, product)
            return
        version = Version(
            state.run.version + 1,
            product.weights,
            product.sent,
            product.rule_state,
            product.objective_state,
            product.constants,
            product.exact,
            usual=product.usual,
        )
        if isinstance(job, Start):
            state.run.pretrained = bool(job.upload.totals.get(PRETRAINED))
        if not self._needs_statistics(version):
            version.serving = ""
        if isinstance(job, Commit):
            self._apply(job, version)
            if job.masked:
                version.loss = product.loss
            self._note_bounded(job, product, version)
            for extension in self._extensions:
                extension.after_commit(job, product, version)
            if job.serve:
                job.base.serving = product.statistics
                state.save(job.base)
        else:
            state.move(job.upload, Status.APPLIED)
        self.begin_version(version)

    def _store_barrier(self, job: Barrier, product: Product) -> None:
        state = self._state
        state.run.barrier = product.statistics
        state.note_bounded(state.run.version + 1, product.bounded, state.run)
        state.save(state.run)
        for task in self.cohort.moments():
            if task not in job.moments:  # It came while the job ran.
                state.move(task, Status.DISCARDED)

    def _needs_statistics(self, version: Version) -> bool:
        """Returns whether a version must be measured before it can be served."""
        norm, manifest = self._config.norm, self._state.manifest
        if version.number == 0 and (self._config.model.weights or self._state.run.pretrained):
            return False  # Given weights are served with the statistics that came with them.
        if norm.measures:
            return True
        is_averaged = self._config.average and version.number > 1
        has_layers = manifest and manifest.layers
        return bool(is_averaged and has_layers and norm.measures_average(version.number))

    def begin_version(self, version: Version) -> None:
        """Makes a version the newest, on which the next round opens."""
        state = self._state
        self._round_began = None
        self.retries.succeeded()
        self._end_attempt(next_attempt=0)
        state.run.version, state.run.failures, state.run.stock = version.number, 0, ""
        state.save(version)
        self._fleet.budgets.show_in_newest()
        self._end_outdated_tasks()

    def _apply(self, job: Commit, version: Version) -> None:
        """Marks the job's results as applied, and writes the round's history into `version`."""
        state = self._state
        for task in job.updates:
            client = state.clients[task.client]
            client.applied_task, client.misses, client.waits = task.id, 0, 0
            client.applied += 1
            state.save(client)
            version.updates[task.client] = job.base.number - task.version
        for task in job.updates + job.moments:
            state.move(task, Status.APPLIED)
        version.samples = sum(task.samples for task in job.updates)
        version.loss = mean_loss(job.updates)
        version.train_metrics = mean_reports(job.updates)
        version.attempts = state.run.attempt + 1
        version.seconds = 0 if self._round_began is None else state.now - self._round_began
        state.effects.notes.append(Committed(version))

    def _note_bounded(self, job: Commit, product: Product, version: Version) -> None:
        """Records which clients a limit cut down in this round, and clears the others' flags."""
        state = self._state
        version.bounded = dict(state.run.bounded)
        state.note_bounded(version.number, product.bounded, version)
        for task in job.updates:
            state.clients[task.client].bounded = version.bounded.get(task.client, "")
            state.save(state.clients[task.client])

    def _end_outdated_tasks(self) -> None:
        """Ends the tasks that are of no more use, such as those past `round.max_staleness`."""
        state = self._state
        for task in state.select(Lane.ROUND, *MOVES):
            staleness = state.run.version - task.version
            holds_moments = task.kind is Kind.STATISTICS and task.status is Status.RECEIVED
            is_spare_start = task.kind is Kind.INITIAL and state.run.version >= 0
            if self.finished or is_spare_start or (holds_moments and staleness > 0):
                self._fleet.withdraw(task)
            elif staleness > self._rules.max_staleness:
                client = state.clients[task.client]
                client.misses += 1
                state.save(client)
                if task.overdue:
                    self._fleet.blame(client, overdue=True)
                self._fleet.withdraw(task, Status.STALE)

    def spoiled(self, tasks: list[Task], why: str) -> None:
        """Discards the results that a job could not use, and tries the round again."""
        self.job = None
        for task in tasks:
            self._state.move(task, Status.DISCARDED)
        if self._state.run.version >= 0:
            self._abandon(why)
