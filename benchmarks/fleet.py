"""One server with 100 and with 1,000 clients, each on connections of its own, on loopback.

python -m benchmarks.fleet

A tenth of the fleet is in each round, with a 0.6 MB model and 5 s of idle "training". Then the
server is killed and started again.
"""

import time

import psutil

from benchmarks.devices import manifest_of
from benchmarks.figures import peak_mb, shown
from benchmarks.rounds import scratch, start_devices, until
from tests.support.daemons import free_address, history
from tests.support.raw import Raw

MEGABYTES, TRAINING_S, WATCH_S, AWAY_S = 0.6, 5, 25, 5


def watch(server):
    """Milliseconds for polls that are answered at once, and the share of a core in use."""
    probe = Raw(server.address, "probe").join(samples=0, manifest=manifest_of(MEGABYTES))
    process, began, latencies = psutil.Process(server.popen.pid), time.monotonic(), []
    process.cpu_percent()
    while (asked := time.monotonic()) < began + WATCH_S:
        probe.poll(undecided=10**9)
        latencies.append(1e3 * (time.monotonic() - asked))
        time.sleep(0.1)
    probe.leave()
    return sorted(latencies), process.cpu_percent()


def come_back(server, clients):
    """Seconds until all have both their connections again, and the most that opened in a second."""
    process, began, counts = psutil.Process(server.popen.pid), time.monotonic(), [0]
    while counts[-1] < 2 * clients:
        assert len(counts) < 240, "the fleet did not come back"
        time.sleep(0.25)
        counts.append(sum(c.status == psutil.CONN_ESTABLISHED for c in process.net_connections()))
    burst = max(count - counts[max(at - 4, 0)] for at, count in enumerate(counts))
    return time.monotonic() - began, burst


def measure(clients):
    with scratch() as daemons:
        rules = {"clients": clients // 10, "roster": clients}
        server = daemons.server(
            "--metrics=127.0.0.1:0",
            listen=free_address(),
            rounds=10**6,
            method={"norm": "bn"},
            round=rules,
        )
        for first in (0, clients // 2):
            start_devices(daemons, server.address, first, clients // 2, MEGABYTES, TRAINING_S)
        until(server, "round committed round=1 ")
        latencies, cpu = watch(server)
        rows = history(daemons.state)[1:]
        print(f"{clients} clients: a round takes {shown([row['seconds'] for row in rows], ' s')}")
        worst = latencies[len(latencies) * 99 // 100]
        print(f"  poll {shown(latencies, ' ms')}, 99th percentile {worst:.0f} ms")
        print(f"  server: {cpu:.0f}% of a core, peak {peak_mb(server.popen.pid):.0f} MB")
        server.kill()
        time.sleep(AWAY_S)
        server.start()
        server.expect("listening")
        seconds, burst = come_back(server, clients)
        until(server, "round committed")
        refused = sum(n for key, n in server.metrics.items() if key[0] == "fedkeel_refusals_total")
        print(
            f"  restart: all back in {seconds:.1f} s, at most {burst} connections a second, ",
            end="",
        )
        print(f"{refused:.0f} calls refused", flush=True)


if __name__ == "__main__":
    measure(100)
    measure(1000)
