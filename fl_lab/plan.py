"""From a federation's file and a data folder to the clients of a local run."""

import hashlib
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from fedkeel.config import Config
from fedkeel.config_file import validate
from fedkeel.errors import UserError
from fedkeel.tasks import MAX_NAME, is_client_name
from fl_client import folders
from fl_client.folders import Sample
from fl_lab.partitions import partition

EVALUATOR = "evaluator"


def cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Share(NamedTuple):
    """One simulated client's data."""

    name: str
    train: list[Sample]
    test: list[Sample]


@dataclass(frozen=True)
class Plan:
    config: Config  # With the classes, roster and cohort filled in from the data.
    shares: list[Share]

    @property
    def has_tests(self) -> bool:
        return any(share.test for share in self.shares)

    def fingerprint(self) -> str:
        """Covers the number, sizes and labels of each client's files, but not their place."""
        hasher = hashlib.sha256()
        for name, *splits in self.shares:
            sizes = [[(os.path.getsize(path), label) for path, label in split] for split in splits]
            hasher.update(ascii((name, sizes)).encode())
        return hasher.hexdigest()

    def hosts(self) -> list[list[Share]]:
        """The clients of each process, with about as much data in each."""
        wanted = self.config.simulation.processes or min(cores(), self.config.round.cohort)
        count = min(wanted, len(self.shares))
        ordered = sorted(self.shares, key=lambda share: -len(share.train))
        return [ordered[index::count] for index in range(count)]


def make_plan(config: Config) -> Plan:
    if config.simulation.data is None:
        raise UserError('the data folder is not named; add data = "FOLDER" under [simulation]')
    root = Path(config.simulation.data)
    folders.check_folder(root)
    by_folder = config.simulation.partition == "folders"
    found = {
        path: folders.scan(path) for path in (folders.subfolders(root) if by_folder else [root])
    }
    if not any(data.train for data in found.values()):
        raise UserError(f"{root} holds no training images; put them in train/<class>/")
    classes = config.model.classes or folders.class_names([data.train for data in found.values()])
    if len(classes) < 2:
        raise UserError(
            f"{root} holds only the class {classes[0]!r}; name the folder that holds train/ "
            "or the class folders"
        )
    shares = [
        Share(path.name, folders.label(data.train, classes), folders.label(data.test, classes))
        for path, data in found.items()
    ]
    if not by_folder:
        shares = _deal(shares[0], config)
    for share in shares:
        if not is_client_name(share.name):
            raise UserError(
                f"the folder {share.name!r} cannot name a client; "
                f"rename it to printable text of 1 to {MAX_NAME} bytes"
            )
    tree = config.model_dump(exclude_unset=True)
    tree["model"]["classes"] = classes
    tree["round"] = tree.get("round", {}) | _fit_round(config, shares)
    return Plan(validate(tree, f"with the data in {root}"), shares)


def _deal(whole: Share, config: Config) -> list[Share]:
    labels = np.array([sample.label for sample in whole.train])
    parts = partition(labels, config.simulation, config.seed)
    shares = [
        Share(f"client-{number:04}", [whole.train[index] for index in part], [])
        for number, part in enumerate(parts)
    ]
    return [*shares, Share(EVALUATOR, [], whole.test)] if whole.test else shares


def _fit_round(config: Config, shares: list[Share]) -> dict[str, Any]:
    """Round settings that this many clients can meet."""
    rules = config.round
    trainers = sum(1 for share in shares if share.train)
    by_folder = config.simulation.partition == "folders"
    simulated = len(shares) if by_folder else config.simulation.clients
    for key in ("clients", "roster"):
        if key in rules.model_fields_set and getattr(rules, key) > simulated:
            raise UserError(
                f"round.{key} is {getattr(rules, key)}, but only {simulated} clients are "
                f"simulated; lower round.{key}"
            )
    if rules.quorum and rules.quorum > trainers:
        raise UserError(
            f"round.quorum is {rules.quorum}, but only {trainers} clients hold training data; "
            "lower round.quorum"
        )
    # All are started together, and a smaller roster would let chance pick who is in round 1.
    return {"clients": min(rules.clients, trainers), "roster": len(shares)}
