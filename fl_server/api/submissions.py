"""The one path of every result, be it moments, an upload or a score: admit, check, receive."""

import asyncio
import hashlib
from abc import ABC, abstractmethod
from collections.abc import AsyncIterator, Awaitable, Mapping
from contextlib import asynccontextmanager
from typing import NamedTuple, TypeVar

from fedkeel.errors import Reason, Refusal, invalid
from fedkeel.protocol import wire
from fedkeel.protocol.tasks import Kind, Score
from fedkeel.tensors.blobs import Staged
from fedkeel.v1 import federation_pb2 as pb
from fl_server.api import validation
from fl_server.api.privacy_validation import check_keys
from fl_server.api.score_validation import check_score
from fl_server.core.federation import Caller, Claim
from fl_server.core.records import WORKABLE, Task
from fl_server.driver import Driver

Result = TypeVar("Result")


class Checked(NamedTuple):
    """A result that has passed validation."""

    blob: Staged | None = None  # Its tensors, on the disk and not yet among the blobs.
    loss: float | None = 0.0
    length: float = 0.0  # Of an update's change.
    score: Score | None = None
    reported: Mapping[str, float] = {}  # By an app's own training loop.
    reply: str = ""  # As in `Task`.


class Submission(ABC):
    """A result that a client is handing in. An INVALID refusal from it ends its task."""

    claim: Claim

    async def transfer(self, task: Task) -> bool:
        """Takes in whatever of the result is still to come. Returns False if that broke off."""
        return True

    @abstractmethod
    async def check(self, task: Task) -> Checked:
        """Validates the whole result, and stages its blob if it has one."""


async def submit(driver: Driver, caller: Caller, submission: Submission) -> bool:
    """Returns True once the result is durable, now or from before; False if it broke off."""
    claim = submission.claim

    async def check_and_receive(task: Task) -> None:
        blob, loss, length, score, reported, reply = await submission.check(task)
        digest, staged = (blob.digest, [blob]) if blob else ("", [])
        await driver.step(
            lambda core: core.receive(caller, claim, digest, loss, length, score, reported, reply),
            staged,
        )

    task = await driver.step(lambda core: core.admit(caller, claim), routine=True)
    if task is None:  # It is a repeat, whose first answer was lost.
        return True
    async with ending_task_if_invalid(driver, caller, claim):
        if not await submission.transfer(task):
            return False
        await uninterrupted(check_and_receive(task))
    return True


@asynccontextmanager
async def ending_task_if_invalid(
    driver: Driver, caller: Caller, claim: Claim
) -> AsyncIterator[None]:
    try:
        yield
    except Refusal as refusal:
        if refusal.reason is Reason.INVALID:
            why = str(refusal)
            await driver.step(lambda core: core.refuse(caller, claim, why))
        raise


async def uninterrupted(work: Awaitable[Result]) -> Result:
    """Finishes `work` even if the call is cancelled, so that no file is left half handed over."""
    future = asyncio.ensure_future(work)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        await asyncio.wait([future])
        future.exception()  # Marks any error as seen, since no caller is left to be told.
        raise


def _check_not_masked(task: Task) -> None:
    if task.sum:
        raise invalid("this task is part of a masked sum, and takes no values in the clear")


class ReplySubmission(Submission):
    """A member's keys, sealed shares or revealed shares for a masked sum."""

    def __init__(self, driver: Driver, request: pb.SubmitReplyRequest) -> None:
        self._driver = driver
        self._reply = reply = wire.read_reply(request)
        self.claim = Claim(request.task, reply.kind, hashlib.sha256(reply.content).hexdigest())

    async def check(self, task: Task) -> Checked:
        if task.status in WORKABLE:  # Otherwise its sum may have ended, and it is not received.
            self._driver.core.check_reply(task, self._reply)
            if task.kind is Kind.KEYS:
                check_keys(self._reply.content)
        return Checked(reply=self._reply.content.hex())


class MomentsSubmission(Submission):
    """Moments that fit one message. Larger ones come as an upload."""

    def __init__(self, driver: Driver, request: pb.SubmitStatisticsRequest) -> None:
        self._driver = driver
        self._message = request.statistics
        # A repeat is known by the message's bytes, since it has no blob yet.
        fingerprint = hashlib.sha256(self._message.SerializeToString()).hexdigest()
        self.claim = Claim(request.task, Kind.STATISTICS, fingerprint)

    async def check(self, task: Task) -> Checked:
        _check_not_masked(task)
        manifest = self._driver.core.state.manifest
        assert manifest
        validation.check_count("layers", len(self._message.layers), len(manifest.layers))
        # A channel has three values of 8 bytes. The 32 allows for a layer's name and count.
        expected_values = sum(3 * channels + 32 for channels in manifest.layers.values())
        validation.check_count("values", self._message.ByteSize() // 8, expected_values)
        statistics = wire.read_statistics(self._message)
        validation.check_statistics(statistics, manifest, task.samples)
        return Checked(await asyncio.to_thread(self._driver.blobs.stage, statistics.to_arrays()))


class ScoreSubmission(Submission):
    """A client's score of a version. One with class counts comes as an upload."""

    def __init__(self, driver: Driver, request: pb.SubmitEvaluationRequest) -> None:
        self._needs_class_counts = bool(driver.core.config.evaluation.metrics)
        self._score = score = wire.read_score(request)
        fingerprint = repr((score.samples, score.loss, score.totals))
        if score.validation:
            fingerprint += repr(score.validation)
        self.claim = Claim(request.task, Kind.EVALUATION, fingerprint)

    async def check(self, task: Task) -> Checked:
        _check_not_masked(task)
        if self._needs_class_counts:
            raise invalid("evaluation.metrics needs class counts; upgrade Fedkeel on this device")
        check_score(self._score, task.samples)
        return Checked(score=self._score)
