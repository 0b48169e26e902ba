"""A regression's metrics. RMSE and R squared are no means, so clients send the means behind them.

Those are in units of `model.label_std`, about `model.label_mean`, so that they fit a masked sum
and lose no digits.
"""

import math
from collections.abc import Mapping

RMSE, MAE, R2 = "rmse", "mae", "r2"
SQUARED_ERROR, ABSOLUTE_ERROR, LABEL, SQUARED_LABEL = PARTS = (
    "_squared_error",
    "_absolute_error",
    "_label",
    "_squared_label",
)
_ROUNDING = 1e-12  # Of the labels' mean square. A smaller variance is that of equal labels.


def finished(means: Mapping[str, float], label_std: float | None) -> dict[str, float]:
    """Returns the means, with a regression's metrics in place of their parts if they have those."""
    if not all(part in means for part in PARTS):
        return dict(means)
    unit, squared_error = label_std or 1, max(means[SQUARED_ERROR], 0)
    metrics = {RMSE: unit * math.sqrt(squared_error), MAE: unit * means[ABSOLUTE_ERROR]}
    variance = means[SQUARED_LABEL] - means[LABEL] ** 2
    if variance > _ROUNDING * abs(means[SQUARED_LABEL]):
        metrics[R2] = 1 - squared_error / variance
    return metrics | {name: mean for name, mean in means.items() if name not in PARTS}
