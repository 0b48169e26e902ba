import json
import shutil

import pytest

from tests.compatibility.releases import (
    FIXTURES,
    INPUTS,
    LAST_RELEASE,
    RELEASED,
    Commands,
    has_history,
    unpack_released,
)


@pytest.fixture(scope="session")
def printed():
    """What the released commit printed about the fixtures."""
    return json.loads((FIXTURES / "printed.json").read_text())


@pytest.fixture
def stored(tmp_path):
    """A copy of the fixtures, with their inputs."""
    for source in (INPUTS, FIXTURES):
        shutil.copytree(source, tmp_path, dirs_exist_ok=True)
    return tmp_path


@pytest.fixture
def today(daemons):
    return Commands(daemons)


@pytest.fixture(scope="session")
def released_source(tmp_path_factory):
    if not has_history():
        pytest.skip(f"the released code is not here; this needs a git clone that has {RELEASED}")
    return unpack_released(tmp_path_factory.mktemp("released"))


@pytest.fixture
def released(daemons, released_source):
    return Commands(daemons, released_source)


@pytest.fixture(scope="session")
def last_source(tmp_path_factory):
    if not has_history(LAST_RELEASE):
        pytest.skip(f"the last release is not here; this needs a git clone that has {LAST_RELEASE}")
    return unpack_released(tmp_path_factory.mktemp("last"), LAST_RELEASE)


@pytest.fixture
def last(daemons, last_source):
    return Commands(daemons, last_source)
