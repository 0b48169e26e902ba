"""What this process's machine gives it: cores and GPUs. It is read without importing torch."""

import math
import os
import platform
import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

ROOT = Path("/")  # Of /proc, /sys and /dev.

# Files that exist only where a GPU does. A CUDA toolkit makes none of them.
_NVIDIA_FILES = (
    "dev/nvidia[0-9]*",
    "dev/nvhost-gpu",  # Jetson, as is the next.
    "dev/nvgpu/igpu[0-9]*",
    "usr/lib/wsl/lib/libcuda.so.1",  # Windows puts its driver here for WSL.
)
_NVIDIA_VENDOR, _DISPLAY_CLASS = "0x10de", "0x03"  # PCI's numbers.
_LENT_TO_A_GUEST = "vfio-pci", "pci-stub"  # The drivers that hold a card for a virtual machine.


def in_container() -> bool:
    files = ".dockerenv", "run/.containerenv", "run/systemd/container"
    return "KUBERNETES_SERVICE_HOST" in os.environ or any((ROOT / f).exists() for f in files)


def cores() -> int:
    """Returns how many cores this process may keep busy, by its affinity and its CPU quota."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([allowed or 1, *map(math.ceil, _quotas())])


def _quotas() -> Iterator[float]:
    """Yields the quota, in cores, of this process's control group and of each above it.

    A container sees its own group at the top of the mount, and may not see the path to it.
    """
    try:
        lines = (ROOT / "proc/self/cgroup").read_text(errors="replace").splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, group = line.split(":", 2)
        if not controllers:  # Version 2.
            mount, names = "sys/fs/cgroup", ["cpu.max"]
        elif "cpu" in controllers.split(","):
            mount, names = "sys/fs/cgroup/cpu", ["cpu.cfs_quota_us", "cpu.cfs_period_us"]
        else:
            continue
        own = Path(group.lstrip("/"))
        for level in (own, *own.parents):
            with suppress(OSError, ValueError):  # No quota is written as "max", or as -1.
                text = " ".join((ROOT / mount / level / name).read_text() for name in names)
                quota, period = map(int, text.split())
                if quota > 0 and period > 0:
                    yield quota / period


def gpus_are_hidden() -> bool:
    """Says whether CUDA_VISIBLE_DEVICES asks for no GPU. Slurm writes that as NoDevFiles."""
    return os.environ.get("CUDA_VISIBLE_DEVICES", "all").strip() in ("", "-1", "NoDevFiles")


def has_nvidia_gpu() -> bool:
    """Says whether the machine has one, with or without a driver that works."""
    if any(any(ROOT.glob(pattern)) for pattern in _NVIDIA_FILES):
        return True
    # A container sees all of its host's cards on the bus, also those that it was not given.
    return not in_container() and any(map(_is_nvidia_gpu, ROOT.glob("sys/bus/pci/devices/*")))


def _is_nvidia_gpu(card: Path) -> bool:
    try:
        vendor, kind = ((card / name).read_text().strip() for name in ("vendor", "class"))
    except OSError:
        return False
    is_lent = (card / "driver").resolve().name in _LENT_TO_A_GUEST
    return vendor == _NVIDIA_VENDOR and kind.startswith(_DISPLAY_CLASS) and not is_lent


def has_amd_gpu() -> bool:
    """Says whether the machine has one. The graphics in an AMD processor count too."""
    return (ROOT / "dev/kfd").exists()


def has_apple_gpu() -> bool:
    return sys.platform == "darwin" and platform.machine() == "arm64"


def may_use_gpu() -> bool:
    """Returns False if --device auto is sure to mean the CPU."""
    return not gpus_are_hidden() and (has_nvidia_gpu() or has_amd_gpu() or has_apple_gpu())
