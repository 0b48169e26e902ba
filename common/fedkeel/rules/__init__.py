"""The server rules."""

from fedkeel.rules.base import Rule
from fedkeel.rules.fedavg import FedAvg

RULES: dict[str, type[Rule]] = {"fedavg": FedAvg}
