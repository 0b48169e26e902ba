"""Evens out the singular values of a tensor's change, with the same bits on every machine."""

import math
from itertools import product

import numpy as np

from fedkeel.tensors.bundles import Array

# A tensor is taken in tiles of at most this size, so that the work grows only with its size.
_ROWS, _COLUMNS = 128, 4096
_BITS = 20  # A sum of `_COLUMNS` products of two such numbers is exact in float64.
# Muon's polynomial. Each step multiplies the small singular values by A, and leaves all near 1.
_A, _B, _C, _STEPS = 3.4445, -4.775, 2.0315, 4
_RIDGE = 2e-5  # Keeps the Gram matrix positive, in spite of rounding.


def orthogonalised(change: Array, reach: float) -> Array:
    """Returns a change that moves about equally in each direction of this one.

    It is up to `reach` times as long, as far as no direction then moves further than the strongest
    did. Clients that train to the end have moved that one far enough, and more would swing about.
    The first axis gives the rows of the matrix. Directions with almost no change are left small.
    """
    if change.size in (0, *change.shape[:1], 1) or len(change) == 1:  # It has only one direction.
        return change
    result = change.reshape(len(change), -1).copy()
    wide = result if result.shape[0] <= result.shape[1] else result.T
    for rows, columns in product(_parts(len(wide), _ROWS), _parts(wide.shape[1], _COLUMNS)):
        wide[rows, columns] = _of_tile(wide[rows, columns], reach)
    return result.reshape(change.shape)


def _parts(size: int, most: int) -> list[slice]:
    count = math.ceil(size / most)
    return [slice(size * index // count, size * (index + 1) // count) for index in range(count)]


def _of_tile(tile: Array, reach: float) -> Array:
    """Takes Newton-Schulz steps on the tile's Gram matrix, which is small, and applies them all."""
    coarse = _coarse(tile)
    gram = coarse @ coarse.T
    if not 0 < (size := _length(gram)) < math.inf:
        return tile
    length, gram = math.sqrt(np.trace(gram)), gram / size
    strongest = math.sqrt(size * _length(_times(gram, gram)))  # At most the largest singular value.
    identity = whitening = np.eye(len(tile))
    gram = gram + _RIDGE * identity
    for _ in range(_STEPS):
        step = _A * identity + _B * gram + _C * _times(gram, gram)
        whitening, gram = _times(step, whitening), _times(_times(step, gram), step)
    even = _coarse(whitening / math.sqrt(size)) @ coarse  # Its singular values are near 1.
    as_long = length / _length(even)
    even *= min(max(strongest, as_long), reach * as_long)
    return np.asarray(even)


def _length(matrix: Array) -> float:
    return math.sqrt(np.square(matrix).sum())


def _times(left: Array, right: Array) -> Array:
    return np.asarray(_coarse(left) @ _coarse(right))


def _coarse(matrix: Array) -> Array:
    """Rounds to `_BITS` bits below the largest value.

    The order in which BLAS adds depends on the processor and on its threads. Products of these
    matrices are exact, so the order cannot show in the weights.
    """
    _, exponent = math.frexp(max(matrix.max(), -matrix.min()))
    unit = math.ldexp(1, max(exponent - _BITS, -500))
    rounded = np.multiply(matrix, 1 / unit, dtype=float)
    np.rint(rounded, out=rounded)
    rounded *= unit
    return np.asarray(rounded)
