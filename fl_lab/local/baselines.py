"""`fedkeel run --baselines`: trains each site alone, and all the data in one place.

Each baseline is an ordinary run with one training client, in a folder of its own, so it resumes
like any other. It has the federated run's settings, and passes over the data as often.
"""

from dataclasses import replace
from pathlib import Path

from fedkeel.errors import UserError
from fedkeel.settings.config import Config
from fedkeel.settings.config_file import validate
from fl_lab.local.fitted import fit_sites
from fl_lab.local.plan import Plan
from fl_lab.local.run import Resources, run_plan
from fl_lab.local.shares import Share
from fl_lab.results import comparison
from fl_lab.results.comparison import BASELINES, TEST_LOSS, Comparison, Scores, Site
from fl_server.interface.stored import Version

MOST_SITES = 200
_ROUND_NUMBERS = ("after", "fit_round")  # The methods' settings that name a round.


def check_comparable(plan: Plan) -> None:
    """Raises a UserError if the baselines could not be run, before any time goes into training."""
    sites = _sites(plan)
    if not plan.config.rounds:
        raise UserError("--baselines trains each site as long as the run, which has no rounds")
    if not sites:
        raise UserError(
            "--baselines compares scores, but no site that trains has test data; "
            "add some, or set simulation.holdout"
        )
    if len(sites) > MOST_SITES:
        raise UserError(
            f"--baselines trains at most {MOST_SITES} sites alone, and there are {len(sites)}; "
            "lower simulation.clients"
        )
    plan.data(_pooled_share(plan))


def run_baselines(plan: Plan, federated: Version, out: Path, resources: Resources) -> Comparison:
    """Runs the baselines of the finished run in `out`, and stores and returns the comparison."""
    sites = _sites(plan)

    def run(label: str, folder: Path, trainer: Share, holds: int, testers: list[Share]) -> Version:
        # The trainer scores its own test data. The others only score theirs.
        others = [share._replace(train=[]) for share in testers if share.name != trainer.name]
        config = _settings(plan, federated.number, pooled_sites=holds, roster=1 + len(others))
        # Only its last round counts, so it needs no validation samples to rank the others by.
        shares = [trainer, *others]
        baseline = replace(plan, config=config, shares=shares, label=label, ranked=False)
        return run_plan(baseline, out / BASELINES / folder, resources)

    testers = list({tester.name: tester for _, tester in sites}.values())
    pooled = run("in one place", Path("pooled"), _pooled_share(plan), len(_trainers(plan)), testers)
    shared_tests = any(tester.name != site.name for site, tester in sites)
    fitted = fit_sites(plan, [] if shared_tests else testers, out)
    rows = []
    for site, tester in sites:
        alone = run(f"{site.name} alone", Path("alone", site.name), site, 1, [tester])
        rows.append(
            Site(
                name=site.name,
                train_samples=len(site.train),
                test_samples=len(tester.test),
                alone=_scores(alone, tester),
                federated=fitted.get(site.name) or _scores(federated, tester),
                pooled=_scores(pooled, tester),
                shared=_scores(federated, tester) if site.name in fitted else None,
            )
        )
    result = Comparison(round=federated.number, shared_tests=shared_tests, sites=rows)
    comparison.write(out, result)
    return result


def _trainers(plan: Plan) -> list[Share]:
    return [share for share in plan.shares if share.train]


def _sites(plan: Plan) -> list[tuple[Share, Share]]:
    """Returns each site to compare, with the client that holds the test data to score it on.

    That is the site itself or, if no site has test data, the one client that only evaluates.
    """
    trainers = _trainers(plan)
    if own_tests := [(site, site) for site in trainers if site.test]:
        return own_tests
    evaluators = [share for share in plan.shares if share.test]
    return [(site, evaluators[0]) for site in trainers] if len(evaluators) == 1 else []


def _pooled_share(plan: Plan) -> Share:
    """Returns the first site, with the training samples of all the others added."""
    first, *others = _trainers(plan)
    same_folder = [index for s in (first, *others) if s.folder == first.folder for index in s.train]
    elsewhere = [share for share in others if share.folder != first.folder]
    return first._replace(train=same_folder, pooled_with=elsewhere)


def _settings(plan: Plan, rounds: int, pooled_sites: int, roster: int) -> Config:
    """Returns the settings for one client that holds the data of `pooled_sites` sites.

    If a round draws a tenth of the sites, each trains in a tenth of the rounds. A baseline then has
    a tenth of the rounds, and its schedule runs ten times as fast, to end at the same rate.
    """
    config = plan.config
    participation = config.round.clients / len(_trainers(plan))
    tree = config.model_dump(exclude_unset=True, exclude={"transfer", "serving", "privacy"})
    tree["rounds"] = max(round(rounds * participation), 1)
    tree.setdefault("method", {})["rule"] = config.method.rule  # Its default follows [privacy].
    tree["round"] = {"clients": 1, "roster": roster, "deterministic": True}
    tree["evaluation"] = {"every": 0, "average": config.average ** (1 / participation)}
    # `validation` decides whether val/ stands in for missing test samples.
    tree["evaluation"] |= config.evaluation.model_dump(
        include={"metrics", "validation"}, exclude_defaults=True
    )
    training = tree.setdefault("training", {})
    if not config.lr_follows_model:
        training["lr"] = config.lr
    if config.training.schedule == "exponential":
        training["lr_decay"] = config.training.lr_decay ** (1 / participation) or 1e-9
    for key in ("warmup", "step_rounds"):
        if number := getattr(config.training, key):
            training[key] = max(round(number * participation), 1)
    if config.training.steps:
        training["steps"] = config.training.steps * pooled_sites
    for name, method in config.chosen.items():
        for key in _ROUND_NUMBERS:
            if key in tree.get("method", {}).get(name, {}) and (number := getattr(method, key)):
                tree["method"][name][key] = max(round(number * participation), 1)
    if getattr(config.norm, "local", None) == "first":  # Only a privacy level takes these two.
        own = tree["method"][config.method.norm]
        del own["local"], own["share"]
    tree.get("limits", {}).pop("update_norm", None)  # It was chosen for one site's updates.
    # Within one client there is nothing for personal layers to tell apart.
    if config.norm.personal:
        tree["method"]["norm"] = "bn"
    if config.objective.personal:
        shared = [name for name in config.method.objectives if not config.chosen[name].personal]
        tree["method"]["objective"] = "+".join(shared) or "plain"
    return validate(tree, "a baseline's settings")


def _scores(version: Version, tester: Share) -> Scores:
    """Returns a version's test loss and metrics on one client's test data."""
    scores = version.metrics_of(tester.name)
    if tester.name in version.client_losses:
        scores[TEST_LOSS] = version.client_losses[tester.name]
    if not scores:
        raise UserError(
            f"round {version.number} has no score from {tester.name!r}, so there is nothing to "
            "compare; run one more round"
        )
    return scores
