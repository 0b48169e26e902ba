"""The `fl-client` command."""

from pathlib import Path
from typing import Annotated

import typer

from fedkeel import command
from fedkeel.errors import UserError
from fedkeel.tasks import MAX_NAME, is_client_name

app = command.new_app()


@app.command()
def main(
    server: Annotated[str, typer.Option(metavar="HOST:PORT", help="The server to dial.")],
    name: Annotated[str, typer.Option("--id", metavar="NAME", help="This client's own name.")],
    data: Annotated[
        Path,
        typer.Option(
            metavar="PATH", help="Holds train/<class>/ and test/<class>/, or class folders."
        ),
    ],
    state: Annotated[Path, typer.Option(metavar="DIR", help="Where this client's state is kept.")],
    device: Annotated[
        str, typer.Option(metavar="auto|cpu|cuda:N", help="Where to compute.")
    ] = "auto",
    threads: Annotated[
        int | None,
        typer.Option(
            min=1, max=1024, metavar="N", help="CPU threads; by default 1 for tiny batches."
        ),
    ] = None,
    metrics: command.MetricsAddress = None,
    stay: Annotated[bool, typer.Option("--stay", help="After a run, wait for the next.")] = False,
    insecure: command.Insecure = False,
    log_format: command.Logs = command.LogFormat.TEXT,
) -> None:
    """Train on this device's data for a federation. It may start before the server."""
    import asyncio
    from collections.abc import Sequence

    from fedkeel.disk import claim
    from fedkeel.transport import Address
    from fl_client.folders import Sample, label, scan

    def samples(classes: Sequence[str]) -> tuple[list[Sample], list[Sample]]:
        folder = scan(data)  # Again, since the server may have been a long time coming.
        return label(folder.train, classes), label(folder.test, classes)

    with command.reporting():
        command.start_logs(log_format)
        address = Address.parse(server, "--server")
        if not (address.is_loopback or insecure):
            raise UserError(f"{address} is not loopback; add --insecure to send plain text there")
        if not is_client_name(name):
            raise UserError(
                f"--id {name!r} cannot be used; give 1 to {MAX_NAME} printable characters"
            )
        scrape = Address.parse(metrics, "--metrics") if metrics else None
        scan(data)
        with claim(state):
            # Last, because importing torch takes seconds.
            from fl_client.devices import choose_device
            from fl_client.host import Options, Tenant, host

            options = Options(address, choose_device(device), threads, scrape, stay)
            asyncio.run(host([Tenant(name, state, samples)], options))
