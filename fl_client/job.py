"""What a task's work is given, whatever does that work."""

import threading
from collections.abc import Callable
from typing import NamedTuple

from fedkeel.aggregators.gains import Rival
from fedkeel.privacy.group import GroupMember
from fedkeel.settings.config import Recipe
from fedkeel.tensors.bundles import Array, Arrays
from fedkeel.tensors.manifest import Manifest
from fl_client import watchdog
from fl_client.data.base import Data

Exchange = Callable[[str, Array], tuple[Array, int]]


class Stopped(Exception):
    """The work is no longer wanted."""


def alone(key: str, values: Array) -> tuple[Array, int]:
    """The exchange of a cohort of one: the average is the client's own values."""
    return values, 1


class RivalScore(NamedTuple):
    """How the other model in a contest has scored on this device."""

    rival: Rival
    figures: dict[str, dict[str, float]]  # By split and name.
    weights: str


class Job(NamedTuple):
    """All that one task needs."""

    client: str
    version: int
    shared: Arrays
    personal: Arrays
    train: Data
    test: Data
    stop: threading.Event
    exchange: Exchange = alone
    validation: Data | None = None
    salt: int = 0  # Unless it is 0, a secret part of the seed.
    stated_samples: int = 0  # At record level, the noised size of `train`, which DP-SGD goes by.
    is_private: bool = False  # Its value is to be masked or noised.
    member: GroupMember | None = None  # In a masked pass.
    is_thinned: bool = False  # `train` is then a secret part of the samples.
    rival: RivalScore | None = None
    may_fit: bool = True  # Whether the site's owner lets a finished model be fitted to it.

    @property
    def any_data(self) -> Data:
        """The training samples or, on a client with none, those that it has."""
        return self.train or self.validation or self.test

    def go_on(self) -> None:
        """Notes progress before a batch, or raises Stopped if the job is cancelled."""
        if self.stop.is_set():
            raise Stopped
        watchdog.progress()


class Built(NamedTuple):
    """What is known of the model once it has been built."""

    recipe: Recipe
    manifest: Manifest
    constants: dict[str, Array]
    notes: list[str]
