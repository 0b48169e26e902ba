"""Devices that take turns in a run's seats, under seeded faults."""

from tests.simulation.seats import simulate_seats


def test_the_guarantees_hold_while_devices_give_up_their_seats():
    dismissals = 0
    for seed in range(25):
        try:
            dismissals += getattr(simulate_seats(seed), "dismissals", 0)
        except Exception as error:
            error.add_note(f"seed {seed}")
            raise
    assert dismissals > 25


def test_frozen_tensors_that_were_stored_just_before_a_crash_are_handed_on():
    assert simulate_seats(194).supplied
