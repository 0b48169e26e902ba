"""The same rounds in Flower, over its gRPC `start_server`. It runs in Flower's own environment.

python benchmarks/flower.py server ADDRESS CLIENTS MEGABYTES ROUNDS
python benchmarks/flower.py client ADDRESS
"""

import sys
import time

import numpy as np
from flwr.client import NumPyClient, start_client
from flwr.common import ndarrays_to_parameters
from flwr.server import ServerConfig, start_server
from flwr.server.strategy import FedAvg

TENSORS = 20


class Client(NumPyClient):
    def fit(self, parameters, config):
        step = np.float32(np.random.random())
        return [old + step for old in parameters], 100, {}


def serve(address, clients, megabytes, rounds):
    def committed(number, weights, config):
        print(f"committed {number} at {time.monotonic()}", flush=True)

    first = [np.ones(round(float(megabytes) * 1e6 / 4 / TENSORS), "f") for _ in range(TENSORS)]
    strategy = FedAvg(
        fraction_evaluate=0,
        min_fit_clients=int(clients),
        min_available_clients=int(clients),
        initial_parameters=ndarrays_to_parameters(first),
        evaluate_fn=committed,
    )
    del first
    start_server(server_address=address, config=ServerConfig(int(rounds)), strategy=strategy)


if __name__ == "__main__":
    if sys.argv[1] == "server":
        serve(*sys.argv[2:])
    else:
        start_client(server_address=sys.argv[2], client=Client().to_client(), insecure=True)
