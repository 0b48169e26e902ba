"""A fleet of the last release is upgraded in the middle of a round, one machine at a time."""

import pytest

from fl_lab.admin.connection import connect
from tests.compatibility.releases import finish
from tests.compatibility.test_stored_state import assert_went_on
from tests.support.daemons import contents, free_address

TOO_OLD = "the device runs an older Fedkeel than the server; upgrade the device"


@pytest.mark.long
def test_each_side_waits_for_the_other_and_the_run_goes_on(stored, today, last, printed):
    flags = "--listen", free_address()
    old_server = last.server("fleet.toml", "server", *flags)
    old_north = last.fleet_client(old_server, "north")
    south = today.fleet_client(old_server, "south")
    old_north.expect("joined")
    south.expect("waiting for the server .*it runs an older Fedkeel than this device")

    old_server.kill()
    state = contents(stored / "devices/north")
    server = today.server("fleet.toml", "server", *flags)
    south.expect("joined")
    assert TOO_OLD in old_north.error(), "it had joined, and was polling"
    old_north.start()
    assert TOO_OLD in old_north.error(), "it was asking what there is to train"
    assert contents(stored / "devices/north") == state

    assert server.output.count("device turned away client=north") == 1
    fleet = connect(stored / "server")
    assert fleet.status()["unfit"] == {"north": TOO_OLD}
    assert [(row["state"], row["why"]) for row in fleet.clients("north")] == [("unfit", TOO_OLD)]

    finish(north := today.fleet_client(server, "north"), south, server)
    assert_went_on(stored / "server", printed["fleet"])
    assert "trained client=north round=5" not in north.output, "its update was stored"
    assert "personal state lost" not in north.output + south.output
