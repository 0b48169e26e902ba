"""Updates and moments as integers whose sum, modulo 2^32 or 2^64, gives the clients' mean.

Each client multiplies its values by its share of the sum's whole weight, and rounds to the nearest
step. So the sum needs no more room than one client's values do, however many take part.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from fedkeel.errors import TaskError
from fedkeel.methods.norms.base import Norm
from fedkeel.methods.updates import Summed
from fedkeel.privacy import noise, shares
from fedkeel.privacy.additive import Weights
from fedkeel.privacy.clipped_moments import ClippedMoments
from fedkeel.privacy.opening import OpenedSum, SpoiledSum
from fedkeel.tensors.bundles import DTYPES, SLICE, Array, Arrays, Layout, Spec, length
from fedkeel.tensors.manifest import DELTA, Entry, Manifest
from fedkeel.tensors.moments import Moments, Statistics

NARROW, WIDE = "narrow", "wide"  # A masked bundle's tensors of 32 and of 64 bits.
MOST_CHANGE = 16  # Of one trained value in one round. The sum has room for four times that.
MOST_VALUE = 2.0**35  # Of anything else. The sum has room for four times that too.
_WIDE_STEP = 2.0**-26
_TRAINING_MOMENTS = ("count", "mean", "variance", "share")  # See methods/norms/training_moments.py.


def to_wide(values: Array, what: str) -> Array:
    if not (np.abs(values) <= MOST_VALUE).all():
        raise TaskError(f"{what} too large for a masked sum; scale the inputs, or check the data")
    return np.asarray(np.rint(np.asarray(values, float) / _WIDE_STEP), np.int64)


def from_wide(total: Array) -> Array:
    values = total * _WIDE_STEP
    if not (np.abs(values) <= 1.01 * MOST_VALUE).all():
        raise SpoiledSum("its values are out of range")
    return np.asarray(values)


def _spans(entries: dict[str, Entry]) -> Iterator[tuple[str, Entry, slice]]:
    """Yields each tensor with its place in one flat array of them all."""
    start = 0
    for name in sorted(entries):
        size = math.prod(entries[name].spec.shape)
        yield name, entries[name], slice(start, start + size)
        start += size


def _size(entries: dict[str, Entry]) -> int:
    return sum(math.prod(entry.spec.shape) for entry in entries.values())


class Noised(NamedTuple):
    """Client-level privacy for a masked sum of `size` members, who each add part of the noise."""

    clip: float
    noise: float
    size: int

    @property
    def own_deviation(self) -> float:
        """What one member adds, so that the fewest honest survivors give the whole noise."""
        honest = shares.fewest_survivors(self.size) - shares.colluders(self.size)
        return self.clip * self.noise / math.sqrt(honest)

    @property
    def most(self) -> float:
        """A bound on one value of the sum. The noise passes it less than once in 10^18 values."""
        return self.size * self.clip + 9 * self.own_deviation * math.sqrt(self.size)

    def factor(self, found: float, values: int, step: float) -> float:
        """Returns what shortens a vector of this length to the clip, with room for its rounding."""
        allowed = max(self.clip * (1 - 1e-6) - step * math.sqrt(values) / 2, 0)
        return min(1, allowed / found) if found else 1

    def add_noise(self, integers: Array, step: float) -> None:
        for start in range(0, len(integers), SLICE):
            block = integers[start : start + SLICE]
            block += np.rint(noise.gaussian(len(block), self.own_deviation / step)).astype(
                block.dtype
            )


class UpdateCode:
    """The masked form of one version's updates: changes in 32 bits, and all else in 64.

    `channels` says how each tensor that is no change is summed. Under `noised` there are none, the
    changes are not weighted, and decoding gives their sum.
    """

    def __init__(
        self,
        entries: dict[str, Entry],
        changes: Summed,
        channels: dict[str, Summed],
        counts_samples: bool,
        noised: Noised | None,
    ) -> None:
        self._changes = {n: e for n, e in entries.items() if n.startswith(DELTA.key(""))}
        self._others = {n: e for n, e in entries.items() if n not in self._changes}
        self.summed_changes, self.channels = changes, channels
        self._counts_samples = counts_samples  # Whether training moments are pooled by samples.
        self._noised = noised
        self._most = noised.most if noised else MOST_CHANGE
        self._step = 4 * self._most / 2**31
        # The last two of the wide values give the mean loss.
        sizes = (NARROW, "I32", _size(self._changes)), (WIDE, "I64", _size(self._others) + 2)
        self.layout = Layout(Spec(name, dtype, (size,)) for name, dtype, size in sizes)

    def _moment_layers(self) -> list[str]:
        moments = (name for name, summed in self.channels.items() if summed is Summed.AS_MOMENTS)
        return [name.removeprefix("count/") for name in moments if name.startswith("count/")]

    def encode(
        self, update: Arrays, loss: float | None, weights: Weights, longest: float = 0
    ) -> dict[str, Array]:
        """Returns a client's integers. `longest`, unless it is 0, bounds the change's length."""
        narrow = np.empty(_size(self._changes), np.int32)
        found = length(update, self._changes) if longest or self._noised else 0
        factor = longest / found if found > longest > 0 else 1.0
        if self._noised:
            factor = min(factor, self._noised.factor(found, len(narrow), self._step))
        weight = 1 if self._noised else weights.of(self.summed_changes)
        for name, _, span in _spans(self._changes):
            values, out = update[name].reshape(-1), narrow[span]
            for start in range(0, len(values), SLICE):
                block = values[start : start + SLICE]
                if not max(block.max(), -block.min()) * factor <= self._most:
                    raise TaskError(
                        f"a weight changes by over {MOST_CHANGE}, which a masked sum cannot hold; "
                        "lower training.lr, or set limits.update_norm"
                    )
                scaled = np.multiply(block, factor * weight / self._step, dtype=float)
                np.rint(scaled, out=out[start : start + SLICE], casting="unsafe")
        if self._noised:
            self._noised.add_noise(narrow, self._step)
        return {NARROW: narrow, WIDE: self._encode_others(update, loss, weights)}

    def _encode_others(self, update: Arrays, loss: float | None, weights: Weights) -> Array:
        values = {n: update[n].astype(float) * weights.of(self.channels[n]) for n in self._others}
        for layer in self._moment_layers():
            count, mean, variance, share = (update[f"{c}/{layer}"] for c in _TRAINING_MOMENTS)
            weight = (
                weights.by_samples * (count >= 1)
                if self._counts_samples
                else weights.equally * count
            )
            sums = np.ones(()), mean, variance + mean**2, share
            values |= {
                f"{c}/{layer}": weight * v for c, v in zip(_TRAINING_MOMENTS, sums, strict=True)
            }
        of_loss = [0, 0] if loss is None else [weights.by_samples, weights.by_samples * loss]
        flat = [*(np.ravel(values[name]) for name, *_ in _spans(self._others)), of_loss]
        return to_wide(np.concatenate(flat), "the statistics or the loss are")

    def decode(
        self, opened: OpenedSum, weights: Weights, divisor: float = 1
    ) -> tuple[dict[str, Array], float | None]:
        """Returns the survivors' mean update and loss. A noised sum is divided by `divisor`."""
        weight = divisor if self._noised else weights.of(self.summed_changes)
        most = 1.01 * self._most * (1 if self._noised else weight) / self._step
        flat, start = np.empty(_size(self._changes), np.float32), 0
        for total in opened.slices(NARROW):
            if max(int(total.max()), -int(total.min())) > most:
                raise SpoiledSum("its changes are out of range")
            np.multiply(total, self._step / weight, out=flat[start : start + len(total)])
            start += len(total)
        update = {
            name: flat[span].reshape(entry.spec.shape).astype(DTYPES[entry.spec.dtype], copy=False)
            for name, entry, span in _spans(self._changes)
        }
        wide = from_wide(opened.whole(WIDE))
        others = self._decode_others(wide, weights)
        return update | others, float(wide[-1] / wide[-2]) if wide[-2] > 0 else None

    def _decode_others(self, wide: Array, weights: Weights) -> dict[str, Array]:
        sums = {n: wide[span].reshape(entry.spec.shape) for n, entry, span in _spans(self._others)}
        means = {name: total / weights.of(self.channels[name]) for name, total in sums.items()}
        for layer in self._moment_layers():
            weight = float(sums[f"count/{layer}"])
            mean, square, share = (
                sums[f"{c}/{layer}"] / (weight or 1) for c in _TRAINING_MOMENTS[1:]
            )
            count = (
                0
                if weight <= 0
                else 1
                if self._counts_samples
                else max(weight / weights.equally, 1)
            )
            values = np.array(count, float), mean, square - mean**2, share
            means |= {f"{c}/{layer}": v for c, v in zip(_TRAINING_MOMENTS, values, strict=True)}
        for name, entry in self._others.items():
            if entry.variance:  # Rounding may have taken it below 0.
                means[name] = np.maximum(means[name], 0)
        return {name: np.asarray(values) for name, values in means.items()}


class MomentsCode:
    """The masked form of moments. Means are taken from the training mean, to keep them small."""

    def __init__(
        self, norm: Norm, manifest: Manifest, model: Arrays, noised: Noised | None
    ) -> None:
        self._centres = {}
        for layer, channels in manifest.layers.items():
            training = norm.training_statistics(model, layer)
            self._centres[layer] = training[0].astype(float) if training else np.zeros(channels)
        self._clipped = ClippedMoments(norm, manifest, model)
        self._noised = noised and noised._replace(clip=self._clipped.bound)

    @staticmethod
    def layout(manifest: Manifest) -> Layout:
        return Layout([Spec(WIDE, "I64", (sum(1 + 3 * n for n in manifest.layers.values()),))])

    def encode(self, statistics: Statistics, weights: Weights) -> dict[str, Array]:
        size = sum(1 + 3 * len(centre) for centre in self._centres.values())
        if self._noised:
            vector = self._clipped.vector(statistics)
            factor = self._noised.factor(float(np.linalg.norm(vector)), len(vector), _WIDE_STEP)
            self._noised.add_noise(integers := to_wide(factor * vector, "moments are"), _WIDE_STEP)
            return {WIDE: np.pad(integers, (0, size - len(integers)))}
        parts = [np.zeros(0)]
        for layer, centre in self._centres.items():
            if (moments := statistics.layers.get(layer)) is None:
                parts.append(np.zeros(1 + 3 * len(centre)))
                continue
            gap = moments.mean - centre
            sums = [[1], gap, moments.centred_squares / moments.count + gap**2, moments.share]
            per_sample = moments.count / statistics.samples
            parts.append(weights.by_samples * per_sample * np.concatenate(sums))
        return {WIDE: to_wide(np.concatenate(parts), "the moments are")}

    def decode(
        self, opened: OpenedSum, samples: float, survivors: int, divisor: float
    ) -> dict[str, Moments]:
        """Returns the pooled moments. `samples` is the whole weight of the sum's members."""
        wide = from_wide(opened.whole(WIDE))
        if self._noised:
            deviation = self._noised.own_deviation * math.sqrt(survivors) / divisor
            return self._clipped.moments(wide[: self._clipped.size] / divisor, deviation)
        pooled, start = {}, 0
        for layer, centre in self._centres.items():
            weight, rows = wide[start], wide[start + 1 : start + 1 + 3 * len(centre)].reshape(3, -1)
            start += 1 + rows.size
            if weight < 0:
                raise SpoiledSum("its moments have a negative count")
            if weight:
                gap, square, share = rows / weight
                count = weight * samples
                variance = np.maximum(square - gap**2, 0)
                pooled[layer] = Moments(count, centre + gap, count * variance, share.clip(0, 1))
        return pooled
