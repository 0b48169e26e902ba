"""The objectives. Each loads without torch, so that the server can check its settings."""

from fedkeel.objectives.base import Objective
from fedkeel.objectives.fedacg import FedAcg
from fedkeel.objectives.fedbabu import FedBabu
from fedkeel.objectives.feddr import FedDr
from fedkeel.objectives.fedetf import FedEtf
from fedkeel.objectives.fedprox import FedProx
from fedkeel.objectives.fedrep import FedRep
from fedkeel.objectives.fedsam import FedSam
from fedkeel.objectives.feduv import FedUv
from fedkeel.objectives.moon import Moon
from fedkeel.objectives.plain import Plain
from fedkeel.objectives.scaffold import Scaffold
from fedkeel.objectives.spherefed import SphereFed

OBJECTIVES: dict[str, type[Objective]] = {
    "plain": Plain,
    "fedprox": FedProx,
    "scaffold": Scaffold,
    "moon": Moon,
    "fedsam": FedSam,
    "fedacg": FedAcg,
    "feduv": FedUv,
    "fedrep": FedRep,
    "fedbabu": FedBabu,
    "spherefed": SphereFed,
    "fedetf": FedEtf,
    "feddr": FedDr,
}
