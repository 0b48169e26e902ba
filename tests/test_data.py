"""Image folders, partitions and batches."""

import shutil
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image

from fedkeel.config import Simulation
from fedkeel.errors import UserError
from fl_client import folders
from fl_client.batches import Batches
from fl_client.images import Images, decode, load
from fl_lab.demo import CLASSES
from fl_lab.partitions import partition
from tests.support import toy

LABELS = np.repeat(np.arange(10), 100)


def read(folder, classes=CLASSES):
    return load(folders.label(folders.scan(folder).train, classes), 32)


def test_two_of_ten_classes_get_the_federations_labels(device_data):
    folder = device_data(train=["trouser", "bag"], most=2)
    assert read(folder).labels.tolist() == read(folder / "train").labels.tolist() == [1, 1, 8, 8]


def test_a_folder_as_people_keep_it_reads_like_a_clean_one(device_data):
    clean, kept = (device_data(train=["coat", "bag"], most=3) for _ in range(2))
    train = (kept / "train").rename(kept / "Train")
    coats = (train / "coat").rename(train / unicodedata.normalize("NFD", "CÔAT"))
    Image.open(coats / "001.png").save(coats / "001.BMP")
    (coats / "001.png").unlink()
    for stray in (".DS_Store", "._000.png", "Thumbs.db", "notes.txt"):
        (coats / stray).write_text("stray")
    for hidden in (coats / ".ipynb_checkpoints", train / "__MACOSX", train / ".trash"):
        shutil.copytree(train / "bag", hidden)
    (train / "empty").mkdir()
    found, expected = read(kept, ["côat", "bag"]), read(clean, ["coat", "bag"])
    np.testing.assert_array_equal(found.pixels, expected.pixels)
    np.testing.assert_array_equal(found.labels, expected.labels)


def test_a_class_may_be_called_train(device_data):
    folder = device_data(train=["coat", "bag"], most=1) / "train"
    (folder / "coat").rename(folder / "train")
    assert read(folder, ["bag", "train"]).labels.tolist() == [0, 1]


def test_an_unknown_or_doubled_class_is_named(device_data):
    folder = device_data(train=["coat"], most=1)
    with pytest.raises(UserError, match=r"coat is not among .* rename it to 'coats'"):
        read(folder, ["coats", "bags"])
    if not (folder / "train" / "Coat").exists():  # The file system tells case apart.
        shutil.copytree(folder / "train" / "coat", folder / "train" / "Coat")
        with pytest.raises(UserError, match="are the same class"):
            read(folder)


def test_rotation_and_16_bits_give_the_same_pixels(tmp_path):
    grey = np.random.default_rng(0).integers(256, size=(32, 32), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(grey)).save(tmp_path / "turned.png", exif=exif)
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    for name in ("turned.png", "deep.png"):
        np.testing.assert_array_equal(decode(str(tmp_path / name), 32), np.dstack([grey] * 3))


def test_one_unreadable_image_is_skipped_and_many_are_an_error(device_data):
    folder = device_data(train=["coat"], most=5)
    (folder / "train/coat/001.png").write_bytes(b"cut off")
    assert len(read(folder)) == 4
    (folder / "train/coat/002.png").write_bytes(b"")
    with pytest.raises(UserError, match=r"2 of 5 images cannot be read, such as .*001\.png"):
        read(folder)


def deal(seed=1, **settings):
    return partition(LABELS, Simulation(**settings), seed)


@pytest.mark.parametrize("kind", ["iid", "dirichlet", "shards"])
def test_a_partition_is_a_seeded_disjoint_cover(kind):
    parts = deal(partition=kind, clients=7)
    assert len(parts) == 7
    assert sorted(np.concatenate(parts)) == list(range(1000))
    assert all(map(np.array_equal, parts, deal(partition=kind, clients=7)))
    assert not all(map(np.array_equal, parts, deal(2, partition=kind, clients=7)))


def test_shards_are_equal_and_hold_few_classes():
    parts = deal(partition="shards", clients=10, shards=2)
    assert {len(part) for part in parts} == {100}
    assert max(len(set(LABELS[part])) for part in parts) == 2


def test_a_lower_concentration_gives_more_skew():
    def top_class_share(concentration):
        parts = deal(clients=10, concentration=concentration)
        return np.mean([np.bincount(LABELS[p]).max() / len(p) for p in parts if len(p)])

    assert top_class_share(0.1) > 0.45 > top_class_share(1) > 0.15 > top_class_share(1000)


def batches(count, **training):
    pixels = np.random.default_rng(0).integers(1, 256, size=(count, 32, 32, 3), dtype=np.uint8)
    config = toy.config(training=training)
    made = Batches(config, torch.device("cpu"))
    found = list(made.training(Images(pixels, np.arange(count)), np.random.default_rng(0)))
    mean, std = (torch.tensor(v).view(3, 1, 1) for v in (config.model.mean, config.model.std))
    return pixels, [((255 * (x * std + mean)).round().byte(), y.tolist()) for x, y in found]


def test_an_epoch_is_shuffled_and_drops_its_remainder():
    order = [label for _, labels in batches(11, epochs=2)[1] for label in labels]
    assert (len(order), len(set(order[:8])), len(set(order[8:]))) == (16, 8, 8)
    assert order[:8] != order[8:]
    assert len(batches(11, steps=5)[1]) == 5
    assert [labels for _, labels in batches(1)[1]] == [[0, 0, 0, 0]]


def test_each_image_is_a_padded_crop_and_half_are_flipped():
    pixels, found = batches(300)
    seen = []
    for inputs, labels in found:
        for image, label in zip(inputs.permute(0, 2, 3, 1).numpy(), labels, strict=True):
            padded = np.pad(pixels[label], ((4, 4), (4, 4), (0, 0)))
            (choice,) = [
                (top, left, step)
                for top in range(9)
                for left in range(9)
                for step in (1, -1)
                if np.array_equal(padded[top : top + 32, left : left + 32][:, ::step], image)
            ]
            seen.append(choice)
    tops, lefts, steps = zip(*seen, strict=True)
    assert set(tops) == set(lefts) == set(range(9))
    assert 120 < steps.count(-1) < 180
