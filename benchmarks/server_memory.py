"""The server's peak memory, as the cohort and the rounds grow, and under a flood of calls.

    python -m benchmarks.server_memory

Clients upload a 45 MB model all at once, without training. Needs Linux and the dev group.
"""

import re
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from pathlib import Path

import grpc
import numpy as np

from fedkeel.manifest import Entry, Manifest, Role
from fedkeel.tasks import Kind
from fedkeel.tensors import Spec
from fedkeel.v1 import federation_pb2 as pb
from tests.support.daemons import Daemons, history, wait_until
from tests.support.raw import Raw, pack

TENSORS, WIDTH = 20, 562_500
MANIFEST = Manifest(
    {f"w{n}": Entry(Spec(f"w{n}", "F32", (WIDTH,)), Role.TRAINED) for n in range(TENSORS)}, {}
)


def arrays(prefix: str, value: float):
    return {prefix + name: np.full(WIDTH, value, np.float32) for name in MANIFEST.entries}


def peak_mb(server) -> float:
    status = Path(f"/proc/{server.popen.pid}/status").read_text()
    return int(re.search(r"VmHWM:\s+(\d+)", status)[1]) / 1000


@contextmanager
def federation(count: int):
    with (
        tempfile.TemporaryDirectory() as scratch,
        closing(Daemons(Path(scratch), Path(scratch))) as daemons,
    ):
        server = daemons.server(method={"norm": "gn"}, round={"clients": count, "lease_s": 600})
        # Without this, gRPC would give every client here the same connection.
        options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
        clients = [
            Raw(
                server.address, f"c{n}", channel=grpc.insecure_channel(server.address, options)
            ).join(manifest=MANIFEST)
            for n in range(count)
        ]
        clients[0].upload(clients[0].task(Kind.INITIAL), arrays("", 0))
        yield daemons.state, server, clients


def rounds(count: int, total: int) -> None:
    with federation(count) as (state, server, clients), ThreadPoolExecutor(count) as pool:
        bundle, data = pack(arrays("delta/", 1))

        def take_turn(client):
            task = client.task(Kind.TRAINING)
            client.fetch(task.bundles[0])
            client.send(task, bundle, data)

        for number in range(1, total + 1):
            list(pool.map(take_turn, clients))
            wait_until(lambda: len(history(state)) == number)  # noqa: B023
            if number in (3, total):
                print(f"{count:3} clients, {number:3} rounds: {peak_mb(server):4.0f} MB")


def flood() -> None:
    with federation(1) as (_, server, (client,)):
        request = pb.FailTaskRequest(caller=client.caller, reason="x" * (64 << 10))
        for wave in range(1, 21):
            began = time.monotonic()
            calls = [client.stub.FailTask.future(request, timeout=30) for _ in range(1000)]
            refused = sum(call.code() is not grpc.StatusCode.OK for call in calls)
            if wave in (1, 5, 20):
                print(
                    f"flood {wave:2}: {refused} of 1000 calls refused in "
                    f"{time.monotonic() - began:.1f} s, {peak_mb(server):4.0f} MB"
                )


if __name__ == "__main__":
    rounds(4, 30)
    rounds(32, 3)
    flood()
