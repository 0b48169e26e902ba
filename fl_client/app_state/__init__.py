"""What an app keeps in variables of its own, which simulated clients of one process would share."""
