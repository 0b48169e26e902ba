"""The core's jobs: the arithmetic that turns stored results into new blobs."""

import math
import statistics
from collections.abc import Callable, Sequence

import numpy as np

from fedkeel.config import Config
from fedkeel.manifest import Manifest, Role
from fedkeel.moments import Moments, Statistics, pool
from fedkeel.tensors import DTYPES, Array, Arrays
from fedkeel.updates import Update, Updates
from fl_server.core.effects import Barrier, Commit, Job, Product, Serve, Start
from fl_server.core.records import Task


class NotFinite(Exception):
    """Results that each passed the door overflowed together."""


def capped(weights: Sequence[float], ratio: float) -> list[float]:
    """No weight above `ratio` times the median, which a minority cannot raise."""
    cap = ratio * statistics.median_low(weights)
    return [min(weight, cap) for weight in weights]


class Aggregation:
    """`read` gives a blob by its digest; `write` stores one and gives its digest."""

    def __init__(
        self,
        config: Config,
        manifest: Manifest,
        read: Callable[[str], Arrays],
        write: Callable[[Arrays], str],
        first_weights: Arrays | None = None,
    ) -> None:
        self._config = config
        self._manifest = manifest
        self._read = read
        self._write = write
        self._first_weights = first_weights or {}

    def run(self, job: Job) -> Product:
        norm = self._config.norm
        match job:
            case Start(upload):
                model = dict(self._read(upload.digest) if upload else self._first_weights)
                return self._version(model, self._config.rule.init(self._trained(model)))
            case Barrier(base, moments):
                moved = norm.advance(self._read(base.sent), self._pool(moments))
                return Product(statistics=self._write(self._typed(moved)))
            case Serve(base, moments):
                served = norm.serve(self._read(base.weights), self._pool(moments))
                return Product(statistics=self._write(self._typed(served)))
            case Commit():
                return self._commit(job)

    def _commit(self, job: Commit) -> Product:
        config, base = self._config, job.base
        model = dict(self._read(base.weights))
        updates = self._updates(job, self._trained(model))
        pooled = self._pool(job.moments)
        state = self._read(base.rule_state) if base.rule_state else {}
        weights, state = config.rule.apply(self._trained(model), state, updates)
        changed = self._typed(
            {
                **weights,
                **config.norm.merge(model, self._manifest, updates),
                **config.norm.advance(model, pooled),
            }
        )
        served = self._write(self._typed(config.norm.serve(model, pooled))) if job.serve else ""
        return self._version(model | changed, state)._replace(statistics=served)

    def _version(self, model: dict[str, Array], state: Arrays) -> Product:
        trained = self._trained(model)
        sent = self._config.rule.broadcast(trained, state)
        digest = self._write(model)
        return Product(
            weights=digest,
            sent=digest if sent is trained else self._write(model | self._typed(sent)),
            rule_state=self._write(state) if state else "",
        )

    def _trained(self, model: Arrays) -> Arrays:
        return {name: model[name] for name in self._manifest.names(Role.TRAINED)}

    def _typed(self, arrays: Arrays) -> dict[str, Array]:
        """Each tensor in its manifest's type. This is the last check before a model."""
        typed = {}
        for name, array in arrays.items():
            entry = self._manifest.entries.get(name)
            with np.errstate(over="ignore"):
                typed[name] = np.asarray(array, DTYPES[entry.spec.dtype if entry else "F32"])
            if not np.isfinite(typed[name]).all():
                raise NotFinite(f"{name!r} would not be finite")
        return typed

    def _updates(self, job: Commit, trained: Arrays) -> Updates:
        limits = self._config.limits
        weights = capped([task.samples for task in job.updates], limits.weight_ratio)
        lengths = [task.norm for task in job.updates]
        longest = limits.update_ratio * statistics.median_high(lengths)
        if max(lengths) > longest:
            # Honest lengths differ widely with a client's steps, but seldom exceed the model's own.
            own = math.sqrt(sum(np.square(w, dtype=float).sum() for w in trained.values()))
            longest = max(longest, own)
        longest = min(longest, limits.update_norm or math.inf)
        return Updates(
            [
                Update(
                    self._read(task.digest),
                    weight,
                    staleness=job.base.number - task.version,
                    shrink=longest / task.norm if task.norm > longest else 1.0,
                )
                for task, weight in zip(job.updates, weights, strict=True)
            ]
        )

    def _pool(self, tasks: list[Task]) -> dict[str, Moments]:
        """Pooled moments, with each client's sample standing for all its data, up to the cap."""
        blobs = [self._read(task.digest) for task in tasks]
        scales = [t.samples / Statistics.samples_in(b) for t, b in zip(tasks, blobs, strict=True)]
        pooled = {}
        for layer in self._manifest.layers if tasks else ():
            parts = [Statistics.layer_in(blob, layer) for blob in blobs]
            counts = [part.count * scale for part, scale in zip(parts, scales, strict=True)]
            counts = capped(counts, self._config.limits.weight_ratio)
            pooled[layer] = pool(p.scaled(n / p.count) for p, n in zip(parts, counts, strict=True))
        return pooled
