"""Real Fedkeel processes for tests, and waiting on what they do."""

import os
import re
import socket
import subprocess
import sys
import time
import urllib.request
from pathlib import Path

import structlog
import tomli_w
from prometheus_client.parser import text_string_to_metric_families
from typer.testing import CliRunner

from fl_lab.cli import app
from fl_lab.local.demo import CLASSES
from fl_lab.results.history import as_record
from fl_server.interface.stored import state_folder
from fl_server.storage.ledger import Ledger
from fl_server.store import store_of
from tests.support.paths import ROOT, python_path

BIN = Path(sys.executable).parent
ENVIRONMENT = os.environ | {"PYTHONPATH": python_path(ROOT)}
# Every server in the tests runs with torch made unimportable. A None in sys.modules would do that
# too, but SciPy, which the privacy accountant needs, takes it for the module.
SERVER = """
import sys
class NoTorch:
    def find_spec(name, *_):
        if name == "torch":
            raise ModuleNotFoundError("a server must not import torch", name=name)
sys.meta_path.insert(0, NoTorch)
{}; from fl_server.cli import app; app()
"""
# Tests of other things than privacy run in the clear, where one or two devices are enough. With
# `privacy=UNSET` a file says nothing of masking, and with `allow_clear=False` nor does a device.
IN_THE_CLEAR, UNSET = {"masking": False}, {"masking": None}


def wait_until(condition, what="the condition", timeout=120):
    deadline = time.monotonic() + timeout
    while not (value := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return value


def free_address():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return f"127.0.0.1:{listener.getsockname()[1]}"


def write_config(path, **tables):
    model = {"name": "simple-cnn", "classes": list(CLASSES)} | tables.pop("model", {})
    privacy = IN_THE_CLEAR | tables.pop("privacy", {})
    tables["privacy"] = {key: value for key, value in privacy.items() if value is not None}
    if not (privacy.get("level") or "simulation" in tables):  # Toy weights then add up by hand.
        method = {"rule": "fedavg"} | tables.get("method", {})
        tables["method"] = {key: value for key, value in method.items() if value is not None}
    path.write_text(tomli_w.dumps({**tables, "model": {k: v for k, v in model.items() if v}}))
    return path


def history(folder):
    with Ledger.reading(store_of(state_folder(folder))) as ledger:
        return [as_record(version) for version in ledger.versions()] if ledger else []


def digests(folder):
    return [row["weights"] for row in history(folder)]


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def scrape(address, run=None):
    """Without `run`, there must be only one run. Its label is left out of the keys."""
    opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with opener.open(f"http://{address}/metrics", timeout=10) as page:
        families = list(text_string_to_metric_families(page.read().decode()))
    samples = [sample for family in families for sample in family.samples]
    return {
        (
            own.name,
            *(v for k, v in own.labels.items() if k != "run" or "federation" in own.labels),
        ): own.value
        for own in samples
        if run is None or own.labels.get("run", run) == run
    }


def fedkeel(*args, **options):
    command = [BIN / "fedkeel", *map(str, args)]
    return subprocess.run(command, capture_output=True, text=True, timeout=280, **options)


def succeeds(*args, **options):
    """The output of a `fedkeel` command that must work."""
    done = fedkeel(*args, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


def invoke(*args):
    """A `fedkeel` command in this process, which saves importing torch again."""
    result = CliRunner().invoke(app, [*map(str, args)], catch_exceptions=False)
    structlog.reset_defaults()  # Its log went to a stream that is now closed.
    return result


def answer(*args):
    result = invoke(*args)
    assert result.exit_code == 0, result.output
    return result.stdout


def complaint(*args):
    result = invoke(*args)
    assert result.exit_code == 1, result.output
    return result.output


class Process:
    def __init__(self, command, log):
        self.command = [str(word) for word in command]
        self.log = log
        self.start()

    def start(self):
        with self.log.open("ab") as file:
            self._from = file.tell()
            self.popen = subprocess.Popen(self.command, stdout=file, stderr=file, env=ENVIRONMENT)

    @property
    def output(self):
        """Since it was last started."""
        return self.log.read_bytes()[self._from :].decode()

    @property
    def running(self):
        return self.popen.poll() is None

    def expect(self, pattern):
        def found():
            running = self.running
            match = re.search(pattern, self.output)
            assert match or running, f"it ended without {pattern!r}:\n{self.output}"
            return match

        return wait_until(found, pattern)

    @property
    def address(self):
        return self.expect(r"listening address=(\S+) ")[1]

    @property
    def metrics(self):
        return scrape(self.expect(r"serving metrics address=(\S+)\n")[1])

    def wait(self):
        return self.popen.wait(200)

    def finish(self):
        assert self.wait() == 0, self.output
        assert "Traceback" not in self.output, self.output

    def error(self):
        """The one line with which it must fail."""
        assert self.wait() == 1, self.output
        lines = [line for line in self.output.splitlines() if "[info]" not in line]
        assert len(lines) == 1, self.output
        assert lines[0].startswith("error: "), self.output
        return lines[0]

    def kill(self):
        self.popen.kill()
        self.popen.wait()


class Daemons:
    """Starts processes with their state under `folder`, and kills what is left of them."""

    def __init__(self, folder, logs):
        self.folder = folder
        self.state = folder / "server"
        self._logs = logs
        self._started = []

    def start(self, *command):
        self._started.append(Process(command, self._logs / f"{len(self._started)}.log"))
        return self._started[-1]

    def server(self, *flags, listen="127.0.0.1:0", prelude="pass", prefix=(), **settings):
        config = write_config(self._logs / f"{len(self._started)}.toml", **settings)
        return self.start(
            *(*prefix, sys.executable, "-c", SERVER.format(prelude)),
            *("--config", config, "--state", self.state, "--listen", listen, *flags),
        )

    def toy_client(self, address, name, prelude="pass"):
        script = f"{prelude}; from tests.support.toy_client import main; main()"
        return self.start(sys.executable, "-c", script, address, name, self.folder / name)

    def client(self, address, name, data, *flags, prefix=(), allow_clear=True):
        flags += ("--allow-clear",) if allow_clear else ()
        return self.start(
            *(*prefix, BIN / "fl-client", "--server", address, "--id", name),
            *("--data", data, "--state", self.folder / name, *flags),
        )

    def close(self):
        for process in self._started:
            process.kill()


def calm_digests(daemons, rounds, start_clients, **settings):
    """Run undisturbed on loopback, in a new folder, which `daemons` then points to."""
    daemons.folder = daemons.folder / "calm"
    daemons.state = daemons.folder / "server"
    server = daemons.server(rounds=rounds, **settings)
    for process in (*start_clients(server.address), server):
        process.finish()
    return digests(daemons.state)
