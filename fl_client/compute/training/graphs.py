"""CUDA graphs: one training step is recorded, and then replayed for each further batch."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import torch

from fedkeel.batch import Batch


@contextmanager
def capture() -> Iterator[Callable[[], None]]:
    """Records the GPU's work without doing it. The thread's stream must not be the default."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=torch.cuda.current_stream()):
        yield graph.replay


class Recording:
    """Records one step and replays it. Each batch must be two tensors of fixed shapes."""

    step = 4  # Earlier steps warm up the GPU.

    def __init__(self) -> None:
        self._step: tuple[Batch, Callable[[], None]] | None = None

    @contextmanager
    def of(self, batch: Batch) -> Iterator[Batch]:
        """Yields a copy of the batch to take a step on. That step is recorded, and then run."""
        fixed = Batch(batch.inputs.clone(), batch.target.clone())
        with capture() as replay:
            yield fixed
        self._step = fixed, replay
        replay()

    def replay(self, batch: Batch, loss: torch.Tensor) -> None:
        """Runs the recorded step on this batch. It writes to the same memory, `loss` included."""
        assert self._step
        fixed, replay = self._step
        fixed.inputs.copy_(batch.inputs)
        fixed.target.copy_(batch.target)
        replay()
