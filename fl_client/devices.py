"""Choosing where a client computes."""

import math
import os
import random
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
import torch

from fedkeel.config import Recipe
from fedkeel.errors import UserError


def choose_device(name: str, turn: int = 0) -> torch.device:
    """With "auto", the processes of a local run take the GPUs in turn."""
    name = name.strip().lower()
    if not re.fullmatch(r"auto|cpu|mps|cuda(:[0-9]{1,3})?", name):
        raise UserError(f"--device {name!r} is not known; use auto, cpu, mps or cuda:N")
    if name == "cpu":
        return torch.device("cpu")
    count = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name == "auto" and count:
        return torch.device("cuda", turn % count)
    if name in ("auto", "mps") and torch.backends.mps.is_available():
        return torch.device("mps")
    if name == "auto":
        return torch.device("cpu")
    if name == "mps":
        raise UserError("--device mps is not there: PyTorch finds no Apple GPU; use --device cpu")
    index = int(name.partition(":")[2] or 0)
    if index >= count:
        cure = f"use cuda:0 to cuda:{count - 1}" if count else "use --device cpu"
        raise UserError(f"--device {name} is not there: PyTorch finds {count} CUDA devices; {cure}")
    return torch.device("cuda", index)


def configure(recipe: Recipe, device: torch.device, threads: int | None) -> None:
    """Set up the thread that will compute."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        if recipe.training.cuda_graphs:  # The default stream cannot be recorded.
            torch.cuda.set_stream(torch.cuda.Stream(device))
    if recipe.round.deterministic:
        threads = 1  # The order of a sum depends on how many threads share it.
        if device.type == "cuda":
            os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
            torch.use_deterministic_algorithms(True)
    elif threads is None and not recipe.training.worth_threads:
        threads = 1
    if threads:
        torch.set_num_threads(threads)


def gpu_readings(device: torch.device) -> dict[str, Callable[[], float]]:
    if device.type == "mps":
        return {"memory_bytes": torch.mps.driver_allocated_memory}
    if device.type != "cuda":
        return {}

    def busy() -> float:
        try:
            return torch.cuda.utilization(device) / 100
        except Exception:  # It needs nvidia-ml-py, whose errors cannot be named without it.
            return math.nan

    return {"memory_bytes": lambda: torch.cuda.memory_reserved(device), "utilisation_ratio": busy}


def memory_advice(error: BaseException, device: torch.device) -> str | None:
    """What to do, if `error` says that memory ran out. Only CUDA's has a type of its own."""
    signs = ("can't allocate memory", "out of memory")
    said = isinstance(error, RuntimeError) and any(sign in str(error) for sign in signs)
    if not (said or isinstance(error, MemoryError | torch.OutOfMemoryError)):
        return None
    return (
        f"{device} ran out of memory; free some there or, in a new run, lower training.batch_size, "
        'training.pass_batch_size or model.image_size, or set training.precision = "bfloat16"'
    )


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
