"""`fedkeel check`: a client's whole work on one device, with no server."""

import threading
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from fedkeel.app import App
from fedkeel.config import Config
from fedkeel.errors import Refusal, UserError
from fedkeel.manifest import Role
from fedkeel.tensors import Array, Arrays
from fl_client import apps
from fl_client.data.base import Data, Splits
from fl_client.devices import choose_device, configure
from fl_client.trainer import Job, Trainer
from fl_lab.history import describe_score
from fl_lab.survey import survey
from fl_server import door
from fl_server.first_weights import read_first_weights

STEPS = 10
_READ_S = 20  # For each split.
_SCORED = 256


def check(config: Config, app: App, root: Path, device: str) -> Iterator[str]:
    """Yields a line for each thing that works, and raises at the first that does not."""
    given = config.model
    config, wholes = survey(config, app, [root])
    data = wholes[root].checked()
    yield f"data: {len(data.train)} training and {len(data.test)} test samples"
    for name, split in zip(("training", "test"), data, strict=True):
        yield from _read_through(name, split, config)
    found = config.model.model_dump(include=config.model.model_fields_set - given.model_fields_set)
    for key, value in found.items():
        yield f"note: fl-server needs model.{key}, which in this data is {value}"
    short = config.training.model_copy(update={"steps": STEPS, "epochs": None})
    try:
        yield from _work(config.model_copy(update={"training": short}), app, data, device)
    except Refusal as refusal:
        raise UserError(f"a server would refuse this client: {refusal}") from None


def _read_through(name: str, split: Data, config: Config) -> Iterator[str]:
    deadline, done, classes = time.monotonic() + _READ_S, 0, len(config.model.classes or ())
    size = config.training.pass_batch_size
    with apps.running(f"reading the {name} samples"):
        for _ in split.batches(np.arange(len(split)), size, None):
            done += size
            if time.monotonic() > deadline and done < len(split):
                yield f"note: only the first {done} {name} samples were read"
                return
        labels = split.labels()
    if classes and labels is not None and len(strays := labels[(labels < 0) | (labels >= classes)]):
        raise UserError(
            f"a {name} sample has the label {strays[0]}, but there are {classes} classes; "
            "number them from 0, in the order of model.classes"
        )


def _work(config: Config, app: App, data: Splits, device_name: str) -> Iterator[str]:
    device = choose_device(device_name)
    configure(config, device, None)
    trainer = Trainer(config, app, device)
    manifest = trainer.slot.manifest
    door.check_manifest(manifest, config)
    model: dict[str, Array] = trainer.slot.first_weights(read_first_weights(config))
    yield (
        f"model: {sum(model[name].size for name in manifest.names(Role.TRAINED)):,} trained "
        f"values on {device}; an update is {config.update_layout(manifest, 0).size / 1e6:.2f} MB"
    )
    if config.norm.measures and not manifest.layers:
        yield f"warning: the model has no unfrozen batch norm, so {config.method.norm} does nothing"
    state = config.objective.init({name: model[name] for name in manifest.names(Role.TRAINED)})
    job = Job("check", 0, model | dict(state), {}, data.train, data.test, threading.Event())
    if data.train:
        yield from _train(trainer, config, job)
    scored = data.test or data.train
    with apps.running("evaluation"):
        score = trainer.evaluate(job._replace(test=scored.subset(np.arange(len(scored))[:_SCORED])))
    door.check_score(score, len(scored))
    means = {name: total / score.samples for name, total in score.totals.items()}
    yield f"evaluation, before any training: {describe_score(score.loss, means)}"
    if not data.test:
        yield "note: with no test data, this device will not be asked to evaluate"


def _train(trainer: Trainer, config: Config, job: Job) -> Iterator[str]:
    manifest = trainer.slot.manifest
    if config.norm.measures:
        with apps.running("measuring"):
            statistics = trainer.measure(job)
        door.check_statistics(statistics, manifest, len(job.train))
        yield f"statistics: {len(statistics.layers)} of {len(manifest.layers)} layers measured"
        if unused := [name for name in manifest.layers if name not in statistics.layers]:
            yield f"warning: no sample reached {', '.join(unused)}; is a copy kept in a plain list?"
    with apps.running("training"):
        result = trainer.train(job)
    change = door.check_update(result.update, config.update_entries(manifest, 0), config)
    yield f"training: {result.samples} samples, at a mean loss of {result.loss:.4g}"
    if result.samples and not change:
        yield "warning: no weight moved; check the loss and training.lr"
    if moved := _changed(trainer.slot.read(manifest.names(Role.CONSTANT)), job.shared):
        yield f"warning: training changes the buffer {moved[0]!r}, which no round will keep"


def _changed(now: Arrays, before: Arrays) -> list[str]:
    floats = (name for name, values in now.items() if values.dtype.kind == "f")
    return [name for name in floats if not np.array_equal(now[name], before[name])]
