"""The `fl-server` command."""

from pathlib import Path
from typing import Annotated

import typer

from fedkeel import command
from fedkeel.errors import UserError

app = command.new_app()


@app.command()
def main(
    config: Annotated[Path, typer.Option(metavar="FILE", help="The federation's TOML file.")],
    state: Annotated[Path, typer.Option(metavar="DIR", help="Where the run is kept.")],
    listen: Annotated[str, typer.Option(metavar="HOST:PORT", help="Where clients dial in.")],
    overrides: command.Overrides = None,
    metrics: command.MetricsAddress = None,
    stay: Annotated[bool, typer.Option("--stay", help="Keep answering after the run.")] = False,
    insecure: command.Insecure = False,
    log_format: command.Logs = command.LogFormat.TEXT,
) -> None:
    """Run a federation's server. Start it again with the same state folder to resume."""
    import asyncio

    from fedkeel.config_file import load
    from fedkeel.transport import Address
    from fl_server.daemon import Options, serve

    with command.reporting():
        command.start_logs(log_format)
        address = Address.parse(listen, "--listen")
        if not (address.is_loopback or insecure):
            raise UserError(f"{address} is not loopback; add --insecure to serve plain text there")
        scrape = Address.parse(metrics, "--metrics") if metrics else None
        asyncio.run(serve(load(config, overrides or ()), Options(state, address, scrape, stay)))
