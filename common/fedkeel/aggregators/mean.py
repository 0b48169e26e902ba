"""Updates: each device's change to the trained tensors, and what its methods send with that."""

import math
from collections import Counter
from collections.abc import Callable, Container, Sequence
from functools import cached_property, partial
from typing import NamedTuple

import numpy as np

from fedkeel.aggregators import checks, mean_squares
from fedkeel.aggregators.base import (
    LEAN,
    Part,
    Portion,
    Receipt,
    Shapes,
    Vector,
    in_order,
    size_of,
    unflattened,
)
from fedkeel.aggregators.fixed_point import MOST_BLUR, Form, Sums, Term
from fedkeel.errors import TaskError, invalid
from fedkeel.methods import buffers
from fedkeel.methods.norms.fbn import Fbn
from fedkeel.methods.updates import Averaging, Summed, Update, Updates
from fedkeel.privacy import additive, noise
from fedkeel.privacy.accounting import Release
from fedkeel.privacy.additive import SummedUpdates
from fedkeel.privacy.opening import SpoiledSum
from fedkeel.protocol.tasks import MAX_METRICS, MOMENTS, TRAINING_LOSS, Result
from fedkeel.settings.privacy_checks import IN_THE_CLEAR, sends_more
from fedkeel.tensors.bundles import DTYPES, Array, Arrays, Layout, length, slices, sum_of_squares
from fedkeel.tensors.manifest import DELTA, Entry, Role
from fedkeel.tensors.packing import unpacked

MAX_CHANGE = 1e6  # Of one trained value in one round.
# The terms of a masked update: the changes, what methods send of the same size, and the rest.
CHANGES, _LARGE, _SMALL = "changes", "large", "small"
_TRAINING_MOMENTS = ("count", "mean", "variance", "share")  # See methods/norms/training_moments.py.


class RoundUpdates(NamedTuple):
    """A round's updates, and the means by samples of the figures that came with them."""

    updates: Updates
    loss: float | None = None
    reported: dict[str, float] = {}  # By apps' own training loops.  # noqa: RUF012
    lean: float = 0  # As `LEAN`.


def _is_change(name: str) -> bool:
    return name.startswith(DELTA.key(""))


class MeanUpdate(Vector[Result, RoundUpdates]):
    """A value's figures are its loss, and what an app's own training loop reported."""

    may_blur = is_large = is_noised_by_record = True

    @cached_property
    def _entries(self) -> dict[str, Entry]:
        return self.scope.recipe.update_entries(self.scope.manifest, self.scope.version)

    @cached_property
    def shapes(self) -> Shapes:
        return {name: e.spec.shape for name, e in self._entries.items() if _is_change(name)}

    @property
    def bound(self) -> float:
        return self.scope.recipe.privacy.fixed_clip or self.scope.longest_update

    @property
    def adapts(self) -> bool:
        return self.scope.recipe.privacy.fixed_clip is None

    @property
    def clip(self) -> float:
        return min(self.bound, self.scope.longest_update or math.inf)

    def cost(self) -> Release:
        return self.scope.recipe.costs(self.scope.samples).update

    # One by one.

    def encode(self, value: Result) -> Result:
        recipe = self.scope.recipe
        changed = next(filter(buffers.is_buffer, value.arrays), None)
        if changed and (recipe.privacy.masking or recipe.privacy.level):
            raise TaskError(
                f"training changes the buffer {changed.partition('/')[2]!r}, which [privacy] "
                "cannot cover; freeze it, or use another layer"
                + ("" if recipe.privacy.level else f". {IN_THE_CLEAR}")
            )
        if not recipe.privacy.level:
            return value
        if not all(map(_is_change, self.decode(value).arrays)):
            raise TaskError(sends_more(recipe.title))
        return Result(value.arrays)

    def decode(self, result: Result) -> Result:
        return result._replace(arrays=unpacked(result.arrays, self._entries))

    @cached_property
    def _usual_layout(self) -> Layout:
        return self.scope.recipe.update_layout(self.scope.manifest, self.scope.version)

    def _buffers(self, offered: Container[str]) -> dict[str, Entry]:
        if self.scope.recipe.privacy.level:
            return {}
        return buffers.entries_in(offered, self.scope.manifest)

    def layout(self, offered: Layout) -> Layout:
        usual = self._usual_layout
        if offered.specs == usual.specs:
            return usual
        changed = self._buffers(offered.specs).values()
        return Layout([*usual.specs.values(), *(entry.spec for entry in changed)])

    def check(self, result: Result, held: int) -> Receipt:
        recipe, reported = self.scope.recipe, dict(result.figures)
        if reported and recipe.privacy.level:
            raise invalid("under privacy.level an update comes with no loss and no metrics")
        checks.check_loss(reported.pop(TRAINING_LOSS, 0))
        checks.check_metrics(reported)
        arrays, squares = self.decode(result).arrays, 0.0
        has_buffers = len(result.arrays) > len(self._usual_layout.specs)
        for name, entry in (self._entries | (self._buffers(arrays) if has_buffers else {})).items():
            for values in slices(arrays, name):
                if _is_change(name):
                    part = sum_of_squares(values)
                    if not part <= MAX_CHANGE**2:  # Otherwise every value is in range.
                        checks.check_range(repr(name), values, -MAX_CHANGE, MAX_CHANGE)
                    squares += part
                elif not buffers.is_buffer(name):
                    checks.check_values(name, values, entry)
                elif name.endswith("running_var"):  # Others may be partly infinite by design.
                    checks.check_values(name, values, entry._replace(variance=True))
        if why := recipe.norm.objection(arrays) or recipe.objective.objection(arrays):
            raise invalid(str(why))
        return Receipt(math.sqrt(squares))

    def combine(self, parts: Sequence[Part]) -> RoundUpdates:
        tempered = self.config.tempers_stale_updates
        each = [
            Update(self.decode(p.result).arrays, p.samples, p.staleness, tempered=tempered)
            for p in parts
        ]
        names = Counter(name for part in parts for name in sorted(part.result.figures))
        averaging = self.config.averaging
        loss = _mean(TRAINING_LOSS, parts, averaging) if names.pop(TRAINING_LOSS, 0) else None
        reported = {n: _mean(n, parts, averaging) for n, _ in names.most_common(MAX_METRICS)}
        return RoundUpdates(Updates(each, averaging), loss, reported)

    # Under noise.

    def vector(self, value: Result) -> Arrays:
        return self.encode(value).arrays

    def finish(self, total: Arrays, parts: Sequence[Part], deviation: float) -> RoundUpdates:
        """Divides by a fixed number, since one that depended on the data would tell of it."""
        clients = self.scope.recipe.round.clients
        mean = {name: np.asarray(total[name] / clients, np.float32) for name in self.shapes}
        lean = float(total[LEAN]) if self.adapts else 0
        return RoundUpdates(self._summed(mean, parts, None, 1), lean=lean)

    # In a masked sum.

    @cached_property
    def _channels(self) -> dict[str, Summed]:
        """How each tensor that is no change is weighted."""
        recipe = self.scope.recipe
        return {
            name: additive.summing_of(method, name)
            for method in (recipe.norm, recipe.objective)
            for name in method.sends(self.scope.manifest, self.scope.version)
        }

    def _shapes_of(self, is_large: bool) -> Shapes:
        entries = ((name, self._entries[name]) for name in self._channels)
        return {n: e.spec.shape for n, e in entries if (e.role is not Role.STATISTIC) is is_large}

    @cached_property
    def scaled(self) -> dict[str, Shapes]:
        large = self._shapes_of(is_large=True)
        return {CHANGES: self.shapes} | ({_LARGE: large} if large else {})

    def blurred(self, held: Result) -> Result:
        """Each change gets its own factor, from 0 to 2. A statistic's is from 0.9 to 1.1."""

        def scaled(values: Array, reach: float) -> Array:
            factors = 1 + reach * (2 * noise.uniform(values.size) - 1)
            return np.asarray(values * factors.reshape(values.shape), values.dtype)

        large = {name for shapes in self.scaled.values() for name in shapes}
        arrays = {
            name: scaled(own, MOST_BLUR - 1 if name in large else 0.1 * bool(own.ndim))
            for name, own in held.arrays.items()
        }
        figures = {name: float(scaled(np.array(own), 0.1)) for name, own in held.figures.items()}
        return Result(arrays, figures)

    def lacks(self, held: Result) -> list[str]:
        return [layer for layer in self._moment_layers if held.arrays[f"count/{layer}"] < 1]

    def excess(self, held: Result) -> float:
        norm, manifest = self.scope.recipe.norm, self.scope.manifest
        layers = mean_squares.by_layer(norm.sends(manifest, self.scope.version), manifest)
        squares = {n: mean_squares.mean_square(held.arrays, own) for n, own in layers.items()}
        return mean_squares.excess(squares, norm, manifest, self.scope.model)

    @property
    def _weighting(self) -> Summed:
        weighting = additive.changes_under(self.scope.recipe.objective)
        assert weighting
        return weighting

    @property
    def _moment_layers(self) -> list[str]:
        moments = (name for name, summed in self._channels.items() if summed is Summed.AS_MOMENTS)
        return [name.removeprefix("count/") for name in moments if name.startswith("count/")]

    @property
    def _pools_by_values(self) -> bool:
        """Whether training moments are weighted by their own counts, and not by samples."""
        norm = self.scope.recipe.norm
        return isinstance(norm, Fbn) and norm.form != "hbn-repo"

    def forms(self, offered: Layout) -> dict[str, Form]:
        scales = self.group.scales
        if scales.keys() != self.scaled.keys():
            raise TaskError("the server's masked sum is not valid: it has other scales")
        forms = {name: Form.scaled(size_of(own), scales[name]) for name, own in self.scaled.items()}
        return forms | {_SMALL: Form((size_of(self._shapes_of(is_large=False)) + 4,))}

    def _weight(self, summed: Summed, portion: Portion) -> float:
        """Returns a member's weight on a channel. A plain total has no discount."""
        return portion.of(summed) * (portion.discount if summed is Summed.BY_SAMPLES else 1)

    def shrink(self, held: Result) -> float:
        """Returns the factor that brings an update's change within the longest allowed."""
        longest = self.scope.longest_update
        found = length(held.arrays, self.shapes) if longest else 0
        return longest / found if found > longest else 1.0

    def terms(self, held: Result, portion: Portion) -> dict[str, tuple[Term, Form]]:
        update, loss = held.arrays, held.figures.get(TRAINING_LOSS)
        weight = self.shrink(held) * portion.of(self._weighting) * portion.discount
        terms = {CHANGES: Term(in_order(update, self.shapes), weight)}
        if large := self.scaled.get(_LARGE):
            weighted = {n: update[n] * self._weight(self._channels[n], portion) for n in large}
            terms[_LARGE] = Term(in_order(weighted, large))
        # The last four values are the two weights of its channels, and those of the mean loss.
        last = [self._weight(summed, portion) for summed in (Summed.BY_SAMPLES, Summed.EQUALLY)]
        last += [0, 0] if loss is None else [portion.by_samples, portion.by_samples * loss]
        terms[_SMALL] = Term([*self._weighted_statistics(update, portion), np.array(last)])
        return {name: (terms[name], form) for name, form in self.forms(Layout(())).items()}

    def _weighted_statistics(self, update: Arrays, portion: Portion) -> list[Array]:
        shapes, channels = self._shapes_of(is_large=False), self._channels
        values = {n: update[n].astype(float) * self._weight(channels[n], portion) for n in shapes}
        for layer in self._moment_layers:
            keys = [f"{channel}/{layer}" for channel in _TRAINING_MOMENTS]
            count, mean, variance, share = (update[key] for key in keys)
            by_values = self._pools_by_values
            weight = portion.equally * count if by_values else portion.by_samples * (count >= 1)
            weight *= MOMENTS in portion.parts
            sums = np.ones(()), mean, variance + mean**2, share
            values |= {key: weight * part for key, part in zip(keys, sums, strict=True)}
        return in_order(values, shapes)

    def from_sums(self, sums: Sums, parts: Sequence[Part]) -> RoundUpdates:
        portions = self.group.portions

        def total(weight: Callable[[Portion], float]) -> float:
            return math.fsum(map(weight, portions))

        # A late update is discounted once more when the mean is read, so that is undone here.
        kept = total(lambda p: p.by_samples * p.discount) / total(lambda p: p.by_samples)
        flat = sums.read(CHANGES, kept * total(lambda p: p.of(self._weighting)), np.float32)
        mean = {
            name: change.astype(DTYPES[self._entries[name].spec.dtype], copy=False)
            for name, change in unflattened(flat, self.shapes).items()
        }
        if large := self.scaled.get(_LARGE):
            for name, values in unflattened(sums.read(_LARGE), large).items():
                mean[name] = values / total(partial(self._weight, self._channels[name]))
        small = sums.read(_SMALL)
        by_samples, equally, with_loss, loss = map(float, small[-4:])
        if min(by_samples, equally) <= 0:
            raise SpoiledSum("its weights are not positive")
        statistics = unflattened(small, self._shapes_of(is_large=False))
        mean |= self._mean_statistics(statistics, Portion(by_samples, equally))
        updates = self._summed(mean, parts, self._weighting, kept)
        return RoundUpdates(updates, loss / with_loss if with_loss > 0 else None)

    def _mean_statistics(self, sums: Arrays, weights: Portion) -> dict[str, Array]:
        means = {name: total / weights.of(self._channels[name]) for name, total in sums.items()}
        for layer in self._moment_layers:
            keys = [f"{channel}/{layer}" for channel in _TRAINING_MOMENTS]
            weight = float(sums[keys[0]])
            mean, square, share = (sums[key] / (weight or 1) for key in keys[1:])
            count = max(weight / weights.equally, 1) if self._pools_by_values else 1
            values = np.array(count if weight > 0 else 0, float), mean, square - mean**2, share
            means.update(zip(keys, values, strict=True))
        # Rounding may have taken a variance below 0.
        return {
            name: np.asarray(np.maximum(mean, 0) if self._entries[name].variance else mean)
            for name, mean in means.items()
        }

    def _summed(
        self, mean: Arrays, parts: Sequence[Part], changes: Summed | None, kept: float
    ) -> SummedUpdates:
        samples, tempered = sum(part.samples for part in parts), self.config.tempers_stale_updates
        update = Update(mean, samples / len(parts), tempered=tempered, kept=kept)
        channels, has_late = self._channels if changes else {}, any(p.staleness for p in parts)
        return SummedUpdates(update, len(parts), changes, channels, has_late)


def _mean(name: str, parts: Sequence[Part], averaging: Averaging) -> float:
    """Weights a figure as the updates are weighted, which is all that a masked sum can do."""
    given = [part for part in parts if name in part.result.figures]
    weights = averaging.capped([part.samples for part in given])
    total = sum(part.result.figures[name] * w for part, w in zip(given, weights, strict=True))
    return total / sum(weights)
