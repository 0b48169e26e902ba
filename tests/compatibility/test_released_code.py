"""A deterministic run has the digests that the first release gave it.

Digests depend on the hardware, so the released code computes the expected ones here.
"""

import shutil

import numpy as np
import pytest
from safetensors.numpy import load_file

from tests.compatibility.releases import FIXTURES, INPUTS, finish, rows
from tests.support.daemons import answer


@pytest.fixture
def folder(tmp_path):
    """The inputs and two sites' tables, with no stored state."""
    shutil.copytree(INPUTS, tmp_path, dirs_exist_ok=True)
    for name in ("north", "south"):
        shutil.copytree(FIXTURES / "sites" / name, tmp_path / "sites" / name)
    return tmp_path


def history(folder):
    return rows(answer("history", folder, "--json"))


def assert_same_rounds(folder, reference, rounds):
    found, expected = history(folder), history(reference)
    assert len(expected) == rounds
    assert [row["weights"] for row in found] == [row["weights"] for row in expected]
    for key in ("loss", "test_loss", "accuracy", "test_samples"):
        assert found[-1][key] == pytest.approx(expected[-1][key]), key


def assert_close_weights(folder, reference):
    """A masked sum is rounded otherwise than it was."""
    for each in (folder, reference):
        answer("export", each, "--out", each / "model.safetensors")
    found, expected = (load_file(each / "model.safetensors") for each in (folder, reference))
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        np.testing.assert_allclose(found[name], tensor, 1e-4, 1e-5, err_msg=name)


@pytest.mark.long
def test_real_devices_get_the_weights_of_a_released_simulation(folder, today, released):
    settings = "round.deterministic=true", "model.name=mlp"
    by_site = f"simulation.data={folder / 'sites'}", "simulation.partition=folders"
    reference = released.run(
        "fleet.toml", "reference", *settings, *by_site, "simulation.processes=1"
    )
    flags = [f"--set={setting}" for setting in (*settings, "privacy.masking=false")]
    server = today.server("fleet.toml", "server", *flags)
    devices = [
        today.client(server, name, "--id", name, "--allow-clear") for name in ("north", "south")
    ]
    finish(*devices, server, reference)
    assert_same_rounds(folder / "server", folder / "reference", rounds=6)


def test_a_deterministic_run_on_a_table_keeps_its_digests(folder, today, released):
    finish(today.run("table.toml", "today"), released.run("table.toml", "reference"))
    assert_same_rounds(folder / "today", folder / "reference", rounds=2)


def test_a_deterministic_run_on_images_keeps_its_digests(folder, today, released, images):
    data = f"simulation.data={images}"
    finish(
        today.run("images.toml", "today", data, "training.flip=true", "method.rule=fedavg"),
        released.run("images.toml", "reference", data),
    )
    assert_same_rounds(folder / "today", folder / "reference", rounds=2)


@pytest.mark.long
def test_a_stored_run_goes_on_to_the_released_digests(stored, today, released):
    """Only digests show that each client kept its own state, which hardly moves a loss."""
    shutil.copytree(stored / "runs/table", stored / "reference")
    finish(
        today.run("table.toml", "runs/table", "rounds=4"),
        released.run("table.toml", "reference", "rounds=4"),
    )
    assert_same_rounds(stored / "runs/table", stored / "reference", rounds=4)
