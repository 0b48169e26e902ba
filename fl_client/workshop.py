"""Where a process does one run's work: its app, its data, its model and its drivers."""

import asyncio
import gc
import threading
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING

import structlog

from fedkeel.aggregators.gains import Rival
from fedkeel.app import App
from fedkeel.errors import Reason, Refusal, UserError
from fedkeel.protocol.tasks import APP_PARTS, Served
from fedkeel.settings.config import Recipe
from fedkeel.signed_apps import SignedApp, fingerprint
from fedkeel.tensors.blobs import Blobs
from fedkeel.tensors.bundles import Arrays
from fedkeel.tensors.packing import unpacked
from fl_client import watchdog
from fl_client.client_state import ClientState
from fl_client.code import Code, Library
from fl_client.connection.heartbeats import keep_beating
from fl_client.connection.link import Link
from fl_client.connection.transfers import Bundles
from fl_client.core import Deliver
from fl_client.counter import Counter
from fl_client.data.decoding import ImageCache
from fl_client.data.watched import WatchedData
from fl_client.driver import Driver
from fl_client.handlers.base import Worker
from fl_client.handlers.contest import figures_of
from fl_client.handlers.runner import TaskRunner, Workers
from fl_client.job import Job, RivalScore
from fl_client.model_out import ModelFile, ModelOut, Recipient
from fl_client.options import HostedClient, Options
from fl_client.privacy.membership import weights_digest
from fl_client.runs.description import Description
from fl_client.runs.together import together
from fl_client.state_folder import DELIVERY, StateFolder, folder_of_run
from fl_client.turn import Queue, Turn
from fl_client.unfit import unfit_on_error

if TYPE_CHECKING:  # PyTorch is loaded for the first run that has a network.
    import torch

log = structlog.get_logger()


class Machine:
    """What all the runs of a process share."""

    def __init__(self, clients: Sequence[HostedClient], options: Options, link: Link) -> None:
        self.clients, self.options, self.link = clients, options, link
        self.queue = Queue() if options.library else None
        self.model_file = ModelFile(options.model_out) if options.model_out else None
        self._device: torch.device | None = None

    def workshop(self, run: Description) -> "Workshop":
        return Workshop(self, run)

    def workers(self, recipe: Recipe, app: App, patience_s: float, turn: Turn) -> Workers:
        if not recipe.has_network:
            return Counter(recipe, patience_s, turn)
        from fl_client.compute import devices
        from fl_client.compute.trainer_pool import TrainerPool

        options = self.options
        if self._device is None:
            self._device = devices.choose_device(options.device, options.gpu_turn)
            log.info("computing", device=devices.describe_device(self._device))
            self.link.metrics.watch_gpu(devices.gpu_readings(self._device))
        count = len(self.clients)
        return TrainerPool(recipe, app, self._device, options.threads, count, patience_s, turn)

    def release(self) -> None:
        """Gives back the memory that work took, so that the device's owner can use it."""
        gc.collect()
        if self._device is not None and not (self.queue and self.queue.lock.locked()):
            from fl_client.compute.devices import release_memory

            release_memory(self._device)


class Workshop:
    """Call `choose_code` and `load_code` before anything else."""

    def __init__(self, machine: Machine, run: Description) -> None:
        self._machine, self._options, self._link = machine, machine.options, machine.link
        self._run, self._patience_s = run, run.patience_s
        self._library: Library | None = machine.options.library
        self._code = Code(machine.options.app, digest="")
        self._sent: SignedApp | None = None
        self.drivers: list[Driver] = []  # While it works.
        self.turn = Turn(machine.queue, run.patience_s)

    @property
    def app_parts(self) -> tuple[str, ...]:
        return tuple(part for part in APP_PARTS if getattr(self._code.app, part))

    @property
    def code(self) -> str:
        return self._code.digest

    async def _use(self, library: Library, load: Callable[[], Code]) -> None:
        async with self.turn.taken():
            self._code = await watchdog.in_thread("loading the app", load, self._patience_s)
        self.turn.on_taken = partial(library.activate, self._code)

    async def choose_code(self) -> tuple[str, str]:
        """Returns the digest of the app that it would run, and any signer. No sent code runs."""
        if self._library:
            await self._use(self._library, self._library.own)
            sent = SignedApp.read(self._run.app) if self._run.app else None
            if sent and sent.sources.code != self.code:
                await asyncio.to_thread(self._library.unpack, sent)
                self._sent = sent
                return sent.sources.code, fingerprint(sent.key)
        return self.code, ""

    async def load_code(self) -> None:
        if self._library and self._sent:
            await self._use(self._library, partial(self._library.load, self._sent))

    async def read(self, recipe: Recipe) -> list[WatchedData]:
        """Returns each client's data."""
        image_cache = ImageCache.for_model(recipe.model, self._options.cache_mb)
        all_data = []
        for client in self._machine.clients:
            read = partial(client.read, self._code.app, recipe, image_cache)
            is_private = bool(recipe.privacy.level)
            watch = partial(WatchedData, read, image_cache, client.watched, is_private)
            async with self.turn.taken():
                all_data.append(
                    await watchdog.in_thread("reading the data", watch, self._patience_s)
                )
        return all_data

    async def _workers(self, recipe: Recipe, app: App) -> Workers:
        make = self._machine.workers
        return await asyncio.to_thread(make, recipe, app, self._patience_s, self.turn)

    async def work(
        self,
        recipe: Recipe,
        clients: list[ClientState],
        before_joining: Callable[[], Awaitable[None]],
    ) -> None:
        """Builds the model, and drives the clients until the run is over."""
        work, app = partial(self._work, recipe, clients, before_joining), self._code.app
        try:
            await work(app)
        except Refusal as refusal:
            if refusal.reason is not Reason.MODEL_MISMATCH:
                raise
            from fl_client.compute.building import holding_matters
            from fl_client.compute.unheld import unheld

            compare = partial(holding_matters, recipe, app)
            async with self.turn.taken():
                matters = await watchdog.in_thread("building the model", compare, self._patience_s)
            if not matters:
                raise
            log.warning(
                "trying the model as Fedkeel 0.1 built it, in case that began this run",
                cost="batch norm that the model holds in eval mode is trained; start a new run",
            )
            await work(unheld(app))

    async def _work(
        self,
        recipe: Recipe,
        clients: list[ClientState],
        before_joining: Callable[[], Awaitable[None]],
        app: App,
    ) -> None:
        options, link, metrics = self._options, self._link, self._link.metrics
        file = None if recipe.survey else self._machine.model_file
        trainers = await self._workers(recipe, app)
        try:
            with unfit_on_error():
                runner = await TaskRunner.open(trainers, link, metrics, clients[0].folder.constants)
            runner.isolation, runner.may_fit = options.isolation, options.fit
            runner.score_rival = partial(self._score_rival, recipe)
            for note in runner.notes:
                options.note(note)
            # It shares the runner's bundles, so that no weights are downloaded twice.
            out = file and ModelOut(
                file, recipe, runner.bundles, trainers, options.trained_only, options.fit
            )
            write = out.follow if out else None
            is_alone = len(clients) == 1  # Several clients fetch a model once, and share it.
            bundles = runner.bundles if is_alone else None
            self.drivers = drivers = [
                Driver(own, link, runner, metrics, self._patience_s, write, is_alone, bundles)
                for own in clients
            ]
            for driver in drivers:
                driver.turn = self.turn
            await before_joining()
            await together([driver.run() for driver in drivers], keep_beating(link, drivers))
        finally:
            self.drivers = []
            trainers.close()
            if file:
                file.stop_following(self._run.federation)
        if file and out and not out.was_offered:
            why = "the run had none for this device"
            log.warning("model not written", path=str(file.path), why=why)
        if file and out and out.failure and not options.stay:
            raise UserError(
                f"the final model was not written to {file.path}: {out.failure}; mend that, and "
                "start the client again while the server still answers"
            )

    async def _score_rival(
        self, own: Recipe, client: ClientState, rival: Rival, bundles: Arrays, stop: threading.Event
    ) -> RivalScore:
        """Scores another run's model, on the samples that this run's is scored on."""
        recipe = self._run._replace(settings=rival.settings).recipe()
        alike = "evaluation", "privacy", "training.class_weights", "training.label_smoothing"
        recipe = recipe.with_values({key: own.value_of(key) for key in alike})
        data = client.data if recipe.model == own.model else (await self.read(recipe))[0]
        name = client.caller.client
        folder = StateFolder(folder_of_run(client.folder.top, rival.federation), name)
        digest = folder.journal.applied.digest if folder.federation == rival.federation else ""

        def score(trainer: Worker) -> RivalScore:
            built = trainer.built()
            shared = {**built.constants, **unpacked(bundles, built.manifest.entries)}
            personal = dict(folder.blobs.open(digest)) if digest else {}
            job = Job(name, rival.version, shared, personal, data.train, data.test, stop)
            figures = figures_of(trainer.evaluate(job._replace(validation=data.validation)), recipe)
            return RivalScore(rival, figures, weights_digest(shared, built.manifest))

        trainers = await self._workers(recipe, self._code.app)
        try:
            return await trainers.use(score, "scoring the promoted model")
        finally:
            trainers.close()

    async def write_model(self, model: str, served: Served, applied_task: int) -> str | None:
        """Writes a model of this run, which has ended. Returns why it could not, or None."""
        run, recipe, file = self._run, self._run.recipe(), self._machine.model_file
        (client,) = self._machine.clients
        assert file
        folder, personal, data = StateFolder(folder_of_run(client.state, run.federation)), "", None
        options = self._options
        if recipe.personal:
            (data,) = await self.read(recipe)
            journal = folder.journal
            for kept in (journal.applied, journal.candidate):
                if kept and kept.task == applied_task and folder.federation == run.federation:
                    personal = kept.digest
        elif options.fit and recipe.may_fit_to_sites:
            with suppress(UserError):  # A device with no data for this run gets the shared model.
                (data,) = await self.read(recipe)
        trainers = await self._workers(recipe, self._code.app)
        try:
            built = await trainers.use(lambda trainer: trainer.built(), "building the model")
            cache = Blobs(client.state / DELIVERY)
            bundles = Bundles(self._link, built.manifest, built.constants, cache)
            out = ModelOut(file, recipe, bundles, trainers, options.trained_only, options.fit)
            caller = run._replace(federation=model).caller(client.name)
            recipient = Recipient(caller, folder, self.app_parts, data)
            await out.write(recipient, Deliver(served, personal, True), threading.Event())
            return out.failure
        finally:
            trainers.close()
