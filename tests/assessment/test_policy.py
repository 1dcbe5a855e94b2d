"""Each bound, from just inside and just outside, and each way to read an output."""

import numpy as np
import pytest

from reflite.issues.effect import result_of, worst_result
from reflite.model.build import ModelBuilder
from reflite.policy.outputs import Policy, Reading
from reflite.runtime.program import Program
from tests.diagnose.faults import chain, node
from tests.support import Q, draw

FLOAT = chain([1, 16], node("ABS"))
ROUNDED = chain(
    [1, 16], node("QUANTIZE", dtype=np.int8, quant=Q(0.01)), node("DEQUANTIZE", dtype=np.float32), node("ABS")
)
INT8 = chain([1, 16], node("QUANTIZE", dtype=np.int8, quant=Q(0.01)))
ONES = np.ones((1, 16), np.float32)


def judged(model, got, wanted, tolerance=None, **reading):
    (output,) = model.main.outputs
    (error,) = Policy(tolerance).judge(Program(model).plan(), {output: got}, {output: wanted}, Reading(**reading))
    return error


@pytest.mark.parametrize(
    ("model", "options", "bound"),
    [
        (FLOAT, {}, 0.002),
        (FLOAT, {"float16": True}, 0.04),
        (ROUNDED, {}, 0.05),
        (ROUNDED, {"float16": True}, 0.09),
        (FLOAT, {"tolerance": 0.2}, 0.2),
        (ROUNDED, {"float16": True, "tolerance": 0.001}, 0.001),
    ],
)
def test_the_bound(model, options, bound):
    assert not judged(model, ONES * (1 + 0.97 * bound), ONES, **options).exceeds_bound
    assert judged(model, ONES * (1 + 1.03 * bound), ONES, **options).exceeds_bound


def test_a_quantized_output_gets_twelve_steps():
    wanted = np.ones((1, 16), np.int8)
    assert [judged(INT8, wanted + steps, wanted).exceeds_bound for steps in (12, 13)] == [False, True]


def test_a_box_does_not_hide_the_score_that_it_is_joined_with():
    b = ModelBuilder()
    model = b.build(b.op("CONCATENATION", b.input("box", [1, 4]), b.input("score", [1, 1]), axis=1))
    wanted = np.float32([[100, 200, 300, 640, 0.5]])
    error = judged(model, wanted + np.float32([0, 0, 0, 0, 0.04]), wanted)
    assert (round(error.error, 3), error.where) == (0.04, "in part 1 of the 2 that it joins")
    assert not judged(model, wanted + np.float32([0.5, 0, 0, 0, 0]), wanted).exceeds_bound


def test_a_small_channel_is_read_on_its_own_scale_unless_it_is_cut_off():
    model, wanted = chain([16, 2], node("ABS")), np.tile(np.float32([640, 0.5]), (16, 1))
    assert judged(model, wanted + np.float32([0, 0.04]), wanted).where == "in channel 1 of axis 1"
    wanted[9:, 1] = 0
    assert judged(model, wanted + np.float32([0, 0.04]), wanted).exceeds_bound
    wanted[1:, 1] = 0
    assert not judged(model, wanted + np.float32([0, 0.04]), wanted).exceeds_bound


def test_one_huge_value_does_not_hide_the_others():
    model, wanted = chain([10_000], node("ABS")), np.full(10_000, 0.01, np.float32)
    wanted[0] = 1
    assert judged(model, wanted + 0.005, wanted, float16=True).exceeds_bound


def test_an_offset_does_not_hide_a_changed_answer_among_logits():
    linear = chain([1, 16], node("FULLY_CONNECTED", draw([16, 16]), None))
    wanted = np.linspace(-102, -100, 16, dtype=np.float32)[None]
    got = wanted.copy()
    got[0, 10] += 1
    assert judged(linear, got, wanted, float16=True).exceeds_bound
    assert not judged(FLOAT, got, wanted, float16=True).exceeds_bound
    assert not judged(linear, wanted + 1, wanted, float16=True).exceeds_bound


def test_nan_counts_only_where_real_inputs_put_it_elsewhere():
    holed = ONES.copy()
    holed[0, 0] = np.nan
    assert not judged(FLOAT, holed, holed).exceeds_bound
    assert judged(FLOAT, holed, ONES, generated=True).exceeds_bound
    assert [judged(FLOAT, ONES, holed, generated=each).exceeds_bound for each in (False, True)] == [True, False]


def test_one_changed_index_is_wrong():
    model, wanted = chain([1000], node("CAST", dtype=np.int32)), np.arange(1000, dtype=np.int32)
    assert judged(model, np.maximum(wanted, 1), wanted, float16=True).exceeds_bound


def test_the_worst_effect_decides():
    effects = ["none", "slow", "unknown", "wrong", "fails"]
    assert [result_of(effects[: n + 1]) for n in range(5)] == ["right", "right", "unknown", "wrong", "fails"]
    assert worst_result(["right", "fails", "wrong"]) == "fails"


def test_one_pixel_of_a_mask_may_be_twice_as_far_off_in_float16():
    model, wanted = chain([1, 16, 16, 1], node("ABS")), np.ones((1, 16, 16, 1), np.float32)
    edge = np.eye(256, 1, dtype=np.float32).reshape(wanted.shape)
    assert [judged(model, wanted - off * edge, wanted, float16=True).exceeds_bound for off in (0.07, 0.09)] == [
        False,
        True,
    ]
    assert judged(model, wanted - 0.003 * edge, wanted).exceeds_bound
