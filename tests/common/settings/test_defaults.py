"""The generations of defaults: what each gives, and which one a run gets."""

import json

import pytest

from fedkeel.errors import UserError
from fedkeel.settings.config import Recipe
from fedkeel.settings.config_file import from_stored, validate
from fl_lab.sweep.cells import key_of, settings_of
from fl_server.storage.resume import stored_settings


def config(model=(), **tables):
    return validate({"model": {"name": "simple-cnn", **dict(model)}, **tables}, "the test")


GIVEN = {"weights": "w.safetensors"}


@pytest.mark.parametrize(
    ("settings", "rate"),
    [
        (config(), 0.01),
        (config(training={"batch_size": 2}), 0.01),
        (config(training={"batch_size": 8}), 0.014),
        (config(training={"batch_size": 16}), 0.02),
        (config(training={"batch_size": 256}), 0.02),
        (config(training={"batch_size": 16}, defaults=1), 0.01),
        (config(training={"batch_size": 16}, method={"norm": "bn"}), 0.01),
        (config(training={"batch_size": 16}, method={"objective": "fedacg"}), 0.01),
        (config({"name": "app"}, training={"batch_size": 16}), 0.01),
        (config(GIVEN), 0.001),
        (config(GIVEN, defaults=1), 0.01),
        (config(GIVEN, training={"lr": 0.5}), 0.5),
    ],
)
def test_clients_work_out_the_servers_rate_from_what_they_are_sent(settings, rate):
    assert settings.lr == Recipe.model_validate_json(settings.recipe_json()).lr == rate


def test_clients_are_sent_no_key_that_only_the_server_uses():
    settings = config(defaults=2, round={"weighting": "uniform"}, serving={"personal": False})
    assert json.loads(settings.recipe_json()) == {
        "model": {"name": "simple-cnn"},
        "round": {},
        "training": {"flip": False, "lr": 0.01},
    }


def test_only_asynchronous_training_serves_averaged_weights_by_default():
    rules = {"in_flight": 13}
    assert config().average == 0
    assert config(round=rules).average == 0.7
    assert config(round=rules, evaluation={"average": 0}).average == 0
    assert config(round=rules, defaults=1).average == 0
    assert from_stored(stored_settings(config(round=rules)), "").average == 0.7


def test_the_first_preset_keeps_the_first_defaults():
    assert config(preset="accurate").defaults == 1
    assert config(preset="accurate", defaults=2).defaults == 2
    assert config(preset="asynchronous").defaults == 2


def test_a_resumed_run_takes_its_stored_generation_unless_one_is_set():
    stored = stored_settings(config())
    del stored["defaults"]  # As the first release wrote them.
    first = from_stored(stored, "")
    assert config().with_defaults_of(first).defaults == 1
    assert config(defaults=2).with_defaults_of(first).defaults == 2


def test_a_sweep_tells_a_first_share_of_a_half_from_an_unset_one():
    half = {"hbn": {"first_share": 0.5}}
    cells = config(), config(method=half), config(defaults=1), config(method=half, defaults=1)
    keys = [key_of(settings_of(each), "data") for each in cells]
    assert len(set(keys)) == 3
    assert keys[2] == keys[3]


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"defaults": 3}, "defaults is 3"),
        ({"serving": {"steps": 5}}, "add personal = true"),
        ({"round": {"weighting": "unifrom"}}, "did you mean 'uniform'"),
        (
            {"serving": {"personal": True, "steps": 5}, "method": {"objective": "spherefed"}},
            "remove serving.steps",
        ),
    ],
)
def test_a_wrong_setting_is_explained(tables, message):
    with pytest.raises(UserError, match=message):
        config(**tables)
