"""Gives the sites of a finished local run the fitted models that their devices would keep."""

from collections.abc import Sequence
from pathlib import Path

from fedkeel.aggregators.scores import metrics_of
from fedkeel.exports import stock_export
from fedkeel.process.disk import make_folder, replace_file
from fl_lab.local.plan import Plan
from fl_lab.local.shares import Share
from fl_lab.results.comparison import BASELINES, FITTED, TEST_LOSS, Scores
from fl_lab.results.exports.gather import app_parts_of
from fl_server.interface.stored import read_model


def fit_sites(plan: Plan, sites: Sequence[Share], out: Path) -> dict[str, Scores]:
    """Exports each fitted model into the run's baselines, and returns its scores, by site."""
    folder = out / BASELINES / FITTED
    for earlier in folder.glob("*.safetensors"):  # The run may have gone on since.
        earlier.unlink()
    if not (sites and plan.config.may_fit_to_sites):
        return {}
    from fl_client.interface.fitting import Fitter  # It loads PyTorch.

    model, scores = read_model(out, "last"), {}
    fitter = Fitter(model.config, plan.app, model.version.number, model.tensors)
    for site in sites:
        if not (fitted := fitter.fit(site.name, plan.data(site))):
            continue
        tensors, score = fitted
        scores[site.name] = metrics_of(score, plan.config)
        scores[site.name] |= {} if score.loss is None else {TEST_LOSS: score.loss}
        export = stock_export(
            model.config,
            model.manifest,
            model.tensors,
            {site.name: tensors},
            number=model.version.number,
            weights=model.version.weights,
            app_parts=app_parts_of(model),
        )
        make_folder(folder, 0o700)
        replace_file(folder / f"{site.name}.safetensors", export.to_safetensors())
    return scores
