"""When a quantized model is still the model that it was made from."""

import numpy as np
import pytest
from pytest import approx

from reflite.measure.quality import Loss
from reflite.policy.outputs import Policy, Reading
from reflite.policy.quality import Quality, SampleLoss, is_rounding_noise, repair_bound, sample_loss
from tests.diagnose.faults import node
from tests.policy.test_origins import ABS, QUANTIZE, at_the_end, dense, twice
from tests.support import Q

F = np.float32


def sample(error=0.0, deviation=0.0, **more):
    """Its first output is flawless."""
    return SampleLoss("sample", {0: Loss(0, 1), 1: Loss(error, 1 - error, **more)}, deviation)


@pytest.mark.parametrize(("figure", "bound"), [("error", 0.2), ("centred", 0.3), ("missed", 0.5)])
@pytest.mark.parametrize(("count", "doubt"), [(1, 1.5), (10, 1.05)])
def test_each_bound_is_wider_for_few_samples(figure, bound, count, doubt):
    qualities = [Quality([sample(**{figure: share * doubt * bound})] * count) for share in (0.99, 1.01)]
    assert [each.is_kept for each in qualities] == [True, False]
    assert sample(**{figure: bound}).error == approx(0.2)


@pytest.mark.parametrize(("figure", "bound"), [("error", 0.2), ("centred", 0.3), ("missed", 0.5)])
def test_samples_add_up_by_their_squares(figure, bound):
    qualities = [Quality([sample()] * 3 + [sample(**{figure: times * bound})]) for times in (2.24, 2.26)]
    assert [each.is_kept for each in qualities] == [True, False]
    assert qualities[0].worst is qualities[0].samples[3]


@pytest.mark.parametrize(
    ("centred", "rows", "changed", "is_kept"),
    [(0.11, 500, 86, True), (0.11, 500, 87, False), (0.1, 500, 500, True), (0.11, 5, 4, True), (0.11, 5, 5, False)],
)
def test_changed_choices_count_beyond_chance_and_beyond_near_ties(centred, rows, changed, is_kept):
    """Of 1,000 rows, 150 may change, and two standard deviations are 22.6 more. Eight may always change."""
    assert Quality([sample(centred=centred, rows=rows, changed=changed)] * 2).is_kept is is_kept


def test_a_tolerance_replaces_the_bounds_and_holds_for_each_sample():
    samples = [sample(0.9), sample(deviation=0.25)]
    assert [Quality(samples, each).is_kept for each in (0.25, 0.24, 0)] == [True, False, False]
    assert [Quality(samples, each).has_room(counts_weights=False) for each in (0.25, 0.24)] == [True, False]
    assert (samples[1].error, samples[0].cosine) == approx((0.25, 0.1))
    assert [repair_bound(each) for each in (None, 0)] == [0.3, 0]


@pytest.mark.parametrize(("counts_weights", "bound"), [(True, 0.1), (False, 0.05)])
def test_a_repair_needs_room_on_its_worst_sample(counts_weights, bound):
    qualities = [Quality([sample(), sample(error)]) for error in (bound, 1.01 * bound)]
    assert [each.has_room(counts_weights=counts_weights) for each in qualities] == [True, False]


def test_rounding_noise_lies_more_than_20_db_down():
    assert [is_rounding_noise(each) for each in (None, 20, 20.1)] == [False, False, True]


def loss(layers, got, wanted, shape=(1, 4)):
    plan, output = at_the_end(*layers, shape=shape)
    return sample_loss("", plan, {output: F(got)}, {output: F(wanted)}, Policy()).losses[output]


@pytest.mark.parametrize(
    ("layers", "count", "scale"),
    [
        ([node("LOGISTIC")], 4, 0.5),
        ([node("SOFTMAX")], 16, 0.25),
        ([QUANTIZE], 7, 30),
        ([QUANTIZE], 8, 2.5),
        ([dense()], 7, 1),
        ([dense()], 8, 0.01),
        ([ABS], 7, 0.01),
    ],
)
def test_the_least_scale_of_each_kind_of_output(layers, count, scale):
    assert loss(layers, [[0.02] * count], [[0.01] * count]).error == approx(0.01 / scale)


def test_only_logits_and_softmax_have_top_choices():
    rows = [loss([layer], [[0, 1]], [[1, 0]]).rows for layer in (dense(), node("SOFTMAX"), node("LOGISTIC"), ABS)]
    assert rows == [1, 1, 0, 0]
    assert [loss([dense()], np.ones(shape), np.ones(shape)).rows for shape in ([1, 1, 2], [1, 1, 1, 2])] == [1, 0]


def test_only_a_softmax_has_a_background():
    missed = [loss([node(op)], [[0, 0]], [[1, 0]]).missed for op in ("LOGISTIC", "SOFTMAX")]
    assert missed == approx([0.5**0.5, 0])
    assert loss([node("LOGISTIC")], 0.5, 0.5).error == loss([node("LOGISTIC")], [], []).error == 0


@pytest.mark.parametrize(
    ("wanted", "missed"),
    [([9, 9, 1, 0], 0.5**0.5), ([1, 0, 0, 0], 0.5**0.5), ([9, 9, 1.1, 0], 0), ([9, 9, 1, -0.1], 0), ([1], 0)],
)
def test_a_joined_part_within_zero_and_one_is_read_as_scores(wanted, missed):
    assert loss([twice("CONCATENATION", 0)], np.zeros(len(wanted)), wanted, shape=[2]).missed == approx(missed)


def test_a_tolerance_bounds_the_worst_output_without_free_steps():
    plan, output = at_the_end(QUANTIZE)
    got, wanted = {0: F([4]), output: F([3])}, {0: F([4]), output: F([4])}
    assert [sample_loss("", plan, got, wanted, Policy(each)).deviation for each in (None, 0.1)] == [0, 0.25]


def test_each_part_is_held_against_its_own_values():
    layers = [twice("CONCATENATION", 0), twice("CONCATENATION", 0)]
    assert loss(layers, [9, 9, 9, 0], [9, 9, 9, 1], shape=[1]).missed == approx(0.5**0.5)
    assert loss(layers, [0, 9, 9, 1], [9, 9, 9, 1], shape=[1]).missed == 0


def test_the_coarsest_channel_gives_the_step():
    plan, output = at_the_end(shape=[8, 2], dtype=np.int8, quant=Q([0.1, 0.5], axis=1))
    zeros = np.zeros((8, 2), F)
    assert sample_loss("", plan, {output: zeros + 1}, {output: zeros}, Policy()).error == approx(1 / 2.5)
    (error,) = Policy().judge(plan, {output: zeros + 6}, {output: zeros}, Reading())
    assert error.error == approx(0.05, rel=0.001)


def test_a_model_with_nothing_to_compare_has_lost_nothing():
    nothing = sample_loss("", at_the_end()[0], {}, {}, Policy(0.1))
    assert (nothing.error, nothing.cosine) == (0, 1)


def test_every_output_and_every_part_counts():
    plan, output = at_the_end(ABS)
    got, wanted = {0: F([4]), output: F([3])}, {0: F([4]), output: F([4])}
    assert sample_loss("", plan, got, wanted, Policy()).error == 0.25
    assert loss([twice("CONCATENATION", 0)], [1, 0], [1, 1], shape=[1]).missed == approx(0.5**0.5)
