"""A fleet in PostgreSQL and SeaweedFS on loopback: its rounds beside SQLite's, and a failover.

python -m benchmarks.stores
"""

import re
import shutil
import signal
import statistics
import sys
import time

from benchmarks.figures import ratios, shown
from benchmarks.rounds import WARM_UP, scratch, start_devices, until
from tests.support.daemons import free_address, history, wait_until
from tests.support.services import Postgres, Seaweed

CLIENTS, TURNS = 4, 3
# The model's megabytes, the seconds of training, and the rounds.
CASES = (0.6, 0, 40), (0.6, 0.5, 8), (45, 0, 3)


def round_s(place, megabytes, training_s, rounds):
    with scratch() as daemons:
        rules = {"clients": CLIENTS, "quorum": CLIENTS}
        server = daemons.server(
            *place, rounds=10**6, method={"norm": "bn", "rule": "fedavg"}, round=rules
        )
        work = 1, megabytes, training_s
        hosts = [start_devices(daemons, server.address, n, *work) for n in range(CLIENTS)]
        until(server, f"round committed round={WARM_UP + rounds} ", hosts)
        return statistics.median(row["seconds"] for row in history(daemons.state)[WARM_UP:])


def failover_s(place, how):
    """Seconds from a signal to the standby's first commit, in a masked run with default leases."""
    with scratch() as daemons:
        addresses, servers = (free_address(), free_address()), []
        settings = {"rounds": 10**6, "round": {"clients": 3}, "privacy": {"masking": True}}
        for name, address, ready in zip("ab", addresses, ("listening", "standing by"), strict=True):
            daemons.state = daemons.folder / f"server-{name}"
            servers.append(daemons.server(*place, listen=address, **settings))
            servers[-1].expect(ready)
        for name in "xyz":
            daemons.start(*FOLLOWER, ",".join(addresses), name, daemons.folder / name, "{}")
        until(servers[0], "round committed round=5 ")
        servers[0].popen.send_signal(how)
        began = time.monotonic()
        shutil.rmtree(daemons.folder / "server-a")
        wait_until(lambda: len(re.findall("round committed", servers[1].output)) > 1)
        return time.monotonic() - began


FOLLOWER = sys.executable, "-c", "from tests.support.toy_follower import main; main()"

if __name__ == "__main__":
    with Postgres() as postgres, Seaweed() as s3:

        def new():
            return "--database", postgres.new(), "--blobs", s3.new()

        for case in CASES if "failover" not in sys.argv else ():
            turns = [(round_s((), *case), round_s(new(), *case)) for _ in range(TURNS)]
            local, shared = zip(*turns, strict=True)
            print(f"{case[0]} MB, {case[1]} s of training: SQLite {shown(local, ' s')}, ", end="")
            print(f"PostgreSQL {shown(shared, ' s')}; {shown(ratios(shared, local))}", flush=True)
        for how in (signal.SIGKILL, signal.SIGSTOP):
            seconds = [failover_s(new(), how) for _ in range(TURNS if how == signal.SIGKILL else 1)]
            print(f"After {how.name}, rounds go on in {shown(seconds, ' s')}", flush=True)
