"""Image folders, partitions and batches."""

import shutil
import unicodedata

import numpy as np
import pytest
import torch
from PIL import Image

from fedkeel import App
from fedkeel.errors import UserError
from fedkeel.settings.config import Simulation
from fl_client import data
from fl_client.data.decoding import ImageCache, decode
from fl_client.data.images import Images
from fl_client.data.watched import WatchedData
from fl_lab.local.demo import CLASSES
from fl_lab.local.partitions import hold_out, in_proportion, partition
from tests.support import toy

LABELS = np.repeat(np.arange(10), 100)


def read(folder, classes=CLASSES, megabytes=100):
    config = toy.config(model={"name": "simple-cnn", "classes": list(classes)})
    return data.read(folder, config, App(), ImageCache(32, megabytes)).train.checked()


def inputs(images):
    return next(images.batches(np.arange(len(images)), len(images), None)).inputs


def test_two_of_ten_classes_get_the_federations_labels(device_data):
    folder = device_data(train=["trouser", "bag"], most=2)
    assert (
        read(folder).labels().tolist() == read(folder / "train").labels().tolist() == [1, 1, 8, 8]
    )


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
    np.testing.assert_array_equal(inputs(found), inputs(expected))
    np.testing.assert_array_equal(found.labels(), expected.labels())


def test_a_class_may_be_called_train(device_data):
    folder = device_data(train=["coat", "bag"], most=1) / "train"
    (folder / "coat").rename(folder / "train")
    assert read(folder, ["bag", "train"]).labels().tolist() == [0, 1]


def test_an_unknown_class_is_named_and_the_list_decides_on_case(device_data):
    folder = device_data(train=["coat"], most=1)
    with pytest.raises(UserError, match=r"coat is not among .* rename it to 'coats'"):
        read(folder, ["coats", "bags"])
    if not (folder / "train" / "Coat").exists():  # The file system tells case apart.
        shutil.copytree(folder / "train" / "coat", folder / "train" / "Coat")
        assert read(folder, ["bag", "coat"]).labels().tolist() == [1, 1]
        assert read(folder, ["coat", "Coat"]).labels().tolist() == [0, 1]


def test_rotation_and_16_bits_give_the_same_pixels(tmp_path):
    grey = np.random.default_rng(0).integers(256, size=(32, 32), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6
    Image.fromarray(np.rot90(grey)).save(tmp_path / "turned.png", exif=exif)
    Image.fromarray(grey.astype(np.uint16) * 257).save(tmp_path / "deep.png")
    for name in ("turned.png", "deep.png"):
        np.testing.assert_array_equal(
            decode(str(tmp_path / name), 32, "high-byte"), np.dstack([grey] * 3)
        )


def test_one_unreadable_image_is_skipped_and_many_are_an_error(device_data):
    folder = device_data(train=["coat"], most=5)
    (folder / "train/coat/001.png").write_bytes(b"cut off")
    assert len(read(folder)) == 4
    (folder / "train/coat/002.png").write_bytes(b"")
    with pytest.raises(UserError, match=r"2 of 5 images cannot be read, such as .*001\.png"):
        read(folder)


@pytest.mark.parametrize("form", ["bmp", "TIFF", "webp", "ppm", "RGBA", "P", "CMYK"])
def test_the_same_pixels_are_read_from_any_lossless_form(tmp_path, form):
    colours = np.random.default_rng(0).integers(256, size=(200, 3), dtype=np.uint8)
    places = np.random.default_rng(1).integers(200, size=(40, 24), dtype=np.uint8)
    image = Image.fromarray(colours[places])
    image.save(tmp_path / "plain.png")
    path = tmp_path / {"RGBA": "x.png", "P": "x.gif", "CMYK": "x.tif"}.get(form, f"x.{form}")
    if form == "P":
        image = Image.fromarray(places)
        image.putpalette(colours.tobytes())
    (image.convert(form) if form in ("RGBA", "CMYK") else image).save(path, lossless=True)
    np.testing.assert_array_equal(decode(str(path), 32), decode(str(tmp_path / "plain.png"), 32))


@pytest.mark.parametrize("side", [9_000, 30_000])
def test_an_absurdly_large_image_is_refused_by_its_header(tmp_path, side):
    (tmp_path / "huge.pgm").write_bytes(f"P5 {side} {side} 255\n".encode())
    with pytest.raises(ValueError, match="over the limit of 80 megapixels"):
        decode(str(tmp_path / "huge.pgm"), 32)


def test_a_cut_off_jpeg_is_named_and_sizes_may_be_mixed(device_data, capsys):
    folder = device_data(train=["coat"], most=3)
    noise = np.random.default_rng(0).integers(256, size=(300, 50, 3), dtype=np.uint8)
    Image.fromarray(noise).save(folder / "train/coat/tall.JPG")
    (folder / "train/coat/cut.jpg").write_bytes(
        (folder / "train/coat/tall.JPG").read_bytes()[:2000]
    )
    assert inputs(read(folder)).shape == (4, 3, 32, 32)
    assert "cut.jpg" in "".join(capsys.readouterr())


def test_data_past_the_memory_budget_streams_and_gives_the_same_batches(images):
    held, streamed = read(images), read(images, megabytes=0)
    assert (len(held.image_cache._pixels), len(streamed.image_cache._pixels)) == (200, 0)
    assert torch.equal(inputs(held), inputs(streamed))


def test_watched_data_follows_its_folder_and_outlasts_a_mistake_in_it(device_data, images):
    folder, image_cache = device_data(train=["coat"], most=2), ImageCache(32)
    config = toy.config(model={"name": "simple-cnn", "classes": list(CLASSES)})
    watched = WatchedData(
        lambda: data.read(folder, config, App(), image_cache), image_cache, folder
    )
    assert not watched.refresh()
    shutil.copytree(images / "train/bag", folder / "train/bgs")
    assert (watched.refresh(), len(watched.train)) == (False, 2)
    (folder / "train/bgs").rename(folder / "train/bag")
    assert (watched.refresh(), len(watched.train)) == (True, 22)
    (folder / "train/coat/000.png").unlink()
    shutil.copy(images / "train/sandal/000.png", folder / "train/coat/001.png")
    assert watched.refresh()
    assert torch.equal(inputs(watched.train), inputs(read(folder)))


def test_val_is_the_test_split_and_links_are_followed(device_data, tmp_path):
    source = device_data(["coat", "bag"], ["coat"], most=2)
    (tmp_path / "Training").symlink_to(source / "train")
    (tmp_path / "val").symlink_to(source / "test")
    (source / "train/bag/more").symlink_to(source / "test/coat")
    (source / "train/bag/circle").symlink_to(source / "train/bag")
    found = data.find(tmp_path)
    assert [[len(group.items) for group in split] for split in found] == [[4, 2], [2], []]


def test_a_turned_tiff_is_upright_and_what_is_transparent_is_white(tmp_path):
    grey = np.random.default_rng(0).integers(256, size=(20, 40), dtype=np.uint8)
    exif = Image.Exif()
    exif[0x0112] = 6
    for name in ("a.tif", "a.png"):
        Image.fromarray(grey).save(tmp_path / name, exif=exif)
    np.testing.assert_array_equal(*(decode(str(tmp_path / n), 32) for n in ("a.tif", "a.png")))
    Image.new("RGBA", (8, 8)).save(tmp_path / "clear.png")
    assert decode(str(tmp_path / "clear.png"), 8).min() == 255


def test_the_limit_on_bad_images_is_the_folders_and_not_a_simulated_clients(device_data):
    folder = device_data(["coat", "bag"])
    for name in ("000", "001"):
        (folder / f"train/coat/{name}.png").write_bytes(b"")
    config = toy.config(model={"name": "simple-cnn", "classes": list(CLASSES)})
    whole = data.read(folder, config, App(), ImageCache(32)).train
    assert len(whole.subset(np.arange(3)).checked()) == 1


def test_a_test_set_is_dealt_in_each_clients_proportions():
    parts = in_proportion(LABELS, [np.array([0, 0, 0, 1]), np.array([0, 2]), LABELS[:0]], seed=1)
    assert [np.bincount(LABELS[part]).tolist() for part in parts] == [[75, 100], [25, 0, 100], []]
    assert len(set(np.concatenate(parts))) == 300


def test_a_holdout_takes_its_fraction_of_each_class():
    kept, held = hold_out(LABELS, 0.2, seed=1)
    assert np.bincount(LABELS[held]).tolist() == [20] * 10
    assert sorted([*kept, *held]) == list(range(1000))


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
    images = Images(pixels, np.arange(count), config, ImageCache(32))
    found = list(images.training(config.training, np.random.default_rng(0)))
    mean, std = (torch.tensor(v).view(3, 1, 1) for v in config.model.scaling)
    return pixels, [((255 * (x * std + mean)).round().byte(), y.tolist()) for x, y in found]


def test_an_epoch_is_shuffled_and_drops_its_remainder():
    order = [label for _, labels in batches(11, epochs=2)[1] for label in labels]
    assert (len(order), len(set(order[:8])), len(set(order[8:]))) == (16, 8, 8)
    assert order[:8] != order[8:]
    assert len(batches(11, steps=5)[1]) == 5
    assert [labels for _, labels in batches(1)[1]] == [[0, 0, 0, 0]]


def test_each_image_is_a_padded_crop_and_half_are_flipped():
    pixels, found = batches(300, flip=True)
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
