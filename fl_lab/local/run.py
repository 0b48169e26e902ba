"""`fedkeel run`: one real server process and some client processes, here or on a Ray cluster."""

import shutil
import sys
import time
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import tomli_w

from fedkeel.errors import UserError
from fedkeel.process.address import Address
from fedkeel.process.disk import (
    claim,
    keep_private,
    make_folder,
    reading_json,
    replace_file,
    write_json,
)
from fedkeel.process.machine import cores
from fedkeel.protocol.credentials import Credentials
from fedkeel.settings.config import Config
from fl_client.interface.stored import has_finished
from fl_lab.local import checkpoints
from fl_lab.local.apps.packed import DIGEST_PREFIX
from fl_lab.local.cluster.placement import Cluster, RayHost
from fl_lab.local.overview import overview
from fl_lab.local.parallelism import client_processes, usable_gpus
from fl_lab.local.plan import Plan
from fl_lab.local.processes import Child, ChildRefused
from fl_lab.local.progress import Bar, RunProgress
from fl_lab.local.stored_plan import plan_for
from fl_lab.results.history import CLIENTS, SERVER, SETTINGS
from fl_server.interface import local as server_side
from fl_server.interface.stored import Version, is_state_folder, read_config
from fl_server.interface.tracking import Trackers

FORMAT = 1
RUN_FILE = "run.json"  # It holds digests of the data and the app that the run began with.
_LOGS = "logs"
_CONVERTED = "converted-weights.tmp"  # `model.weights` as safetensors, until the server has it.
_RUN_ENTRIES = (RUN_FILE, SETTINGS, SERVER, CLIENTS, _LOGS, _CONVERTED)
_PRIVATE = (SERVER, CLIENTS, _LOGS)  # The folders that no other user may read.
_WATCH_S = 0.2


class Resources(NamedTuple):
    """The part of the machine that a run takes, and the cluster for its clients if it has one."""

    device: str
    cpus: int
    gpu_turn: int = 0  # Client processes take the GPUs in turn, counting from this number.
    cluster: Cluster | None = None


def run(config: Config, out: Path) -> Version:
    """Runs to the end, resuming any run that is in `out`. Returns the last version."""
    return run_plan(plan_for(config, out), out, Resources("auto", cores()))


def run_plan(
    plan: Plan,
    out: Path,
    resources: Resources,
    metrics: str | None = None,
    trackers: Trackers | None = None,
) -> Version:
    """Does the same as `run`, for a plan that is already made."""
    if plan.config.model.weights and not server_side.committed_rounds(out / SERVER):
        checkpoints.read_weights(plan.config)  # Only to refuse a bad file before any is written.
    if resources.cluster:
        processes = resources.cluster.processes(plan)
    else:
        processes = client_processes(plan, resources.cpus, usable_gpus(resources.device))
    with claim(out):
        digests = {"data": plan.fingerprint(), "app": plan.app_digest}
        fresh = _starts_afresh(out, plan, digests)
        keep_private(out, _PRIVATE)
        with (trackers or Trackers()).following(out / SERVER, out.absolute().name):
            if not _finished(out, plan) or _is_ranked_otherwise(out, plan.config):
                write_json(out / RUN_FILE, FORMAT, digests)
                try:
                    _supervise(plan, out, resources, processes, metrics)
                except ChildRefused:
                    if fresh and not _progress(out, plan.config).started:
                        _remove_run(out)  # Bad input leaves nothing behind.
                    raise
            return _last_version(out, plan)


def _last_version(out: Path, plan: Plan) -> Version:
    """Returns the last version of a run that is over. Raises if it lacks a score that it needs."""
    progress = _progress(out, plan.config)
    last = progress.final
    assert last
    if not last.scored and plan.has_tests:
        cause = progress.why_not_scored
        raise UserError(
            f"round {last.number} was not evaluated ({cause}); see {out / _LOGS}, and run again"
        )
    _check_ranked(plan, progress)
    return last


def _check_ranked(plan: Plan, progress: server_side.Progress) -> None:
    if plan.ranked and (why := progress.why_unranked):
        raise UserError(why)


def _is_ranked_otherwise(out: Path, config: Config) -> bool:
    """Says whether the ledger picks the best round by other settings, until a server has run."""
    stored, wanted = read_config(out).evaluation, config.evaluation
    return (stored.best, stored.direction) != (wanted.best, wanted.direction)


def _starts_afresh(out: Path, plan: Plan, digests: dict[str, str]) -> bool:
    """Returns True if a new run starts in `out`, and False if the one there can resume.

    Raises a UserError if the folder holds anything else.
    """
    if not (out / RUN_FILE).exists():
        if is_state_folder(out):
            raise UserError(f"{out} holds a server's state; choose another --out folder")
        for name in _RUN_ENTRIES:
            if (out / name).exists():
                raise UserError(
                    f"{out} holds {name} from something else; choose another --out folder"
                )
        return True
    complaint = "is not a Fedkeel run's; choose another --out folder"
    with reading_json(out / RUN_FILE, FORMAT, complaint) as stored:
        same_data, same_app = (stored[key] == value for key, value in digests.items())
        began_with_object = str(stored["app"]).startswith(DIGEST_PREFIX)
    if _progress(out, plan.config).committed == 0:
        # The earlier run failed before its first round, so it has nothing to keep.
        _remove_run(out)
        return True
    server_side.check_resume(out / SERVER, plan.config)
    if not (same_app or plan.same_app):
        if began_with_object or plan.packed:
            # Such an app may hold its data, so going on could mix two experiments.
            raise UserError(
                f"{out} holds a run of an app that cannot be shown to be this one; if its code "
                "and data are the same, call fl_lab.simulate with same_app=True, or else choose "
                "another folder"
            )
        if _finished(out, plan):
            raise UserError(
                f"{out} holds a finished run of the app as it was; choose another --out"
            )
    if not same_data:
        raise UserError(
            f"{out} holds a run on other data; restore simulation.data to resume, "
            "or choose another --out folder"
        )
    return False


def _remove_run(out: Path) -> None:
    """Removes what a run writes in `out`, and leaves any other file."""
    for name in reversed(_RUN_ENTRIES):
        if (out / name).is_dir():
            shutil.rmtree(out / name)
        else:
            (out / name).unlink(missing_ok=True)


def _progress(out: Path, config: Config, first_round: int | None = None) -> server_side.Progress:
    return server_side.read_progress(out / SERVER, config, first_round)


def _finished(out: Path, plan: Plan) -> bool:
    """Says whether the last round is evaluated, and every client knows that the run is over."""
    progress = _progress(out, plan.config)
    if not (progress.over and progress.final):
        return False
    if plan.has_tests and not progress.final.scored:
        return False
    return all(has_finished(out / CLIENTS / share.name, share.name) for share in plan.shares)


def _supervise(
    plan: Plan, out: Path, resources: Resources, processes: int, metrics: str | None
) -> None:
    """Starts the server and client processes, and stops them when the run ends or fails."""
    config, cluster = plan.config, resources.cluster
    groups = plan.client_groups(processes)
    settings = config.model_dump(exclude_unset=True, exclude_none=True)  # TOML has no null.
    replace_file(out / SETTINGS, tomli_w.dumps(settings).encode(errors="replace"))
    for name in _PRIVATE:
        make_folder(out / name, 0o700)
    before = _progress(out, config)

    with ExitStack() as stack:
        converted = None
        stack.callback((out / _CONVERTED).unlink, missing_ok=True)
        if not before.committed and (checkpoint := checkpoints.checkpoint_of(config)):
            checkpoints.convert(checkpoint, converted := out / _CONVERTED, 0o600)
        label = plan.label or config.title
        bar = stack.enter_context(Bar(label))
        display = RunProgress(bar, label, config.rounds, before.committed)
        logs = [out / _LOGS / f"clients-{index}.log" for index in range(len(groups))]
        hosts: list[Child | RayHost] = []
        reach: tuple[str, Credentials | None] = "127.0.0.1", None
        if cluster:
            reach, on_ray = stack.enter_context(cluster.hosting(plan, out / CLIENTS, logs))
            hosts += on_ray
        else:
            hosts += [_start_host(log, config, stack) for log in logs]
        server = Child("fl_lab.local.server_process", out / _LOGS / "server.log")
        stack.callback(server.stop)  # It stops first, so that it logs no lost clients.
        places = {"config": out / SETTINGS, "state": out / SERVER, "weights": converted}
        server.send({**places, "metrics": metrics, "reach": reach})
        shared: dict[str, object] = {
            "server": _wait_for_address(server),
            "app": plan.packed.pickled if plan.packed else config.simulation.app,
            "path": [*map(str, sys.path)] if plan.packed or config.simulation.app else None,
            "device": resources.device,
            "threads": threads_each(config, resources.cpus, len(hosts)),
            "states": out / CLIENTS,
        }
        (out / _CONVERTED).unlink(missing_ok=True)
        for line in () if plan.label else overview(plan):
            bar.say(line)
        for index, (host, shares) in enumerate(zip(hosts, groups, strict=True)):
            host.send(shared | {"gpu_turn": resources.gpu_turn + index, "shares": shares})
        _watch(out, plan, server, hosts, display, before)


def _start_host(log: Path, config: Config, stack: ExitStack) -> Child:
    host = Child("fl_lab.local.client_process", log, "torch" if config.has_network else "numba")
    stack.callback(host.kill)
    return host


def threads_each(config: Config, cpus: int, processes: int) -> int:
    """Returns how many threads each client process may compute with."""
    return max(cpus // processes, 1) if config.training.worth_threads else 1


def _wait_for_address(server: Child) -> Address:
    while not server.told("address"):
        if not server.check():
            raise UserError("the server stopped before it listened; run again")
        time.sleep(_WATCH_S / 4)
    return Address(*server.told("address"))


def _watch(
    out: Path,
    plan: Plan,
    server: Child,
    hosts: Sequence[Child | RayHost],
    display: RunProgress,
    before: server_side.Progress,
) -> None:
    """Shows progress until the run is over. Raises if a process or a round fails for good."""
    while True:
        # The processes are looked at first, so that what an ended one stored is read below.
        serving = server.check()
        hosting = [host.check() for host in hosts]
        progress = _progress(out, plan.config, display.first_wanted)
        display.note(note for host in hosts for note in host.told("notes") or ())
        display.show(progress.recent)
        _check_ranked(plan, progress)
        traceback = next(filter(None, (host.told("traceback") for host in hosts)), "")
        # An exception in an app's evaluation would only come again in every later one.
        failed_evaluation = traceback and progress.failed_evaluation
        if failure := failed_evaluation or progress.lasting_failure(before):
            error = UserError(failure)
            error.add_note(traceback)
            raise error
        all_running = serving and all(hosting)
        if not all_running and not progress.over:
            raise UserError("a process was stopped from outside; run again to resume")
        if not serving or not any(hosting):
            return
        time.sleep(_WATCH_S)
