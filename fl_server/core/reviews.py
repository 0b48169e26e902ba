"""Reviews: give a version its serving statistics if it lacks them, then have it evaluated."""

from fedkeel.config import Config
from fedkeel.tasks import Kind
from fl_server.core.book import Book
from fl_server.core.effects import Product, Reviewed, Serve
from fl_server.core.fleet import Fleet
from fl_server.core.records import MOVES, Client, Lane, Status, Task, Version

BACKLOG = 4  # Versions that may wait for evaluation, each holding its blobs on disk.
PATIENCE = 3  # Leases to wait when every client with test data is offline.


class Reviews:
    """Versions are reviewed one at a time, oldest first, while rounds go on."""

    def __init__(self, config: Config, book: Book, fleet: Fleet) -> None:
        self._config = config
        self._rules = config.round
        self._book = book
        self._fleet = fleet
        self.job: Serve | None = None
        self._stage: tuple[int, Kind] | None = None
        self._opened = book.now
        self._attempt = 0
        self._asked: set[str] = set()
        if book.run.version >= config.rounds:
            self.consider(book.current)

    def due(self) -> list[Version]:
        versions = (version for version in self._book.versions.values() if version.due)
        return sorted(versions, key=lambda version: version.number)

    def consider(self, version: Version) -> None:
        """Queue a new version if it is to be evaluated."""
        every = self._config.evaluation.every
        regular = every > 0 and version.number > 0 and version.number % every == 0
        room = self._rules.deterministic or len(self.due()) < BACKLOG
        if not version.reviewed and (version.number >= self._config.rounds or (regular and room)):
            version.due = True
            self._book.save(version)

    @property
    def holds_rounds(self) -> bool:
        """Deterministic mode skips no evaluation, and measures before personal state moves on."""
        if not self._rules.deterministic:
            return False
        due = self.due()
        return len(due) > BACKLOG or any(map(self._needs_pass, due))

    def _needs_pass(self, version: Version) -> bool:
        """True unless the version has its statistics, or the open round is measuring them."""
        open_round = self._book.run.version == version.number < self._config.rounds
        return version.serving is None and not (open_round and version.sent == version.weights)

    def advance(self) -> None:
        while not self.job and (due := self.due()):
            version = due[0]
            if version.serving is not None:
                self._enter(version, Kind.EVALUATION)
                self._evaluate(version)
            elif self._needs_pass(version):
                self._enter(version, Kind.STATISTICS)
                self._measure(version)
            if version.due:
                return

    def _enter(self, version: Version, kind: Kind) -> None:
        if self._stage != (version.number, kind):
            self._stage = (version.number, kind)
            self._opened, self._attempt, self._asked = self._book.now, 0, set()
            for task in self._book.select(Lane.REVIEW, *MOVES):
                if (task.version, task.kind) != self._stage:
                    self._fleet.withdraw(task)

    @property
    def _expired(self) -> bool:
        elapsed = self._book.now - self._opened
        return elapsed >= self._rules.deadline_s and not self._rules.deterministic

    def _without_task(self, clients: list[Client]) -> list[Client]:
        engaged = {task.client for task in self._book.select(Lane.REVIEW, *MOVES)}
        return [c for c in clients if c.name not in engaged and not self._fleet.resting(c.name)]

    def _ask(self, clients: list[Client], kind: Kind, version: Version) -> None:
        bundles = [digest for digest in (version.weights, version.serving) if digest]
        for client in clients:
            self._asked.add(client.name)
            self._book.issue(client, kind, Lane.REVIEW, version.number, bundles)

    def release(self, task: Task) -> None:
        """The task's client is gone. It may be asked again if it comes back in time."""
        self._asked.discard(task.client)
        self._fleet.withdraw(task)

    def _measure(self, version: Version) -> None:
        """A statistics-only pass. It never moves the training statistics."""
        book, rules = self._book, self._rules
        moments = book.received(Lane.REVIEW, Kind.STATISTICS)
        if len(moments) < rules.clients and not self._expired:
            self._ask(self._measurers(version), Kind.STATISTICS, version)
        working = book.select(Lane.REVIEW, Status.OPEN)
        stopped = self._expired or not working
        if len(moments) >= (rules.fewest if stopped else rules.clients):
            self.job = Serve(version, moments)
            book.effects.jobs.append(self.job)
        elif self._expired:
            for task in working:
                self._fleet.withdraw(task)
            self._opened, self._asked = book.now, set()
            self._attempt += 1

    def _measurers(self, version: Version) -> list[Client]:
        rules, fleet = self._rules, self._fleet
        if rules.deterministic:
            return self._without_task(fleet.fixed_cohort(version.number))
        engaged = len(self._book.select(Lane.REVIEW, *MOVES))
        if engaged >= rules.cohort:
            return []
        free = self._without_task(fleet.available())
        fresh = [client for client in free if client.name not in self._asked]
        return fleet.draw(
            fresh, rules.cohort - engaged, version.number, self._attempt
        ) or fleet.draw(free, max(rules.fewest - engaged, 0), version.number, self._attempt)

    def _evaluate(self, version: Version) -> None:
        book, rules = self._book, self._rules
        holders = [client for client in book.clients.values() if client.test_samples]
        if rules.deterministic:
            self._ask(self._without_task(holders), Kind.EVALUATION, version)
        elif not self._expired:
            free = self._without_task(self._fleet.available())
            fresh = [c for c in free if c.test_samples and c.name not in self._asked]
            self._ask(fresh, Kind.EVALUATION, version)
        scores = book.received(Lane.REVIEW, Kind.EVALUATION)
        working = book.select(Lane.REVIEW, Status.OPEN)
        if rules.deterministic:
            complete = len(scores) >= len(holders)
        else:
            waited = book.now - self._opened >= PATIENCE * rules.lease_s
            all_asked = all(client.name in self._asked for client in holders)
            complete = self._expired or (not working and (bool(scores) or all_asked or waited))
        if complete:
            for task in working:
                self._fleet.withdraw(task)
            self._record(version, scores)

    def _record(self, version: Version, scores: list[Task]) -> None:
        book = self._book
        version.due, version.reviewed = False, True
        version.test_samples = sum(task.samples for task in scores)
        if scores:
            version.accuracy = sum(task.correct for task in scores) / version.test_samples
            version.test_loss = sum(t.loss * t.samples for t in scores) / version.test_samples
        for task in scores:
            book.move(task, Status.APPLIED)
        book.save(version)
        book.effects.notes.append(Reviewed(version, book.now - self._opened))
        book.retire_versions()

    def done(self, job: Serve, product: Product) -> None:
        self.job = None
        job.base.serving = product.statistics
        self._book.save(job.base)
        for task in job.moments:
            self._book.move(task, Status.APPLIED)

    def spoiled(self, tasks: list[Task]) -> None:
        self.job = None
        for task in tasks:
            self._book.move(task, Status.DISCARDED)
