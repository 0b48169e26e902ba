"""What is promised to users' programs is what public.txt lists."""

from importlib.metadata import version

from tests.support import surface
from tests.support.daemons import succeeds
from tests.support.paths import ROOT


def names(listing):
    lines = (line.split(":") for line in listing.splitlines())
    return {(owner, name) for owner, rest in lines for name in ("", *rest.split())}


def test_no_public_name_is_lost_or_added_unawares():
    promised = names((ROOT / "tests" / "public.txt").read_text())
    offered = names(surface.listing())
    assert promised - offered == set(), "give these an upgrade step in the changelog"
    assert offered - promised == set(), "promise these in tests/public.txt, or make them private"


def test_the_command_prints_its_version():
    assert succeeds("--version") == f"fedkeel {version('fedkeel')}\n"
