"""An app whose data is torchvision's ImageFolder numbers its classes as the federation does."""

import os
from functools import cached_property

import pytest
import torch
from torch.utils.data import ConcatDataset, Dataset, Subset, TensorDataset, random_split
from torchvision.datasets import ImageFolder
from torchvision.transforms.functional import pil_to_tensor

from fedkeel import App, UserError
from fedkeel.settings.config import Config
from fl_client.interface.data import read_unlabelled
from fl_lab.results.exports import inputs
from tests.support.data_folders import surveyed, write

GREYS = {"apple": 1, "lime": 2, "Plum": 3}


@pytest.fixture
def sites(tmp_path):
    """The second site has no apples."""
    for site, names in (("north", [*GREYS]), ("south", ["lime", "Plum"])):
        write(tmp_path / site, {f"{name}/{n}.png": GREYS[name] for name in names for n in range(2)})
    return [tmp_path / "north", tmp_path / "south"]


def plain(path, setup=None, **options):
    return ImageFolder(path, pil_to_tensor, **options)


class Wrapper(Dataset):
    def __init__(self, inner, change=int):
        self._hidden, self._change = inner, change

    def __len__(self):
        return len(self._hidden)

    def __getitem__(self, index):
        image, target = self._hidden[index]
        return image, self._change(target)


def by_name(path, setup):
    folder = plain(path)
    return Wrapper(folder, lambda number: setup.classes.index(folder.classes[number]))


def by_listing(path, setup):
    return Wrapper(plain(path), lambda n: setup.classes.index(sorted(os.listdir(path))[n]))


def preloaded(path, setup):
    folder = plain(path)
    return TensorDataset(torch.stack([x for x, _ in folder]), torch.tensor(folder.targets))


def preloaded_as(change):
    """Returns a data function that loads every image at once, and makes its own targets."""

    def data(path, setup):
        folder = plain(path)
        targets = change(folder, setup.classes)
        return TensorDataset(torch.stack([x for x, _ in folder]), torch.tensor(targets))

    return data


@preloaded_as
def preloaded_by_name(folder, classes):
    numbers = [classes.index(name) for name in folder.classes]
    return [numbers[target] for target in folder.targets]


@preloaded_as
def preloaded_by_listing(folder, classes):
    return [classes.index(sorted(os.listdir(folder.root))[n]) for n in folder.targets]


@preloaded_as
def preloaded_by_rank(folder, classes):
    return [sorted(set(folder.targets)).index(target) for target in folder.targets]


class Lazy(Dataset):
    def __init__(self, path, setup):
        self._path = path

    @cached_property
    def _folder(self):
        return plain(self._path)

    def __len__(self):
        return len([*self._path.glob("*/*.png")])

    def __getitem__(self, index):
        return self._folder[index]


def cut_and_joined(path, setup):
    first, second = random_split(plain(path), [0.5, 0.5])
    return ConcatDataset([Subset(first, range(len(first))), second])


def named(split, classes):
    samples = (split.sample(index, None) for index in range(len(split)))
    return {classes[target]: int(image[0, 0, 0]) for image, target in samples}


@pytest.mark.parametrize(
    "data", [plain, by_name, by_listing, preloaded, preloaded_by_name, Lazy, cut_and_joined]
)
def test_each_image_gets_the_number_of_its_folders_name(sites, data):
    classes, app = ["lime", "Plum", "apple"], App(data=data)
    model, (north, south) = surveyed(sites, {"name": "app", "classes": classes}, app)
    assert named(north.train, classes) == GREYS
    for split in (south.train, inputs.labelled(sites[1], Config(model=model), app)):
        assert named(split, classes) == {"lime": 2, "Plum": 3}
        assert sorted(split.labels()) == [0, 0, 1, 1]
    assert plain(sites[1]).class_to_idx == {"Plum": 0, "lime": 1}


@pytest.mark.parametrize("data", [plain, preloaded, lambda path, setup: Wrapper(plain(path))])
def test_with_no_list_a_run_takes_every_sites_classes_and_a_device_asks(sites, data):
    model, (_, south) = surveyed(sites, {"name": "app"}, App(data=data))
    assert model.classes == plain(sites[0]).classes
    assert named(south.train, model.classes) == {"lime": 2, "Plum": 3}
    with pytest.raises(UserError, match=r'classes = \["Plum", "lime", \.\.\.\]'):
        inputs.labelled(sites[1], Config(model={"name": "app"}), App(data=data))


def test_what_cannot_be_renumbered_is_refused_by_name(sites):
    made_before = plain(sites[1])
    for data, classes, message in (
        (plain, ["apple", "lime"], "Plum is not among the federation's classes"),
        (lambda *_: Subset(made_before, [0, 3]), [*GREYS], "Plum the label 0, and .* gives it 2"),
        (lambda p, _: Wrapper(plain(p), lambda n: n + 5), [*GREYS], "gives 'Plum' .* the label 7"),
    ):
        with pytest.raises(UserError, match=message):
            surveyed(sites[1:], {"name": "app", "classes": classes}, App(data=data))


def test_loaded_images_with_targets_of_the_apps_own_are_right_or_refused(sites):
    def south(data, classes):
        (splits,) = surveyed(sites[1:], {"name": "app", "classes": classes}, App(data=data))[1]
        return named(splits.train, classes)

    assert south(preloaded_by_listing, [*GREYS]) == {"lime": 2, "Plum": 3}
    for data, classes in ((preloaded_by_listing, ["lime", "Plum"]), (preloaded_by_rank, [*GREYS])):
        with pytest.raises(UserError, match="use its targets as they are"):
            south(data, classes)


def test_images_that_an_image_folder_skips_are_named(sites):
    write(sites[0], {"lime/2.jfif": 2})
    (splits,) = surveyed(sites[:1], {"name": "app", "classes": [*GREYS]}, App(data=plain))[1]
    (note,) = splits.notes
    assert note.startswith("1 file is not used")
    assert note.endswith("lime/2.jfif")


def test_an_app_may_map_the_folders_names_to_classes_of_its_own(sites):
    def data(path, setup):
        folder = plain(path)
        return Wrapper(folder, lambda number: int(folder.classes[number] == "lime"))

    _, (_, south) = surveyed(sites, {"name": "app", "classes": ["sweet", "sour"]}, App(data=data))
    assert named(south.train, ["sweet", "sour"]) == {"sweet": 3, "sour": 2}


def test_images_to_predict_may_be_in_a_folder_of_any_name(tmp_path):
    config = Config(model={"name": "app", "classes": [*GREYS]})
    write(tmp_path, {"new/1.png": 1, "new/2.png": 2})
    assert read_unlabelled(tmp_path, config, App(data=plain)).names == ["0", "1"]
