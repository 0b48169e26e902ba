"""The gRPC service: turns calls into events for the driver."""

import asyncio
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress

import structlog

from fedkeel.errors import Reason, Refusal, invalid
from fedkeel.process.command import one_line
from fedkeel.protocol import transport, wire
from fedkeel.protocol.pacing import Pacer
from fedkeel.protocol.tasks import APP_PARTS, Kind, PollAnswer
from fedkeel.protocol.vitals import Vitals
from fedkeel.tensors.blobs import DamagedBlob
from fedkeel.tensors.manifest import Manifest
from fedkeel.v1 import federation_pb2 as pb
from fedkeel.v1 import tensor_pb2
from fedkeel.v1.federation_pb2_grpc import FederationServiceServicer
from fl_server.api import privacy_validation, validation
from fl_server.api.authorisation import Authoriser, Context
from fl_server.api.downloads import Downloads
from fl_server.api.submissions import (
    MomentsSubmission,
    ReplySubmission,
    ScoreSubmission,
    ending_task_if_invalid,
    submit,
)
from fl_server.api.uploads import Uploads
from fl_server.core.federation import Claim, Federation
from fl_server.core.records import Excuse, Standing
from fl_server.core.training.exchange import Average, Part
from fl_server.driver import Driver
from fl_server.identity.revocations import Peer
from fl_server.monitoring.fleet_view import FleetView
from fl_server.monitoring.metrics import Metrics

log = structlog.get_logger()

OFFER_S = 30  # How long an upload may take to send its first message.
MAX_REASON = 300  # Characters that are kept of why a client's task failed, or why it stays away.


async def _wait_for_news(news: asyncio.Event, wait_s: float = transport.POLL_S) -> None:
    """Returns when there is news, or when a long poll must be answered anyway."""
    with suppress(TimeoutError):
        async with asyncio.timeout(wait_s):
            await news.wait()


def _plausible_vitals(message: pb.Vitals) -> Vitals:
    """Returns a client's vitals, with 0 in place of any value that is out of range."""
    values = [getattr(message, name) for name in Vitals._fields]
    return Vitals._make(value if 0 <= value <= validation.MAX_VALUE else 0 for value in values)


class Service(FederationServiceServicer):
    """The calls that clients make. federation.proto documents each."""

    def __init__(
        self, authoriser: Authoriser, driver: Driver, metrics: Metrics, view: FleetView
    ) -> None:
        self._view = view
        self._authoriser = authoriser
        self._driver = driver
        self._config = driver.core.config
        self._settings_digest = wire.settings_digest(self._config.recipe_json())
        self._retry_s = self._config.round.lease_s / 4
        self._metrics = metrics
        self._downloads = Downloads(driver.blobs)
        self._uploads = Uploads(driver, metrics)

    async def Describe(self, request: pb.DescribeRequest, context: Context) -> pb.DescribeResponse:
        async with self._authoriser.describing(context, request):
            return pb.DescribeResponse(
                federation=self._authoriser.federation,
                settings=self._config.recipe_json(),
                retry_s=self._retry_s,
                deadline_s=self._config.round.deadline_s,
                running=not self._driver.core.over,
            )

    async def Join(self, request: pb.JoinRequest, context: Context) -> pb.JoinResponse:
        async with self._authoriser.calling(context, request.caller) as caller:
            samples, test_samples = request.samples, request.test_samples
            validating = request.validation_samples
            validation.check_join(caller.client, samples, test_samples, validating)
            try:
                manifest = self._checked_manifest(request.manifest)
                stored_tasks = request.stored_tasks[:2]  # Its applied state, and a candidate.
                app_parts = request.app_parts[: len(APP_PARTS)]
                spend = privacy_validation.checked_spend(request.spend)

                def join(core: Federation) -> None:
                    core.join(
                        caller,
                        manifest,
                        samples,
                        test_samples,
                        stored_tasks,
                        app_parts,
                        validating,
                        request.fewest_in_sum,
                    )
                    core.report_spend(caller, spend)

                await self._driver.step(join)
            except Refusal as refusal:
                log.warning("join refused", client=caller.client, why=str(refusal))
                raise
        return pb.JoinResponse()

    def _checked_manifest(self, message: tensor_pb2.Manifest) -> Manifest:
        """Returns a joining client's manifest, fully checked if it could become the run's."""
        state = self._driver.core.state
        settled = state.manifest if state.run.version >= 0 else None
        most = len(settled.entries) if settled else validation.MAX_TENSORS
        validation.check_count("tensors", max(len(message.entries), len(message.layers)), most)
        validation.check_count("aliases", len(message.aliases), validation.MAX_TENSORS)
        validation.check_count("frozen tensors", len(message.built), most)
        manifest = wire.read_manifest(message)
        is_known = state.manifest and (manifest, manifest.built) == (
            state.manifest,
            state.manifest.built,
        )
        if not (settled or is_known):
            validation.check_manifest(manifest, self._config)
        return manifest

    async def Poll(self, request: pb.PollRequest, context: Context) -> pb.PollResponse:
        driver, wants_model = self._driver, request.HasField("served_version")
        async with self._authoriser.admitting(context, request.caller.client) as peer:
            caller = self._authoriser.caller(request.caller, peer)
            spend = privacy_validation.checked_spend(request.spend)

            def poll(core: Federation) -> tuple[PollAnswer, asyncio.Event]:
                """Takes the waker with the answer, so that no news falls between them."""
                core.report_spend(caller, spend)
                if request.HasField("vitals"):
                    self._note_vitals(caller.client, request.vitals, peer)
                return core.poll(caller, wants_model), driver.wakers.of(caller.client)

            poll_answer, news = await driver.step(poll, routine=True)
            has_verdict = poll_answer.undecided_task != request.undecided_task
            served = poll_answer.served
            has_model = served is not None and served.version != request.served_version
            if not (poll_answer.task or poll_answer.over or has_verdict or has_model):
                await _wait_for_news(news, self._poll_s(request.wait_s))
                poll_answer = await driver.step(lambda core: core.poll_answer(caller), routine=True)
        return self._poll_response(poll_answer)

    def _poll_s(self, asked_s: float) -> float:
        """Returns how long to hold a poll. The jitter spreads a fleet that came all at once."""
        if not asked_s > 0:
            return transport.POLL_S
        longest = min(asked_s, self._config.round.lease_s / 2, transport.LONGEST_POLL_S)
        return longest * random.uniform(0.6, 1)

    def _poll_response(self, poll_answer: PollAnswer) -> pb.PollResponse:
        message = wire.poll_answer_message(poll_answer)
        message.settings_digest, message.retry_s = self._settings_digest, self._retry_s
        return message

    def _note_vitals(self, client: str, vitals: pb.Vitals, peer: Peer | None) -> None:
        device = self._view.devices[client]
        device.vitals = _plausible_vitals(vitals)
        device.certificate_expiry = peer.certificate.not_valid_after_utc.timestamp() if peer else 0

    @asynccontextmanager
    async def _fetching(
        self, context: Context, given: pb.Caller, digest: str
    ) -> AsyncIterator[None]:
        """Admits a download, and goes on without its blob if that turns out to be damaged."""
        async with self._authoriser.calling(context, given) as caller:
            await self._driver.step(lambda core: core.check_fetch(caller, digest), routine=True)
            try:
                yield
            except DamagedBlob:
                # If the task has ended meanwhile, the blob was rightly deleted, and this refuses.
                await self._driver.step(lambda core: core.check_fetch(caller, digest))
                await self._driver.lose(digest)
                raise Refusal(Reason.UNKNOWN_DIGEST, "that bundle was lost; poll") from None

    async def FetchFirst(
        self, request: pb.FetchFirstRequest, context: Context
    ) -> pb.FetchFirstResponse:
        async with self._fetching(context, request.caller, request.digest):
            response, size = await self._downloads.first(request.digest)
        self._metrics.bytes.labels("sent").inc(size)
        return response

    async def Fetch(self, request: pb.FetchRequest, context: Context) -> None:  # type: ignore[override]
        async with self._fetching(context, request.caller, request.digest):
            await self._send(request, context)

    async def _send(self, request: pb.FetchRequest, context: Context) -> None:
        blob = await self._downloads.open(request.digest)
        if request.offset > blob.layout.size:
            raise invalid(f"the bundle has only {blob.layout.size} bytes")
        await context.write(pb.FetchResponse(bundle=wire.bundle_message(blob.layout, blob.digest)))
        size, pacer = blob.layout.size, Pacer(request.bytes_per_second)
        for offset, length in wire.chunk_spans(
            request.offset, size, request.retry, pacer.chunk_bytes
        ):
            await pacer.admit(min(length, size - offset))
            await context.write(await self._downloads.chunk(blob, offset, length))
            self._metrics.bytes.labels("sent").inc(min(length, size - offset))

    async def SubmitStatistics(
        self, request: pb.SubmitStatisticsRequest, context: Context
    ) -> pb.SubmitStatisticsResponse:
        async with self._authoriser.calling(context, request.caller) as caller:
            self._metrics.bytes.labels("received").inc(request.statistics.ByteSize())
            await submit(self._driver, caller, MomentsSubmission(self._driver, request))
            answer = await self._driver.step(lambda core: core.poll_answer(caller), routine=True)
        return pb.SubmitStatisticsResponse(
            next=self._poll_response(answer) if answer.task else None
        )

    async def SubmitUpdate(  # type: ignore[override]
        self, requests: AsyncIterator[pb.SubmitUpdateRequest], context: Context
    ) -> None:
        requests, authoriser = aiter(requests), self._authoriser
        async with authoriser.admitting(context):
            first = None
            with suppress(TimeoutError):
                async with asyncio.timeout(OFFER_S):
                    first = await anext(requests, None)
            if first is None or not first.HasField("offer"):
                raise invalid("an upload starts with an offer")
        async with authoriser.admitting(context, first.offer.caller.client) as peer:

            async def chunks() -> AsyncIterator[tensor_pb2.Chunk]:
                async for request in requests:
                    yield request.chunk
                authoriser.check_not_revoked(peer)

            caller = authoriser.caller(first.offer.caller, peer)
            await self._uploads.receive(caller, first.offer, chunks(), context.write)

    async def SubmitWhole(
        self, request: pb.SubmitWholeRequest, context: Context
    ) -> pb.SubmitWholeResponse:
        async with self._authoriser.calling(context, request.offer.caller) as caller:
            await self._uploads.receive_whole(caller, request.offer, request.data)
        return pb.SubmitWholeResponse()

    async def Exchange(self, request: pb.ExchangeRequest, context: Context) -> pb.ExchangeResponse:
        driver = self._driver
        async with self._authoriser.calling(context, request.caller) as caller:
            claim = Claim(request.task, Kind.TRAINING, "")
            async with ending_task_if_invalid(driver, caller, claim):
                values = validation.check_exchange(request.key, request.values)
            part = Part(request.step, request.key, values)

            def give(core: Federation) -> tuple[Average | None, asyncio.Event]:
                average = core.exchange(caller, request.task, part)
                return average, driver.wakers.of(caller.client, urgent=True)

            average, news = await driver.step(give)
            if average is None:
                await _wait_for_news(news)
                average, _ = await driver.step(give)
        if average is None:
            return pb.ExchangeResponse()
        return pb.ExchangeResponse(members=average.members, values=average.values.tolist())

    async def SubmitEvaluation(
        self, request: pb.SubmitEvaluationRequest, context: Context
    ) -> pb.SubmitEvaluationResponse:
        async with self._authoriser.calling(context, request.caller) as caller:
            await submit(self._driver, caller, ScoreSubmission(self._driver, request))
        return pb.SubmitEvaluationResponse()

    async def SubmitReply(
        self, request: pb.SubmitReplyRequest, context: Context
    ) -> pb.SubmitReplyResponse:
        async with self._authoriser.calling(context, request.caller) as caller:
            await submit(self._driver, caller, ReplySubmission(self._driver, request))
        return pb.SubmitReplyResponse()

    async def FailTask(self, request: pb.FailTaskRequest, context: Context) -> pb.FailTaskResponse:
        async with self._authoriser.calling(context, request.caller) as caller:
            why = request.reason[:MAX_REASON]
            self._downloads.check_again()  # The cause may be a blob that has gone bad since.
            await self._driver.step(lambda core: core.fail(caller, request.task, why))
        return pb.FailTaskResponse()

    async def Heartbeat(
        self, request: pb.HeartbeatRequest, context: Context
    ) -> pb.HeartbeatResponse:
        response = pb.HeartbeatResponse(interval_s=self._retry_s)
        if not request.pulses:
            return response
        async with self._authoriser.admitting(context, request.pulses[0].caller.client) as peer:
            expected = 1 if peer else len(self._driver.core.state.clients)
            validation.check_count("pulses", len(request.pulses), expected)
            pulses = [
                (self._authoriser.caller(pulse.caller, peer), pulse.task)
                for pulse in request.pulses
            ]

            def renew(core: Federation) -> None:
                for caller, task in pulses:
                    with suppress(Refusal):
                        is_wanted = core.heartbeat(caller, task)
                        if task and not is_wanted:
                            response.ended_tasks.append(task)
                        self._note_vitals(caller.client, request.vitals, peer)

            await self._driver.step(renew, routine=True)
        return response

    async def Leave(self, request: pb.LeaveRequest, context: Context) -> pb.LeaveResponse:
        async with self._authoriser.calling(context, request.caller) as caller:
            await self._driver.step(lambda core: core.leave(caller))
        return pb.LeaveResponse()

    async def Excuse(self, request: pb.ExcuseRequest, context: Context) -> pb.ExcuseResponse:
        async with self._authoriser.calling(context, request.caller) as caller:
            validation.check_join(caller.client, 0)
            standing = Standing.UNFIT if request.unfit else Standing.UNAVAILABLE
            excuse = Excuse(standing, one_line(request.reason[:MAX_REASON])[:MAX_REASON])
            is_news, over = await self._driver.step(
                lambda core: (core.excuse(caller, excuse), core.over), routine=True
            )
        if is_news and request.unfit:
            log.warning("client sits this run out", client=caller.client, why=excuse.why)
        elif is_news:
            log.info("client unavailable", client=caller.client, why=excuse.why)
        return pb.ExcuseResponse(
            over=over, settings_digest=self._settings_digest, retry_s=self._retry_s
        )
