import pytest

from tests.kernels.numeric import QUANTIZED, assert_both_refuse, fed
from tests.support import Fed, assert_matches_official, one_op


@pytest.mark.parametrize("size", [[10, 14], [23, 3], Fed([1, 31])])
@pytest.mark.parametrize("options", [{}, {"align_corners": True}, {"half_pixel_centers": True}])
@pytest.mark.parametrize("dtype", ["float32", *QUANTIZED])
@pytest.mark.parametrize("op", ["RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR"])
def test_resizing(op, dtype, options, size):
    assert_matches_official(*one_op(op, fed([2, 5, 7, 3], dtype), size, **options))


@pytest.mark.parametrize(
    ("words", "size", "options"),
    [
        ("not positive", [0, 2], {}),
        ("a height and a width", [1, 2, 3], {}),
        ("cannot both be set", [2, 2], {"align_corners": True, "half_pixel_centers": True}),
    ],
)
def test_refusals(words, size, options):
    assert_both_refuse(words, "RESIZE_BILINEAR", fed([1, 2, 2, 1]), size, **options)
