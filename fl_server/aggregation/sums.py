"""A job's results as one mean, for a run in which no method may see a single client's.

Under masking the mean comes from opening the sum. Under client-level privacy without masking, the
server clips each result, adds them up and adds the noise itself.
"""

from collections.abc import Callable, Sequence

import numpy as np

from fedkeel.methods.updates import Averaging, Update, Updates
from fedkeel.privacy import noise, score_encoding
from fedkeel.privacy.additive import SummedUpdates
from fedkeel.privacy.clipped_moments import ClippedMoments
from fedkeel.privacy.opening import OpenedSum
from fedkeel.protocol.tasks import Kind, Score
from fedkeel.settings.config import Config
from fedkeel.settings.sum_codes import moments_code, update_code
from fedkeel.tensors.bundles import Array, Arrays
from fedkeel.tensors.class_counts import ClassCounts
from fedkeel.tensors.manifest import DELTA, Manifest, Role
from fedkeel.tensors.moments import Moments, Statistics
from fedkeel.tensors.packing import unpacked
from fl_server.core.effects import Commit, Masked
from fl_server.core.records import Task


class Sums:
    """Reads one job's results."""

    def __init__(
        self,
        config: Config,
        manifest: Manifest,
        read: Callable[[str], Arrays],
        masked: Masked | None,
    ) -> None:
        self._config = config
        self._manifest = manifest
        self._read = read
        self._masked = masked
        self._seeds = masked.opening.seeds() if masked else []

    def _opened(self, kind: Kind, tasks: Sequence[Task]) -> OpenedSum:
        assert self._masked
        parts = [self._read(task.digest) for task in tasks]
        return OpenedSum(self._masked.opening.sum, self._seeds, kind, parts)

    def updates(self, job: Commit) -> tuple[Updates, float | None]:
        """Returns a round's updates, and their mean loss if that is released."""
        config, count = self._config, len(job.updates)
        samples = sum(task.samples for task in job.updates)
        if not self._masked:
            return SummedUpdates(self._noised_mean(job), count, samples, None, {}), None
        code = update_code(config, self._manifest, job.base.number, self._masked.opening.size)
        opened = self._opened(Kind.TRAINING, job.updates)
        mean, loss = code.decode(opened, self._masked.weights, config.round.clients)
        changes = None if config.privacy.level == "client" else code.summed_changes
        return SummedUpdates(mean, count, samples, changes, code.channels), loss

    def _noised_mean(self, job: Commit) -> dict[str, Array]:
        """Divides by a fixed number, since one that depended on the data would tell of it."""
        config, changes = self._config, DELTA.like(self._manifest.of(Role.TRAINED))
        longest = min(config.privacy.clip, config.limits.update_norm or np.inf) * (1 - 1e-5)
        each = [
            Update(
                unpacked(self._read(task.digest), changes),
                1,
                staleness=job.base.number - task.version,
                shrink=min(1, longest / task.norm) if task.norm else 1,
                tempered=config.tempers_stale_updates,
            )
            for task in job.updates
        ]
        updates, mean = Updates(each, Averaging()), {}
        deviation = config.privacy.clip * config.costs(1).update.noise
        for name in self._manifest.names(Role.TRAINED):
            change = updates.change(name)
            total = len(each) * change + noise.gaussian(change.size, deviation).reshape(
                change.shape
            )
            mean[DELTA.key(name)] = np.asarray(total / config.round.clients, change.dtype)
        return mean

    def moments(self, tasks: Sequence[Task], model: Arrays) -> dict[str, Moments]:
        """Returns the pooled moments of tasks that measured `model`."""
        config, manifest, clients = self._config, self._manifest, self._config.round.clients
        if not tasks:
            return {}
        if self._masked:
            code = moments_code(config, manifest, model, self._masked.opening.size)
            opened = self._opened(Kind.STATISTICS, tasks)
            return code.decode(opened, self._masked.whole_weight, len(tasks), clients)
        clipped = ClippedMoments(config.norm, manifest, model)
        deviation = clipped.bound * config.costs(1).moments.noise
        total = noise.gaussian(clipped.size, deviation)
        for task in tasks:
            total += clipped.vector(
                Statistics.from_arrays(self._read(task.digest), manifest.layers)
            )
        return clipped.moments(total / clients, deviation / clients)

    def scores(self, tasks: Sequence[Task]) -> dict[str, tuple[Score, ClassCounts]]:
        """Returns the score of all these masked tasks together, by split."""
        if not self._masked:
            return {}
        opened, held = self._opened(Kind.EVALUATION, tasks), sum(task.samples for task in tasks)
        found = {split: score_encoding.decode(opened, split, held) for split in self._masked.splits}
        return {split: each for split, each in found.items() if each}
