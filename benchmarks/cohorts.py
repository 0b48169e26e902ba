"""The server's cost for each update, by cohort, with 1,000 devices under TLS on loopback.

python -m benchmarks.cohorts
"""

import json
import shutil
import tempfile
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import psutil

from benchmarks.rounds import scratch, start_devices, until
from fedkeel.protocol import clocks
from fl_server.identity.authority import Authority, _name


@contextmanager
def certified_fleet(devices):
    """Yields daemons whose folder has the devices' certificates, for their state to go in.

    That folder is in memory, since real devices do not share the server's disk.
    """
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory, scratch() as daemons:
        state, life = Path(memory, "server"), timedelta(days=1)
        Authority.create(state, life)
        authority, issued = Authority.open(state), {}
        for name in (f"c{number}" for number in range(devices)):
            subject = _name(name, authority.revocations.invite(name))
            issued[name] = authority._with_new_key(subject, clocks.now() + life)
        Path(memory, "credentials.json").write_text(json.dumps(issued))
        shutil.copytree(state, daemons.state)
        daemons.folder = Path(memory)
        yield daemons


def cost_of_an_update(cohort, devices=1000, updates=1000):
    """The server's CPU milliseconds for each update, with a 10 KB model and no training."""
    with certified_fleet(devices) as daemons:
        rules = {"clients": cohort, "roster": devices, "lease_s": 600}
        server = daemons.server(rounds=10**6, method={"rule": "fedavg"}, round=rules)
        host = start_devices(daemons, server.address, 0, devices, 0.01)
        process, marks = psutil.Process(server.popen.pid), []
        for number in (1, 1 + updates // cohort):
            until(server, f"round committed round={number} ", [host])
            marks.append((sum(process.cpu_times()[:2]), server.output.count("round committed")))
        (cpu_before, rounds_before), (cpu, rounds) = marks
        return 1e3 * (cpu - cpu_before) / (cohort * (rounds - rounds_before))


if __name__ == "__main__":
    for size in (10, 100, 1000):
        print(f"A cohort of {size}: {cost_of_an_update(size):.1f} ms an update", flush=True)
