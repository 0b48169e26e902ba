"""What a run keeps in its store, and what is done with it: resuming, recovery and backups."""
