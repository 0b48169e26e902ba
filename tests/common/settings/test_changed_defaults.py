"""Defaults that are right with no setting, and stored runs that keep the earlier ones."""

import json

import pytest

from fedkeel import UserError
from fedkeel.settings.config import Recipe
from fedkeel.settings.config_file import from_stored, validate
from fedkeel.settings.earlier import with_earlier_defaults, with_earlier_preset
from fedkeel.settings.schema import with_keys
from fl_lab.sweep import migration
from fl_lab.sweep.grid import config_of
from fl_server.fleet.runs import RECORD, RunRecord, read_record, write_record
from fl_server.storage.ledger import Ledger
from fl_server.storage.resume import check_resume, stored_settings, with_stored_defaults
from fl_server.store import store_of

CIFAR_10 = ["airplane", "automobile", "bird", "cat", "deer"]
CIFAR_10 += ["dog", "frog", "horse", "ship", "truck"]
APP = {"model": {"name": "app"}}
# What an app's run had for each key that it left out: flip, validation, frozen and the rate.
EARLIER = True, False, "sent", 0.01


def config(**tables):
    return validate(APP | tables, "the test")


def as_clients_see_it(settings):
    recipe = Recipe.model_validate_json(settings.recipe_json())
    training = recipe.training
    return training.flip, recipe.evaluation.validation, recipe.model.frozen, training.lr


@pytest.mark.parametrize(
    ("tables", "flips"),
    [
        ({}, False),
        ({"model": {"name": "simple-cnn", "classes": list("0123456789")}}, False),
        ({"model": {"name": "simple-cnn", "classes": CIFAR_10}}, True),
        ({"model": {"name": "app", "classes": CIFAR_10}, "training": {"flip": False}}, False),
        ({"preset": "accurate"}, True),
        ({"preset": "asynchronous", "training": {"flip": False}}, False),
    ],
)
def test_images_are_mirrored_only_if_asked_or_for_the_papers_data(tables, flips):
    assert json.loads(config(**tables).recipe_json())["training"]["flip"] is flips


def test_a_queued_run_of_format_1_keeps_the_defaults_that_it_was_submitted_under(tmp_path):
    settings = APP | {"defaults": 2, "evaluation": {"best": "regret"}}
    (tmp_path / RECORD).write_text(json.dumps({"format": 1, "name": "old", "settings": settings}))
    write_record(read_record(tmp_path))
    stored = read_record(tmp_path).config()
    assert as_clients_see_it(stored) == EARLIER
    assert stored.evaluation.direction == "max"


def test_a_queued_run_stores_every_setting(tmp_path):
    write_record(RunRecord(tmp_path, "new", {}, has_weights=True).resolved(config()))
    stored = json.loads((tmp_path / RECORD).read_text())["settings"]
    assert (stored["training"]["lr"], stored["training"]["flip"]) == (0.0005, False)
    assert stored["round"]["deadline_s"] == 600
    assert read_record(tmp_path).config().norm.first_share is None


def as_stored_earlier(defaults, **training):
    earlier = {"flip": True, "lr": 0.01}
    stored = stored_settings(
        config(training=earlier | training, method={"rule": "fedavg", "hbn": {"first_share": 0.5}})
    )
    del stored["training"]["scale_lr"], stored["round"]["temper_stale"]
    del stored["method"]["hbn"]["start_from_data"]
    del stored["model"]["frozen"], stored["evaluation"]["validation"]
    return stored | ({"defaults": defaults} if defaults else {})


def resumed(folder, stored, settings):
    folder.mkdir()
    with Ledger.writing(store_of(folder), stored, tls=False):
        pass
    check_resume(folder, kept := with_stored_defaults(folder, settings))
    return kept


@pytest.mark.parametrize("defaults", [None, 1, 2])
def test_a_run_of_an_earlier_release_resumes_with_what_it_began_with(tmp_path, defaults):
    kept = resumed(tmp_path / "run", as_stored_earlier(defaults), config())
    assert as_clients_see_it(kept) == EARLIER
    start = kept.norm.first_share, kept.norm.start_from_data, kept.round.temper_stale
    assert start == ((None, True, True) if defaults == 2 else (0.5, False, False))
    assert (
        as_clients_see_it(resumed(tmp_path / "again", stored_settings(kept), config())) == EARLIER
    )
    half = config(method={"hbn": {"first_share": 0.5}})
    assert resumed(tmp_path / "half", as_stored_earlier(defaults), half).norm.first_share == 0.5


def test_a_share_that_was_left_to_the_model_cannot_be_set_later(tmp_path):
    half = config(method={"hbn": {"first_share": 0.5}})
    with pytest.raises(UserError, match=r"its method\.hbn\.first_share is None"):
        resumed(tmp_path / "run", stored_settings(config()), half)


def test_a_new_run_resumes_as_it_is_but_not_with_a_rate_that_was_forgotten(tmp_path):
    kept = resumed(tmp_path / "new", stored_settings(config()), config())
    assert as_clients_see_it(kept) == (False, None, "auto", None)
    with pytest.raises(UserError, match=r"its training\.lr is 1"):
        resumed(tmp_path / "set", stored_settings(config(training={"lr": 1})), config())


def test_a_run_keeps_its_noise_when_its_rounds_change(tmp_path):
    first, shorter = (config(rounds=n, privacy={"level": "client", "epsilon": 3}) for n in (100, 4))
    kept = resumed(tmp_path / "run", stored_settings(first), shorter)
    assert shorter.costs(1) != kept.costs(1) == first.costs(1)


def test_a_stored_metric_keeps_the_direction_that_it_was_given():
    assert from_stored(APP | {"evaluation": {"best": "gap"}}, "").evaluation.direction == "max"


def test_a_sweep_of_format_1_goes_on_with_the_earlier_defaults(tmp_path):
    (tmp_path / "sweep.json").write_text(json.dumps({"format": 1, "defaults": 2}))
    kept = with_earlier_defaults(config(), migration.earlier_defaults(tmp_path))
    assert as_clients_see_it(kept) == EARLIER


def test_a_regression_on_a_table_starts_with_a_small_share_and_rate():
    def share_and_rate(task, **tables):
        model = {"name": "mlp", "label": "y", "task": task}
        recipe = Recipe.model_validate_json(config(model=model, **tables).recipe_json())
        return recipe.norm.new_share, recipe.lr

    assert share_and_rate("regression") == (0.01, 0.003)
    assert share_and_rate("regression", method={"hbn": {"momentum": 0.1}}) == (0.01, 0.003)
    assert share_and_rate("classification") == (0.5, 0.01)
    own = {"method": {"hbn": {"first_share": 0.2}}, "training": {"lr": 0.1}}
    assert share_and_rate("regression", **own) == (0.2, 0.1)


@pytest.mark.parametrize(
    ("tables", "rule"),
    [
        ({}, "muon"),
        ({"method": {"norm": "bn", "objective": "fedprox+fedsam"}}, "muon"),
        ({"privacy": {"masking": True}, "round": {"in_flight": 20}}, "muon"),
        ({"method": {"objective": "fedacg"}}, "fedavg"),
        ({"method": {"objective": "scaffold"}}, "fedavg"),
        ({"model": {"name": "mlp", "label": "y"}}, "fedavg"),
        ({"model": {"name": "trees", "label": "y"}}, "fedavg"),
        ({"privacy": {"level": "record", "epsilon": 8}}, "fedavg"),
        ({"privacy": {"level": "client", "epsilon": 8}}, "fedavgm"),
        ({"preset": "paper"}, "fedavg"),
        ({"preset": "asynchronous"}, "fedavg"),
        ({"rounds": 0}, "fedavg"),
    ],
)
def test_the_default_rule(tables, rule):
    settings = config(**tables)
    assert settings.method.rule == rule
    assert Recipe.model_validate_json(settings.recipe_json()).method.rule == rule
    assert from_stored(stored_settings(settings), "the test").method.rule == rule


def test_the_default_rule_follows_keys_that_come_later():
    assert with_keys(config(), {"method.objective": "fedacg"}, "a flag").method.rule == "fedavg"


def test_a_stored_run_keeps_its_rule_and_refuses_another(tmp_path):
    stored = stored_settings(config(method={"rule": "fedavg"}))
    assert resumed(tmp_path / "unset", stored, config()).method.rule == "fedavg"
    with pytest.raises(UserError, match=r"its method\.rule is 'fedavg'"):
        resumed(tmp_path / "set", stored, config(method={"rule": "muon"}))


def test_what_began_under_the_earlier_accurate_preset_keeps_that(tmp_path):
    start = {"first_share": 0.5, "start_from_data": False}
    then = stored_settings(
        config(
            method={"norm": "fedwon-hbn", "objective": "fedacg", "fedwon-hbn": start},
            round={"temper_stale": False},
            training={"lr": 0.003, "flip": True},
            evaluation={"average": 0.9},
        )
    )
    assert stored_settings(resumed(tmp_path / "run", then, config(preset="accurate"))) == then
    cell = config_of(with_earlier_preset({"model.name": "app", "preset": "accurate"}))
    assert stored_settings(cell) == then
    with pytest.raises(UserError, match=r"its training\.crop is 4"):
        resumed(tmp_path / "other", then, config(preset="accurate", training={"crop": 1}))


CNN = {"model": {"name": "simple-cnn"}}
PLAIN_STEPS, IMAGE_STEPS = ("exponential", 4, "samples"), ("cosine", 2, "uniform")


def steps_of(settings):
    return settings.training.schedule, settings.training.crop, settings.round.weighting


@pytest.mark.parametrize(
    ("tables", "expected"),
    [
        (CNN, IMAGE_STEPS),
        (CNN | {"training": {"lr_decay": 0.9}}, ("exponential", 2, "uniform")),
        (CNN | {"training": {"steps": 5, "crop": 4}}, ("cosine", 4, "samples")),
        (CNN | {"preset": "paper"}, PLAIN_STEPS),
        (CNN | {"privacy": {"level": "record", "epsilon": 8}}, PLAIN_STEPS),
        ({"model": {"name": "mlp", "label": "y"}, "method": {"rule": "muon"}}, PLAIN_STEPS),
        ({}, PLAIN_STEPS),
    ],
)
def test_a_built_in_model_of_images_has_defaults_of_its_own(tables, expected):
    settings = config(**tables)
    assert steps_of(settings) == expected
    assert steps_of(Recipe.model_validate_json(settings.recipe_json()))[:2] == expected[:2]
    assert steps_of(from_stored(stored_settings(settings), "the test")) == expected
    assert not settings.training.flip


def test_those_defaults_follow_later_keys_and_spare_what_began_without_them(tmp_path):
    assert steps_of(with_keys(config(**CNN), {"method.rule": "fedavg"}, "a flag")) == PLAIN_STEPS
    then = stored_settings(config(**CNN, method={"rule": "fedavg"}))
    assert stored_settings(resumed(tmp_path / "run", then, config(**CNN))) == then
    assert steps_of(with_earlier_defaults(config(**CNN), 2)) == PLAIN_STEPS


def test_the_accurate_preset_leaves_out_what_would_harm_a_model():
    def added_to(**model):
        plain, accurate = (config(model=model, **own) for own in ({}, {"preset": "accurate"}))
        before, after = plain.model_dump(), accurate.model_dump()
        return accurate, {table for table in after if after[table] != before[table]}

    assert added_to(name="MLP", label="y")[1] == set()
    pretrained, tables = added_to(name="resnet18", weights="first.safetensors")
    assert steps_of(pretrained) == PLAIN_STEPS
    assert (tables, pretrained.lr, pretrained.training.flip) == ({"training"}, 0.0005, True)
    regression, _ = added_to(name="simple-cnn", task="regression")
    assert (regression.method.norm, regression.training.label_smoothing) == ("fedwon-hbn", 0)


def test_the_asynchronous_preset_spares_trained_filters_unless_a_run_began_so(tmp_path):
    (file := tmp_path / "first.safetensors").write_bytes(b"weights")
    model = {"name": "resnet18", "weights": str(file)}
    now = config(model=model, preset="asynchronous")
    assert (now.title, now.lr, now.average) == ("hbn", 0.001, 0.7)
    cell = {"model.name": "resnet18", "model.weights": str(file), "preset": "asynchronous"}
    then = config_of(with_earlier_preset(cell))
    assert (then.title, then.lr) == ("fedwon-hbn", 0.003)
    stored = stored_settings(then)
    assert stored_settings(resumed(tmp_path / "run", stored, now)) == stored
