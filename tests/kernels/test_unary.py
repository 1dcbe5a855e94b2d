import numpy as np
import pytest

from tests.kernels.numeric import assert_both_refuse, every_value, fed, quant, tolerance
from tests.support import Fed, assert_matches_official, one_op

TYPES = {
    "ABS": "float32 int8 int16 int32",
    "NEG": "float32 float16 int8 int16 int32 int64",
    "SIGN": "float32 float64 int32",
    "SQUARE": "float32",
    "SIN": "float32 float16",
    "COS": "float32 float16",
    "FLOOR": "float32 float16",
    "CEIL": "float32",
    "ROUND": "float32 float16",
    "EXP": "float32 int8 int16",
    "LOG": "float32 int8 int16",
    "LOGICAL_NOT": "bool",
}


@pytest.mark.parametrize(("op", "dtype"), [(op, dtype) for op, types in TYPES.items() for dtype in types.split()])
def test_every_value(op, dtype):
    assert_matches_official(*one_op(op, every_value(dtype), quant=quant(dtype, 5.3, -9)), tolerance=tolerance(dtype))


@pytest.mark.parametrize("op", ["SQRT", "RSQRT"])
@pytest.mark.parametrize("dtype", ["float32", "int8", "int16"])
def test_roots(op, dtype):
    x = every_value(dtype)
    x.value = x.value[x.value >= x.quant.zero_point] if x.quant else x.value
    assert_matches_official(*one_op(op, x, quant=quant(dtype, 2.7, -100)))


def test_a_table_saturates_where_the_function_overflows():
    assert_matches_official(*one_op("EXP", every_value("int8", reach=120), quant=quant("int8")))


def test_halves_round_to_even():
    assert_matches_official(*one_op("ROUND", Fed(np.arange(-3, 3, 0.5, np.float32))), tolerance=0)


@pytest.mark.parametrize("shape", [[], [0, 3], [1, 2, 1, 2, 1, 2, 1]])
@pytest.mark.parametrize("dtype", ["float32", "int8"])
def test_odd_shapes(shape, dtype):
    assert_matches_official(*one_op("ABS", fed(shape, dtype)))


@pytest.mark.parametrize(
    ("words", "op", "x"),
    [
        ("int32", "SQUARE", fed([3], "int32")),
        ("cannot be NaN", "RSQRT", every_value("int8")),
        ("cannot be NaN", "SQRT", every_value("int16")),
    ],
)
def test_refusals(words, op, x):
    assert_both_refuse(words, op, x)
