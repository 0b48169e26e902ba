"""The `fedkeel` command. Each subcommand imports what it needs, so that --help is quick."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from fedkeel import command

app = command.new_app("Federated learning with Hybrid Batch Normalisation.")

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A server's state, or a run's --out.")]


@contextmanager
def _resumable() -> Iterator[None]:
    try:
        with command.reporting():
            yield
    except KeyboardInterrupt:
        print("Stopped. Run the same command again to resume.", file=sys.stderr)
        raise typer.Exit(130) from None


@app.command()
def demo(
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where to keep it.")] = Path(
        "fedkeel-demo"
    ),
    overrides: command.Overrides = None,
) -> None:
    """Train HBN and BN on a bundled sample, and compare them."""
    with _resumable():
        from fl_lab.demo import demo

        demo(out, overrides or [])


@app.command()
def run(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The federation's TOML file.")],
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the run is kept.")],
    overrides: command.Overrides = None,
    device: Annotated[
        str, typer.Option(metavar="auto|cpu|cuda:N", help="Where to compute.")
    ] = "auto",
    metrics: command.MetricsAddress = None,
) -> None:
    """Run a server and its clients on this machine. Run again to resume."""
    with _resumable():
        from fedkeel.config_file import load
        from fl_lab.run import run

        last = run(load(file, overrides or ()), out, device, metrics)
        score = "no test data" if last.accuracy is None else f"accuracy {last.accuracy:.2%}"
        print(f"Finished round {last.number}: {score}. The run is in {out}.")


@app.command()
def history(
    folder: Folder,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object a line.")] = False,
) -> None:
    """Print each committed round. It works while the server runs."""
    from fl_lab import history

    with command.reporting():
        with history.open_ledger(folder) as ledger:
            versions, clients = ledger.versions(), ledger.clients()
        if as_json:
            for version in versions:
                print(history.as_json(version))
        elif versions:
            print(*history.as_table(versions), "", history.participation(clients), sep="\n")
        else:
            print("No round has been committed yet.")


@app.command()
def export(
    folder: Folder,
    out: Annotated[Path, typer.Option(metavar="FILE.safetensors", help="The file to write.")],
) -> None:
    """Write the newest model, for stock PyTorch layers."""
    from fl_lab.export import export

    with command.reporting():
        version, passed_over = export(folder, out)
        if passed_over:
            print(f"warning: a newer version was passed over: {passed_over}", file=sys.stderr)
        score = "not evaluated" if version.accuracy is None else f"accuracy {version.accuracy:.2%}"
        print(f"Wrote round {version.number} ({score}) to {out}.")
