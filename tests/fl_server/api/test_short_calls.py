"""The calls that save a round trip, and polls that renew a lease, against a real server."""

import re

import psutil
import pytest

from benchmarks.rounds import start_devices
from fedkeel.errors import Reason
from fedkeel.protocol import wire
from fedkeel.protocol.tasks import Kind
from fedkeel.v1 import federation_pb2 as pb
from tests.fl_server.api.test_protocol import BAD_UPDATES, federation
from tests.support import toy
from tests.support.daemons import answer, free_address, history, wait_until
from tests.support.raw import pack, refused


def submit_whole(client, task, bundle, data, loss=1.0):
    offer = pb.Offer(caller=client.caller, task=task.id, version=task.version, loss=loss)
    offer.bundle.CopyFrom(bundle)
    client.stub.SubmitWhole(pb.SubmitWholeRequest(offer=offer, data=data), timeout=60)


def test_a_whole_upload_is_checked_as_a_streamed_one_is_and_counts_once(daemons):
    _, good, *bad = federation(daemons, "abcdefghijk", "bn", quorum=1)
    for client, (arrays, loss, cause) in zip(bad, BAD_UPDATES, strict=False):
        with refused(Reason.INVALID, cause):
            submit_whole(client, client.task(Kind.TRAINING), *pack(arrays), loss)
    bundle, data = pack(toy.update(3, "bn"))
    with refused(Reason.INVALID, "expected all"):
        submit_whole(bad[-1], bad[-1].task(Kind.TRAINING), bundle, data[:-1])
    task = good.task(Kind.TRAINING)
    with refused(Reason.DAMAGED_TRANSFER):
        submit_whole(good, task, bundle, data[::-1])
    for _ in range(2):
        submit_whole(good, task, bundle, data)
    with refused(Reason.CONFLICT):
        submit_whole(good, task, *pack(toy.update(4, "bn")))
    assert good.model(good.task(Kind.TRAINING))["w"].tolist() == [3, 3]


@pytest.mark.parametrize("width", [2, 300_000])
def test_the_first_chunk_and_the_rest_make_the_bundle(daemons, width):
    _, client = federation(daemons, norm="gn", width=width)
    (digest,) = client.task(Kind.TRAINING).bundles
    first = client.stub.FetchFirst(pb.FetchFirstRequest(caller=client.caller, digest=digest))
    assert len(first.data) == min(4 * width, wire.CHUNK_BYTES)
    assert first.data + client.fetch(digest, len(first.data))[1] == client.fetch(digest)[1]
    with refused(Reason.UNKNOWN_DIGEST):
        client.stub.FetchFirst(pb.FetchFirstRequest(caller=client.caller, digest="../lock"))


def test_accepted_moments_are_answered_with_the_training_task(daemons):
    _, client = federation(daemons)
    task, moments = client.task(Kind.STATISTICS), wire.statistics_message(toy.statistics())
    request = pb.SubmitStatisticsRequest(caller=client.caller, task=task.id, statistics=moments)
    following = client.stub.SubmitStatistics(request).next
    assert wire.read_poll_answer(following) == client.poll()
    assert following.task.kind == pb.TASK_KIND_TRAINING
    assert following.settings_digest


def test_updates_that_are_written_over_earlier_ones_stay_whole(daemons):
    width = 300_000  # Two chunks.
    _, client = federation(daemons, norm="gn", width=width)
    for change in range(1, 5):
        client.train(change)
    assert set(client.model(client.task(Kind.TRAINING))["w"].tolist()) == {10}
    assert len([*(daemons.state / "blobs").glob(".*")]) <= 2, "spares do not pile up"


COUNTING = (
    "from fl_server.api.service import Service; beat, poll = Service.Heartbeat, Service.Poll;"
    "Service.Heartbeat = lambda *a: print('beat', flush=True) or beat(*a);"
    "Service.Poll = lambda *a: print(f'poll\\nasks {a[1].wait_s}', flush=True) or poll(*a)"
)


def test_an_idle_device_keeps_its_lease_on_one_connection_with_no_heartbeats(daemons):
    rules = {"clients": 1, "lease_s": 2}
    server = daemons.server(prelude=COUNTING, rounds=10**6, method={"norm": "bn"}, round=rules)
    assert server.address
    answer("pause", daemons.state)
    device = start_devices(daemons, server.address, first=0, count=1, megabytes=0.01)
    wait_until(lambda: server.output.count("poll\n") >= 6)
    assert server.output.count("beat\n") <= 1, "one may fall between two polls"
    assert '"online"' in answer("clients", daemons.state, "--json")
    assert len(psutil.Process(device.popen.pid).net_connections()) == 1
    answer("resume", daemons.state)
    wait_until(lambda: history(daemons.state))


def test_a_device_takes_up_the_lease_of_a_server_that_has_started_again(daemons):
    def server_with(lease_s):
        rules = {"clients": 2, "lease_s": lease_s}
        return daemons.server(listen=address, prelude=COUNTING, method={"norm": "bn"}, round=rules)

    address = free_address()
    server = server_with(0.5)
    start_devices(daemons, address, first=0, count=1, megabytes=0.01)
    wait_until(lambda: server.output.count("poll\n") >= 3)
    server.kill()
    server = server_with(40)
    wait_until(lambda: float([0, *re.findall(r"asks (\S+)\n", server.output)][-1]) == 20)
