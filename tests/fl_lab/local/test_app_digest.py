"""The digest and the pickle of an app that is defined as a notebook defines it."""

import copy
import linecache
import subprocess
import sys
import threading

import pytest
import torch

import fedkeel
from fedkeel.errors import UserError
from fl_client.apps import load_app, source_digest
from fl_lab.local.apps.packed import pack

CELL = """
import fedkeel, numpy as np, torch
from torch import nn

WIDTH = 8
X, Y = torch.arange(6.0), np.array([1, 2, 3])

class Net(nn.Linear):
    def __init__(self):
        super().__init__(2, WIDTH)

app = fedkeel.App(model=lambda setup: Net(), data=lambda path, setup: [(X, Y)])
"""


def define(text, cell="<cell 1>"):
    """Runs a cell in a `__main__` of its own, and keeps its text, as IPython does."""
    names = {"__name__": "__main__"}
    linecache.cache[cell] = (len(text), None, text.splitlines(keepends=True), cell)
    exec(compile(text, cell, "exec"), names)
    return names


def digest(text):
    return pack(define(text)["app"]).digest


@pytest.mark.parametrize("change", ["WIDTH = 9", "X[0] = 5", "Y[0] = 5", "Net.forward = len"])
def test_the_digest_holds_while_the_app_is_used_and_changes_with_what_it_uses(change):
    app = (names := define(CELL))["app"]
    before = pack(app).digest
    copy.deepcopy(app.model(None))(torch.zeros(1, 2)), app.data(None, None)
    assert pack(app).digest == before
    exec(change, names)
    assert pack(app).digest != before


def test_an_app_of_imported_parts_has_one_digest_in_every_process(tmp_path, monkeypatch):
    (tmp_path / "own_losses.py").write_text("def loss(output, target): return 0")
    text = "import fedkeel, own_losses\napp = fedkeel.App(loss=own_losses.loss, workers=1)\n"
    (script := tmp_path / "script.py").write_text(
        f"{text}from fl_lab.local.apps.packed import pack\nprint(pack(app).digest)"
    )
    monkeypatch.syspath_prepend(tmp_path)
    assert subprocess.check_output([sys.executable, script], text=True).strip() == digest(text)
    del sys.modules["own_losses"]


def test_code_with_no_source_is_never_taken_for_the_same():
    app = fedkeel.App(loss=eval("lambda output, target: 0", {"__name__": "__main__"}))
    assert pack(app).digest != pack(app).digest


@pytest.mark.parametrize(
    "text",
    [
        "import fedkeel, own_outer\napp = fedkeel.App(loss=lambda o, t: own_outer.loss(o, t))",
        "import fedkeel\ndef f(o, t):\n    import own_outer\napp = fedkeel.App(loss=f)",
    ],
)
def test_the_digest_covers_the_users_modules_and_what_they_import(text, tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "own_outer.py").write_text("def loss(o, t):\n    from own_parts import inner")
    (tmp_path / "own_parts").mkdir()
    (inner := tmp_path / "own_parts" / "inner.py").write_text("x = 1")
    try:
        app = define(text)["app"]
        before = pack(app).digest
        assert pack(app).digest == before
        inner.write_text("x = 2")
        assert pack(app).digest != before
    finally:
        sys.modules.pop("own_outer", None)


def test_a_named_app_follows_edits_and_its_digest_covers_every_part(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "path", [*sys.path])
    text = "import fedkeel, own_loop\napp = fedkeel.App(train=own_loop.train, workers={})"
    (file := tmp_path / "edited_app.py").write_text(text.format(1))
    (loop := tmp_path / "own_loop.py").write_text("def train(*_): return 1")
    before = source_digest(f"{file}:app")
    loop.write_text("def train(*_): return 22")
    assert source_digest(f"{file}:app") != before
    file.write_text(text.format(10))
    assert load_app(f"{file}:app").workers == 10


def test_what_cannot_be_pickled_is_named():
    lock = threading.Lock()
    with pytest.raises(UserError, match=r"the app's data uses 'lock', which cannot be sent"):
        pack(fedkeel.App(data=lambda path, setup: lock))
