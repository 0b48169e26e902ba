"""The real client driver, link and state folder around the toy model. It starts without torch."""

import asyncio
import sys
import zlib
from pathlib import Path
from types import SimpleNamespace

import numpy as np

from fedkeel.aggregators.base import Scope
from fedkeel.errors import TaskError
from fedkeel.process import command
from fedkeel.process.address import Address
from fedkeel.protocol.tasks import MASKING_STEPS, Kind, Result
from fl_client.client_state import ClientState
from fl_client.connection.link import Link
from fl_client.core import Failure, Trained
from fl_client.driver import Driver
from fl_client.metrics import Metrics
from fl_client.privacy.demands import Demands
from fl_client.privacy.guard import Guard
from fl_client.privacy.records import Disk
from fl_client.runs.description import describe
from fl_client.state_folder import StateFolder
from tests.support import toy

DATA = SimpleNamespace(train=range(10), test=(), validation=(), watched=None)
MEASURING = Kind.STATISTICS, Kind.FIRST_STATISTICS


class TaskRunner:
    """Every result hangs on the model and on the personal state, so any slip shows in a digest."""

    manifest, note = toy.manifest(), ""

    async def do(self, client_state, work, stop):
        guard, task = client_state.guard, work.task
        if guard is None or task.kind == Kind.INITIAL:
            result = self._clear(client_state, work)
            return toy.measured(result) if task.kind in MEASURING else result
        try:
            # It fetches no weights, so these stand for them.
            model = toy.first_weights() | {"w": np.float32([task.version, 0])}
            scope = Scope(guard.recipe, self.manifest, task.version, model, samples=10)
            if task.kind in MASKING_STEPS:
                return guard.reply(task, scope)
            guard.admit(task, scope)
            result = self._clear(client_state, work)
            if task.kind in MEASURING:
                return guard.release(task, scope, result)
            update = dict(client_state.folder.blobs.open(result.update))
            told = guard.release(task, scope, Result.of_update(update, result.loss, {})).figures
            return Trained("", result.personal, None, told)
        except TaskError as error:
            return Failure(str(error))

    def _clear(self, client_state, work):
        folder = client_state.folder
        alpha = folder.blobs.open(work.personal)["n.alpha"] if work.personal else np.zeros(1)
        value = (
            zlib.crc32(repr((client_state.caller.client, work.task.bundles, alpha)).encode())
            / 2**32
        )
        if work.task.kind in MEASURING:
            return toy.statistics(mean=value)
        if work.task.kind == Kind.INITIAL:
            own = {"n.alpha": np.zeros(1, np.float32)} if work.task.bundles else {}  # From a file.
            return Trained(folder.put(toy.first_weights() | own), "", None)
        return Trained(folder.put(toy.update(value)), folder.put({"n.alpha": alpha + 1}), value)


class QuickLink(Link):
    """Tries again soon however long the lease is, so that a test need not wait for it."""

    def __init__(self, *args, **options):
        super().__init__(*args, **options)
        self.retry_s = 0.2

    async def keep_pace(self, retry_s, federation=""):
        pass


async def take_part(address, name, state):
    first, *others = Address.parse_all(address, "address")
    link = QuickLink(first, Metrics(), others=others)
    folder = StateFolder(Path(state), name)
    answer = await describe(link, name)
    folder.enter(answer.federation)
    guard, recipe = None, answer.recipe()
    if recipe.privacy.masking:
        guard = Guard(recipe, Demands(), answer.federation, Disk(folder.folder))
    client = ClientState(answer.caller(name), DATA, folder, guard=guard)
    await Driver(client, link, TaskRunner(), link.metrics, is_alone=False).run()
    await link.close()


def main():
    with command.reporting():
        command.start_logs(command.LogFormat.TEXT)
        asyncio.run(take_part(*sys.argv[1:]))
