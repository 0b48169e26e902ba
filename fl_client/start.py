"""Starts one client. The `fl-client` command and Python programs both use this."""

import os
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from fedkeel.app import App
from fedkeel.errors import UserError
from fedkeel.protocol.tasks import check_client_name

if TYPE_CHECKING:
    from fedkeel.settings.config import Recipe
    from fl_client.data.base import Splits
    from fl_client.data.decoding import ImageCache

Place = str | os.PathLike[str]


def run(
    *,
    server: str,
    data: Place,
    state: Place,
    name: str | None = None,
    app: App | str | None = None,
    invitation: str | None = None,
    device: str = "auto",
    threads: int | None = None,
    cache_mb: int = 1024,
    metrics: str | None = None,
    stay: bool = False,
    tls_ca: Place | None = None,
    tls_cert: Place | None = None,
    tls_key: Place | None = None,
    insecure: bool = False,
    model_out: Place | None = None,
    window: str | None = None,
    only_if: str | None = None,
    max_upload: str | None = None,
    max_download: str | None = None,
    require_masking: int | None = None,
    max_epsilon: float | None = None,
    trained_only: bool = False,
    allow_clear: bool = False,
    require_level: str | None = None,
    approve: bool = False,
    trust: Place | Sequence[Place] | None = None,
    no_fit: bool = False,
) -> None:
    """Take part in a federation until its run is over. The arguments are `fl-client`'s flags.

    It runs an event loop of its own, in any thread that has none. Where one is running, as in a
    notebook, use `await asyncio.to_thread(fl_client.run, ...)`. A problem that the operator can
    fix raises `fedkeel.UserError`.
    """
    import asyncio

    from fedkeel.process.address import Address
    from fedkeel.process.disk import claim, keep_private
    from fedkeel.protocol.credentials import Credentials
    from fedkeel.signed_apps import read_public_key
    from fl_client import restarts
    from fl_client.code import Library
    from fl_client.connection.identity import IDENTITY, Identity
    from fl_client.data import folders
    from fl_client.privacy import ledger, records
    from fl_client.privacy.demands import Demands
    from fl_client.state_folder import ENTRIES
    from fl_client.terms.availability import Availability
    from fl_client.terms.rates import parse_rate

    _check_no_event_loop()
    root, folder = Path(data), Path(state)
    signers = [trust] if isinstance(trust, str | os.PathLike) else trust or ()
    # All that takes PyTorch to check has been checked before a sleep.
    is_asleep = bool(restarts.allowed and restarts.allowed.notes)
    library = Library(app, [read_public_key(Path(file)) for file in signers], folder, is_asleep)
    addresses = Address.parse_all(server, "--server")
    scrape = Address.parse(metrics, "--metrics") if metrics else None
    demands = Demands.from_flags(allow_clear, require_masking, max_epsilon, require_level)
    availability = Availability(window, only_if)
    upload = None if max_upload is None else parse_rate(max_upload, "--max-upload")
    download = None if max_download is None else parse_rate(max_download, "--max-download")
    model_file = None if model_out is None else _checked_model_file(Path(model_out))
    if trained_only and not model_file:
        raise UserError("--trained-only says what --model-out keeps; add that, with a file")
    own = Credentials.from_flags(*(Path(p) if p else None for p in (tls_ca, tls_cert, tls_key)))
    invited = Credentials.from_invitation(invitation) if invitation is not None else None
    if own and invited:
        raise UserError("both --invitation and --tls-cert are given; remove one")
    # Only the server knows whether this is to hold images or a table.
    if not is_asleep:
        folders.check_exists(root)
    if (
        not is_asleep
        and root.is_dir()
        and not (library.own().app.data or signers)
        and not any(folders.files_below(root))
    ):
        raise UserError(f"the data folder {root} holds no images and no table; check the path")
    with claim(folder):
        enrolled = not own and (invited or (folder / IDENTITY).exists())
        identity = Identity(folder, invited) if enrolled else None
        credentials = identity.credentials if identity else own
        remote = [address for address in addresses if not address.is_loopback]
        if remote and not (credentials or insecure):
            raise UserError(
                f"{remote[0]} is not loopback, and this client has no certificate; "
                "give an --invitation, or add --insecure for plain text"
            )
        name = _choose_name(name, credentials.name if credentials else None)
        keep_private(folder, ENTRIES)
        ledger.warn_of_the_past(records.read(folder), demands)
        if not is_asleep and device.strip().lower() not in ("auto", "cpu"):  # It imports torch.
            from fl_client.compute.devices import choose_device

            choose_device(device)
        from fl_client.host import host
        from fl_client.options import HostedClient, Options

        client = HostedClient(name, folder, partial(_read, root), root)
        options = Options(
            addresses[0],
            device,
            App(),
            threads,
            cache_mb,
            scrape,
            stay,
            identity or own,
            availability,
            upload,
            download,
            model_file,
            demands,
            trained_only=trained_only,
            fit=not no_fit,
            insecure=insecure,
            library=library,
            needs_approval=approve,
            other_servers=addresses[1:],
        )
        asyncio.run(host([client], options))


def _read(root: Path, app: App, recipe: "Recipe", image_cache: "ImageCache") -> "Splits":
    from fl_client.data import read
    from fl_client.survey.profile import read_for_survey

    if recipe.survey and not recipe.privacy.level:
        return read_for_survey(root, recipe, app)
    return read(root, recipe, app, image_cache)


def _check_no_event_loop() -> None:
    import asyncio

    try:
        asyncio.get_running_loop()
    except RuntimeError:
        return
    raise UserError(
        "fl_client.run cannot start in a thread whose event loop is running, as a notebook's is; "
        "use `await asyncio.to_thread(fl_client.run, ...)`"
    )


def _checked_model_file(path: Path) -> Path:
    """Refuses now a file that could not be written, which might otherwise show only days later."""
    if path.suffix.lower() != ".safetensors" or path.is_dir():
        raise UserError(f"--model-out is {path}; name a file such as model.safetensors")
    path = path.absolute()
    folder = next(parent for parent in path.parents if parent.exists())
    if not (folder.is_dir() and os.access(folder, os.W_OK | os.X_OK)):
        raise UserError(f"--model-out is {path}, but {folder} is no folder that can be written to")
    return path


def _choose_name(given: str | None, certified: str | None) -> str:
    """Returns the client's name: its certificate's if it has one, and otherwise --id."""
    name = given if certified is None else certified
    if name is None:
        raise UserError("this client has no name; give --id NAME")
    if given not in (None, name):
        raise UserError(f"--id is {given!r}, but the certificate is for {name!r}; remove --id")
    check_client_name(name)
    return name
