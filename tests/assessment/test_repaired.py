"""The verdict on a repaired file: it is refused if it is worse than the original anywhere."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import reflite
from reflite import deadline
from reflite.assessment.assess import Assessment, Part
from reflite.assessment.budget import STATIC, Budget
from reflite.assessment.trials import Trial
from reflite.errors import UsageError
from reflite.inputs.feed import feeds_for
from reflite.issues import rules
from reflite.model.graph import Signature
from reflite.policy.outputs import OutputError
from reflite.repair import fix as fixing
from reflite.repair.fix import Fixed, fix
from reflite.repair.harm import Duel
from reflite.repair.interface import Changed
from reflite.repair.on_target import on_targets
from reflite.repair.state import State
from reflite.repair.verify import Verification, refused
from reflite.repair.work import Attempt, Work
from reflite.targets.target import Target
from tests.assessment.fakes import (
    CLAIM,
    CPU,
    ERROR,
    GPU16,
    GPU32,
    MODEL,
    NO_MEMORY,
    ONLY_NAN,
    F,
    Fake,
    X,
    case_of,
    finding,
    in_turn,
    running_sum,
)
from tests.assessment.test_trials import LOOKUP, ONES, RANDOM
from tests.assessment.test_verdicts import FAILS, SLOW, UNKNOWN, WRONG, assessment_of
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


ATTEMPT = Attempt("code", "title", "summary", Verification(True, 1, 0))


@pytest.fixture
def fixed(monkeypatch, install):
    """`fix` of OLD, whose one repair gives `new`. `logged` is what a log makes of the original."""

    def fixed(new=None, logged=(), official=None, then=None, model=OLD, **options):
        def repair(work, static):
            if new:
                work.state = work.state.of_model(new)
                work.applied.append(ATTEMPT)
            if then:
                then(work)

        install()
        monkeypatch.setattr(Work, "repair", repair)
        monkeypatch.setattr(fixing, "compared", lambda *_: None)
        monkeypatch.setattr("reflite.assessment.assess.left_in_the_log", lambda case, found, has_log: logged * has_log)
        if official:
            monkeypatch.setattr(fixing, "on_targets", lambda *_, **__: official)
        return fix(model, X, log="Replacing 1 node" if logged else None, **options)

    return fixed


@pytest.mark.parametrize(
    ("new", "logged", "result"),
    [
        (None, [], "right"),
        (NEW, [], "right"),
        (None, [FAILS], "fails"),
        (NEW, [FAILS], "fails"),
        (None, [finding(rules.UNEXPLAINED)], "unknown"),
        (None, [replace(WRONG, claims=(CLAIM,))], "wrong"),
        (NEW, [replace(WRONG, claims=(CLAIM,))], "right"),
        (None, [WRONG], "right"),
    ],
)
def test_a_log_still_counts_unless_a_repair_can_answer_it(fixed, new, logged, result):
    done = fixed(new, logged)
    assert (done.result, done.is_sound, done.model is None) == (result, result == "right", new is None)
    assert bool(done.causes) is bool(done.remaining) is (result != "right")


def test_a_refused_file_is_not_written_and_the_original_gives_the_result(fixed, tmp_path):
    done = fixed(chain([1, 4], node("SUB", 9.0), node("SQRT")), official=refused("no"), output=tmp_path / "out.tflite")
    assert (done.model, done.result, done.is_sound, len(done.rejected)) == (None, "right", False, 1)
    assert not list(tmp_path.iterdir())


def test_the_result_is_that_of_the_file_that_the_user_gets(fixed):
    broken = chain([1, 4], node("SUB", 9.0), node("SQRT"))
    assert [fixed(new, model=broken).result for new in (None, NEW)] == ["wrong", "right"]
    assert fixed(broken, official=ATTEMPT.verification).result == "wrong"


@pytest.mark.parametrize("flaw", ["needs_its_plan", "has_appended_bytecode"])
def test_a_file_with_compiled_code_is_not_rewritten(fixed, monkeypatch, flaw):
    monkeypatch.setattr(fixing, flaw, lambda model: True)
    assert fixed(NEW).model is None


@pytest.mark.parametrize(("logged", "result"), [([], "unknown"), ([FAILS], "fails")])
def test_a_repair_that_there_was_no_time_to_judge_is_not_written(fixed, monkeypatch, logged, result):
    monkeypatch.setattr(State, "result", property(lambda state: result if logged else "right"))
    done = fixed(NEW, logged, then=lambda work: deadline.current().interrupt(), seconds=100)
    assert (done.model, done.result) == (None, result)


def test_opengl_is_guarded_where_it_is_open_and_the_original_works_there():
    def fallbacks(*targets, result="right"):
        assessments = [SimpleNamespace(target=each) for each in targets]
        found = fixing._fallbacks(assessments, lambda target: SimpleNamespace(target=target, result=result))
        return [(each.target.backend, each.target.precision) for each in found]

    gpu = Target(delegate="gpu")
    assert fallbacks(gpu, replace(gpu, precision="mixed"), result="unknown") == [("opengl", None), ("opengl", "fp16")]
    assert fallbacks(gpu, result="wrong") == fallbacks(gpu, result="fails") == []
    assert fallbacks(CPU, GPU16, replace(gpu, backend="opencl"), replace(gpu, device="mali")) == []
    assert fallbacks(gpu, replace(gpu, backend="opengl")) == []


@pytest.mark.parametrize(
    ("result", "more", "status"),
    [
        ("right", {}, 0),
        ("wrong", {}, 1),
        ("unknown", {}, 2),
        ("right", {"rejected": (ATTEMPT,)}, 1),
        ("unknown", {"rejected": (ATTEMPT,)}, 1),
        ("unknown", {"remaining": (SLOW,)}, 1),
    ],
)
def test_the_exit_status_of_fix(cli, monkeypatch, result, more, status):
    reflite.save(OLD, "m.tflite")
    monkeypatch.setattr(fixing, "_finished", lambda *_: replace(Fixed(None, (), (), (), result=result), **more))
    assert cli("fix", "m.tflite", "--output", "out.tflite", "--json").status == status


def test_only_a_sound_original_replaces_the_output_of_an_earlier_run(fixed, tmp_path):
    output = tmp_path / "out.tflite"
    fixed(output=output)
    assert not output.exists()
    fixed(NEW, output=output)
    fixed(logged=[FAILS], output=output)
    assert reflite.load(output).main.nodes[0].op == "MUL"
    fixed(output=output)
    assert reflite.load(output).main.nodes[0].op == "NEG"


@pytest.mark.parametrize(("assume", "finite"), [((), False), ("finite", True)])
def test_the_user_may_vouch_for_finite_inputs(fixed, monkeypatch, assume, finite):
    monkeypatch.setattr(Duel, "harm_on_probes", lambda self, finite: None if finite else "harm")
    assert bool(fixed(NEW, assume=assume).model) is finite


@pytest.mark.parametrize(("static", "result"), [(False, "wrong"), (True, "right")])
def test_static_starts_no_real_runtime(fixed, install, static, result):
    assert fixed(then=lambda work: install(Fake(NEG=2)), static=static).result == result


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [CPU]),
        ({"targets": "micro"}, [Target(micro=True)]),
        ({"targets": ["micro"], "runtime": "builtin"}, [Target(kernels="builtin"), Target(micro=True)]),
    ],
)
def test_the_result_is_for_every_target_that_was_named(fixed, options, expected):
    seen = []
    fixed(then=lambda work: seen.extend(work.state.cases), logged=[FAILS], float_model=NEW, **options)
    assert [(case.target, bool(case.log.text)) for case in seen] == [(each, each is expected[0]) for each in expected]
    assert all(case.float_model for case in seen)


@pytest.mark.parametrize(
    ("found", "options", "outcomes", "tries"),
    [
        (WRONG, {"delegate": "litert-gpu", "targets": "cpu"}, [False, True], [True, False]),
        (FAILS, {"delegate": "litert-gpu"}, [False, False], [True, False]),
        (WRONG, {"delegate": "litert-gpu"}, [True], [True]),
        (SLOW, {"delegate": "litert-gpu"}, [False], [True]),
        (WRONG, {}, [False], [True]),
    ],
)
def test_a_harmful_repair_of_a_useless_file_is_tried_again_without_those_for_speed(
    fixed, monkeypatch, found, options, outcomes, tries
):
    verdicts, seen = iter(outcomes), []
    monkeypatch.setattr("reflite.assessment.assess.CHECKS", [lambda case: [found]])
    monkeypatch.setattr(fixing, "on_targets", lambda *_, **__: Verification(next(verdicts), 1, 0))
    done = fixed(NEW, then=lambda work: seen.append(work.for_speed), **options)
    assert (seen, bool(done.model)) == (tries, outcomes[-1])


@pytest.mark.parametrize(("new", "is_written"), [(NEW, True), (chain([1, 4], node("CAST", dtype=np.int32)), False)])
def test_a_repair_must_keep_the_types_that_were_asked_for(fixed, new, is_written):
    assert bool(fixed(new, official=ATTEMPT.verification, io="float32").model) is is_written
    assert fixed(new, official=ATTEMPT.verification).model


@pytest.mark.parametrize(
    ("passed", "new", "op"), [(True, None, "ABS"), (True, NEW, "MUL"), (False, NEW, None), (False, None, None)]
)
def test_a_new_interface_counts_as_a_repair_and_must_pass_too(fixed, monkeypatch, passed, new, op):
    other, seen = chain([1, 4], node("ABS")), []
    attempt = replace(ATTEMPT, verification=Verification(passed, 1, 0))
    monkeypatch.setattr(fixing, "with_interface", lambda *_: Changed(other, feeds_for(other, X), attempt))
    done = fixed(new, official=ATTEMPT.verification, then=lambda work: seen.append(work.original.model))
    assert (done.model and done.model.main.nodes[0].op, done.is_sound, seen[0] is other) == (op, passed, passed)


def test_the_verdict_of_a_delegate_is_part_of_a_standing():
    states = [State(MODEL, (judged(case=case_of(target=each)),)) for each in (CPU, GPU32)]
    assert [state.standings[0].verdict is None for state in states] == [True, False]


def test_every_signature_is_fed_also_those_that_were_not_asked_for():
    signatures = tuple(Signature(f"s{n}", n, (("x", 0),), (("y", 2),)) for n in range(3))
    model = replace(MODEL, subgraphs=(MODEL.main,) * 3, signatures=signatures)
    first, second, _ = feeds_for(model, X)
    feeds = State(model, (judged(case=replace(case_of(), feed=second)),)).feeds_from(first)
    assert [(feed.entry.name, feed.is_random) for feed in feeds] == [("s0", False), ("s1", False), ("s2", True)]


def test_only_runs_within_their_bound_are_quoted_for_a_file_that_passes():
    state = State(MODEL, (judged(errors=[0.05, 0.2]),))
    (remark,) = on_targets(state, state, lambda: state, keeps_outputs=True, finite=True).remarks
    assert remark.endswith("is within 5%")


def test_outputs_that_cannot_be_compared_are_no_harm(duel):
    """A random model shows only whether it runs."""
    assert not duel(RANDOM, RANDOM).harm_on_samples()


def test_no_probes_are_tried_on_a_file_without_a_usable_run(monkeypatch):
    guarded = case_of(ONLY_NAN, real=False)
    monkeypatch.setattr(Duel, "harm_on_probes", lambda self, **_: "harm" if self.new is guarded else None)
    assert passes(judged(), judged(case=guarded))


def test_missing_values_are_not_tried_where_nothing_can_drop_them(install):
    install(fake := Fake(GPU16))
    case = case_of(chain([1000], node("CAST", dtype=np.int32)), None, GPU16)
    Duel(case, case, True).harm_on_probes(finite=False)
    assert all(np.isfinite(x).all() for (x,) in fake.inputs)


def test_every_sample_is_part_of_the_result(install):
    install()
    assert fix(chain([1, 4], node("SQRT")), samples=[ONES, -ONES]).result == "wrong"


def test_a_state_holds_every_target_signature_and_finding():
    later = replace(FAILS, cause="another")
    each = assessment_of(("table",), ("table", WRONG, replace(SLOW, consequences=(later,))))
    state = State(MODEL, (judged(), each), (judged(), each))
    assert (len(state.cases), len(state.faults), state.causes) == (3, 2, (later, WRONG))
    assert [found.code for _, found in state.findings()] == ["clipping", "dead-node", "build"]
    assert len(state.of_model(MODEL).guarded) == 4
    assert state.loss_from(state)


def test_every_signature_is_run_beside_the_original(monkeypatch):
    last = case_of(real=False)
    monkeypatch.setattr(Duel, "harm_on_probes", lambda self, **_: "harm" if self.new is last else None)
    both = Assessment(MODEL, (*judged().parts, *judged(case=last).parts))
    assert not passes(both, both)


@pytest.mark.parametrize("op", ["SELECT", "SELECT_V2"])
def test_a_selection_alone_can_drop_missing_values(install, op):
    install(fake := Fake(GPU16))
    model = chain([100], lambda b, x: b.op(op, np.zeros(100, bool), x, np.zeros(100, F), dtype=F))
    case = case_of(model, None, GPU16, seed=-1)
    Duel(case, case, True).harm_on_probes(finite=False)
    assert any(np.isnan(x).any() for (x,) in fake.inputs)
