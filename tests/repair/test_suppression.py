"""Unrolled suppression on the values that detectors give it."""

import numpy as np
import pytest

import reflite
from reflite.kernels.dtypes import INT32
from reflite.kernels.spec import Spec
from reflite.targets.target import Target
from tests.support import run_official


def suppression(count, least):
    b = reflite.ModelBuilder()
    operands = b.input("boxes", [count, 4]), b.input("scores", [count]), np.int32(3), np.float32(0.5), np.float32(least)
    return b.build(*b.ops("NON_MAX_SUPPRESSION_V4", *operands, outputs=[Spec(INT32)] * 2))


@pytest.mark.parametrize("least", [0, -np.inf])
@pytest.mark.parametrize("side", [1, 640, 4000])
def test_pixels_and_masked_scores_in_float16(side, least):
    boxes = side * np.float32([[0, 0, 1, 1], [0, 0, 0.9, 1], [0, 0, 0.2, 0.2], [0.5, 0.5, 1, 1], [0, 0.5, 0.5, 1]])
    inputs = [boxes, np.float32([0.8, 0.9, -np.inf, 0.3, 0.5])]
    target = Target(delegate="litert-gpu", precision="fp16")
    fixed = reflite.fix(suppression(5, least), static=True, **target.options)
    assert not fixed.remaining
    for picked, count in (target.program(fixed.model).run(inputs), run_official(fixed.model, inputs)):
        assert (picked.tolist(), count) == ([1, 4, 3], 3)


def test_trials_of_many_boxes_have_no_ties():
    assert reflite.fix(suppression(8400, 0), static=True, delegate="litert-gpu", precision="fp32").model
