"""What a method of your own builds on. docs/methods.md says how to write and install one."""

from fedkeel.manifest import Channel, Role
from fedkeel.method import About
from fedkeel.moments import Moments
from fedkeel.norms.base import Norm
from fedkeel.objectives.base import Objective
from fedkeel.rules.base import Rule
from fedkeel.training import LocalTraining
from fedkeel.updates import Updates

__all__ = [
    "About",
    "Channel",
    "LocalTraining",
    "Moments",
    "Norm",
    "Objective",
    "Role",
    "Rule",
    "Updates",
]
