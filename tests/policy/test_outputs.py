"""Each bound, from just inside and just outside, and each way to read an output."""

import numpy as np
import pytest

from reflite.errors import UsageError
from reflite.issues.effect import result_of, worst_result
from reflite.model.build import ModelBuilder
from reflite.policy.outputs import OutputError, Policy, Reading, far_steps, is_too_close_to_call, scale_of_a_sum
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


def test_an_error_at_its_bound_is_within_it():
    errors = [OutputError(0, *each) for each in ((0.5, 0.5), (0.5, 0.25), (0, 0), (0.5, 0))]
    assert [(each.exceeds_bound, each.excess) for each in errors] == [(False, 1), (True, 2), (False, 0), (True, np.inf)]


def test_a_tolerance_is_a_number_from_zero_on():
    assert Policy(0).bound(float16=True, rounded=True) == 0
    for bad in -0.1, np.nan:
        with pytest.raises(UsageError):
            Policy(bad)


@pytest.mark.parametrize(
    ("excesses", "is_close"),
    [([], False), ([0.62], False), ([0.625], True), ([0.1, 1.6], True), ([1, 1.61], False)],
)
def test_an_estimate_within_a_factor_of_its_bound_decides_nothing(excesses, is_close):
    assert is_too_close_to_call([OutputError(0, each, 1) for each in excesses]) is is_close


@pytest.mark.parametrize(
    ("values_off", "error", "is_close"),
    [(16, 0.02, False), (15, 0.02, True), (1, 0.006, False), (1, 0.007, True), (1, 0.23, True), (1, 0.25, False)],
)
def test_an_estimate_that_rests_on_a_few_values_needs_more_room(values_off, error, is_close):
    got = ONES + np.float32(error) * (np.arange(16) < values_off)
    assert is_too_close_to_call([judged(FLOAT, got, ONES, float16=True)]) is is_close


def test_only_what_both_sides_show_is_judged():
    assert Policy().judge(Program(FLOAT).plan(), {0: ONES}, {1: ONES}, Reading()) == []


def test_indices_count_by_their_share_only_while_ties_remain():
    model, wanted = chain([4], node("CAST", dtype=np.int32)), np.int32([0, 1, 2, 3])
    assert judged(model, wanted, wanted).error == 0
    assert judged(model, np.int32([9, 1, 2, 3]), wanted, ties_remain=True).error == 0.25
    assert judged(model, wanted[:1], wanted, ties_remain=True).error == np.inf
    assert judged(FLOAT, ONES[0], ONES).error == np.inf


def test_complex_outputs_are_read_on_their_peak():
    assert judged(FLOAT, np.complex64([3j, 1]), np.complex64([4j, 1])).error == 0.25


def test_infinity_in_the_same_place_hides_no_error():
    assert judged(FLOAT, np.float32([np.inf, 3]), np.float32([np.inf, 4])).error == 0.25
    assert judged(FLOAT, np.float32([7, 3]), np.float32([np.inf, 4]), generated=True).error == 0.25
    assert judged(FLOAT, np.float32([np.nan, 3]), np.float32([4, 4])).error == np.inf


def test_a_sigmoid_in_float16_is_read_on_a_scale_of_at_least_a_tenth():
    scores, pair = chain([1, 16], node("LOGISTIC")), (0.011 * ONES, 0.01 * ONES)
    errors = judged(scores, *pair, float16=True), judged(scores, *pair), judged(FLOAT, *pair, float16=True)
    assert [each.error for each in errors] == pytest.approx([0.01, 0.1, 0.1], rel=1e-4)


@pytest.mark.parametrize(
    ("shape", "is_joined", "error"),
    [
        ([1, 16, 16, 1], False, 0.25),
        ([1, 15, 32, 1], False, 0.5),
        ([16, 16, 1], False, 0.5),
        ([1, 16, 16, 1], True, 0.5),
    ],
)
def test_a_map_has_rank_four_and_two_sides_of_sixteen(shape, is_joined, error):
    model = chain(shape, lambda b, x: b.op("CONCATENATION", x, axis=0) if is_joined else b.op("ABS", x))
    got, wanted = np.ones((2, *shape), np.float32)
    got.flat[0] = 0.5
    assert judged(model, got, wanted, float16=True).error == error


def test_parts_of_another_size_are_not_used():
    model = chain([2], lambda b, x: b.op("CONCATENATION", x, x, axis=0))
    assert judged(model, np.float32([3, 4]), np.float32([4, 4])).error == 0.25


def test_steps_are_not_granted_where_the_rounding_is_in_question():
    wanted = np.full((1, 16), 10, np.int8)
    assert judged(INT8, wanted + 1, wanted, counts_steps=False).error == pytest.approx(0.1)


@pytest.mark.parametrize(("size", "step"), [(12800, 100), (64, 1)])
def test_a_step_of_a_16_bit_output_is_one_of_the_range_in_use(size, step):
    model, wanted = chain([4], node("QUANTIZE", dtype=np.int16, quant=Q(0.01))), np.full(4, size, np.int16)
    assert [judged(model, wanted + off, wanted).exceeds_bound for off in (12 * step, 12 * step + 1 + step // 50)] == [
        False,
        True,
    ]
    assert far_steps(Program(model).plan()) == pytest.approx(3276.8)


def test_a_node_is_far_off_beyond_a_twentieth_of_its_levels():
    plain = chain([4], node("CAST", dtype=np.int16))
    assert [far_steps(Program(model).plan()) for model in (INT8, plain)] == pytest.approx([12.8, 12.8])


def test_terms_give_a_sum_a_scale_of_at_most_four_times_its_own():
    cases = (3, 0.1), (100, 0.1), (100, -5)
    assert [scale_of_a_sum(terms, np.float32([result])) for terms, result in cases] == [3, 4, 20]


def test_a_step_of_an_8_bit_output_is_its_scale_however_large_its_values():
    model, wanted = chain([4], node("QUANTIZE", dtype=np.uint8, quant=Q(0.01))), np.full(4, 200, np.uint8)
    assert [judged(model, wanted + off, wanted).exceeds_bound for off in (12, 13)] == [False, True]


def test_an_infinite_error_says_why():
    assert "shape" in judged(FLOAT, ONES[0], ONES).where
    assert "NaN" in judged(FLOAT, np.complex64([np.nan]), np.complex64([1])).where
