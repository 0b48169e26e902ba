"""Pickles an app for a local run's client processes. The bytes only cross a pipe to a child."""

import io
import linecache
import marshal
import pickle
import secrets
from dataclasses import fields
from types import CodeType, FunctionType
from typing import Any, NamedTuple

import cloudpickle

from fedkeel.app import App
from fedkeel.errors import UserError
from fl_client.interface import running
from fl_lab.local.apps.digest import digest_of

DIGEST_PREFIX = "object:"  # Tells these digests from those of an app's source files.


class PackedApp(NamedTuple):
    """An app as it was at one moment."""

    app: App
    pickled: bytes
    digest: str


class _Pickler(cloudpickle.Pickler):  # type: ignore[misc]
    """Keeps the file names of code, which cloudpickle drops, for the sake of tracebacks."""

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, CodeType):  # The children run this same interpreter.
            return marshal.loads, (marshal.dumps(value),)
        return super().reducer_override(value)


def _pickled(value: object) -> bytes:
    buffer = io.BytesIO()
    _Pickler(buffer).dump(value)
    return buffer.getvalue()


def pack(app: App) -> PackedApp:
    """Pickles an app for a run, or raises a UserError that names the part that cannot be."""
    try:
        pickled = _pickled(app)
        digest = digest_of(app)
    except Exception as error:
        raise UserError(
            f"{_culprit(app)} cannot be sent to the client processes ({error!s:.200}); "
            "create that object inside the function, or put the app in a module"
        ) from None
    text = digest.text if digest.is_complete else secrets.token_hex(32)  # That matches no other.
    # A notebook's cells are in no file, so without their text a traceback would show no code.
    return PackedApp(app, pickle.dumps((digest.cells, pickled)), DIGEST_PREFIX + text)


def unpack(packed: bytes) -> App:
    """Returns the app that this process's parent has packed."""
    cells, pickled = pickle.loads(packed)
    for name, lines in cells.items():
        linecache.cache[name] = (sum(map(len, lines)), None, lines, name)
    with running("loading the app in a client process"):
        app: App = pickle.loads(pickled)
    return app


def _can_be_pickled(value: object) -> bool:
    try:
        _pickled(value)
    except Exception:
        return False
    return True


def _culprit(app: App) -> str:
    """Names the first part that cannot be pickled and, if it can be told, the variable at fault."""
    for field in fields(app):
        part = getattr(app, field.name)
        if _can_be_pickled(part):
            continue
        if isinstance(part, FunctionType):
            code, cells = part.__code__, part.__closure__ or ()
            used = {name: part.__globals__.get(name) for name in code.co_names}
            for name, value in (*used.items(), *zip(code.co_freevars, cells, strict=True)):
                if not _can_be_pickled(value):
                    return f"the app's {field.name} uses {name!r}, which"
        return f"the app's {field.name}"
    return "the app"
