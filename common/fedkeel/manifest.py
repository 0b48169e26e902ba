"""All that the server knows of a model: its tensors, their roles and its measured layers."""

from collections.abc import Iterable
from dataclasses import dataclass
from enum import StrEnum, auto
from typing import NamedTuple

from fedkeel.tensors import Layout, Spec


class Role(StrEnum):
    TRAINED = auto()
    STATISTIC = auto()
    PERSONAL = auto()
    CONSTANT = auto()


class Entry(NamedTuple):
    spec: Spec
    role: Role
    variance: bool = False


class Channel(NamedTuple):
    """One part of an update: a tensor for each of the model's tensors that has `role`."""

    name: str
    role: Role
    relative: bool  # True: the change since the task began. False: the new value.

    def key(self, tensor: str) -> str:
        return f"{self.name}/{tensor}"


DELTA = Channel("delta", Role.TRAINED, relative=True)


@dataclass(frozen=True)
class Manifest:
    entries: dict[str, Entry]
    layers: dict[str, int]  # Channels of each measured layer.

    def names(self, role: Role) -> list[str]:
        return [name for name, entry in self.entries.items() if entry.role is role]

    def shared(self) -> dict[str, Entry]:
        """The tensors of a model version."""
        return {name: e for name, e in self.entries.items() if e.role is not Role.PERSONAL}

    def update(self, channels: Iterable[Channel]) -> dict[str, Entry]:
        """The tensors of an update."""
        return {
            channel.key(name): Entry(
                entry.spec._replace(name=channel.key(name)),
                entry.role,
                entry.variance and not channel.relative,
            )
            for channel in channels
            for name, entry in self.entries.items()
            if entry.role is channel.role
        }

    def difference(self, other: "Manifest") -> str | None:
        """The first way in which `other` is not this manifest."""
        if other == self:
            return None
        shapes = layout_of(self.entries).difference(layout_of(other.entries))
        return shapes or "its tensors have other roles, or other layers are measured"


def layout_of(entries: dict[str, Entry]) -> Layout:
    return Layout(entry.spec for entry in entries.values())
