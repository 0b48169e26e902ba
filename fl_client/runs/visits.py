"""Asks the server for news of the fleet, and keeps a copy of its log of trust."""

import asyncio
import random
import time
from collections.abc import Mapping
from pathlib import Path

import grpc
import structlog

from fedkeel.protocol import transport, trust_copy, wire
from fedkeel.v1 import federation_pb2 as pb
from fl_client.connection.link import CALL_S, Link, Stubs
from fl_client.model_out import ModelFile
from fl_client.state_folder import TRUST_COPY

log = structlog.get_logger()

_LONGEST_IDLE_S = 20  # Between calls to a server that does not let them wait.


class Visits:
    def __init__(self, link: Link, client: str, state: Path, model_file: ModelFile | None) -> None:
        self._link, self._client, self._model_file = link, client, model_file
        self._trust_path = state / TRUST_COPY
        self._trust = trust_copy.read(self._trust_path)
        self._last: pb.VisitResponse | None = None
        self._check_in_at = 0.0
        self._usual_s = 0.0  # Between check-ins. An early call is told only what is left.
        self._has_news = asyncio.Event()

    async def now(self, ledger: Mapping[str, pb.Spent], known: str = "") -> pb.VisitResponse:
        """Given the digest of an earlier answer, the server may wait for news."""
        link, file = self._link, self._model_file
        request = pb.VisitRequest(revision=wire.REVISION, client=self._client, ledger=ledger)

        async def attempt(stubs: Stubs) -> pb.VisitResponse:
            longest_s = min(max(transport.POLL_S, 2 * link.retry_s), transport.LONGEST_POLL_S)
            request.known, request.trust_digest = known, trust_copy.digest_of(self._trust)
            request.wait_s = 0 if link.has_trouble or not known else longest_s
            if file:
                request.model.CopyFrom(pb.HeldModel(**file.held()._asdict()))
            link.routine_bytes += request.ByteSize()
            try:
                return await stubs.federation.Visit(request, timeout=request.wait_s + CALL_S)
            except grpc.aio.AioRpcError as error:
                if error.code() is grpc.StatusCode.UNIMPLEMENTED:
                    # Every release has this call, and an older one refuses it for its revision.
                    asking = pb.DescribeRequest(revision=wire.REVISION, client=self._client)
                    await stubs.federation.Describe(asking, timeout=CALL_S)
                raise

        while (answer := await link.call(attempt, self._usual_s)).wants_trust and not request.trust:
            request.trust = self._trust
        if answer.trust:
            self._trust = answer.trust
            try:
                await asyncio.to_thread(trust_copy.store, self._trust_path, answer.trust)
            except OSError as error:
                log.warning("copy of the log of trust not stored", why=str(error))
        await link.keep_pace(answer.retry_s)
        before = self._last
        if answer.held_up and not (before and before.held_up):
            log.warning("waiting for the server", why=answer.held_up)
        elif not (answer.runs or answer.held_up) and (before is None or before.runs):
            log.info("waiting for the server", why="it has no run for this device")
        self._last, self._check_in_at = answer, time.monotonic() + answer.check_in_s
        self._usual_s = answer.check_in_s and max(answer.check_in_s, 0.9 * self._usual_s)
        if answer.check_in_s:
            await link.hang_up()
        self._has_news.set()
        self._has_news = asyncio.Event()
        return answer

    @property
    def checks_in(self) -> bool:
        return bool(self._last and self._last.check_in_s)

    async def news(self) -> None:
        """Returns once another task's visit has been answered."""
        await self._has_news.wait()

    async def seat(self) -> bool:
        """In a large fleet, waits for a seat in a run. Returns False if its runs end before that.

        Another task must be calling `next`.
        """
        while (news := self._last) and news.check_in_s:
            if not all(run.has_no_seat for run in news.runs):
                break
            if news.runs and not any(run.running for run in news.runs):
                return False
            await self.news()
        return True

    async def next(self, ledger: Mapping[str, pb.Spent]) -> pb.VisitResponse:
        """Returns when there is news, when the model file has changed, or after a while."""
        file, has_news = self._model_file, self._has_news
        visit = asyncio.create_task(self._in_due_course(ledger))
        answered = asyncio.create_task(has_news.wait())  # Perhaps for another task.
        waiting = visit, answered, *([asyncio.create_task(file.news())] if file else [])
        try:
            await asyncio.wait(waiting, return_when=asyncio.FIRST_COMPLETED)
        finally:
            for task in waiting:
                task.cancel()
        if visit.done():
            return visit.result()
        return self._last if self._last and has_news.is_set() else await self.now(ledger)

    async def _in_due_course(self, ledger: Mapping[str, pb.Spent]) -> pb.VisitResponse:
        known = self._last.digest if self._last else ""
        await asyncio.sleep(self._check_in_at - time.monotonic())
        began = time.monotonic()
        answer = await self.now(ledger, "" if self.checks_in else known)
        is_same = answer.digest == known and not (answer.trust or answer.check_in_s)
        if is_same and time.monotonic() - began < 0.05:
            self._check_in_at += random.uniform(0.5, 1) * min(self._link.retry_s, _LONGEST_IDLE_S)
        return answer
