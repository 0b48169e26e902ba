"""Time to a fixed accuracy, with slow and vanishing devices, under three ways to close a round.

    python benchmarks/stragglers.py OUT_FOLDER [SEEDS]

A real server and 100 real clients train HBN on the demo's sample. One machine cannot be 100
devices, so each training task is padded to a device's time. Finished runs in the folder are kept.
"""

import asyncio
import itertools
import re
import shutil
import statistics
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import tomli_w

from fedkeel.process import command
from fedkeel.process.address import Address
from fedkeel.protocol.tasks import Kind
from fedkeel.settings.config import Config
from fl_lab.local.demo import write_sample
from fl_lab.local.plan import make_plan
from fl_lab.results.history import evenness
from fl_server.interface.stored import read_history

ROUNDS, TARGET = 60, 0.75
DEVICE_S, SLOWDOWN, AWAY_S = 2.0, 10, 30
PROCESSES = 2  # For training. Evaluation has one of its own, as a central test set would.
MODES = {
    "all": {"quorum": 10, "deadline_s": 3600},
    "deadline": {"over_select": 1.3, "deadline_s": 2 * DEVICE_S, "max_staleness": 20},
    "asynchronous": {"in_flight": 13, "max_staleness": 20},
}


def plan(out: Path, mode: str, seed: int):
    tree = {
        "seed": seed,
        "rounds": ROUNDS,
        "model": {"name": "simple-cnn"},
        "method": {"rule": "fedavg"},
        "training": {"lr_decay": 0.97},
        "round": {"clients": 10, "lease_s": 3 * DEVICE_S, **MODES[mode]},
        "evaluation": {"every": 2},
        "privacy": {"masking": False},
        "simulation": {"data": str(out / "data"), "clients": 100, "concentration": 0.6},
    }
    return make_plan(Config.model_validate(tree))


def is_slow(name: str) -> bool:
    return name.endswith("3")


def vanishes(name: str) -> bool:
    return name.endswith("7")


def host_devices(out: Path, mode: str, seed: int, index: int, address: str) -> None:
    from fedkeel import App
    from fl_client import core, host
    from fl_client.interface.hosting import host_clients

    class Device(host.Driver):
        async def _carry_out(self, effect):
            if not (isinstance(effect, core.Work) and effect.task.kind == Kind.TRAINING):
                return await super()._carry_out(effect)
            if vanishes(self.caller.client):
                self.joined = False  # No heartbeats, and the work is lost.
                await asyncio.sleep(AWAY_S)
                self.joined = True
                return None
            done = time.monotonic() + DEVICE_S * (SLOWDOWN if is_slow(self.caller.client) else 1)
            result = await super()._carry_out(effect)
            await asyncio.sleep(done - time.monotonic())
            return result

    host.Driver = Device
    *trainers, evaluator = plan(out, mode, seed).shares
    own = [evaluator] if index == PROCESSES else trainers[index::PROCESSES]
    command.start_logs(command.LogFormat.TEXT)
    host_clients(own, Address.parse(address, ""), out / f"{mode}-{seed}", App(), device="cpu")


def run(out: Path, mode: str, seed: int) -> None:
    folder = out / f"{mode}-{seed}"
    if (folder / "finished").exists():
        return
    shutil.rmtree(folder, ignore_errors=True)  # A resumed run's times would have a gap.
    folder.mkdir()
    settings = plan(out, mode, seed).config.model_dump(exclude_unset=True)
    (folder / "run.toml").write_text(tomli_w.dumps(settings))
    flags = ["--config", folder / "run.toml", "--state", folder / "server", "--listen=127.0.0.1:0"]
    with (folder / "log").open("w") as log:
        processes = [subprocess.Popen([sys.executable, "-m", "fl_server", *flags], stderr=log)]
        try:
            while not (found := re.search(r"address=(\S+) ", (folder / "log").read_text())):
                assert processes[0].poll() is None, f"see {folder / 'log'}"
                time.sleep(0.1)
            for index in range(PROCESSES + 1):
                words = map(str, ("--host", out, mode, seed, index, found[1]))
                processes.append(subprocess.Popen([sys.executable, __file__, *words], stderr=log))
            assert processes[0].wait(timeout=3600) == 0, f"see {folder / 'log'}"
        finally:
            for process in processes:
                process.kill()
                process.wait()
    (folder / "finished").touch()


def measure(folder: Path) -> dict[str, float]:
    versions, clients, _ = read_history(folder)
    times = itertools.accumulate(version.seconds for version in versions)
    scored = [(t, v.accuracy) for t, v in zip(times, versions, strict=True) if v.accuracy]
    staying = [client for client in clients if client.samples >= 4 and not vanishes(client.name)]
    slow, fast = ([c.applied for c in staying if is_slow(c.name) is kind] for kind in (True, False))
    return {
        "seconds to target": next((t for t, score in scored if score >= TARGET), float("nan")),
        "seconds in all": scored[-1][0],
        "final accuracy %": 100 * statistics.mean(score for _, score in scored[-5:]),
        "evenness": evenness(slow + fast),
        "slow/fast updates": statistics.mean(slow) / statistics.mean(fast),
    }


def main(out: Path, seeds: range) -> None:
    out.mkdir(parents=True, exist_ok=True)
    if not (out / "data").exists():
        write_sample(out / "data")
    with ThreadPoolExecutor(3) as pool:  # Runs that wait for all leave the cores nearly idle.
        list(pool.map(lambda seed: run(out, "all", seed), seeds))
    for seed, mode in itertools.product(seeds, MODES):
        run(out, mode, seed)
    results = {mode: [measure(out / f"{mode}-{seed}") for seed in seeds] for mode in MODES}
    for mode, rows in results.items():
        print(mode)
        for row, waiting in zip(rows, results["all"], strict=True):
            row["times sooner"] = waiting["seconds to target"] / row["seconds to target"]
        for key in rows[0]:
            values = [row[key] for row in rows]
            each = ", ".join(f"{value:.2f}" for value in values)
            print(f"  {key:<18} {statistics.mean(values):8.2f}  ({each})")


if __name__ == "__main__":
    match sys.argv[1:]:
        case ["--host", out, mode, seed, index, address]:
            host_devices(Path(out), mode, int(seed), int(index), address)
        case [out, *seeds] if len(seeds) < 2:
            main(Path(out).absolute(), range(1, 1 + int(seeds[0] if seeds else 3)))
        case _:
            sys.exit(__doc__)
