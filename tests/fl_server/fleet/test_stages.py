"""A run's stages, and those of the records that the last release wrote."""

import json

import pytest

from fedkeel.errors import UserError
from fl_server.fleet.runs import RECORD, RunRecord, read_record, write_record
from fl_server.fleet.stages import Stage

FLAGS = ("has_started", "stop_ordered", "answers", "told", "deleted")


@pytest.mark.parametrize(
    ("state", "flags", "stage"),
    [
        ("queued", "", Stage.QUEUED),
        ("stopped", "", Stage.CANCELLED),
        ("running", "has_started", Stage.RUNNING),
        ("running", "has_started stop_ordered", Stage.STOPPING),
        ("stopped", "has_started stop_ordered answers", Stage.COMPLETE),
        ("finished", "has_started answers told", Stage.ANSWERING),
        ("finished", "has_started told", Stage.CLOSED),
        ("failed", "has_started", Stage.CUT_SHORT),
        ("failed", "has_started told", Stage.CLOSED),
        ("finished", "has_started answers deleted", Stage.DELETED),
    ],
)
def test_a_record_of_format_1_keeps_its_state(tmp_path, state, flags, stage):
    stored = {"format": 1, "name": "old", "settings": {}, "state": state}
    (tmp_path / RECORD).write_text(json.dumps(stored | {flag: flag in flags for flag in FLAGS}))
    write_record(read_record(tmp_path))
    record = read_record(tmp_path)
    assert (record.state, record.stage) == (state, stage)


def test_a_record_with_no_stage_is_not_queued_again(tmp_path):
    (tmp_path / RECORD).write_text(json.dumps({"format": 2, "name": "a", "settings": {}}))
    with pytest.raises(UserError, match="is damaged"):
        read_record(tmp_path)


def test_a_move_outside_the_table_is_not_made(tmp_path):
    with pytest.raises(AssertionError, match="from closed to running"):
        RunRecord(tmp_path, "a", {}, Stage.CLOSED).moved(Stage.RUNNING)
