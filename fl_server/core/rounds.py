"""Rounds: draw a cohort, take statistics and then updates, and commit or abandon."""

from fedkeel.config import Config
from fedkeel.tasks import Kind
from fl_server.core.book import Book
from fl_server.core.effects import Abandoned, Barrier, Commit, Committed, Job, Product, Start
from fl_server.core.fleet import Fleet
from fl_server.core.records import MOVES, Client, Lane, Status, Task, Version

MISSES_BEFORE_WAIT = 3


class Rounds:
    """Timers are not stored: a restart gives the open round a whole deadline again."""

    def __init__(self, config: Config, book: Book, fleet: Fleet) -> None:
        self._config = config
        self._rules = config.round
        self._book = book
        self._fleet = fleet
        self.job: Job | None = None
        self.opened: float | None = None  # When this attempt began.
        self._first_opened: float | None = None
        self._sweep()  # The settings may have changed.

    @property
    def finished(self) -> bool:
        return self._book.run.version >= self._config.rounds

    def working(self, kind: Kind | None = None) -> list[Task]:
        return self._book.select(Lane.ROUND, Status.HELD, Status.OPEN, kind=kind)

    def updates(self) -> list[Task]:
        return self._book.received(Lane.ROUND, Kind.TRAINING)

    def _toward_target(self) -> int:
        """Stale updates join a round, but only asynchronous training counts them to its target.

        Otherwise they would close rounds early, make the fresh cohort late in turn, and pile up.
        """
        version, any_age = self._book.run.version, self._rules.in_flight
        return sum(1 for task in self.updates() if any_age or task.version == version)

    def _moments(self) -> list[Task]:
        return self._book.received(Lane.ROUND, Kind.STATISTICS)

    def missing(self) -> int:
        """How many more clients must join before round 1."""
        clients = self._book.clients.values()
        roster = self._rules.roster or self._rules.clients
        trainers = sum(1 for client in clients if client.samples)
        return max(roster - len(clients), min(roster, self._rules.clients) - trainers, 0)

    def advance(self) -> None:
        book = self._book
        if self.job or self.finished:
            return
        if book.run.version < 0:
            self._initialise()
            return
        if not book.run.started:
            if self.missing():
                return
            book.run.started = True
            book.save(book.run)
            for client in book.clients.values():
                client.rostered = True
                book.save(client)
        if self.opened is None:
            self.opened = book.now
        if self._first_opened is None:
            self._first_opened = book.now
        elapsed = book.now - self.opened
        if self._rules.deterministic:
            self._fill_fixed()
        elif self._rules.in_flight or elapsed < self._rules.deadline_s:
            self._fill()
        self._close(elapsed)
        if not self.job and self.opened is not None:
            self._pass_barrier(elapsed)

    def _start(self, job: Job) -> None:
        self.job = job
        self._book.effects.jobs.append(job)

    def _overdue(self, task: Task) -> bool:
        return self._book.now - self._book.issued_at[task.id] >= self._rules.deadline_s

    def _initialise(self) -> None:
        book = self._book
        if self._config.model.weights:
            if book.manifest:
                self._start(Start(None))
        elif uploads := book.received(Lane.ROUND, Kind.INITIAL):
            self._start(Start(uploads[0]))
        elif tasks := self.working():
            if self._overdue(tasks[0]):
                self._fleet.release(tasks[0])
        elif clients := self._free():
            client = min(clients, key=lambda client: client.failures)
            book.issue(client, Kind.INITIAL, Lane.ROUND, 0, [])

    # Drawing.

    def _engaged(self) -> set[str]:
        """Clients with a task to do or an update that is undecided."""
        return {
            task.client
            for task in self._book.live.values()
            if task.lane is Lane.ROUND
            and (task.kind is Kind.TRAINING or task.status is not Status.RECEIVED)
        }

    def _free(self) -> list[Client]:
        engaged = self._engaged()
        return [client for client in self._fleet.available() if client.name not in engaged]

    def _fill_fixed(self) -> None:
        book, engaged = self._book, self._engaged()
        if not book.run.drawn:
            book.run.drawn = [client.name for client in self._fleet.fixed_cohort(book.run.version)]
        for name in book.run.drawn:
            if name not in engaged and not self._fleet.resting(name):
                self._enlist(book.clients[name])

    def _fill(self) -> None:
        rules, run = self._rules, self._book.run
        if rules.in_flight:
            for task in filter(self._overdue, self.working()):
                task.overdue = True
                self._fleet.release(task)
        working, updates = len(self.working()), self._toward_target()
        vacancies = (
            rules.in_flight - working if rules.in_flight else rules.cohort - working - updates
        )
        if vacancies <= 0 or updates >= rules.clients:
            return
        free, drawn = self._free(), set(run.drawn)
        fresh = [client for client in free if client.name not in drawn]
        chosen = self._fleet.draw(fresh, vacancies, run.version, run.attempt)
        run.drawn += [client.name for client in chosen]
        # One who has failed in this attempt gets another go only if the quorum needs it.
        short = min(rules.fewest - working - len(self.updates()), vacancies) - len(chosen)
        if short > 0:
            again = [client for client in free if client.name in drawn]
            chosen += self._fleet.draw(again, short, run.version, run.attempt)
        for client in chosen:
            self._enlist(client)

    def _enlist(self, client: Client) -> None:
        book = self._book
        kind = Kind.STATISTICS if self._config.norm.measures else Kind.TRAINING
        task = book.issue(client, kind, Lane.ROUND, book.run.version, [book.current.sent])
        # Faster clients would otherwise close every round before a slow one's data could count.
        # Each wait in vain makes the next much rarer. Asynchronous training waits for nobody.
        if client.misses >= MISSES_BEFORE_WAIT * 4**client.waits and not self._rules.in_flight:
            task.awaited, client.misses = True, 0
            client.waits += 1
        client.drawn += 1
        book.save(client)

    # The statistics phase.

    def measured(self, task: Task, was: Status) -> None:
        """Accepted statistics, and nothing else, create a measuring norm's training task."""
        book = self._book
        client = book.clients[task.client]
        client.measured = task.version
        book.save(client)
        current = task.version == book.run.version
        repeat = any(other.client == task.client and other is not task for other in self._moments())
        if not current or repeat or book.run.barrier:
            book.move(task, Status.DISCARDED)
        status = Status.HELD if self._rules.barrier and current else was
        training = book.issue(client, Kind.TRAINING, Lane.ROUND, task.version, task.bundles, status)
        training.samples, training.awaited, training.overdue = (
            task.samples,
            task.awaited,
            task.overdue,
        )

    def _pass_barrier(self, elapsed: float) -> None:
        book, rules = self._book, self._rules
        held = book.select(Lane.ROUND, Status.HELD)
        if not held:
            return
        if book.run.barrier:
            for task in held:
                task.bundles.append(book.run.barrier)
                book.move(task, Status.OPEN)
            return
        moments = self._moments()
        on_target = len(held) + self._toward_target() >= rules.clients
        quorate = len(held) + len(self.updates()) >= rules.fewest
        # Stragglers get half the deadline, which leaves the other half for training.
        stopped = not self.working(Kind.STATISTICS) or elapsed >= rules.deadline_s / 2
        if moments and (on_target or (stopped and quorate)):
            self._start(Barrier(book.current, moments))

    # Closing.

    def _close(self, elapsed: float) -> None:
        book, rules = self._book, self._rules
        updates, working = self.updates(), self.working()
        expired = elapsed >= rules.deadline_s and not (rules.deterministic or rules.in_flight)
        if expired:
            for task in working:
                waited = book.now - book.issued_at[task.id]
                task.overdue = task.status is Status.OPEN and waited >= rules.deadline_s / 2
        on_target = self._toward_target() >= rules.clients and not any(
            task.awaited for task in working
        )
        # With nobody at work and nobody left to draw, the deadline would bring nothing more.
        if on_target or (len(updates) >= rules.fewest and (expired or not working)):
            base, moments = book.current, self._moments()
            serve = base.serving is None and base.sent == base.weights
            self._start(Commit(base, updates, moments, serve and len(moments) >= rules.fewest))
        elif rules.in_flight and elapsed >= rules.deadline_s:
            self._fleet.recall()
            self.opened = book.now
        elif expired:
            self._fleet.recall()
            self._abandon(
                f"{len(updates)} updates by the deadline, and the quorum is {rules.fewest}"
            )

    def _abandon(self, why: str) -> None:
        book = self._book
        book.effects.notes.append(Abandoned(book.run.version + 1, why))
        # Moments stay true of this version, but a barrier pools those of one cohort.
        for task in self.updates() + (self._moments() if self._rules.barrier else []):
            book.move(task, Status.DISCARDED)
        self._reopen(book.run.attempt + 1)

    def _reopen(self, attempt: int) -> None:
        run = self._book.run
        if not self._rules.in_flight:
            for task in self.working():
                self._fleet.release(task)
        run.attempt, run.drawn, run.barrier = attempt, [], ""
        self.opened = None
        self._book.save(run)
        self._book.effects.collect = True

    def done(self, job: Start | Commit | Barrier, product: Product) -> None:
        book = self._book
        self.job = None
        if isinstance(job, Barrier):
            book.run.barrier = product.statistics
            book.save(book.run)
            for task in self._moments():
                if task not in job.moments:
                    book.move(task, Status.DISCARDED)
            return
        version = Version(book.run.version + 1, product.weights, product.sent, product.rule_state)
        if not self._config.norm.measures:
            version.serving = ""
        if isinstance(job, Commit):
            self._apply(job, version)
            if job.serve:
                job.base.serving = product.statistics
                book.save(job.base)
        elif job.upload:
            book.move(job.upload, Status.APPLIED)
        book.run.version, book.run.failures = version.number, 0
        book.save(version)
        self._first_opened = None
        self._reopen(0)
        self._sweep()

    def _apply(self, job: Commit, version: Version) -> None:
        book = self._book
        for task in job.updates:
            client = book.clients[task.client]
            client.applied_task, client.misses, client.waits = task.id, 0, 0
            client.applied += 1
            book.save(client)
            version.updates[task.client] = job.base.number - task.version
        for task in job.updates + job.moments:
            book.move(task, Status.APPLIED)
        version.samples = sum(task.samples for task in job.updates)
        version.loss = sum(task.loss * task.samples for task in job.updates) / version.samples
        version.attempts = book.run.attempt + 1
        version.seconds = book.now - (
            book.now if self._first_opened is None else self._first_opened
        )
        book.effects.notes.append(Committed(version))

    def _sweep(self) -> None:
        """End the work that the newest version has left behind."""
        book = self._book
        for task in book.select(Lane.ROUND, *MOVES):
            staleness = book.run.version - task.version
            pooled = task.kind is Kind.STATISTICS and task.status is Status.RECEIVED
            spare = task.kind is Kind.INITIAL and book.run.version >= 0
            if self.finished or spare or (pooled and staleness > 0):
                self._fleet.withdraw(task)
            elif staleness > self._rules.max_staleness:
                client = book.clients[task.client]
                client.misses += 1
                book.save(client)
                if task.overdue:
                    self._fleet.blame(client, overdue=True)
                self._fleet.withdraw(task, Status.STALE)

    def spoiled(self, tasks: list[Task], why: str) -> None:
        """A job could not use these results, so the round is tried again without them."""
        self.job = None
        for task in tasks:
            self._book.move(task, Status.DISCARDED)
        if self._book.run.version >= 0:
            self._abandon(why)
