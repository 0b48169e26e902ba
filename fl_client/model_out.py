"""Keeps a model in a file on the device, as `fedkeel export` would write it."""

import asyncio
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

import structlog

from fedkeel.adapters import adapter_config, with_adapter_names, write_adapter
from fedkeel.errors import Reason, Refusal, UserError
from fedkeel.exports import about_of, config_of, stock_export
from fedkeel.process.disk import replace_file, stamp
from fedkeel.settings.config import Recipe
from fedkeel.settings.schema import line_of
from fedkeel.spending import read_ancestry
from fedkeel.tensors.bundles import Arrays
from fedkeel.tensors.manifest import NO_NETWORK
from fedkeel.v1 import federation_pb2 as pb
from fl_client.apps import own_traceback
from fl_client.client_state import ClientState
from fl_client.connection.transfers import Bundles, DamagedDownload
from fl_client.core import Deliver
from fl_client.counter import Counter
from fl_client.data.watched import WatchedData
from fl_client.handlers.base import Worker
from fl_client.handlers.runner import Workers
from fl_client.job import Job, Stopped
from fl_client.state_folder import StateFolder

if TYPE_CHECKING:
    from fl_client.compute.trainer import Trainer

log = structlog.get_logger()


_ANOTHER_TASK = "the file holds a model for another task; remove it, to follow this one"


class Held(NamedTuple):
    """As `HeldModel` in federation.proto."""

    line: str = ""
    weights: str = ""
    round: int = 0


class ModelFile:
    """Decides which run may write the file. The model that it holds says which line it follows."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.promoted_line: str | None = None  # If set, the file is to hold a promoted model.
        self.followed: str | None = None  # The running run whose models it holds.
        self._stamp, self._held = (-1, -1), Held()
        self._has_news = asyncio.Event()

    def held(self) -> Held:
        if (now := stamp(self.path)) != self._stamp:
            self._stamp, self._held = now, Held()
            with suppress(UserError, LookupError, ValueError):
                if about := about_of(self.path):
                    line = line_of(config_of(about).model)
                    self._held = Held(line, str(about["weights"]), int(about["round"]))
        return self._held

    def stop_following(self, federation: str) -> None:
        if self.followed == federation:
            self.followed = None
            self._has_news.set()

    def was_written(self, before: Held) -> None:
        """The server is not told of every round that the file follows."""
        if before.line != self.held().line or not self.followed:
            self._has_news.set()

    async def news(self) -> None:
        """Returns once the server should hear what the file holds."""
        await self._has_news.wait()
        self._has_news.clear()


class Recipient(NamedTuple):
    caller: pb.Caller
    folder: StateFolder
    app_parts: tuple[str, ...]
    data: WatchedData | None  # Only a personal or fitted model needs it.


class ModelOut:
    """Writes one run's models. If that fails, the file stays as it was and training goes on."""

    def __init__(
        self,
        file: ModelFile,
        recipe: Recipe,
        bundles: Bundles,
        trainers: Workers,
        trained_only: bool,
        fits: bool,
    ) -> None:
        self._trained_only, self._fits = trained_only, fits
        self._file, self._path, self._line = file, file.path, line_of(recipe.model)
        self._bundles = bundles
        self._trainers = trainers
        self.was_offered = False  # Whether the server has named any model.
        self.failure: str | None = None  # Why the last try failed, if it did.

    def _may_follow(self, federation: str) -> bool:
        return self._file.promoted_line is None and self._file.followed in (None, federation)

    async def follow(self, client: ClientState, wanted: Deliver, stop: threading.Event) -> bool:
        """Writes a running run's model, unless another has the file. Returns as `write` does."""
        file, federation, self.was_offered = self._file, client.caller.federation, True
        if (file.held().line or file.promoted_line or self._line) != self._line:
            if self.failure != _ANOTHER_TASK:
                log.warning("model not written", path=str(self._path), why=_ANOTHER_TASK)
            self.failure = _ANOTHER_TASK
        elif self._may_follow(federation):
            file.followed = federation
            recipient = Recipient(client.caller, client.folder, client.app_parts, client.data)
            return await self.write(recipient, wanted, stop, partial(self._may_follow, federation))
        return True

    async def write(
        self,
        client: Recipient,
        wanted: Deliver,
        stop: threading.Event,
        is_wanted: Callable[[], bool] = lambda: True,
    ) -> bool:
        """Returns whether the file holds the model, or need not. `is_wanted` is asked last."""
        held = self._file.held()
        before, self.was_offered = self.failure, True
        try:
            shared = await self._bundles.model(client.caller, wanted.served.bundles)
        except DamagedDownload as error:
            self.failure = str(error)
        except Refusal as refusal:
            if refusal.reason is not Reason.UNKNOWN_DIGEST:
                raise
            self.failure = "the server no longer has that model"
            return False  # As a rule a newer one has replaced it, which the next poll names.
        else:
            self.failure = await self._trainers.use(
                lambda own: self._try(own, client, wanted, shared, stop) if is_wanted() else None,
                "writing the model",
            )
        if not is_wanted():
            return True
        self._file.was_written(held)
        number, path = wanted.served.version, str(self._path)
        if self.failure is None:
            log.info("model written", round=number, path=path)
        elif self.failure != before:
            log.error("model not written", round=number, path=path, why=self.failure)
        return self.failure is None

    def _try(
        self,
        trainer: Worker,
        client: Recipient,
        wanted: Deliver,
        shared: Arrays,
        stop: threading.Event,
    ) -> str | None:
        """Runs in a compute thread. Returns why the file could not be written, or None."""
        try:
            self._write(trainer, client, wanted, shared, stop)
        except Stopped:
            return "the work was stopped"
        except (UserError, OSError) as error:
            return str(error)
        except (Exception, SystemExit) as error:  # Fitting a personal model runs the app's code.
            log.error("making the model crashed", exception=own_traceback(error))
            return f"{type(error).__name__}; the log has the traceback"
        return None

    def _write(
        self,
        trainer: Worker,
        client: Recipient,
        wanted: Deliver,
        shared: Arrays,
        stop: threading.Event,
    ) -> None:
        served, recipe, name = wanted.served, trainer.recipe, client.caller.client
        mean, std = recipe.model.scaling  # The server's own exports spell these out too.
        export_of = partial(
            stock_export,
            recipe.with_values({"model.mean": mean, "model.std": std}),
            number=served.version,
            weights=served.weights,
            epsilon=served.epsilon,
            ancestry=read_ancestry(served.spent),
            app_parts=client.app_parts,
        )
        if isinstance(trainer, Counter):
            export = export_of(NO_NETWORK, shared, {}, accuracy=served.accuracy)
            replace_file(self._path, export.to_safetensors())
            return
        own = self._own_tensors(trainer, client, wanted, shared, stop)
        owners, accuracy = ({}, served.accuracy) if own is None else ({name: own}, None)
        slot, built = trainer.slot, self._bundles.built
        if self._trained_only:
            left_out = {n for n in slot.manifest.built if shared[n] is built[n]}
            shared = {n: array for n, array in shared.items() if n not in left_out}
        local = None if self._trained_only else slot.local_tensors()
        export = export_of(slot.manifest, shared, owners, accuracy=accuracy, local=local)
        if export.is_whole:
            replace_file(self._path, export.to_safetensors())
        else:
            write_adapter(with_adapter_names(export), adapter_config(slot.model), self._path)

    def _own_tensors(
        self,
        trainer: "Trainer",
        client: Recipient,
        wanted: Deliver,
        shared: Arrays,
        stop: threading.Event,
    ) -> Arrays | None:
        """Returns where this device's model differs from the shared one, if it has its own."""
        from fl_client.compute.fitting import fit_if_better  # It loads PyTorch.

        recipe, data = trainer.recipe, client.data
        if data is None or not (recipe.personal or (self._fits and wanted.is_final)):
            return None
        name, version = client.caller.client, wanted.served.version
        job = Job(name, version, shared, {}, data.train, data.test, stop)
        if recipe.personal:
            own = dict(client.folder.blobs.open(wanted.personal)) if wanted.personal else {}
            return trainer.own_model(job._replace(personal=own))
        if fit_if_better(trainer, job) is None:
            return None
        log.info("model fitted to this site", why="that lowers its loss here; see --no-fit")
        return trainer.slot.differences_from(shared)
