"""Images whose labels are in a table, the formats of images, and files that are not used."""

import numpy as np
import pytest
from PIL import Image

from fedkeel import UserError
from tests.support.data_folders import IMAGES, greys, surveyed, tensors, write

FLAT = {"images/p.png": 1, "images/q.png": 2, "images/r.png": 3}
LAYOUTS = {
    "two tables": {
        "train_images/1.png": 1,
        "train_images/2.png": 2,
        "test_images/1.png": 3,
        "train.csv": ",id,label\n2,1,a\n1,2,b\n",
        "test.csv": "id,label\n1,b\n",
    },
    "a split column": {
        **FLAT,
        "metadata.csv": "Leaves\n\nDx;age;file;set\na;3;P.png;train\nb;4;q;train\nb;5;r;test\n",
    },
    "a table in each split": {
        "train/1.png": 1,
        "train/2.png": 2,
        "test/1.png": 3,
        "train/metadata.csv": "file_name,kind\n1.png,a\n2.png,b\n",
        "test/metadata.csv": "file_name,kind\n1.png,b\n",
    },
    "paths from elsewhere": {
        "train/1.png": 1,
        "train/2.png": 2,
        "test/1.png": 3,
        "labels.csv": "path,y\nC:\\d\\train\\1.png,a\nC:\\d\\train\\2.png,b\n/d/test/1.png,b\n",
    },
    "a list of the test images": {
        **FLAT,
        "labels.csv": "image,kind\np,a\nq,b\nr,b\n",
        "test.csv": "image\nr\n",
    },
    "marks in the files' names": {
        "images/Train_1.png": 1,
        "images/Train_2.png": 2,
        "images/Test_1.png": 3,
        "labels.csv": "image,label\nTrain_1,a\nTrain_2,b\nTest_1,b\n",
    },
    "a text file of the test images": {
        **FLAT,
        "labels.csv": "image,kind\np,a\nq,b\nr,b\n",
        "test_list.txt": "r.png\n",
    },
    "class folders and text files": {
        "images/a/1.png": 1,
        "images/b/1.png": 2,
        "images/b/2.png": 3,
        "meta/train.txt": "a/1 0\nb/1 1\n",
        "meta/test.txt": "b/2 1\n",
    },
    "class folders and a list": {
        "a/p.png": 1,
        "b/q.png": 2,
        "b/r.png": 3,
        "all.csv": "image,label,split\np,0,train\nq,1,train\nr,1,test\n",
    },
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_table_gives_the_labels_and_the_splits(tmp_path, layout):
    model, (splits,) = surveyed([write(tmp_path, LAYOUTS[layout])], IMAGES)
    assert [greys(split, model.classes) for split in splits] == [{1: "a", 2: "b"}, {3: "b"}, {}]
    assert not splits.notes


def test_an_unlabelled_test_set_and_a_sample_submission_are_not_used(tmp_path):
    files = {"train/p.png": 1, "train/q.png": 2, "test/r.png": 3, "test.csv": "id,width\nr,8\n"}
    files["train.csv"] = "id,width,target\np,8,0\nq,8,1\ngone,8,1\n"
    files["sample_submission.csv"] = "id,target\nr,0\n"
    model, (splits,) = surveyed([write(tmp_path, files)], IMAGES)
    assert [greys(split, model.classes) for split in splits] == [{1: "0", 2: "1"}, {}, {}]
    assert [note.rpartition("/")[2] for note in splits.notes] == [
        "train.csv, having no image: gone",
        "sample_submission.csv",
        "r.png",
    ]


@pytest.mark.parametrize(
    ("files", "message"),
    [
        (FLAT | {"a.csv": "id,sex,grade\np,f,a\nq,f,b\n"}, r"\('sex', 'grade'\); add label ="),
        (
            {"n/p.png": 1, "n/q.png": 2, "s/r.png": 3, "labels.csv": "id,grade\np,a\nq,b\n"},
            'otherwise than their folders do; to use it, add label = "grade"',
        ),
    ],
)
@pytest.mark.parametrize("name", ["app", "resnet18"])
def test_a_label_that_is_not_certain_is_asked_for(tmp_path, files, message, name):
    with pytest.raises(UserError, match=message):
        surveyed([write(tmp_path, files)], IMAGES)
    model, (splits,) = surveyed([tmp_path], IMAGES | {"name": name, "label": "Grade"})
    assert (model.is_table, greys(splits.train, model.classes)) == (False, {1: "a", 2: "b"})


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"a.csv": "id,label\np,a\nq,b\np,b\n"}, "is both 'a' and 'b'"),
        ({"a.csv": "id,label\np,a\nq,\n"}, "line 3, has no 'label'"),
        ({"a.csv": "id,label\np,a\nq,b\ns,c\n", "s.dcm": ""}, r"'c' .* such as .*s\.dcm"),
        ({"a.csv": "id,cat,dog\np,1,0\nq,0,1\n"}, "class in one column called label"),
        ({"a.csv": "id,y,partition\np,a,0\nq,b,2\n"}, "'partition' may mark splits"),
        ({"a.csv": "p.png,a\nq.png,b\n"}, "has no header"),
        ({"train.csv": "id,y\np,a\nq,b\n", "val.csv": "id,y\np,a\n"}, "both train and val"),
        ({"a.csv": "id,label\np,a\nq,b\n", "images/x/p.png": 9}, "'p' may be .* or "),
    ],
)
def test_a_faulty_table_of_labels_is_refused(tmp_path, tables, message):
    with pytest.raises(UserError, match=message):
        surveyed([write(tmp_path, FLAT | tables)], IMAGES)


@pytest.mark.parametrize(
    "ending", ["jfif", "JPE", "jp2", "tga", "pcx", "qoi", "pnm", "sgi", "avif"]
)
def test_any_format_of_pillows_is_read(tmp_path, ending):
    write(tmp_path, {"a/1.png": 1, "b/.keep": ""})
    noise = np.random.default_rng(0).integers(256, size=(8, 8, 3), dtype=np.uint8)
    Image.fromarray(noise).save(path := tmp_path / f"b/1.{ending}")
    (splits,) = surveyed([tmp_path], IMAGES)[1]
    found = tensors(splits.train.checked())[0][1].permute(1, 2, 0) * 255
    np.testing.assert_allclose(found, np.asarray(Image.open(path).convert("RGB")), atol=1e-4)


@pytest.mark.parametrize(
    ("files", "tables", "absent"),
    [
        (["p1/i", "p2/i"], {"all.csv": "id,y\np1/i,a\np2/i,b\np3/i,a\n"}, "p3/i"),
        (["train/1", "train/2", "train/3"], {"test.csv": "id,y\ntest/3,a\n"}, "test/3"),
        (["train/1", "train/2", "test/1"], {"test.csv": "id,y\n2,a\n"}, "2"),
    ],
)
def test_a_missing_image_is_not_taken_for_its_namesake(tmp_path, files, tables, absent):
    write(tmp_path, {f"{name}.png": grey for grey, name in enumerate(files, 1)} | tables)
    write(tmp_path, {"train.csv": "id,y\n1,a\n2,b\n"} if "test.csv" in tables else {})
    model, (splits,) = surveyed([tmp_path], IMAGES | {"label": "y"})
    assert [greys(split, model.classes) for split in splits] == [{1: "a", 2: "b"}, {}, {}]
    assert splits.notes[0].endswith(f"having no image: {absent}")


def test_a_table_may_hold_out_images_of_the_training_folder(tmp_path):
    files = {"train/p.png": 1, "train/q.png": 2, "train/r.png": 3, "test/s.png": 4}
    write(tmp_path, files | {"train.csv": "id,y\np,a\nq,b\n", "test.csv": "id,y\ntrain/r,b\n"})
    model, (splits,) = surveyed([tmp_path], IMAGES)
    assert greys(splits.test, model.classes) == {3: "b"}


@pytest.mark.parametrize(
    ("names", "tables", "message"),
    [
        (["cat/1", "dog/1"], {}, "the classes may be cat, dog"),
        (["{}1", "{}2"], {"meta.csv": "id,finding\na1,x\na2,y\nb1,x\nb2,y\n"}, "names every image"),
        (["1", "1_mask"], {}, "the mask of another"),
        (["images/1", "masks/1"], {}, "the mask of another"),
        (["1", "{}_scan_test_2"], {}, "named like test"),
    ],
)
def test_a_doubt_about_class_folders_is_a_note_once_they_are_listed(
    tmp_path, names, tables, message
):
    write(tmp_path, {f"{c}/{name.format(c)}.png": 1 for c in "ab" for name in names} | tables)
    with pytest.raises(UserError, match=message):
        surveyed([tmp_path], IMAGES)
    (splits,) = surveyed([tmp_path], IMAGES | {"classes": ["a", "b"]})[1]
    assert (len(splits.train), message in splits.notes[0]) == (4, True)


def test_classes_may_be_called_masks_or_test_tubes(tmp_path):
    files = ["with_mask/1", "with_mask/mask_1", "test tube/test_tube_1", "flask/1"]
    (splits,) = surveyed([write(tmp_path, {f"train/{name}.png": 1 for name in files})], IMAGES)[1]
    assert (len(splits.train), splits.notes) == (4, [])


def test_files_that_are_not_used_are_counted_and_named(tmp_path):
    others = dict.fromkeys(["a/1.dcm", "a/2.dcm", "b/c.nii.gz", "a/Thumbs.db", "boxes/1.xml"], "")
    write(tmp_path, {"a/1.png": 1, "b/1.png": 2, "loose.png": 3} | others)
    (splits,) = surveyed([tmp_path], IMAGES)[1]
    assert [note.replace(f"{tmp_path}/", "") for note in splits.notes] == [
        "2 .dcm files are not used: a/1.dcm, a/2.dcm",
        "1 .nii.gz file is not used: b/c.nii.gz",
        "1 .xml file is not used: boxes/1.xml",
        "1 image is not used, being in no class: loose.png",
    ]


@pytest.mark.parametrize("file", ["1.heic", "all.zip", "IM0001", "1.eps", "cut.png"])
def test_a_class_with_no_usable_file_stops_the_run(tmp_path, file):
    files = {f"{name}/{number}.png": 1 for name in "ab" for number in range(6)}
    with pytest.raises(UserError, match=rf"class folder .*/c .*{file}"):
        surveyed([write(tmp_path, files | {f"c/{file}": "x"})], IMAGES)
