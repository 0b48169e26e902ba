"""The server process of a local run."""

from pathlib import Path

from fedkeel.process import command
from fedkeel.process.address import Address
from fedkeel.protocol.credentials import Credentials
from fedkeel.settings.config_file import load
from fl_lab.local.child import Parent
from fl_server.interface.local import serve


def main() -> None:
    parent = Parent()
    arguments = parent.read_arguments()
    command.start_daemon(command.LogFormat.TEXT)
    with parent.reporting():
        metrics = Address.parse(arguments["metrics"], "--metrics") if arguments["metrics"] else None
        reach, weights = arguments["reach"], arguments["weights"]
        serve(
            load(Path(arguments["config"]), ()),
            Path(arguments["state"]),
            metrics,
            on_listening=lambda address: parent.tell(address=str(address)),
            host=reach["host"] if reach else "127.0.0.1",
            credentials=Credentials(*reach["credentials"]) if reach else None,
            converted_weights=Path(weights) if weights else None,
        )


if __name__ == "__main__":
    main()
