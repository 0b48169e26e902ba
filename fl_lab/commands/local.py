"""Commands that run federations on this machine, and that list methods."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated

import typer

from fedkeel.errors import UserError
from fedkeel.process import command
from fl_lab.commands import AsJson, File

app = typer.Typer()


@contextmanager
def _resumable() -> Iterator[None]:
    """Reports errors as `command.reporting` does, and on Ctrl-C says how to resume."""
    command.interrupt_on_signals()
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
        from fl_lab.local.demo import demo

        demo(out, overrides or [])


@app.command()
def run(
    file: File,
    out: Annotated[Path, typer.Option(metavar="DIR", help="Where the run is kept.")],
    overrides: command.Overrides = None,
    own_app: command.AppName = None,
    device: command.Device = "auto",
    metrics: command.MetricsAddress = None,
    baselines: Annotated[
        bool,
        typer.Option("--baselines", help="Also train each site alone, and all data in one place."),
    ] = False,
    tensorboard: command.TensorBoard = None,
    mlflow: command.MLflow = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run the clients on this Ray cluster.")
    ] = None,
    gpus: Annotated[
        float | None,
        typer.Option(metavar="PART", help="On Ray, the part of a GPU for each client process."),
    ] = None,
) -> None:
    """Run a server and its clients on this machine. Run again to resume."""
    with _resumable():
        command.start_logs(command.LogFormat.TEXT)
        from fedkeel.settings.config_file import load
        from fl_lab.local.cluster.placement import cluster_at
        from fl_lab.local.simulation import run_and_describe
        from fl_server.interface.tracking import Trackers

        if gpus is not None and not (ray and (gpus == 0 or 0.001 <= gpus <= 1)):
            raise UserError("--gpus goes with --ray, and is from 0.001 to 1, or 0 for none")
        named = [f"simulation.app={own_app}"] if own_app else []
        config = load(file, [*(overrides or ()), *named])
        trackers = Trackers.checked(tensorboard, mlflow)
        with cluster_at(ray, gpus, device) if ray else nullcontext() as cluster:
            run_and_describe(
                config, out, print, device, baselines, trackers, metrics=metrics, cluster=cluster
            )


@app.command()
def sweep(
    file: Annotated[Path, typer.Argument(metavar="FILE", help="The sweep's TOML file.")],
    out: Annotated[
        Path | None, typer.Option(metavar="DIR", help="By default, runs/ and the file's name.")
    ] = None,
    overrides: command.Overrides = None,
    cases: Annotated[
        list[str] | None, typer.Option("--case", metavar="NAME", help="Only this case.")
    ] = None,
    workers: Annotated[
        int | None, typer.Option(min=1, max=1024, help="Cells at a time; by default, what fits.")
    ] = None,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run the cells on this Ray cluster.")
    ] = None,
    device: command.Device = "auto",
    dry_run: Annotated[
        bool, typer.Option("--dry-run", help="Run nothing, and write the tables as they stand.")
    ] = False,
) -> None:
    """Run a grid of settings and seeds, and write its table. Run again to resume."""
    with _resumable():
        command.start_logs(command.LogFormat.TEXT)
        from fl_lab.local.parallelism import cells_at_a_time, usable_gpus
        from fl_lab.sweep import pools, tables
        from fl_lab.sweep.grid import read_sweep
        from fl_lab.sweep.sweeper import Sweeper

        if ray and workers:
            raise UserError("Ray fits cells to the cluster by sweep.cpus; leave --workers out")
        grid = read_sweep(file, overrides or (), cases or ())
        out = out or Path("runs", file.stem)
        if ray:
            pool = pools.on_ray(ray, grid.options, device)
        else:
            gpus = 0 if dry_run else usable_gpus(device)
            pool = pools.on_this_machine(workers or cells_at_a_time(grid.options.cpus, gpus))
        lines = Sweeper(grid, out, device).run(None if dry_run else pool)
        print(tables.markdown(lines, grid.options.late))
        print(f"{tables.MARKDOWN}, {tables.CSV} and {tables.PLOTS} are in {out}.")
        if failed := sum(len(line.failures) for line in lines):
            cells = sum(len(line.outcomes) for line in lines)
            raise UserError(f"{failed} of {cells} cells failed; run again to retry them")


@app.command()
def methods(
    name: Annotated[str | None, typer.Argument(metavar="[NAME]", help="Only this one.")] = None,
    as_json: AsJson = False,
) -> None:
    """List every norm, objective and rule, with its settings, source, traffic and limits."""
    from fedkeel.methods.catalogue import BROKEN
    from fl_lab.project import methods as listing

    with command.reporting():
        records = listing.records(name)
        if as_json:
            print(*(json.dumps(record, default=str) for record in records), sep="\n")
        else:
            print(*listing.as_text(records), sep="\n")
        for broken, why in BROKEN.items():
            print(command.one_line(f"warning: {broken} is installed, but {why}"), file=sys.stderr)
