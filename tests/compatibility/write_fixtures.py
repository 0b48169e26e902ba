"""Write fixtures/ with the released commit: `python -m tests.compatibility.write_fixtures`.

It also records what that commit prints about each fixture, and what it gets when it goes on.
"""

import json
import random
import shutil
import signal
import sqlite3
import sys
import tempfile
import zipfile
from contextlib import closing
from pathlib import Path

from tests.compatibility.releases import (
    FIXTURES,
    INPUTS,
    ROOT,
    Commands,
    app_flags,
    finish,
    rows,
    unpack_released,
)
from tests.support.daemons import Daemons, wait_until

SITES = ("north", "south", "east", "west")
LONGEST_LIFE = "--valid=3650d"
RUNS = {
    "table": ("table.toml",),
    "app": ("app.toml",),
    "app-gn": ("app.toml", "method.norm=gn"),
}


def printed(process):
    process.finish()
    return process.output


def history(released, name):
    return rows(printed(released.fedkeel("history", released.folder / name, "--json")))


def write_tables(folder):
    draw = random.Random(0).gauss
    for shift, site in enumerate(SITES):
        (folder / "sites" / site).mkdir(parents=True)
        for split, count in (("train", 32), ("test", 12)):
            lines = ["speed,wear,heat,state"]
            for worn in [0, 1] * (count // 2):
                speed, wear = draw(5000 - 60 * worn, 100), draw(0.09 + 0.02 * worn, 0.02)
                heat, state = draw(56 + 3 * shift, 5), ("sound", "worn")[worn]
                lines.append(f"{speed:.0f},{wear:.4f},{heat:.1f},{state}")
            (folder / "sites" / site / f"{split}.csv").write_text("\n".join(lines) + "\n")


def write_fleet(released):
    """North and south are enrolled, west is revoked, and east has not used its invitation.

    All are killed in round 5, which has north's update. South has not yet heard that its update
    of round 4 was applied.
    """
    folder, state = released.folder, released.folder / "server"
    finish(released.fedkeel("authority", state, LONGEST_LIFE))
    invitations = {}
    for name in SITES:
        lines = printed(released.fedkeel("invite", state, name, LONGEST_LIFE)).splitlines()
        (invitations[name],) = (line for line in lines if line.startswith("fedkeel1-"))

    def train(rounds, *names):
        server = released.server("fleet.toml", "server", f"--set=rounds={rounds}", "--stay")
        finish(*[released.fleet_client(server, n, "--invitation", invitations[n]) for n in names])
        return server

    def status():
        return json.loads(printed(released.fedkeel("status", state, "--json")))

    server = train(1, "north", "west")
    finish(released.fedkeel("block", state, "west"))  # Or each start would wait a lease for it.
    finish(released.fedkeel("revoke", state, "west"))
    server.kill()
    train(3, "north", "south").kill()

    server = released.server("fleet.toml", "server")
    server.expect("listening")
    finish(released.fedkeel("pause", state))
    north, south = (released.fleet_client(server, name) for name in ("north", "south"))
    wait_until(lambda: status()["received"] == 2, "both updates of round 4")
    south.popen.send_signal(signal.SIGSTOP)
    with closing(sqlite3.connect(state / "ledger.sqlite")) as ledger:
        ledger.execute("PRAGMA wal_checkpoint(TRUNCATE)")  # Keeps the write-ahead log small.
    finish(released.fedkeel("resume", state))
    wait_until(lambda: "trained client=north round=5" in north.output, "north's training")
    wait_until(lambda: status()["received"] == 1, "north's update")
    finish(released.fedkeel("backup", state, "--out", folder / "backup.zip"))
    record = {
        "invitations": invitations,
        "status": status(),
        "clients": rows(printed(released.fedkeel("clients", state, "--json"))),
        "history": history(released, "server"),
    }
    finish(released.fedkeel("export", state, "--out", folder / "exports" / "server.safetensors"))
    for process in (server, north, south):
        process.kill()
    return record


def write_runs(released):
    folder, record = released.folder, {}
    for name, (config, *settings) in RUNS.items():
        finish(released.run(config, f"runs/{name}", *settings))
        out = folder / "exports" / f"{name}.safetensors"
        finish(released.fedkeel("export", folder / "runs" / name, "--out", out))
        record[name] = {"history": history(released, f"runs/{name}")}
    out = folder / "exports" / "table.pt2"
    finish(released.fedkeel("export", folder / "runs" / "table", "--out", out))
    return record


def score_exports(released):
    folder, record = released.folder, {}
    for path in sorted((folder / "exports").iterdir()):
        app = app_flags(folder, path)
        evaluate = released.fedkeel("evaluate", path, folder / "sites" / "north", "--json", *app)
        record[path.name] = json.loads(printed(evaluate))
    return record


def go_on(released, record):
    """Record the rounds that the released commit adds. This changes the state."""
    server = released.server("fleet.toml", "server")
    finish(*[released.fleet_client(server, name) for name in ("north", "south")])
    server.kill()
    record["fleet"]["continued"] = history(released, "server")
    finish(released.run("table.toml", "runs/table", "rounds=4"))
    record["runs"]["table"]["continued"] = history(released, "runs/table")


def remove_paths(work, source):
    """Drop the logs, and take this machine's folders out of the two other files that have them."""
    for log in list(FIXTURES.rglob("*.log")):
        log.unlink()
    for path in FIXTURES.rglob("federation.toml"):
        up = "../" * len(path.parent.relative_to(FIXTURES).parts)
        path.write_text(path.read_text().replace(f"{work}/", up))

    # PyTorch keeps a stack trace for each node of a program.
    folders = sorted({str(source), *filter(None, sys.path)}, key=len, reverse=True)
    program = Path("exports", "table.pt2")
    with (
        zipfile.ZipFile(work / program) as original,
        zipfile.ZipFile(FIXTURES / program, "w") as cleaned,
    ):
        for member in original.infolist():
            content = original.read(member)
            for folder in folders if member.filename.endswith(".json") else ():
                content = content.replace(f"{folder}/".encode(), b"")
            cleaned.writestr(member.filename, content)

    for path in filter(Path.is_file, FIXTURES.rglob("*")):
        for folder in (work.parent, ROOT, sys.prefix, "site-packages"):
            assert str(folder).encode() not in path.read_bytes(), f"{path} names {folder}"


def write_all(released, source):
    work = released.folder
    write_tables(work)
    record = {"fleet": write_fleet(released), "runs": write_runs(released)}
    record["exports"] = score_exports(released)
    finish(released.fedkeel("sweep", work / "sweep.toml", "--out", work / "sweep", "--case=first"))

    shutil.rmtree(FIXTURES, ignore_errors=True)
    shutil.copytree(work, FIXTURES)
    for path in FIXTURES.iterdir():
        if (INPUTS / path.name).is_file():
            path.unlink()
    shutil.rmtree(FIXTURES / "__pycache__", ignore_errors=True)

    go_on(released, record)
    (FIXTURES / "printed.json").write_text(json.dumps(record, indent=1) + "\n")
    remove_paths(work, source)


def main():
    with tempfile.TemporaryDirectory() as name:
        scratch = Path(name).resolve()
        source = unpack_released(scratch / "source")
        daemons = Daemons(shutil.copytree(INPUTS, scratch / "work"), scratch)
        try:
            write_all(Commands(daemons, source), source)
        finally:
            daemons.close()


if __name__ == "__main__":
    main()
