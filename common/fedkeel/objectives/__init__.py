"""The objectives. Each loads without torch, so that the server can check its settings."""

from fedkeel.objectives.base import Objective
from fedkeel.objectives.plain import Plain

OBJECTIVES: dict[str, type[Objective]] = {"plain": Plain}
