"""Choosing where a client computes."""

import os
import random
import re
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch

from fedkeel.config import Recipe
from fedkeel.errors import UserError

_BATCH_WORTH_THREADS = 32


def choose_device(name: str) -> torch.device:
    name = name.strip().lower()
    if not re.fullmatch(r"auto|cpu|cuda(:[0-9]{1,3})?", name):
        raise UserError(f"--device {name!r} is not known; use auto, cpu or cuda:N")
    if name == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "auto":
        return torch.device("cuda:0" if count else "cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= count:
        cure = f"use cuda:0 to cuda:{count - 1}" if count else "use --device cpu"
        raise UserError(f"--device {name} is not there: PyTorch finds {count} CUDA devices; {cure}")
    return torch.device("cuda", index)


def configure(recipe: Recipe, device: torch.device, threads: int | None) -> None:
    """Set up the thread that will compute."""
    if recipe.round.deterministic:
        threads = 1  # The order of a sum depends on how many threads share it.
        if device.type == "cuda":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
    elif threads is None and recipe.training.batch_size < _BATCH_WORTH_THREADS:
        threads = 1  # Tiny batches spend their time on dispatch, which threads do not share.
    if threads:
        torch.set_num_threads(threads)


@contextmanager
def own_randomness(device: torch.device) -> Iterator[None]:
    """Whatever is drawn inside, the global generators go on afterwards from where they were."""
    python, numpy = random.getstate(), np.random.get_state()
    accelerators = [] if device.type == "cpu" else [device]
    with torch.random.fork_rng(accelerators, device_type=device.type if accelerators else "cuda"):
        try:
            yield
        finally:
            random.setstate(python)
            np.random.set_state(numpy)
