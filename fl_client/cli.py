"""The `fl-client` command."""

from pathlib import Path
from typing import Annotated

import typer

from fedkeel import command
from fedkeel.errors import UserError
from fedkeel.tasks import check_client_name

app = command.new_app()


@app.command()
def main(
    server: Annotated[str, typer.Option(metavar="HOST:PORT", help="The server to dial.")],
    data: Annotated[
        Path,
        typer.Option(
            metavar="PATH", help="Holds train/<class>/ and test/<class>/, or class folders."
        ),
    ],
    state: Annotated[Path, typer.Option(metavar="DIR", help="Where this client's state is kept.")],
    name: Annotated[
        str | None,
        typer.Option(
            "--id", metavar="NAME", help="This client's name, if no certificate gives it."
        ),
    ] = None,
    invitation: Annotated[
        str | None,
        typer.Option(metavar="TEXT", envvar="FEDKEEL_INVITATION", help="From `fedkeel invite`."),
    ] = None,
    device: command.Device = "auto",
    threads: Annotated[
        int | None,
        typer.Option(
            min=1, max=1024, metavar="N", help="CPU threads; by default 1 for tiny batches."
        ),
    ] = None,
    metrics: command.MetricsAddress = None,
    stay: Annotated[bool, typer.Option("--stay", help="After a run, wait for the next.")] = False,
    tls_ca: command.TlsCa = None,
    tls_cert: command.TlsCert = None,
    tls_key: command.TlsKey = None,
    insecure: command.Insecure = False,
    log_format: command.Logs = command.LogFormat.TEXT,
) -> None:
    """Train on this device's data for a federation. It may start before the server."""
    import asyncio
    from collections.abc import Sequence

    from fedkeel.credentials import Credentials
    from fedkeel.disk import claim
    from fedkeel.transport import Address
    from fl_client.folders import Sample, label, scan
    from fl_client.identity import IDENTITY, Identity

    def samples(classes: Sequence[str]) -> tuple[list[Sample], list[Sample]]:
        folder = scan(data)  # Again, since the server may have been a long time coming.
        return label(folder.train, classes), label(folder.test, classes)

    with command.reporting():
        command.start_daemon(log_format)
        address = Address.parse(server, "--server")
        scrape = Address.parse(metrics, "--metrics") if metrics else None
        own = Credentials.from_flags(tls_ca, tls_cert, tls_key)
        invited = Credentials.from_invitation(invitation) if invitation is not None else None
        if own and invited:
            raise UserError("both --invitation and --tls-cert are given; remove one")
        scan(data)
        with claim(state):
            enrolled = not own and (invited or (state / IDENTITY).exists())
            identity = Identity(state, invited) if enrolled else None
            credentials = identity.credentials if identity else own
            if not (credentials or address.is_loopback or insecure):
                raise UserError(
                    f"{address} is not loopback, and this client has no certificate; "
                    "give an --invitation, or add --insecure for plain text"
                )
            name = _choose_name(name, credentials.name if credentials else None)
            # Last, because importing torch takes seconds.
            from fl_client.devices import choose_device
            from fl_client.host import Options, Tenant, host

            options = Options(
                address, choose_device(device), threads, scrape, stay, identity or own
            )
            asyncio.run(host([Tenant(name, state, samples)], options))


def _choose_name(given: str | None, certified: str | None) -> str:
    name = given if certified is None else certified
    if name is None:
        raise UserError("this client has no name; give --id NAME")
    if given not in (None, name):
        raise UserError(f"--id is {given!r}, but the certificate is for {name!r}; remove --id")
    check_client_name(name)
    return name
