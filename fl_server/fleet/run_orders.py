"""Lists, stops and deletes runs by their records, with or without a server."""

from contextlib import suppress
from pathlib import Path

from fedkeel.errors import UserError
from fedkeel.protocol import clocks
from fedkeel.v1 import admin_pb2 as pb
from fl_server.fleet import audit, origins
from fl_server.fleet.runs import RunRecord, Runs, State, write_record
from fl_server.fleet.stages import Stage
from fl_server.storage.ledger import Ledger

_MOST_CAUSE = 1000  # Characters.


def describe(record: RunRecord) -> pb.ListRunsResponse:
    row = pb.ListRunsResponse(
        name=record.name,
        state=record.state,
        cause=record.cause[:_MOST_CAUSE],
        origin=record.origin,
        submitted_by=record.submitted_by,
        submitted=record.submitted,
        started=record.started,
        ended=record.ended,
    )
    # Damage to one run must not hide the others. `fedkeel verify` reports it.
    with suppress(UserError):
        config = record.config()
        row.method, row.rounds = config.title, config.rounds
    with suppress(UserError), Ledger.reading(record.store) as ledger:
        row.round = max(ledger.run().version, 0) if ledger else 0
    return row


def to_stop(runs: Runs, name: str | None) -> RunRecord:
    """Returns the run that a stop is for: the named one, the running one, or else the newest."""
    records = runs.all()
    if name is None and records:
        record = next((run for run in records if run.state is State.RUNNING), records[-1])
    else:
        record = runs.find(name)
    if record.has_ended:
        raise UserError(f"run {record.name!r} has already ended: it is {record.state}")
    return record


def stop(state: Path, actor: audit.Actor, name: str | None, now: bool) -> str | None:
    """Ends a queued run or, with `now`, any. Returns None if it must first close its open round."""
    record = to_stop(Runs(state), name)
    if record.has_started and not now:
        return None
    audit.record(state, actor, "stop", record.name)
    stage, when = (
        (Stage.CUT_SHORT, "") if record.has_started else (Stage.CANCELLED, " before it started")
    )
    write_record(record.moved(stage, outcome=State.STOPPED, ended=clocks.now().timestamp()))
    return f"Stopped {record.name!r}{when}."


def to_delete(runs: Runs, name: str) -> RunRecord:
    """Returns the named run, unless it is still needed."""
    record = runs.find(name)
    if record.state is State.RUNNING:
        raise UserError(f"run {record.name!r} is running; stop it first")
    for other in runs.all():
        is_waiting = not other.has_ended and origins.is_pending(other)
        if is_waiting and origins.split(other.origin)[0] == record.name:
            raise UserError(
                f"run {other.name!r} is to start from {record.name!r}; delete that one first, "
                "or wait until it has started"
            )
    return record


def delete(state: Path, actor: audit.Actor, name: str) -> str:
    """Takes a run out of the list. `Runs.purge` then frees its space."""
    record = to_delete(runs := Runs(state), name)
    audit.record(state, actor, "delete", record.name)
    runs.delete(record)
    return f"Deleted {record.name!r}, with its history and models."
