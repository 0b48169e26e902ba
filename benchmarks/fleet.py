"""One server with a large fleet under TLS, each device on a connection of its own, on loopback.

python -m benchmarks.fleet [DEVICES] [haproxy]    # 10,000 by default
python -m benchmarks.fleet cohorts                # the server's cost for each update, by cohort

Rounds are of 100, under HBN, with a 0.6 MB model and 5 to 15 s of idle "training". The server is
scraped every 15 s, and at the end it is killed and started again. Linux only.
"""

import json
import re
import shutil
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import timedelta
from pathlib import Path

import grpc
import psutil

from benchmarks.devices import manifest_of
from benchmarks.figures import peak_mb, shown
from benchmarks.rounds import scratch, start_devices, until
from fedkeel.protocol import clocks
from fedkeel.protocol.credentials import SERVER_NAME
from fl_server.identity.authority import Authority, _name
from tests.support.daemons import free_address, history, wait_until
from tests.support.paths import ROOT
from tests.support.raw import Raw

MEGABYTES, TRAINING_S, COHORT, LEASE_S = 0.6, 10, 100, 300
WATCH_S, SCRAPE_S, AWAY_S = 75, 15, 5


@contextmanager
def certified_fleet(devices):
    """Yields daemons, and a folder with the devices' certificates for their state to go in.

    That folder is in memory, since real devices do not share the server's disk.
    """
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory, scratch() as daemons:
        state, life = Path(memory, "server"), timedelta(days=1)
        Authority.create(state, life)
        authority, issued = Authority.open(state), {}
        for name in ("probe", *(f"c{number}" for number in range(devices))):
            subject = _name(name, authority.revocations.invite(name))
            issued[name] = authority._with_new_key(subject, clocks.now() + life)
        Path(memory, "credentials.json").write_text(json.dumps(issued))
        shutil.copytree(state, daemons.state)
        daemons.folder = Path(memory)
        yield daemons, issued["probe"]


def behind_haproxy(daemons, server, devices):
    """Starts the configuration that is shipped, and returns its address."""
    address, config = free_address(), ROOT / "deploy" / "haproxy" / "haproxy.cfg"
    places = f"FLEET_LISTEN={address}", f"FLEET_SERVER={server}"
    daemons.start("env", *places, f"FLEET_CONNECTIONS={devices + 1000}", "haproxy", "-f", config)
    return address


def probe_of(address, credentials):
    authority, certificate, key = (text.encode() for text in credentials)
    options = [("grpc.default_authority", SERVER_NAME), ("grpc.enable_http_proxy", 0)]
    tls = grpc.ssl_channel_credentials(authority, key, certificate)
    probe = Raw(address, "probe", channel=grpc.secure_channel(address, tls, options))
    return probe.join(samples=0, manifest=manifest_of(MEGABYTES, "hbn"))


def watch(server, probe):
    """Milliseconds for polls that are answered at once, and the share of a core in use.

    A poll is due every 0.1 s, and is timed from then, so that a stall counts as often as it should.
    """
    process, began, latencies = psutil.Process(server.popen.pid), time.monotonic(), []
    process.cpu_percent()
    with ThreadPoolExecutor(1) as prometheus:
        for step in range(10 * WATCH_S):
            if step % (10 * SCRAPE_S) == 0:
                prometheus.submit(lambda: server.metrics)
            due = began + step / 10
            time.sleep(max(due - time.monotonic(), 0))
            probe.poll(undecided=10**9)
            latencies.append(1e3 * (time.monotonic() - due))
    probe.leave()
    return sorted(latencies), process.cpu_percent()


def come_back(server, hosts):
    """Seconds from the server's new start until it has answered every device."""

    def all_answered_since():
        time.sleep(0.5)
        return min(float(re.findall(r"all answered since (\S+)\n", h.output)[-1]) for h in hosts)

    server.kill()
    time.sleep(AWAY_S)
    began = time.monotonic()
    server.start()
    wait_until(lambda: all_answered_since() > began, "the fleet to come back", 120)
    return time.monotonic() - began


def measure(devices, haproxy):
    with certified_fleet(devices) as (daemons, probes_credentials):
        rules = {"clients": COHORT, "roster": devices - 1, "lease_s": LEASE_S}
        flags = {"listen": free_address(), "rounds": 10**6, "round": rules}
        server, half = daemons.server("--metrics=127.0.0.1:0", **flags), devices // 2
        # One HAProxy for each half, since each needs two open files for a device.
        addresses = [
            behind_haproxy(daemons, server.address, half) if haproxy else server.address
            for _ in range(2)
        ]
        parts = (0, half), (half, devices - half - 1)  # The last place is the probe's.
        hosts = [
            start_devices(daemons, address, first, count, MEGABYTES, TRAINING_S)
            for address, (first, count) in zip(addresses, parts, strict=True)
        ]
        until(server, "round committed round=1 ", hosts)
        latencies, cpu = watch(server, probe_of(addresses[0], probes_credentials))
        seconds = [row["seconds"] for row in history(daemons.state)[1:]]
        print(
            f"{devices} devices{' behind HAProxy' * haproxy}: a round takes {shown(seconds, ' s')}"
        )
        worst = latencies[len(latencies) * 99 // 100]
        print(f"  poll {shown(latencies, ' ms')}, 99th percentile {worst:.0f} ms")
        process = psutil.Process(server.popen.pid)
        print(f"  server: {cpu:.0f}% of a core, peak {peak_mb(process.pid):.0f} MB, ", end="")
        print(f"{process.num_fds()} open files", flush=True)
        seconds = come_back(server, hosts)
        cpu_s = sum(psutil.Process(server.popen.pid).cpu_times()[:2])
        peak = until(server, "round committed", hosts)
        refused = sum(n for key, n in server.metrics.items() if key[0] == "fedkeel_refusals_total")
        print(f"  restart: all back in {seconds:.0f} s, for {cpu_s:.0f} s of the server's CPU")
        print(f"  since then: peak {peak:.0f} MB, {refused:.0f} refusals")


def cost_of_an_update(cohort, devices=1000, updates=1000):
    """The server's CPU milliseconds for each update, with a 10 KB model and no training."""
    with certified_fleet(devices) as (daemons, _):
        rules = {"clients": cohort, "roster": devices, "lease_s": 600}
        server = daemons.server(rounds=10**6, round=rules)
        host = start_devices(daemons, server.address, 0, devices, 0.01)
        process, marks = psutil.Process(server.popen.pid), []
        for number in (1, 1 + updates // cohort):
            until(server, f"round committed round={number} ", [host])
            marks.append((sum(process.cpu_times()[:2]), server.output.count("round committed")))
        (cpu_before, rounds_before), (cpu, rounds) = marks
        return 1e3 * (cpu - cpu_before) / (cohort * (rounds - rounds_before))


if __name__ == "__main__":
    if sys.argv[1:] == ["cohorts"]:
        for size in (10, 100, 1000):
            print(f"A cohort of {size}: {cost_of_an_update(size):.1f} ms an update", flush=True)
    else:
        measure(int((sys.argv[1:] or [10_000])[0]), "haproxy" in sys.argv)
