"""PyTorch's process-wide settings. Each run sets them all, so that none outlives its run."""

import os
from functools import cache
from typing import NamedTuple

import torch

from fedkeel.process.machine import cores
from fedkeel.settings.config import Recipe


class _Settings(NamedTuple):
    threads: int
    deterministic: bool
    warn_only: bool
    benchmark: bool


@cache
def _before_any_run() -> _Settings:
    """Returns PyTorch's own settings, or those that an app chose when it was imported."""
    return _Settings(
        torch.get_num_threads(),
        torch.are_deterministic_algorithms_enabled(),
        torch.is_deterministic_algorithms_warn_only_enabled(),
        torch.backends.cudnn.benchmark,
    )


def configure(recipe: Recipe, device: torch.device, threads: int | None) -> None:
    """Sets up the thread that will compute."""
    usual, deterministic = _before_any_run(), recipe.round.deterministic
    # The order of a sum depends on how many threads share it.
    if deterministic or (threads is None and not recipe.training.worth_threads):
        threads = 1
    torch.set_num_threads(threads or min(usual.threads, cores()))  # PyTorch ignores a CPU quota.
    if device.type != "cuda":
        return
    torch.cuda.set_device(device)
    # It is read once, and a later run of this process may be deterministic.
    os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
    torch.backends.cudnn.benchmark = usual.benchmark and not deterministic
    torch.use_deterministic_algorithms(
        deterministic or usual.deterministic, warn_only=usual.warn_only and not deterministic
    )
    # PyTorch's default rounds the inputs of float32 convolutions to ten bits. The newer
    # `fp32_precision` cannot turn that off alone: see `follow_apps_precision`.
    torch.backends.cudnn.allow_tf32 = False
    _use_prebuilt_kernels()
    if recipe.training.cuda_graphs:  # The default stream cannot be recorded.
        torch.cuda.set_stream(torch.cuda.Stream(device))


def follow_apps_precision() -> None:
    """Turns `allow_tf32` on again if the app has asked for TF32 through `fp32_precision`.

    While the two disagree, `torch.backends.cudnn.flags` raises, and so does all that uses it,
    such as `torch.export` and the CTC loss of transformers.
    """
    cudnn = torch.backends.cudnn
    asked = {getattr(cudnn, kind).fp32_precision for kind in ("conv", "rnn")}
    if "tf32" in asked and "ieee" not in asked:
        cudnn.allow_tf32 = True


def _use_prebuilt_kernels() -> None:
    """Keeps operations such as `bmm` off Triton, which needs a C compiler at run time."""
    if native := getattr(torch.backends, "python_native", None):  # Older releases have none.
        native.triton.disable()
