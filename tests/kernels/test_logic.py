import pytest

from tests.kernels.numeric import assert_both_refuse, fed
from tests.support import Fed, assert_matches_official, draw, one_op, run_ours


@pytest.mark.parametrize("dtype", ["float32", "float16", "int32", "int64", "uint8", "int8", "int16"])
@pytest.mark.parametrize("op", ["EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"])
def test_comparisons(op, dtype):
    assert_matches_official(*one_op(op, fed([200, 1], dtype), fed([200], dtype, 0.4), dtype="bool"))


@pytest.mark.parametrize("op", ["EQUAL", "NOT_EQUAL", "LOGICAL_AND", "LOGICAL_OR"])
def test_booleans(op):
    assert_matches_official(*one_op(op, Fed([[False], [True]]), Fed([False, True])))


@pytest.mark.parametrize("op", ["EQUAL", "NOT_EQUAL"])
def test_strings(op):
    assert_matches_official(*one_op(op, [[b"a"], [b""], [b"ab"]], [b"ab", b"a\0", b""], dtype="bool"))


@pytest.mark.parametrize("dtype", ["uint8", "int8", "uint16", "int16", "uint32", "int32"])
@pytest.mark.parametrize("op", ["BITWISE_XOR", "RIGHT_SHIFT"])
def test_bits(op, dtype):
    amounts = draw([60], "int64", -3, 40).astype(dtype)
    assert_matches_official(*one_op(op, Fed(draw([9, 1], dtype)), Fed(amounts)))


def test_plain_int16_inequality_follows_the_definition():
    a, b = (Fed(draw([30], "int16", 0, 2, seed)) for seed in (0, 1))
    assert run_ours(*one_op("NOT_EQUAL", a, b))[0].tolist() == (a.value != b.value).tolist()


def test_strings_have_no_order():
    assert_both_refuse("string", "LESS", [b"a"], [b"b"], dtype="bool")
