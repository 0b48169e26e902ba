"""Clients that return new weights without training. All else is the real client, disk included.

python -m benchmarks.devices ADDRESS STATE FIRST COUNT MEGABYTES SECONDS

Each has connections of its own, and spends SECONDS on a task.
"""

import asyncio
import resource
import secrets
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from fedkeel.process import command
from fedkeel.process.address import Address
from fedkeel.process.memory import keep_freed_memory
from fedkeel.protocol.tasks import Kind
from fedkeel.tensors.bundles import Spec
from fedkeel.tensors.manifest import DELTA, Entry, Manifest, Role
from fedkeel.v1 import federation_pb2 as pb
from fl_client.client_state import ClientState
from fl_client.connection.heartbeats import keep_beating
from fl_client.connection.link import Link
from fl_client.connection.transfers import Bundles
from fl_client.core import Trained
from fl_client.driver import Driver
from fl_client.metrics import Metrics
from fl_client.runs.description import describe
from fl_client.state_folder import StateFolder

TENSORS = 20


def manifest_of(megabytes):
    shape = (round(megabytes * 1e6 / 4 / TENSORS),)
    return Manifest(
        {f"w{n}": Entry(Spec(f"w{n}", "F32", shape), Role.TRAINED) for n in range(TENSORS)}, {}
    )


class TaskRunner:
    """Stands in for the client's own task runner."""

    note = ""

    def __init__(self, link, manifest, seconds, cache):
        self.manifest, self._seconds = manifest, seconds
        self._bundles = Bundles(link, manifest, {}, cache)

    async def do(self, client_state, work, stop):
        weights = await self._bundles.of(client_state.caller, work.task)
        await asyncio.sleep(self._seconds)
        return await asyncio.to_thread(self._result, client_state.folder, work.task, weights)

    def _result(self, folder, task, weights):
        if task.kind is Kind.INITIAL:
            entries = self.manifest.entries.items()
            return Trained(folder.put({n: np.ones(e.spec.shape, "f") for n, e in entries}), "", 0)
        changes, step = {}, np.float32(np.random.random())
        for name, old in weights.items():
            new = old + step
            changes[DELTA.key(name)] = np.subtract(new, old, out=new)
        return Trained(folder.put(changes, is_update=True), "", 1)


async def device(address, state, name, manifest, seconds, metrics):
    link, folder = Link(address, metrics), StateFolder(state / name, name, keeps_spare=True)
    answer = await describe(link)
    folder.enter(answer.federation, move_on=False)
    caller = pb.Caller(federation=answer.federation, client=name, incarnation=secrets.randbits(63))
    data = SimpleNamespace(train=range(100), test=(), validation=(), watched=None)
    runner = TaskRunner(link, manifest, seconds, folder.constants)
    driver = Driver(ClientState(caller, data, folder), link, runner, metrics)
    beating = asyncio.create_task(keep_beating(link, [driver]))
    await driver.run()
    beating.cancel()
    await link.close()


async def main(address, state, first, count, megabytes, seconds):
    shared = Address.parse(address, "address"), Path(state)
    manifest, metrics = manifest_of(float(megabytes)), Metrics()
    names = (f"c{number}" for number in range(int(first), int(first) + int(count)))
    await asyncio.gather(
        *(device(*shared, name, manifest, float(seconds), metrics) for name in names)
    )


if __name__ == "__main__":
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 20_000), hard))
    command.start_logs(command.LogFormat.JSON)
    keep_freed_memory()
    asyncio.run(main(*sys.argv[1:]))
