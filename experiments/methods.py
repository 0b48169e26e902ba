"""Each method by itself, through `fedkeel run`. Finished runs are not repeated.

    python experiments/methods.py OUT                        # all, at their default rates
    python experiments/methods.py OUT fedtan:0.003 moon:0.03    # these, at these rates

A norm runs with the plain objective and FedAvg; an objective or a rule runs with HBN.
"""

import sys
from pathlib import Path

from fedkeel.catalogue import KINDS
from fedkeel.config_file import load
from fl_lab.demo import write_sample
from fl_lab.run import run

FILE = Path(__file__).with_suffix(".toml")


def main(out: Path, *wanted: str) -> None:
    if not (out / "data").exists():
        write_sample(out / "data")
    kinds = {name: kind for kind, table in KINDS.items() for name in table}
    for name, _, rate in (text.partition(":") for text in wanted or kinds):
        overrides = [f"simulation.data={out / 'data'}", f"method.{kinds[name]}={name}"]
        config = load(FILE, overrides + [f"training.lr={rate}"] * bool(rate))
        last = run(config, out / f"{config.title}-{config.lr:g}")
        print(f"| `{name}` | {config.lr:g} | {last.accuracy:.1%} |", flush=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
