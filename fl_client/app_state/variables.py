"""Reads the variables that an app's code can reach, and puts them back as they were."""

import functools
import io
import operator
import pathlib
import sys
import types
from collections import deque
from collections.abc import Iterator
from dataclasses import fields
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.optim.lr_scheduler import LRScheduler

from fedkeel.app import App
from fl_client.app_state.generators import Generator
from fl_client.libraries import FEDKEEL, is_library

Path = tuple[str, ...]  # A variable's name, and then attributes, keys and places within it.
Found = Iterator[tuple[Path, Any]]

_MOST_ITEMS = 256  # A longer list or dict is taken for data, and its items are not looked into.
_MOST_VALUES = 1024  # Of a tensor, to tell whether it has changed.
_MOST_COPIED = 1 << 16  # Values of a tensor that is copied, so that it can be put back.
_PLAIN = (type(None), bool, int, float, complex, str, bytes, np.generic)
_OF_EVERY_MODULE = frozenset(vars(nn.Module()))
_UNSET = object()


class Binding(NamedTuple):
    """One value of a variable, an attribute or a dict's item."""

    holder: Any  # A dict, a class or a closure's cell.
    key: Any
    value: Any

    def apply(self) -> None:
        holder, key, value = self
        if isinstance(holder, dict) and value is _UNSET:
            holder.pop(key, None)
        elif isinstance(holder, dict):
            holder[key] = value
        elif value is _UNSET:
            delattr(holder, key)
        else:
            setattr(holder, key, value)


def _content(holder: Any) -> dict[Any, Any]:
    if isinstance(holder, types.CellType):
        try:
            return {"cell_contents": holder.cell_contents}
        except ValueError:  # It is not assigned yet.
            return {}
    items = holder.items() if isinstance(holder, dict) else vars(holder).items()
    return {key: value for key, value in items if not str(key).startswith("__")}


class Variables:
    """An app's variables at one moment, and the attributes that it has put on its `model`.

    Attributes:
        values: something that changes with each value, by its path.
        arrays: the large tensors and arrays, whose values `restore` cannot put back.
        generators: the generators of random numbers.
    """

    def __init__(self, app: App, model: nn.Module | None = None) -> None:
        self.values: dict[Path, object] = {}
        self.arrays: dict[Path, object] = {}
        self.generators: list[Generator] = []
        self._holders: list[tuple[Any, dict[Any, Any]]] = []
        self._collections: list[tuple[Any, list[Any]]] = []
        self._copies: list[tuple[Any, Any]] = []
        self._seen: dict[int, object] = {}  # It keeps each object, so that no id is used twice.
        parts = {field.name: getattr(app, field.name) for field in fields(app)}
        # An app may be installed as libraries are. Its loss or metrics may be a library's.
        own = (app.model, app.data, app.step, app.train, app.evaluate)
        self._packages = {_package_of(f) for f in own if isinstance(f, types.FunctionType)}
        if model is not None:  # Each task loads its tensors anew.
            self._seen = {id(tensor): tensor for tensor in (*model.parameters(), *model.buffers())}
            self._read(model, ("model",))
        for name, part in parts.items():
            self._read(part, (name,))

    def restore(self) -> None:
        for binding in self.changes(back=True):
            binding.apply()
        for collection, items in self._collections:
            if len(collection) != len(items) or any(map(operator.is_not, collection, items)):
                collection.clear()
                (collection.update if isinstance(collection, set) else collection.extend)(items)
        for array, copy in self._copies:
            if isinstance(array, np.ndarray):
                array[...] = copy
            elif array.shape == copy.shape and not array.equal(copy):
                array.data.copy_(copy)

    def changes(self, back: bool = False) -> list[Binding]:
        """Returns the bindings that have changed since: as they are, or `back` as they were."""
        found = []
        for holder, then in self._holders:
            now = _content(holder)
            for key in (then.keys() | now.keys()) - _OF_EVERY_MODULE:
                if then.get(key, _UNSET) is not now.get(key, _UNSET):
                    found.append(Binding(holder, key, (then if back else now).get(key, _UNSET)))
        return found

    def _is_own(self, thing: Any) -> bool:
        """Whether a function, class or module is the app's, and not a library's."""
        if (package := _package_of(thing)) in self._packages or package == "__main__":
            return True
        return package not in FEDKEEL and not _is_installed(package)

    def _read(self, value: Any, path: Path) -> None:
        if isinstance(value, _PLAIN):
            self.values[path] = repr(value)
            return
        if id(value) in self._seen or len(path) > 16:
            return
        self._seen[id(value)] = value
        if not isinstance(value, type):
            self.values[path] = type(value)
        if isinstance(value, Generator):
            self.generators.append(value)
        elif isinstance(value, Tensor | np.ndarray):
            self.values[path] = _sample_of(value)
            if (copy := _copy_if_small(value)) is None:
                self.arrays[path] = value
            else:
                self._copies.append((value, copy))
        elif isinstance(value, Iterator) and not isinstance(value, io.IOBase):
            self.values[path] = object()  # Its place cannot be read, so it counts as changed.
        for where, inner in self._inside(value, path):
            self._read(inner, where)

    def _inside(self, value: Any, path: Path) -> Found:
        if isinstance(value, dict):
            yield from self._held_by(value, path, len(value) <= _MOST_ITEMS)
        elif isinstance(value, list | tuple | set | deque):
            if not isinstance(value, tuple):
                self.values[path] = len(value)
                self._collections.append((value, list(value)))
            if len(value) <= _MOST_ITEMS:
                yield from (((*path, str(at)), item) for at, item in enumerate(value))
        elif isinstance(value, functools.partial):
            yield path, (value.func, value.args, value.keywords)
        elif isinstance(value, types.MethodType):
            yield path, (value.__self__, value.__func__)
        elif isinstance(value, types.FunctionType) and self._is_own(value):
            yield from self._of_function(value, path)
        elif isinstance(value, types.ModuleType | type):
            if self._is_own(value):
                yield from self._held_by(value if isinstance(value, type) else vars(value), path)
        elif isinstance(value, nn.Module):
            yield from self._of_layer(value, path)
        elif hasattr(value, "__dict__") and (
            self._is_own(type(value))
            or isinstance(value, Optimizer | LRScheduler | types.SimpleNamespace)
        ):
            yield (type(value).__name__,), type(value)
            yield from self._held_by(vars(value), path)

    def _held_by(self, holder: Any, path: Path, looks_inside: bool = True) -> Found:
        self._holders.append((holder, content := _content(holder)))
        if not looks_inside:
            self.values[path] = len(content)
        for at, (key, value) in enumerate(content.items() if looks_inside else ()):
            yield (*path, str(key) if isinstance(key, _PLAIN) else str(at)), value

    def _of_function(self, function: types.FunctionType, path: Path) -> Found:
        if id(function.__globals__) not in self._seen:
            self._seen[id(function.__globals__)] = function.__globals__
            yield from self._held_by(function.__globals__, ())
        for name, cell in zip(
            function.__code__.co_freevars, function.__closure__ or (), strict=True
        ):
            yield from (((name,), value) for _, value in self._held_by(cell, ()))
        yield (*path, "defaults"), (function.__defaults__, function.__kwdefaults__)
        yield from self._held_by(vars(function), path)

    def _of_layer(self, layer: nn.Module, path: Path) -> Found:
        """A library's layers keep caches of their own. An app may add to a model's root."""
        if self._is_own(type(layer)) or len(path) == 1:
            yield (type(layer).__name__,), type(layer)
            for where, value in self._held_by(vars(layer), path):
                if where[-1] not in _OF_EVERY_MODULE:
                    yield where, value
            if layer._non_persistent_buffers_set:  # One that starts as None is assigned later.
                self._holders.append((layer._buffers, _content(layer._buffers)))
        for members in (layer._parameters, layer._buffers, layer._modules):
            yield from (((*path, name), member) for name, member in members.items())


def _package_of(thing: Any) -> str:
    name = thing.__name__ if isinstance(thing, types.ModuleType) else thing.__module__
    return str(name).partition(".")[0]


@functools.cache
def _is_installed(package: str) -> bool:
    module = sys.modules.get(package)
    places = [*getattr(module, "__path__", ())] or [getattr(module, "__file__", None)]
    return module is not None and all(is_library(pathlib.Path(p), package) for p in places if p)


def _copy_if_small(array: Any) -> Any:
    if isinstance(array, np.ndarray):
        return array.copy() if array.size <= _MOST_COPIED and array.flags.writeable else None
    is_plain = array.layout == torch.strided and not array.is_meta
    return array.detach().clone() if is_plain and array.numel() <= _MOST_COPIED else None


def _sample_of(array: Any) -> object:
    if isinstance(array, Tensor) and (array.layout != torch.strided or array.is_meta):
        return None
    size = array.numel() if isinstance(array, Tensor) else array.size
    places = np.linspace(0, size - 1, min(size, _MOST_VALUES)).astype(np.int64)
    if isinstance(array, Tensor):
        return repr(array.detach().take(torch.from_numpy(places).to(array.device)).tolist())
    return repr(array.flat[places].tolist())
