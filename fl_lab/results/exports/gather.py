"""Makes an export from a server's stored version and, if needed, clients' personal tensors."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import NamedTuple

from fedkeel.errors import UserError, nearest
from fedkeel.exports import Export, stock_export
from fedkeel.settings.config import Config
from fedkeel.settings.config_file import read
from fedkeel.tensors.bundles import Array
from fl_client.interface.stored import is_client_state, read_personal_model, read_personal_tensors
from fl_lab.results.history import CLIENTS, SETTINGS, warn_of_damage
from fl_server.interface.stored import StoredModel, Version, read_model


class Gathered(NamedTuple):
    export: Export
    version: Version
    passed_over: UserError | None  # Why a newer or better version was not taken.


def gather(
    folder: Path,
    which: str = "last",
    clients: Sequence[str] = (),
    all_clients: bool = False,
) -> Gathered:
    """Makes an export of the version that `which` names: "last", "best" or a round's number."""
    model = read_model(folder, which)
    warn_of_damage(model.history)
    owners = _personal_tensors(model, folder, clients, all_clients)
    # A version is served with statistics from later releases, and is chosen by later scores.
    spends = (v.epsilon for v in model.history.versions if v.epsilon is not None)
    export = stock_export(
        model.config,
        model.manifest,
        model.tensors,
        owners,
        number=model.version.number,
        weights=model.version.weights,
        accuracy=_score_of(model.config, model.version, [*owners]),
        epsilon=max(spends, default=None),
        ancestry=model.history.ancestry,
        app_parts=app_parts_of(model),
    )
    return Gathered(export, model.version, model.passed_over)


def app_parts_of(model: StoredModel) -> set[str]:
    """Returns the parts of an app that every client had, which are all that an export needs.

    A part that only some had merely brought their data into the form that the others used.
    """
    trainers = [client for client in model.history.clients if client.applied]
    if model.history.applied_tasks and not trainers:  # They have all given up their seats.
        trainers = model.history.clients
    parts = [set(client.app_parts) for client in trainers]
    return set.intersection(*parts) if parts else set()


def app_of_run(folder: Path) -> str | None:
    """Returns the app that `fedkeel run` was given for this folder, if it is a local run's."""
    settings = folder / SETTINGS
    return read(settings).get("simulation", {}).get("app") if settings.is_file() else None


def _personal_tensors(
    model: StoredModel, folder: Path, given: Sequence[str], everyone: bool
) -> dict[str, dict[str, Array]]:
    """Returns the personal tensors of the clients asked for, by name or by state folder."""
    config, methods = model.config, model.config.title
    if config.personal and model.version.number == 0 and not config.trains_personal_layers:
        return {}  # The starting model is scored as it is.
    if not config.personal:
        if given or everyone:
            raise UserError(f"{methods} has one model for all clients; leave the client out")
        return {}
    trained = dict(model.history.applied_tasks)
    if not (given or everyone):
        if not config.trains_personal_layers:
            return {}  # The shared model, from which each client makes its own.
        raise UserError(
            f"{methods} leaves each client its own model; add --client {min(trained)!r}, or a "
            "client's state folder, or --all-clients for their average"
        )
    if config.serving.personal:
        scorers = sorted(model.version.client_losses)
        places = _state_folders(folder, scorers if everyone else given, scorers)
        served = model.version.served
        return dict(read_personal_model(place, model.federation, served) for place in places)
    newest = model.history.versions[-1].number
    if model.version.number != newest:
        raise UserError(
            f"clients keep their own layers only for round {newest}; "
            "use --version last, once the run is over"
        )
    places = _state_folders(folder, [*trained] if everyone else given, trained)
    return dict(read_personal_tensors(place, model.federation, trained) for place in places)


def _state_folders(run: Path, wanted: Sequence[str], names: Collection[str]) -> list[Path]:
    """Returns each wanted client's state folder. It is given as a path, or as one of `names`."""
    if not wanted:
        raise UserError(f"no client of {run} has a model of its own for this round")
    places = []
    for text in wanted:
        place = run / CLIENTS / text if text in names else Path(text)
        if not is_client_state(place):
            guess = None if text in names else nearest(text, names)
            cure = f"did you mean {guess!r}?" if guess else "give that client's --state folder"
            raise UserError(f"{run} has no trained state for the client {text!r}; {cure}")
        places.append(place)
    return places


def _score_of(config: Config, version: Version, owners: Sequence[str]) -> float | None:
    """Returns the exported model's accuracy, or None if it is not a model that was scored."""
    if not owners:
        return None if config.personal else version.accuracy
    return version.accuracies.get(owners[0]) if len(owners) == 1 else None
