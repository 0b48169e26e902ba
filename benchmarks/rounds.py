"""Rounds with no training, beside Flower's; and the server's peak memory.

python -m benchmarks.rounds FLOWER_PYTHON    # the comparison
python -m benchmarks.rounds                  # more clients, more rounds, a 1 GB model, a flood
"""

import itertools
import os
import re
import statistics
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import grpc

from benchmarks.figures import peak_mb, ratios, shown
from benchmarks.floor import floor
from fedkeel.v1 import federation_pb2 as pb
from tests.support.daemons import Daemons, free_address, history
from tests.support.raw import Raw

WARM_UP = 2  # Rounds.


@contextmanager
def scratch():
    with tempfile.TemporaryDirectory() as folder, closing(Daemons(*[Path(folder)] * 2)) as daemons:
        yield daemons


def until(server, pattern, others=()):
    """Looks seldom, so as to leave the cores to what is measured. No process may end meanwhile."""
    deadline = time.monotonic() + 900
    while not re.search(pattern, server.output):
        for process in (server, *others):
            assert process.running, process.output[-2000:]
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.25)
    return peak_mb(server.popen.pid)


def start_devices(daemons, address, first, count, megabytes, seconds=0):
    words = address, daemons.folder, first, count, megabytes, seconds
    return daemons.start(sys.executable, "-m", "benchmarks.devices", *words)


def fedkeel(clients, megabytes, rounds, masking=False, rule="fedavg"):
    """Seconds for each round, and the server's peak megabytes."""
    with scratch() as daemons:
        rules = {"clients": clients, "quorum": clients}
        method = {"norm": "bn", "rule": rule}
        settings = {"method": method, "round": rules, "privacy": {"masking": masking}}
        server = daemons.server(rounds=10**6, **settings)
        hosts = [start_devices(daemons, server.address, n, 1, megabytes) for n in range(clients)]
        peak = until(server, f"round committed round={WARM_UP + rounds} ", hosts)
        # A round opens the moment that the last one commits, so these leave no time out.
        return [row["seconds"] for row in history(daemons.state)[WARM_UP:][:rounds]], peak


def flower(python, clients, megabytes, rounds):
    os.environ["FLWR_TELEMETRY_ENABLED"] = "0"
    with scratch() as daemons:
        script, address = Path(__file__).with_name("flower.py"), free_address()
        server = daemons.start(python, script, "server", address, clients, megabytes, 10**6)
        until(server, "committed 0 ")
        for _ in range(clients):
            daemons.start(python, script, "client", address)
        peak = until(server, f"committed {WARM_UP + rounds} ")
        times = [float(at) for at in re.findall(r"committed \d+ at (\S+)\n", server.output)]
        return [b - a for a, b in itertools.pairwise(times[WARM_UP:])][:rounds], peak


def compare(python, clients, megabytes, rounds, count):
    work = clients, megabytes, rounds
    sides = {
        "flower": lambda: flower(python, *work),
        "fedkeel": lambda: fedkeel(*work),
        "fedkeel, masked": lambda: fedkeel(*work, masking=True),
        "the floor": lambda: (floor(clients, megabytes, WARM_UP + rounds)[WARM_UP:], 0),
    }
    turns, flowers = [[side() for side in sides.values()] for _ in range(count)], None
    print(f"{megabytes} MB, {clients} clients")
    for name, runs in zip(sides, zip(*turns, strict=True), strict=True):
        seconds, peaks = zip(*runs, strict=True)
        medians = [*map(statistics.median, seconds)]
        flowers = flowers or medians
        print(f"  {name}: {shown(medians, ' s')}; peak {max(peaks):.0f} MB; ", end="")
        print(f"times faster than Flower: {shown(ratios(flowers, medians))}", flush=True)


def flood():
    with scratch() as daemons:
        server = daemons.server(method={"norm": "gn"})
        client = Raw(server.address, "c", "gn").join()
        request = pb.FailTaskRequest(caller=client.caller, reason="x" * (64 << 10))
        for _ in range(20):
            calls = [client.stub.FailTask.future(request, timeout=30) for _ in range(1000)]
            refused = sum(call.code() is not grpc.StatusCode.OK for call in calls)
        peak = peak_mb(server.popen.pid)
        print(f"20 floods of 1,000 calls: {refused} refused in the last; peak {peak:.0f} MB")


if __name__ == "__main__":
    if sys.argv[1:]:
        for case in ((4, 0.6, 50, 5), (4, 45, 6, 3)):
            compare(sys.argv[1], *case)
    else:
        cases = [(*own, "fedavg") for own in ((4, 45, 3), (4, 45, 30), (32, 45, 3), (2, 1000, 2))]
        for *case, rule in [*cases, (4, 45, 6, "muon")]:
            seconds, peak = fedkeel(*case, rule=rule)
            print(
                "{} clients, {} MB, {} rounds, {}:".format(*case, rule),
                f"{shown(seconds, ' s')}; peak {peak:.0f} MB",
                flush=True,
            )
        flood()
