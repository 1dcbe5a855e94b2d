"""Once a run has gone wrong: which node gets the blame, with what effect, and how certain that is."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

from reflite.assessment.case import Case
from reflite.assessment.causes import cpu, float16, gpu
from reflite.assessment.causes.cpu import cpu_fault, is_in_a_table
from reflite.assessment.causes.float16 import float16_fault
from reflite.assessment.causes.gpu import gpu_fault
from reflite.assessment.causes.unfound import without_a_cause
from reflite.assessment.checks import defects
from reflite.assessment.checks.defects import known_defects
from reflite.assessment.trials import trial_of
from reflite.backends.protocol import Run
from reflite.deadline import OutOfTime
from reflite.issues import rules
from reflite.kernels.contract import OPS
from reflite.policy.outputs import OutputError
from reflite.precision.blame import Blame, Fault, NodeBlame
from reflite.rewrites.change import Repair
from reflite.runtime.site import Site
from reflite.targets.defects import defect as table
from reflite.targets.defects.where import KernelSets, Releases
from reflite.targets.target import Target
from tests.assessment.fakes import (
    CLAIM,
    ERROR,
    GPU16,
    GPU32,
    MODEL,
    F,
    Fake,
    X,
    case_of,
    finding,
    in_turn,
    running_sum,
)
from tests.assessment.test_trials import TIE, shifted
from tests.diagnose.faults import chain, node
from tests.policy.test_origins import ABS, ARG_MAX, DEQUANTIZE, called
from tests.support import Q

SLOW = replace(finding(rules.DEAD_NODE), title="another")
BUILTIN = Target(kernels="builtin")
KNOWN = finding(rules.OFFICIAL_BUG, at=1, defect="made-up", own_effect="none")


@pytest.fixture
def on_cpu(install):
    def fault(case, *found, builtin=None, **spoiled):
        install(Fake(BUILTIN, **(builtin or {})))
        return cpu_fault(case, found, trial_of(case, Fake(case.target, **spoiled)))

    return fault


def summary(fault):
    return fault and (fault.effect, fault.severity, fault.node)


@pytest.mark.parametrize(
    ("case", "spoiled", "expected"),
    [
        ({}, {"ABS": 1.0019, "NEG": 1.0019}, None),
        ({}, {"NEG": 1.0021}, ("wrong", "warning", 1)),
        ({}, {"ABS": 2, "NEG": 2}, ("wrong", "warning", 0)),
        ({"tolerance": 1e-4}, {"NEG": 1.0019}, None),
        ({"tolerance": 1e-4}, {"NEG": 1.0021}, ("wrong", "warning", 1)),
        ({}, {"NEG": in_turn(1, 1.0001)}, ("wrong", "warning", None)),
        ({}, {"NEG": ERROR}, ("fails", "warning", 1)),
        ({}, {"NEG": ERROR, "builtin": {"NEG": ERROR}}, ("fails", "error", 1)),
        ({"target": BUILTIN}, {"NEG": ERROR}, ("fails", "error", 1)),
        ({"target": Target(micro=True)}, {"NEG": ERROR}, ("fails", "error", 1)),
        ({"target": BUILTIN}, {"NEG": 2}, ("wrong", "warning", 1)),
        ({"claims": [CLAIM]}, {"NEG": ERROR}, ("fails", "error", 1)),
        ({"claims": [CLAIM]}, {"NEG": 2}, ("wrong", "warning", 1)),
        ({"model": chain([2, 4], ABS, called(node("NEG"))), "inputs": None}, {"NEG": 2}, ("wrong", "warning", 1)),
    ],
)
def test_a_cpu_is_at_fault_only_where_one_node_is(on_cpu, case, spoiled, expected):
    assert summary(on_cpu(case_of(**case), **spoiled)) == expected


@pytest.mark.parametrize(("each", "expected"), [(1.0016, None), (1.0017, ("wrong", "warning", None))])
def test_rounding_may_add_up_to_five_percent_where_there_is_state(on_cpu, each, expected):
    layers = [ABS] * 30
    assert summary(on_cpu(case_of(running_sum(*layers), samples=[X]), ABS=each)) == expected
    assert on_cpu(case_of(chain([1, 4], *layers)), ABS=each) is None


@pytest.mark.parametrize(("steps", "expected"), [(12, None), (13, ("wrong", "warning", 0))])
def test_a_quantized_node_may_be_twelve_steps_off(on_cpu, steps, expected):
    model = chain([1, 4], ABS, DEQUANTIZE, node("NEG"), dtype=np.int8, quant=Q(0.5))
    assert summary(on_cpu(case_of(model, np.int8(X)), ABS=shifted(steps))) == expected


def test_an_index_gets_no_steps(on_cpu):
    assert summary(on_cpu(case_of(chain([1, 4], ABS, ARG_MAX), TIE), ARG_MAX=1.5)) == ("wrong", "warning", 1)


@pytest.mark.parametrize(
    ("result", "later", "node_at_fault"), [(0.3, 1, None), (0.89, 1, None), (0.91, 1, 0), (0.89, 2, 1)]
)
def test_another_rounding_of_a_dynamic_range_input_is_no_fault(on_cpu, result, later, node_at_fault):
    """The layer means 0.3, and reflite rounds that to 0. Up to twice that error is as good."""

    def layer(b, x):
        return b.op("FULLY_CONNECTED", x, b.constant(np.int8([[0, 1]] * 8), quant=Q(1)), None)

    case = case_of(chain([1, 2], layer, node("ADD", 1.0)), F([[127, 0.3]]))
    fault = on_cpu(case, FULLY_CONNECTED=lambda value: np.full_like(value, result), ADD=later)
    assert (fault and fault.node) == node_at_fault


@pytest.mark.parametrize(
    ("known", "change", "expected"),
    [
        (KNOWN, 2, ("made-up", "wrong", "warning")),
        (KNOWN, ERROR, ("made-up", "fails", "warning")),
        (replace(KNOWN, severity="error"), 2, ("made-up", "wrong", "error")),
        (replace(KNOWN, subgraph=1), 2, (None, "wrong", "warning")),
        (replace(KNOWN, nodes=(0,)), 2, (None, "wrong", "warning")),
        (finding(rules.CLIPPING, "error", at=1), 2, (None, "wrong", "warning")),
    ],
)
def test_the_table_names_a_fault_at_the_same_node(on_cpu, known, change, expected):
    fault = on_cpu(case_of(), known, NEG=change)
    assert (fault.defect, fault.effect, fault.severity, fault.evidence) == (*expected, "measured")


def test_a_logged_failure_of_a_known_node_is_certain(on_cpu):
    fault = on_cpu(case_of(claims=[CLAIM]), KNOWN, NEG=ERROR)
    assert (fault.severity, fault.claims) == ("error", (CLAIM,))
    tabled = [is_in_a_table(finding(each)) for each in (rules.TARGET_LIMIT, rules.CPU_FLOAT16, rules.MICRO)]
    assert tabled == [True, True, False]


@pytest.mark.parametrize(
    ("defect", "found", "change", "effect"),
    [
        ({"definition": print, "on": KernelSets("reference")}, [], 2, "none"),
        ({"definition": print, "on": KernelSets("reference")}, [], ERROR, "fails"),
        ({"definition": print, "on": KernelSets("reference")}, [KNOWN], 2, "wrong"),
        ({"definition": print, "on": KernelSets("reference"), "affects": lambda site: False}, [], 2, "wrong"),
        ({"definition": print}, [], 2, "wrong"),
        ({}, [], 2, "wrong"),
    ],
)
def test_a_runtime_that_lacks_a_defect_which_reflite_copies_is_right(on_cpu, declare, defect, found, change, effect):
    declare("wrong", op="NEG", **{"affects": lambda site: site.input(0).value.any(), **defect})
    fault = on_cpu(case_of(), *found, NEG=change)
    assert (fault.effect, fault.severity == "note") == (effect, effect == "none")


@pytest.mark.parametrize(("in_float", "is_offered"), [(1.04, True), (1.06, False), (ERROR, False)])
def test_a_cure_is_offered_only_if_the_runtime_gets_it_right(on_cpu, monkeypatch, in_float, is_offered):
    monkeypatch.setattr(cpu, "REWRITES", ())
    case = case_of(chain([1, 4], ABS, dtype=np.int8, quant=Q(0.5)), np.int8([[100, 1, 2, 3]]))
    fault = on_cpu(case, ABS=lambda value: in_turn(0 if value.dtype == np.int8 else in_float)(value))
    assert fault.fixable is is_offered


def on_gpu(case, *found, is_real=True, **spoiled):
    return gpu_fault(case, found, trial_of(case, Fake(case.target, is_real, **spoiled)))


@pytest.mark.parametrize(
    ("inputs", "is_real", "change", "expected"),
    [
        (X, True, 2, ("runtime-fault", "measured", "wrong", "warning", None)),
        (None, True, 2, ("runtime-fault", "measured", "wrong", "warning", None)),
        (X, False, 2, ("gpu-values", "replayed", "wrong", "warning", None)),
        (None, False, 2, ("gpu-values", "replayed", "unknown", "note", None)),
        (X, True, ERROR, ("runtime-fault", "measured", "fails", "error", 1)),
        (X, False, replace(ERROR, node=0), ("gpu-init", "replayed", "fails", "error", 0)),
        (X, False, ERROR, ("gpu-init", "replayed", "fails", "error", None)),
    ],
)
@pytest.mark.parametrize("target", [GPU32, GPU16])
def test_a_fault_of_a_gpu_that_no_table_knows(target, inputs, is_real, change, expected):
    fault = on_gpu(case_of(MODEL, inputs, target), is_real=is_real, NEG=change)
    assert (fault.code, fault.evidence, *summary(fault)) == expected


def test_where_the_emulator_differs_too_its_node_is_named(monkeypatch):
    case = case_of(target=GPU32)
    monkeypatch.setattr(gpu, "first_divergence", lambda *_: Site(case.plan, 1))
    fault = on_gpu(case, NEG=2)
    assert (fault.code, fault.evidence, fault.node) == ("gpu-values", "measured", 1)


@pytest.mark.parametrize(
    ("known", "change", "is_confirmed"),
    [
        (finding(rules.GPU_MISCOMPUTE), 2, True),
        (finding(rules.GPU_VALUES), 2, True),
        (finding(rules.GPU_VALUES, "note"), 2, False),
        (finding(rules.GPU_UNSUPPORTED), 2, False),
        (finding(rules.CLIPPING), 2, False),
        (finding(rules.GPU_INIT, defect="made-up"), ERROR, True),
        (finding(rules.GPU_INIT), ERROR, False),
        (finding(rules.GPU_MISCOMPUTE, defect="made-up"), ERROR, False),
    ],
)
def test_a_gpu_confirms_a_finding_of_the_same_effect(known, change, is_confirmed):
    real, emulated = (on_gpu(case_of(target=GPU32), SLOW, known, is_real=each, NEG=change) for each in (True, False))
    assert (real.title == known.title, real.evidence, emulated.evidence == "read") == (
        is_confirmed,
        "measured",
        is_confirmed,
    )


@pytest.fixture
def blamed(monkeypatch):
    def fault(error, own_errors=(0.1, 0.2), faults=(), is_real=True, **case):
        nodes = tuple(NodeBlame(index, "", each, 1) for index, each in enumerate(own_errors))
        faults = tuple(Fault(kind, index, "", "result", 1e5, "text") for kind, index in faults)
        monkeypatch.setattr(Case, "blame", lambda *_: Blame("fp16", "", faults, nodes, (OutputError(0, error, 0.04),)))
        case = case_of(target=GPU16, **case)
        return float16_fault(case, trial_of(case, Fake(GPU16, is_real, NEG=2)), "proof")

    return fault


def test_float16_gets_the_blame_if_it_explains_a_third_of_the_bound(blamed):
    assert blamed(0.0133) is blamed(1, own_errors=()) is None
    assert (summary(drift := blamed(0.0134)), drift.code) == (("wrong", "warning", 1), "float16-drift")
    assert (drift.evidence, blamed(1, is_real=False).evidence) == ("measured", "replayed")


def test_float16_need_not_explain_more_than_a_third_of_the_error(monkeypatch):
    blame = Blame("fp16", "", (), (NodeBlame(0, "", 1, 1),), (OutputError(0, 0.02, 0.04),))
    monkeypatch.setattr(Case, "blame", lambda *_: blame)
    trial = replace(trial_of(case := case_of(target=GPU16), Fake(GPU16)), worst=OutputError(2, 0.05, 0.09))
    assert float16_fault(case, trial, "")


def test_drift_is_blamed_on_a_node_that_reaches_the_output(blamed):
    model = chain([1, 4], lambda b, x: [b.op("ABS", x), b.op("NEG", x)])
    assert blamed(1, own_errors=(0.9, 0.1), model=model).node == 1


def test_an_overflow_is_certain_only_on_given_inputs(blamed):
    given, generated = (blamed(1, faults=[("overflow", 0), ("nan", 1)], inputs=each) for each in (X, None))
    assert (summary(given), summary(generated)) == (("wrong", "error", 0), ("wrong", "warning", 0))
    assert (given.code, given.blamed_node) == ("float16-overflow", 1)


@pytest.mark.parametrize(("is_real", "evidence"), [(True, "measured"), (False, "replayed")])
def test_a_fault_without_a_cause_keeps_its_evidence(is_real, evidence):
    assert without_a_cause(trial_of(case_of(), Fake(GPU32, is_real, NEG=2)), OutOfTime()).evidence == evidence


OLD = Target.of(runtime="2.14")


@pytest.mark.parametrize(
    ("effect", "defect", "case", "expected"),
    [
        ("wrong", {}, {}, ("wrong", "warning")),
        ("crash", {}, {}, ("fails", "warning")),
        ("error", {}, {}, ("fails", "warning")),
        ("error", {}, {"claims": [CLAIM]}, ("fails", "error")),
        ("wrong", {"definition": print}, {}, ("wrong", "error")),
        ("wrong", {"definition": print}, {"target": GPU32}, ("none", "note")),
        ("wrong", {}, {"target": GPU32}, None),
        ("wrong", {"on": Releases("2.14")}, {"target": OLD}, ("wrong", "error")),
        ("error", {"on": Releases("2.14")}, {}, None),
        ("error", {"on": Releases("2.14")}, {"claims": [CLAIM]}, ("fails", "warning")),
        ("error", {"on": Releases("2.14")}, {"also": frozenset(["made-up"])}, ("none", "note")),
        ("error", {"on": Releases("2.13")}, {"target": OLD, "claims": [CLAIM]}, None),
        ("error", {"on": KernelSets("builtin")}, {}, ("none", "warning")),
        ("wrong", {"on": KernelSets("builtin")}, {}, None),
        ("wrong", {"affects": lambda site: False}, {}, None),
        ("wrong", {"affects": lambda site: site.input(0).value.any()}, {}, ("wrong", "warning")),
        ("wrong", {"affects": lambda site: site.input(0).value.any()}, {"inputs": None}, None),
    ],
)
def test_the_effect_and_severity_of_a_known_defect(declare, effect, defect, case, expected):
    declare(effect, op="NEG", **defect)
    assert [summary(each) for each in known_defects(case_of(**case))] == ([(*expected, 1)] if expected else [])


def test_a_defect_counts_on_the_nodes_that_a_gpu_leaves(declare):
    declare("wrong", op="LOG_SOFTMAX")
    case = case_of(chain([1, 4], ABS, node("LOG_SOFTMAX")), target=GPU32)
    assert [summary(each) for each in known_defects(case)] == [("wrong", "warning", 1)]


def test_a_defect_counts_wherever_the_delegate_does_not_take_its_node(declare):
    declare("wrong", op="NEG")
    inner = case_of(chain([2, 4], ABS, called(node("NEG"))), None, GPU32)
    refused = case_of(target=GPU32)
    vars(refused)["delegation"] = SimpleNamespace(verdict=SimpleNamespace(error="no", delegated=(0, 1)))
    assert [[each.effect for each in known_defects(case)] for case in (inner, refused)] == [["wrong"]] * 2


@pytest.mark.parametrize("ops", [(), ("NEG",)])
@pytest.mark.parametrize(
    ("inputs", "affects"), [(None, lambda site: site.index), (X, lambda site: site.input(0).value.min() > 0)]
)
def test_a_defect_is_sought_in_its_ops_or_in_all(declare, ops, inputs, affects):
    table.defect("made-up", *ops, on=Releases("2.14"), effect="wrong", says="No.")(affects)
    assert [summary(each) for each in known_defects(case_of(inputs=inputs, target=OLD))] == [("wrong", "error", 1)]


@pytest.mark.parametrize(
    ("case", "expected"),
    [({"target": OLD}, ("fails", "replayed", 1, 3)), ({"also": {"made-up"}}, ("none", "measured", 0, None))],
)
def test_a_replayed_defect_that_breaks_a_later_node_fails_there(declare, case, expected):
    def halving(original, x):
        return original(x.like([1, 2]))

    def branches(b, x):
        return [b.op("NEG", x), b.op("RESHAPE", b.op("ABS", b.op("NEG", x)), [4])]

    declare("wrong", op="NEG", on=Releases("2.14"), replay=halving)
    (fault,) = known_defects(case_of(chain([1, 4], branches), None, **case))
    assert fault.nodes == ((1, 0) if fault.blamed_node else (0, 1))
    assert ("not node 3" in fault.title) is bool(fault.blamed_node)
    assert (fault.effect, fault.evidence, fault.node, fault.blamed_node) == expected


def test_float16_is_asked_only_about_a_run_in_float16_that_the_delegate_would_start(monkeypatch):
    monkeypatch.setattr(gpu, "float16_fault", lambda *_: finding(rules.FLOAT16_DRIFT))
    refused = case_of(target=GPU16)
    vars(refused)["delegation"] = SimpleNamespace(verdict=SimpleNamespace(is_built=False))
    codes = [on_gpu(case, NEG=2).code for case in (case_of(target=GPU16), case_of(target=GPU32), refused)]
    assert codes == ["float16-drift", "runtime-fault", "runtime-fault"]


def test_an_overflow_is_scaled_by_the_peaks_on_the_gpu_over_all_samples(blamed, monkeypatch):
    monkeypatch.setattr(float16, "scaling_repair", lambda plan, peaks: peaks)
    model = chain([1, 4], node("NEG"), node("CAST", dtype=np.int32), node("CAST", dtype=F), node("NEG"))
    assert blamed(1, (1, 1, 1), faults=[("overflow", 0)], model=model, samples=[X / 64, X / 16, X / 32]).repair == {
        1: 0.25,
        3: 0,
    }


@pytest.mark.parametrize(
    ("variant", "named", "title", "remark"),
    [
        ({"device": "mali"}, {}, ", on Mali", True),
        ({"device": "mali"}, {"device": "mali", "precision": "fp16"}, "16", False),
    ],
)
def test_a_fault_of_float16_names_what_the_target_left_open(monkeypatch, variant, named, title, remark):
    blame = Blame("fp16", "", (), (NodeBlame(0, "", 1, 1),), (OutputError(0, 1, 0.04),))
    monkeypatch.setattr(Case, "blame", lambda *_: blame)
    case = case_of(target=Target(delegate="gpu", **named))
    fault = float16_fault(case, trial_of(case, Fake(replace(case.target, precision="fp16", **variant), NEG=2)), "")
    assert (fault.title.endswith(title), "No precision was named" in fault.cause) == (True, remark)


def test_a_cure_must_get_every_result_of_the_node_right(on_cpu, monkeypatch):
    monkeypatch.setattr(cpu, "repair_of", lambda *_: Repair("leave it", lambda model: model))
    case = case_of(chain([1, 4], lambda b, x: b.ops("UNPACK", x, outputs=4, num=4, axis=1)))
    assert not on_cpu(case, UNPACK=2).fixable


def test_a_dynamic_range_node_that_fails_on_its_own_is_not_excused(on_cpu):
    def layer(b, x):
        return b.op("FULLY_CONNECTED", x, b.constant(np.int8([[0, 1]] * 8), quant=Q(1)), None)

    case = case_of(chain([1, 2], layer, node("ADD", 1.0)), F([[127, 0.4]]))
    trial = trial_of(case, fake := Fake(FULLY_CONNECTED=shifted(1.1)))
    run = fake.run
    fake.run = lambda model, *given, **more: run(model, *given, **more) if model.main.nodes[1:] else Run(failure=ERROR)
    assert cpu_fault(case, [], trial).node == 0


def test_only_a_repair_of_a_copied_defect_is_held_against_the_nodes_meaning(declare, monkeypatch):
    monkeypatch.setattr(defects, "repair_of", lambda *_: Repair("leave it", lambda model: model))
    monkeypatch.setattr(defects, "with_kernels", lambda *_: "the meaning")
    declare("wrong", "plain")
    declare("wrong", "copied", definition=lambda site: OPS["ABS"])
    assert [(each.defect, each.repair.baseline == "the meaning") for each in known_defects(case_of())] == [
        ("plain", False),
        ("copied", True),
    ]


def test_the_first_nan_is_named_if_it_comes_after_the_overflow(blamed):
    causes = [blamed(1, faults=[("overflow", 0), ("nan", each)]).cause for each in (0, 1)]
    assert ["first NaN" in each for each in causes] == [False, True]
    assert "At node 1" in blamed(1, faults=[("underflow", 1)]).cause


def test_a_defect_that_a_later_sample_triggers_in_any_operand_is_found(declare):
    declare("wrong", op="ADD", affects=lambda site: site.input(1).value.min() > 0)
    declare("wrong", "second", op="NEG", affects=lambda site: site.input(0).value.min() > 0)
    declare("wrong", "of-old-releases", op="NEG", on=Releases("2.14"), affects=lambda site: site.input(0).value.any())
    model = chain([1, 4], lambda b, x: b.op("ADD", b.op("NEG", x), x))
    assert [each.defect for each in known_defects(case_of(model, samples=[X, abs(X)]))] == ["made-up", "second"]
    assert not list(known_defects(case_of(model)))


def test_a_defect_keeps_the_lines_of_the_log_and_may_be_asked_for_by_its_finding(declare):
    declare("error", op="NEG", on=Releases("2.14"), finding="official-bug")
    assert [each.claims for each in known_defects(case_of(claims=[CLAIM]))] == [(CLAIM,)]
    assert [each.defect for each in known_defects(case_of(also={"official-bug"}))] == ["made-up"]


def test_a_failure_that_the_model_has_anyway_is_not_laid_to_a_replayed_defect(declare):
    declare("wrong", op="NEG", on=Releases("2.14"), replay=lambda original, x: original(x))
    model = chain([1, 4], node("NEG"), node("RESHAPE", [3], shape=[3]))
    assert [each.effect for each in known_defects(case_of(model, None, OLD))] == ["wrong"]


def test_a_cure_is_tried_on_every_operand(on_cpu, monkeypatch):
    monkeypatch.setattr(cpu, "REWRITES", ())
    model = chain([1, 4], lambda b, x: b.op("ADD", x, b.op("ABS", x)), dtype=np.int8, quant=Q(0.5))
    assert on_cpu(case_of(model, np.int8(10 * X)), ADD=lambda value: value * (value.dtype == F)).fixable


def test_float16_is_left_out_of_the_search_for_a_gpus_own_arithmetic(monkeypatch):
    asked = []
    monkeypatch.setattr(Target, "emulator", lambda self, model, shapes: asked.append((self.precision, shapes)))
    for name in "float16_fault", "first_divergence":
        monkeypatch.setattr(gpu, name, lambda *_: None)
    on_gpu(case_of(chain([1, 4], lambda b, x: b.op("ADD", x, b.input("y", [4]))), None, GPU16), ADD=2)
    assert asked == [("fp32", [(1, 4), (4,)])]
