"""The norms. Each loads without torch, so that the server can use its arithmetic."""

from fedkeel.norms.base import Norm
from fedkeel.norms.bn import Bn
from fedkeel.norms.fbn import Fbn
from fedkeel.norms.fedbn import FedBn, SiloBn
from fedkeel.norms.fedfn import FedFn
from fedkeel.norms.fedtan import FedTan, FedTan2
from fedkeel.norms.fedwon import FedWon, FedWonHbn
from fedkeel.norms.fixbn import FixBn
from fedkeel.norms.gn import Gn, Ln
from fedkeel.norms.hbn import Hbn
from fedkeel.norms.pn import Pn

NORMS: dict[str, type[Norm]] = {
    "hbn": Hbn,
    "bn": Bn,
    "gn": Gn,
    "ln": Ln,
    "fedfn": FedFn,
    "fixbn": FixBn,
    "fbn": Fbn,
    "fedbn": FedBn,
    "silobn": SiloBn,
    "fedtan": FedTan,
    "fedtan2": FedTan2,
    "fedwon": FedWon,
    "fedwon-hbn": FedWonHbn,
    "pn": Pn,
}
