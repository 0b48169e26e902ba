"""Accuracy and bytes with packed transfers, beside exact ones, on CIFAR-10.

    python experiments/thin_links.py DATA OUT

Finished runs are not repeated. Within a seed, both have the same cohorts and batches.
"""

import statistics
import sys
from pathlib import Path

from fedkeel.config_file import load
from fl_lab.history import open_ledger
from fl_lab.run import run

FILE = Path(__file__).with_name("cifar10.toml")
SHORT = ("rounds=50", "training.lr=0.003", "evaluation.every=2")
FORMS = {"exact": (), "packed": ("transfer.upload=top-k", "transfer.download=int8")}
LATE = 8  # Evaluations.


def main(data: str, out: Path) -> None:
    for seed in (1, 2, 3):
        for name, form in FORMS.items():
            config = load(FILE, [f"simulation.data={data}", f"seed={seed}", *SHORT, *form])
            last = run(config, folder := out / f"{name}-{seed}")
            with open_ledger(folder) as ledger:
                scores = [v.accuracy for v in ledger.versions() if v.accuracy is not None]
                up = config.update_layout(ledger.manifest(), 0).size
            down = (folder / "server" / "blobs" / last.sent).stat().st_size
            late = statistics.mean(scores[-LATE:])
            print(f"seed {seed}, {name}: {late:.2%}; {down:,} bytes down, {up:,} up", flush=True)


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))
