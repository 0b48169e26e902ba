"""Cores and GPUs, read from made-up copies of /proc, /sys and /dev."""

import os

import pytest

from fedkeel.process import machine
from tests.support.machine import card, pretend

V1 = "sys/fs/cgroup/cpu/cpu.cfs_"


@pytest.mark.parametrize(
    ("group", "files", "cores"),
    [
        ("0::/", {}, 64),
        ("0::/", {"sys/fs/cgroup/cpu.max": "max 100000\n"}, 64),
        ("0::/", {"sys/fs/cgroup/cpu.max": "250000 100000\n"}, 3),
        ("0::/", {"sys/fs/cgroup/cpu.max": "10000 100000\n"}, 1),
        ("0::/", {"sys/fs/cgroup/cpu.max": "9900000 100000\n"}, 64),
        ("0::/a/b", {"sys/fs/cgroup/a/cpu.max": "4 1", "sys/fs/cgroup/a/b/cpu.max": "8 1"}, 4),
        ("0::/a", {"sys/fs/cgroup/other/cpu.max": "4 1"}, 64),
        ("3:cpu,cpuacct:/docker/1f", {f"{V1}quota_us": "2000\n", f"{V1}period_us": "1000\n"}, 2),
        ("3:cpu:/", {f"{V1}quota_us": "-1\n", f"{V1}period_us": "1000\n"}, 64),
    ],
)
def test_cores_follow_the_tightest_quota(group, files, cores, monkeypatch, tmp_path):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(64), raising=False)
    pretend(monkeypatch, tmp_path, {"proc/self/cgroup": f"5:memory:/\n{group}\n", **files})
    assert machine.cores() == cores


@pytest.mark.parametrize(
    ("files", "has_one"),
    [
        ({"dev/nvidia0": ""}, True),
        ({"dev/nvidia3": "", ".dockerenv": ""}, True),
        ({"dev/nvhost-gpu": ""}, True),
        (card("0x10de", "0x030200"), True),  # Its driver is missing.
        (card("0x10de", "0x030200") | {".dockerenv": ""}, False),  # It is the host's.
        (card("0x10de", "0x020000"), False),  # A network card.
        (card("0x1a03", "0x030000"), False),  # A server's console.
        ({"usr/local/cuda/lib64/stubs/libcuda.so": "", "dev/nvidiactl": ""}, False),
    ],
)
def test_only_hardware_counts_as_a_gpu(files, has_one, monkeypatch, tmp_path):
    pretend(monkeypatch, tmp_path, files)
    assert machine.has_nvidia_gpu() == machine.may_use_gpu() == has_one


def test_a_card_that_is_lent_to_a_virtual_machine_does_not_count(monkeypatch, tmp_path):
    pretend(monkeypatch, tmp_path, card("0x10de", "0x030000"))
    next(tmp_path.glob("sys/bus/pci/devices/*")).joinpath("driver").symlink_to("../vfio-pci")
    assert not machine.has_nvidia_gpu()
