"""Data sets in their published forms, made here from a few pictures; and `fedkeel partition`."""

import bz2
import gzip
import hashlib
import http.server
import pickle
import struct
import threading
from functools import partial
from xml.etree import ElementTree

import numpy as np
import pytest
import torchvision
from PIL import Image

from fedkeel import UserError
from fedkeel.settings.config_file import load
from fl_client.data import find
from fl_client.data.decoding import decode
from fl_lab.local.plan import make_plan
from tests.support.daemons import answer, complaint, write_config

PIXELS = np.random.default_rng(0).integers(256, size=(6, 32, 32, 3), dtype=np.uint8)
LABELS = [1, 0, 1, 0, 0, 1]


def held(root, size=32):
    """Returns the pixels by class, for each split."""
    return [
        {group.name: np.stack([decode(item, size) for item in group.items]) for group in split}
        for split in [*find(root)][:2]
    ]


def expected(names, pixels=PIXELS):
    return [
        {names[0]: pixels[[1, 3]], names[1]: pixels[[0, 2]]},
        {names[0]: pixels[[4]], names[1]: pixels[[5]]},
    ]


def md5(path):
    return hashlib.md5(path.read_bytes()).hexdigest()


@pytest.mark.parametrize("kind", [torchvision.datasets.CIFAR10, torchvision.datasets.CIFAR100])
def test_cifar_is_unpickled_only_if_torchvision_knows_its_digest(tmp_path, monkeypatch, kind):
    (folder := tmp_path / kind.base_folder).mkdir()
    key = "labels" if kind is torchvision.datasets.CIFAR10 else "fine_labels"
    for name, part in (("first", slice(4)), ("second", slice(4, 6))):
        data = PIXELS[part].transpose(0, 3, 1, 2).reshape(-1, 3072)
        (folder / name).write_bytes(pickle.dumps({"data": data, key: LABELS[part]}))
    (meta := folder / kind.meta["filename"]).write_bytes(
        pickle.dumps({kind.meta["key"]: ["a", "b"]})
    )
    with pytest.raises(UserError, match="is damaged or incomplete"):
        held(tmp_path)
    monkeypatch.setattr(kind, "train_list", [["first", md5(folder / "first")]])
    monkeypatch.setattr(kind, "test_list", [["second", md5(folder / "second")]])
    monkeypatch.setitem(kind.meta, "md5", md5(meta))
    for root in (tmp_path, folder):
        np.testing.assert_equal(held(root), expected("ab"))


GREY = np.ascontiguousarray(PIXELS[:, :28, :28, 0])


def write_idx(folder, packed):
    folder.mkdir(parents=True)
    for split, part in (("train", slice(4)), ("t10k", slice(4, 6))):
        for name, array in (("images-idx3", GREY[part]), ("labels-idx1", np.uint8(LABELS[part]))):
            content = (
                struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()
            )
            path = folder / f"{split}-{name}-ubyte{'.gz' * packed}"
            path.write_bytes(gzip.compress(content) if packed else content)


@pytest.mark.parametrize(
    ("root", "inner", "packed", "names"),
    [
        ("digits", "", False, "01"),
        ("fashion-mnist", "", True, ["T-shirt-top", "Trouser"]),
        ("data", "KMNIST/raw", False, ["o", "ki"]),
    ],
)
def test_the_mnist_family(tmp_path, root, inner, packed, names):
    write_idx(tmp_path / root / inner, packed)
    np.testing.assert_equal(held(tmp_path / root, 28), expected(names, np.stack([GREY] * 3, 3)))
    next((tmp_path / root / inner).glob("t10k-images*")).write_bytes(b"\0\0\x08\x03")
    with pytest.raises(UserError, match="is damaged or incomplete"):
        held(tmp_path / root)


def test_a_download_from_a_mirror_on_loopback(tmp_path, monkeypatch):
    write_idx(tmp_path / "mirror", packed=True)
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path / "mirror")
    kind = torchvision.datasets.FashionMNIST
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as mirror:
        threading.Thread(target=mirror.serve_forever, daemon=True).start()
        monkeypatch.setenv("no_proxy", "127.0.0.1")
        monkeypatch.setattr(kind, "mirrors", [f"http://127.0.0.1:{mirror.server_port}/"])
        assert "cannot download" in complaint("download", "fashion-mnist", "--out", tmp_path / "f")
        assert not (tmp_path / "f").exists()
        files = [(file.name, md5(file)) for file in (tmp_path / "mirror").iterdir()]
        monkeypatch.setattr(kind, "resources", files)
        answer("download", "Fashion-MNIST", "--out", tmp_path / "f")
        mirror.shutdown()
    assert held(tmp_path / "f")[0].keys() == {"T-shirt-top", "Trouser"}
    assert "choose one of cifar10" in complaint("download", "imagenet", "--out", tmp_path / "g")


def test_usps(tmp_path):
    for name, labels in (("usps.bz2", [1, 10]), ("usps.t.bz2", [3])):
        rows = (f"{label} " + " ".join(f"{n}:1" for n in range(1, 257)) for label in labels)
        (tmp_path / name).write_bytes(bz2.compress("\n".join(rows).encode()))
    train, test = held(tmp_path)
    assert ([*train], [*test], train["9"].min()) == (["0", "9"], ["2"], 255)


def save(index, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    Image.fromarray(PIXELS[index]).save(path, "PNG")


def test_tiny_imagenet(tmp_path):
    for index, label in enumerate(LABELS):
        place = f"train/n{label}/images" if index < 4 else "val/images"
        save(index, tmp_path / place / f"{index}.JPEG")
    save(0, tmp_path / "test/images/0.JPEG")
    (tmp_path / "train/n0/n0_boxes.txt").write_text("1.JPEG\t0\t0\t9\t9\n")
    annotations = "5.JPEG\tn1\t0\t0\t9\t9\r\n4.JPEG\tn0\t0\t0\t9\t9\r\n\r\n"
    (tmp_path / "val/val_annotations.txt").write_text(annotations)
    np.testing.assert_equal(held(tmp_path), expected(["n0", "n1"]))


def test_domainnets_lists_split_each_domain(tmp_path):
    for domain in ("clipart", "sketch"):
        files = [f"{domain}/{'ab'[label]}/{index}.jpg" for index, label in enumerate(LABELS)]
        for index, file in enumerate(files):
            save(index, tmp_path / file)
        for split, part in (("train", slice(4)), ("test", slice(4, 6))):
            (tmp_path / f"{domain}_{split}.txt").write_text(
                "".join(f"{f} 7\n" for f in files[part])
            )
    np.testing.assert_equal(held(tmp_path / "sketch"), expected("ab"))
    simulation = {"data": ".", "partition": "folders"}
    plan = make_plan(
        load(write_config(tmp_path / "f.toml", model={"classes": None}, simulation=simulation))
    )
    assert [(s.name, len(s.train), len(s.test)) for s in plan.shares] == [
        ("clipart", 4, 2),
        ("sketch", 4, 2),
    ]


def test_partition_writes_the_clients_of_a_run_and_draws_them(tmp_path, images):
    config = write_config(tmp_path / "f.toml", simulation={"data": str(images), "clients": 4})
    answer("partition", config, "--out", tmp_path / "devices")
    plans = [make_plan(load(file)) for file in (config, tmp_path / "devices" / "federation.toml")]
    assert plans[0].fingerprint() == plans[1].fingerprint()
    titles = ElementTree.parse(tmp_path / "devices" / "partition.svg").findall(".//{*}title")
    drawn = [title.text.split() for title in titles if title.text]
    assert sum(int(count) for _, count, _ in drawn) == 200
    for client, count, name in drawn:
        assert len([*(tmp_path / "devices" / client[:-1] / "train" / name).iterdir()]) == int(count)
    assert "is not an empty folder" in complaint("partition", config, "--out", tmp_path / "devices")
