"""Large float16 matrix products at the speed of float32: the exact product, plus noise the size of its rounding.

A sum of n terms is rounded n times, and each rounding is a small share of the partial sum. If the terms' signs fall at
random, those errors add up like a random walk. Whether they do is tested on a few sums, taken in the GPU's own order.
"""

from functools import cache

import numpy as np

from reflite.gpu_emulator.shaders.half import LARGEST, nearest
from reflite.kernels.dtypes import Array

_ROUNDING = 2.1e-4
"""The RMS error of one rounding to float16, as a share of the value."""
_RANDOM_PROBES, _LARGEST_PROBES = 28, 4
_MOST_SURPRISE = 4.0
"""Probes that are this many times further off than a random walk show a bias, as when a sum swamps its terms."""


def estimated_matmul(a: Array, b: Array) -> Array | None:
    """[stack, rows, terms] by [stack, terms, columns]. None where only the exact order can tell."""
    sums: Array = np.matmul(a, b)
    terms = a.shape[2]
    row_sizes = np.sqrt(np.einsum("srt,srt->sr", a, a))
    column_sizes = np.sqrt(np.einsum("stc,stc->sc", b, b))
    reach = float(row_sizes.max()) * float(column_sizes.max())
    if not np.isfinite(reach) and not np.isfinite(a).all():
        return sums  # NaN and infinity spread in any order
    if not reach < LARGEST / 2 and not (np.abs(a) @ np.abs(b)).max() < LARGEST / 2:
        return None  # a partial sum may overflow
    if column_sizes.max() >= LARGEST:
        return None  # and so may a weight
    # A partial sum grows towards the total, and wanders about that line by the size of the terms.
    spread = (row_sizes[:, :, None] * column_sizes[:, None, :]) ** 2 / np.float32(6)
    spread += sums * sums * np.float32(terms / 3)
    np.sqrt(spread, out=spread)
    surprise = _measured_surprise(a, b, sums, spread)
    if not surprise <= _MOST_SURPRISE:
        return None
    spread *= np.resize(_noise(), sums.shape)
    spread *= np.float32(_ROUNDING * surprise)
    sums += spread
    return sums


def estimated_transform(matrix: Array, tiles: Array) -> Array:
    """matrix @ tiles over their first axis, for Winograd's short sums. Each term is rounded in about three places."""
    flat = tiles.reshape(len(tiles), -1)
    sums: Array = matrix @ flat
    spread = (matrix * matrix * np.float32(2.7 * _ROUNDING**2)) @ (flat * flat)
    np.sqrt(spread, out=spread)
    spread *= np.resize(_noise(), sums.shape)
    sums += spread
    return sums.reshape(len(matrix), *tiles.shape[1:])


def _measured_surprise(a: Array, b: Array, sums: Array, spread: Array) -> float:
    """The true error of some sums, in multiples of the expected one. The largest sums are among them."""
    flat = np.abs(sums).ravel()
    largest = [part.argmax() + start for start, part in _quarters(flat)]
    places = np.concatenate([largest, np.random.default_rng(0).integers(flat.size, size=_RANDOM_PROBES)])
    stack, row, column = np.unravel_index(places, sums.shape)
    products = (nearest(a[stack, row]) * nearest(b[stack, :, column])).astype(np.float16)
    errors = np.add.accumulate(products, axis=1)[:, -1] - sums[stack, row, column]
    expected = _ROUNDING * spread[stack, row, column]
    if not expected.any():
        return 1.0
    ratios = errors[expected > 0] / expected[expected > 0]
    return float(np.sqrt(np.mean(ratios**2)))


def _quarters(flat: Array) -> list[tuple[int, Array]]:
    step = -(-flat.size // _LARGEST_PROBES)
    return [(start, flat[start : start + step]) for start in range(0, flat.size, step)]


@cache
def _noise() -> Array:
    """Its length is prime, so that it does not repeat in step with a tensor's rows."""
    return np.random.default_rng(0).standard_normal(65_521, np.float32)
