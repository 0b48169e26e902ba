"""Fits a run's finished model to a site whose inputs it serves badly.

One shared model can serve a small site with inputs of its own worse than training alone would.
A few more steps there mend that, but they harm a site that is like the others. So the site tries
them on most of its training samples, and judges them on the rest. The shared model has been trained
on those too, which errs in its favour. Every class counts the same in that judgement, or a model
would win by learning the site's mix of classes. No test sample is read.
"""

from contextlib import suppress
from statistics import fmean

import numpy as np
from torch import nn

from fedkeel import seeds
from fedkeel.errors import TaskError
from fedkeel.protocol.tasks import Score
from fedkeel.tensors.bundles import Array
from fl_client.compute.trainer import Trainer
from fl_client.data.base import Data
from fl_client.job import Job

STEPS, LR_SCALE = 100, 0.1
# The loss must fall by this much, or by this factor, which shows even on samples that the model has
# learnt by heart. On sites that were alike, it fell by at most 0.01, and by a factor below 3.
LEAST_GAIN, LEAST_FACTOR = 0.1, 3
FEWEST_OF_A_CLASS = 3
_JUDGED_PART, _MOST_JUDGED = 4, 32  # A quarter of each class, and at most so many samples.


def fit_if_better(trainer: Trainer, job: Job) -> nn.Module | None:
    """Returns the job's model fitted to the site, or None if the site is to keep the shared one."""
    job = job._replace(personal={}, salt=0)  # So that every path to this model gives the same.
    by_class = _samples_by_class(trainer, job)
    if not by_class:
        return None
    judged = [own[: min(max(len(own) // _JUDGED_PART, 1), _MOST_JUDGED)] for own in by_class]
    classes = [job.train.subset(own) for own in judged]
    before = _balanced_loss(trainer, job, trainer.served(job), classes)
    if not before > 0:  # No fit can beat 0, or NaN.
        return None
    to_beat = max(before - LEAST_GAIN, before / LEAST_FACTOR)
    rest = job.train.subset(np.setdiff1d(np.arange(len(job.train)), np.concatenate(judged)))
    with suppress(TaskError):  # Such as training that diverges. The shared model will do then.
        tried = trainer.fitted(job._replace(train=rest), STEPS, LR_SCALE)
        if _balanced_loss(trainer, job, tried, classes) < to_beat:
            return trainer.fitted(job, STEPS, LR_SCALE)
    return None


def score_if_fitted(trainer: Trainer, job: Job) -> Score | None:
    """Scores the site's fitted model on its test samples, if it gets one."""
    model = fit_if_better(trainer, job)
    return None if model is None else trainer.scorer.score(model, job.test, before_batch=job.go_on)


def _samples_by_class(trainer: Trainer, job: Job) -> list[Array]:
    """Returns each class's training samples, shuffled, or nothing if the site is not to be fitted.

    A site that lacks a class would make the model forget it, and could not tell.
    """
    recipe = trainer.recipe
    has_own_loops = trainer.app.train or trainer.app.evaluate
    if has_own_loops or not (job.may_fit and recipe.may_fit_to_sites and job.train):
        return []
    if (labels := job.train.labels()) is None or labels.shape != (len(job.train),):
        return []
    random = np.random.default_rng(seeds.derive(recipe.seed, job.client, "fitting"))
    numbers = range(len(recipe.model.classes or ()))
    by_class = [random.permutation(np.flatnonzero(labels == number)) for number in numbers]
    return by_class if all(len(own) >= FEWEST_OF_A_CLASS for own in by_class) else []


def _balanced_loss(trainer: Trainer, job: Job, model: nn.Module, classes: list[Data]) -> float:
    scores = (trainer.scorer.score(model, own, before_batch=job.go_on) for own in classes)
    return fmean(np.nan if score.loss is None else score.loss for score in scores)
