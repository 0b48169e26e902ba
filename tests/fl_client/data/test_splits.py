"""Test and validation data is never trained on, however its name marks it."""

from pathlib import Path

import numpy as np
import pandas as pd
import pytest

from fedkeel import App, UserError
from fedkeel.settings.config import Config
from fedkeel.tables.formats import Source
from fl_client.data import overlap
from fl_client.interface.data import notes_beside_clients
from fl_lab.results.exports import inputs
from tests.support.data_folders import IMAGES, TABLE, greys, surveyed, write


def rows(count, start=0):
    return pd.DataFrame({"x": np.arange(start, start + count) + 0.5, "y": [*"ab" * count][:count]})


def sizes(places, model=TABLE, **options):
    return [[*map(len, splits)] for splits in surveyed(places, model, **options)[1]]


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("ward_train.csv", "ward_test.csv"),
        ("TrainSet.csv", "TestSet.xlsx"),
        ("ward.csv", "holdout_2023.parquet"),
        ("ward.csv", "Held-out data.csv"),
        ("wardtrain.csv", "wardtest.csv"),
        ("blood_test_train.csv", "blood_test_test.csv"),
        ("north_training.csv", "south_testing.csv"),
        ("train.csv", "dev.csv"),
        ("a/b/ward.csv", "a/test2017/ward.csv"),
        ("train/blood_test.csv", "eval/blood_test.csv"),
        ("split=train/part-0.parquet", "split=test/part-0.parquet"),
        ("contest.csv", "valset.csv"),
        ("Trainingsdaten.csv", "Testdaten.csv"),
        ("Training.csv", "Validierung.csv"),
        ("testosterone.csv", "evalset.csv"),
        ("trainset.csv", "devset.csv"),
    ],
)
def test_a_marked_table_is_held_out(tmp_path, train, test):
    assert sizes([write(tmp_path, {train: rows(6), test: rows(2, 6)})]) == [[6, 2, 0]]


@pytest.mark.parametrize(
    "names",
    [
        ["blood_test.csv"],
        ["urine.csv", "val_de_marne/a.csv"],
        ["ward.csv", "wardtest.csv"],
        ["north.csv", "testpatients.csv"],
        ["north.csv", "mytestdata.csv"],
        ["train.csv", "wardval.csv"],
    ],
)
def test_a_doubtful_name_stops_training_and_not_scoring(tmp_path, names):
    write(tmp_path, dict.fromkeys(names, rows(4)))
    with pytest.raises(UserError, match=r"may be (test|validation) data, by the name .* rename"):
        sizes([tmp_path])
    if len(names) == 1:
        with pytest.raises(UserError, match="may be test data"):
            sizes([tmp_path / names[0]])
        config = Config(model=TABLE | {"features": ["x"], "classes": ["a", "b"]})
        assert len(inputs.labelled(tmp_path / names[0], config, App())) == 4


def test_sheets_are_splits_and_the_others_are_named(tmp_path):
    with pd.ExcelWriter(path := tmp_path / "ward.xlsx") as book:
        pd.DataFrame({"about": ["Exported today"]}).to_excel(book, sheet_name="Notes")
        for name, count in (("Training set", 6), ("Validation", 3), ("Test", 2)):
            rows(count).to_excel(book, sheet_name=name, index=False)
    (splits,) = surveyed([path], TABLE)[1]
    assert [*map(len, splits)] == [6, 2, 3]
    assert splits.notes == [f"{path}, sheet 'Notes' is not used, since it has no column 'y'"]
    with pd.ExcelWriter(path) as book:
        for name in ("before", "after"):
            rows(4).to_excel(book, sheet_name=name)
    with pytest.raises(UserError, match="one may be a copy"):
        sizes([path])


@pytest.mark.parametrize(
    "marks",
    [
        {"part of": ["Train"] * 4 + ["test"] * 2},
        {"is_test": [False] * 4 + [True] * 2},
        {"is_training_row": [*"TTTTFF"]},
    ],
)
def test_a_column_may_mark_each_rows_split(tmp_path, marks):
    model, (splits,) = surveyed([write(tmp_path, {"a.csv": rows(6).assign(**marks)})], TABLE)
    assert (model.features, model.mean, [*map(len, splits)]) == (["x"], [2], [4, 2, 0])


@pytest.mark.parametrize(
    ("name", "cells"),
    [
        ("phase", ["excluded", "train", "test"]),
        ("holdout", [False, False, True]),
        ("is_valid_row", [0, 0, 1]),
        ("train_test", [0, 0, 1]),
        ("split", ["tr", "va", "te"]),
    ],
)
def test_a_column_that_may_mark_splits_is_asked_about(tmp_path, name, cells):
    write(tmp_path, {"a.csv": rows(6).assign(**{name: cells * 2})})
    with pytest.raises(UserError, match=rf"'{name}' .* write train, val or test in each row"):
        sizes([tmp_path])
    assert sizes([tmp_path], TABLE | {"features": ["x", name]}) == [[6, 0, 0]]


def test_columns_that_only_mention_a_test_are_features(tmp_path):
    cells = {"test_1": [0, 1, 1], "stress test": [0, 1, 1], "by": ["train", "bus", "car"]}
    model, _ = surveyed([write(tmp_path, {"a.csv": rows(3).assign(**cells)})], TABLE)
    assert model.features == ["x", *cells]


def test_an_array_that_may_mark_splits_is_asked_about(tmp_path):
    np.savez(tmp_path / "a.npz", x=np.zeros((2, 8, 8), np.uint8), y=[0, 1], test_idx=[1])
    with pytest.raises(UserError, match=r"test_idx .* which of x are test images"):
        sizes([tmp_path], IMAGES)


@pytest.mark.parametrize(
    "spans",
    [
        {"heart.csv": (0, 60), "test.csv": (55, 60)},
        {"train.csv": (0, 40), "val.csv": (40, 60), "trainval.csv": (0, 60)},
        {"0/train.csv": (0, 30), "0/test.csv": (30, 60), "1/train.csv": (30, 60)},
        {"test.csv": (0, 80)} | {f"{n}.csv": (10 * n, 10 * n + 10) for n in range(8)},
    ],
)
def test_held_out_rows_that_are_trained_on_are_refused(tmp_path, spans):
    write(tmp_path, {name: rows(80)[start:end] for name, (start, end) in spans.items()})
    with pytest.raises(UserError, match=r"held-out rows in .* are trained on"):
        sizes([tmp_path])


@pytest.mark.parametrize(("train", "shared"), [("train.csv", 25), ("train/a.csv", 100)])
def test_a_lesser_or_a_meant_overlap_is_named(tmp_path, train, shared):
    write(tmp_path, {train: rows(200), "test.csv": rows(100, 200 - shared)})
    (splits,) = surveyed([tmp_path], TABLE)[1]
    assert splits.notes[0].startswith(f"{shared} of 100 held-out rows")


def test_rows_that_are_alike_by_chance_are_no_overlap():
    random = np.random.default_rng(0)
    for kinds, *counts in random.integers(1, [200, 100, 100], size=(500, 3)):
        train, test = (
            [overlap.Cut(Source(Path("a")), random.integers(kinds, size=(n, 1)).astype(np.float32))]
            for n in counts
        )
        assert overlap.check(train, test) == []


def test_unlabelled_test_rows_copies_and_stray_files_are_named(tmp_path):
    files = {"train.csv": rows(4), "train.xlsx": rows(4), "test.csv": rows(2)[["x"]]}
    files |= {"sample_submission.csv": "id,y\n1,a\n", "codes.csv": "code,meaning\n", "b.sav": ""}
    (splits,) = surveyed([write(tmp_path, files | {"README.txt": ""})], TABLE)[1]
    assert [*map(len, splits)] == [4, 0, 0]
    notes = "\n".join(splits.notes)
    assert [name for name in [*files, "README"] if name not in notes] == ["train.csv", "README"]
    with pytest.raises(UserError, match=r"more\.csv has no column called 'y'"):
        sizes([write(tmp_path, {"more.csv": rows(2).rename(columns={"y": "outcome"})})])


def test_a_site_that_is_named_for_testing_only_tests(tmp_path):
    write(tmp_path, {f"{site}/a.csv": rows(4) for site in ("north", "test_site", "lab_test")})
    assert sizes([tmp_path / "north", tmp_path / "test_site"]) == [[4, 0, 0], [0, 4, 0]]
    with pytest.raises(UserError, match="by the name 'lab_test'"):
        sizes([tmp_path / "north", tmp_path / "lab_test"])
    with pytest.raises(UserError, match="by the name 'lab_test'"):
        sizes([tmp_path / "lab_test"])
    write(tmp_path, {"test_site/train.csv": rows(2, 9)})
    with pytest.raises(UserError, match="is named as test or validation data"):
        sizes([tmp_path / "north", tmp_path / "test_site"])


@pytest.mark.parametrize("kind", ["folders", "tables", "npz", "app"])
def test_the_validation_setting_means_the_same_in_every_reader(tmp_path, kind):
    def read(name, counts, validation):
        place, app = tmp_path / name, None
        place.mkdir(exist_ok=True)
        for split, count in counts.items():
            if kind == "folders":
                write(place, {f"{split}/{'ab'[n % 2]}/{n}.png": n for n in range(count)})
            elif kind == "tables":
                write(place, {f"{split}.csv": rows(count)})
            else:
                pixels = np.zeros((count, 8, 8), np.uint8)
                np.savez(place / f"a_{split}.npz", x=pixels, y=np.arange(count) % 2)
        if kind == "app":
            parts = tuple([(0.0, 0)] * counts.get(split, 0) for split in ("train", "val", "test"))
            app = App(data=lambda path, setup: parts)
        model = TABLE if kind == "tables" else IMAGES
        return sizes([place], model, app=app, validation=validation)[0]

    both, one = {"train": 4, "test": 2, "val": 3}, {"train": 4, "val": 3}
    assert read("both", both, None) == read("both", both, True) == [4, 2, 3]
    assert read("both", both, False) == [4, 5 if kind == "tables" else 2, 0]
    assert read("one", one, None) == read("one", one, False) == [4, 3, 0]
    assert read("one", one, True) == [4, 0, 3]


@pytest.mark.parametrize(
    ("train", "test"),
    [
        ("seg_train/seg_train/{}/1.png", "seg_test/seg_test/{}/1.png"),
        ("TrainSet/{}/1.png", "TestSet/{}/1.png"),
        ("train2017/images/{}/1.png", "holdout/{}/1.png"),
        ("chest/train/{}/1.png", "chest/test/{}/1.png"),
        ("{}/train/1.png", "{}/test/1.png"),
        ("train/{}/1.png", "train/{}/test/1.png"),
        ("{}/x_train_1.png", "{}/x_test_2.png"),
        ("Trainingsbilder/{}/1.png", "Testbilder/{}/1.png"),
    ],
)
def test_marked_images_are_held_out(tmp_path, train, test):
    files = {train.format("a"): 1, train.format("b"): 2, test.format("a"): 3, test.format("b"): 4}
    model, (splits,) = surveyed([write(tmp_path, files)], IMAGES)
    found = [greys(split, model.classes) for split in splits]
    assert found == [{1: "a", 2: "b"}, {3: "a", 4: "b"}, {}]


@pytest.mark.parametrize("name", ["test", "test_tube", "valid", "test_images", "images"])
def test_a_folder_that_may_be_a_split_is_a_class_only_if_listed(tmp_path, name):
    write(tmp_path, {"beaker/1.png": 1, f"{name}/1.png": 2})
    with pytest.raises(UserError, match=rf"{name} .*list model\.classes"):
        sizes([tmp_path], IMAGES)
    assert sizes([tmp_path], IMAGES | {"classes": ["beaker", name]}) == [[2, 0, 0]]


@pytest.mark.parametrize("names", [["train/beaker", "train/test_tube"], ["invalid", "valid"]])
def test_a_class_is_certain_by_its_place_or_its_opposite(tmp_path, names):
    model, _ = surveyed([write(tmp_path, {f"{name}/1.png": 1 for name in names})], IMAGES)
    assert model.classes == [name.removeprefix("train/") for name in names]


def test_sites_with_splits_do_not_become_classes(tmp_path):
    files = [f"{site}/{split}/a/1.png" for site in "ns" for split in ("train", "test")]
    with pytest.raises(UserError, match='partition = "folders"'):
        sizes([write(tmp_path, dict.fromkeys(files, 1))], IMAGES)


def test_a_file_given_alone_takes_its_split_from_its_surroundings(tmp_path):
    names = ["ward_train.csv", "ward_test.csv", "test/a.csv"]
    write(tmp_path / "in", dict.fromkeys(names, rows(4)))
    places = [tmp_path / "in" / name for name in names]
    assert sizes(places) == [[4, 0, 0], [0, 4, 0], [4, 0, 0]]
    write(tmp_path / "in", {"train/a.csv": rows(4)})
    assert sizes(places)[2] == [0, 4, 0]
    (note,) = notes_beside_clients(tmp_path / "in")
    assert note.startswith("2 files are in no site's folder")
