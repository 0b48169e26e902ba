"""The [evaluation] table: when models are scored, by what, and which are kept."""

import re
from typing import Annotated, Self

from pydantic import Field, model_validator

from fedkeel.protocol.tasks import METRIC_NAME
from fedkeel.settings.choices import one_of
from fedkeel.settings.directions import direction_of
from fedkeel.settings_base import Settings
from fedkeel.tensors.class_counts import CONFUSION, METRICS


class Evaluation(Settings):
    """The settings under [evaluation]."""

    every: int = Field(default=10, ge=0)
    keep: int = Field(default=3, ge=0, le=1000)
    patience: int | None = Field(default=None, ge=1, le=10**9)
    average: float = Field(default=0, ge=0, lt=1)
    metrics: list[Annotated[str, one_of(METRICS)]] = Field(default_factory=list)
    best: str | None = None
    direction: Annotated[str, one_of(("max", "min"))] | None = None
    validation: bool | None = None  # Unset, validation samples decide wherever there are any.

    def direction_of(self, metric: str) -> str | None:
        """Returns which way a metric ranks versions: as `direction` says, or else by its name."""
        return self.direction or direction_of(metric)

    @model_validator(mode="after")
    def _check_best(self) -> Self:
        if self.best is not None and not re.fullmatch(METRIC_NAME, self.best):
            raise ValueError(f'best is {self.best!r:.80}; name a metric, such as "f1" or "loss"')
        if (self.best or "").lower() == CONFUSION:
            raise ValueError('a confusion matrix cannot rank versions; try best = "f1"')
        if self.direction and not self.best:
            raise ValueError("direction says how best ranks versions; add best = NAME")
        if self.best and not self.direction_of(self.best):
            raise ValueError(
                f"the name {self.best!r} does not say whether more is better; add "
                'direction = "max" or direction = "min"'
            )
        return self
