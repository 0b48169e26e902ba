"""The loss and the metrics: an app's own, or those of classification."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn

from fedkeel.app import App
from fedkeel.batch import Batch
from fedkeel.errors import TaskError
from fedkeel.tasks import ACCURACY, MAX_METRICS, METRIC_NAME, Score


def check_metrics(app: App) -> None:
    names = [*(app.metrics or ())]
    if len(names) > MAX_METRICS or not all(re.fullmatch(METRIC_NAME, str(name)) for name in names):
        raise TaskError(
            f"the app's metrics are {names}; give at most {MAX_METRICS}, each named by 1 to 32 "
            "letters, digits and underscores"
        )


def _classifies(output: Any, target: Any) -> bool:
    tensors = isinstance(output, Tensor) and isinstance(target, Tensor)
    return tensors and target.dtype is torch.int64 and output.dim() == target.dim() + 1


def loss_of(app: App, output: Any, target: Any) -> Tensor:
    if app.loss:
        loss = app.loss(output, target)
        if not isinstance(loss, Tensor) or loss.dim():
            raise TaskError("the app's loss is not one number in a tensor; return the batch's mean")
        return loss
    if not _classifies(output, target):
        raise TaskError(
            "the default loss takes a tensor of scores and whole class numbers; give the app a loss"
        )
    return nn.functional.cross_entropy(output, target)


def _metrics(app: App, output: Any, target: Any) -> dict[str, Any]:
    if app.metrics is not None:
        return {name: metric(output, target) for name, metric in app.metrics.items()}
    return {ACCURACY: output.argmax(1) == target} if _classifies(output, target) else {}


def _size(value: Any) -> int:
    """The samples in a batch: the length of its first tensor."""
    if isinstance(value, Mapping | tuple | list):
        parts = value.values() if isinstance(value, Mapping) else value
        return next(filter(None, map(_size, parts)), 0)
    return len(value) if isinstance(value, Tensor) and value.dim() else 0


@torch.no_grad()
def score(app: App, model: nn.Module, batches: Iterable[Batch]) -> Score:
    samples, loss = 0, 0.0
    totals: Counter[str] = Counter()
    for batch in batches:
        size, output = _size((batch.target, batch.inputs)), batch.through(model)
        samples += size
        loss += size * float(loss_of(app, output, batch.target))
        for name, values in _metrics(app, output, batch.target).items():
            values = torch.as_tensor(values).cpu().double()
            if not values.numel():
                raise TaskError(f"the metric {name} gave no value for a batch; give one a sample")
            totals[name] += float(values.sum()) * (size / values.numel())  # type: ignore[assignment]
    if not 0 <= totals.get(ACCURACY, 0) <= samples:
        raise TaskError("the app's accuracy is not from 0 to 1; give a fraction, not a percentage")
    return Score(samples, loss / samples, dict(totals))
