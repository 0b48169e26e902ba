"""The server rules."""

from fedkeel.rules.adaptive import FedAdam, FedYogi
from fedkeel.rules.base import Rule
from fedkeel.rules.fedavg import FedAvg
from fedkeel.rules.fedavgm import FedAvgM
from fedkeel.rules.robust import Median, TrimmedMean

RULES: dict[str, type[Rule]] = {
    "fedavg": FedAvg,
    "fedavgm": FedAvgM,
    "fedadam": FedAdam,
    "fedyogi": FedYogi,
    "median": Median,
    "trimmed-mean": TrimmedMean,
}
