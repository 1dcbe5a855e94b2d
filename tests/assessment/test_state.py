"""A file's standing on all its targets, and what counts as a gain or a loss."""

from dataclasses import replace

import pytest

from reflite.assessment.budget import STATIC, Budget
from reflite.inputs.feed import feeds_for
from reflite.model.graph import Signature
from reflite.repair.state import State
from tests.assessment.fakes import (
    CPU,
    GPU32,
    MODEL,
    X,
    case_of,
)
from tests.assessment.test_repaired import NEW, OLD, judged
from tests.assessment.test_verdicts import FAILS, SLOW, UNKNOWN, WRONG, assessment_of


def test_the_worst_target_gives_the_result_and_a_fallback_does_not():
    assessments = assessment_of(("table", SLOW.as_latent(""))), assessment_of(("emulated", WRONG))
    state = State(MODEL, assessments, (assessment_of(("measured", FAILS)),))
    assert (state.result, state.basis, state.causes, state.faults) == ("wrong", "emulated", (WRONG,), (WRONG,))


@pytest.mark.parametrize(("found", "is_a_loss"), [(UNKNOWN, False), (WRONG, True), (FAILS, True)])
def test_a_broken_fallback_is_a_loss(found, is_a_loss):
    before = State(MODEL, (judged(),), (judged(),))
    assert bool(replace(before, fallbacks=(judged(found),)).loss_from(before)) is is_a_loss


def test_a_gain_on_one_target_is_a_gain_and_a_loss_on_one_is_a_loss(declare):
    declare("wrong", op="NEG")
    before, after = (State(MODEL, (judged(case=case_of(NEW)), judged(case=case_of(each)))) for each in (OLD, NEW))
    assert (after.is_gain_on(before), after.loss_from(before)) == (True, None)
    assert (before.is_gain_on(after), bool(before.loss_from(after))) == (False, True)


def test_a_state_is_assessed_again_only_for_another_budget_or_file():
    state = State(MODEL, (judged(WRONG),), (judged(WRONG),))
    assert state.after_runs(Budget(real_runtimes=False)) is state
    for again in state.after_runs(STATIC), state.of_model(MODEL):
        assert ([each.result for each in again.guarded], again.is_static, state.is_static) == (
            ["unknown"] * 2,
            True,
            False,
        )


def test_the_verdict_of_a_delegate_is_part_of_a_standing():
    states = [State(MODEL, (judged(case=case_of(target=each)),)) for each in (CPU, GPU32)]
    assert [state.standings[0].verdict is None for state in states] == [True, False]


def test_every_signature_is_fed_also_those_that_were_not_asked_for():
    signatures = tuple(Signature(f"s{n}", n, (("x", 0),), (("y", 2),)) for n in range(3))
    model = replace(MODEL, subgraphs=(MODEL.main,) * 3, signatures=signatures)
    first, second, _ = feeds_for(model, X)
    feeds = State(model, (judged(case=replace(case_of(), feed=second)),)).feeds_from(first)
    assert [(feed.entry.name, feed.is_random) for feed in feeds] == [("s0", False), ("s1", False), ("s2", True)]


def test_a_state_holds_every_target_signature_and_finding():
    later = replace(FAILS, cause="another")
    each = assessment_of(("table",), ("table", WRONG, replace(SLOW, consequences=(later,))))
    state = State(MODEL, (judged(), each), (judged(), each))
    assert (len(state.cases), len(state.faults), state.causes) == (3, 2, (later, WRONG))
    assert [found.code for _, found in state.findings()] == ["clipping", "dead-node", "build"]
    assert len(state.of_model(MODEL).guarded) == 4
    assert state.loss_from(state)
