"""`model.weights`, in the forms in which people have them."""

import argparse
import io
import os
import pickle
import zipfile

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import save_file, save_model
from torch import nn

from fedkeel import App, UserError
from fedkeel.nn._arrays import as_tensor
from fedkeel.settings.config_file import validate
from fl_client.compute.model_slot import ModelSlot
from fl_lab.local.checkpoints import convert, read_checkpoint, read_weights
from fl_server.storage.first_weights import read_first_weights
from fl_server.storage.ledger import Ledger
from fl_server.store import store_of
from tests.support.daemons import answer, complaint, wait_until


def tied(setup=None):
    embed, head = nn.Embedding(10, 8), nn.Linear(8, 10, bias=False)
    head.weight = embed.weight
    model = nn.Sequential(embed, nn.Linear(8, 8), nn.BatchNorm1d(8), head)
    model.register_buffer("mask", torch.full((2, 2), -torch.inf).triu(1))
    return model


def classifier(classes):
    return nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Flatten(), nn.Linear(8, classes))


def start(path, build=tied):
    """The first weights that a client makes of a file, and its note."""
    tree = {"model": {"name": "app", "weights": str(path)}, "method": {"norm": "bn"}}
    config = validate(tree, "the test")
    slot = ModelSlot(config, App(model=build), torch.device("cpu"))
    first = slot.first_weights(read_weights(config))
    return {name: as_tensor(array) for name, array in first.tensors.items()}, first.note


def copies(model, prefix="", dtype=torch.float32):
    return {
        prefix + name: tensor.to(dtype if tensor.is_floating_point() else tensor.dtype, copy=True)
        for name, tensor in model.state_dict().items()
    }


def checkpoint(model):
    optimiser = torch.optim.Adam(model.parameters())
    model(torch.arange(4)).sum().backward()
    optimiser.step()
    beside = {"args": argparse.Namespace(lr=1), "best": np.float64(0.5), "epoch": 3}
    return {"model": model.state_dict(), "optimizer": optimiser.state_dict(), **beside}


FORMS = {
    "tied": lambda model, path: save_model(model, path),
    "parallel": lambda model, path: save_file(copies(model, "module."), path),
    "compiled": lambda model, path: save_file(copies(model, "_orig_mod.module."), path),
    "bfloat16": lambda model, path: save_file(copies(model, dtype=torch.bfloat16), path),
    "pth": lambda model, path: torch.save(model.state_dict(), path),
    "parameters": lambda model, path: torch.save(model.state_dict(keep_vars=True), path),
    "half pth": lambda model, path: torch.save(copies(model, dtype=torch.bfloat16), path),
    "checkpoint": lambda model, path: torch.save(checkpoint(model), path),
    "lightning": lambda model, path: torch.save({"state_dict": copies(model, "model.")}, path),
    "before 1.6": lambda model, path: torch.save(
        model.state_dict(), path, _use_new_zipfile_serialization=False
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_a_run_starts_from_the_checkpoints_values(form, tmp_path):
    torch.manual_seed(7)
    FORMS[form](model := tied(), str(tmp_path / "weights"))
    first, note = start(tmp_path / "weights")
    expected = {name: model.state_dict()[name] for name in first}
    rounded = form in ("bfloat16", "half pth")
    torch.testing.assert_close(first, expected, rtol=2**-8 * rounded, atol=0)
    assert note.startswith("loaded 10 of the model's 10 tensors")


def test_a_server_names_the_command_that_converts_a_checkpoint(tmp_path):
    def config(path):
        return validate({"model": {"name": "app", "weights": str(path)}}, "the test")

    torch.save(checkpoint(tied()), given := tmp_path / "w.pth")
    with pytest.raises(UserError, match=f"`fedkeel convert {given} --out first.safetensors`"):
        read_first_weights(config(given))
    out = tmp_path / "first.safetensors"
    assert "Wrote 10 tensors" in answer("convert", given, "--out", out)
    np.testing.assert_equal(read_first_weights(config(out)), read_weights(config(given)))
    assert "already" in complaint("convert", out, "--out", out)
    assert "does not end in" in complaint("convert", given, "--out", given)
    assert "nowhere" in complaint("convert", tmp_path / "nowhere", "--out", out)


def test_a_server_goes_on_with_a_checkpoint_whose_tensors_it_has_stored(daemons, tmp_path):
    torch.save(checkpoint(tied()), given := tmp_path / "w.pth")
    settings = {"model": {"weights": str(given)}}
    assert "fedkeel convert" in daemons.server(**settings).error()
    convert(given, converted := tmp_path / "converted")
    as_in_a_local_run = (
        "import functools, fl_server.daemon as d; "
        f"d.Options = functools.partial(d.Options, converted_weights={str(converted)!r})"
    )

    def stock():
        with Ledger.reading(store_of(daemons.state)) as ledger:
            return ledger and ledger.run().stock

    first = daemons.server(prelude=as_in_a_local_run, **settings)
    assert first.address
    wait_until(stock)
    first.kill()
    second = daemons.server(**settings)
    assert second.address
    second.kill()
    torch.save(checkpoint(tied()), given)
    assert "fedkeel convert" in daemons.server(**settings).error()


def test_reading_leaves_the_callers_safe_globals(tmp_path):
    torch.save(checkpoint(tied()), tmp_path / "w.pth")
    with torch.serialization.safe_globals([argparse.Namespace]):
        before = set(torch.serialization.get_safe_globals())
        read_checkpoint(tmp_path / "w.pth")
        assert set(torch.serialization.get_safe_globals()) == before


def test_views_of_one_storage_are_read_as_pytorch_reads_them(tmp_path):
    whole = torch.arange(24.0).view(2, 3, 4)
    views = {
        "a": whole[1, :, ::2],
        "b": whole.permute(2, 0, 1),
        "c": whole[0, 0, 1],
        "d": whole[:0],
    }
    torch.save(views | {"e": torch.ones(2).bool(), "f": torch.zeros(0)}, tmp_path / "w.pt")
    found = {name: as_tensor(a) for name, a in read_checkpoint(tmp_path / "w.pt").items()}
    torch.testing.assert_close(found, torch.load(tmp_path / "w.pt"), rtol=0, atol=0)


def test_the_note_says_what_was_left_out(tmp_path):
    state = copies(classifier(1000), "module.")
    torch.save(state, tmp_path / "w.pth")
    first, note = start(tmp_path / "w.pth", lambda setup: classifier(3))
    assert first["0.weight"].equal(state["module.0.weight"])
    assert note == (
        "loaded 7 of the model's 9 tensors, without the prefix 'module.'; "
        "left out, so as the model built them: 3.weight, 3.bias"
    )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.pop("1.weight"), "'1.weight' is missing"),
        (lambda state: state.update(extra=torch.ones(1)), "holds 'extra'"),
        (lambda state: state["3.weight"].add_(1), "differ, and the model ties them"),
        (lambda state: state["1.bias"].fill_(torch.inf), "'1.bias' is not finite"),
        (lambda state: state.update({"1.bias": torch.ones(3)}), r"is \[3\], not \[8\]"),
    ],
)
def test_weights_of_another_model_are_refused(change, message, tmp_path):
    change(state := copies(tied()))
    torch.save(state, tmp_path / "w.pth")
    with pytest.raises(UserError, match=message):
        start(tmp_path / "w.pth")


class Trap:
    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (self.folder,)


def test_a_file_that_holds_more_than_weights_is_refused_and_runs_nothing(tmp_path):
    path, trap = tmp_path / "w.pth", Trap(str(tmp_path / "ran"))
    for saved, message in (
        ({**tied().state_dict(), "trap": trap}, "more than weights: '.*mkdir'"),
        (tied(), "more than weights: 'torch.nn.modules.container.Sequential'"),
        ({"teacher": copies(tied()), "student": copies(tied())}, "several state dicts"),
        ({"w": torch.eye(2).to_sparse()}, "'w' is not a dense tensor"),
        (torch.ones(2), "holds no state dict"),
    ):
        torch.save(saved, path)
        with pytest.raises(UserError, match=message):
            start(path)
    for content in (pickle.dumps(trap), b"", b"version https://git-lfs.example/spec/v1\n"):
        path.write_bytes(content)
        with pytest.raises(UserError, match="cannot use"):
            start(path)
    assert not (tmp_path / "ran").exists()


@given(place=st.integers(0, 10**6), byte=st.integers(0, 255))
def test_a_damaged_description_is_read_or_refused_without_a_traceback(
    tmp_path_factory, place, byte
):
    torch.save(tied().state_dict(), whole := io.BytesIO())
    path = tmp_path_factory.getbasetemp() / "damaged.pth"
    with zipfile.ZipFile(whole) as source, zipfile.ZipFile(path, "w") as damaged:
        for name in source.namelist():
            content = bytearray(source.read(name))
            if name.endswith("data.pkl"):
                content[place % len(content)] = byte
            damaged.writestr(name, bytes(content))
    try:
        outcome = start(path)[1]
    except UserError as error:
        outcome = str(error)
    assert "model.weights" in outcome or outcome.startswith("loaded")
