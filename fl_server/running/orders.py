"""Carries out an operator's orders on a running server, and retires long-absent devices.

An order for the core is checked by the core, written to the audit log and the fleet's records, and
only then stored in the run's ledger.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path

import structlog

from fedkeel.errors import Reason, Refusal, UserError, invalid
from fedkeel.tensors.blobs import DamagedBlob
from fedkeel.v1 import admin_pb2 as pb
from fl_server.core.control import Control
from fl_server.core.federation import Federation
from fl_server.core.records import Standing
from fl_server.fleet import audit, directory, run_orders
from fl_server.fleet.audit import Actor
from fl_server.fleet.runs import FIRST, Runs
from fl_server.fleet.stages import MOVES, Stage
from fl_server.running.scheduler import Scheduler
from fl_server.running.slot import OpenRun, Slot

log = structlog.get_logger()

_LOOK_S = 1


class Orders:
    """Each order returns a sentence for the operator."""

    def __init__(self, state: Path, slot: Slot, scheduler: Scheduler) -> None:
        self._state = state
        self._slot = slot
        self._scheduler = scheduler
        self._runs = Runs(state)

    def standing_server(self) -> Scheduler:
        if self._scheduler.only:
            raise invalid("this server runs only its --config; restart it without that flag")
        return self._scheduler

    async def follow(self, actor: Actor, order: str, request: pb.ControlRequest) -> str:
        """`order` is the name of the request's command."""
        match order:
            case "pause":
                return await self._give(actor, order, Control.pause)
            case "resume":
                return await self._give(actor, order, Control.resume, stage=Stage.RUNNING)
            case "stop":
                now = request.order == pb.ORDER_STOP_NOW
                return await self._stop(actor, request.run or None, now)
            case "rollback":
                return await self._roll_back(actor, request.round)
            case "delete":
                return await self._delete(actor, request.run)
            case "block" | "unblock" | "forget":
                return await self._for_device(actor, order, request.client)
        raise invalid("that order is not known")

    # Orders for the run.

    def _running(self) -> OpenRun:
        last = self._scheduler.last
        if last is None or (last.has_ended and not self._scheduler.only):  # Its core says more.
            raise invalid("no run is running; `fedkeel runs` lists them")
        if self._slot.run is None:
            raise Refusal(Reason.BUSY, "the server is opening or closing a run; try again")
        return self._slot.run

    async def _give(
        self,
        actor: Actor,
        name: str,
        order: Callable[[Control], str],
        detail: str = "",
        stage: Stage | None = None,
    ) -> str:
        run, scheduler = self._running(), self._scheduler

        def event(core: Federation) -> str:
            outcome = order(core.control)
            audit.record(self._state, actor, name, f"{run.name} {detail}".strip())
            if scheduler.last and stage in MOVES[scheduler.last.stage]:
                scheduler.move(scheduler.last, stage)
            return outcome

        return await run.driver.step(event)

    async def _roll_back(self, actor: Actor, number: int) -> str:
        """Refuses a rollback to a damaged model, which would end the run."""
        driver = self._running().driver
        version = await driver.step(lambda core: core.control.earlier(number))
        try:
            for digest in version.essential:
                await asyncio.to_thread(driver.blobs.open, digest, recheck=True)
        except DamagedBlob:
            raise invalid(f"round {number}'s model is damaged or gone; choose another") from None
        return await self._give(
            actor, "rollback", lambda control: control.roll_back(number), f"to round {number}"
        )

    async def _stop(self, actor: Actor, name: str | None, now: bool) -> str:
        """Ends a run after its open round or, if it has none or with `now`, at once."""
        if now or not self._scheduler.only:
            scheduler = self.standing_server()
            awaits_roster = self._slot.run and not self._slot.run.driver.core.state.run.started
            if outcome := run_orders.stop(self._state, actor, name, now or bool(awaits_roster)):
                scheduler.refresh()
                return outcome
        elif name not in (None, FIRST):
            raise invalid(f"no run is called {name!r:.80}; this server has only {FIRST!r}")
        return await self._give(actor, "stop", Control.stop, stage=Stage.STOPPING)

    async def _delete(self, actor: Actor, name: str) -> str:
        scheduler = self.standing_server()
        record = run_orders.to_delete(self._runs, name)
        if record.stage in (Stage.COMPLETE, Stage.CUT_SHORT):
            raise Refusal(Reason.BUSY, "its devices are being told that it is over; try again")
        if record.stage is Stage.ANSWERING:
            scheduler.move(record, Stage.CLOSED)
        while self._slot.run and self._slot.run.name == record.name:
            await asyncio.sleep(0.02)
        outcome = run_orders.delete(self._state, actor, name)
        scheduler.refresh()
        await asyncio.to_thread(self._runs.purge)
        return outcome

    # Orders for a device.

    async def devices(self) -> list[pb.ListClientsResponse]:
        """Returns every device that the fleet knows."""
        if run := self._slot.run:
            view = run.view
            in_run = await run.driver.step(view.describe_all)
        else:
            in_run = []
            with suppress(UserError):  # The run may have failed because its ledger is damaged.
                in_run = await asyncio.to_thread(directory.stored_rows, self._state)
        rows = {row.name: row for row in in_run}
        for name, why in self._slot.presence.mismatches.why.items():
            row = rows.setdefault(name, pb.ListClientsResponse(name=name))
            row.state, row.why = Standing.UNFIT, why
        in_run = [*rows.values()]
        known, waiting = dict(self._slot.presence.devices.known), self._slot.waiting_devices()
        return await asyncio.to_thread(directory.listing, self._state, in_run, known, waiting)

    async def _for_device(self, actor: Actor, order: str, name: str) -> str:
        """Changes a device's record, and gives the order to the run too if one is running."""
        presence = self._slot.presence
        if name not in presence.devices.known:
            directory.pick(await self.devices(), name)

        def store() -> str:
            outcome = presence.devices.follow(actor, order, name)
            if presence.devices[name].retired:
                presence.mismatches.drop(name)
            return outcome

        def event(core: Federation) -> str:
            in_run: str = getattr(core.control, order)(name, enrolled=True)
            if order == "forget" and name in presence.devices.blocked:  # It is still, on return.
                core.control.block(name, enrolled=True)
            in_fleet = store()
            return in_fleet if order == "forget" else in_run

        run = self._slot.running  # If none is, the next is opened with the records as they are.
        return await run.driver.step(event) if run else store()

    async def watch_absences(self, forget_after_s: float | None) -> None:
        """Stores when devices were heard, and forgets the long-absent, until it is cancelled."""
        presence = self._slot.presence
        while True:
            await asyncio.sleep(_LOOK_S)
            for name in presence.absent(forget_after_s) if forget_after_s else ():
                with suppress(Refusal):  # The run needs it for now, so this is tried again.
                    await self._for_device(audit.SERVER, "forget", name)
                    log.info("client forgotten after a long absence", client=name)
            if presence.devices.is_stored and presence.is_save_due:
                presence.save()
