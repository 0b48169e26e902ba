"""The `fedkeel` command. Each subcommand imports what it needs, so that --help is quick."""

from fedkeel import command
from fl_lab.commands import control, exports, fleet, local, project

app = command.new_app("Federated learning with Hybrid Batch Normalisation.")
for group in (local, project, exports, fleet, control):
    app.add_typer(group.app)
