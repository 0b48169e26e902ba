"""Labels that are measurements, and the built-in models that predict them."""

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.preprocessing import StandardScaler
from torchvision.models import resnet18

from fedkeel import UserError
from fedkeel.models import MODELS
from fedkeel.settings.config import Config
from fedkeel.settings.config_file import load
from fedkeel.settings.model import Model
from fl_lab.project.datasets import write_partition
from tests.support.data_folders import IMAGES, TABLE, greys, surveyed, tensors, write

RANDOM = np.random.default_rng(0)


def table(tmp_path, labels):
    frame = pd.DataFrame({"x": RANDOM.normal(size=len(labels)), "y": labels})
    return [write(tmp_path, {"a.csv": frame})]


@pytest.mark.parametrize(
    ("labels", "task"),
    [
        ([13.1, 12, 14], "regression"),
        (RANDOM.integers(10**6, size=60), "regression"),
        (["$1,200.50", "$900.00"], "regression"),
        ([1.0, 2.0, 3.0] * 2, None),
        ([*range(20)] * 3, None),
    ],
)
def test_the_labels_values_decide_the_task(tmp_path, labels, task):
    model, _ = surveyed(table(tmp_path, labels), TABLE)
    assert (model.task, model.classes is None) == (task, task is not None)
    assert ("task" in model.model_fields_set) == (task is not None)


def test_whole_numbers_that_may_be_either_need_a_task(tmp_path):
    places = table(tmp_path, [*range(60)] * 3)
    with pytest.raises(UserError, match=r"'y' has 60 different whole numbers.* add task ="):
        surveyed(places, TABLE)
    assert len(surveyed(places, TABLE | {"task": "classification"})[0].classes) == 60
    assert surveyed(places, TABLE | {"task": "regression"})[0].label_mean == 29.5


@pytest.mark.parametrize(
    ("labels", "message"),
    [
        ([*np.arange(15) + 0.5, "<0.1"], "'<0.1' in .* stands among 15 different numbers"),
        ([0.5, 1.5, "NA"], "line 4, has no 'y'"),
        ([0.5, 0.5], "is 0.5 in every training sample"),
        ([1e9 + 0.5, 1e9 + 9], r"subtract 1e\+09"),
    ],
)
def test_a_label_that_cannot_be_learnt_is_refused(tmp_path, labels, message):
    with pytest.raises(UserError, match=message):
        surveyed(table(tmp_path, labels), TABLE)


def test_rows_keep_the_labels_units_and_large_features_their_digits(tmp_path):
    frame = pd.DataFrame(RANDOM.normal([1e9, 5, 1e9], [3, 1, 1e6], (30, 3)), columns=[*"txy"])
    write(tmp_path, {"in/a/a.csv": frame[:20], "in/b/a.parquet": frame[20:]})
    simulation = {"data": str(tmp_path / "in"), "partition": "folders"}
    write_partition(Config(model=TABLE, simulation=simulation), tmp_path / "out")
    written = load(tmp_path / "out/federation.toml").model
    for folder, given in (("in", TABLE), ("out", written)):
        model, (a, b) = surveyed([tmp_path / folder / site for site in "ab"], given)
        inputs, targets = tensors(a.train.joined([b.train]))
        assert a.train.labels() is None
        assert torch.equal(targets, torch.tensor(frame["y"].to_numpy(np.float32)))
        scaled = StandardScaler().fit_transform(frame[["t", "x"]])
        np.testing.assert_allclose(inputs, scaled, atol=1e-4)
        assert model.label_mean == pytest.approx(frame["y"].mean(), abs=10)
        assert model.label_std == pytest.approx(frame["y"].std(ddof=0), rel=1e-5)


def test_a_mean_alone_is_given_the_datas_deviation(tmp_path):
    write(tmp_path, {"a.csv": "x,y\n100,a\n300,b\n"})
    model, _ = surveyed([tmp_path], TABLE | {"features": ["x"], "mean": [150.0]})
    assert (model.mean, model.std) == ([150], [100])


def test_images_have_measurements_from_a_table_or_an_array(tmp_path):
    ages = {1: 30.5, 2: 7.25, 3: 61.0}
    files = {f"table/photos/{grey}.png": grey for grey in ages}
    write(tmp_path, files | {"table/ages.csv": "id;age\n1;30,5\n2;7,25\n3;61\n"})
    pixels = np.uint8([*ages])[:, None, None] * np.ones((8, 8), np.uint8)
    np.savez(tmp_path / "a.npz", x=pixels, y=[*ages.values()])
    simulation = {"data": str(tmp_path / "table"), "clients": 1}
    write_partition(Config(model=IMAGES, simulation=simulation), tmp_path / "out")
    for place in ("table", "a.npz", "out/client-0000"):
        model, (splits,) = surveyed([tmp_path / place], IMAGES)
        assert (greys(splits.train), splits.train.labels()) == (ages, None)
        assert model.label_mean == pytest.approx(np.mean([*ages.values()]), rel=1e-5)


def test_a_built_in_model_is_the_stock_one_in_the_labels_units():
    settings = Model(name="resnet18", task="regression", label_mean=500.0, label_std=20.0)
    model, stock = MODELS["resnet18"].build(settings).eval(), resnet18(num_classes=1).eval()
    stock.load_state_dict(model.state_dict())
    images = torch.randn(3, 3, 32, 32)
    torch.testing.assert_close(model(images), stock(images) * 20 + 500)
