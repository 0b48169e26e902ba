"""What norms, objectives and rules have in common."""

from __future__ import annotations

from collections.abc import Mapping
from typing import ClassVar, NamedTuple, Self

from fedkeel.methods.recipe import RecipeView
from fedkeel.methods.updates import Summed
from fedkeel.settings_base import Settings
from fedkeel.tensors.bundles import Arrays
from fedkeel.tensors.manifest import Channel, Entry, Manifest


class About(NamedTuple):
    """What `fedkeel methods` prints, beside the first line of the class's docstring."""

    source: str = ""
    traffic: str = ""  # What is transferred besides the model and its change.
    keeps: str = ""  # What state it keeps, and where.
    limits: str = ""
    approximation: str = ""  # How it may differ from the published method.


class Method(Settings):
    """A norm, an objective or a rule. Its fields are its settings, under [method.<name>].

    The server loads it too, so its module must import without torch.
    """

    about: ClassVar[About] = About()
    # Whether it cannot work when [privacy] leaves the server only a sum. A text says why not.
    # Each class that overrides a hook which is handed clients' values, or `sends`, must set it.
    needs_single_values: ClassVar[bool | str] = False

    def resolved(self, rounds: int) -> Self:
        """Returns the method with the defaults that depend on the number of rounds filled in."""
        return self

    def conflict(self, recipe: RecipeView) -> str | None:
        """Returns why the method cannot work with these settings and what to change, or None."""
        return None


class ClientMethod(Method):
    """A norm or an objective: it runs on clients, and may add to their updates."""

    personal: ClassVar[bool] = False  # Each client ends with a model of its own.
    summed: ClassVar[Mapping[Channel, Summed]] = {}  # For masking: each channel of `sends`.
    needs_single_values = False

    def sends(self, manifest: Manifest, version: int) -> dict[str, Entry]:
        """Returns the tensors that the method adds to an update of this version."""
        return {}

    def objection(self, update: Arrays) -> str | None:
        """Returns why the server must refuse this update, or None. Its values are all finite."""
        return None
