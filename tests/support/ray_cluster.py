"""Starting and killing the nodes of a real Ray cluster."""

from contextlib import suppress
from pathlib import Path

import psutil

from tests.support.daemons import BIN


def quiet_settings(home):
    """The variables under which a head asks no cloud what it runs on, and sends no report."""
    Path(home, "ray_bootstrap_config.yaml").write_text("{}")
    return f"HOME={home}", "RAY_USAGE_STATS_ENABLED=0", "RAY_USAGE_STATS_REPORT_URL="


def start_node(daemons, inside, *flags):
    """`inside` holds the words that run a command in the node's namespace."""
    small = "--num-cpus=1", "--object-store-memory=100000000", "--disable-usage-stats"
    node = daemons.start(*inside, BIN / "ray", "start", "--block", *small, *flags)
    node.expect("Ray runtime started")
    return psutil.Process(node.popen.pid)


def kill_node(node):
    for process in (node, *node.children(recursive=True)):
        with suppress(psutil.NoSuchProcess):
            process.kill()
