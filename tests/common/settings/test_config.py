from pathlib import Path

import pytest

from fedkeel.errors import UserError
from fedkeel.settings.config import Recipe
from fedkeel.settings.config_file import _KEYS, load
from fedkeel.settings.presets import PRESETS
from fl_server.storage.resume import stored_settings
from tests.support.paths import ROOT

MODEL = '[model]\nname = "simple-cnn"\n'


@pytest.fixture
def read(tmp_path):
    def read(text, *overrides):
        path = tmp_path / "federation.toml"
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return load(path, overrides)

    return read


def test_only_the_model_is_needed(read):
    config = read(MODEL)
    assert (config.title, config.lr, config.round.fewest) == ("hbn+muon", 0.005, 7)
    assert read(MODEL, "method.norm=gn").lr == 0.0025


def test_a_file_saved_on_windows_and_names_in_any_case_read_the_same(read):
    typed = '\ufeff[model]\r\nname = "Simple_CNN"\r\n\r\n[method]\r\nnorm = "BN"\r\n'
    assert read(typed) == read(MODEL, "method.norm=bn")


@pytest.mark.parametrize(
    ("override", "value"),
    [
        ("method.norm=bn", "bn"),
        ('method.norm="bn"', "bn"),
        ("training.lr=.5", 0.5),
        ("training.lr = 1e-3", 0.001),
        ("round.deterministic=True", True),
        ("method.hbn.momentum=0", 0),
        ("model.classes=cat, dog", ["cat", "dog"]),
        ("model.classes=[0,1]", ["0", "1"]),
        ('model.classes=["a,b", "c"]', ["a,b", "c"]),
        ("model.std=[1, 1, 0.5]", [1, 1, 0.5]),
    ],
)
def test_overrides_need_no_quotes(read, override, value):
    found = read(MODEL, override)
    for part in override.partition("=")[0].strip().split("."):
        found = getattr(found, part)
    assert found == value


@pytest.mark.parametrize("preset", PRESETS)
def test_a_preset_stands_for_the_settings_that_its_page_shows(read, preset):
    page = (ROOT / "docs" / "methods.md").read_text().partition(f"\n`{preset}` is ")[2]
    spelt_out = read(page.split("```")[1].removeprefix("toml") + MODEL)
    for config in read(f'preset = "{preset.title()}"\n' + MODEL), read(MODEL, f"preset={preset}"):
        assert stored_settings(config) == stored_settings(spelt_out)
        assert config.recipe_json() == spelt_out.recipe_json()


def test_a_preset_gives_way_to_the_files_own_keys(read):
    own = read(MODEL + "[training]\ncrop = 0", "preset=accurate", "method.norm=bn")
    assert (own.title, own.lr, own.training.crop) == ("bn+muon", 0.003, 0)


def test_paths_start_from_where_they_were_written(read, tmp_path):
    assert read(MODEL + '[simulation]\ndata = "x"').simulation.data == str(tmp_path / "x")
    assert read(MODEL, "simulation.data=2024").simulation.data == str(Path.cwd() / "2024")


@pytest.mark.parametrize(
    ("text", "overrides", "message"),
    [
        ("rouns = 3\n" + MODEL, [], "unknown key 'rouns'; did you mean 'rounds'?"),
        ("Rounds = 3\n" + MODEL, [], "did you mean 'rounds'?"),
        (MODEL + "rounds = 3", [], "unknown key 'model.rounds'; did you mean 'rounds'?"),
        (MODEL + "[trainig]\nlr = 1", [], "did you mean 'training'?"),
        (MODEL + "[training]\nbatchsize = 1", [], "did you mean 'training.batch_size'?"),
        (MODEL + "[round]\nzzz = 1", [], "the keys there are barrier, clients"),
        ('[model]\nnmae = "simple-cnn"', [], "did you mean 'model.name'?"),
        ("", [], "the model is not named"),
        ('model = "simple-cnn"', [], "model must be a table"),
        ("round = 3\n" + MODEL, ["round.clients=2"], "round must be a table"),
        ("[model]\nname = simple-cnn", [], "line 2"),
        (MODEL.encode("utf-16"), [], "save it as UTF-8"),
        ("#" * (1 << 21), [], "over 1 MiB"),
        ("rounds = true\n" + MODEL, [], "rounds is True, but it should be a valid integer"),
        (MODEL, ["rounds=-1"], "rounds is -1, but it should be greater than or equal to 0"),
        (MODEL, ["training.lr=nan"], "training.lr is nan"),
        (MODEL, ["training.lr=fast"], "training.lr is 'fast'"),
        (MODEL, ["lr=1"], "did you mean 'training.lr'?"),
        (MODEL, ["rounds"], "write KEY=VALUE"),
        (MODEL, ["preset=acurate"], "did you mean 'accurate'?"),
        ("preset = 1\n" + MODEL, [], "preset is 1, but it should be a valid string"),
        ("training = 3\n" + MODEL, ["preset=accurate"], "training must be a table"),
        (MODEL + 'preset = "accurate"', [], "did you mean 'preset'?"),
        (MODEL, ["method.norm=hbm"], "did you mean 'hbn'?"),
        (MODEL, ["model.classes=cat,cat"], "'cat' and 'cat' are the same class"),
        (MODEL, ["model.image_size=64"], "takes only image_size = 32"),
        (MODEL, ["method.hbn.share=most"], "it should be 'learnable', 'fixed'"),
        (MODEL, ["method.norm=fedtan", "round.in_flight=5"], "fedtan needs a cohort that starts"),
        (MODEL, ["method.objective=feduv", "training.batch_size=1"], "batch_size = 2 or more"),
        (MODEL, ["model.name=anfr", "method.norm=gn"], 'use method.norm = "bn"'),
        (MODEL, ["model.name=anfr", "preset=accurate"], 'use method.norm = "bn"'),
        (MODEL, ["model.name=mlp"], 'add label = "COLUMN"'),
        (MODEL, ["model.label=y", "model.features=a"], 'use name = "mlp"'),
        (MODEL, ["model.mean=0.5"], "one value for each of red, green and blue"),
        (MODEL + "[model.settings.deep]\na = 1", [], "model.settings.deep must be a number"),
        (MODEL, ["round.quorum=11"], "quorum (11) is more than clients (10)"),
        (MODEL, ["training.epochs=2", "training.steps=5"], "remove one"),
        (MODEL, ["round.deterministic=true", "round.in_flight=5"], "remove in_flight"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_mistake_gets_one_line_that_names_it(read, text, overrides, message):
    with pytest.raises(UserError) as caught:
        read(text, *overrides)
    assert message in str(caught.value)
    assert "\n" not in str(caught.value)


def test_clients_are_sent_settings_but_no_paths(read):
    config = read(MODEL, "model.weights=secret", "simulation.data=secret", "method.hbn.sample=8")
    assert "secret" not in config.recipe_json()
    assert Recipe.model_validate_json(config.recipe_json()).norm.sample == 8


def test_every_key_is_documented():
    page = "".join((ROOT / "docs" / f"{n}.md").read_text() for n in ("configuration", "methods"))
    assert [key for key in _KEYS if f"`{spelt(key)}`" not in page] == []


def spelt(key):
    """A method's own settings stand in its row."""
    return key.rpartition(".")[2] if key.startswith("method.") and key.count(".") == 2 else key
