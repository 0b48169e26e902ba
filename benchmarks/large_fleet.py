"""One standing server with very many enrolled devices, under TLS and masking, on loopback.

python -m benchmarks.large_fleet [DEVICES] [SECONDS]    # 100,000, until all have checked in

Rounds are of 100, under HBN. The server is scraped every 15 s, and is then killed and started
again. Linux only.
"""

import json
import re
import statistics
import sys
import tempfile
import time
from datetime import timedelta
from pathlib import Path

import psutil

from benchmarks.figures import peak_mb, shown
from benchmarks.rounds import scratch, until
from fedkeel.process.command import interrupt_on_signals
from fedkeel.protocol import clocks
from fl_server.fleet.devices import DeviceRecords
from fl_server.fleet.directory import index_all
from fl_server.identity.authority import SPENT, Authority, _name
from fl_server.running.presence import CHECK_INS_A_SECOND
from tests.support.daemons import succeeds, write_config
from tests.support.standing import Standing

COHORT, SCRAPE_S, RESTARTS = 100, 15, 3


def enrol(state, folder, devices):
    """Writes what a shared invitation leaves once all of them have used it."""
    authority, issued, life = Authority.open(state), {}, timedelta(days=1)
    (state / SPENT).mkdir(exist_ok=True)
    for number in range(devices):
        own = authority._with_new_key(_name(name := f"c{number}", 0), clocks.now() + life)
        (state / SPENT / f"1-{number:x}.pem").write_text(own.certificate)
        issued |= {"": own.authority, name: own[1:]}
    (folder / "credentials.json").write_text(json.dumps(issued))
    index_all(DeviceRecords(state))


def timed(work):
    began = time.monotonic()
    work()
    return time.monotonic() - began


def measure(devices=100_000, watch_s=None):
    # The devices' folders are in memory, since real ones do not share the server's disk.
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory, scratch() as daemons:
        standing, spread_s = Standing(daemons, tls=True), devices // CHECK_INS_A_SECOND
        enrol(standing.state, Path(memory), devices)
        server, fleet = standing.start("--metrics=127.0.0.1:0"), standing.fleet
        settings = {"round": {"clients": COHORT}, "privacy": {"masking": True}}
        settings["method"] = {"rule": "fedavg"}
        fleet.submit(write_config(standing.file, rounds=10**6, **settings), "large")
        words = standing.address, memory, 0, devices, spread_s
        crowd = daemons.start(sys.executable, "-m", "benchmarks.crowd", *words)
        until(server, "round committed round=1 ", [crowd])
        process, began, answers = psutil.Process(server.popen.pid), time.monotonic(), {}
        process.cpu_percent()
        while time.monotonic() - began < (watch_s or spread_s):
            time.sleep(SCRAPE_S)
            assert crowd.running, crowd.output[-2000:]
            assert server.running, server.output[-2000:]
            for name, ask in {
                "/metrics": lambda: server.metrics,
                "status": fleet.status,
                "a page of 1,000 clients": lambda: fleet.clients(limit=1000),
                "a search": lambda: fleet.clients(match=f"c{devices - 1}"),
            }.items():
                answers.setdefault(name, []).append(timed(ask))
        cpu, peak = process.cpu_percent(), peak_mb(process.pid)
        for name in ("status", "clients"):
            times = [timed(lambda name=name: succeeds(name, standing.state)) for _ in range(3)]
            answers[f"`fedkeel {name}`, with its start"] = times
        rounds = fleet.history()[1:]
        print(
            f"{devices} devices;", re.findall(r"heard \d+ calls \d+ failed \d+", crowd.output)[-1]
        )
        print(f"  {len(rounds)} rounds, of {shown([row['seconds'] for row in rounds], ' s')}")
        print(
            f"  updates in a round: {statistics.mean(len(row['staleness']) for row in rounds):.1f}"
        )
        print(f"  server: {cpu:.0f}% of a core, peak {peak:.0f} MB, {process.num_fds()} open files")
        for name, times in answers.items():
            print(f"  {name}: {shown(times, ' s')}, at most {max(times):.2f} s", flush=True)
        for _ in range(RESTARTS):
            time.sleep(5)
            server.kill()
            began = time.monotonic()
            server.start(), until(server, "listening", [crowd])
            listening_s = time.monotonic() - began
            while not any(
                key[0] == "fedkeel_task_duration_seconds_count" for key in server.metrics
            ):
                time.sleep(0.25)
            working_s = time.monotonic() - began
            until(server, "round committed", [crowd])
            print(f"  restart: listens in {listening_s:.1f} s, ", end="")
            print(f"has a result in {working_s:.1f} s, ", end="")
            print(f"commits in {time.monotonic() - began:.1f} s", flush=True)


if __name__ == "__main__":
    interrupt_on_signals()
    measure(*map(int, sys.argv[1:]))
