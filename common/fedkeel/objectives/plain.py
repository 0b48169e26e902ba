"""The default objective."""

from fedkeel.objectives.base import Objective


class Plain(Objective):
    """The task's own loss, and nothing more."""

    replayable = True
