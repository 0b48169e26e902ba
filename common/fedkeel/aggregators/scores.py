"""Scores: a model's loss and metrics on one device's test and validation samples.

In a masked sum the terms are named after the splits and the metrics. Only results with the same
names can be added, so the names are not secret.
"""

import re
from collections.abc import Sequence

import numpy as np

from fedkeel.aggregators import class_counts
from fedkeel.aggregators.base import Additive, Part, Portion, Receipt
from fedkeel.aggregators.checks import MAX_VALUE, check_loss, check_metrics
from fedkeel.aggregators.fixed_point import Form, Sums, Term
from fedkeel.errors import TaskError, invalid
from fedkeel.privacy.opening import SpoiledSum
from fedkeel.protocol import regression
from fedkeel.protocol.tasks import (
    ACCURACY,
    LOSS,
    MAX_METRICS,
    METRIC_NAME,
    NOT_A_MEAN,
    SPLITS,
    SUMMED,
    TEST,
    VALIDATION,
    Result,
    Score,
)
from fedkeel.settings.config import Recipe
from fedkeel.tensors.bundles import Array, Arrays, Layout
from fedkeel.tensors.class_counts import ClassCounts

_POOLS, _DOES_NOT_POOL = "mean", "client-mean"  # Begin the name of a metric's term.
_METRIC = re.compile(f"({_POOLS}|{_DOES_NOT_POOL})/({METRIC_NAME}|{LOSS})")


def metrics_of(score: Score, recipe: Recipe, split: str = TEST) -> dict[str, float]:
    """Returns one device's metrics on a split, as a run's history names them."""
    means = score.splits[split].means if split in score.splits else {}
    counted = ClassCounts.from_arrays(score.class_counts, split).metrics(recipe.evaluation.metrics)
    return regression.finished(means, recipe.model.label_std) | counted


class PooledScores(Additive[Score, dict[str, Score]]):
    """The total is each client's score or, from a masked sum, one score under `SUMMED`."""

    reads = SPLITS

    def cost(self) -> None:
        """Under a level only a central test set gives these. Others give a `NoisedAccuracy`."""
        return

    # One by one.

    def encode(self, value: Score) -> Result:
        return Result(value.class_counts, value.to_figures())

    def layout(self, offered: Layout) -> Layout:
        return class_counts.layout(offered, self.scope.recipe.evaluation.metrics)

    def check(self, result: Result, held: int) -> Receipt:
        score = Score.from_figures(result.figures)
        scored = sum(split.samples for split in score.splits.values())
        for split in score.splits.values() or [score]:
            correct = split.totals.get(ACCURACY, 0)
            if not (1 <= scored <= held and 0 <= correct <= split.samples):
                raise invalid(f"{correct:g} correct of {scored} scored, with {held} held")
            check_metrics(split.totals, MAX_VALUE * split.samples)
            for name, count in split.counts.items():
                known = name in split.totals or name == LOSS
                if not (known and (0 <= count <= MAX_VALUE or count == NOT_A_MEAN)):
                    raise invalid(f"{name!r:.80} has a count of {count}, or is no metric")
            check_loss(split.loss or 0)
        if score.to_figures() != result.figures:
            raise invalid("a score has figures that no score has")
        counted = {name.partition("/")[0] for name in result.arrays}
        if self.scope.recipe.evaluation.metrics and counted != score.splits.keys():
            raise invalid("evaluation.metrics needs class counts of each split that was scored")
        class_counts.check(result.arrays)
        return Receipt()

    def combine(self, parts: Sequence[Part]) -> dict[str, Score]:
        return {
            client: Score.from_figures(result.figures)._replace(class_counts=result.arrays)
            for client, result, *_ in parts
        }

    # In a masked sum.

    def forms(self, offered: Layout) -> dict[str, Form]:
        if len(offered.specs) > len(SPLITS) * (MAX_METRICS + 5):
            raise invalid("the masked score has too many tensors")
        forms = {f"{split}/samples": _SAMPLES for split in self.group.parts}
        for name, spec in offered.specs.items():
            split, _, leaf = name.partition("/")
            if split in self.group.parts and (form := _form(leaf, spec.shape)):
                forms[name] = form
        return forms

    def terms(self, held: Result, portion: Portion) -> dict[str, tuple[Term, Form]]:
        """A split that this device does not add to is all zeros."""
        splits = Score.from_figures(held.figures).splits
        own = {split: self._of_split(s, held.arrays, split) for split, s in splits.items()}
        if not own.keys() >= set(portion.parts):  # The others would count on it to hide theirs.
            raise TaskError("this client's data has changed since it was scored")
        terms = {}
        for split in self.group.parts:
            weight = float(split in portion.parts)
            for leaf, array in own.get(split, next(iter(own.values()))).items():
                form = _form(leaf, array.shape)
                assert form
                terms[f"{split}/{leaf}"] = Term([array], weight), form
        return terms

    def _of_split(self, score: Score, counted: Arrays, split: str) -> dict[str, Array]:
        arrays = {"samples": np.array([score.samples])}
        for name, mean in (
            score.means | ({} if score.loss is None else {LOSS: score.loss})
        ).items():
            over = score.counts.get(name, score.samples)
            kind, weight = (_DOES_NOT_POOL, score.samples) if over == NOT_A_MEAN else (_POOLS, over)
            arrays[f"{kind}/{name}"] = np.array([weight, weight * mean], float)
        classes = len(self.scope.recipe.model.classes or ())
        return arrays | class_counts.dense(ClassCounts.from_arrays(counted, split), classes)

    def from_sums(self, sums: Sums, parts: Sequence[Part]) -> dict[str, Score]:
        held = sum(part.samples for part in parts)
        scores, counted = {}, dict[str, Array]()
        for split in self.group.parts:
            prefix = f"{split}/"
            own = {n.removeprefix(prefix): sums.read(n) for n in sums.forms if n.startswith(prefix)}
            samples = int(own.pop("samples")[0])
            if not 0 <= samples <= held:
                raise SpoiledSum("its counts are out of range")
            if samples:
                scores[split] = _score(samples, {n: own[n] for n in own if _METRIC.fullmatch(n)})
                counted |= class_counts.sparse(own).to_arrays(split)
        test = scores.get(TEST, Score(0, None, {}))
        return {SUMMED: test._replace(validation=scores.get(VALIDATION), class_counts=counted)}


_SAMPLES = Form.counts((1,))


def _form(leaf: str, shape: tuple[int, ...]) -> Form | None:
    if leaf == "samples":
        return _SAMPLES
    return Form((2,)) if _METRIC.fullmatch(leaf) else class_counts.form(leaf, shape)


def _score(samples: int, pairs: Arrays) -> Score:
    """Returns a score from each metric's weight and weighted total."""
    means, counts = {}, {}
    for leaf, (weight, total) in pairs.items():
        kind, _, name = leaf.partition("/")
        if weight > 0:
            means[name] = float(total / weight)
            counts[name] = float(weight) if kind == _POOLS else NOT_A_MEAN
    loss = means.pop(LOSS, None)
    return Score(samples, loss, {name: mean * samples for name, mean in means.items()}, counts)
