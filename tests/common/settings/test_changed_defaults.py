"""Defaults that are right with no setting, and stored runs that keep the earlier ones."""

import json

import pytest

from fedkeel import UserError
from fedkeel.settings.config import Recipe
from fedkeel.settings.config_file import from_stored, validate
from fl_lab.sweep import cells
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
    assert (stored["training"]["lr"], stored["training"]["flip"]) == (0.001, False)
    assert stored["round"]["deadline_s"] == 600
    assert "first_share" not in read_record(tmp_path).config().norm.model_fields_set


def test_a_run_resumes_with_what_it_began_with_but_not_with_a_key_that_was_forgotten(tmp_path):
    began = config(
        model={"name": "app", "frozen": "sent"},
        training={"flip": True, "lr": 0.01},
        evaluation={"validation": False},
    )
    for folder, settings in (
        ("old", began),
        ("new", config()),
        ("set", config(training={"lr": 1})),
    ):
        (tmp_path / folder).mkdir()
        with Ledger.writing(store_of(tmp_path / folder), stored_settings(settings), tls=False):
            pass
    old, new, with_rate = (
        with_stored_defaults(tmp_path / f, config()) for f in ("old", "new", "set")
    )
    assert as_clients_see_it(old) == EARLIER
    assert as_clients_see_it(new) == (False, None, "auto", None)
    check_resume(tmp_path / "old", old)
    check_resume(tmp_path / "new", new)
    with pytest.raises(UserError, match=r"its training\.lr is 1"):
        check_resume(tmp_path / "set", with_rate)


def test_a_stored_metric_keeps_the_direction_that_it_was_given():
    assert from_stored(APP | {"evaluation": {"best": "gap"}}, "").evaluation.direction == "max"


def test_a_sweep_of_format_1_goes_on_with_the_earlier_defaults(tmp_path):
    (tmp_path / "sweep.json").write_text(json.dumps({"format": 1, "defaults": 2}))
    assert (
        as_clients_see_it(cells.kept_defaults(tmp_path).config_of({"model.name": "app"})) == EARLIER
    )


def test_a_regression_on_a_table_starts_with_a_small_share_and_rate():
    def share_and_rate(task, **tables):
        model = {"name": "mlp", "label": "y", "task": task}
        recipe = Recipe.model_validate_json(config(model=model, **tables).recipe_json())
        return recipe.norm.first_share, recipe.lr

    assert share_and_rate("regression") == (0.01, 0.003)
    assert share_and_rate("regression", method={"hbn": {"momentum": 0.1}}) == (0.01, 0.003)
    assert share_and_rate("classification") == (0.5, 0.01)
    own = {"method": {"hbn": {"first_share": 0.2}}, "training": {"lr": 0.1}}
    assert share_and_rate("regression", **own) == (0.2, 0.1)
