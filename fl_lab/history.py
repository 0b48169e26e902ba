"""`fedkeel history`: what each round committed."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedkeel.errors import UserError
from fl_server.core.records import Client, Version
from fl_server.ledger import LEDGER, Ledger

SERVER = "server"  # The server's state, within a run's folder.


def state_folder(folder: Path) -> Path:
    return folder if (folder / LEDGER).exists() else folder / SERVER


@contextmanager
def open_ledger(folder: Path) -> Iterator[Ledger]:
    with Ledger.reading(state_folder(folder)) as ledger:
        if ledger is None:
            raise UserError(
                f"{folder} holds no run; name a server's --state or a run's --out folder"
            )
        yield ledger


def as_json(version: Version) -> str:
    return json.dumps(
        {
            "round": version.number,
            "weights": version.weights,
            "applied": len(version.updates),
            "accuracy": version.accuracy,
            "loss": version.loss,
            "test_loss": version.test_loss,
            "samples": version.samples,
            "test_samples": version.test_samples,
            "seconds": round(version.seconds, 3),
            "attempts": version.attempts,
            "staleness": version.updates,
        }
    )


def as_table(versions: list[Version]) -> Iterator[str]:
    row = "{:>6}  {:>7}  {:>5}  {:>9}  {:>8}  {:>8}  {:>8}  {}".format
    yield row("round", "applied", "stale", "samples", "loss", "accuracy", "seconds", "weights")
    for version in versions:
        yield row(
            version.number,
            len(version.updates),
            sum(staleness > 0 for staleness in version.updates.values()),
            version.samples,
            f"{version.loss:.4f}",
            "-" if version.accuracy is None else f"{version.accuracy:.2%}",
            f"{version.seconds:.1f}",
            version.weights[:12],
        )


def evenness(counts: list[int]) -> float:
    """Jain's index: 1 if all counts are equal, and 1/n if one of n has everything."""
    return sum(counts) ** 2 / (len(counts) * sum(count**2 for count in counts))


def participation(clients: list[Client]) -> str:
    counts = sorted(client.applied for client in clients if client.samples or client.applied)
    draws = sum(client.drawn for client in clients)
    return (
        f"{sum(map(bool, counts))} of {len(counts)} clients took part, with {counts[0]} to "
        f"{counts[-1]} updates each (median {counts[len(counts) // 2]}, "
        f"evenness {evenness(counts):.2f}).\n"
        f"{sum(counts)} of {draws} draws ended in an applied update."
    )
