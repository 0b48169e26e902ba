"""Where a process's clients get their tasks done: one model slot, and one thread to compute on."""

import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

import structlog
import torch

from fedkeel.blobs import DamagedBlob
from fedkeel.config import Recipe
from fedkeel.errors import Reason, Refusal
from fedkeel.moments import Statistics
from fedkeel.tasks import Assignment, Kind, Score
from fedkeel.tensors import Array, Arrays
from fedkeel.v1 import federation_pb2 as pb
from fl_client.core import Failure, Trained, Work
from fl_client.devices import configure
from fl_client.holdings import Holdings
from fl_client.link import Link
from fl_client.metrics import Metrics
from fl_client.outbox import Outbox
from fl_client.trainer import Diverged, Job, Stopped, Trainer
from fl_client.transfers import DamagedDownload, fetch

log = structlog.get_logger()

CACHED_BUNDLES = 4

Result = Trained | Statistics | Score | Failure | None


class Workshop:
    def __init__(
        self,
        recipe: Recipe,
        device: torch.device,
        threads: int | None,
        link: Link,
        metrics: Metrics,
    ) -> None:
        self._thread = ThreadPoolExecutor(
            1, initializer=configure, initargs=(recipe, device, threads)
        )
        self._trainer = self._thread.submit(Trainer, recipe, device).result()
        self.manifest = self._trainer.slot.manifest
        self._link = link
        self._metrics = metrics
        self._bundles: dict[str, dict[str, Array]] = {}
        self._fetching = asyncio.Lock()
        for kind in Kind:
            metrics.phase.labels(kind)

    def close(self) -> None:
        self._thread.shutdown(cancel_futures=True)

    async def do(self, holdings: Holdings, work: Work, stop: threading.Event) -> Result:
        shared: dict[str, Array] = {}
        try:
            for digest in work.task.bundles:
                shared |= await self._bundle(holdings.caller, digest)
        except DamagedDownload as error:
            return Failure(str(error))
        except Refusal as refusal:
            if refusal.reason is Reason.UNKNOWN_DIGEST:
                return None
            raise
        loop = asyncio.get_running_loop()
        return await loop.run_in_executor(self._thread, self._compute, holdings, work, shared, stop)

    async def _bundle(self, caller: pb.Caller, digest: str) -> Arrays:
        """Fetched once for all the process's clients."""
        async with self._fetching:
            bundle = self._bundles.pop(digest, None) or await fetch(self._link, caller, digest)
            self._bundles[digest] = bundle
            if len(self._bundles) > CACHED_BUNDLES:
                del self._bundles[next(iter(self._bundles))]
            return bundle

    def _compute(
        self, holdings: Holdings, work: Work, shared: Arrays, stop: threading.Event
    ) -> Result:
        kind, client = work.task.kind, holdings.caller.client
        try:
            personal = dict(holdings.outbox.blobs.open(work.personal)) if work.personal else {}
        except DamagedBlob as error:
            log.error("personal state lost; starting it afresh", client=client, why=str(error))
            personal = {}
        images = holdings.test if kind is Kind.EVALUATION else holdings.train
        if not images and kind is not Kind.INITIAL:
            return Failure(f"the client no longer holds data for {kind}")
        job = Job(client, work.task.version, shared, personal, images, stop)
        metrics = self._metrics
        try:
            with (
                metrics.phase.labels(kind).track_inprogress(),
                metrics.phase_seconds.labels(kind).time(),
            ):
                return self._perform(work.task, job, holdings.outbox)
        except Stopped:
            return None
        except Diverged as error:
            return Failure(str(error))
        except OSError:
            raise  # The disk has failed, and the next task would fare no better.
        except Exception as error:
            log.exception("task crashed", client=client, kind=str(kind))
            return Failure(f"{type(error).__name__}: {error}")

    def _perform(self, task: Assignment, job: Job, outbox: Outbox) -> Result:
        metrics, trainer = self._metrics, self._trainer
        match task.kind:
            case Kind.INITIAL:
                return Trained(outbox.put(trainer.slot.first_weights()), "", 0.0)
            case Kind.STATISTICS:
                statistics = trainer.measure(job)
                metrics.samples.labels(task.kind).inc(statistics.samples)
                return statistics
            case Kind.TRAINING:
                update, personal, loss, samples = trainer.train(job)
                metrics.samples.labels(task.kind).inc(samples)
                metrics.round.set(task.version + 1)
                metrics.loss.set(loss)
                number = task.version + 1
                log.info(
                    "trained", client=job.client, round=number, samples=samples, loss=round(loss, 4)
                )
                return Trained(outbox.put(update), outbox.put(personal), loss)
            case Kind.EVALUATION:
                score = trainer.evaluate(job)
                accuracy = score.correct / score.samples
                metrics.samples.labels(task.kind).inc(score.samples)
                metrics.accuracy.set(accuracy)
                log.info(
                    "evaluated", client=job.client, round=task.version, accuracy=round(accuracy, 4)
                )
                return score
