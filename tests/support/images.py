"""Builds deploy/Dockerfile with buildah, which needs neither a daemon nor a registry.

The base is a Debian from debootstrap. Images and their containers are kept in a folder, and are
built again when a file that goes into them has changed.
"""

import ast
import hashlib
import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from tests.support.paths import ROOT

BASE = "localhost/fedkeel-test-base"
VENV = "/opt/fedkeel"  # Where the systemd units expect it.
_SOURCES = "deploy/Dockerfile", "pyproject.toml", "common", "fl_server", "fl_client", "fl_lab"


def output(*words, **options):
    done = subprocess.run([*map(str, words)], capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout.strip()


def _pip_settings():
    """Returns this machine's settings for pip as variables, and the paths that they name."""
    lines = output(sys.executable, "-m", "pip", "config", "list").splitlines()
    pairs = (line.partition(".")[2].split("=", 1) for line in lines)
    settings = {f"PIP_{k.upper().replace('-', '_')}": ast.literal_eval(v) for k, v in pairs}
    words = [word for text in settings.values() for word in text.split()]
    paths = {word for word in words if word.startswith("/")}
    # An index in a folder links to files beside that folder.
    paths |= {os.path.dirname(w.removeprefix("file://")) for w in words if w.startswith("file://")}
    return settings, sorted(filter(os.path.exists, paths))


def _digest_of_sources():
    names = output("git", "ls-files", "-co", "--exclude-standard", *_SOURCES, cwd=ROOT).split("\n")
    contents = ((ROOT / name).read_bytes() for name in sorted(names) if (ROOT / name).exists())
    return hashlib.sha256(b"".join(contents)).hexdigest()[:12]


class Images:
    def __init__(self, folder):
        self._folder = folder
        places = "--root", folder / "root", "--runroot", folder / "run"
        self.buildah = "buildah", *places, "--storage-driver", "vfs"
        self._tag = _digest_of_sources()
        self._pip, self._pip_paths = _pip_settings()

    def _has(self, kind, name):
        command = [*self.buildah, "inspect", "--type", kind, name]
        return subprocess.run(command, capture_output=True).returncode == 0

    def _build_base(self):
        container = output(*self.buildah, "from", "scratch")
        root = Path(output(*self.buildah, "mount", container))
        packages = "--include=python3-venv,ca-certificates,systemd,systemd-sysv,dbus"
        output("debootstrap", "--variant=minbase", packages, "bookworm", root)
        shutil.rmtree(root / "var/cache/apt/archives")
        output("chroot", root, "/usr/bin/python3", "-m", "venv", VENV)
        variables = {"PATH": f"{VENV}/bin:/usr/sbin:/usr/bin", **self._pip}
        output(
            *self.buildah, "config", *(f"--env={k}={v}" for k, v in variables.items()), container
        )
        output(*self.buildah, "commit", "--rm", container, BASE)

    def container(self, target):
        """Returns the name of a container of one of the Dockerfile's targets."""
        name = f"{target}-{self._tag}"
        if self._has("container", name):
            return name
        for old in re.findall(rf"\b{target}-[0-9a-f]{{12}}$", self._containers(), re.MULTILINE):
            output(*self.buildah, "rm", old)
            output(*self.buildah, "rmi", old)
        if not self._has("image", BASE):
            self._build_base()
        output(
            *(*self.buildah, "build", "--isolation=chroot", "--pull-never", "--target", target),
            *("--build-arg", f"BASE={BASE}", "--build-arg", "TORCH_INDEX"),
            *(f"--volume={path}:{path}:ro" for path in self._pip_paths),
            *("--file", ROOT / "deploy" / "Dockerfile", "--tag", name, ROOT),
        )
        return output(*self.buildah, "from", "--pull-never", "--name", name, name)

    def _containers(self):
        return output(*self.buildah, "containers", "--format", "{{.ContainerName}}")

    def root_of(self, target):
        return Path(output(*self.buildah, "mount", self.container(target)))

    def settings_of(self, target):
        """Returns the image's entry point, user, variables and working folder."""
        inspected = output(*self.buildah, "inspect", self.container(target))
        return json.loads(inspected)["OCIv1"]["config"]
