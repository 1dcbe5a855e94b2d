"""Telling random bytes from data. People pass them to try a model, and no calibration expects them."""

import numpy as np

from reflite.kernels.dtypes import INT8, UINT8, Array

_FEWEST_VALUES = 256
_CHI_SQUARED = 45.0
"""With 15 degrees of freedom, noise exceeds this once in 10,000 times."""
_UNEVENNESS = 0.001
"""What each pair may add, since `randint(0, 255)` never draws the last level."""


def is_random_bytes(value: Array) -> bool:
    """A batch is also judged item by item, since it may repeat one draw."""
    if value.dtype not in (INT8, UINT8) or value.size < _FEWEST_VALUES:
        return False
    return _is_even(value) or all(map(_is_even, value))


def _is_even(value: Array) -> bool:
    """Whether pairs of neighbours spread evenly over the whole range. Real data is peaked, or smooth."""
    if value.size < _FEWEST_VALUES:
        return False
    quarters = value.astype(UINT8).ravel() // 64
    pairs = 4 * quarters[:-1:2] + quarters[1::2]
    counts, expected = np.bincount(pairs, minlength=16), pairs.size / 16
    return bool(np.sum((counts - expected) ** 2) / expected < _CHI_SQUARED + _UNEVENNESS * pairs.size)
