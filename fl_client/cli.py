"""The `fl-client` command."""

from pathlib import Path
from typing import Annotated

import typer

from fedkeel.process import command
from fl_client.start import run

app = command.new_app()


@app.command(cls=command.Daemon)
def main(
    server: Annotated[
        str, typer.Option(metavar="HOST:PORT", help="The server, or several with commas between.")
    ],
    data: Annotated[
        Path,
        typer.Option(metavar="PATH", help="Holds train/<class>/ and test/<class>/, or other data."),
    ],
    state: Annotated[Path, typer.Option(metavar="DIR", help="Where this client's state is kept.")],
    name: Annotated[
        str | None,
        typer.Option(
            "--id", metavar="NAME", help="This client's name, if no certificate gives it."
        ),
    ] = None,
    own_app: command.AppName = None,
    invitation: Annotated[
        str | None,
        typer.Option(metavar="TEXT", help="From `fedkeel invite`."),
    ] = None,
    device: command.Device = "auto",
    threads: Annotated[
        int | None,
        typer.Option(
            min=1, max=1024, metavar="N", help="CPU threads; by default 1 for tiny batches."
        ),
    ] = None,
    cache_mb: Annotated[
        int, typer.Option(min=0, metavar="N", help="Memory for decoded images; the rest stream.")
    ] = 1024,
    metrics: command.MetricsAddress = None,
    stay: Annotated[
        bool, typer.Option("--stay", help="Take part in every run, side by side.")
    ] = False,
    model_out: Annotated[
        Path | None,
        typer.Option(metavar="FILE", help="Keep the promoted model in this .safetensors file."),
    ] = None,
    trained_only: Annotated[
        bool, typer.Option("--trained-only", help="Leave a frozen base out of --model-out.")
    ] = False,
    no_fit: Annotated[
        bool, typer.Option("--no-fit", help="Never fit --model-out's model to this site's data.")
    ] = False,
    window: Annotated[
        str | None,
        typer.Option(metavar="HH:MM-HH:MM", help="Work only between these local times."),
    ] = None,
    only_if: Annotated[
        str | None,
        typer.Option(metavar="COMMAND", help="Work only while this shell command succeeds."),
    ] = None,
    max_upload: Annotated[
        str | None, typer.Option(metavar="RATE", help="Send no faster than this, as in 1MB/s.")
    ] = None,
    max_download: Annotated[
        str | None, typer.Option(metavar="RATE", help="Receive no faster than this.")
    ] = None,
    allow_clear: Annotated[
        bool, typer.Option("--allow-clear", help="Take part also in runs that are not masked.")
    ] = False,
    require_masking: Annotated[
        int | None,
        typer.Option(
            metavar="N",
            help="Send nothing that is not summed with at least N clients; by default 3.",
        ),
    ] = None,
    max_epsilon: Annotated[
        float | None,
        typer.Option(metavar="E", help="This device's privacy budget, over all runs."),
    ] = None,
    require_level: Annotated[
        str | None,
        typer.Option(metavar="client|record", help="Take part only in runs at this privacy.level."),
    ] = None,
    approve: Annotated[
        bool, typer.Option("--approve", help="Sit each run out until `fedkeel site` approves it.")
    ] = False,
    trust: Annotated[
        list[Path] | None,
        typer.Option(metavar="FILE", help="Run a sent app if this public key has signed it."),
    ] = None,
    sleep_after: Annotated[
        int,
        typer.Option(
            min=0, metavar="SECONDS", help="Free memory and GPU after so long idle; 0 for never."
        ),
    ] = 120,
    tls_ca: command.TlsCa = None,
    tls_cert: command.TlsCert = None,
    tls_key: command.TlsKey = None,
    insecure: command.Insecure = False,
    log_format: command.Logs = command.LogFormat.TEXT,
) -> None:
    """Train on this device's data for a federation. It may start before the server."""
    # All flags but these three are arguments of `run`, under the same names.
    flags = {k: v for k, v in locals().items() if k not in ("own_app", "log_format", "sleep_after")}

    command.import_structlog_alone()
    from fl_client import restarts
    from fl_client.watchdog import exiting

    with exiting(), command.reporting(), restarts.allowing(sleep_after):
        command.start_daemon(log_format)
        run(app=own_app, **flags)
