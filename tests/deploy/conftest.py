"""A network namespace with only loopback, and the images of deploy/Dockerfile."""

import os
import subprocess
from contextlib import suppress

import pytest

from tests.support.images import Images
from tests.support.paths import ROOT


@pytest.fixture
def inside():
    """The words that run a command in the namespace. What is left in it is ended afterwards."""
    space = f"fk{os.getpid()}deploy"
    subprocess.run(["ip", "netns", "add", space], check=True)
    try:
        subprocess.run(["ip", "-n", space, "link", "set", "lo", "up"], check=True)
        # Not `ip netns exec`, whose /sys has no control groups.
        yield "nsenter", f"--net=/run/netns/{space}"
    finally:
        for pid in subprocess.check_output(["ip", "netns", "pids", space]).split():
            with suppress(ProcessLookupError):
                os.kill(int(pid), 9)
        subprocess.run(["ip", "netns", "delete", space], check=True)


@pytest.fixture(scope="session")
def built():
    return Images(ROOT / "build" / "images")
