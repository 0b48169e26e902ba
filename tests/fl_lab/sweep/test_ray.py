"""A sweep on a real Ray cluster of two nodes, in a network namespace that has only loopback."""

import json
import os
import secrets
import subprocess
import tempfile
from contextlib import suppress

import psutil
import pytest

from tests.support.daemons import BIN, wait_until, write_config
from tests.support.ray_cluster import kill_node, quiet_settings, start_node

pytestmark = pytest.mark.network

HEAD = "127.0.0.1:6379"


@pytest.fixture
def inside():
    """The words that run a command in the namespace. What is left in it is ended afterwards."""
    space = f"fk{os.getpid()}ray"
    subprocess.run(["ip", "netns", "add", space], check=True)
    try:
        subprocess.run(["ip", "-n", space, "link", "set", "lo", "up"], check=True)
        with tempfile.TemporaryDirectory() as folder:  # Short, since it will hold sockets.
            settings = *quiet_settings(folder), f"RAY_TMPDIR={folder}"
            settings += "RAY_AUTH_MODE=token", f"RAY_AUTH_TOKEN={secrets.token_hex(16)}"
            yield "ip", "netns", "exec", space, "env", *settings
            for pid in subprocess.check_output(["ip", "netns", "pids", space]).split():
                with suppress(ProcessLookupError):
                    os.kill(int(pid), 9)
    finally:
        subprocess.run(["ip", "netns", "delete", space], check=True)


def results(out):
    return {path.name: path.read_text() for path in out.glob("results/*.json")}


def test_losing_a_node_loses_no_cell(daemons, inside, images, tmp_path):
    file = write_config(
        tmp_path / "sweep.toml",
        rounds=3,
        round={"clients": 2, "deterministic": True},
        simulation={"data": str(images), "clients": 2},
        sweep={"grid": {"seed": [1, 2, 3, 4, 5]}},
    )
    command = *inside, BIN / "fedkeel", "sweep", file, "--out", (out := tmp_path / "ray")
    assert "cannot join a Ray cluster" in daemons.start(*command, "--ray", HEAD).error()
    start_node(daemons, inside, "--head", "--port=6379", "--include-dashboard=false")
    other = start_node(daemons, inside, f"--address={HEAD}")
    sweep = daemons.start(*command, "--ray", HEAD)

    def at_work():
        with suppress(psutil.Error):
            commands = (process.cmdline() for process in other.children(recursive=True))
            return any("fl_lab.local.client_process" in command for command in commands)

    wait_until(lambda: len(results(out)) >= 2 and at_work(), "a second cell on the second node")
    kill_node(other)
    before = results(out)
    sweep.finish()
    assert before.items() < results(out).items()

    daemons.start(*command[:-1], local := tmp_path / "local").finish()
    assert len(results(out)) == 5
    for name, text in results(out).items():
        assert json.loads(text)["weights"] == json.loads(results(local)[name])["weights"]
