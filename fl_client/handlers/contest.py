"""The task that says how much better a run's model scores here than the promoted one."""

import math

import structlog

from fedkeel.aggregators.gains import Gain
from fedkeel.aggregators.scores import metrics_of
from fedkeel.errors import TaskError
from fedkeel.protocol import regression
from fedkeel.protocol.tasks import CLIENT_MEAN, Score
from fedkeel.settings.config import Recipe
from fl_client.handlers.base import Computed, Handler
from fl_client.job import Job

log = structlog.get_logger()

SAMPLES = "/samples"  # No metric has this name.


def figures_of(score: Score, recipe: Recipe) -> dict[str, dict[str, float]]:
    """Returns each split's metrics and loss, as a run's history would name them."""
    by_split = {}
    for split, own in score.splits.items():
        figures = {} if own.loss is None else dict.fromkeys(("loss", "test_loss"), own.loss)
        by_split[split] = figures | metrics_of(score, recipe, split) | {SAMPLES: own.samples}
    return by_split


class CompareWithRival(Handler):
    def compute(self, job: Job) -> Computed:
        if job.rival is None:
            raise TaskError("the server's contest has no rival")
        recipe, (rival, theirs, _) = self.trainer.recipe, job.rival
        score, gains = self.trainer.evaluate(job), {}
        for split, own in figures_of(score, recipe).items():
            other = theirs.get(split, {})
            name = (
                rival.measure if rival.measure in own else rival.measure.removesuffix(CLIENT_MEAN)
            )
            pair = own.get(name, math.nan), other.get(name, math.nan)
            log.info("compared", split=split, measure=name, new=pair[0], promoted=pair[1])
            if name == regression.RMSE:  # Squares add up over the sites.
                unit = recipe.model.label_std or 1
                pair = (pair[0] / unit) ** 2, (pair[1] / unit) ** 2
            if math.isfinite(gain := rival.sign * (pair[0] - pair[1])):
                gains[split] = Gain(own[SAMPLES], own[SAMPLES] * gain)
        return Computed(gains, score.samples)
