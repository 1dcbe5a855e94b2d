"""The original and the repaired file run side by side: which differences count as harm."""

from dataclasses import replace

import numpy as np
import pytest

from reflite.assessment.budget import Budget
from reflite.errors import UsageError
from reflite.repair.harm import Duel
from reflite.targets.target import Target
from tests.assessment.fakes import (
    ERROR,
    GPU16,
    GPU32,
    NO_MEMORY,
    F,
    Fake,
    X,
    case_of,
    in_turn,
    running_sum,
)
from tests.assessment.test_repaired import NEW, OLD, judged, passes
from tests.assessment.test_trials import LOOKUP, ONES, RANDOM
from tests.assessment.test_weighing import raising
from tests.diagnose.faults import chain, node


@pytest.fixture
def duel(install):
    """The original negates with NEG, and the repaired file with MUL. The bound is 4%."""

    def duel(old=OLD, new=NEW, keeps_outputs=True, case=None, **spoiled):
        install(Fake(GPU16, **spoiled))
        return Duel(*(case_of(each, target=GPU16, **(case or {})) for each in (old, new)), keeps_outputs)

    return duel


@pytest.mark.parametrize(
    ("old", "new", "is_harm"),
    [
        (1, 1.039, False),
        (1.039, 1.041, True),
        (1.1, 1.149, False),
        (1.1, 1.151, True),
        (1.1, ERROR, True),
        (ERROR, 2, False),
        (1, NO_MEMORY, False),
        (1, raising(UsageError("No.")), False),
        (raising(UsageError("No.")), 2, False),
    ],
)
def test_a_sample_is_harmed_if_it_leaves_its_bound_or_grows_by_half(duel, old, new, is_harm):
    assert bool(duel(NEG=old, MUL=new).harm_on_samples()) is is_harm


def test_each_sample_is_compared_with_itself(duel):
    harm = duel(case={"samples": [X, X]}, NEG=in_turn(3, 1), MUL=in_turn(2, 1.1)).harm_on_samples()
    assert harm.startswith("for sample 1 ")


def test_each_variant_is_compared(install):
    install(Fake(GPU32), Fake(GPU16, MUL=2))
    cases = [case_of(each, target=Target(delegate="litert-gpu")) for each in (OLD, NEW)]
    assert Duel(*cases, True).harm_on_samples()
    assert not Duel(*(replace(each, budget=Budget(real_runtimes=False)) for each in cases), True).harm_on_samples()


def test_the_original_is_the_truth_unless_the_repair_means_to_change_the_outputs(duel):
    doubled = chain([1, 4], node("MUL", 2.0))
    assert [bool(duel(new=doubled, keeps_outputs=each).harm_on_samples()) for each in (True, False)] == [True, False]
    assert duel(new=doubled, keeps_outputs=False, MUL=1.1).harm_on_samples()


def test_a_call_that_the_original_cannot_answer_says_nothing(duel):
    two = (
        chain([1, 4], lambda b, x: [b.op("NEG", x), b.op("SQRT", x)]),
        chain([1, 4], lambda b, x: [b.op("ABS", x), b.op("SQRT", x)]),
    )
    assert not duel(*two).harm_on_samples()
    other = chain([1], lambda b, x: b.op("GATHER", F([1, 9]), x), dtype=np.int32)
    assert "sample 1" in duel(LOOKUP, other, case={"samples": [np.int32([5]), np.int32([1])]}).harm_on_samples()


def test_samples_are_consecutive_calls(duel):
    assert not duel(running_sum(node("NEG")), running_sum(node("MUL", -1.0)), MUL=1.03).harm_on_samples()
    assert duel(running_sum(node("NEG")), running_sum(node("MUL", -1.0)), MUL=in_turn(1, 1.05)).harm_on_samples()


def at_gain(gain, factor, first):
    """Spoils a result only on the probe that is this many times the first input."""
    return lambda value: value * factor if np.allclose(value, -gain * first, atol=0) else value


@pytest.mark.parametrize(
    ("inputs", "gain", "harmless", "harmful"),
    [
        (X, 8, 1.119, 1.121),
        (X, 1 / 8, 1.119, 1.121),
        (None, 8, 1.119, 1.121),
        (X, 128, 9, None),
        (None, 128, 1.79, 1.81),
        (None, 1 / 128, 1.79, 1.81),
    ],
)
def test_louder_and_quieter_inputs_get_slack(duel, inputs, gain, harmless, harmful):
    def harm(factor):
        (first,) = case_of(OLD, inputs).feed.arrays()
        return duel(case={"inputs": inputs}, MUL=at_gain(gain, factor, first)).harm_on_probes(finite=True)

    assert not harm(harmless)
    assert harmful is None or ("times larger" if gain > 1 else "times smaller") in harm(harmful)


def test_an_error_on_a_probe_must_triple(duel):
    assert [bool(duel(NEG=1.1, MUL=each).harm_on_probes(finite=True)) for each in (1.29, 1.31)] == [False, True]


@pytest.mark.parametrize(("at_zero", "is_harm"), [(0.79, False), (0.81, True)])
def test_silence_is_tried(duel, at_zero, is_harm):
    old, new = chain([1, 4], node("NEG"), node("EXP")), chain([1, 4], node("MUL", -1.0), node("EXP"))
    harm = duel(old, new, MUL=lambda value: value if value.any() else value + np.log1p(at_zero))
    assert bool(harm.harm_on_probes(finite=True)) is is_harm


def test_masks_and_integers_are_not_scaled(duel):
    assert not duel(case={"inputs": F([[0, 1, 1, 0]])}, MUL=ERROR).harm_on_probes(finite=False)
    assert duel(case={"inputs": F([[0, 1, 2, 0]])}, MUL=ERROR).harm_on_probes(finite=False)


def test_probes_change_only_the_signals_and_go_far_if_one_of_them_is_generated(install):
    def model(b, x):
        return [b.op("LESS", x, b.input("y", [1, 4]), dtype=bool), b.op("ABS", b.input("mask", [1, 4]))]

    install(fake := Fake(GPU16))
    case = case_of(chain([1, 4], model), {"x": X, "mask": ONES}, GPU16)
    assert not Duel(case, case, True).harm_on_probes(finite=False)
    assert all(np.array_equal(mask, ONES) for _, _, mask in fake.inputs)
    assert ([x[0, 0] for x, _, _ in fake.inputs[:5]], len(fake.inputs)) == ([8, 1 / 8, 128, 1 / 128, 0], 7)


def test_without_the_real_runtime_the_emulator_compares(install):
    install()
    assert Duel(case_of(OLD, target=GPU32), case_of(chain([1, 4], node("ABS")), target=GPU32), True).harm_on_samples()


@pytest.mark.parametrize("is_missing", [np.isnan, np.isinf])
def test_missing_values_are_tried_where_the_model_can_drop_them(duel, is_missing):
    def dropping(b, x):
        return b.op("SELECT_V2", b.op("LESS", x, 1e9, dtype=bool), x, 0.0, dtype=F)

    shares = []

    def failing(value):
        shares.append(is_missing(value).mean())
        return ERROR if shares[-1] else value

    old, new = chain([1000], dropping), chain([1000], node("RESHAPE", [1000]), dropping)
    both = duel(old, new, case={"inputs": None}, RESHAPE=failing)
    assert [bool(both.harm_on_probes(finite=each)) for each in (True, False)] == [False, True]
    assert max(shares) == pytest.approx(0.1, abs=0.03)
    assert not duel(
        chain([1000], node("NEG"), node("NEG")),
        chain([1000], node("RESHAPE", [1000])),
        case={"inputs": None},
        RESHAPE=failing,
    ).harm_on_probes(finite=False)
    assert passes(judged(case=both.old), judged(case=both.new), finite=True)


def test_outputs_that_cannot_be_compared_are_no_harm(duel):
    """A random model shows only whether it runs."""
    assert not duel(RANDOM, RANDOM).harm_on_samples()


def test_missing_values_are_not_tried_where_nothing_can_drop_them(install):
    install(fake := Fake(GPU16))
    case = case_of(chain([1000], node("CAST", dtype=np.int32)), None, GPU16)
    Duel(case, case, True).harm_on_probes(finite=False)
    assert all(np.isfinite(x).all() for (x,) in fake.inputs)


@pytest.mark.parametrize("op", ["SELECT", "SELECT_V2"])
def test_a_selection_alone_can_drop_missing_values(install, op):
    install(fake := Fake(GPU16))
    model = chain([100], lambda b, x: b.op(op, np.zeros(100, bool), x, np.zeros(100, F), dtype=F))
    case = case_of(model, None, GPU16, seed=-1)
    Duel(case, case, True).harm_on_probes(finite=False)
    assert any(np.isnan(x).any() for (x,) in fake.inputs)
