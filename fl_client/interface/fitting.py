"""Fits a finished model to one site's data, as that site's device would."""

import threading

import torch

from fedkeel.app import App
from fedkeel.protocol.tasks import Score
from fedkeel.settings.config import Recipe
from fedkeel.tensors.bundles import Arrays
from fedkeel.tensors.packing import unpacked
from fl_client.apps import running
from fl_client.compute.fitting import score_if_fitted
from fl_client.compute.torch_settings import configure
from fl_client.compute.trainer import Trainer
from fl_client.data.base import Splits
from fl_client.job import Job


class Fitter:
    """Holds one model on the CPU, for one site after another."""

    def __init__(self, recipe: Recipe, app: App, version: int, served: Arrays) -> None:
        configure(recipe, device := torch.device("cpu"), None)
        self._trainer, self._version = Trainer(recipe, app, device), version
        built = self._trainer.built()
        self._shared = {**built.constants, **unpacked(served, built.manifest.entries)}

    def fit(self, site: str, data: Splits) -> tuple[Arrays, Score] | None:
        """Returns the tensors that fitting changed, and the test score. None keeps the model."""
        job = Job(site, self._version, self._shared, {}, data.train, data.test, threading.Event())
        with running("fitting the model"):
            score = score_if_fitted(self._trainer, job)
        return None if score is None else (self._trainer.slot.differences_from(self._shared), score)
