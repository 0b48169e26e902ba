"""Faults that must be named: stuck and bounded clients, and aggregations and methods that fail."""

import json
import threading

import pytest

from fedkeel.errors import UserError
from fedkeel.methods.rules.fedavg import FedAvg
from fedkeel.protocol.tasks import Kind
from fedkeel.settings.config import Config
from fedkeel.v1 import federation_pb2 as pb
from fl_lab.admin import display
from fl_server.core.effects import Barrier, Bounded, Commit, Serve, Start, Stuck, Unstuck
from fl_server.federation.events import Caller
from fl_server.monitoring import fleet_view
from tests.support import toy
from tests.support.daemons import answer, history, wait_until
from tests.support.raw import Raw
from tests.support.story import Story


def status(story):
    return fleet_view.status(story.core, "")


def hang(story, name):
    story.hung[name] = story.poll(name).task.id


def idle(story, seconds, *names):
    """These clients poll, as sound ones do, and do any training that they are given."""
    for _ in range(seconds):
        story.wait(1)
        for name in names:
            if (task := story.poll(name).task) and task.kind == Kind.TRAINING:
                story.train(name)


@pytest.mark.parametrize("deterministic", [False, True])
def test_a_hung_client_that_stalls_the_run_is_named_at_every_moment(deterministic):
    story = Story("abh", "bn", clients=3, deadline_s=10, deterministic=deterministic)
    hang(story, "h")
    for second in range(1, 50):
        idle(story, 1, "a", "b")
        assert status(story).waiting_for == ["h"]
        assert status(story).stuck == ["h"] * (second > 20)
    assert [note.client for note in story.noted(Stuck)] == ["h"]
    assert status(story).clients["stuck"] == 1


def test_a_client_that_keeps_an_ended_task_is_stuck_after_two_leases_and_until_it_polls():
    story = Story("ah", "bn", 99, clients=1, over_select=2, lease_s=3, max_staleness=0)
    hang(story, "h")
    idle(story, 7, "a")
    assert status(story).stuck == []
    idle(story, 1, "a")
    assert (status(story).stuck, status(story).waiting_for) == (["h"], ["a"])
    del story.hung["h"]
    story.poll("h")
    assert (status(story).stuck, story.noted(Unstuck)) == ([], [Unstuck("h")])


def test_a_slow_client_is_called_stuck_only_until_it_has_finished_once():
    story = Story("s", "bn", clients=1, deadline_s=10, deterministic=True)
    for _ in range(3):
        task = story.poll("s").task
        story.wait(30)
        story.submit("s", task)
    assert (len(story.noted(Stuck)), story.version) == (1, 3)


def test_a_stuck_client_that_falls_silent_is_offline():
    story = Story("h", "bn", clients=1, deadline_s=2, lease_s=3)
    story.wait(6)
    story.silent.add("h")
    assert status(story).stuck == ["h"]
    story.wait(3)
    assert (status(story).stuck, status(story).waiting_for) == ([], ["h"])


@pytest.mark.parametrize("deterministic", [False, True])
def test_the_evaluator_that_a_finished_run_waits_for_is_named(deterministic):
    story = Story(
        "ae", "bn", 1, samples={"e": 0}, tests={"e": 5}, clients=1, deterministic=deterministic
    )
    story.core.leave(Caller("e", 1))
    story.train("a")
    assert (status(story).phase, status(story).waiting_for) == ("evaluation", ["e"])


def test_those_who_wait_at_the_barrier_are_not_waited_for():
    story = Story("ah", clients=2, barrier=True)
    story.do("a", Kind.STATISTICS)
    assert status(story).waiting_for == ["h"]


def test_a_resting_client_is_named_and_unblock_ends_its_rest():
    story = Story("ar", "bn", clients=2, deterministic=True)
    story.train("a")
    for _ in range(3):
        story.fail("r")
    assert (status(story).waiting_for, story.holders()) == (["r"], [])
    assert story.core.control.unblock("r") == "'r' can be drawn again."
    story.settle()
    assert story.holders() == ["r"]
    story.core.leave(Caller("r", 1))
    assert "it is offline" in story.core.control.unblock("r")


def test_what_each_job_bounds_is_recorded_until_a_round_without_it():
    story = Story("ab", rounds=2, clients=2, barrier=True)
    story.bounded = {Barrier: {"b": "its statistics"}, Commit: {"b": "its update"}}
    for expected in ({"b": "its statistics and its update"}, {}):
        for kind in (Kind.STATISTICS, Kind.TRAINING):
            story.do("a", kind)
            story.do("b", kind)
        assert story.core.state.current.bounded == dict(status(story).bounded) == expected
        story.bounded = {Serve: {"a": "its statistics"}}
    story.do("a", Kind.STATISTICS)
    story.do("b", Kind.STATISTICS)
    assert story.versions[2].bounded == {"a": "its statistics"}
    assert [note[:2] for note in story.noted(Bounded)] == [(1, "b"), (1, "b"), (2, "a")]
    assert [client.times_bounded for client in story.core.state.clients.values()] == [1, 1]


@pytest.mark.parametrize("job", [Commit, Barrier, Serve])
def test_a_job_that_always_fails_is_tried_five_times_ever_more_slowly(job):
    story = Story("a", rounds=1, clients=1, barrier=True)
    story.failing, times = job, []
    while not story.core.has_given_up:
        if task := story.poll("a").task:
            before = status(story).aggregation_failures
            story.submit("a", task)
            times += [story.now] * (status(story).aggregation_failures - before)
        else:
            story.wait(1)
    assert times == [0, 1, 3, 7, 15]
    assert "5 in a row: KeyError: 'w'" in display.status_text(status(story))


def test_a_job_that_works_again_has_all_its_tries_back():
    story = Story("a", "bn", clients=1)
    for _ in range(6):
        story.failing = (Start, Commit)
        story.train("a")
        story.failing = ()
        story.wait(1)
        story.train("a")
    assert (story.version, status(story).aggregation_failures) == (6, 0)


@pytest.mark.parametrize("hook", ["conflict", "resolved"])
def test_a_method_that_raises_while_the_file_is_read_is_named(hook, monkeypatch):
    monkeypatch.setattr(FedAvg, hook, lambda self, _: {}["lost"])
    with pytest.raises(UserError, match=r"KeyError: 'lost' \(in .*test_stalls.py line"):
        Config.model_validate({"model": {"name": "simple-cnn"}, "preset": "paper"})


GN = {"method": {"norm": "gn"}, "round": {"clients": 1, "lease_s": 600}}
RAISING = """
import fl_server.core.program, fedkeel.methods.rules.fedavg as rule
fl_server.core.program.FIRST_WAIT_S = 0.01
errors = [SystemExit(0), StopIteration(), FileNotFoundError(2, 'no table'), MemoryError()]
def apply(self, *_):
    raise errors.pop() if errors else KeyError('w')
rule.FedAvg.apply = apply
"""


def test_a_rule_that_always_raises_is_shown_and_then_stops_the_server(daemons):
    server = daemons.server("--metrics=127.0.0.1:0", prelude=f"exec({RAISING!r})", **GN)
    client = Raw(server.address, "a", "gn").join().initialise()
    for tries in range(1, 5):
        client.train(1)
        server.expect(f"aggregation failed round=1 in_a_row={tries}")
    assert json.loads(answer("status", daemons.state, "--json"))["aggregation_failures"] == 4
    metrics = server.metrics
    assert metrics["fedkeel_aggregation_failures_total",] == 4
    assert metrics["fedkeel_aggregation_failures_in_a_row",] == 4
    client.train(1)
    assert (server.wait(), "Traceback" in server.output) == (1, False)
    assert server.output.splitlines()[-1].startswith(
        "error: the aggregation of round 1 failed 5 times in a row, last with KeyError: 'w' (in "
    )


def test_a_hook_that_the_core_calls_ends_the_server_with_one_line(daemons):
    prelude = (
        "import fedkeel.methods.norms.base as b; b.Norm.exchanges = lambda s, v: 1 / (1 - v) < 0"
    )
    server = daemons.server(prelude=prelude, **GN)
    Raw(server.address, "a", "gn").join().initialise().train(1)
    assert "a method raised ZeroDivisionError: division by zero (in <lambda>" in server.error()


BOUNDING = (
    "from fl_server.aggregation.jobs import Aggregation as A; run = A.run; "
    "A.run = lambda self, job: run(self, job)._replace(bounded={'a': 'its update'})"
)


def test_a_real_server_names_stuck_and_bounded_clients_everywhere(daemons):
    rules = {"clients": 1, "over_select": 2, "roster": 2, "lease_s": 2, "max_staleness": 0}
    server = daemons.server("--metrics=127.0.0.1:0", prelude=BOUNDING, **GN | {"round": rules})
    a = Raw(server.address, "a", "gn").join().initialise()
    hung = Raw(server.address, "hung", "gn").join()
    pulses = [pb.Pulse(caller=hung.caller, task=hung.task(Kind.TRAINING).id)]
    pulses.append(pb.Pulse(caller=a.caller))
    done = threading.Event()

    def beat():
        while not done.wait(0.2):
            a.stub.Heartbeat(pb.HeartbeatRequest(pulses=pulses))

    (beating := threading.Thread(target=beat)).start()
    try:
        a.upload(a.task(Kind.TRAINING), toy.update(1, "gn"))
        server.expect("client bounded client=a round=1 what='its update'")
        server.expect("client stuck client=hung")
        metrics, rows = server.metrics, answer("clients", daemons.state).splitlines()
        text = answer("status", daemons.state)
    finally:
        done.set()
        beating.join()
    assert (rows[1].split()[-5:-3], rows[2].split()[:2]) == (["1", "NOW"], ["hung", "stuck"])
    assert {("Stuck", "hung"), ("Bounded", "a (its update)")} <= {
        tuple(line.split(maxsplit=1)) for line in text.splitlines()
    }
    for series in (
        ("fedkeel_clients", "stuck"),
        ("fedkeel_device_stuck", "hung"),
        ("fedkeel_device_bounded", "a"),
        ("fedkeel_clients_bounded",),
        ("fedkeel_bounded_total",),
    ):
        assert metrics[series] == 1
    assert wait_until(lambda: history(daemons.state))[0]["bounded"] == {"a": "its update"}
