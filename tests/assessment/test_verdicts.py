"""From findings to a verdict, a row of `check`, and an exit status."""

from dataclasses import replace
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest

import reflite
from reflite import deadline
from reflite.assessment import assess as steps
from reflite.assessment.assess import Assessment, Part, assess
from reflite.assessment.budget import STATIC, Budget
from reflite.assessment.reference import Reference
from reflite.checking import row as rows
from reflite.checking.check import Checked
from reflite.checking.row import Row
from reflite.errors import OpError, UsageError
from reflite.inputs.feed import feeds_for
from reflite.issues import rules
from reflite.issues.effect import result_of, worst_result
from reflite.issues.finding import located
from reflite.kernels.shape import Undetermined
from reflite.logs.claims import Log
from reflite.model.graph import Signature
from reflite.repair.fix import Fixed
from reflite.targets.defects.where import Releases
from tests.assessment.fakes import CLAIM, CPU, GPU16, MODEL, ONLY_NAN, Fake, X, case_of, finding
from tests.assessment.test_weighing import raising
from tests.diagnose.faults import chain, node

FAILS, WRONG, UNKNOWN, SLOW = map(finding, (rules.BUILD, rules.CLIPPING, rules.NOT_RUN, rules.DEAD_NODE))
NO_RUNTIME = Budget(real_runtimes=False)


def test_nothing_found_is_right():
    assert result_of([]) == worst_result([]) == worst_result(["right"]) == "right"


def test_a_note_does_no_harm_but_may_state_a_doubt():
    assert [replace(each, severity="note").effect for each in (FAILS, WRONG, SLOW, UNKNOWN)] == [
        *["none"] * 3,
        "unknown",
    ]
    assert replace(FAILS, own_effect="wrong").effect == "wrong"
    latent = UNKNOWN.as_latent("proof")
    assert replace(latent, severity="error").effect == "none"
    assert (latent.effect, latent.severity, latent.is_latent, UNKNOWN.is_latent) == ("none", "note", True, False)


def test_only_wrong_values_that_the_reference_run_showed_are_shared_with_the_cpu():
    others = rules.GPU_VALUES, rules.FLOAT16_DRIFT, rules.FLOAT16_OVERFLOW, rules.GPU_MISCOMPUTE, rules.BAD_VALUE
    assert not any(finding(rule, evidence="replayed").is_shared_with_the_cpu for rule in others)
    assert [replace(WRONG, evidence=each).is_shared_with_the_cpu for each in ("replayed", "read")] == [True, False]


def assessment_of(*parts, case=None):
    case = case or case_of()
    return Assessment(case.model, tuple(Part(case, tuple(found), (), basis) for basis, *found in parts))


def test_a_consequence_counts_and_the_worst_cause_comes_first():
    found = assessment_of(("table", UNKNOWN, replace(SLOW, consequences=(WRONG, FAILS))))
    assert (found.result, found.causes) == ("fails", [FAILS, WRONG, UNKNOWN])


def test_the_basis_is_the_weakest_among_the_worst_signatures():
    assert assessment_of(("table",), ("measured", WRONG), ("emulated", WRONG)).basis == "emulated"
    assert assessment_of(("emulated",), ("table",)).basis == "table"


@pytest.fixture
def tabled(monkeypatch):
    """Makes these findings, or this function, the only check."""

    def tabled(*found, check=None, experiment=None):
        monkeypatch.setattr(steps, "CHECKS", [check or (lambda case: found)])
        monkeypatch.setattr(steps, "experiments", lambda: [experiment] if experiment else [])

    return tabled


def assessed(model=MODEL, budget=NO_RUNTIME, **options):
    return assess(model, CPU, feeds_for(model, X), budget=budget, **options)


@pytest.mark.parametrize(
    ("found", "result"),
    [(replace(WRONG, evidence="reported"), "right"), (replace(WRONG, evidence="reported", claims=(CLAIM,)), "wrong")],
)
def test_a_report_counts_only_if_the_log_bears_it_out(tabled, found, result):
    tabled(found)
    assert assessed().result == result


def test_without_a_run_the_best_result_is_unknown(tabled):
    tabled(experiment=lambda case, found: [FAILS])
    assert [assessed(budget=each).result for each in (STATIC, NO_RUNTIME)] == ["unknown", "fails"]
    tabled(WRONG)
    assert (assessed(budget=STATIC).result, assessed(budget=STATIC).basis) == ("wrong", "table")


def test_a_step_that_cannot_finish_leaves_the_result_unknown(tabled):
    tabled(check=raising(Undetermined()))
    assert (assessed().result, assessed().findings[0].severity) == ("unknown", "note")
    tabled(experiment=raising(OpError("no")))
    assert (assessed().result, assessed().findings[0].severity) == ("unknown", "note")
    tabled()
    with deadline.until(deadline.Deadline(0)):
        assert [assessed(budget=each).causes[0].code for each in (NO_RUNTIME, STATIC)] == ["not-run"] * 2


def test_experiments_see_the_cpu_and_the_faults_of_the_model_alone(tabled):
    seen = []
    found = WRONG, replace(FAILS, severity="note"), finding(rules.GPU_UNSUPPORTED)
    tabled(*found, experiment=lambda case, known: seen.append((case.target, known)) or [])
    (part,) = assess(MODEL, GPU16, feeds_for(MODEL, X)).parts
    assert (seen, len(part.findings)) == ([(CPU, (WRONG,))], 3)


def test_a_log_is_of_the_first_signature_and_of_the_first_version_of_the_file(tabled):
    tabled()
    signatures = tuple(Signature(f"s{n}", n, (("x", 0),), (("y", 2),)) for n in range(2))
    model, log = replace(MODEL, subgraphs=(MODEL.main,) * 2, signatures=signatures), Log(CLAIM.quote, (CLAIM,))
    found = assessed(model, log=log)
    assert [(part.result, part.case.only_reachable) for part in found.parts] == [("unknown", False), ("right", True)]
    assert found.again(model, NO_RUNTIME).result == "right"
    assert assess(model, CPU, feeds_for(model)[:1], budget=STATIC).parts[0].case.only_reachable
    assert assessed(ONLY_NAN, log=log).causes[0].code == "foreign-log"


def test_another_version_of_the_file_is_judged_afresh(tabled):
    tabled()
    first = assessed()
    assert [first.again(*each).result for each in ((ONLY_NAN, NO_RUNTIME), (MODEL, STATIC))] == ["unknown"] * 2


@pytest.fixture
def checked(tabled, install, monkeypatch, tmp_path):
    """The one row of a model with these findings. `fixed` is what its repair gives."""
    reflite.save(MODEL, path := tmp_path / "m.tflite")

    def row(*found, fixed=None, runner=None, **options):
        tabled(*found)
        install(*filter(None, [runner]))
        monkeypatch.setattr("reflite.repair.fix.fix", fixed if callable(fixed) else lambda *_, **__: fixed)
        (only,) = reflite.check(path, **{"targets": ["cpu"], **options}).rows
        return only

    return row


@pytest.mark.parametrize(
    ("found", "accept", "result", "is_accepted", "first"),
    [
        ([SLOW], [], "right", False, []),
        ([UNKNOWN], [], "unknown", False, [UNKNOWN]),
        ([WRONG, FAILS], [], "fails", False, [FAILS]),
        ([WRONG, FAILS], ["build"], "wrong", False, [WRONG]),
        ([WRONG, FAILS], ["build", "clipping"], "fails", True, [FAILS]),
        (
            [replace(WRONG, defect="int64-paddings")],
            ["int64-paddings"],
            "wrong",
            True,
            [replace(WRONG, defect="int64-paddings")],
        ),
        ([WRONG], ["clipping@cpu"], "wrong", True, [WRONG]),
        ([WRONG], ["clipping@micro"], "wrong", False, [WRONG]),
    ],
)
def test_a_row_shows_the_worst_cause_that_is_not_accepted(checked, found, accept, result, is_accepted, first):
    row = checked(*found, accept=accept)
    assert (row.result, row.accepted, list(row.causes[:1])) == (result, is_accepted, first)
    assert row.why.startswith("title") is bool(first)
    assert (row.passed, len(row.causes)) == (is_accepted or result == "right", len(found) if first else 0)


def test_a_row_is_judged_by_the_users_tolerance_seed_and_basis(checked):
    runner = Fake(NEG=1.1)
    results = [checked(runner=runner, tolerance=each, fixed=NOTHING) for each in (None, 0.2)]
    assert [(row.result, row.basis) for row in results] == [("wrong", "measured"), ("right", "measured")]
    checked(runner=runner, tolerance=0.2, seed=1)
    assert not np.array_equal(runner.inputs[0], runner.inputs[-1])


@pytest.mark.parametrize("error", [UsageError("No."), MemoryError()])
@pytest.mark.parametrize("step", ["load", "assess"])
def test_a_model_that_cannot_be_examined_is_unknown(checked, monkeypatch, step, error):
    monkeypatch.setattr(rows, step, lambda *_, **__: raising(error)())
    assert (checked().result, checked().passed) == ("unknown", False)


NOTHING = Fixed(None, (), (), (), result="wrong")
CURED, CURABLE = replace(NOTHING, model=MODEL, result="right"), replace(WRONG, defect="made-up")


@pytest.mark.parametrize(
    ("found", "fixed", "expected"),
    [
        ([CURABLE], CURED, (True, False)),
        ([replace(FAILS, repair=SimpleNamespace())], CURED, (True, False)),
        ([finding(rules.OP_VERSION)], CURED, (True, False)),
        ([WRONG, replace(FAILS, defect="made-up").as_latent("")], CURED, (True, False)),
        ([CURABLE], replace(CURED, causes=(SLOW,)), (True, False)),
        ([CURABLE], replace(CURED, causes=(SLOW, WRONG)), (False, False)),
        ([CURABLE], NOTHING, (False, False)),
        ([CURABLE], replace(NOTHING, result="unknown"), (False, False)),
        ([CURABLE], lambda *_, **__: raising(MemoryError())(), (False, True)),
        ([WRONG, finding(rules.GPU_UNSUPPORTED)], CURED, (False, False)),
        ([CURABLE.as_latent("")], CURED, (False, False)),
        ([UNKNOWN, CURABLE.as_latent("")], CURED, (False, False)),
    ],
)
def test_a_row_is_fixable_only_if_its_repair_was_tried_and_is_right(checked, found, fixed, expected):
    row = checked(*found, fixed=fixed, accept=["dead-node"])
    assert (row.fixable, row.may_be_fixable) == expected


def test_a_repair_that_would_take_too_long_is_not_promised(checked, monkeypatch):
    def interrupted(*_, **__):
        deadline.current().interrupt()
        return replace(NOTHING, result="unknown")

    assert checked(CURABLE, fixed=interrupted, seconds=100).may_be_fixable
    for work, expected in (2**30, (True, False)), (2**30 + 1, (False, True)):
        monkeypatch.setattr(rows, "work_of", lambda plan, work=work: work)
        row = checked(CURABLE, fixed=CURED)
        assert (row.fixable, row.may_be_fixable) == expected


def test_a_right_row_says_what_it_rests_on(checked):
    assert checked().why == "1 generated input, run on reflite's kernels"
    assert checked(samples=[X, X], runner=Fake()).why == "2 samples"
    assert checked(inputs=X, runner=Fake(ABS=1.0015, NEG=1.0015)).why.endswith("their rounding adds up to 0.3%")
    assert checked(CURABLE.as_latent(""), inputs=X, runner=Fake(GPU16, NEG=1.01), targets=["litert-gpu+fp16"]).why == (
        "1 input; 1% off in float16; 2 of 2 nodes on the GPU; note: title [made-up]"
    )


@pytest.mark.parametrize(
    ("results", "status"),
    [(["right"], 0), (["right", "wrong"], 1), (["fails"], 1), (["right", "unknown"], 2), (["unknown", "wrong"], 1)],
)
def test_the_exit_status_of_check(cli, monkeypatch, results, status):
    accepted = Row("m.tflite", "CPU", "wrong", "why", accepted=True)
    found = Checked((accepted, *(Row("m.tflite", "CPU", each, "why") for each in results)))
    monkeypatch.setattr("reflite.checking.check.check", lambda *_, **__: found)
    assert (cli("check", "m.tflite", "--json").status, found.passed) == (status, status == 0)


def test_a_row_is_held_against_the_float_model(checked, tabled, tmp_path, monkeypatch):
    reflite.save(ONLY_NAN, original := tmp_path / "float.tflite")
    seen = []
    monkeypatch.setattr(steps, "_of_the_model", lambda case, found: seen.append(case.float_model) or [])
    checked(float_model=original)
    assert [each.op for each in seen[0].main.nodes] == ["SUB", "SQRT"]


@pytest.mark.parametrize(("seconds", "second"), [(100, "wrong"), (None, "unknown")])
def test_under_a_deadline_every_verdict_comes_before_any_repair(checked, tmp_path, seconds, second):
    def slow(*_, **__):
        deadline.current().interrupt()
        return NOTHING

    with deadline.until(deadline.Deadline()):
        checked(CURABLE, fixed=lambda *_, **__: NOTHING)
        with patch("reflite.repair.fix.fix", slow):
            found = reflite.check(tmp_path / "m.tflite", targets=["cpu", "micro"], seconds=seconds)
    assert [(row.result, row.may_be_fixable) for row in found.rows] == [("wrong", False), (second, False)]


def test_the_nodes_of_a_finding_are_those_of_its_first_subgraph():
    sites = [SimpleNamespace(index=index, op="ABS", plan=SimpleNamespace(number=index % 2)) for index in range(3)]
    assert located(sites)["nodes"] == (0, 2)


def test_targets_share_one_reference_run(tabled):
    tabled()
    feeds, shared = feeds_for(MODEL, X), {"reference": Reference(), "budget": NO_RUNTIME}
    first, second = (assess(MODEL, each, feeds, **shared).parts[0].case for each in (CPU, GPU16))
    assert first.observed is second.observed


def test_every_check_and_every_signature_counts_also_for_another_version_of_the_file(monkeypatch, install, tmp_path):
    monkeypatch.setattr(steps, "CHECKS", [lambda case: [], lambda case: [WRONG] if any(case.sites("TANH")) else []])
    graphs = MODEL.main, MODEL.main, chain([1, 4], node("ABS"), node("TANH")).main
    signatures = tuple(Signature(f"s{n}", n, (("x", 0),), (("y", 2),)) for n in range(3))
    model = replace(MODEL, subgraphs=graphs, signatures=signatures)
    found = assessed(model)
    for each in found, found.again(replace(model), NO_RUNTIME):
        assert [part.result for part in each.parts][1:] == ["right", "wrong"]
    assert assessment_of(("table",), ("table", WRONG)).causes == [WRONG]
    install()
    reflite.save(model, path := tmp_path / "m.tflite")
    assert [reflite.check(path, targets=["cpu"], signature=each).passed for each in ("s1", "s2")] == [True, False]


def test_experiments_are_repeated_where_the_tables_found_other_faults(tabled):
    feeds, shared, seen = feeds_for(MODEL, X), {"reference": Reference(), "budget": NO_RUNTIME}, []
    changes = {"rule": rules.COARSE_SCALE}, {"severity": "error"}, {"subgraph": 1}, {"nodes": (1,)}, {"blamed_node": 1}
    for last in WRONG, WRONG, *(replace(WRONG, **each) for each in changes):
        tabled(SLOW, last, experiment=lambda case, known: seen.append(known) or [])
        assess(MODEL, CPU, feeds, **shared)
    assert len(seen) == 6


def test_the_repair_is_tried_for_the_rows_own_target_and_settings(checked):
    asked = {}
    checked(
        CURABLE, fixed=lambda *_, **options: asked.update(options) or CURED, targets=["micro"], tolerance=0.5, seed=3
    )
    assert asked == {"runtime": "micro", "tolerance": 0.5, "seed": 3, "float_model": None}


def test_a_file_that_cannot_be_read_is_unknown_on_every_target(tmp_path):
    assert [row.result for row in reflite.check(tmp_path / "no.tflite", targets=["cpu", "micro"]).rows] == [
        "unknown"
    ] * 2


def test_a_defect_that_is_asked_for_is_sought_and_every_signature_has_its_trials(declare, install):
    declare("wrong", on=Releases("2.14"))
    assert [each.defect for each in assessed(also=frozenset(["made-up"])).findings] == ["made-up"]
    install(Fake())
    assert len(assess(MODEL, CPU, feeds_for(MODEL, X) * 2).trials) == 2
