"""Accuracy on each domain of Office-Caltech10, and on one that was left out, with `adapt`.

    python experiments/office_caltech10.py DATA OUT [CASE...]

Finished runs are not repeated.
"""

import statistics
import sys
from pathlib import Path

from fedkeel import App
from fedkeel.settings.config_file import load
from fl_lab.local.run import run
from fl_lab.results import history
from fl_lab.results.exports import forms, use
from fl_lab.results.exports.gather import gather

FILE = Path(__file__).with_suffix(".toml")
DOMAINS, LEFT_OUT, SEEDS = ("amazon", "caltech", "dslr", "webcam"), "webcam", (1, 2, 3)
EVALUATED = "evaluation.every=19"  # With 40 rounds, the late mean is of rounds 38 and 40.
PERSONAL = "round.weighting=uniform", "serving.personal=true", "serving.steps=100"
FEDAVG = "method.rule=fedavg"
CASES = {
    "fedavg": (FEDAVG, "method.norm=bn"),
    "fedavg-at-hbns-rate": (FEDAVG, "method.norm=bn", "training.lr=0.02"),
    "hbn": (FEDAVG,),
    "hbn-personal": (FEDAVG, *PERSONAL),
    "alone": (FEDAVG, "method.norm=bn"),
    "fedbn": (FEDAVG, "method.norm=fedbn", "training.lr=0.01", "round.weighting=uniform"),
    "fedavg-personal": (FEDAVG, "method.norm=bn", *PERSONAL),
}
ADAPTED = {f"{norm}-adapted": norm for norm in ("bn", "fedbn", "hbn")}


def train(data: Path, out: Path, domains: tuple[str, ...], name: str, *settings: str) -> Path:
    """Runs a federation of these domains, and returns its folder."""
    sites = out / "+".join(domains)
    for domain in domains:
        if not (link := sites / "data" / domain).exists():
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(data.absolute() / domain)
    run(load(FILE, [f"simulation.data={sites / 'data'}", *settings]), sites / name)
    return sites / name


def by_domain(data: Path, out: Path, case: str, seed: int) -> list[float]:
    """Returns each domain's late mean accuracy, and then the mean of those."""
    scores = []
    for domains in [(domain,) for domain in DOMAINS] if case == "alone" else [DOMAINS]:
        settings = *CASES[case], EVALUATED, f"seed={seed}"
        folder = train(data, out, domains, f"{case}-{seed}", *settings)
        late = [version for version in history.read(folder).versions if version.accuracies][-2:]
        scores += [statistics.mean(v.accuracies[domain] for v in late) for domain in domains]
    return [*scores, statistics.mean(scores)]


def left_out(data: Path, out: Path, case: str, seed: int) -> list[float]:
    """Returns the accuracy on the left-out domain, before and after `adapt`."""
    norm, others = ADAPTED[case], tuple(domain for domain in DOMAINS if domain != LEFT_OUT)
    settings = "preset=paper", "training.lr=0.005", f"method.norm={norm}", f"seed={seed}"
    folder = train(data, out, others, f"{case}-{seed}", *settings)
    before, after = folder / "before.safetensors", folder / "after.safetensors"
    # FedBN starts from the average of the other domains' own layers.
    forms.write(gather(folder, all_clients=norm == "fedbn").export, before, App())
    use.adapt(before, data / LEFT_OUT, after, App())
    scores = (use.evaluate(model, data / LEFT_OUT, App()) for model in (before, after))
    return [score.metrics["accuracy"] for score in scores]


def main(data: Path, out: Path, cases: list[str]) -> None:
    for case in cases or [*CASES, *ADAPTED]:
        scores_of = left_out if case in ADAPTED else by_domain
        by_seed = [scores_of(data, out, case, seed) for seed in SEEDS]
        columns = ([100 * score for score in column] for column in zip(*by_seed, strict=True))
        cells = (f"{statistics.mean(c):.1f} ± {statistics.stdev(c):.1f}" for c in columns)
        print(f"| {case} | {' | '.join(cells)} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), sys.argv[3:])
