"""The bounds for one node, for a rewrite and for a replay, as docs/tolerances.md states them."""

import numpy as np
import pytest
from pytest import approx

from reflite.errors import UsageError
from reflite.measure.gap import Gap
from reflite.policy import sizes
from reflite.policy.nodes import Tolerance, is_a_sum, is_unseeded, operand_size
from reflite.policy.outputs import Policy
from reflite.policy.replays import is_clearly_nearer, replay_bounds
from reflite.runtime.program import Program
from reflite.runtime.site import Site
from tests.diagnose.faults import chain, node
from tests.policy.test_origins import called
from tests.support import Const, Fed, Q, one_op

F = np.float32
X, WEIGHTS = F([[1, -2]]), Const(np.int8([[10, 4]]), Q(0.5))
EXACT, REORDERED, HALF = map(Tolerance, ("exact", "reordered", "half"))


def site(op, *operands, **options):
    """Its result has the type of its first operand."""
    return Site(Program(one_op(op, *operands, shape=[1], **options)[0]).plan(), 0)


ABS, TANH, SUM = site("ABS", Fed(X)), site("TANH", Fed(X)), site("SUM", Fed(X), 1)
HYBRID = site("FULLY_CONNECTED", Fed(X), WEIGHTS, None)
INT8, INT16 = (site("ABS", Fed(dtype([1]), Q(0.5))) for dtype in (np.int8, np.int16))
INDICES, FLOAT16 = site("ABS", Fed(np.int32([1]))), site("TANH", Fed(np.float16([1])))
CALL = Site(Program(chain([2, 4], called(node("ABS")))).plan(), 0)


@pytest.mark.parametrize(
    ("at", "in_steps", "allowed"),
    [
        (ABS, False, [1e-4, 1e-4, 0.02]),
        (HYBRID, False, [0.02] * 3),
        (FLOAT16, False, [0.02] * 3),
        (CALL, False, [1e-4, 0.02, 0.02]),
        (site("DEQUANTIZE", WEIGHTS, dtype=F), False, [1e-4, 1e-4, 0.02]),
        (site("ADD", Fed(X), Const(X, Q(0.5))), False, [1e-4, 1e-4, 0.02]),
        (SUM, False, [1e-4, 1e-4, 0.02]),
        (INT8, False, [1e-4, 1e-4, 0.02]),
        (INT8, True, [0, 1, 5]),
        (INT16, True, [0, 256, 1310]),
        (INDICES, True, [0, 0, 0]),
    ],
)
def test_the_own_error_of_a_node(at, in_steps, allowed):
    gap = Gap(0, in_steps)
    assert [each.allowed(at.graph, 0, gap) for each in (EXACT, REORDERED, HALF)] == allowed
    assert Tolerance("half", share=0.5, steps=7).allowed(at.graph, 0, gap) == (7 if in_steps else 0.5)


def test_a_whole_model_between_two_runs():
    tolerances = EXACT, REORDERED, HALF, Tolerance("half", 0.5, 7)
    assert [each.end_to_end(Gap(0)) for each in tolerances] == [1e-3, 1e-3, 0.02, 0.5]
    assert [each.end_to_end(Gap(0, True)) for each in tolerances] == [0, 2, 2, 7]


def test_the_coarser_side_sets_the_tolerance():
    assert Tolerance.between("reordered", "exact") == REORDERED
    assert Tolerance.between("reordered", "half", share=1, steps=2) == Tolerance("half", 1, 2)
    for name in "share", "steps":
        with pytest.raises(UsageError):
            Tolerance("exact", **{name: np.nan})


def test_only_a_random_op_without_a_seed_may_give_anything():
    sites = [site("RANDOM_UNIFORM", [1], dtype=F, **seeds) for seeds in ({}, {"seed": 1}, {"seed2": 1})]
    assert [is_unseeded(each.node) for each in (*sites, ABS)] == [True, False, False, False]
    assert EXACT.allowed(sites[0].graph, 0, Gap(0)) > 1e300
    assert [is_a_sum(op) for op in ("CONV_2D", "TANH")] == [True, False]


@pytest.mark.parametrize(
    ("tolerance", "at", "allowed"),
    [
        (EXACT, TANH, 2e-6 * 2 + 1e-6),
        (EXACT, site("MUL", Fed(np.complex64([1])), np.complex64([1])), 2e-6 * 2 + 1e-6),
        (EXACT, SUM, 1e-5 * 3),
        (EXACT, HYBRID, 1e-5 * 3),
        (EXACT, site("RNN", Fed(X), X), 1e-4 * 3),
        (EXACT, site("RNN", Fed(X), WEIGHTS), 0.03 * 3),
        (EXACT, FLOAT16, (4 * 2 + 1) / 1024),
        (REORDERED, FLOAT16, (4 * 2 + 4) / 1024 + 1e-4 * 3),
        (REORDERED, ABS, 1e-4 * (2 + 3) + 1e-5),
        (REORDERED, HYBRID, 0.02 * (2 + 3) + 1e-3),
        (HALF, ABS, 0.02 * (2 + 3) + 1e-3),
    ],
)
def test_a_value_of_two_with_terms_of_three(tolerance, at, allowed):
    def outlier(by):
        return tolerance.outlier(at, np.array([0, -2 - by]), np.array([0, -2.0]), [F([-3]), None, np.int32([99])])

    assert outlier(0.999 * allowed) is None
    assert "at [1]" in outlier(1.001 * allowed)


LARGEST = np.finfo(F).max


@pytest.mark.parametrize(
    ("tolerance", "at", "got", "wanted", "agrees"),
    [
        (EXACT, site("MUL", Fed(X), X), F([1 + 1e-7]), F([1]), False),
        (EXACT, site("ABS", Fed(np.float16([1]))), np.float16([1.001]), np.float16([1]), False),
        (EXACT, ABS, F([np.nan, np.inf]), F([np.nan, np.inf]), True),
        (HALF, ABS, F([np.nan]), F([1]), False),
        (HALF, ABS, F([1]), F([np.nan]), False),
        (HALF, ABS, F([1]), F([np.inf]), False),
        (EXACT, ABS, F([LARGEST]), F([np.inf]), False),
        (REORDERED, ABS, F([LARGEST]), F([np.inf]), True),
        (REORDERED, ABS, F([LARGEST * F(0.99999)]), F([LARGEST]), True),
        (HALF, ABS, F([1]), F([[1]]), False),
        (HALF, ABS, F([1]), np.float64([1]), False),
        (EXACT, INT8, np.int8([1]), np.int8([0]), False),
        (REORDERED, INT8, np.int8([1]), np.int8([0]), True),
        (REORDERED, INT8, np.int8([0]), np.int8([2]), False),
        (REORDERED, INT8, np.int8([5]), np.int8([6]), True),
        (EXACT, site("NEG", Fed(np.complex64([1]))), F([1 + 1e-7]), F([1]), False),
        (HALF, INDICES, np.int32([1]), np.int32([0]), False),
        (HALF, INT8, np.array([True]), np.array([False]), False),
        (EXACT, ABS, np.uint8([2]).view(bool), np.array([True]), False),
        (EXACT, ABS, np.array([True]), np.array([True]), True),
    ],
)
def test_special_values_of_one_node(tolerance, at, got, wanted, agrees):
    assert (tolerance.outlier(at, got, wanted, []) is None) is agrees


def test_a_sum_counts_as_at_least_a_tenth_of_its_terms():
    assert operand_size(HYBRID, [X, WEIGHTS.value, None]) == approx(0.1 * 2 * 5)
    assert operand_size(site("TRANSPOSE_CONV", [9], 3 * X, Fed(X)), [np.int32([9]), 3 * X, X]) == approx(0.1 * 6 * 2)
    assert operand_size(site("SUB", Fed(X), X), [X, 3 * X]) == approx(0.6)
    assert operand_size(HYBRID, [X, None, None]) == approx(0.2)
    assert operand_size(SUM, [X, np.int32(9)]) == approx(0.2)
    assert operand_size(ABS, [X]) == operand_size(SUM, [None, np.int32(9)]) == 0


@pytest.mark.parametrize(
    ("exceeds", "bound"),
    [(sizes.is_more_than_reordering, 1e-4), (sizes.is_more_than_float16, 0.02), (sizes.is_damage, 0.1)],
)
def test_what_an_error_of_some_size_means(exceeds, bound):
    assert [exceeds(bound), exceeds(1.01 * bound)] == [False, True]


def test_the_bounds_of_experiments_and_rewrites():
    assert [sizes.are_too_few_levels(each) for each in (7.9, 8)] == [True, False]
    assert [sizes.quantization_bound(each) for each in (None, 0, 0.5)] == [0.1, 0, 0.5]
    assert [sizes.node_bound(), sizes.node_bound(coarse=True), sizes.reordering_of(2)] == [1e-4, 0.02, 2e-5]
    bounds = [sizes.rewrite_bound(exact=exact, rounded=rounded) for rounded in (False, True) for exact in (True, False)]
    assert bounds == [1e-5, 1e-4, 0.05, 0.05]


def test_the_bounds_of_a_replay():
    assert (plain := replay_bounds(Policy(), rounded=False)) == approx((0.002, 0.002, 3e-5, 1e-5, 0.04))
    assert replay_bounds(Policy(), rounded=True) == approx((0.05, 0.02, 3 / 255, 1 / 255, 0.05))
    assert replay_bounds(Policy(0.3), rounded=False)[:2] == (0.3, 0.3)
    assert [plain.near(spread) for spread in (0, 0.12, 1)] == [0.04, 0.06, 0.1]
    assert [is_clearly_nearer(1, other) for other in (3, 3.01)] == [False, True]
