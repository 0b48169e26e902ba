"""Clients that return new weights without training. All else is the real client, disk included.

python -m benchmarks.devices ADDRESS STATE FIRST COUNT MEGABYTES SECONDS

Each has connections of its own, and trains for SECONDS on average. If STATE holds a file
credentials.json, they use TLS. Otherwise they are `--insecure`, as Flower's are, and so have no
relay on loopback.
"""

import asyncio
import gc
import json
import math
import random
import resource
import sys
from functools import cache
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from fedkeel.aggregators.base import Scope
from fedkeel.process import command
from fedkeel.process.address import Address
from fedkeel.process.memory import keep_freed_memory
from fedkeel.protocol.credentials import SERVER_NAME, Credentials
from fedkeel.protocol.tasks import MASKING_STEPS, Kind, Result
from fedkeel.tensors.bundles import Spec
from fedkeel.tensors.manifest import DELTA, Entry, Manifest, Role
from fl_client.client_state import ClientState
from fl_client.connection.heartbeats import keep_beating
from fl_client.connection.link import Link
from fl_client.connection.transfers import Bundles
from fl_client.core import Trained
from fl_client.driver import Driver
from fl_client.metrics import Metrics
from fl_client.privacy.demands import Demands
from fl_client.privacy.guard import Guard
from fl_client.privacy.records import Disk
from fl_client.runs.description import describe
from fl_client.state_folder import StateFolder
from tests.support import toy

TENSORS, SAMPLES = 20, 100
STARTS_A_SECOND = 150


@cache
def manifest_of(megabytes, norm):
    """Under "hbn" it has one measured layer, and under "bn" none."""
    values = megabytes * 1e6 / 4 / TENSORS
    shape = (rows := math.isqrt(round(values)), round(values / rows))
    entries = {f"w{n}": Entry(Spec(f"w{n}", "F32", shape), Role.TRAINED) for n in range(TENSORS)}
    if norm != "hbn":
        return Manifest(entries, {})
    layer = toy.manifest(norm)
    return Manifest(entries | {n: e for n, e in layer.entries.items() if n != "w"}, layer.layers)


class TaskRunner:
    """Stands in for the client's own task runner."""

    note = ""

    def __init__(self, link, manifest, seconds, cache, is_packed):
        self.manifest, self._seconds, self._is_packed = manifest, seconds, is_packed
        self.bundles = Bundles(link, manifest, {}, cache)

    async def do(self, client, work, stop):
        guard, task = client.guard, work.task
        scope = guard and Scope(guard.recipe, self.manifest, task.version, samples=SAMPLES)
        if task.kind in MASKING_STEPS:
            return await asyncio.to_thread(guard.reply, task, scope)
        weights = await self.bundles.of(client.caller, task)
        if task.kind == Kind.STATISTICS:
            return toy.measured()
        await asyncio.sleep(self._seconds * random.uniform(0.5, 1.5))
        return await asyncio.to_thread(self._result, client, task, weights, scope)

    def _drawn(self, shape, deviation):
        """What packing saves depends on the values, so then they are like a real model's."""
        if self._is_packed:
            return deviation * np.random.default_rng().standard_normal(shape, "f")
        return np.float32(deviation * np.random.random())

    def _result(self, client, task, weights, scope):
        if task.kind == Kind.INITIAL:
            shapes = {n: e.spec.shape for n, e in self.manifest.first(from_file=False).items()}
            first = {n: np.full(shape, self._drawn(shape, 1), "f") for n, shape in shapes.items()}
            return Trained(client.folder.put(first), "", None)
        changes = {}
        for name in self.manifest.names(Role.TRAINED):
            old = weights[name]
            new = old + self._drawn(old.shape, 0.05)
            changes[DELTA.key(name)] = np.subtract(new, old, out=new)
        if client.guard:
            client.guard.admit(task, scope := scope._replace(model=weights))
            told = client.guard.release(task, scope, Result.of_update(changes, 1, {}))
            return Trained("", "", None, told.figures)
        return Trained(client.folder.put(changes, is_update=True), "", 1)


async def device(address, state, name, credentials, megabytes, seconds, metrics):
    tls = (Credentials(*credentials), SERVER_NAME) if credentials else ()
    link, folder = (
        Link(address, metrics, *tls, insecure=True),
        StateFolder(state / name, name, keeps_spare=True),
    )
    answer = await describe(link, name)
    manifest = manifest_of(megabytes, (recipe := answer.recipe()).method.norm)
    folder.enter(answer.federation)
    caller = answer.caller(name)
    data = SimpleNamespace(train=range(SAMPLES), test=(), validation=(), watched=None)
    runner = TaskRunner(link, manifest, seconds, folder.constants, bool(recipe.transfer.down))
    guard = None
    if recipe.privacy.masking:
        guard = Guard(recipe, Demands(), answer.federation, Disk(folder.folder))
    driver = Driver(
        ClientState(caller, data, folder, guard=guard),
        link,
        runner,
        metrics,
        bundles=runner.bundles,
    )
    beating = asyncio.create_task(keep_beating(link, [driver]))
    await driver.run()
    beating.cancel()
    await link.close()


async def main(address, state, first, count, megabytes, seconds):
    shared = Address.parse(address, "address"), Path(state)
    file, metrics = Path(state, "credentials.json"), Metrics()
    issued = json.loads(file.read_text()) if file.exists() else {}
    async with asyncio.TaskGroup() as group:
        for number in range(int(first), int(first) + int(count)):
            own = f"c{number}", issued.get(f"c{number}")
            group.create_task(device(*shared, *own, float(megabytes), float(seconds), metrics))
            await asyncio.sleep(1 / STARTS_A_SECOND)


if __name__ == "__main__":
    hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(hard, 20_000), hard))
    command.start_logs(command.LogFormat.JSON)
    keep_freed_memory()
    gc.set_threshold(100_000)  # A pause of thousands of devices at once is none that a fleet has.
    asyncio.run(main(*sys.argv[1:]))
