"""A server and its devices speak one revision of the protocol."""

import sys

import grpc

from fedkeel.errors import Reason
from fedkeel.protocol import wire
from fedkeel.v1 import federation_pb2 as pb
from fedkeel.v1.federation_pb2_grpc import FederationServiceStub
from fl_lab.admin.connection import connect
from tests.support.daemons import SERVER, free_address, history
from tests.support.raw import Raw, refused

NEWER = "from fedkeel.protocol import wire; wire.REVISION += 1"
ONE_ROUND = {"rounds": 1, "round": {"clients": 1}}


def test_a_newer_device_waits_until_the_server_is_upgraded(daemons):
    address = free_address()
    server = daemons.server(listen=address, **ONE_ROUND)
    device = daemons.toy_client(server.address, "a", NEWER)
    device.expect("waiting for the server .*it runs an older Fedkeel than this device")
    why = "the device runs a newer Fedkeel than the server; upgrade the server"
    assert connect(daemons.state).status()["unfit"] == {"a": why}

    server.kill()
    server = daemons.server("--stay", listen=address, prelude=NEWER, **ONE_ROUND)
    assert daemons.toy_client(server.address, "b").wait() == 1, "an older device stops"
    assert "device turned away client=b" in server.output
    device.finish()
    assert len(history(daemons.state)) == 1


def test_every_call_is_checked_and_a_refused_one_changes_nothing(daemons):
    client = Raw(daemons.server(**ONE_ROUND).address, "a").join().initialise()
    task = client.training_task()
    client.caller.revision = 0
    for call in (client.join, client.poll, client.leave, lambda: client.upload(task, {})):
        with refused(Reason.PROTOCOL, "upgrade the device"):
            call()
    fleet = connect(daemons.state)
    assert fleet.status()["unfit"].keys() == {"a"}
    client.caller.revision = wire.REVISION
    assert client.poll().task == task
    assert fleet.status()["unfit"] == {}


def test_a_server_with_no_run_shows_the_address_of_a_device_that_gives_no_name(daemons):
    flags = "--state", daemons.state, "--listen", "127.0.0.1:0"
    server = daemons.start(sys.executable, "-c", SERVER.format("pass"), *flags)
    with grpc.insecure_channel(server.address, [("grpc.enable_http_proxy", 0)]) as channel:
        stub, fleet = FederationServiceStub(channel), connect(daemons.state)
        with refused(Reason.PROTOCOL, "upgrade the device"):
            stub.Describe(pb.DescribeRequest(revision=1), timeout=30)
        rows = [(row["name"], row["state"]) for row in fleet.clients()]
        assert rows == [("a device at 127.0.0.1", "unfit")]
        with refused(Reason.BUSY):
            stub.Describe(pb.DescribeRequest(revision=wire.REVISION, client="a"), timeout=30)
        assert fleet.clients() == []
