"""Muon's evening of a change, against NumPy's singular value decomposition."""

import numpy as np
import pytest

from fedkeel.methods.rules.orthogonal import orthogonalised


def with_singular_values(values, rows, columns):
    random = np.random.default_rng(0)
    left, right = (np.linalg.qr(random.normal(size=(n, len(values))))[0] for n in (rows, columns))
    return ((left * values) @ right.T).astype(np.float32), left, right


@pytest.mark.parametrize("shape", [(32, 200), (200, 32)])
@pytest.mark.parametrize("scale", [1e-20, 1, 1e20])
def test_directions_stay_and_their_strengths_even_out(shape, scale):
    change, left, right = with_singular_values(scale / np.arange(1, 33), *shape)
    even = orthogonalised(change, 2).astype(float) / scale
    along = left.T @ even @ right
    strengths = np.diag(along)
    assert along == pytest.approx(np.diag(strengths), abs=1e-3)
    assert 0 < strengths.max() / strengths.min() < 2
    assert np.linalg.norm(even) == pytest.approx(2 * np.linalg.norm(change.astype(float) / scale))


@pytest.mark.parametrize("values", [[1], [1, 0.5], [1] * 16, 1 / np.arange(1, 17)])
def test_no_direction_moves_much_further_than_the_strongest_did(values):
    change, *_ = with_singular_values(np.array(values), 16, 64)
    found = np.linalg.svd(orthogonalised(change, 100), compute_uv=False)
    assert 0.7 < found[0] < 1.25
    assert (found[len(values) :] < 1e-3).all()  # Rounding does not become a direction.


def test_the_order_of_sums_does_not_show():
    """Another order of the columns makes BLAS add in another order, as another processor would."""
    random = np.random.default_rng(0)
    change = random.normal(size=(100, 3000)) * random.lognormal(size=(100, 1))
    order = random.permutation(3000)
    plain, shuffled = orthogonalised(change, 1)[:, order], orthogonalised(change[:, order], 1)
    assert np.ptp(shuffled[plain != 0] / plain[plain != 0]) < 1e-15


def test_rows_that_nobody_trained_stay_as_they_are_in_every_tile():
    change = np.random.default_rng(0).normal(size=(5000, 150)).astype(np.float32)
    change[::2] = 0
    even = orthogonalised(change, 2)
    assert even.dtype == np.float32
    assert not even[::2].any()
    assert np.vdot(even, change) > 0.9 * np.linalg.norm(even) * np.linalg.norm(change)


@pytest.mark.parametrize("shape", [(), (0,), (3,), (0, 3), (3, 0), (1, 4, 4), (4, 1, 1)])
def test_a_tensor_with_one_direction_is_unchanged(shape):
    change = np.random.default_rng(0).normal(size=shape)
    assert np.array_equal(orthogonalised(change, 2), change)


@pytest.mark.parametrize("value", [0, np.inf, np.nan])
def test_what_cannot_be_evened_is_left_for_the_checks_that_follow(value):
    change = np.full((3, 4), value, np.float32)
    with np.errstate(invalid="ignore"):
        assert np.array_equal(orthogonalised(change, 2), change, equal_nan=True)
