"""The `fedkeel` command. Each subcommand imports what it needs, so that --help is quick."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path
from typing import Annotated

import typer

from fedkeel import command
from fedkeel.errors import UserError

app = command.new_app("Federated learning with Hybrid Batch Normalisation.")

Folder = Annotated[Path, typer.Argument(metavar="DIR", help="A server's state, or a run's --out.")]

State = Annotated[Path, typer.Argument(metavar="DIR", help="The server's --state folder.")]
Name = Annotated[str, typer.Argument(metavar="NAME", help="The client's name.")]


def _life(text: str) -> timedelta:
    units = {"s": 1, "m": 60, "h": 3600, "d": 86_400}
    match = re.fullmatch(r"([0-9]{1,8}) ?([smhd])", text.strip().lower())
    seconds = int(match[1]) * units[match[2]] if match else 0
    if not 0 < seconds <= 3650 * units["d"]:
        raise UserError(
            f"--valid {text!r} is no time from 1s to 3650d; write it like 30m, 12h or 7d"
        )
    return timedelta(seconds=seconds)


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
    device: command.Device = "auto",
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


@app.command()
def authority(
    state: State,
    valid: Annotated[str, typer.Option(metavar="TIME", help="A certificate's life.")] = "365d",
) -> None:
    """Make a federation's authority. Its server then uses mutual TLS."""
    from fl_server.authority import Authority

    with command.reporting():
        Authority.create(state, _life(valid))
        print(
            f"Made the authority in {state}. Start or restart fl-server, and run `fedkeel invite`."
        )


@app.command()
def invite(
    state: State,
    name: Name,
    valid: Annotated[str, typer.Option(metavar="TIME", help="The invitation's life.")] = "24h",
) -> None:
    """Print an invitation that one device can use once."""
    from fl_lab.access import invite

    with command.reporting():
        print(invite(state, name, _life(valid)))
        print(
            f"Keep it secret. Within {valid}, run on the device:\n"
            "  fl-client --server HOST:PORT --data PATH --state DIR --invitation THE_LINE_ABOVE",
            file=sys.stderr,
        )


@app.command()
def revoke(state: State, name: Name) -> None:
    """Shut a client out at once, and void its invitations."""
    from fl_lab.access import revoke

    with command.reporting():
        print(f"Revoked {name!r}, as recorded in {revoke(state, name)}.")
