"""A whole masked round on links of 10 Mbit/s with a round trip of 100 ms, beside Flower's SecAgg+.

python -m benchmarks.slow_link FLOWER_PYTHON [MEGABYTES]...

Each device has a link of its own: a relay that delays and paces what it passes on, in both ways.
Nothing is trained. Flower is deployed as its guides say, with a SuperLink and SuperNodes.
"""

import asyncio
import itertools
import os
import re
import shutil
import statistics
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path

import psutil
import tomli_w

from benchmarks.rounds import scratch, start_devices, until
from fedkeel.process.address import Address
from tests.support.daemons import free_address, history

CLIENTS, ROUNDS, BYTES_A_SECOND, ONE_WAY_S = 4, 3, 10e6 / 8, 0.05
QUIET = "FLWR_TELEMETRY_ENABLED=0", "FLWR_DISABLE_UPDATE_CHECK=1"


def _write_unless_closed(writer, data):
    if not writer.is_closing():
        writer.write(data)


class Link:
    def __init__(self, server):
        self.server, self.address = Address.parse(server, "the server"), free_address()
        self._free_at = {"up": 0, "down": 0}  # All of a device's connections share its link.
        threading.Thread(target=asyncio.run, args=[self._listen()], daemon=True).start()

    async def _listen(self):
        listener = await asyncio.start_server(self._serve, *Address.parse(self.address, "a link"))
        await listener.serve_forever()

    async def _carry(self, reader, writer, way):
        loop = asyncio.get_running_loop()
        with suppress(OSError):
            while data := await reader.read(1 << 14):
                sent = max(self._free_at[way], loop.time()) + len(data) / BYTES_A_SECOND
                self._free_at[way] = sent
                loop.call_at(sent + ONE_WAY_S, _write_unless_closed, writer, data)
                await asyncio.sleep(sent - loop.time() - ONE_WAY_S)  # So much may be queued.
        loop.call_at(max(self._free_at[way], loop.time()) + ONE_WAY_S + 0.001, writer.close)

    async def _serve(self, reader, writer):
        with suppress(OSError):
            far_reader, far_writer = await asyncio.open_connection(*self.server)
            up, down = (
                self._carry(reader, far_writer, "up"),
                self._carry(far_reader, writer, "down"),
            )
            await asyncio.gather(up, down)
        await asyncio.sleep(1)
        writer.close()


def fedkeel(megabytes, form):
    with scratch() as daemons:
        server = daemons.server(
            rounds=10**6,
            method={"norm": "gn", "rule": "fedavg"},
            round={"clients": CLIENTS, "quorum": CLIENTS},
            privacy={"masking": True},
            transfer={"upload": form, "download": form},
        )
        links = [Link(server.address) for _ in range(CLIENTS)]
        hosts = [
            start_devices(daemons, own.address, n, 1, megabytes) for n, own in enumerate(links)
        ]
        until(server, f"round committed round={1 + ROUNDS} ", hosts)
        return statistics.median(row["seconds"] for row in history(daemons.state)[1:])


def write_app(folder, address, megabytes):
    (app := folder / "app").mkdir()
    shutil.copy(Path(__file__).with_name("flower_secagg.py"), app)
    parts = {"serverapp": "flower_secagg:server", "clientapp": "flower_secagg:client"}
    given = {"megabytes": megabytes, "clients": CLIENTS, "rounds": 1 + ROUNDS}
    described = {"publisher": "benchmark", "components": parts, "config": given}
    project = {"project": {"name": "secagg", "version": "1"}, "tool": {"flwr": {"app": described}}}
    (app / "pyproject.toml").write_text(tomli_w.dumps(project))
    links = {"default": "here", "here": {"address": address, "insecure": True}}
    (folder / "config.toml").write_text(tomli_w.dumps({"superlink": links}))
    return app


def flower(python, megabytes):
    with scratch() as daemons:
        path = f"PATH={Path(python).absolute().parent}:{os.environ['PATH']}"
        env, address = (
            ("env", "-u", "PYTHONPATH", path, f"FLWR_HOME={daemons.folder}", *QUIET),
            free_address(),
        )
        app, alone = (
            write_app(daemons.folder, address, megabytes),
            "--disable-runtime-dependency-installation",
        )
        started = [
            daemons.start(
                *env, "flower-superlink", "--insecure", "--port", address.split(":")[1], alone
            )
        ]
        try:
            for _ in range(CLIENTS):
                own = "--superlink", Link(address).address, "--port", free_address().split(":")[1]
                started.append(daemons.start(*env, "flower-supernode", "--insecure", *own))
            for node in started[1:]:
                node.expect("SuperNode ID")
            run = daemons.start(*env, "flwr", "run", app, "--stream")
            run.expect("committed 0 ")
            while f"committed {1 + ROUNDS} " not in run.output:
                assert run.running, run.output[-2000:]
                time.sleep(1)
            assert not re.search(r"[1-9] failures|halted", run.output), run.output[-2000:]
        finally:
            for process in (own for own in started if own.running):
                for child in psutil.Process(process.popen.pid).children(recursive=True):
                    with suppress(psutil.Error):
                        child.kill()
        times = [float(at) for at in re.findall(r"committed \d+ at ([\d.]+)", run.output)]
        return statistics.median(b - a for a, b in itertools.pairwise(times[1:]))


if __name__ == "__main__":
    for megabytes in [*map(float, sys.argv[2:])] or (0.6, 4.5):
        exact, compact = (fedkeel(megabytes, form) for form in ("exact", "compact"))
        print(f"{megabytes} MB: exact {exact:.2f} s, compact {compact:.2f} s; ", end="", flush=True)
        theirs = flower(sys.argv[1], megabytes)
        print(f"Flower {theirs:.1f} s, or {theirs / compact:.1f} times as long", flush=True)
