import pytest

from tests.support import Fed, assert_matches_official, draw, one_op


@pytest.mark.parametrize("dtype", ["float32", "int32", "int64", "bool"])
@pytest.mark.parametrize("axis", [1, -2])
def test_concatenation(dtype, axis):
    parts = Fed(draw([2, 3, 4], dtype)), draw([2, 1, 4], dtype)
    assert_matches_official(*one_op("CONCATENATION", *parts, axis=axis))
