"""Traces a model into a PyTorch program or an ONNX graph, and checks that it runs by itself."""

import dataclasses
import io
import json
import sys
import tempfile
from collections import OrderedDict
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils import _pytree as pytree

from fedkeel.batch import Batch
from fedkeel.errors import UserError
from fedkeel.exports import KEY, PROGRAM, form_of
from fedkeel.process.disk import make_folder, replace_file, sync
from fl_client.interface import running
from fl_lab.results.exports.optional import EXTRA_FILE, quiet, require

LARGEST_IN_ONE_FILE = 1536 << 20  # Bytes of weights. An ONNX file holds at most 2 GiB in all.
_STOCK_OPERATORS = ("aten", "prims", "prim", "higher_order", "quantized", "quantized_decomposed")


def write_traced(
    model: nn.Module, about: dict[str, Any], examples: Sequence[Any], out: Path
) -> None:
    """Writes a .pt2 or .onnx file.

    The model is traced on the first of the `examples` of its inputs, and tried on the last.
    """
    about = dict(about)

    def with_plain_output(_: nn.Module, __: object, output: Any) -> Any:
        if type(output) not in (dict, OrderedDict) and torch.is_tensor(_logits(output)):
            about["output"] = "logits"
            return _logits(output)
        return _plain(output)

    args, named = _arguments(examples[0])
    with model.register_forward_hook(with_plain_output), quiet():
        with running("the model"):
            expected = _run(model, examples[-1])
        with running("tracing the model"):
            program = torch.export.export(model, args, named, dynamic_shapes=_free_axes(examples))
        if form_of(out) == PROGRAM:
            replace_file(out, _as_program(program, about, examples[-1], expected))
        else:
            _write_onnx(program, about, examples[-1], out)


def _as_program(program: Any, about: dict[str, Any], example: Any, expected: Any) -> bytes:
    _check_operators(program)
    program.example_inputs = None  # They may be somebody's data.
    buffer = io.BytesIO()
    with running("saving the traced model"):
        torch.export.save(program, buffer, extra_files={EXTRA_FILE: json.dumps(about)})
    try:
        found = _run(torch.export.load(io.BytesIO(buffer.getvalue())).module(), example)
    except Exception as error:
        raise _unusable(f"does not run on other inputs ({error!s:.200})") from None
    pairs = zip(pytree.tree_leaves(found), pytree.tree_leaves(expected), strict=True)
    if not all(_is_close(ours, theirs) for ours, theirs in pairs if torch.is_tensor(theirs)):
        raise _unusable("gives other outputs than the model")
    return buffer.getvalue()


def _write_onnx(program: Any, about: dict[str, Any], example: Any, out: Path) -> None:
    """A large model's weights go into a second file, NAME.onnx.data."""
    args, named = _arguments(example)
    names = [*named] or ["input", *(f"input{n}" for n in range(1, len(args)))]
    with running("tracing the model"):
        graph = torch.onnx.export(program, input_names=names, output_names=["output"])
    assert graph
    graph.model.metadata_props[KEY] = json.dumps(about)
    is_large = sum(tensor.nbytes for tensor in program.state_dict.values()) > LARGEST_IN_ONE_FILE
    runtime = require("onnxruntime")
    make_folder(out.parent)
    with tempfile.TemporaryDirectory(dir=out.parent, prefix=".draft-") as folder:
        graph.save(draft := Path(folder, out.name), external_data=is_large)
        try:
            session = runtime.InferenceSession(draft, providers=["CPUExecutionProvider"])
            given = zip(session.get_inputs(), pytree.tree_leaves((args, named)), strict=False)
            session.run(None, {node.name: tensor.numpy() for node, tensor in given})
        except Exception as error:  # Its errors have no common base.
            raise _unusable(f"does not run in ONNX Runtime ({error!s:.200})") from None
        for file in sorted(Path(folder).iterdir(), reverse=True):  # The graph goes last.
            with file.open("rb") as written:
                sync(written.fileno())
            file.replace(out.with_name(file.name))
            if file != draft:
                print(f"note: keep {file.name} beside it, with its weights", file=sys.stderr)


def _unusable(why: str) -> UserError:
    return UserError(f"the traced model {' '.join(why.split())}; export it as .safetensors")


def _arguments(inputs: Any) -> tuple[tuple[Any, ...], dict[str, Any]]:
    if isinstance(inputs, Mapping):
        return (), dict(inputs)
    return tuple(inputs) if isinstance(inputs, tuple | list) else (inputs,), {}


@torch.no_grad()
def _run(model: nn.Module, inputs: Any) -> Any:
    with torch.random.fork_rng([]):  # Some models draw random numbers in eval mode too.
        torch.manual_seed(0)
        return Batch(inputs, None).through(model)


def _free_axes(examples: Sequence[Any]) -> Any:
    """Leaves free the batch's size, and any axis that may be a sequence's length.

    Such an axis is one whose size differs between the examples, or the second of a tensor of
    tokens. It is fixed all the same if the model takes only one size.
    """
    shapes = torch.export.ShapesCollection()
    each = [[*args, *named.values()] for args, named in map(_arguments, examples)]
    for first, *others in zip(*each, strict=True):
        if not (torch.is_tensor(first) and first.dim()):
            continue
        axes = {0: torch.export.Dim.DYNAMIC}
        for axis in range(1, first.dim()):
            varies = any(other.shape[axis] != first.shape[axis] for other in others)
            if varies or (axis == 1 and not first.is_floating_point()):
                axes[axis] = torch.export.Dim.AUTO
        shapes[first] = axes
    return shapes


def _logits(output: Any) -> Any:
    return output.get("logits") if isinstance(output, Mapping) else getattr(output, "logits", None)


def _plain(output: Any) -> Any:
    """Returns an output in Python's own containers, which load without the model's library."""
    if dataclasses.is_dataclass(output) and not isinstance(output, Mapping):
        output = {field.name: getattr(output, field.name) for field in dataclasses.fields(output)}
    if isinstance(output, Mapping):
        kind = OrderedDict if type(output) is OrderedDict else dict
        values = ((key, _plain(value)) for key, value in output.items())
        return kind((key, value) for key, value in values if value is not None)
    if isinstance(output, tuple | list):
        return (list if isinstance(output, list) else tuple)(map(_plain, output))
    return output if isinstance(output, Tensor | int | float | str) else None


def _check_operators(program: Any) -> None:
    """Refuses a program that calls an operator which PyTorch itself does not have."""
    graphs = (m.graph for m in program.graph_module.modules() if hasattr(m, "graph"))
    targets = (node.target for graph in graphs for node in graph.nodes)
    foreign = {str(t) for t in targets if getattr(t, "namespace", "aten") not in _STOCK_OPERATORS}
    if others := {name for name in foreign if not name.startswith("torchvision.")}:
        raise _unusable(f"calls {min(others)}, which stock PyTorch cannot load")
    if foreign:
        print("warning: import torchvision before you load this export", file=sys.stderr)


def _is_close(found: Tensor, expected: Tensor) -> bool:
    if found.shape != expected.shape or not expected.is_floating_point():
        return found.equal(expected)
    tolerance = 0.05 if expected.itemsize == 2 else 0.001
    scale = float(expected.nan_to_num(0, 0, 0).abs().max()) if expected.numel() else 0
    return found.allclose(expected, tolerance, tolerance * scale, equal_nan=True)
