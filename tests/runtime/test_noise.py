"""Random bytes, as people draw them, against what data looks like."""

import numpy as np
import pytest

from reflite.inputs.noise import is_random_bytes

RANDOM = np.random.default_rng(0)


@pytest.mark.parametrize("size", [256, 491, 640 * 640 * 3])
@pytest.mark.parametrize(("low", "high", "dtype"), [(0, 256, np.uint8), (0, 255, np.uint8), (-127, 128, np.int8)])
def test_bytes_from_randint_are_noise(low, high, dtype, size):
    assert is_random_bytes(RANDOM.integers(low, high, size, dtype))


def test_so_is_a_batch_that_repeats_one_draw():
    assert is_random_bytes(RANDOM.integers(0, 256, (1, 490), np.uint8).repeat(16, axis=0))


@pytest.mark.parametrize(
    "value",
    [
        np.int8(RANDOM.normal(0, 40, 256).clip(-128, 127)),
        np.arange(1024).astype(np.uint8),
        RANDOM.integers(0, 256, 512, np.uint8).repeat(3),
        RANDOM.integers(0, 128, 512, np.uint8),
        RANDOM.integers(0, 256, 16, np.uint8),
        RANDOM.integers(0, 256, 512, np.int32),
    ],
    ids=["peaked", "smooth", "grey", "half of the range", "too few", "ids"],
)
def test_data_is_not(value):
    assert not is_random_bytes(value)
