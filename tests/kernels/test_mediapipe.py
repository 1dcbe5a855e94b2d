import struct

import numpy as np
import pytest

from reflite.errors import UsageError
from reflite.model.build import ModelBuilder
from tests.support import Fed, assert_matches_official, draw, one_op, run_ours

SAME, VALID = 1, 2
HALVING = struct.pack("<10i", VALID, 2, 2, 2, 2, *[0] * 5)


@pytest.mark.parametrize(("padding", "size", "side"), [(SAME, 2, 8), (SAME, 4, 8), (VALID, 3, 9)])
def test_transposed_convolution(padding, size, side):
    operands = Fed(draw([1, 4, 4, 3])), draw([2, size, size, 3]), draw([2])
    model, inputs = one_op("Convolution2DTransposeBias", *operands, custom_options=struct.pack("<3i", padding, 2, 2))
    assert model.main.tensors[model.main.outputs[0]].shape == (1, side, side, 2)
    assert_matches_official(model, inputs, kernels="xnnpack")


def test_pooling_and_unpooling():
    b, x = ModelBuilder(), draw([2, 6, 4, 3])
    peaks, places = b.ops("MaxPoolingWithArgmax2D", b.input("x", x.shape), outputs=2, custom_options=HALVING)
    assert_matches_official(
        b.build(peaks, b.op("MaxUnpooling2D", peaks, places, custom_options=HALVING)), [x], "xnnpack"
    )


def test_places_count_row_by_row():
    x = np.array([[0, 5], [1, 2]], np.float32).reshape(1, 2, 2, 1)
    peak, place = run_ours(*one_op("MaxPoolingWithArgmax2D", x, outputs=2, custom_options=HALVING))
    assert (peak.item(), place.item()) == (5, 1)


def test_short_options():
    with pytest.raises(UsageError, match="4 bytes of options, but needs 24"):
        one_op("MaxPoolingWithArgmax2D", draw([1, 2, 2, 1]), outputs=2, custom_options=HALVING[:4])
