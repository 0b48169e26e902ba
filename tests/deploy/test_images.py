"""The services of compose.yaml, each started from its real image, with its own command and user."""

import os
import re

import psutil
import pytest
import yaml
from safetensors.numpy import load_file

from tests.support.daemons import history, wait_until
from tests.support.images import VENV, output
from tests.support.paths import ROOT

pytestmark = [pytest.mark.deploy, pytest.mark.timeout(3600)]

DEPLOY = ROOT / "deploy"
SERVICES = yaml.safe_load((DEPLOY / "compose.yaml").read_text())["services"]
USER = 10001


def command_of(name, built, volumes, **variables):
    """Returns what compose would run for a service, with the hardening that buildah has."""
    service = SERVICES[name]
    target, flags = service["build"]["target"], []
    for volume in service["volumes"]:
        source, place = volume.split(":", 1)
        folder = DEPLOY / source if source.startswith(".") else volumes / source
        if not folder.exists():  # A new volume takes the owner that its place has in the image.
            folder.mkdir()
            owner = (built.root_of(target) / place.partition(":")[0][1:]).stat()
            os.chown(folder, owner.st_uid, owner.st_gid)
        flags.append(f"--volume={folder}:{place}")
    variables = service.get("environment", {}) | {"TZ": "UTC"} | variables
    flags += [f"--env={name}={value}" for name, value in variables.items()]
    flags += [f"--cap-drop={capability}" for capability in service.get("cap_drop", ())]
    start = service.get("entrypoint") or built.settings_of(target)["Entrypoint"]
    words = [word.replace("$$", "$") for word in (*start, *service.get("command", ()))]
    return *built.buildah, "run", "--isolation=chroot", *flags, built.container(target), *words


def test_the_servers_image_has_no_torch(built):
    packages = [path.name for path in built.root_of("server").glob(f"{VENV[1:]}/lib/*/*/*")]
    assert "fl_server" in packages
    assert "torch" not in packages


def test_the_composed_services_train_under_tls_as_their_own_user(built, daemons, inside, tmp_path):
    output(*inside, *command_of("prepare", built, tmp_path))
    server = daemons.start(*inside, *command_of("server", built, tmp_path))
    server.expect(r"listening address=0.0.0.0:7070 tls=True")
    # All share one network, where compose would give each a name and ports of its own.
    shared = {"FEDKEEL_SERVER": "127.0.0.1:7070", "FEDKEEL_METRICS": "0.0.0.0:0"}
    devices = {
        name: daemons.start(*inside, *command_of(name, built, tmp_path, **shared))
        for name in ("north", "south", "east")
    }
    for device in devices.values():
        device.expect("joined")
    server.expect("evaluated round=4 ")

    for process in (server, *devices.values()):
        daemon = psutil.Process(process.popen.pid).children(recursive=True)
        (uids,) = {p.uids() for p in daemon if re.fullmatch("fl-(server|client)", p.name())}
        assert set(uids) == {USER}
    rows = history(next((tmp_path / "server" / "runs").iterdir()))
    assert [row["applied"] for row in rows[:4]] == [3] * 4
    assert rows[3]["accuracy"] > 0.2, "twice what chance gives"
    model = tmp_path / "north" / "model.safetensors"
    wait_until(model.exists)
    assert load_file(model)
    check = SERVICES["server"]["healthcheck"]["test"][1:]
    assert "sample" in output(*inside, *command_of("server", built, tmp_path)[:-1], *check)
