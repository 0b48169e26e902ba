"""An idle device frees its memory by starting again, and so does one whose work hangs."""

import psutil
import pytest

from fl_lab.admin.connection import connect
from tests.fl_client.test_watchdog import HANGING
from tests.support.daemons import answer, history, wait_until
from tests.support.standing import Standing

APP = """
import sys, fedkeel, torch
print("app loaded", file=sys.stderr, flush=True)
app = fedkeel.App(loss=lambda output, target: torch.nn.functional.cross_entropy(output, target))
"""
RULES = {"clients": 1, "deterministic": True, "lease_s": 3}


def has_torch(client):
    return any("libtorch" in own.path for own in psutil.Process(client.popen.pid).memory_maps())


def asleep(client, times=1):
    wait_until(lambda: client.output.count("going to sleep") >= times and not has_torch(client))


def test_it_sleeps_in_a_paused_run_stays_online_and_wakes_for_its_task(
    daemons, device_data, tmp_path
):
    (tmp_path / "app.py").write_text(APP)
    flags = (
        "--app",
        tmp_path / "app.py",
        "--sleep-after=1",
        "--model-out",
        tmp_path / "m.safetensors",
    )
    server, fleet = daemons.server(rounds=10**6, round=RULES), connect(daemons.state)
    client = daemons.client(server.address, "a", device_data(["bag", "coat"], most=4), *flags)
    server.expect("round committed")
    started = len(server.output)  # A slow first build makes a device unavailable for a moment.
    fleet.pause()
    asleep(client)
    heard, loads = fleet.clients("a")[0]["last_seen"], client.output.count("app loaded")
    wait_until(lambda: fleet.clients("a")[0]["last_seen"] > heard)
    wait_until(lambda: fleet.clients("a")[0]["state"] == "online")
    assert (has_torch(client), client.output.count("app loaded")) == (False, loads)

    before = fleet.status()["round"]
    fleet.resume()
    server.expect(f"round committed round={before + 2} ")
    fleet.stop()
    client.finish()
    assert {row["attempts"] for row in history(daemons.state)} == {1}
    assert "unavailable" not in server.output[started:]


@pytest.mark.long
def test_it_sleeps_while_it_awaits_approval_and_between_runs(daemons, device_data, tmp_path):
    (tmp_path / "app.py").write_text(APP)
    standing = Standing(daemons)
    standing.start()
    flags = "--app", tmp_path / "app.py", "--sleep-after=1", "--stay", "--approve"
    client = daemons.client(standing.address, "a", device_data(["bag", "coat"], most=4), *flags)
    asleep(client)
    standing.submit("first", "round.clients=1", "rounds=1")
    asleep(client, 2)
    (tmp_path / "app.py").write_text(APP + "edited = True\n")
    answer("site", tmp_path / "a", "approve", "first")
    wait_until(lambda: client.output.count("app loaded") == 3)
    wait_until(lambda: "awaits approval" in answer("site", tmp_path / "a", "runs"))
    assert standing.run("first")["round"] == 0
    answer("site", tmp_path / "a", "approve", "first")
    standing.until("first", "finished")
    asleep(client, client.output.count("going to sleep") + 1)
    assert client.running


@pytest.mark.long
def test_a_task_that_hangs_ends_and_the_same_process_goes_on(daemons, device_data, tmp_path):
    once = f'    if not (mark := Path("{tmp_path}/hung")).exists():\n        mark.touch()\n    '
    app = HANGING.replace("    ThreadPoolExecutor()", once + "    ThreadPoolExecutor()")
    app = app.replace(
        "app =", "    return torch.nn.functional.cross_entropy(output, target)\napp ="
    )
    (tmp_path / "hang.py").write_text("from pathlib import Path\n" + app)
    server = daemons.server(rounds=1, round=RULES | {"deadline_s": 5})
    client = daemons.client(
        server.address, "a", device_data(["bag"]), "--app", tmp_path / "hang.py"
    )
    assert client.wait() == 0
    assert "starting again" in client.output
    assert len(history(daemons.state)) == 1
