"""What `fedkeel check` advises."""

import pytest

from fedkeel.settings.config_file import validate
from fl_lab.project.advice import advice

WEIGHTS = {"model": {"name": "resnet18", "weights": "first.safetensors"}}
STALE = {"round": {"in_flight": 13}}


@pytest.mark.parametrize(
    ("tables", "is_pretrained", "expected"),
    [
        ({}, False, []),
        (STALE, False, []),
        (STALE | {"method": {"objective": "fedacg"}}, False, ["the rule unset"]),
        ({"round": {"in_flight": 13, "temper_stale": False}}, False, ["set round.temper_stale"]),
        ({}, True, []),
        (WEIGHTS, True, []),
        (WEIGHTS | {"method": {"norm": "bn"}}, False, ['use the norm "hbn"']),
        ({"preset": "paper"}, True, ["set first_share = 0.01"]),
        (WEIGHTS | {"preset": "accurate"}, True, []),
    ],
)
def test_advice_is_given_only_where_it_applies(tables, is_pretrained, expected):
    lines = list(advice(validate({"model": {"name": "app"}, **tables}, ""), is_pretrained))
    assert len(lines) == len(expected)
    assert all(words in line for words, line in zip(expected, lines, strict=True))
