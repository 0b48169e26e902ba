"""The error of a regression on tables, beside that of scikit-learn on the pooled rows."""

import tempfile
from pathlib import Path
from statistics import fmean

import numpy as np
import pandas as pd
from sklearn.datasets import load_diabetes, make_friedman1
from sklearn.ensemble import HistGradientBoostingRegressor
from sklearn.linear_model import LinearRegression
from sklearn.metrics import root_mean_squared_error

import fl_lab

ROUNDS, SEEDS = 20, (1, 2, 3)
SETTINGS = {
    "default": {},
    "as for classes": {"method": {"hbn": {"first_share": 0.5}}, "training": {"lr": 0.01}},
}


def tables():
    """Yields each table's name, features and label, and how many of its rows are for training."""
    random = np.random.default_rng(7)
    x = random.normal(size=(1400, 4))
    yield "linear", x, x @ [1, -1.5, 0.7, 1.2] + random.normal(20, 0.7, len(x)), 400
    yield "Friedman 1", *make_friedman1(2000, noise=1, random_state=7), 1000
    yield "diabetes", *load_diabetes(return_X_y=True), 300
    x = random.normal(size=(1600, 5))
    skewed = np.exp(0.5 * x[:, 0] + 0.3 * x[:, 1] * x[:, 2] + random.normal(0, 0.1, len(x)))
    yield "skewed label", x, skewed, 600
    causes = random.normal(size=(1600, 6))
    x = causes @ random.normal(size=(6, 300)) + random.normal(0, 0.3, (1600, 300))
    yield "300 features", x, causes[:, 0] + causes[:, 1] ** 2 + random.normal(0, 0.3, len(x)), 600
    x = random.lognormal(sigma=1.5, size=(1600, 8))
    yield "long tails", x, 3 * np.log(x[:, 0]) + 0.2 * x[:, 1] + random.normal(0, 0.3, len(x)), 600


def write_sites(folder, x, y, training):
    rows = pd.DataFrame(x).add_prefix("x").assign(y=y)
    for number, site in enumerate(("north", "south")):
        (folder / site).mkdir()
        rows[:training][number::2].to_csv(folder / site / "train.csv", index=False)
        rows[training:][number::2].to_csv(folder / site / "test.csv", index=False)


def federated(folder, settings, seed):
    tree = {
        "seed": seed,
        "rounds": ROUNDS,
        "model": {"name": "mlp", "label": "y", "task": "regression"},
        "round": {"deterministic": True},
        "simulation": {"data": str(folder), "partition": "folders", "processes": 1},
    }
    return fl_lab.simulate(tree | settings).history()[-1]["metrics"]["rmse"]


def main():
    for name, x, y, training in tables():
        errors = {}
        with tempfile.TemporaryDirectory() as folder:
            write_sites(Path(folder), x, y, training)
            for label, settings in SETTINGS.items():
                errors[label] = fmean(federated(folder, settings, seed) for seed in SEEDS)
        for model in LinearRegression(), HistGradientBoostingRegressor(random_state=0):
            predicted = model.fit(x[:training], y[:training]).predict(x[training:])
            errors[type(model).__name__] = root_mean_squared_error(y[training:], predicted)
        print(f"{name}:", ", ".join(f"{label} {error:.3g}" for label, error in errors.items()))


if __name__ == "__main__":
    main()
