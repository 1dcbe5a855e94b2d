"""What `fix` answers and writes, with a made-up repair in place of the search."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest

import reflite
from reflite import deadline
from reflite.inputs.feed import feeds_for
from reflite.issues import rules
from reflite.repair import fix as fixing
from reflite.repair.fix import Fixed, fix
from reflite.repair.harm import Duel
from reflite.repair.interface import Changed
from reflite.repair.state import State
from reflite.repair.verify import Verification, refused
from reflite.repair.work import Attempt, Work
from reflite.targets.target import Target
from tests.assessment.fakes import (
    CLAIM,
    CPU,
    GPU16,
    Fake,
    X,
    finding,
)
from tests.assessment.test_repaired import NEW, OLD
from tests.assessment.test_trials import ONES
from tests.assessment.test_verdicts import FAILS, SLOW, WRONG
from tests.diagnose.faults import chain, node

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


def test_every_sample_is_part_of_the_result(install):
    install()
    assert fix(chain([1, 4], node("SQRT")), samples=[ONES, -ONES]).result == "wrong"
