"""The released commit's own code, run beside today's.

Digests depend on the hardware, so the released code computes the expected ones here.
"""

import shutil

import pytest

from tests.compatibility.releases import FIXTURES, HELD_LAYERS, INPUTS, finish, rows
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


def enrol(commands, server, name, *flags):
    invitation = answer("invite", commands.folder / "server", name).strip()
    return commands.client(server, name, "--invitation", invitation, *flags)


def test_the_released_client_trains_its_app_alone(folder, today, released):
    """It sets the manifest and builds the first weights too."""
    answer("authority", folder / "server")
    server = today.server("app.toml", "server", "--set=round.clients=1")
    finish(enrol(released, server, "north", "--app", folder / HELD_LAYERS), server)
    assert "tls=True" in server.output
    found = history(folder / "server")
    assert [(row["staleness"], row["test_samples"]) for row in found] == [({"north": 0}, 32)] * 2
    assert found[0]["weights"] != found[1]["weights"]


@pytest.mark.parametrize("names", [("released", "today"), ("today", "released")], ids="-".join)
def test_a_mixed_cohort_gets_the_weights_of_a_released_one(request, folder, today, released, names):
    """Whichever joins first, and so sets the manifest."""
    first, second = map(request.getfixturevalue, names)
    settings = "round.deterministic=true", "model.name=mlp"
    by_site = f"simulation.data={folder / 'sites'}", "simulation.partition=folders"
    reference = released.run(
        "fleet.toml", "reference", *settings, *by_site, "simulation.processes=1"
    )
    answer("authority", folder / "server")
    server = today.server("fleet.toml", "server", *[f"--set={setting}" for setting in settings])
    north = enrol(first, server, "north")
    north.expect("joined")
    finish(enrol(second, server, "south"), north, server, reference)
    assert "tls=True" in server.output
    assert_same_rounds(folder / "server", folder / "reference", rounds=6)


def test_the_released_client_follows_the_new_defaults_for_given_weights(folder, today, released):
    """It has to be sent their lower rate, and their small batch share."""
    answer("export", FIXTURES / "runs" / "table", "--out", weights := folder / "w.safetensors")
    settings = "model.name=mlp", f"model.weights={weights}", "round.clients=1", "rounds=2"
    settings += ("round.quorum=1",)
    for name, commands in (("old", released), ("new", today)):
        flags = [f"--set={setting}" for setting in (*settings, "round.deterministic=true")]
        server = today.server("fleet.toml", name, *flags)
        shutil.rmtree(folder / "devices", ignore_errors=True)
        finish(commands.client(server, "north", "--id=north"), server)
    assert_same_rounds(folder / "old", folder / "new", rounds=2)


def test_the_released_client_is_told_to_upgrade_for_personal_serving(folder, today, released):
    server = today.server("fleet.toml", "server", "--set=serving.personal=true")
    error = released.fleet_client(server, "north", "--id=north").error()
    assert "cannot follow the server's serving" in error
    assert "install the server's version" in error


def test_the_released_client_is_told_to_upgrade_for_privacy(folder, today, released):
    flags = "--set=privacy.masking=true", "--set=round.clients=3", "--set=round.quorum=3"
    error = released.fleet_client(
        today.server("fleet.toml", "server", *flags), "north", "--id=north"
    ).error()
    assert "cannot follow the server's privacy" in error


def test_a_deterministic_run_on_a_table_keeps_its_digests(folder, today, released):
    finish(today.run("table.toml", "today"), released.run("table.toml", "reference"))
    assert_same_rounds(folder / "today", folder / "reference", rounds=2)


def test_a_deterministic_run_on_images_keeps_its_digests(folder, today, released, images):
    data = f"simulation.data={images}"
    finish(
        today.run("images.toml", "today", data, "training.flip=true"),
        released.run("images.toml", "reference", data),
    )
    assert_same_rounds(folder / "today", folder / "reference", rounds=2)


def test_a_stored_run_goes_on_to_the_released_digests(stored, today, released):
    """Only digests show that each client kept its own state, which hardly moves a loss."""
    shutil.copytree(stored / "runs/table", stored / "reference")
    finish(
        today.run("table.toml", "runs/table", "rounds=4"),
        released.run("table.toml", "reference", "rounds=4"),
    )
    assert_same_rounds(stored / "runs/table", stored / "reference", rounds=4)
