"""Defaults that depend on other settings."""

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
        (config(), 0.005),
        (config(training={"batch_size": 2}), 0.005),
        (config(training={"batch_size": 8}), 0.0071),
        (config(training={"batch_size": 16}), 0.01),
        (config(training={"batch_size": 256}), 0.01),
        (config(training={"batch_size": 16}, method={"rule": "fedavg"}), 0.02),
        (config(training={"batch_size": 16, "scale_lr": False}), 0.005),
        (config(training={"batch_size": 16}, method={"norm": "bn"}), 0.005),
        (config(training={"batch_size": 16}, method={"objective": "fedacg"}), 0.01),
        (config({"name": "app"}, training={"batch_size": 16}), 0.005),
        (config(GIVEN), 0.0005),
        (config(GIVEN, training={"scale_lr": False}), 0.005),
        (config(GIVEN, training={"lr": 0.5}), 0.5),
    ],
)
def test_clients_work_out_the_servers_rate_from_what_they_are_sent(settings, rate):
    assert settings.lr == Recipe.model_validate_json(settings.recipe_json()).lr == rate


def test_clients_are_sent_every_key_of_theirs_and_none_of_the_servers():
    sent = json.loads(config(GIVEN, round={"weighting": "uniform"}).recipe_json())
    assert sent["training"] == config(GIVEN).training.model_dump() | {"lr": 0.0005}
    assert sent["round"] == {"clients": 10, "deterministic": False, "over_select": 1}
    assert "weights" not in sent["model"]


def test_only_asynchronous_training_serves_averaged_weights_by_default():
    rules = {"in_flight": 13}
    assert config().average == 0
    assert config(round=rules).average == 0.7
    assert config(round=rules, evaluation={"average": 0}).average == 0
    assert config(round=rules | {"temper_stale": False}).average == 0
    assert from_stored(stored_settings(config(round=rules)), "").average == 0.7


def test_a_preset_fills_a_table_that_the_file_also_has():
    norm = config(preset="paper", method={"hbn": {"first_share": 0.2}}).norm
    assert (norm.first_share, norm.start_from_data) == (0.2, False)


def test_a_sweep_tells_settings_apart_by_what_they_do():
    def key(**tables):
        return key_of(settings_of(config(**tables)), "data")

    assert key() != key(method={"hbn": {"first_share": 0.5}})
    assert key() == key(
        training={"scale_lr": False, "lr": 0.005, "clip": 10}, round={"clients": 10}
    )
    assert key() == key(method={"fedprox": {"mu": 0.5}}, simulation={"processes": 2})
    assert key() != key(training={"scale_lr": False, "batch_size": 8}) != key(seed=2)


@pytest.mark.parametrize(
    ("tables", "message"),
    [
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
