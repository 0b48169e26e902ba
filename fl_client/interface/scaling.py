"""Measures the means and deviations that scale a table's features, and a regression's label."""

import math
from collections.abc import Sequence

import numpy as np

from fedkeel.errors import UserError
from fedkeel.settings.model import Model
from fedkeel.tensors.bundles import Array
from fl_client.data import rows


def of_features(tables: Sequence[Array], model: Model, given: Model) -> dict[str, list[float]]:
    """Returns each feature's mean and deviation, unless `given` has them.

    The tables were read under `model`. Gaps are ignored, and categories are not scaled.
    """
    blocks = [values[part] for values in tables for part in rows.blocks(values, values)]
    counts = np.maximum(sum((~np.isnan(block)).sum(0) for block in blocks), 1)
    mean = sum(np.nansum(block, 0, float) for block in blocks) / counts
    std = np.sqrt(sum(np.nansum((block - mean) ** 2, 0) for block in blocks) / counts)
    numeric = np.array([names is None for names in model.categories_by_feature])
    mean = np.where(numeric, mean + rows.offsets(model), 0)
    std = np.where(numeric & (std > 0), std, 1)
    means = [
        _precise(each, spread) if abs(each) > rows.FAR_FROM_ZERO * spread else _short(each)
        for each, spread in zip(mean, std, strict=True)
    ]
    return {"mean": given.mean or means, "std": given.std or [*map(_short, std)]}


def of_label(labels: Array, model: Model) -> dict[str, float]:
    """Returns the mean and deviation of the training labels, unless the model has them."""
    if not len(labels) or (model.label_mean is not None and model.label_std):
        return {}
    mean, std = float(labels.mean()), float(labels.std())
    name = repr(model.label) if model.label else "the label"
    if labels.min() == labels.max():
        raise UserError(f"{name} is {mean:g} in every training sample; check model.label")
    if abs(mean) > rows.FAR_FROM_ZERO * std:
        raise UserError(
            f"{name} varies by {std:.3g} around {mean:.10g}, which a model's float32 cannot tell "
            f"apart; subtract {mean:.6g} from it at every site"
        )
    return {
        "label_mean": _precise(mean, std) if model.label_mean is None else model.label_mean,
        "label_std": model.label_std or _short(std),
    }


def _short(value: float) -> float:
    """Rounds to six significant digits."""
    return float(f"{value:.6g}")


def _precise(mean: float, std: float) -> float:
    """Rounds a mean as finely as its deviation is rounded."""
    return round(float(mean), 5 - math.floor(math.log10(std)))
