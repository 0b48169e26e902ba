"""Any metric decides the best version, in either direction, and on the validation samples."""

from dataclasses import replace

import pytest

from fedkeel.settings.evaluation import Evaluation
from fl_server.core.records import Scores, Version
from fl_server.core.scoring.criterion import Criterion
from fl_server.core.scoring.ranking import best

VERSIONS = [
    Version(
        number,
        "",
        "",
        test_samples=10,
        test_loss=loss,
        metrics={"accuracy": accuracy, "F1": f1, "val_mae": mae},
        validation=Scores(samples=5, held=5, loss=-loss, metrics={"accuracy": 1 - accuracy}),
    )
    for number, loss, accuracy, f1, mae in [
        (1, 0.1, 0.5, 0.2, 3),
        (2, 0.5, 0.9, 0.1, 3),
        (3, 0.5, 0.5, 0.8, 3),
        (4, 0.9, 0.4, 0.2, 1),
    ]
]


@pytest.mark.parametrize(
    ("settings", "number"),
    [
        ({}, 2),
        ({"best": "loss"}, 1),
        ({"best": "f1"}, 3),
        ({"best": "f1", "direction": "min"}, 2),
        ({"best": "val_mae"}, 4),
        ({"validation": True}, 4),
        ({"validation": True, "best": "loss"}, 4),
    ],
)
def test_the_best(settings, number):
    assert (
        best(VERSIONS, Criterion(Evaluation(**{"validation": False} | settings))).number == number
    )


def test_validation_samples_decide_by_default_from_the_first_version_that_has_any():
    assert best(VERSIONS, Criterion()).number == 4
    on_test_alone = [replace(version, validation=None) for version in VERSIONS]
    assert best(on_test_alone, Criterion()).number == 2
    mixed = [on_test_alone[1], VERSIONS[2], replace(on_test_alone[1], number=4)]
    assert best(mixed, Criterion()).number == 3


@pytest.mark.parametrize(
    ("name", "direction"),
    [
        *[(name, "max") for name in ("f1", "top5_acc", "val_mAP", "balanced_accuracy", "r2")],
        *[(name, "min") for name in ("dice_loss", "brier_score", "hd95", "error_rate", "rmse")],
        *[(name, None) for name in ("regret", "accuracy_drop", "neg_log_loss", "auc_std", "fpr")],
    ],
)
def test_a_name_gives_a_direction_only_if_it_is_certain(name, direction):
    alone = Version(1, "", "", test_samples=1, metrics={name: 2})
    assert Criterion().merit(alone) == {"max": 2, "min": -2, None: None}[direction]
    if direction is None:
        assert name in Criterion().why_unranked(alone, is_needed=True)
        with pytest.raises(ValueError, match="does not say whether more is better"):
            Evaluation(best=name)
        assert Criterion(Evaluation(best=name, direction="min")).merit(alone) == -2


def test_a_metric_that_nobody_reports_is_named():
    criterion = Criterion(Evaluation(best="auc", validation=False))
    assert best(VERSIONS, criterion) is None
    assert "'auc', but the scores are accuracy, F1" in criterion.why_unranked(VERSIONS[0])
    only_test = Version(1, "", "", test_samples=1, test_loss=1)
    assert "no validation sample" in Criterion(Evaluation(validation=True)).why_unranked(only_test)
