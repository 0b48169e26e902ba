"""What a server does around its runs, while it is up.

orders.py      an operator's orders, given to the open run and to the fleet's records
overview.py    the status and the gauges, with or without a run
scheduler.py   the queue: starts each run, and records how it ends
slot.py        the one run that is open, with its driver
presence.py    which devices have been heard lately
"""
