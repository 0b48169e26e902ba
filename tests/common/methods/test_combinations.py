"""Every norm with every objective and every rule, and every objective with every rule."""

import itertools

import numpy as np
import pytest
import torch

from fedkeel import UserError
from fedkeel.methods.norms import NORMS
from fedkeel.methods.objectives import OBJECTIVES
from fedkeel.methods.rules import RULES
from tests.support.in_process import InProcessRun

TRIPLES = sorted(
    {
        *itertools.product(NORMS, OBJECTIVES, ["fedavg"]),
        *itertools.product(NORMS, ["plain"], RULES),
        *itertools.product(["hbn"], OBJECTIVES, RULES),
    }
)
REFUSED = {
    ("fedtan", "fedrep"),
    ("fedtan2", "fedrep"),
    ("fedtan", "spherefed"),
    *itertools.product(["scaffold", "spherefed"], ["median", "trimmed-mean", "nnm"]),
    *itertools.product(["fedacg"], ["muon", "fedavgm", "fedadam", "fedyogi"]),
}


@pytest.mark.parametrize(("norm", "objective", "rule"), TRIPLES)
def test_it_trains_and_exports_or_is_refused_with_a_way_out(norm, objective, rule):
    method = {"norm": norm, "objective": objective, "rule": rule, "fedrep": {"head_passes": 1}}
    if REFUSED & {(norm, objective), (objective, rule)}:
        with pytest.raises(UserError, match=r"; use method\.\w+") as refusal:
            InProcessRun(method)
        *tables, value = str(refusal.value).split("; use method.")[1].split(",")[0].split(" = ")
        *table, key = tables[0].split(".")
        cure = {table[0]: {key: int(value)}} if table else {key: value.strip('"')}
        method |= cure
    federation = InProcessRun(method, rounds=3).run()
    assert all(np.isfinite(array).all() for array in federation.model.values())
    assert (federation.model["0.weight"] != federation.first["0.weight"]).any()

    x, y = federation.datasets[0].tensors
    with torch.no_grad():
        correct = (federation.stock()(x).argmax(1) == y).sum().item()
    assert correct / len(y) == federation.version.accuracies["c0"]
