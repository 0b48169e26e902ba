"""Hours, the owner's command and bandwidth caps, each without a server."""

import asyncio
import re
import time
from datetime import UTC, datetime, timedelta
from zoneinfo import ZoneInfo

import psutil
import pytest

import fl_client
from fedkeel.errors import UserError
from fedkeel.protocol import wire
from fedkeel.protocol.pacing import Pacer
from fl_client.terms import availability, condition
from fl_client.terms.availability import Availability
from fl_client.terms.rates import parse_rate
from fl_client.terms.window import Window
from tests.support.daemons import wait_until
from tests.support.machine import pretend
from tests.support.paths import ROOT


@pytest.mark.parametrize(
    ("text", "noon", "hours"),
    [
        ("22:00-06:00", "2026-06-01", 8),
        ("22:00-06:00", "2026-03-28", 7),  # The clocks go forward in that night.
        ("22:00-06:00", "2026-10-24", 9),  # They go back.
        ("02:30-04:00", "2026-03-28", 1),  # It opens at a time that the clocks skip.
        ("9:30-11:00", "2026-06-01", 1.5),
        ("20:00-24:00", "2026-06-01", 4),
        ("00:00-24:00", "2026-06-01", 24),
    ],
)
def test_a_window_follows_the_local_clock(text, noon, hours):
    start = datetime.fromisoformat(f"{noon}T11:00").replace(tzinfo=UTC)
    minutes = (start + timedelta(minutes=n) for n in range(24 * 60))
    window, berlin = Window.parse(text), ZoneInfo("Europe/Berlin")
    assert sum(window.is_open(now.astimezone(berlin)) for now in minutes) == 60 * hours


def test_a_step_of_the_clock_is_noticed_and_the_command_runs_only_in_the_window(
    tmp_path, monkeypatch
):
    monkeypatch.setattr(availability, "LOOK_S", 0)
    times = iter(datetime(*day) for day in [(2026, 1, 1, 12)] * 3 + [(1970, 1, 1, 0)])
    terms = Availability("22:00-06:00", f"echo >> {tmp_path}/asked", lambda: next(times))

    async def wait():
        closed = await terms.objection()
        return closed.why, await terms.change_from(closed)

    assert asyncio.run(wait()) == ("it is outside its window, 22:00-06:00", None)
    assert (tmp_path / "asked").read_text() == "\n"


@pytest.mark.parametrize(
    ("command", "why", "is_fault"),
    [
        ("true | false", "exited with status 1", False),
        ("no-such-command-here", "was not found", True),
        ("/dev/null", "cannot be executed", True),
        ("kill -9 $$", "was ended by signal 9", True),
    ],
)
def test_a_command_that_fails_is_told_from_one_that_cannot_be_asked(command, why, is_fault):
    assert asyncio.run(condition.ask(command)) == (f"its --only-if command {why}", is_fault)


def test_a_hanging_command_is_killed_with_its_children(tmp_path, monkeypatch):
    monkeypatch.setattr(condition, "TIMEOUT_S", 1)
    objection = asyncio.run(condition.ask(f"sleep 600 & echo $! > {tmp_path}/pid; wait"))
    assert objection == ("its --only-if command did not finish within 1 s", True)

    def has_ended():
        try:
            return psutil.Process(int((tmp_path / "pid").read_text())).status() == "zombie"
        except psutil.NoSuchProcess:
            return True

    wait_until(has_ended, "the child's end", timeout=30)


@pytest.mark.parametrize(
    ("files", "system_zone", "tz", "refusal"),
    [
        ({".dockerenv": ""}, "UTC", "", "this container has no time zone"),
        ({".dockerenv": ""}, "CET", "", None),  # The host's /etc/localtime is mounted.
        ({".dockerenv": ""}, "UTC", "UTC", None),
        ({".dockerenv": ""}, "UTC", "Europe/Berlin", None),
        ({".dockerenv": ""}, "UTC", "CET-1CEST,M3.5.0,M10.5.0/3", None),
        ({}, "UTC", "", None),
        ({}, "UTC", "Europe/Munich", "does not know the zone 'Europe/Munich'"),
    ],
)
def test_a_window_is_never_read_in_utc_by_accident(
    files, system_zone, tz, refusal, monkeypatch, tmp_path
):
    pretend(monkeypatch, tmp_path, files)
    monkeypatch.setenv("TZ", tz)
    monkeypatch.setattr(time, "tzset", lambda: None)
    monkeypatch.setattr(time, "tzname", (system_zone, system_zone))
    assert Availability(only_if="true").command == "true"
    if refusal:
        with pytest.raises(UserError, match=refusal):
            Availability("22:00-06:00")
    else:
        assert asyncio.run(Availability("00:00-24:00").objection()) is None


@pytest.mark.parametrize(
    ("program", "script", "works"),
    [
        ("on_ac_power", "exit 0", True),
        ("on_ac_power", "exit 1", False),
        ("on_ac_power", "exit 255", True),  # It knows of no power supply, as on most desktops.
        ("on_ac_power", None, False),
        ("nmcli", "echo 'no (guessed)'; echo; echo unknown", True),
        ("nmcli", "echo no; echo; echo 'yes (guessed)'", False),
        ("nmcli", "exit 8", False),  # NetworkManager is not running.
        ("nmcli", None, False),
    ],
)
def test_the_manuals_conditions(program, script, works, monkeypatch, tmp_path):
    page = (ROOT / "docs" / "devices.md").read_text()
    (command,) = set(re.findall(f"--only-if '(.*?{program}.*?)'", page))
    if script:
        (tmp_path / program).write_text(f"#!/bin/sh\n{script}\n")
        (tmp_path / program).chmod(0o755)
    monkeypatch.setenv("PATH", str(tmp_path))
    objection = asyncio.run(condition.ask(command))
    assert (objection is None) == works
    assert bool(objection and objection.is_fault) == (script is None)


def test_rates_are_read_in_bytes_or_bits():
    texts = "1MB/s", "1.5 kB/s", "2MiB/s", "8Mbit/s"
    assert [parse_rate(text, "") for text in texts] == [10**6, 1500, 2 << 20, 10**6]


@pytest.mark.parametrize("rate", [1000, 50_000, 5 * 10**6])
def test_no_second_carries_much_more_than_the_cap_even_after_a_pause(rate):
    now, sent = [0.0], []

    async def sleep(seconds):
        now[0] += seconds

    async def transfer(pacer):
        for _, length in wire.chunk_spans(0, 10 * rate, False, pacer.chunk_bytes):
            await pacer.admit(length)
            sent.append((now[0], length))

    pacer = Pacer(rate, lambda: now[0], sleep)
    asyncio.run(transfer(pacer))
    assert now[0] == pytest.approx(10)
    now[0] += 1000
    asyncio.run(transfer(pacer))
    assert now[0] == pytest.approx(1020, abs=0.11)
    for start, _ in sent:
        assert sum(size for when, size in sent if start <= when < start + 0.999) <= 1.1 * rate


@pytest.mark.parametrize(
    ("argument", "message"),
    [
        ({"window": "22-6"}, "give two local times"),
        ({"window": "25:00-06:00"}, "give two local times"),
        ({"window": "06:00-06:00"}, "at the same time"),
        ({"only_if": " "}, "holds no command"),
        ({"max_upload": "1Mb/s"}, "--max-upload is '1Mb/s'; give a rate"),
        ({"max_download": "0MB/s"}, "--max-download is 0MB/s; give at least"),
        ({"model_out": "model.pt"}, "name a file such as model.safetensors"),
        ({"model_out": f"{__file__}/model.safetensors"}, "no folder that can be written to"),
    ],
)
def test_a_bad_argument_is_refused_before_anything_is_written(argument, message, tmp_path):
    with pytest.raises(UserError, match=message):
        fl_client.run(server="127.0.0.1:1", data=tmp_path, state=tmp_path / "s", **argument)
    assert not any(tmp_path.iterdir())
