"""Commands that inspect and control a server, back it up, and report on its run."""

import json
import sys
import time
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from fedkeel.errors import UserError
from fedkeel.process import command
from fl_lab.commands import AsJson, Folder, Target, connected, print_records

app = typer.Typer()

Name = Annotated[str, typer.Argument(metavar="NAME", help="The client's name.")]


@app.command()
def status(
    folder: Target,
    as_json: AsJson = False,
    once: Annotated[bool, typer.Option("--once", help="Print once, even on a terminal.")] = False,
) -> None:
    """Show where a running server stands. On a terminal it stays live until Ctrl-C."""
    from rich.live import Live
    from rich.text import Text

    from fedkeel.v1.admin_pb2 import StatusResponse
    from fl_lab.admin import display
    from fl_server.interface.operations import NotRunning

    with connected(folder) as fleet:
        now = fleet.status()
        text = display.status_text(StatusResponse(**now))
        if as_json or once or not sys.stdout.isatty():
            print(json.dumps(now) if as_json else text)
            return
        with suppress(KeyboardInterrupt), Live(auto_refresh=False) as live:
            while True:
                live.update(Text(text), refresh=True)
                if now["phase"] in ("over", "idle") and not now["queued"]:
                    return
                time.sleep(1)
                try:
                    now = fleet.status()
                except NotRunning:
                    live.update(Text(f"{text}\nThe server has stopped."))
                    return
                text = display.status_text(StatusResponse(**now))


@app.command()
def clients(
    folder: Target,
    name: Annotated[str, typer.Argument(metavar="[NAME]", help="Only this one, in full.")] = "",
    as_json: AsJson = False,
) -> None:
    """List a fleet's devices, or inspect one. The server may be running or stopped."""
    from fl_lab.admin import display

    with connected(folder) as fleet:
        found = fleet.clients(name)
        if name and not as_json:
            print(display.client_text(found[0]))
        else:
            print_records(found, as_json, display.client_row, "No client has joined.")


@app.command()
def pause(folder: Target) -> None:
    """Draw no client and close no round, until `resume`."""
    with connected(folder) as fleet:
        print(command.one_line(fleet.pause()))


@app.command()
def resume(folder: Target) -> None:
    """Undo a pause, or a stop that has not yet ended the run."""
    with connected(folder) as fleet:
        print(command.one_line(fleet.resume()))


@app.command()
def stop(
    folder: Target,
    run: Annotated[
        str | None, typer.Option(metavar="NAME", help="Which run. By default, the running one.")
    ] = None,
    now: Annotated[bool, typer.Option("--now", help="Give up the open round.")] = False,
) -> None:
    """End a run after its open round, or take it out of the queue."""
    with connected(folder) as fleet:
        print(command.one_line(fleet.stop(run, now)))


@app.command()
def block(folder: Target, name: Name) -> None:
    """Give a client no more tasks, and discard its waiting results. It stays connected."""
    with connected(folder) as fleet:
        print(command.one_line(fleet.block(name)))


@app.command()
def unblock(folder: Target, name: Name) -> None:
    """Let a blocked or resting client take part again."""
    with connected(folder) as fleet:
        print(command.one_line(fleet.unblock(name)))


@app.command()
def rollback(
    folder: Target,
    number: Annotated[int, typer.Argument(metavar="ROUND", min=0, max=10**9, help="A kept round.")],
) -> None:
    """Go on from a kept round's model. It is committed as the next round.

    The server may be running or stopped.
    """
    with connected(folder) as fleet:
        print(command.one_line(fleet.rollback(number)))


@app.command()
def verify(folder: Folder) -> None:
    """Check a server's, a client's or a run's folder for damage. It changes nothing."""
    from fl_lab.admin.verify import verify

    with command.reporting():
        found = verify(folder)
        for line in (*found.notes, *found.damage):
            print(command.one_line(line))
        if found.damage:
            raise UserError(f"{folder} is damaged; the lines above say where, and what to do")
        print(command.one_line(f"No damage in {folder}: {found.checked}."))


@app.command()
def backup(
    folder: Target,
    out: Annotated[Path, typer.Option(metavar="FILE.zip", help="The file to write.")],
) -> None:
    """Copy a server's state to one file. The server may be running."""
    with connected(folder) as fleet:
        written = fleet.backup(out)
        for damage in written["left_out"]:
            print(command.one_line(f"warning: {damage}; the backup has the rest"), file=sys.stderr)
        print(f"Wrote {written['holds']} to {out}. Keep it private.")


@app.command()
def restore(
    file: Annotated[Path, typer.Argument(metavar="FILE.zip", help="From `fedkeel backup`.")],
    state: Annotated[Path, typer.Option(metavar="DIR", help="A new or empty folder.")],
) -> None:
    """Make a server's state folder from a backup."""
    from fl_server.interface.operations import restore

    with command.reporting():
        holds = restore(file, state)
        print(f"Restored {holds} in {state}. Stop the old server, and start one on it.")


@app.command()
def report(
    folders: Annotated[list[Path], typer.Argument(metavar="TARGET...", help="One, or several.")],
    out: Annotated[Path, typer.Option(metavar="FILE.html", help="The page.")] = Path("report.html"),
    runs: Annotated[
        list[str] | None,
        typer.Option("--run", metavar="NAME", help="Which run, or runs. By default, the newest."),
    ] = None,
) -> None:
    """Write one self-contained HTML page about a run. Given several, it compares them."""
    from fl_lab.admin.reports import write_report

    with command.reporting():
        write_report(folders, runs or (), out)
        print(f"Wrote {out}.")
