"""What a client process is started with."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import structlog

from fedkeel.app import App
from fedkeel.process.address import Address
from fedkeel.protocol.credentials import Credentials
from fedkeel.settings.config import Recipe
from fl_client.code import Library
from fl_client.connection.identity import Identity
from fl_client.data.base import Splits
from fl_client.data.decoding import CACHE_MB, ImageCache
from fl_client.privacy.demands import Demands
from fl_client.terms.availability import Availability

if TYPE_CHECKING:
    from fl_client.app_state.isolation import Isolation

log = structlog.get_logger()


def log_note(text: str) -> None:
    log.info(text)


class HostedClient(NamedTuple):
    """A client to host."""

    name: str
    state: Path
    read: Callable[[App, Recipe, ImageCache], Splits]
    watched: Path | None = None  # When this changes, the data is read again.


@dataclass(frozen=True)
class Options:
    """The settings that all clients of a process share."""

    server: Address
    device: str  # As --device names it.
    app: App = field(default_factory=App)
    threads: int | None = None
    cache_mb: int = CACHE_MB
    metrics: Address | None = None
    stay: bool = False
    identity: Identity | Credentials | None = None  # From an invitation, or the operator's own.
    availability: Availability = field(default_factory=Availability)
    max_upload: int | None = None  # In bytes a second, as is the next.
    max_download: int | None = None
    model_out: Path | None = None  # Only for a process with one client.
    demands: Demands = Demands()  # noqa: RUF009
    server_name: str | None = None  # In the server's certificate, if that is not its host's.
    mirror: Callable[[str], None] | None = None  # Copies a client's state to a safer place.
    trained_only: bool = False  # `model_out` leaves out the frozen tensors that the app builds.
    fit: bool = True  # `model_out` may get a finished model that is fitted to this site.
    gpu_turn: int = 0  # With "auto", the GPU to try first.
    isolation: "Isolation | None" = None  # For simulated clients, which share the app.
    note: Callable[[str], None] = log_note  # Is told what was concluded from the app.
    insecure: bool = False  # A server on loopback may be another user's.
    library: Library | None = None  # A real device's apps, in place of `app`.
    needs_approval: bool = False
    other_servers: Sequence[Address] = ()  # Of the same fleet.
