"""The server rules, which turn a round's updates into the next model."""

from fedkeel.methods.rules.adaptive import FedAdam, FedYogi
from fedkeel.methods.rules.base import Rule
from fedkeel.methods.rules.fedavg import FedAvg
from fedkeel.methods.rules.fedavgm import FedAvgM
from fedkeel.methods.rules.muon import Muon
from fedkeel.methods.rules.robust import Median, NeighbourMixing, TrimmedMean

RULES: dict[str, type[Rule]] = {
    "muon": Muon,
    "fedavg": FedAvg,
    "fedavgm": FedAvgM,
    "fedadam": FedAdam,
    "fedyogi": FedYogi,
    "median": Median,
    "trimmed-mean": TrimmedMean,
    "nnm": NeighbourMixing,
}
