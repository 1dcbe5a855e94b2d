"""What each measure gives for values whose answer can be worked out on paper."""

import math

import numpy as np
import pytest
from pytest import approx

from reflite.kernels.dtypes import OPAQUE
from reflite.measure.gap import gap_between, is_all_nan, output_error, peak, real_error, widened
from reflite.measure.outputs import deviation, masked_places, unmasked
from reflite.measure.quality import Loss, error_of_finds, loss_of
from tests.support import Q

F, INF, NAN = np.float32, math.inf, math.nan
SIGNS = np.array([1.0, -1] * 4)


def off(wanted, place, by):
    """The pair of tensors in which one place differs."""
    got = np.array(wanted, float)
    got[place] += by
    return got, np.array(wanted, float)


@pytest.mark.parametrize(
    ("pair", "options", "error"),
    [
        (off([1, 2], 0, 0), {}, 0),
        (off([], slice(0), 0), {}, 0),
        (off([-10, 10, 10, 10], 1, -1), {}, 0.1),
        (off([-10, 1], 1, 1), {"least_scale": 20}, 0.05),
        (off([0, 0], 0, 1e-7), {}, 0.1),
        (off([0, 0], slice(2), 1e-7), {"outlier_weight": 0.5}, 0.1),
        (off([1] * 100, 0, 0.2), {"outlier_weight": 0.5}, 0.1),
        (off([1, 0, 0, 0], slice(4), 0.1), {}, 0.2),
        (off([1, 0, 0, 0], slice(4), 0.1), {"least_scale": 0.8}, 0.125),
    ],
)
def test_a_whole_tensor_by_its_peak_and_its_rms(pair, options, error):
    assert deviation(*pair, **options) == (approx(error), "")


@pytest.mark.parametrize(
    ("rows", "sizes", "least", "error"),
    [
        (8, [100, 2], 0, 0.1),
        (7, [100, 2], 0, 0.002),
        (8, [100, 0.5], 0, 0.2),
        (8, [100, 2], 4, 0.05),
        (8, [0.8, 0.1], 0, 0.25),
        (8, [1.6, 0.1], 0, 0.2),
    ],
)
def test_a_channel_of_eight_values_has_its_own_scale_of_at_least_one(rows, sizes, least, error):
    assert deviation(*off([sizes] * rows, (0, 1), 0.2), least_scale=least).error == approx(error)


def test_a_channel_is_read_on_its_peak_along_any_axis():
    wanted = [[100] * 8, [1] * 7 + [4]]
    assert deviation(*off(wanted, (1, 0), 0.2)) == (approx(0.05), "in channel 1 of axis 0")


def test_an_axis_of_one_is_no_channel():
    assert deviation(*off([[10] * 100], (0, 0), 1), outlier_weight=0.5).error == approx(0.05)


@pytest.mark.parametrize(("alive", "error"), [(4, 0.002), (5, 0.1)])
def test_a_channel_that_is_half_cut_off_has_no_scale_of_its_own(alive, error):
    wanted = [[100, 2]] * alive + [[100, 0]] * (8 - alive)
    assert deviation(*off(wanted, (0, 1), 0.2)).error == approx(error)


@pytest.mark.parametrize(("scores", "error"), [([2, 4], 0.05), ([0.1, 0.2], 0.2)])
def test_a_part_has_its_own_scale_of_at_least_one(scores, error):
    found = deviation(*off([100, *scores], 1, 0.2), parts=np.array([0, 1, 1]))
    assert found == (approx(error), "in part 1 of the 2 that it joins")


@pytest.mark.parametrize(("spread", "error"), [(2, 0.035), (0.5, 0.07)])
def test_each_row_of_logits_is_centred_and_read_on_its_own_scale(spread, error):
    pair = off([100 + spread * SIGNS, 100 + 50 * SIGNS], (0, 1), 0.08)
    assert deviation(*pair, logits=True) == (approx(error), "among its logits, after centring")
    assert deviation(*pair).error < 0.001


def test_seven_values_are_not_centred():
    assert deviation(*off(100 + SIGNS[:7], 1, 0.08), logits=True).error < 0.001


def test_logits_count_what_their_top_choice_loses():
    wanted = 100 + np.array([[2, 1.8, -2, -1.8, 0, 0, 0, 0]] * 2)
    got = wanted + np.array([[-0.11, 0.11, 0, 0, 0, 0, 0, 0], [0] * 8])
    assert deviation(got, wanted, logits=True) == (approx(0.1), "in its top choice")


@pytest.mark.parametrize(("spread", "weight", "error"), [(2, 1, 0.05), (0.5, 1, 0.1), (2, 0.5, 0.025)])
def test_ranked_values_are_centred_along_their_axis(spread, weight, error):
    pair = off([[100 + spread, 300], [100 - spread, 300]], (0, 0), 0.2)
    assert deviation(*pair, ranked_axis=0, outlier_weight=weight).error == approx(error)


@pytest.mark.parametrize(
    ("values", "masked"),
    [
        ([-5001, 250], 1),
        ([-5000, 1], 0),
        ([-6000, -300], 0),
        ([-6000, 299, 0], 1),
        ([-6000, 301, 0], 0),
        ([-1000000000.0, -10000.0], 0),
        ([-1000000000.0, -6000, 400], 0),
        ([-1000000000.0, -10000.0, 1], 2),
    ],
)
def test_a_mask_is_hugely_negative_and_twenty_times_all_else(values, masked):
    assert masked_places(np.array(values, float)).sum() == masked


def test_what_a_mask_leaves_is_read_alone():
    assert deviation(*off([-1e4, 2, 2], 1, 0.2)) == (approx(0.1), "outside its mask")
    assert deviation(*off([-1e4, 0.1, 0.1], 1, 0.2)).error == approx(0.2)
    assert deviation(*off([-1e4, 2, 2], 1, 0.2), least_scale=4).error == approx(0.05)
    assert deviation(*off([-1e4, 100, 2], 2, 0.2), parts=np.array([0, 0, 1])) == (
        approx(0.1),
        "in part 1 of the 2 that it joins",
    )
    masked = off([-1e4, *100 + SIGNS, 100], 1, 0.1)
    assert [deviation(*masked, **each).error for each in ({"logits": True}, {"ranked_axis": 0})] == approx([0.09] * 2)


def test_a_mask_that_is_lost_still_shows():
    got, wanted = unmasked(np.array([-9e3, 7, -9e3, 2, 9]), np.array([-1e4, -1e4, 1, 2, 9]))
    assert (got.tolist(), wanted.tolist()) == ([2, 7, -9e3, 2, 9], [2, 2, 1, 2, 9])


@pytest.mark.parametrize(
    ("got", "wanted", "options", "error", "in_steps"),
    [
        (F([1, -3]), F([1, -4]), {}, 0.25, False),
        (F([1, -3]), F([1, -4]), {"least_peak": 10}, 0.1, False),
        (F([1e-7]), F([0]), {}, 0.1, False),
        (np.float16([1]), F([2]), {}, 0.5, False),
        (np.complex64([1j]), np.complex64([2j]), {}, 0.5, False),
        (F([NAN, INF, 1]), F([NAN, INF, 2]), {}, 0.5, False),
        (F([NAN, 1]), F([1, 1]), {}, INF, False),
        (F([1, 1]), F([NAN, 1]), {}, INF, False),
        (F([INF]), F([NAN]), {}, INF, False),
        (F([1]), F([[1]]), {}, INF, False),
        (np.int32([1]), F([1]), {}, INF, False),
        (F([1]), np.int32([1]), {}, INF, False),
        (np.int32([1]), np.int8([1]), {"quant": Q(1)}, INF, False),
        (np.int8([5]), np.int8([5]), {}, 0, True),
        (np.int8([-128, 1]), np.int8([127, 1]), {}, 255, True),
        (np.int64([2**60]), np.int64([2**60 + 1]), {}, 1, True),
        (np.int8([4]), np.int8([7]), {"quant": Q(0.5)}, 3, True),
        (np.int8([4]), F([4]), {"quant": Q(0.5)}, 4, True),
        (np.int8([4, 4]), F([4, 8]), {"quant": Q([0.5, 2])}, 1, True),
        (F([3]), F([4]), {"quant": Q(0.5)}, 0.25, False),
        (np.array([b"a"], object), np.array([b"a"], object), {}, 0, True),
        (np.array([b"a"], object), np.array([b"b"], object), {}, INF, True),
        (np.array([b"a"], object), F([1]), {}, INF, True),
        (F([1]), np.array([b"a"], object), {}, INF, True),
        (np.array(["a"]), np.array(["b"]), {}, INF, True),
    ],
)
def test_the_gap_between_two_tensors(got, wanted, options, error, in_steps):
    gap = gap_between(got, wanted, **options)
    assert (gap.error, gap.in_steps) == (approx(error), in_steps)
    assert (bool(gap.mismatch), gap.other_shape) == (error == INF, got.shape != wanted.shape)


@pytest.mark.parametrize(
    ("got", "wanted", "cosine", "snr"),
    [
        ([6, 8], [10, 0], 0.6, 0.9691),
        ([11], [10], 1, 20),
        ([0], [2], None, 0),
        ([2], [2], 1, INF),
        ([NAN, 2], [NAN, 2], 1, INF),
    ],
)
def test_cosine_and_snr(got, wanted, cosine, snr):
    gap = gap_between(F(got), F(wanted))
    assert (gap.cosine, gap.snr_db) == approx((cosine, snr), abs=1e-4)


def test_quantized_values_count_as_real_numbers_and_indices_must_not_change():
    got, wanted = np.int8([4, 9]), np.int8([4, 10])
    assert [real_error(got, wanted, Q(0.5)), real_error(got, wanted), real_error(got, got)] == approx([0.1, INF, 0])
    assert real_error(F([9]), F([10]), Q(0.5, 3)) == approx(0.1)
    assert real_error(got, F(wanted), Q(0.5)) == real_error(F(got), wanted, Q(0.5)) == INF
    assert [output_error(got, wanted, rounded=each) for each in (True, False)] == [0.5, INF]
    assert output_error(got, got, rounded=False) == output_error(got[:0], got[:0], rounded=False) == 0
    assert output_error(got[:1], wanted, rounded=True) == INF
    assert output_error(F(got), F(wanted), rounded=True, least_peak=20) == approx(0.05)


def test_the_largest_float_is_infinity_and_no_peak():
    assert widened(np.float16([-65504, 3])).tolist() == [-INF, 3]
    assert [widened(each([4]), Q(0.5)).item() for each in (np.int8, F)] == [2, 4]
    assert [peak(F(each)) for each in ([-3, 2, INF, NAN], [], [0.5])] == [3, 0, 0.5]
    assert [is_all_nan(each) for each in (F([NAN]), F([NAN, 1]), F([]), np.array(["a"]))] == [True, False, False, False]


@pytest.mark.parametrize(
    ("got", "wanted", "options", "loss"),
    [
        ([6, 8], [10, 0], {}, Loss(math.sqrt(0.8), 0.6)),
        ([NAN, 9], [INF, 10], {}, Loss(0.1, 1)),
        ([NAN, 9], [1, 10], {}, Loss(INF, 0)),
        ([1], [1, 1], {}, Loss(INF, 0)),
        ([0], [2], {}, Loss(1, 0)),
        ([3], [0], {"least_rms": 1}, Loss(3, 0)),
        ([1e-7], [0], {}, Loss(0.1, 0.9)),
        ([1] * 4, [0] * 4, {"least_rms": 4}, Loss(0.25, 0.75)),
        ([-9e3, 2], [-1e4, 2], {}, Loss(0, 1)),
        ([[9]], [[10]], {"scores": True}, Loss(0.1, 1)),
        (np.zeros((0, 2)), np.zeros((0, 2)), {"scores": True}, Loss(0, 1)),
        ([[0, 1], [1, 0], [1, 0]], [[1, 0]] * 3, {"scores": True}, Loss((2 / 3) ** 0.5, 2 / 3, (2 / 3) ** 0.5, 3, 1)),
    ],
)
def test_the_loss_of_one_tensor(got, wanted, options, loss):
    assert vars(loss_of(F(got), F(wanted), **options)) == approx(vars(loss))


@pytest.mark.parametrize(("spread", "least", "centred"), [(2, 0, 0.05), (0.2, 0.5, 0.2), (0.2, 5, 0.1)])
def test_the_loss_of_logits_is_also_taken_after_centring(spread, least, centred):
    wanted = np.array([100 + spread * SIGNS, 50 + spread * SIGNS])
    loss = loss_of(wanted + 3 + 0.1 * SIGNS, wanted, scores=True, least_rms=least)
    assert (loss.centred, loss.rows, loss.changed) == (approx(centred), 2, 0)
    few = loss_of(wanted[:, :7] + 3, wanted[:, :7], scores=True)
    assert few.centred == few.error > 0


@pytest.mark.parametrize(
    ("got", "wanted", "error"),
    [
        ([0.5, 0], [0, 0.5], 0),
        ([0.51], [0], 0.51 / 2**0.5),
        ([0], [0.51], 0.51 / 2**0.5),
        ([1], [1, 1], INF),
        ([0.25] * 4, [1] * 4, 0.75),
        ([1] * 4, [0.25] * 4, 0.75),
    ],
)
def test_finds_are_the_places_where_either_side_is_over_one_half(got, wanted, error):
    assert error_of_finds(F(got), F(wanted), has_background=False) == approx(error)


def test_the_commonest_class_is_no_find():
    wanted, got = F([[0, 1], [0, 1], [1, 0]]), F([[0, 0.6], [0, 1], [0.9, 0.1]])
    assert error_of_finds(got, wanted, has_background=True) == approx(0.1 / 2**0.5)


@pytest.mark.parametrize("dtype", OPAQUE)
def test_a_handle_has_no_value_to_compare(dtype):
    gap = gap_between(F([1]), np.zeros(1, dtype))
    assert (gap.error, gap.in_steps) == (0, True)


@pytest.mark.parametrize("options", [{"logits": True}, {"ranked_axis": 0}])
def test_centred_values_count_below_their_mean_as_above_it(options):
    pair = off(100 + np.array([2.0] * 7 + [-14]), 7, -0.8)
    assert deviation(*pair, **options).error == approx(0.7 / 14)


def test_parts_hold_beside_a_mask():
    pair = off([-1e4, 100, 2, 2], 2, 0.2)
    assert deviation(*pair, parts=np.array([0, 0, 0, 1])).error < 0.003
    assert deviation(*pair, parts=np.array([0, 0, 1, 1])).error == approx(0.1)
    assert deviation(*off([-1e4, 100, 2, 2], 2, 0.2), parts=np.array([1, 0, 1, 1])).error == approx(0.1)


def test_each_row_has_its_own_top_choice():
    wanted = np.array([[0, 1, *[0] * 6], [1, 0, *[0] * 6]], float)
    assert deviation(wanted + 0.01, wanted, logits=True).where == ""
