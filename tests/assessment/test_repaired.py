"""The verdict on a repaired file: it is refused if it is worse than the original anywhere."""

from dataclasses import replace

import pytest

from reflite import deadline
from reflite.assessment.assess import Assessment, Part
from reflite.assessment.trials import Trial
from reflite.policy.outputs import OutputError
from reflite.repair.harm import Duel
from reflite.repair.on_target import on_targets
from reflite.repair.state import State
from tests.assessment.fakes import (
    MODEL,
    ONLY_NAN,
    Fake,
    case_of,
)
from tests.assessment.test_verdicts import FAILS, UNKNOWN, WRONG
from tests.assessment.test_weighing import raising
from tests.diagnose.faults import chain, node

OLD, NEW = chain([1, 4], node("NEG")), chain([1, 4], node("MUL", -1.0))
DEFECT = replace(WRONG, defect="made-up")


def judged(*found, errors=(), case=None):
    """An assessment with these findings, and a trial for each error. Their bound is 0.1."""
    case = case or case_of(real=False)
    trials = tuple(Trial(Fake(), worst=OutputError(0, each, 0.1)) for each in errors)
    return Assessment(case.model, (Part(case, found, trials),))


def passes(old, new, finite=False):
    before, after = State(MODEL, (judged(),), (old,)), State(MODEL, (judged(),), (new,))
    return on_targets(before, after, lambda: before, keeps_outputs=True, finite=finite).passed


@pytest.mark.parametrize(
    ("old", "new", "is_accepted"),
    [
        (judged(), judged(UNKNOWN), True),
        (judged(), judged(WRONG), False),
        (judged(), judged(FAILS), False),
        (judged(FAILS), judged(FAILS), True),
        (judged(WRONG), judged(FAILS), False),
        (judged(UNKNOWN), judged(FAILS), False),
        (judged(FAILS), judged(WRONG, errors=[0.05]), True),
        (judged(FAILS), judged(WRONG, errors=[0.05, 0.2]), False),
        (judged(FAILS), judged(WRONG, replace(DEFECT, cause="another")), False),
        (judged(WRONG, errors=[0, 0.25]), judged(WRONG, errors=[0.375]), True),
        (judged(WRONG, errors=[0.25]), judged(WRONG, errors=[0, 0.38]), False),
        (judged(WRONG), judged(WRONG, errors=[0.38]), True),
        (judged(WRONG, errors=[0.01]), judged(WRONG, errors=[0.05]), True),
        (judged(WRONG, errors=[0.01]), judged(DEFECT), True),
    ],
)
def test_which_verdicts_are_worse(old, new, is_accepted):
    assert passes(old, new) is is_accepted


@pytest.mark.parametrize(
    ("old", "new", "harm", "is_accepted"),
    [
        ([WRONG], [WRONG], "samples", False),
        ([WRONG], [], "samples", True),
        ([WRONG], [], "probes", False),
        ([FAILS], [], "probes", True),
        ([FAILS], [FAILS], "probes", True),
    ],
)
def test_where_the_two_files_are_run_side_by_side(monkeypatch, old, new, harm, is_accepted):
    guarded = case_of(real=False)
    monkeypatch.setattr(Duel, f"harm_on_{harm}", lambda self, **_: "harm" if self.new is guarded else None)
    assert passes(judged(*old), judged(*new, case=guarded)) is is_accepted


def test_a_file_that_there_was_no_time_to_compare_is_refused(monkeypatch):
    monkeypatch.setattr(Duel, "harm_on_probes", lambda *_, **__: raising(deadline.OutOfTime())())
    assert not passes(judged(), judged())


def test_only_runs_within_their_bound_are_quoted_for_a_file_that_passes():
    state = State(MODEL, (judged(errors=[0.05, 0.2]),))
    (remark,) = on_targets(state, state, lambda: state, keeps_outputs=True, finite=True).remarks
    assert remark.endswith("is within 5%")


def test_no_probes_are_tried_on_a_file_without_a_usable_run(monkeypatch):
    guarded = case_of(ONLY_NAN, real=False)
    monkeypatch.setattr(Duel, "harm_on_probes", lambda self, **_: "harm" if self.new is guarded else None)
    assert passes(judged(), judged(case=guarded))


def test_every_signature_is_run_beside_the_original(monkeypatch):
    last = case_of(real=False)
    monkeypatch.setattr(Duel, "harm_on_probes", lambda self, **_: "harm" if self.new is last else None)
    both = Assessment(MODEL, (*judged().parts, *judged(case=last).parts))
    assert not passes(both, both)
