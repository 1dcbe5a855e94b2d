"""A seeded slice of every property. The long campaign is in docs/fuzzing.md."""

import random
from collections import Counter
from pathlib import Path

import numpy as np
import pytest

import reflite
from reflite.backends.process.accelerator import Accelerator
from reflite.backends.process.official import Official
from reflite.errors import RefliteError, UsageError
from reflite.fuzz import campaign
from reflite.fuzz.examples import Example, Scope, draw_example
from reflite.fuzz.generators.choices import Recorded
from reflite.fuzz.generators.recipes import RECIPES
from reflite.fuzz.judge import Judge
from reflite.kernels.contract import OPS
from reflite.measure.gap import output_error
from reflite.policy.bounds import ONE_NODE
from reflite.rewrites.dequantize import meant_program
from reflite.runtime.program import Program
from reflite.targets.defects.examples import ExampleBuilder
from reflite.targets.names import targets_named
from reflite.targets.releases import CURRENT
from reflite.targets.versions import accepted_versions
from tests.gpu_emulator.asking import decide
from tests.support import Fed, one_op

EVERYTHING = Scope()
ANYTHING_GOES = {"assume": ["small-integers", "finite"], "max_growth": 1e6}
LOGS = sorted((Path(__file__).parents[2] / "examples").glob("*.log"))


def examples(seed, rounds, scope=EVERYTHING, ordinary=True):
    for number, op in enumerate(rounds * list(scope.menu)):
        yield draw_example(Recorded(f"{seed} {number}"), scope, op, ordinary=ordinary)


def test_every_official_kernel_has_a_generator():
    assert set(RECIPES) == {op for op in OPS if accepted_versions(CURRENT, op)}


def test_values_shapes_refusals_and_round_trips():
    result = campaign(cases=12 * len(RECIPES), seed=0, jobs=1)
    assert result.unexplained == []
    assert set(result.coverage) == set(RECIPES)
    assert result.refusals > 50
    assert "invalid" not in result.skipped


@pytest.mark.parametrize(("target", "least"), [("2.7", 8), ("opencl", 35), ("litert-gpu", 25), ("micro", 25)])
def test_repairs_keep_the_outputs_and_remove_their_findings(target, least):
    repaired, (options,) = 0, [each.options for each in targets_named(target).values()]
    with Official("builtin", timeout=20) as official:
        for example in examples(target, 1, Scope(types=("float32", "int32", "int64"), max_nodes=3)):
            model, inputs = example.model, list(example.inputs)
            fixed = reflite.fix(model, inputs or None, static=True, **ANYTHING_GOES, **options)
            assert not [each for each in fixed.rejected if "on its own" in str(each.verification)], example
            if fixed.model is None or official.run(model, inputs).failure:
                continue
            repaired += 1
            left = reflite.explain(fixed.model, inputs or None, static=True, **options).faults
            tabled = [each for each in fixed.remaining if each.rule.phase != "values"]  # `fix` also runs the file
            assert [each.message for each in left] == [each.message for each in tabled], example
            run = official.run(fixed.model, inputs)
            assert run.failure is None, example
            # A repair may take away the rounding of a dynamic-range node's input.
            truths = [truth.run(inputs) for truth in (Program(model), meant_program(Program(model)))]
            for tensor, *wanted in zip(fixed.model.main.outputs, *truths, strict=True):
                errors = (output_error(run.tensors[tensor], each, rounded=False, least_peak=1) for each in wanted)
                assert min(errors) <= ONE_NODE, example
    assert repaired >= least


@pytest.fixture
def accelerator():
    try:
        real = Accelerator(timeout=30)
        real.start()
    except UsageError as error:
        pytest.skip(f"the accelerator does not start: {error}")
    yield real
    real.close()


def test_the_emulator_takes_the_nodes_that_the_real_accelerator_takes(accelerator):
    taken = 0
    for example in examples("gpu", 3, Scope(max_nodes=3)):
        verdict = decide(example.model, delegate="litert-gpu")
        # The accelerator's log does not say in which subgraph a node is.
        if len(example.model.subgraphs) == 1 and not (verdict.error and verdict.error.crashes):
            assert accelerator.choice(example.model).delegated == verdict.delegated, example
            taken += len(verdict.delegated)
    assert taken > 100


def damaged(content, rng):
    data = bytearray(content)
    for _ in range(rng.choice([1, 2, 8])):
        at = rng.randrange(len(data))
        patch = rng.choice([rng.randbytes(1), b"\xff\xff\xff\x7f", b"\xff" * 4, bytes(4), b"9" * 5000, b""])
        data[at : at + (rng.choice([1, 4, 40]) if patch == b"" else min(len(patch), 4))] = patch
    return bytes(data[: rng.randrange(len(data))] if rng.random() < 0.1 else data)


def test_a_damaged_model_gives_a_clear_error_or_is_read():
    rng, outcomes = random.Random(0), Counter()
    for example in examples("damage", 1, ordinary=False):
        content = reflite.to_bytes(example.model)
        for _ in range(10):
            try:
                with reflite.limited(tensor_bytes=1 << 20):
                    Program(reflite.load(damaged(content, rng))).all_plans()
                outcomes["read"] += 1
            except RefliteError:
                outcomes["refused"] += 1
    assert min(outcomes["read"], outcomes["refused"]) > 100


@pytest.mark.parametrize("log", LOGS, ids=lambda path: path.name)
def test_a_damaged_log_gives_a_clear_error_or_is_read(log, tmp_path):
    rng, read = random.Random(0), 0
    for _ in range(100):
        (tmp_path / "log").write_bytes(damaged(log.read_bytes(), rng))
        try:
            read += bool(reflite.explain(log=tmp_path / "log").findings)
        except RefliteError as error:
            assert "log" in str(error)
    assert read


def test_a_defect_of_the_gpu_does_not_excuse_a_wrong_kernel(accelerator, monkeypatch):
    (known,) = [each for each in accelerator.target.defects if each.code == "depth-multiplier"]
    model, inputs = known.example(ExampleBuilder())
    judge, steps = Judge(accelerator), Program.steps
    assert judge.compare(Example(model, tuple(inputs))).status == "known"
    monkeypatch.setattr(
        Program, "steps", lambda *given: (s._replace(outputs=[-7 * y for y in s.outputs]) for s in steps(*given))
    )
    assert judge.compare(Example(model, tuple(inputs))).kind == "witness"
    judge.close()


@pytest.mark.parametrize(("factor", "kind"), [(1, "native-float16"), (1.01, "witness")])
def test_a_float16_sum_that_cancels_is_held_against_float32(factor, kind, monkeypatch):
    terms, ones = np.float16([2048, 1, 1, 1, -2048]).reshape(1, 1, 5, 1), np.ones([1, 1, 5, 1], np.float16)
    model, inputs = one_op("DEPTHWISE_CONV_2D", Fed(terms), ones, np.float16([30]), padding="VALID")
    judge, steps = Judge("reference"), Program.steps
    monkeypatch.setattr(
        Program, "steps", lambda *given: (s._replace(outputs=[factor * y for y in s.outputs]) for s in steps(*given))
    )
    assert judge.compare(Example(model, tuple(inputs))).kind == kind
    judge.close()
