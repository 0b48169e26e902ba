"""The server's state machine. Each method handles one event."""

from collections.abc import Collection, Mapping
from enum import StrEnum, auto
from typing import NamedTuple

from fedkeel.errors import Reason, Refusal, invalid
from fedkeel.privacy.accounting import Spend
from fedkeel.protocol.tasks import (
    APP_PARTS,
    MASKING_STEPS,
    Assignment,
    Kind,
    PollAnswer,
    Reply,
    Score,
)
from fedkeel.settings.config import MAX_CLIENTS, Config
from fedkeel.tensors.manifest import Manifest
from fl_server.core.clients.cohort import Cohort
from fl_server.core.clients.fleet import Fleet
from fl_server.core.clients.frozen import FrozenTensors
from fl_server.core.clients.subscribers import Subscribers
from fl_server.core.control import Control
from fl_server.core.dead_ends import DeadEnds
from fl_server.core.effects import (
    AggregationFailed,
    AwaitingDevices,
    Barrier,
    DiskLost,
    Effects,
    Job,
    Product,
    Serve,
    Start,
    Tally,
)
from fl_server.core.effects import inputs as inputs
from fl_server.core.evaluations import Evaluations
from fl_server.core.masking.evaluations import MaskedEvaluations
from fl_server.core.masking.rounds import MaskedRounds
from fl_server.core.masking.sums import MaskedSums
from fl_server.core.policies import policy_for
from fl_server.core.records import WORKABLE, Client, Excuse, Lane, Snapshot, Standing, Status, Task
from fl_server.core.retries import Retries
from fl_server.core.state import RunState
from fl_server.core.training.drift import DriftTracker
from fl_server.core.training.exchange import Average, Exchange, Part
from fl_server.core.training.extension import RoundExtension
from fl_server.core.training.objective_state import ObjectiveState
from fl_server.core.training.rounds import Rounds

REMEMBERED_INCARNATIONS = 8


class Caller(NamedTuple):
    """The client that makes a call. Each start of its process has a new incarnation."""

    client: str
    incarnation: int


class Claim(NamedTuple):
    """What a submitted result says of itself, before it is checked."""

    task: int
    kind: Kind  # TRAINING also stands for initial and supply tasks: all end in an upload.
    fingerprint: str  # Of its content, to tell a repeat from a conflict.
    version: int | None = None  # Given for uploads.

    def fits(self, task: Task) -> bool:
        """Returns whether the task is of the kind and version that are claimed."""
        is_weights = self.kind is Kind.TRAINING and task.kind in (Kind.INITIAL, Kind.SUPPLY)
        same_kind = task.kind is self.kind or is_weights
        return same_kind and self.version in (None, task.version)


class Phase(StrEnum):
    """What the run is doing, as `fedkeel status` and the metrics show it."""

    WAITING = auto()
    STATISTICS = auto()
    TRAINING = auto()
    AGGREGATION = auto()
    EVALUATION = auto()
    PAUSED = auto()
    OVER = auto()


class Federation:
    """The whole core. Give it the time with `at`, then events, then call `settle`.

    An event returns its answer or raises a Refusal. Neither may be sent before the effects that
    `settle` or `take_effects` returns are stored. `blocked` names the devices that were blocked in
    earlier runs.
    """

    def __init__(
        self, config: Config, snapshot: Snapshot, now: float, blocked: Collection[str] = ()
    ) -> None:
        self.config = config
        policy_type = policy_for(config)
        self.state = state = RunState(snapshot, now, config, policy_type.allows_intervention)
        self.fleet = fleet = Fleet(config, state, blocked)
        cohort, retries = Cohort(config, state, fleet), Retries(state)
        self.policy = policy = policy_type(config, state, fleet, cohort)
        self._exchange = Exchange(config, state, fleet, cohort, policy, retries)
        self.extensions: tuple[RoundExtension, ...] = (
            self._exchange,
            ObjectiveState(config, state),
            DriftTracker(state),
        )
        of_rounds = config, state, fleet, cohort, policy, retries, self.extensions
        self._sums: dict[Lane, MaskedSums] = {}
        self.rounds: Rounds
        self.evaluations: Evaluations
        if config.privacy.masking:
            self.rounds = rounds = MaskedRounds(*of_rounds)
            self.evaluations = evaluations = MaskedEvaluations(config, state, fleet, policy)
            self._sums = {Lane.ROUND: rounds.sums, Lane.EVALUATION: evaluations.sums}
        else:
            self.rounds = Rounds(*of_rounds)
            self.evaluations = Evaluations(config, state, fleet, policy)
        self.control = Control(
            config, state, fleet, policy, self.rounds, self.evaluations, self.extensions
        )
        self._subscribers = Subscribers(state)
        self._frozen = FrozenTensors(config, state, fleet)
        self._dead_ends = DeadEnds(config, state, fleet, policy, self.rounds, self.evaluations)
        self._aged_version, self._aged_since = state.run.version, now
        # Whether the run stands still only because devices are outside their owners' terms.
        self.awaits_unavailable = False
        if config.privacy.masking or config.privacy.level:
            # After a restore, these results may have been released since, or been in another sum.
            for task in [t for t in state.live.values() if state.clients[t.client].restored]:
                fleet.withdraw(task)
                state.run.summed_version = state.run.version
        for name in sorted(fleet.blocked & state.clients.keys()):
            if policy.allows_intervention and not state.clients[name].blocked:
                self.control.block(name)

    def at(self, now: float) -> None:
        """Sets the time, which never runs backwards."""
        self.state.now = max(self.state.now, now)

    def settle(self) -> Effects:
        """Does whatever the events and the time now allow, and returns the effects so far."""
        state = self.state
        for name in self.fleet.lapsed():
            if self._release(name):
                self.fleet.blame(state.clients[name])
        if not self.over:
            self._frozen.advance()
        # Round 0 is due before the roster has joined, and must be scored by the same clients.
        awaits_roster = not (state.run.started or self.rounds.finished) and self.rounds.missing()
        if not awaits_roster:
            self.evaluations.advance()
        if not self.evaluations.holds_rounds:
            was_finished = self.rounds.finished
            self.rounds.advance()
            if self.rounds.finished and not was_finished:  # The privacy budgets are spent.
                self.evaluations.consider(state.current)
                self.evaluations.advance()
        if self.over:
            self._frozen.end()
            state.effects.woken.update(self.fleet.online)
        self._subscribers.wake_on_news()
        self._note_wait_for_unavailable()
        self._dead_ends.look()
        is_idle = self.over or state.run.paused or self.awaits_unavailable
        if is_idle or self._aged_version != state.run.version:
            self._aged_version, self._aged_since = state.run.version, state.now
        self.fleet.has_changed = False
        return self.take_effects()

    def take_effects(self) -> Effects:
        """Returns the effects of the events so far, and leaves what they allow to `settle`."""
        effects, self.state.effects = self.state.effects, Effects()
        return effects

    @property
    def has_news(self) -> bool:
        """Whether the events since `settle` have changed a record, or who can be given work."""
        return self.state.effects.writes or self.fleet.has_changed

    def _note_wait_for_unavailable(self) -> None:
        only_evaluates = self.rounds.finished or self.evaluations.holds_rounds
        lane = self.evaluations if only_evaluates else self.rounds
        if lane.awaits_unavailable and not self.awaits_unavailable:
            self.state.effects.notes.append(AwaitingDevices(len(self.fleet.unavailable)))
        self.awaits_unavailable = lane.awaits_unavailable

    @property
    def cannot_go_on(self) -> str | None:
        """Why the run can never start or go on, if that is so. Absent devices are no such cause."""
        return self._dead_ends.cause

    @property
    def over(self) -> bool:
        """Whether the last round is committed and no evaluation is left."""
        return self.rounds.finished and not self.evaluations.due()

    @property
    def given_up(self) -> AggregationFailed | None:
        """The last failure, once aggregation has failed too often for the run to go on."""
        return next((lane.last for lane in self.retries if lane.exhausted), None)

    @property
    def retries(self) -> tuple[Retries, Retries]:
        """The failed aggregations of the round lane, and of the evaluation lane."""
        return self.rounds.retries, self.evaluations.retries

    @property
    def age(self) -> float:
        """The seconds since the last commit, start, pause or wait for unavailable devices."""
        return self.state.now - self._aged_since

    @property
    def awaited(self) -> list[Task]:
        """The tasks that hold the run back, oldest first."""
        if self.rounds.finished or self.evaluations.holds_rounds:
            return self.state.select(Lane.EVALUATION, *WORKABLE)
        return self.rounds.cohort.working()

    @property
    def phase(self) -> Phase:
        if self.rounds.finished:
            return Phase.OVER if self.over else Phase.EVALUATION
        if self.rounds.job:
            return Phase.AGGREGATION
        if self.state.run.paused:
            return Phase.PAUSED
        if self.rounds.cohort.count_working(Kind.STATISTICS):
            return Phase.STATISTICS
        return Phase.TRAINING if self.rounds.cohort.count_working(Kind.TRAINING) else Phase.WAITING

    def start_from(self, stock: str) -> None:
        """Has version 0 made from the blob `stock`, which holds the tensors of `model.weights`."""
        self.state.run.stock = stock
        self.state.save(self.state.run)

    # Coming and going.

    def join(
        self,
        caller: Caller,
        manifest: Manifest,
        samples: int,
        test_samples: int,
        stored_tasks: Collection[int],
        app_parts: Collection[str] = (),
        validation_samples: int = 0,
        fewest_in_sum: int = 0,
    ) -> None:
        """Adds a client, or takes one back. The first to join sets the model's manifest.

        `stored_tasks` are the training tasks whose resulting state the client has on its disk.
        """
        state = self.state
        self._check_model(caller, manifest)
        client = state.clients.get(caller.client)
        if client is None:
            if len(state.clients) >= MAX_CLIENTS:
                raise Refusal(Reason.BUSY, f"a federation holds at most {MAX_CLIENTS} clients")
            client = Client(caller.client, caller.incarnation, samples, test_samples)
            client.blocked = client.name in self.fleet.blocked
            self.fleet.budgets.take_back(client)
            self._dead_ends.client_joined()
        elif caller.incarnation in client.superseded:
            raise _superseded(caller)
        elif client.restored:
            self._rejoin_after_restore(client, caller.incarnation, stored_tasks)
        elif caller.incarnation != client.incarnation:
            self._rejoin_as_new_process(client, caller.incarnation, stored_tasks)
        if state.manifest is None:
            state.manifest = state.effects.manifest = manifest
        client.differs = self._frozen.differing(manifest.built)
        client.samples, client.test_samples = samples, test_samples
        client.validation_samples, client.fewest_in_sum = validation_samples, fewest_in_sum
        client.app_parts = [part for part in APP_PARTS if part in app_parts]
        state.save(client)
        for task in state.tasks_of[client.name].values():
            if task.status in WORKABLE and client.holds(task.kind) not in (0, task.samples):
                task.samples = client.holds(task.kind)  # It will work on what it has now.
                state.save(task)
        self.fleet.idle(client.name)

    def _check_model(self, caller: Caller, manifest: Manifest) -> None:
        """Refuses a client whose model is not the run's, or who must wait for frozen tensors."""
        state, frozen = self.state, self._frozen
        difference = state.manifest and state.manifest.difference(manifest)
        lacking = [] if self.over else frozen.lacking(frozen.differing(manifest.built))
        if not (difference or lacking):
            return
        others = self.fleet.online.keys() - {caller.client}
        has_weights = self.rounds.job or state.count(Lane.ROUND, Status.RECEIVED)
        if state.run.version < 0 and not (has_weights or others):
            # Those who brought the other model are gone, and left no weights.
            state.forget_clients()
            state.manifest = None
        elif difference:
            raise Refusal(Reason.MODEL_MISMATCH, difference)
        else:
            why = (
                f"it builds another {lacking[0]!r:.80}, and waits for a device to supply the run's"
            )
            self.excuse(caller, Excuse(Standing.UNAVAILABLE, why))
            frozen.ask_for(lacking)
            raise Refusal(Reason.BUSY, why)

    def _rejoin_after_restore(
        self, client: Client, incarnation: int, stored_tasks: Collection[int]
    ) -> None:
        """Lets a client keep its own state, which may be newer than the backup."""
        client.restored, client.incarnation = False, incarnation
        if client.applied_task not in stored_tasks:
            if client.applied_task and not stored_tasks:
                self.state.effects.notes.append(DiskLost(client.name))
            client.applied_task = next(iter(stored_tasks), 0)

    def _rejoin_as_new_process(
        self, client: Client, incarnation: int, stored_tasks: Collection[int]
    ) -> None:
        """Shuts the client's earlier process out, and checks that its state has survived."""
        client.superseded = [*client.superseded, client.incarnation][-REMEMBERED_INCARNATIONS:]
        client.incarnation = incarnation
        poll_answer = self._poll_answer(client)
        expected = poll_answer.applied_task, poll_answer.undecided_task  # Each is 0 for none.
        if any(task_id and task_id not in stored_tasks for task_id in expected):
            self.state.effects.notes.append(DiskLost(client.name))
            for extension in self.extensions:
                extension.client_state_lost()
        self.state.effects.woken.add(client.name)

    def _client(self, caller: Caller) -> Client:
        """Returns the caller's record. Refuses one that has not joined, or has been replaced."""
        client = self.state.clients.get(caller.client)
        if client is None or client.restored:
            raise Refusal(Reason.NOT_JOINED, f"{caller.client!r:.80} has not joined; join first")
        if client.incarnation != caller.incarnation:
            raise _superseded(caller)
        return client

    def report_spend(self, caller: Caller, spend: Spend) -> None:
        """Takes in what a client has released, by its own count."""
        self.fleet.budgets.take_report(self._client(caller), spend)

    def heartbeat(self, caller: Caller, task_id: int) -> bool:
        """Renews the client's lease, and returns whether its task is still wanted."""
        self.fleet.heartbeat(self._client(caller).name, task_id)
        task = self.state.live.get(task_id)
        return task is not None and task.status in WORKABLE

    def leave(self, caller: Caller) -> None:
        self.fleet.leave(self._client(caller).name)
        self._release(caller.client)

    def excuse(self, caller: Caller, excuse: Excuse) -> bool:
        """Notes why a device takes no part for now, and ends its tasks. It need not have joined.

        Returns whether that is news. While another process of that name is online, it is ignored.
        """
        client = self.state.clients.get(caller.client)
        if client and client.incarnation != caller.incarnation:
            if caller.incarnation in client.superseded:
                raise _superseded(caller)
            if client.name in self.fleet.online:
                return False
        is_news = self.fleet.excuses.get(caller.client) != excuse
        self.fleet.excuse(caller.client, excuse)
        return is_news

    def _release(self, name: str) -> bool:
        """Stops counting on a client that is gone. Returns whether any task was released."""
        own = self.state.tasks_of[name].values()
        counted_on = [task for task in own if task.status in (Status.HELD, Status.OPEN)]
        tasks = [task for task in counted_on if self.policy.can_reassign(task)]
        for task in tasks:
            self.fleet.release(task)
        return bool(tasks)

    # Handing out work.

    def poll(self, caller: Caller, wants_model: bool = False) -> PollAnswer:
        """Notes that a client is idle, and returns its next task and its verdicts."""
        self.fleet.idle(self._client(caller).name)
        self._subscribers.subscribe(caller.client, wants_model)
        return self.poll_answer(caller)

    def poll_answer(self, caller: Caller) -> PollAnswer:
        """Returns the answer to a poll that has been waiting, without renewing the lease."""
        return self._poll_answer(self._client(caller))

    def _poll_answer(self, client: Client) -> PollAnswer:
        undecided, assignment = 0, None
        frozen = self._frozen.bundles_for(client)
        for task in self.state.tasks_of[client.name].values():
            if task.status is Status.RECEIVED and task.kind is Kind.TRAINING:
                undecided = task.id
            elif task.status in WORKABLE and assignment is None and frozen is not None:
                masking = self._sums[task.lane].masking_for(task) if task.sum else None
                bundles = (*frozen, *task.bundles) if task.bundles else ()
                tensors = tuple(task.tensors)
                assignment = Assignment(task.id, task.kind, task.version, bundles, masking, tensors)
        served = None
        if frozen is not None and (served := self._subscribers.served_to(client)):
            served = served._replace(bundles=(*frozen, *served.bundles))
        return PollAnswer(client.applied_task, undecided, assignment, self.over, served)

    def check_fetch(self, caller: Caller, digest: str) -> None:
        """Refuses a download unless a task of the client's, or a served model, has that blob."""
        client = self._client(caller)
        self.fleet.heard(client.name)
        own = self.state.tasks_of[client.name].values()
        if any(task.status in WORKABLE and digest in task.bundles for task in own):
            return
        if not client.blocked and digest in (self._frozen.bundles_for(client) or ()):
            return
        if not (client.name in self.fleet.online and self._subscribers.download(client, digest)):
            raise Refusal(Reason.UNKNOWN_DIGEST, "none of your tasks names that digest; poll")

    def exchange(self, caller: Caller, task_id: int, part: Part) -> Average | None:
        """Returns the average that `part` belongs to, or None until that has been taken."""
        self.fleet.heard(self._client(caller).name)
        task = self.state.tasks_of[caller.client].get(task_id)
        if task is None or task.kind is not Kind.TRAINING:
            raise Refusal(Reason.UNKNOWN_TASK, f"you have no training task {task_id}; poll")
        self.fleet.watchdog.progressed(caller.client)
        return self._exchange.give(task, part)

    # Taking results.

    def admit(self, caller: Caller, claim: Claim) -> Task | None:
        """Returns the task that a result would complete, or None for a repeat of its result.

        Refuses a result that is not wanted.
        """
        client = self._client(caller)
        self.fleet.heard(client.name)
        self.fleet.watchdog.finished(client.name)
        task = self.state.tasks_of[client.name].get(claim.task)
        if task is None or not claim.fits(task):
            unmeasured = self.config.norm.measures and client.measured != claim.version
            if claim.kind is Kind.TRAINING and unmeasured:
                raise Refusal(
                    Reason.STATISTICS_REQUIRED,
                    f"no statistics were accepted for version {claim.version}; submit them first",
                )
            raise Refusal(Reason.UNKNOWN_TASK, f"you have no {claim.kind} task {claim.task}; poll")
        match task.status:
            case Status.OPEN | Status.LATE:
                return task
            case Status.RECEIVED | Status.APPLIED | Status.DISCARDED:
                if task.fingerprint == claim.fingerprint:
                    return None
                raise Refusal(Reason.CONFLICT, f"task {task.id} already has another result")
            case Status.REFUSED:
                raise Refusal(Reason.INVALID, task.detail)
            case Status.STALE:
                limit = self.config.round.max_staleness
                raise Refusal(Reason.STALE, f"task {task.id} is over {limit} versions old")
            case Status.HELD:
                raise Refusal(Reason.UNKNOWN_TASK, f"task {task.id} has not been given out; poll")
        raise Refusal(Reason.TASK_ENDED, f"task {task.id} has ended: {task.status}")

    def receive(
        self,
        caller: Caller,
        claim: Claim,
        digest: str = "",
        loss: float | None = 0.0,
        norm: float = 0.0,
        score: Score | None = None,
        reported: Mapping[str, float] = {},
        reply: str = "",
    ) -> None:
        """Accepts a result that has been checked, and whose blob is stored with these effects.

        `norm` is the length of an update, under the name of the stored field `Task.norm`.
        `reported` holds the figures of an app's own training loop.
        """
        task = self.admit(caller, claim)
        if task is None:
            return
        status_before = task.status
        task.fingerprint, task.digest = claim.fingerprint, digest
        if task.sum or (self.config.privacy.level and task.kind is not Kind.INITIAL):
            loss, reported = None, {}
        task.norm, task.totals, task.reply = norm, dict(reported), reply
        if score:
            task.samples, loss, task.totals = score.samples, score.loss, score.totals
            task.counts, task.validation = dict(score.counts), score.validation
        task.loss, task.has_loss = loss or 0.0, loss is not None
        self.state.move(task, Status.RECEIVED)
        self._dead_ends.succeeded(task)
        self.fleet.budgets.charge(task)
        if task.kind in MASKING_STEPS:
            return
        client = self.state.clients[task.client]
        if task.kind is Kind.EVALUATION and client.evaluation_error:
            client.evaluation_error = ""
            self.state.save(client)
        if task.kind is Kind.SUPPLY:
            self._frozen.supplied(task)
        elif task.kind is Kind.STATISTICS and task.lane is Lane.ROUND:
            self.rounds.measured(task, status_before)
        elif client.failures and (task.kind is Kind.TRAINING or not client.samples):
            # A client that trains must get as far as an update to end a run of failures.
            client.failures = 0
            self.state.save(client)

    def check_reply(self, task: Task, reply: Reply) -> None:
        """Refuses an answer to a step of a masked sum that has the wrong size."""
        if len(reply.content) != (size := self._sums[task.lane].reply_size(task)):
            raise invalid(f"the reply has {len(reply.content)} bytes, and not {size}")

    def refuse(self, caller: Caller, claim: Claim, why: str) -> None:
        """Ends a task whose result is invalid, and raises the refusal for its client."""
        if task := self.admit(caller, claim):
            self._end_in_failure(task, Status.REFUSED, why)
            raise Refusal(Reason.INVALID, why)

    def fail(self, caller: Caller, task_id: int, why: str) -> None:
        """Ends a task that its client has given up."""
        self.fleet.heard(self._client(caller).name)
        task = self.state.tasks_of[caller.client].get(task_id)
        if task and task.status in WORKABLE:
            self._end_in_failure(task, Status.FAILED, why)

    def _end_in_failure(self, task: Task, status: Status, why: str) -> None:
        state = self.state
        task.detail = why
        state.move(task, status)
        state.note_failure(f"{task.kind} on {task.client}: {why}")
        state.effects.collect = True
        if task.kind is Kind.EVALUATION:
            state.clients[task.client].evaluation_error = why
        self.fleet.blame(state.clients[task.client])
        self._dead_ends.failed(task)

    def lose(self, digest: str) -> bool:
        """Goes on without a damaged blob. Returns False if the newest model needs it."""
        state = self.state
        if state.run.version < 0 or digest in state.current.essential:
            return False
        self._frozen.lose(digest)
        for task in list(state.live.values()):
            if digest in task.bundles and task.status is not Status.RECEIVED:
                self.fleet.withdraw(task)
        for version in [v for v in state.versions.values() if digest in v.blobs]:
            if digest == version.serving:
                version.serving = None  # It is measured again if it is due.
            elif digest in version.served:
                state.retire(version)
            else:
                version.resumable = False
            state.save(version)
        if digest == state.run.barrier and not self.rounds.job:
            self.rounds.spoiled([], "its training statistics were damaged")
        state.effects.collect = True
        return True

    # The ends of jobs.

    def done(self, job: Job, product: Product) -> None:
        """Takes in what an aggregation job has made."""
        if product.spoiled:
            is_evaluation = isinstance(job, Serve | Tally)
            self._sums[Lane.EVALUATION if is_evaluation else Lane.ROUND].blame(product.culprit)
            why = f"a masked sum could not be used, since {product.spoiled}"
            self.state.note_failure(why)
            self.spoiled(job, None, why)
            return
        if isinstance(job, Serve | Tally):
            self.evaluations.done(job, product)
            return
        if isinstance(job, Start):
            self._frozen.first_weights_hold(product.frozen)
        self.rounds.done(job, product)
        if not isinstance(job, Barrier):
            self.evaluations.consider(self.state.current)
            self.state.retire_versions()

    def spoiled(self, job: Job, digest: str | None, why: str) -> None:
        """Discards the job's input that has this digest or, with None, all of its inputs."""
        tasks = [task for task in inputs(job) if digest in (None, task.digest)]
        if isinstance(job, Serve | Tally):
            self.evaluations.spoiled(tasks)
        else:
            self.rounds.spoiled(tasks, why)

    def failed(self, job: Job, why: str) -> None:
        """Notes that a job raised an error, and discards its inputs, which would raise it again."""
        if isinstance(job, Serve | Tally):
            self.evaluations.retries.failed(job.base.number, why)
        else:
            self.rounds.retries.failed(self.state.run.version + 1, why)
        self.spoiled(job, None, "aggregation failed")


def _superseded(caller: Caller) -> Refusal:
    return Refusal(Reason.SUPERSEDED, f"another process has joined as {caller.client!r}")
