"""`training.compile`: a whole training step, with its optimiser, as one compiled program.

`torch.compile` leaves the gradients' clipping and the optimiser outside its graph, which at a tiny
batch loses most of the gain. Here a task's first step runs as usual while its operations are
recorded, and PyTorch's compiler turns those into the program for the other steps. Every task
records anew, and reuses a program only if its operations, constants and layouts are the same.
"""

from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import structlog
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from fedkeel.batch import Batch
from fedkeel.errors import TaskError
from fedkeel.nn._fused import as_formula
from fl_client import watchdog

log = structlog.get_logger()

Program = Callable[..., Sequence[Tensor]]


@dataclass(frozen=True)
class _Slot:
    """Stands for a tensor in a recorded operation. Tensors are numbered as they are first seen."""

    number: int


class _Operation(NamedTuple):
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: tuple[tuple[str, Any], ...]
    result: Any


class _Input(NamedTuple):
    """A tensor that the step uses and does not make, such as a parameter or the batch."""

    slot: _Slot
    shape: tuple[int, ...]
    stride: tuple[int, ...]
    dtype: torch.dtype


class Trace(NamedTuple):
    """One step's operations, with no tensors in it. Equal traces compute the same."""

    inputs: tuple[_Input, ...]
    operations: tuple[_Operation, ...]
    loss: _Slot

    def run(self, *inputs: Tensor) -> tuple[Tensor]:
        """Does the operations on these inputs, and returns the loss."""
        tensors = {each.slot: tensor for each, tensor in zip(self.inputs, inputs, strict=True)}

        def fill(value: Any) -> Any:
            if isinstance(value, tuple):
                return [fill(item) for item in value]
            return tensors[value] if isinstance(value, _Slot) else value

        def keep(slots: Any, result: Any) -> None:
            if isinstance(slots, _Slot):
                tensors[slots] = result
            elif isinstance(slots, tuple):
                for slot, item in zip(slots, result, strict=True):
                    keep(slot, item)

        for function, args, kwargs, slots in self.operations:
            keep(slots, function(*fill(args), **{name: fill(value) for name, value in kwargs}))
        return (tensors[self.loss],)


class _Recorder(TorchDispatchMode):
    """Notes each operation, and lets it run."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.inputs: list[Tensor] = []
        self._operations: list[_Operation] = []
        self._slots: dict[int, _Slot] = {}
        self._seen: list[Tensor] = []  # Kept alive, so that no id is used again.

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # PyTorch would otherwise wrap each operation, for torch.compile's sake.

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.data_dependent_output in func.tags:
            raise TaskError(
                f"a training step reads a tensor's value ({func}), which a compiled step cannot; "
                "start a run without training.compile"
            )
        given = self._frozen(args, is_input=True)
        named = tuple((k, self._frozen(v, is_input=True)) for k, v in (kwargs or {}).items())
        result = func(*args, **(kwargs or {}))
        self._operations.append(_Operation(func, given, named, self._frozen(result, False)))
        return result

    def _frozen(self, value: Any, is_input: bool) -> Any:
        """Returns a value with slots for its tensors and tuples for its lists."""
        if isinstance(value, Tensor):
            if id(value) not in self._slots:
                self._slots[id(value)] = _Slot(len(self._seen))
                self._seen.append(value)
                if is_input:
                    self.inputs.append(value)
            return self._slots[id(value)]
        if isinstance(value, list | tuple):
            return tuple([self._frozen(item, is_input) for item in value])
        assert isinstance(value, Hashable)
        return value

    def trace(self, loss: Tensor) -> Trace:
        """Returns what was recorded.

        An input that shares memory with another tensor is refused, since the program would not
        see a change that was made through the other.
        """
        given = {id(tensor) for tensor in self.inputs}
        owners: dict[int, Tensor] = {}
        for tensor in self._seen:
            owner = owners.setdefault(tensor.untyped_storage().data_ptr(), tensor)
            if id(tensor) in given and owner is not tensor and tensor.numel():
                raise TaskError(
                    "two tensors of a training step share memory, which a compiled step cannot "
                    "follow; start a run without training.compile"
                )
        inputs = tuple(
            _Input(self._slots[id(t)], tuple(t.shape), t.stride(), t.dtype) for t in self.inputs
        )
        return Trace(inputs, tuple(self._operations), self._slots[id(loss)])


@lru_cache(maxsize=8)
def compile_trace(trace: Trace, threads: int) -> Program:
    """Returns a trace as a program for that many threads."""
    from torch import _inductor
    from torch.fx.experimental.proxy_tensor import make_fx

    log.info("compiling the training step; it can take a minute")
    inputs = [torch.empty_strided(i.shape, i.stride, dtype=i.dtype) for i in trace.inputs]
    options = {
        "cpp.threads": threads,
        "compile_threads": 1,  # More would start processes that each import PyTorch.
        "fallback_random": True,  # Dropout draws what it does in an uncompiled step.
        "size_asserts": False,  # A trace holds the layouts already.
    }
    try:
        with watchdog.unwatched():
            graph = make_fx(lambda *tensors: trace.run(*tensors), tracing_mode="fake")(*inputs)
            return _inductor.compile(graph, inputs, options)  # type: ignore[arg-type,no-any-return]
    except Exception as error:  # The compiler raises many types.
        why = str(error).strip().partition("\n")[0]
        raise TaskError(
            f"the training step could not be compiled ({why:.200}); it needs a C++ compiler and "
            "Python's headers, or start a run without training.compile"
        ) from error


class CompiledStep:
    """Records one step and runs it compiled. Each batch must be two tensors of fixed shapes."""

    step = 1

    def __init__(self) -> None:
        self._recorder = _Recorder()
        self._program: Program | None = None

    @contextmanager
    def of(self, batch: Batch) -> Iterator[Batch]:
        """Yields a copy of the batch to take a step on. That step is recorded as it runs."""
        self._batch = Batch(batch.inputs.clone(), batch.target.clone())
        with as_formula(), self._recorder:
            yield self._batch

    @torch.no_grad()
    def replay(self, batch: Batch, loss: Tensor) -> None:
        """Runs the step on this batch, and writes its loss over the recorded step's."""
        if self._program is None:
            self._program = compile_trace(self._recorder.trace(loss), torch.get_num_threads())
            self._inputs = [tensor.detach() for tensor in self._recorder.inputs]
            del self._recorder  # It holds every tensor of the recorded step.
        self._batch.inputs.copy_(batch.inputs)
        self._batch.target.copy_(batch.target)
        loss.copy_(self._program(*self._inputs)[0])


class RecordableSgd:
    """Does what `torch.optim.SGD` does, with its rates in tensors.

    A rate that was a number would be a constant of the program, and each round would compile anew.
    """

    def __init__(
        self, parameters: list[nn.Parameter], lr: list[float], momentum: float, weight_decay: float
    ) -> None:
        self._parameters = parameters
        self._rates = [torch.tensor(rate, dtype=torch.float32) for rate in lr]
        self._velocities = [torch.zeros_like(parameter) for parameter in parameters]
        self._momentum, self._weight_decay = momentum, weight_decay

    def zero_grad(self) -> None:
        for parameter in self._parameters:
            parameter.grad = None

    @torch.no_grad()
    def step(self) -> None:
        for parameter, rate, velocity in zip(
            self._parameters, self._rates, self._velocities, strict=True
        ):
            if (gradient := parameter.grad) is not None:
                if self._weight_decay:
                    gradient = gradient.add(parameter, alpha=self._weight_decay)
                velocity.mul_(self._momentum).add_(gradient)
                parameter.addcmul_(velocity, rate, value=-1)
