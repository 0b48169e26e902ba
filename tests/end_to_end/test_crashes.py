"""Kills, full disks and damaged files, with real processes."""

import random
import shutil
import signal

import grpc
import psutil
import pytest

from fedkeel.protocol.tasks import Kind
from fl_client.state_folder import StateFolder
from fl_server.storage.ledger import Ledger
from fl_server.store import store_of
from tests.support import toy, tripwire
from tests.support.daemons import calm_digests, digests, fedkeel, free_address, history, wait_until
from tests.support.raw import Raw, pack

EXACT = {"clients": 2, "deterministic": True, "lease_s": 600}
UPDATE = (
    "any(t and t.kind == 'training' and t.status == 'received' for t in args[1].tasks.values())"
)
COMMIT = "any(v.number for v in args[1].versions.values())"
# Sends even a toy's results in chunks, which pass through the spool.
STREAMING = "from fedkeel.protocol import pacing; pacing.CHUNK_BYTES = 4"

SERVER_POINTS = [
    ("fl_server.store.sqlite.rows:Rows.put", "after", 1),  # While the ledger is being made.
    ("fl_server.storage.ledger:Ledger.save", "before", 1, "args[1].manifest"),
    ("fl_server.storage.ledger:Ledger.save", "before", 1, "args[1].versions"),
    ("fl_server.storage.spool:Spool.begin", "after"),
    ("fl_server.storage.spool:Spool.begin", "after", 1, "'delta/w' in args[3].specs"),
    ("fl_server.storage.spool:SpooledFile.append", "after"),
    ("fl_server.storage.spool:SpooledFile.finish", "after"),
    ("fedkeel.tensors.blobs:Blobs.adopt", "after"),
    ("fedkeel.tensors.blobs:Blobs.stage", "after", 2),
    ("fedkeel.tensors.blobs:sync_folder", "before", 3),
    ("fl_server.storage.ledger:Ledger.save", "before", 1, UPDATE),
    ("fl_server.storage.ledger:Ledger.save", "after", 1, UPDATE),
    ("fl_server.aggregation.jobs:Aggregation.run", "after"),
    ("fl_server.storage.ledger:Ledger.save", "before", 1, COMMIT),
    (
        "fl_server.store.sqlite.rows:Rows.put",
        "after",
        1,
        "args[1].table == 'versions'",
    ),  # In mid-transaction.
    ("fl_server.storage.ledger:Ledger.save", "after", 1, COMMIT),
    ("pathlib:Path.unlink", "after", 2, "args[0].parent.name == 'blobs'"),  # In mid-collection.
]
CLIENT_POINTS = [
    ("fedkeel.tensors.blobs:Blobs.stage", "after"),
    ("fl_client.state_folder:StateFolder.put", "after", 2),
    ("pathlib:Path.replace", "before", 2, "args[1].name == 'journal.json'"),
    ("fl_client.state_folder:StateFolder.save", "after", 1, "args[1].outbox"),
    ("fl_client.state_folder:StateFolder.save", "before", 2, "not args[1].outbox"),
    ("fl_client.state_folder:StateFolder.save", "before", 2, "not args[1].candidate"),
    ("fl_client.state_folder:StateFolder.save", "after", 2, "not args[1].candidate"),
    ("fedkeel.tensors.blobs:Blobs.keep_only", "before", 3),
]


@pytest.mark.long
def test_a_kill_at_each_point_of_the_stores_changes_no_digest(daemons):
    address = free_address()
    settings = {"listen": address, "round": EXACT}
    steady, shaky = daemons.toy_client(address, "a", STREAMING), daemons.toy_client(address, "b")
    for point in SERVER_POINTS:
        server = daemons.server(prelude=tripwire.prelude(*point), rounds=10**6, **settings)
        assert server.wait() == -signal.SIGKILL, (point, server.output)
    shaky.kill()
    server = daemons.server(rounds=10**6, **settings)
    for point in CLIENT_POINTS:
        shaky = daemons.toy_client(address, "b", tripwire.prelude(*point))
        assert shaky.wait() == -signal.SIGKILL, (point, shaky.output)
    server.kill()
    rounds = len(history(daemons.state)) + 20
    server = daemons.server(rounds=rounds, **settings)
    for process in (daemons.toy_client(address, "b"), steady, server):
        process.finish()

    rough = digests(daemons.state)
    for name in "ab":
        client_folder = StateFolder(daemons.folder / name, name)
        assert client_folder.blobs.open(client_folder.journal.applied.digest)["n.alpha"] == rounds
        assert len(list(client_folder.blobs.folder.iterdir())) == 1
    assert len(list(daemons.state.glob("*/*"))) <= 6, "three versions and their statistics"
    assert rough == calm_digests(
        daemons, rounds, lambda at: [daemons.toy_client(at, name) for name in "ab"], round=EXACT
    )


@pytest.mark.long
def test_training_that_is_killed_again_and_again_ends_as_a_calm_run_does(daemons, device_data):
    data = {"a": device_data(["coat", "bag"], ["coat"]), "b": device_data(["shirt", "bag"])}
    settings = {"round": EXACT | {"lease_s": 8}, "evaluation": {"every": 2}}
    settings["method"] = {"rule": None}  # The default, which has state on the server.
    settings["training"] = {"schedule": "exponential"}  # A cosine's rates depend on `rounds`.

    def start_clients(address):
        return [daemons.client(address, name, folder) for name, folder in data.items()]

    address, draw = free_address(), random.Random(0)
    server = daemons.server(listen=address, rounds=10**6, **settings)
    a, b = start_clients(address)
    for victims in ([server], [a], [server], [server], [b], [server], [server, a, b]):
        # Each kill falls some tasks after the last, and so at a different point of a round.
        def tasks():
            with Ledger.reading(store_of(daemons.state)) as ledger:
                return ledger.run().next_task if ledger else 0

        later = tasks() + draw.randint(4, 9)
        wait_until(lambda: tasks() >= later)  # noqa: B023
        for victim in victims:
            victim.kill()
        if len(victims) == 3:
            rounds = len(history(daemons.state)) + 2
            server.command += ["--set", f"rounds={rounds}"]
        for victim in victims:
            victim.start()
    for process in (a, b, server):
        process.finish()
    rough = history(daemons.state)
    assert [row["weights"] for row in rough] == calm_digests(
        daemons, rounds, start_clients, **settings
    )
    assert [row["accuracy"] for row in rough] == [row["accuracy"] for row in history(daemons.state)]


def lone_client(daemons, width=2, names="a"):
    server = daemons.server(method={"norm": "gn"}, round={"clients": len(names), "lease_s": 600})
    clients = [Raw(server.address, name, "gn", width).join() for name in names]
    clients[0].initialise()
    return server, *clients


@pytest.mark.skipif(not hasattr(psutil.Process, "rlimit"), reason="needs Linux's prlimit")
@pytest.mark.parametrize("width", [2, 200_000], ids=["ledger", "blob"])
def test_a_full_disk_stops_the_server_and_loses_nothing(daemons, width):
    server, client = lone_client(daemons, width)
    client.train(1)
    task = client.task(Kind.TRAINING)
    limit = 4096 if width == 2 else 400_000
    psutil.Process(server.popen.pid).rlimit(psutil.RLIMIT_FSIZE, (limit, limit))
    with pytest.raises(grpc.RpcError):
        client.upload(task, toy.update(1, "gn", width))
    assert "space" in server.error()
    server.start()
    client = Raw(server.address, "a", "gn", width).join()
    assert client.task(Kind.TRAINING) == task
    assert (client.model(task)["w"] == 1).all()


def flip_a_bit(path):
    content = path.read_bytes()
    path.write_bytes(content[:-1] + bytes([content[-1] ^ 1]))


def test_a_damaged_update_costs_one_attempt(daemons):
    server, a, b = lone_client(daemons, names="ab")
    a.train(100)
    flip_a_bit(daemons.state / "blobs" / pack(toy.update(100, "gn"))[0].digest)
    b.train(200)
    server.expect("round abandoned.*damaged")
    a.train(1)
    b.train(3)
    assert a.model(a.task(Kind.TRAINING))["w"].tolist() == [2, 2]


def test_a_damaged_model_is_named_and_the_one_before_can_be_exported(daemons, tmp_path):
    server, client = lone_client(daemons)
    client.train(1)
    client.train(1)
    (digest,) = client.task(Kind.TRAINING).bundles
    server.kill()
    flip_a_bit(daemons.state / "blobs" / digest)
    server.start()
    assert f"{digest} is missing or damaged" in server.error()
    done = fedkeel("export", daemons.state, "--out", tmp_path / "m.safetensors")
    assert ("Wrote round 1" in done.stdout, digest in done.stderr) == (True, True)


def test_a_lost_disk_is_reported_at_both_ends_and_the_client_goes_on(daemons):
    server = daemons.server(rounds=10**6, round={"clients": 1})
    client = daemons.toy_client(server.address, "a")
    wait_until(lambda: history(daemons.state))
    client.kill()
    shutil.rmtree(daemons.folder / "a")
    done = len(history(daemons.state))
    client.start()
    server.expect("lost its stored state client=a")
    client.expect("personal state lost")
    wait_until(lambda: len(history(daemons.state)) > done + 2)
