"""Stores and tabulates each site's score alone, federated, and with all the data in one place."""

from pathlib import Path
from statistics import fmean

from pydantic import BaseModel

from fedkeel.process.disk import reading_json, write_json
from fedkeel.protocol.tasks import SUMMED
from fl_lab.results.history import figure
from fl_lab.results.tables import Row, Table, as_text
from fl_server.interface import stored

FORMAT = 1
BASELINES = "baselines"  # The folder, within a run's, that holds its baselines.
FITTED = "fitted"  # The folder, within that one, of the models that were fitted to a site.
TEST_LOSS = "test loss"
_FILE = "comparison.json"

Scores = dict[str, float]  # The test loss and each metric, by name.


class Site(BaseModel):
    """One site's scores, all on the same test samples."""

    name: str
    train_samples: int
    test_samples: int
    alone: Scores
    federated: Scores  # Of the model that the site is served.
    pooled: Scores
    shared: Scores | None = None  # Of the shared model, if the site is served a fitted one.


class Comparison(BaseModel):
    round: int  # The federated run's round that is compared.
    shared_tests: bool  # The sites have no test data of their own, and are scored on one set.
    sites: list[Site]


def write(run: Path, comparison: Comparison) -> None:
    write_json(run / BASELINES / _FILE, FORMAT, comparison.model_dump())


def read(run: Path) -> Comparison | None:
    """Returns the comparison in a run's folder, or None if the run has no baselines."""
    path = run / BASELINES / _FILE
    if not path.exists():
        return None
    complaint = "is damaged; repeat `fedkeel run --baselines` to write it again"
    with reading_json(path, FORMAT, complaint) as content:
        return Comparison.model_validate(content)


def describe(comparison: Comparison) -> str:
    """Says what the table's figures are."""
    tests = "the one test set" if comparison.shared_tests else "each site's own test samples"
    fitted = ", ".join(site.name for site in comparison.sites if site.shared)
    where = f" Federated: the shared model, fitted further for {fitted}; see {BASELINES}/{FITTED}."
    return (
        f"Scores after round {comparison.round}, on {tests}. Alone: trained on that site's data "
        "only. In one place: trained on all sites' data together. All three train for about the "
        f"same number of epochs.{where if fitted else ''}"
    )


def as_table(comparison: Comparison) -> Table:
    """Returns a row for each site and measure, and one with each measure's mean over the sites."""
    sites, measures = comparison.sites, _measures(comparison)
    rows: list[Row] = []
    any_fitted = any(site.shared for site in sites)
    for measure in measures:
        rows += [_row(site.name, [site], measure, any_fitted) for site in sites]
        if len(sites) > 1:
            rows.append(_row("Mean over sites", sites, measure, any_fitted))
    return rows


def _measures(comparison: Comparison) -> list[str]:
    """Returns the metrics that every score has or, if there are none, the test loss.

    Without a loss either, it returns the metrics that any score has.
    """
    every = [s for site in comparison.sites for s in (site.alone, site.federated, site.pooled)]
    if names := [name for name in every[0] if name != TEST_LOSS and all(name in s for s in every)]:
        return names
    has_loss = all(TEST_LOSS in scores for scores in every)
    return [TEST_LOSS] if has_loss else sorted({name for scores in every for name in scores})


def _row(title: str, sites: list[Site], measure: str, shows_shared: bool) -> Row:
    """Returns a row with the mean scores of these sites."""

    def mean(scores: list[Scores]) -> str:
        if not all(measure in each for each in scores):
            return "-"
        return figure(measure, fmean(each[measure] for each in scores))

    is_one_site = len(sites) == 1
    shared = {"Shared model": mean([site.shared or site.federated for site in sites])}
    return {
        "Site": title,
        "Training samples": sites[0].train_samples if is_one_site else "",
        "Test samples": sites[0].test_samples if is_one_site else "",
        "Measure": measure,
        "Alone": mean([site.alone for site in sites]),
        **(shared if shows_shared else {}),
        "Federated": mean([site.federated for site in sites]),
        "In one place": mean([site.pooled for site in sites]),
    }


def on_devices(history: stored.History) -> tuple[str, Table]:
    """Returns a caption and a table for the baselines of a real fleet, if it has had any."""
    if not (found := history.findings.get(stored.BASELINES)):
        return "", []
    sites, where = found["sites"], "Each site has its own scores, in its log and in baseline.json."
    if not sites:
        return f"No baselines came to the server. {where} It needs test samples for that.", []
    gained, count = (sum(own[key] for own in sites.values()) for key in ("gained", "sites"))
    caption = f"Round {found['round']} beats training alone on {gained} of {count} sites. {where}"
    return caption, [
        {
            "Site": f"Mean over {count} sites" if name == SUMMED else name,
            "Measure": measure,
            "Alone": figure(measure, alone),
            "Federated": figure(measure, own["federated"][measure]),
        }
        for name, own in sorted(sites.items())
        for measure, alone in own["alone"].items()
    ]


def on_devices_as_text(history: stored.History) -> list[str]:
    caption, table = on_devices(history)
    return ["", caption, *(as_text(table) if table else ())] if caption else []
