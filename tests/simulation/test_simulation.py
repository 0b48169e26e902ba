"""The real cores under seeded faults. Replay a seed with `python -m tests.simulation SEED 1`."""

from collections import Counter
from dataclasses import fields, replace

import pytest

from fedkeel.aggregators.base import Receipt
from fedkeel.aggregators.masked import Replies
from fedkeel.aggregators.mean import MeanUpdate
from fedkeel.privacy.accounting import Release
from fedkeel.privacy.member import Member
from fedkeel.protocol.tasks import Kind
from fl_client import core
from fl_client.privacy.budget import Budget
from fl_client.privacy.membership import Membership
from fl_server.aggregation.jobs import Aggregation
from fl_server.core.collection import Collection
from fl_server.core.devices.fleet import Devices
from fl_server.core.devices.participants import Participants
from fl_server.core.devices.watchdog import Watchdog
from fl_server.core.grouping import Grouping
from fl_server.core.records import Status, Task
from fl_server.core.state import RunState
from fl_server.federation.events import Federation
from fl_server.stepping import Step, Stepper
from tests.simulation.oracle import Broken
from tests.simulation.scenario import Faults, make_scenario
from tests.simulation.world import World, simulate


@pytest.mark.parametrize(
    "seeds", [range(100), pytest.param(range(100, 400), marks=pytest.mark.long)], ids=str
)
def test_the_guarantees_hold(seeds):
    faults, stuck, stops, waits, late, blurred = Counter(), set(), 0, 0, 0, 0
    for seed in seeds:
        try:
            world = simulate(seed)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
        faults += world.faults
        waits += world.oracle.waited
        late, blurred = late + world.secrecy.late, blurred + world.secrecy.blurred
        stuck, stops = stuck | world.oracle.seen_stuck, stops + world.oracle.stops
    assert faults.keys() == {field.name for field in fields(Faults)}
    assert "hung" in stuck
    assert stops
    assert waits
    assert min(late, blurred) > 0


@pytest.mark.parametrize("seed", [2199, 2704])
def test_a_member_that_is_away_with_its_shares_is_named(seed):
    assert simulate(seed).server.core.over


@pytest.mark.parametrize("seed", [1907, 2000, 2960, 3071])
def test_a_wait_for_frozen_tensors_holds_up_no_exchange_and_loses_no_result(seed):
    assert simulate(seed).server.core.over


def test_a_masked_task_is_fetched_before_a_restarted_server_asks_its_question_again():
    assert simulate(343).faults["server_crash"]


def test_masked_scores_are_opened_without_a_member_that_has_become_unavailable():
    assert simulate(5484).server.core.over


def test_a_run_ends_when_devices_have_spent_more_than_the_server_has_received(monkeypatch):
    report, begin = Federation.report_spend, Budget.__init__

    def begin_ahead(budget, *args):  # As after the server has been restored.
        begin(budget, *args)
        budget._run.spend = budget.spend or [Release(1, 3, 1)]

    monkeypatch.setattr(Budget, "__init__", begin_ahead)
    # Their own counts reach the server only after they have used up their budgets.
    monkeypatch.setattr(
        Federation, "report_spend", lambda *args: world.calm_for > 200 and report(*args)
    )
    scenario = make_scenario(129).calm()
    assert (scenario.config.privacy.epsilon, scenario.config.rounds) == (1.5, 3)
    honest = dict.fromkeys(scenario.characters, "honest")
    world = World(replace(scenario, frozen=None, characters=honest), 129)
    world.faults["bad_result"] = 1  # A device that has no budget left fails its tasks.
    core = world.run().server.core
    assert any(client.spent != client.spend for client in core.state.clients.values())
    assert core.over
    assert core.state.run.version < 3


def test_a_seed_replays_exactly():
    first, second = simulate(7), simulate(7)
    assert (first.now, first.faults, first.oracle.deeds) == (
        second.now,
        second.faults,
        second.oracle.deeds,
    )


def forget_that_updates_were_applied(patch):
    move = RunState.move
    patch(
        RunState,
        "move",
        lambda state, task, status: (
            (task.kind, status) == (Kind.TRAINING, Status.APPLIED) or move(state, task, status)
        ),
    )


def acknowledge_without_storing(patch):
    save = RunState.save
    patch(
        RunState,
        "save",
        lambda state, record: (
            (isinstance(record, Task) and record.status is Status.RECEIVED) or save(state, record)
        ),
    )


def commit_before_publishing(patch):
    apply = Stepper.apply

    def hasty(stepper, steps, now, settle):
        batch = apply(stepper, [Step(step.event) for step in steps], now, settle)

        def store():
            stored = batch.store()
            stepper._blobs.publish([blob for step in steps for blob in step.staged])
            return stored

        return batch._replace(store=store)

    patch(Stepper, "apply", hasty)


def keep_the_candidate_whatever_the_verdict(patch):
    settle = core._settle

    def eager(journal, poll_answer):
        settled = settle(journal, poll_answer)
        if journal.candidate and not poll_answer.undecided_task:
            return replace(
                settled, applied=replace(journal.candidate, task=poll_answer.applied_task)
            )
        return settled

    patch(core, "_settle", eager)


def pool_late_moments(patch):
    def unlock_next(collection, task, status):
        collection.state.issue(task.followed_by(Kind.TRAINING, status))

    patch(Collection, "unlock_next", unlock_next)


def let_anything_in(patch):
    patch(MeanUpdate, "check", lambda *_: Receipt())
    patch(Aggregation, "_typed", lambda self, arrays: dict(arrays))


def wait_for_ever(patch):
    patch(Devices, "expire", lambda *_: None)
    patch(Collection, "is_overdue", False)


def call_nobody_stuck(patch):
    patch(Watchdog, "heartbeat", lambda *_: None)


def name_only_those_at_work(patch):
    patch(Collection, "waiting_for", lambda own: [task.client for task in own.working()])


def draw_the_unavailable(patch):
    patch(Participants, "sidelined", Participants.resting)


def write_only_the_first_model(patch):
    follow = core._Deliveries.follow
    patch(
        core._Deliveries,
        "follow",
        lambda own, answer, personal: follow(
            own, answer._replace(served=None) if own._written else answer, personal
        ),
    )


def repeat_the_same_update(patch):
    patch(Membership, "_earlier", lambda *_: ())


def open_the_moments_of_too_few(patch):
    patch(Grouping, "_with_hidden_parts", lambda own, seats: seats)
    patch(Grouping, "satisfied", lambda own, seats, longest: seats)
    unsealed = Member._unsealed
    patch(Member, "_unsealed", lambda *args: unsealed(*args)._replace(fewest=0))


def reveal_both_shares(patch):
    revealed = Member.revealed

    def both(member, masking):
        dealt = (member._unsealed(peer, masking.place) for peer in masking.peers)
        return revealed(member, masking) + b"".join(own.mask_key for own in dealt)

    patch(Member, "revealed", both)
    patch(Replies, "layout", lambda own, offered: offered)


@pytest.mark.parametrize(
    "sabotage", [repeat_the_same_update, reveal_both_shares, open_the_moments_of_too_few]
)
def test_a_leak_from_masked_sums_is_caught(sabotage, monkeypatch):
    sabotage(monkeypatch.setattr)
    with pytest.raises(Broken, match="guarantee 10"):
        all(map(simulate, range(4, 500, 5)))


@pytest.mark.parametrize(
    ("guarantee", "sabotage"),
    [
        (1, forget_that_updates_were_applied),
        (2, acknowledge_without_storing),
        (2, commit_before_publishing),
        (3, keep_the_candidate_whatever_the_verdict),
        (3, write_only_the_first_model),
        (4, pool_late_moments),
        (4, let_anything_in),
        (5, wait_for_ever),
        (5, draw_the_unavailable),
        (9, call_nobody_stuck),
        (9, name_only_those_at_work),
    ],
)
def test_a_guarantee_that_is_broken_on_purpose_is_caught(guarantee, sabotage, monkeypatch):
    sabotage(monkeypatch.setattr)

    def caught(seed):
        try:
            simulate(seed)
        except Broken as broken:
            return broken.guarantee == guarantee
        return False

    assert any(caught(seed) for seed in range(125) if seed % 5 != 4)
