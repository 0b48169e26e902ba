"""A Ray cluster that is started as the manual says calls nobody but its own nodes."""

import re
import secrets
import subprocess
import sys
import tempfile

import pytest
import ray

from fedkeel import UserError
from fl_lab.local.cluster.joining import joined
from tests.support.daemons import BIN
from tests.support.paths import ROOT
from tests.support.ray_cluster import quiet_settings

HEAD = "10.9.0.1"
# Every address leads to loopback, so any call is seen to succeed or fail, and none gets out.
NETWORK = f"ip link set lo up; ip address add {HEAD}/24 dev lo; ip route add default dev lo"
TASK = f"""
import ray
from fl_lab.local.cluster.joining import joined
with joined("{HEAD}:6379") as nodes:
    print(len(nodes), "nodes give", ray.get(ray.remote(lambda: 42).remote()))
"""


def manuals_commands():
    page = (ROOT / "docs" / "sweeps.md").read_text()
    blocks = re.findall(r"```sh\n(.*?)```", page, re.DOTALL)
    return "".join(block for block in blocks if "ray start" in block)


def test_the_tests_start_ray_with_the_manuals_settings(tmp_path):
    settings = [each for each in quiet_settings(tmp_path) if not each.startswith("HOME=")]
    assert f"export {' '.join(settings)}\n" in manuals_commands()
    (file,) = tmp_path.iterdir()
    assert f"echo '{file.read_text()}' > ~/{file.name}\n" in manuals_commands()


def test_joining_never_starts_a_head(monkeypatch):
    monkeypatch.setattr(ray, "init", lambda *_, **__: pytest.fail("Ray was started"))
    monkeypatch.setenv("RAY_ADDRESS", "local")
    for address in ("local", "auto"):
        with pytest.raises(UserError, match="'local' is not an address"), joined(address):
            pass


@pytest.mark.network
def test_a_cluster_and_its_driver_send_nothing_to_any_other_address(tmp_path):
    small = "ray start --num-cpus=1 --object-store-memory=100000000"
    starts = re.sub(r"^fedkeel .*", "", manuals_commands(), flags=re.MULTILINE)
    starts = re.sub(r"\b(HEAD|NODE)\b", HEAD, starts).replace("ray start", small)
    calls = "connect,sendto,sendmsg,sendmmsg,write"
    # The namespace's processes, strace among them, all end with its first.
    script = f"""{NETWORK}
        strace -D -f --seccomp-bpf -yy -s 0 -e trace={calls} -o {tmp_path}/calls sh -ec "$0" "$1"
    """
    alone = "unshare", "--net", "--pid", "--fork", "--kill-child", "--mount-proc"
    with tempfile.TemporaryDirectory() as folder:  # Short, since it will hold sockets.
        variables = {"PATH": f"{BIN}:/usr/sbin:/usr/bin:/sbin:/bin", "HOME": folder}
        variables |= {"RAY_TMPDIR": folder, "RAY_AUTH_TOKEN": secrets.token_hex(16)}
        inner = f'{starts}\n{sys.executable} -c "$0"'
        command = *alone, "sh", "-ec", script, inner, TASK
        done = subprocess.run(command, env=variables, capture_output=True, text=True)
    assert "2 nodes give 42" in done.stdout, done.stdout + done.stderr

    lines = (tmp_path / "calls").read_text().splitlines()
    # Ray finds its own address by connecting a UDP socket, which sends nothing.
    lines = [line for line in lines if not re.search(r"connect\(\d+<UDP", line)]
    named = r'inet_addr\("(.*?)"|AF_INET6, "(.*?)"|<(?:TCP|UDP)\S*?->\[?([\w.:]+?)\]?:\d+\]>'
    found = {"".join(each).removeprefix("::ffff:") for each in re.findall(named, "\n".join(lines))}
    assert HEAD in found
    assert found <= {HEAD, "127.0.0.1", "::1"}
    assert not [line for line in lines if re.search(r"htons\(53\)|:53\]>", line)]
