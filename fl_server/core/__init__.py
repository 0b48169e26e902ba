"""The round logic: a state machine with no I/O and no clock. Start at `federation.py`."""
