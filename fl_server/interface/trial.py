"""The server's side of a trial round: its validation and aggregation, for one client, in memory."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from fedkeel.errors import Refusal, UserError
from fedkeel.protocol.tasks import Kind, Score
from fedkeel.settings.config import Config
from fedkeel.tensors.bundles import Array, Arrays, Layout
from fedkeel.tensors.manifest import Manifest
from fedkeel.tensors.moments import Statistics
from fedkeel.tensors.packing import unpacked
from fl_server.aggregation.jobs import Aggregation
from fl_server.api import score_validation, validation
from fl_server.core.effects import Commit, Product, Start
from fl_server.core.records import Lane, Task, Version
from fl_server.core.scoring.pooling import CLIENT_MEAN as CLIENT_MEAN


def as_user_error(refusal: Refusal) -> UserError:
    return UserError(f"a server would refuse this client: {refusal}")


class TrialServer:
    """Takes one client's results in the order of a round, and raises the Refusal that a real
    server would send.

    Aggregation runs inside `around_aggregation()`, since it may call a user's own method.
    """

    def __init__(
        self,
        config: Config,
        manifest: Manifest,
        around_aggregation: Callable[[], AbstractContextManager[None]],
    ) -> None:
        validation.check_manifest(manifest, config)
        self._config = config
        self._manifest = manifest
        self._around_aggregation = around_aggregation
        self._blobs: list[Arrays] = []  # A blob's index stands for its digest.
        self._aggregation = Aggregation(config, manifest, self._read, self._write)
        self._statistics: list[Task] = []

    def start(self, first_weights: Arrays) -> dict[str, Array]:
        """Makes version 0, and returns the tensors that a training task would be sent."""
        expected = self._manifest.first(bool(self._config.model.weights))
        validation.check_first_weights(first_weights, expected)
        made = self._aggregate(Start(self._task(Kind.INITIAL, first_weights, 1)))
        self._version = Version(
            0,
            made.weights,
            made.sent,
            rule_state=made.rule_state,
            objective_state=made.objective_state,
            constants=made.constants,
            exact=made.exact,
        )
        digests = [made.constants, made.sent]
        if self._config.objective.sends_state:
            digests.append(made.objective_state)
        tensors: dict[str, Array] = {}
        for digest in filter(None, digests):
            tensors.update(unpacked(self._read(digest), self._manifest.entries))
        return tensors

    def take_statistics(self, statistics: Statistics, samples: int) -> None:
        validation.check_statistics(statistics, self._manifest, samples)
        self._statistics = [self._task(Kind.STATISTICS, statistics.to_arrays(), samples)]

    def exchange(self, key: str, values: Array) -> tuple[Array, int]:
        """Returns the cohort's average of values sent during training, and the cohort's size."""
        try:
            return validation.check_exchange(key, values.tolist()), 1
        except Refusal as refusal:  # It is raised inside training, and is no fault of the app's.
            raise as_user_error(refusal) from None

    def take_update(self, update: Arrays, loss: float | None, samples: int) -> float:
        """Commits round 1, and returns the length of the update."""
        entries, layout = validation.expected_update(update, self._manifest, self._config, 0)
        validation.check_layout(Layout.of(update), layout)
        validation.check_loss(loss or 0)
        length = validation.check_update(update, entries, self._config)
        task = self._task(Kind.TRAINING, update, samples, length)
        self._aggregate(Commit(self._version, [task], self._statistics, bool(self._statistics), 1))
        return length

    def take_score(self, score: Score, samples: int) -> None:
        score_validation.check_score(score, samples)
        offered = Layout.of(score.class_counts)
        expected = score_validation.expected_class_counts(offered, score, self._config.evaluation)
        validation.check_layout(offered, expected)
        score_validation.check_class_counts(score.class_counts)

    def _aggregate(self, job: Start | Commit) -> Product:
        with self._around_aggregation():
            return self._aggregation.run(job)

    def _read(self, digest: str) -> Arrays:
        return self._blobs[int(digest)]

    def _write(self, arrays: Arrays) -> str:
        self._blobs.append(arrays)
        return str(len(self._blobs) - 1)

    def _task(self, kind: Kind, result: Arrays, samples: int, length: float = 0) -> Task:
        digest = self._write(result)
        return Task(1, "check", kind, Lane.ROUND, 0, [], samples, digest=digest, norm=length)
