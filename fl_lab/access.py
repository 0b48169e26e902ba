"""Granting and revoking access. These work on the server's state folder, while it runs or not."""

from datetime import timedelta
from pathlib import Path

from fedkeel.errors import UserError
from fedkeel.tasks import check_client_name
from fl_server.authority import Authority
from fl_server.ledger import Ledger
from fl_server.register import Register


def invite(state: Path, name: str, life: timedelta) -> str:
    check_client_name(name)
    authority = Authority.open(state)
    if authority is None:
        raise UserError(f"{state} has no authority; make one with `fedkeel authority`")
    return authority.invite(name, life)


def revoke(state: Path, name: str) -> Path:
    """Returns the file that records it."""
    check_client_name(name)
    register = Register(state)
    generation = register.generation(name)
    if generation is None:  # Never invited, so it can only have a certificate of the user's own.
        with Ledger.reading(state) as ledger:
            if not (ledger and any(client.name == name for client in ledger.clients())):
                raise UserError(
                    f"{name!r} was never invited and never joined; check it and {state}"
                )
            if not ledger.uses_tls():
                raise UserError(
                    f"the server of {state} takes plain text, where anyone can use any name; "
                    "run `fedkeel authority`, restart it, and invite the clients that may stay"
                )
    return register.enter(name, (generation or 0) + 1)
