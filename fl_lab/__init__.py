"""The `fedkeel` command: the demo, local runs, history and export."""
