"""The core's jobs: the arithmetic that turns stored results into new blobs."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterator

import numpy as np

from fedkeel.config import Config
from fedkeel.manifest import DELTA, Manifest, Role
from fedkeel.moments import Moments, Statistics
from fedkeel.objectives.base import Closing
from fedkeel.packing import unpacked
from fedkeel.tensors import DTYPES, Array, Arrays, length
from fedkeel.updates import Update, Updates
from fl_server import health
from fl_server.core.effects import Barrier, Commit, Health, Job, Product, Serve, Start
from fl_server.core.records import Task, Version


class NotFinite(Exception):
    """Results that each passed the door overflowed together."""


class Aggregation:
    """`read` gives a blob by its digest; `write` stores one and gives its digest."""

    def __init__(
        self,
        config: Config,
        manifest: Manifest,
        read: Callable[[str], Arrays],
        write: Callable[[Arrays], str],
    ) -> None:
        self._config = config
        self._manifest = manifest
        self._read = read
        self._write = write
        # The first values of personal tensors, if there are any, lie among the constants.
        self._fixed = {*manifest.names(Role.CONSTANT), *manifest.names(Role.PERSONAL)}

    @np.errstate(over="ignore", invalid="ignore")  # What is not finite is caught at the end.
    def run(self, job: Job) -> Product:
        config = self._config
        match job:
            case Start(upload):
                model = dict(self._read(upload.digest))
                trained = self._trained(model)
                states = config.rule.init(trained), config.objective.init(trained)
                return self._version(model, None, *states)
            case Barrier(base, moments):
                moved = config.norm.advance(self._read(base.sent), base.number, self._pool(moments))
                return Product(statistics=self._write(self._typed(moved)))
            case Serve(base, moments):
                served = config.norm.serve(self._read(base.weights), self._pool(moments))
                return Product(statistics=self._store(served))
            case Commit():
                return self._commit(job)

    def _commit(self, job: Commit) -> Product:
        norm, objective, base = self._config.norm, self._config.objective, job.base
        model = dict(self._read(base.exact or base.weights))
        before = self._trained(model)
        updates, pooled = self._updates(job, before), self._pool(job.moments)
        rule_state, state = (
            self._read(digest) if digest else {}
            for digest in (base.rule_state, base.objective_state)
        )
        after, rule_state = self._config.rule.apply(
            objective.broadcast(before, state), rule_state, objective.weigh(updates)
        )
        closing = Closing(
            self._manifest, base.number, before, after, updates, job.clients, job.state_lost
        )
        overlay, state = objective.advance(state, closing)
        changed = self._typed(
            {
                **after,
                **overlay,
                **norm.merge(model, self._manifest, base.number, updates),
                **norm.advance(model, base.number, pooled),
            }
        )
        served = self._store(norm.serve(model, pooled)) if job.serve else ""
        product = self._version(model | changed, base, rule_state, state)
        return product._replace(statistics=served, health=self._health(job.moments, model))

    def _version(
        self, model: dict[str, Array], base: Version | None, rule_state: Arrays, state: Arrays
    ) -> Product:
        constants = base.constants if base else ""
        # A new constant, such as a head fitted to these weights, does not suit their average.
        averaged = base and self._config.evaluation.average and self._fixed.isdisjoint(model)
        if fixed := {name: model.pop(name) for name in self._fixed & model.keys()}:
            constants = self._write({**(self._read(constants) if constants else {}), **fixed})
        trained = self._trained(model)
        sent = self._config.objective.broadcast(trained, state)
        sent = self._config.rule.broadcast(sent, rule_state)
        down, exact = self._config.transfer.down, self._write(model)
        weights = to_train = self._write(self._packed(model)) if down else exact
        if sent is not trained:
            to_train = self._write(self._packed(model | self._typed(sent)))
        if base and averaged:
            weights = self._write(self._averaged(base, model))
        return Product(
            weights=weights,
            sent=to_train,
            exact="" if exact == weights else exact,
            rule_state=self._store(rule_state),
            objective_state=self._store(state),
            constants=constants,
        )

    def _averaged(self, base: Version, model: Arrays) -> Arrays:
        """A plain mean of the first rounds, and then a moving average. It is never packed."""
        kept = min(self._config.evaluation.average, 1 - 1 / (base.number + 1))
        old = unpacked(self._read(base.weights), self._manifest.entries)
        return self._typed(
            {n: new + kept * (old[n] - new) if n in old else new for n, new in model.items()}
        )

    def _packed(self, model: Arrays) -> Arrays:
        down = self._config.transfer.down
        return down.pack(model, self._manifest.entries.values()) if down else model

    def _store(self, arrays: Arrays) -> str:
        return self._write(self._typed(arrays)) if arrays else ""

    def _trained(self, model: Arrays) -> Arrays:
        return {name: model[name] for name in self._manifest.names(Role.TRAINED)}

    def _typed(self, arrays: Arrays) -> dict[str, Array]:
        """Each tensor in its manifest's type. This is the last check before a model."""
        typed = {}
        for name, array in arrays.items():
            entry = self._manifest.entries.get(name)
            typed[name] = np.asarray(array, DTYPES[entry.spec.dtype if entry else "F32"])
            if not np.isfinite(typed[name]).all():
                raise NotFinite(f"{name!r} would not be finite")
        return typed

    def _updates(self, job: Commit, trained: Arrays) -> Updates:
        limits = self._config.limits
        lengths = [task.norm for task in job.updates]
        longest = limits.update_ratio * statistics.median_high(lengths)
        if max(lengths) > longest:
            # Honest lengths differ widely with a client's steps, but seldom exceed the model's own.
            longest = max(longest, length(trained, trained))
        longest = min(longest, limits.update_norm or math.inf)
        changes = DELTA.like(self._manifest.of(Role.TRAINED))
        updates = [
            Update(
                unpacked(self._read(task.digest), changes),
                task.samples,
                staleness=job.base.number - task.version,
                shrink=longest / task.norm if task.norm > longest else 1.0,
            )
            for task in job.updates
        ]
        return Updates(updates, self._config.averaging)

    def _pool(self, tasks: list[Task]) -> dict[str, Moments]:
        norm, averaging = self._config.norm, self._config.averaging
        return {
            layer: norm.pool([*parts.values()], averaging) for layer, parts in self._moments(tasks)
        }

    def _health(self, tasks: list[Task], model: Arrays) -> Health:
        found = Health({}, {}, {})
        squares: dict[str, list[float]] = defaultdict(list)
        for layer, parts in self._moments(tasks):
            trained_with = self._config.norm.training_statistics(model, layer)
            found.layers[layer] = health.of_layer([*parts.values()], trained_with)
            for client, offset in zip(parts, health.offsets([*parts.values()]), strict=True):
                squares[client].append(np.square(offset).mean())
                if len(found.layers) == 1:
                    found.signatures[client] = offset[:, : health.SIGNATURE_CHANNELS].ravel()
        found.distances.update({c: round(math.sqrt(np.mean(s)), 4) for c, s in squares.items()})
        return found

    def _moments(self, tasks: list[Task]) -> Iterator[tuple[str, dict[str, Moments]]]:
        """Each layer's, by client. A client's sample stands for all its data."""
        blobs = [self._read(task.digest) for task in tasks]
        scales = [t.samples / Statistics.samples_in(b) for t, b in zip(tasks, blobs, strict=True)]
        for layer in self._manifest.layers:
            found = zip(tasks, (Statistics.layer_in(b, layer) for b in blobs), scales, strict=True)
            if parts := {task.client: part.scaled(scale) for task, part, scale in found if part}:
                yield layer, parts
