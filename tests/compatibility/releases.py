"""The commands of the released commit and of today's code, and a folder for them to work in."""

import compileall
import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

from tests.support import paths

RELEASED = "f054259bbd4666eded56b6575b029486ff4cebe1"
LAST_RELEASE = "a7dd9335f8bc79a47089a5d146d88ad9ae1549fd"
HERE = Path(__file__).parent
ROOT = HERE.parents[1]
INPUTS, FIXTURES = HERE / "inputs", HERE / "fixtures"
HELD_LAYERS, SMALL_MODEL = "held_layers.py:app", "small_model.py:app"


class Commands:
    """Starts processes through `daemons`, on the inputs and the state in its folder."""

    def __init__(self, daemons, source=None):
        """`source` is the folder of another commit's code. Without it, today's code runs."""
        self.folder = daemons.folder
        self._daemons = daemons
        self._source = source

    def start(self, package, *args):
        path = ("env", f"PYTHONPATH={python_path(self._source)}") if self._source else ()
        return self._daemons.start(*path, sys.executable, "-P", "-m", package, *args)

    def fedkeel(self, *args):
        return self.start("fl_lab", *args)

    def run(self, config, out, *settings):
        flags = [f"--set={setting}" for setting in settings]
        return self.fedkeel("run", self.folder / config, "--out", self.folder / out, *flags)

    def server(self, config, state, *flags):
        return self.start(
            *("fl_server", "--config", self.folder / config, "--state", self.folder / state),
            *("--listen", "127.0.0.1:0", *flags),
        )

    def client(self, server, name, *flags):
        return self.start(
            *("fl_client", "--server", server.address, "--data", self.folder / "sites" / name),
            *("--state", self.folder / "devices" / name, *flags),
        )

    def fleet_client(self, server, name, *flags):
        return self.client(server, name, "--app", self.folder / SMALL_MODEL, *flags)


def app_flags(folder, export):
    """What an export of this name needs to be evaluated."""
    app = {"server": SMALL_MODEL, "app": HELD_LAYERS, "app-gn": HELD_LAYERS}.get(Path(export).stem)
    return ("--app", folder / app) if app else ()


def python_path(source):
    return paths.python_path(source, source / "common")


def has_history(commit=RELEASED):
    command = ["git", "cat-file", "-e", f"{commit}^{{commit}}"]
    return bool(shutil.which("git")) and not (
        subprocess.run(command, cwd=ROOT, capture_output=True).returncode
    )


def unpack_released(folder, commit=RELEASED):
    """Write the released commit's files, and check that Python takes them before today's."""
    archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
    with tarfile.open(fileobj=io.BytesIO(archive)) as files:
        for member in files:
            if member.isfile():
                (folder / member.name).parent.mkdir(parents=True, exist_ok=True)
                (folder / member.name).write_bytes(files.extractfile(member).read())
    for package in ("common", "fl_server", "fl_client", "fl_lab"):
        compileall.compile_dir(folder / package, quiet=2)
    script = (
        "from importlib.util import find_spec\n"
        "for name in 'fedkeel', 'fl_server', 'fl_client', 'fl_lab': print(find_spec(name).origin)"
    )
    environment = os.environ | {"PYTHONPATH": python_path(folder)}
    found = subprocess.check_output([sys.executable, "-Pc", script], env=environment, text=True)
    assert all(Path(origin).is_relative_to(folder) for origin in found.splitlines()), found
    return folder


def finish(*processes):
    for process in processes:
        process.finish()


def rows(text):
    """What a command prints with --json."""
    return [json.loads(line) for line in text.splitlines()]
