"""How runs are weighed against the tables: what a run refutes, what it confirms, and what stays unknown."""

from dataclasses import replace

import numpy as np
import pytest

from reflite import limits
from reflite.assessment import runs
from reflite.assessment.case import Case
from reflite.assessment.runs import run_on_target
from reflite.deadline import OutOfTime
from reflite.errors import UsageError
from reflite.issues import rules
from reflite.issues.effect import result_of
from reflite.targets.stack import Compiled, Stack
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
from tests.assessment.test_trials import LOOKUP, ONES, RANDOM, ROOT
from tests.diagnose.faults import chain, node

GPU = Target(delegate="litert-gpu")
REFUSED, MISCOMPUTED = finding(rules.REFUSED_NODE), finding(rules.GPU_MISCOMPUTE, at=0, defect="of-a-gpu")
TABLED = finding(rules.OFFICIAL_BUG, at=0, own_effect="wrong", defect="made-up")
PARTLY_ON_CPU = chain([1, 4], node("ABS"), node("NEG"), node("LOG_SOFTMAX"))
OVERFLOWING = chain([1, 4, 4, 4], node("SUM", [1, 2, 3], keep_dims=True)), np.full((1, 4, 4, 4), 1030, F)


def verdict(case, *found):
    after = run_on_target(case, list(found))
    return result_of(each.effect for each in after.findings), after.basis


def raising(error):
    def fail(*_):
        raise error

    return fail


@pytest.mark.parametrize(
    ("found", "expected"),
    [
        (REFUSED, ("right", "measured")),
        (finding(rules.REFUSED_NODE, "error"), ("right", "measured")),
        (finding(rules.OP_VERSION), ("right", "measured")),
        (replace(REFUSED, claims=(CLAIM,)), ("fails", "table")),
        (finding(rules.FROZEN_SHAPE), ("fails", "table")),
        (finding(rules.BUILD), ("fails", "table")),
        (finding(rules.BAD_VALUE), ("fails", "table")),
        (finding(rules.BAD_VALUE, evidence="replayed"), ("fails", "measured")),
        (finding(rules.CLIPPING), ("wrong", "table")),
        (finding(rules.NOT_ANALYZED), ("unknown", "measured")),
        (TABLED, ("right", "measured")),
        (finding(rules.GPU_VALUES), ("right", "measured")),
        (replace(TABLED, claims=(CLAIM,)), ("wrong", "table")),
        (replace(TABLED, defect="copied"), ("wrong", "table")),
        (replace(REFUSED, defect="crashing"), ("fails", "table")),
        (replace(REFUSED, defect="refusing"), ("right", "measured")),
    ],
)
def test_what_a_flawless_run_refutes(install, declare, found, expected):
    declare("wrong")
    declare("wrong", "copied", definition=print)
    declare("crash", "crashing")
    declare("error", "refusing")
    install(Fake())
    assert verdict(case_of(), found) == expected


@pytest.mark.parametrize("case", [{"inputs": None}, {"model": RANDOM}])
def test_random_values_do_not_refute_a_defect(install, case):
    install(Fake())
    assert verdict(case_of(**case), TABLED) == ("wrong", "table")


def test_rounding_that_adds_up_is_right_but_refutes_no_defect(install):
    install(Fake(ABS=1.0015, NEG=1.0015))
    assert [verdict(case_of(), *found) for found in ([], [TABLED])] == [("right", "measured"), ("wrong", "table")]


def test_a_run_that_ends_says_nothing_of_outputs_that_reflite_cannot_compute(install):
    install(Fake())
    after = run_on_target(case_of(ONLY_NAN), [REFUSED, TABLED])
    assert [(each.effect, each.severity) for each in after.findings] == [("unknown", "warning"), ("wrong", "warning")]
    (doubt,) = run_on_target(case_of(ONLY_NAN), [replace(REFUSED, severity="error")]).findings
    assert doubt.severity == "warning"
    assert verdict(case_of(ONLY_NAN)) == ("unknown", "table")


@pytest.mark.parametrize(
    ("found", "is_searched"),
    [
        (finding(rules.OP_VERSION), False),
        (finding(rules.REFUSED_NODE, "error"), False),
        (REFUSED, True),
        (finding(rules.CLIPPING, "error"), True),
    ],
)
def test_one_failing_call_confirms_a_certain_failure(install, found, is_searched):
    install(Fake(NEG=ERROR))
    after = run_on_target(case_of(), [found])
    assert (after.findings[0], len(after.findings), after.basis) == (found, 1 + is_searched, "measured")
    assert [trial.failure for trial in after.trials] == [ERROR]


def test_the_call_that_failed_in_reflite_is_the_one_to_confirm(install):
    install(fake := Fake(GATHER=ERROR))
    fake.run = lambda model, inputs: Fake(ABS=ERROR if inputs[0] == 5 else None).run(MODEL, [X])
    case = case_of(LOOKUP, samples=[np.int32([1]), np.int32([5])])
    assert run_on_target(case, [finding(rules.BAD_VALUE, "error")]).trials[0].call.name == "sample 1"


def test_lack_of_memory_neither_confirms_nor_refutes(install):
    install(Fake(NEG=NO_MEMORY))
    assert verdict(case_of(), finding(rules.OP_VERSION)) == ("fails", "table")
    install(Fake(GPU32), Fake(GPU16, NEG=NO_MEMORY))
    assert verdict(case_of(target=GPU)) == ("right", "emulated")


def test_a_measured_fault_replaces_only_the_entry_that_it_confirms(install):
    install(Fake(ABS=2))
    others = [replace(TABLED, node=1, nodes=(1,)), replace(TABLED, defect="other"), finding(rules.RUNTIME_FAULT, at=0)]
    after = run_on_target(case_of(), [TABLED, *others])
    assert after.findings[:-1] == others
    assert (after.findings[-1].defect, after.findings[-1].evidence, after.basis) == ("made-up", "measured", "measured")
    assert len(run_on_target(case_of(), others[2:]).findings) == 2


def test_a_real_runtime_is_started_only_where_it_may_be_and_can_be(install):
    install(Fake(NEG=2), Fake(GPU32, NEG=2))
    assert verdict(case_of(real=False)) == ("right", "table")
    assert verdict(case_of(target=GPU32, real=False)) == ("right", "emulated")
    install(Fake(NEG=raising(UsageError("It does not start."))))
    assert verdict(case_of()) == verdict(case_of(samples=[X])) == ("right", "table")


def test_the_accelerator_is_not_given_weights_in_another_file(install):
    install(Fake(), Fake(GPU32))
    tensors = (*MODEL.main.tensors, replace(MODEL.main.tensors[0], external_buffer=1))
    model = replace(MODEL, subgraphs=(replace(MODEL.main, tensors=tensors),))
    assert [verdict(case_of(model, target=each), REFUSED)[1] for each in (CPU, GPU32)] == ["measured", "table"]


@pytest.mark.parametrize("is_real", [True, False])
@pytest.mark.parametrize(
    ("in_float32", "in_float16", "result", "trials"),
    [(1, 1, "right", 2), (2, 1, "wrong", 1), (1, 2, "wrong", 2), (1, ERROR, "fails", 2)],
)
def test_each_variant_runs_until_one_goes_wrong(install, is_real, in_float32, in_float16, result, trials):
    install(Fake(GPU32, is_real, NEG=in_float32), Fake(GPU16, is_real, NEG=in_float16))
    after = run_on_target(case_of(target=GPU), [])
    assert (result_of(each.effect for each in after.findings), len(after.trials)) == (result, trials)
    assert after.basis == ("measured" if is_real else "emulated")


@pytest.mark.parametrize(
    ("found", "case", "expected"),
    [
        (MISCOMPUTED, {}, ("right", "emulated")),
        (MISCOMPUTED, {"inputs": None}, ("wrong", "table")),
        (TABLED, {}, ("wrong", "emulated")),
        (TABLED, {"inputs": None}, ("wrong", "emulated")),
        (replace(MISCOMPUTED, severity="note"), {"inputs": None}, ("right", "emulated")),
        (REFUSED, {}, ("fails", "table")),
        (finding(rules.DEAD_NODE), {"model": ONLY_NAN}, ("unknown", "table")),
    ],
)
def test_the_emulator_refutes_only_a_gpu_defect_and_only_on_given_inputs(install, found, case, expected):
    install(Fake(GPU32, is_real=False))
    assert verdict(case_of(target=GPU32, **case), found) == expected


def test_the_emulator_does_not_refute_what_it_cannot_replay(install, monkeypatch):
    install(Fake(GPU32, is_real=False))
    monkeypatch.setattr(Case, "replays_every_defect", False)
    assert verdict(case_of(target=GPU32), MISCOMPUTED) == ("wrong", "table")


def test_an_emulator_that_gives_out_leaves_the_result_unknown(install):
    install(Fake(GPU32, False), Fake(GPU16, False, NEG=replace(ERROR, is_our_own=True)))
    assert verdict(case_of(target=GPU)) == ("unknown", "table")


@pytest.mark.parametrize(
    ("target", "is_real", "found", "effects", "trials"),
    [
        (GPU16, False, [], ["wrong"], 2),
        (GPU16, True, [], ["none"], 1),
        (GPU32, False, [], [], 1),
        (GPU16, False, [TABLED], ["wrong"], 1),
        (GPU16, True, [finding(rules.BUILD)], ["fails"], 1),
    ],
)
def test_a_hidden_overflow_is_a_variant_or_a_note_beside_a_real_run(install, target, is_real, found, effects, trials):
    install(Fake(target, is_real))
    after = run_on_target(case_of(*OVERFLOWING, target), found)
    assert ([each.effect for each in after.findings], len(after.trials)) == (effects, trials)


@pytest.mark.parametrize(
    ("model", "spoiled", "options", "result"),
    [
        (PARTLY_ON_CPU, {"LOG_SOFTMAX": 2}, {}, "wrong"),
        (PARTLY_ON_CPU, {"LOG_SOFTMAX": ERROR}, {}, "fails"),
        (PARTLY_ON_CPU, {"LOG_SOFTMAX": 2}, {"real": False}, "right"),
        (PARTLY_ON_CPU, {"LOG_SOFTMAX": raising(UsageError("It does not start."))}, {}, "right"),
        (PARTLY_ON_CPU, {"LOG_SOFTMAX": in_turn(1, 1.0001)}, {}, "right"),
        (PARTLY_ON_CPU, {"NEG": 2}, {}, "right"),
        (chain([1, 4], node("LOG_SOFTMAX")), {"LOG_SOFTMAX": in_turn(1, 1.0001)}, {}, "wrong"),
    ],
)
def test_the_real_cpu_answers_for_the_nodes_that_the_gpu_leaves(install, model, spoiled, options, result):
    install(Fake(GPU32, is_real=False), Fake(**spoiled))
    assert verdict(case_of(model, target=GPU32, **options)) == (result, "emulated")


@pytest.mark.parametrize(
    ("model", "is_real", "found"), [(MODEL, False, []), (PARTLY_ON_CPU, True, []), (PARTLY_ON_CPU, False, [TABLED])]
)
def test_the_cpu_side_is_not_run_where_it_can_add_nothing(install, model, is_real, found):
    install(Fake(GPU32, is_real), cpu := Fake())
    verdict(case_of(model, target=GPU32), *found)
    assert not cpu.inputs


@pytest.mark.parametrize(
    ("model", "work", "estimates"), [(MODEL, 2**24, False), (MODEL, 2**24 + 1, True), (running_sum(), 2**25, False)]
)
def test_only_a_large_model_without_state_is_estimated(monkeypatch, model, work, estimates):
    monkeypatch.setattr(Case, "work", work)
    (trial,) = run_on_target(case_of(model, target=GPU16, real=False), []).trials
    assert trial.is_estimate is estimates


@pytest.mark.parametrize(
    ("target", "change", "result"), [(CPU, ERROR, "fails"), (GPU32, ERROR, "fails"), (GPU32, 2, "wrong")]
)
def test_a_verdict_stands_when_no_time_is_left_for_its_cause(install, monkeypatch, target, change, result):
    for search in "cpu_fault", "gpu_fault":
        monkeypatch.setattr(runs, search, raising(OutOfTime("the time ran out")))
    install(Fake(target, NEG=change))
    assert verdict(case_of(target=target)) == (result, "measured")
    install(Fake(NEG=2))
    with pytest.raises(OutOfTime):  # on a CPU, it may be only rounding
        verdict(case_of())


def test_a_call_without_a_usable_output_counts_unless_it_was_only_generated():
    def result(model, **options):
        (case := case_of(model, real=False, **options)).observed.unusable.append("call 9")
        return verdict(case)[0]

    assert [result(MODEL), result(MODEL, samples=[X]), result(running_sum())] == ["right", "unknown", "unknown"]
    assert len(run_on_target(case_of(ROOT, samples=[-ONES], real=False), []).findings) == 1


def test_a_run_that_was_left_out_is_a_gap_unless_the_result_is_worse(install):
    install(Fake())
    with limits.limited(experiment_work=1):
        assert verdict(case_of()) == ("unknown", "table")
        assert [run_on_target(case_of(), [each]).findings for each in (REFUSED, TABLED)] == [[REFUSED], [TABLED]]


class Compiler(Stack):
    name = label = "made-up"
    is_compiler = True

    def __init__(self, answer):
        self.compile = answer

    def unknowns(self):
        return ["what the compiler takes"]


def refusing_neg(model):
    return Compiled("no" if any(each.op == "NEG" for each in model.main.nodes) else None)


@pytest.fixture
def compiled(install, monkeypatch):
    def effects(answer, *found, simulator=None):
        target = Target(stack=Compiler(answer))
        install(*([Fake(target, **simulator)] if simulator else []))
        monkeypatch.setattr(runs, "missing_runtime", lambda target: None)
        after = run_on_target(case_of(target=target), list(found))
        assert after.basis == "measured"
        assert all(each.evidence == "measured" for each in after.findings[len(found) :])
        return [(each.effect, each.severity, each.node) for each in after.findings]

    return effects


def test_a_compilers_answer_stands(compiled):
    refusal, left = ("fails", "error", 1), chain([1, 4], node("ABS"), node("TANH"))
    assert compiled(refusing_neg, REFUSED, simulator={"ABS": 2}) == [("fails", "warning", None), refusal]
    assert compiled(lambda model: Compiled(), REFUSED, TABLED) == [("none", "note", None), ("wrong", "warning", 0)]
    assert compiled(lambda model: Compiled(model=left)) == [("slow", "warning", 0)]
    assert compiled(lambda model: Compiled(model=ROOT)) == []
    assert compiled(lambda model: Compiled(model=chain([1, 4], node("NEG")))) == [("slow", "warning", None)]
    assert compiled(lambda model: Compiled(), simulator={"NEG": 2}) == [("wrong", "warning", 1)]
    assert compiled(lambda model: Compiled("")) == [("fails", "error", None)]
    with pytest.raises(UsageError):
        compiled(raising(UsageError("It does not start.")))


def test_a_compiler_that_is_missing_leaves_the_result_unknown():
    assert verdict(case_of(target=Target(stack=Compiler(refusing_neg)))) == ("unknown", "table")


def test_one_variant_that_goes_wrong_keeps_the_table_from_being_refuted(install):
    install(Fake(), Fake(NEG=ERROR))
    assert run_on_target(case_of(), [REFUSED]).findings[0] == REFUSED
    install(Fake(), Fake(ABS=1.0015, NEG=1.0015))
    assert verdict(case_of(), TABLED) == ("wrong", "table")


def test_samples_that_only_the_real_runtime_can_judge_need_it_to_start(install):
    install(Fake(SUB=raising(UsageError("It does not start."))))
    assert verdict(case_of(ONLY_NAN), REFUSED) == ("fails", "table")
    with pytest.raises(UsageError):
        verdict(case_of(ONLY_NAN, samples=[X]), REFUSED)


def test_each_gap_is_named_once_with_its_remedy(install):
    def gaps(case, *found):
        return " ".join(
            f"{each.title}. {each.remedy}" for each in run_on_target(case, list(found)).findings[len(found) :]
        )

    install()
    assert "gave only NaN" in gaps(case_of(ONLY_NAN))
    assert "stopped early" in gaps(case_of(LOOKUP, np.int32([5])))
    assert not gaps(case_of(ONLY_NAN, samples=[X]), finding(rules.NOT_RUN))
    assert gaps(case_of(target=Target(stack=Compiler(refusing_neg)))).endswith("It is away.")
    assert "on a device" in gaps(case_of(target=Target.of(runtime="2.14", delegate="gpu")))
    with limits.limited(experiment_work=1):
        assert "--limit experiment-work=480" in gaps(case := case_of())
    assert "experiment-work" in case.tally.not_examined[-1]


def test_no_finding_is_lost_on_any_way_through_the_runs(install, compiled):
    slow = finding(rules.DEAD_NODE)
    ways = [
        (Fake(GPU16), case_of(*OVERFLOWING, GPU16)),
        (Fake(GPU16, False), case_of(*OVERFLOWING, GPU16)),
        (Fake(GPU16, False, NEG=replace(ERROR, is_our_own=True)), case_of(target=GPU16)),
    ]
    for runner, case in ways:
        install(runner)
        first, _ = run_on_target(case, [slow]).findings
        assert first == slow
    left = Compiled(model=MODEL)
    assert compiled(lambda model: left, slow, simulator={"NEG": 1}) == [
        ("slow", "warning", None),
        ("slow", "warning", 0),
    ]
    assert compiled(lambda model: Compiled(model=chain([1, 4], node("TANH"), node("NEG")))) == [("slow", "warning", 1)]


def test_any_variant_confirms_a_certain_failure(install):
    install(Fake(), Fake(NEG=ERROR))
    assert run_on_target(case_of(), [certain := finding(rules.OP_VERSION)]).findings == [certain]


@pytest.mark.parametrize(
    ("target", "model", "failure", "said"),
    [
        (CPU, MODEL, NO_MEMORY, "ran out of time or memory"),
        (GPU32, PARTLY_ON_CPU, raising(UsageError("it does not start")), "it does not start"),
    ],
)
def test_a_real_run_that_was_given_up_is_named(install, target, model, failure, said):
    install(Fake(NEG=failure))
    verdict(case := case_of(model, target=target))
    assert said in case.tally.not_examined[-1]
