import numpy as np
import pytest

from reflite.model.build import ModelBuilder
from tests.kernels.numeric import assert_both_refuse, fed, quant
from tests.support import Fed, assert_matches_official, one_op

TYPES = {
    "SUM": "float32 int32 int64 uint8 int8 int16",
    "MEAN": "float32 int32 int64 uint8 int8 int16",
    "REDUCE_PROD": "float32 int32 int64 int8 int16",
    "REDUCE_MAX": "float32 int32 int64 uint8 int8 int16 bool",
    "REDUCE_MIN": "float32 int32 int64 uint8 int8 int16 bool",
    "REDUCE_ANY": "bool",
    "REDUCE_ALL": "bool",
}


@pytest.mark.parametrize(
    ("shape", "axes", "keep_dims"),
    [([9, 2, 3, 11], [2, 1], True), ([3, 40], [0, -2], False), ([2, 2], [0, 1], False), ([], [0], False)],
)
@pytest.mark.parametrize(("op", "dtype"), [(op, dtype) for op, types in TYPES.items() for dtype in types.split()])
def test_reductions(op, dtype, shape, axes, keep_dims):
    scale = None if op in ("REDUCE_MAX", "REDUCE_MIN") else quant(dtype, 9.7, -5)
    assert_matches_official(*one_op(op, fed(shape, dtype), Fed(axes), keep_dims=keep_dims, quant=scale))


@pytest.mark.parametrize("op", ["SUM", "MEAN", "REDUCE_PROD", "REDUCE_MAX", "REDUCE_MIN"])
def test_reducing_nothing(op):
    assert_matches_official(*one_op(op, fed([2, 0]), [1]), tolerance=0)


@pytest.mark.parametrize(("keep_dims", "shape"), [(True, (1, None, None)), (False, (None, None))])
def test_shape_with_an_unknown_axis(keep_dims, shape):
    b = ModelBuilder()
    assert b.op("SUM", b.input("x", [1, 4, 5]), b.input("axis", [1], "int32"), keep_dims=keep_dims).shape == shape


@pytest.mark.parametrize(("axis", "result"), [([0], "int32"), (np.int64(-1), "int64")])
@pytest.mark.parametrize("dtype", ["float32", "uint8", "int8", "int32", "bool"])
@pytest.mark.parametrize("op", ["ARG_MAX", "ARG_MIN"])
def test_arg_extremes(op, dtype, axis, result):
    assert_matches_official(*one_op(op, fed([5, 3, 300], dtype), axis, output_type=result, dtype=result))


@pytest.mark.parametrize(("op", "options"), [("ARG_MAX", {"output_type": "int32"}), ("REDUCE_MAX", {})])
def test_nan_is_passed_over(op, options):
    assert_matches_official(*one_op(op, Fed([[1, np.nan, 3], [np.nan, 2, 1]]), [1], **options))


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize("exclusive", [False, True])
@pytest.mark.parametrize("dtype", ["float32", "int32", "int64"])
def test_cumsum(dtype, exclusive, reverse):
    assert_matches_official(*one_op("CUMSUM", fed([2, 5, 3], dtype), -2, exclusive=exclusive, reverse=reverse))


@pytest.mark.parametrize(
    ("words", "op", "x", "axis", "options"),
    [
        ("axis 2 is out of range", "MEAN", fed([2, 3]), Fed([2]), {}),
        ("axis is int64", "SUM", fed([2, 3]), np.array([0], np.int64), {}),
        ("cannot change the scale", "REDUCE_MAX", fed([3], "int8"), [0], {"quant": quant("int8", 1)}),
        ("is empty", "ARG_MAX", fed([2, 0]), [1], {"output_type": "int32"}),
    ],
)
def test_refusals(words, op, x, axis, options):
    assert_both_refuse(words, op, x, axis, **options)
