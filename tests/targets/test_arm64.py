"""Arm's defects and their repairs. After `reflite targets --install arm64`, they are held against the real wheel."""

from dataclasses import replace

import numpy as np
import pytest

import reflite
from reflite.backends.process import arm64
from reflite.measure.gap import gap_between
from reflite.model.graph import Buffer
from reflite.rewrites.change import repair_of
from reflite.runtime.program import Program
from reflite.runtime.site import Site
from reflite.targets.defects.defect import all_defects
from reflite.targets.defects.examples import ExampleBuilder
from reflite.targets.target import Target
from tests.diagnose.faults import chain, node

ARM = Target.of("arm64")
TABLE = {each.code: each for each in all_defects(gpu=False)}
OWN = [code for code, each in TABLE.items() if each.on(ARM) and not each.on(Target())]
SPARED = [code for code, each in TABLE.items() if each.on(Target()) and not each.on(ARM)]


def example(code):
    return TABLE[code].example(ExampleBuilder())


def squares(entry=b"fp16accfp16"):
    model = chain([1, 4], node("SQUARE"), node("SQRT"))
    return replace(model, metadata=(("reduced_precision_support", Buffer(memoryview(entry))),))


def long_sum(terms):
    return chain([1, terms], node("FULLY_CONNECTED", np.ones((1, terms), "e"), None), dtype=np.float16)


@pytest.mark.parametrize("code", OWN)
def test_a_defect_is_found_on_arm_alone(code):
    model, inputs = example(code)
    found = {runtime: reflite.explain(model, inputs, runtime=runtime) for runtime in ("arm64", None)}
    assert (found["arm64"].result, found["arm64"].findings[0].defect) == (
        "wrong" if TABLE[code].effect == "wrong" else "fails",
        code,
    )
    assert code not in [each.defect for each in found[None].findings]
    assert not TABLE[code].workaround or reflite.fix(model, inputs, runtime="arm64").result == "right"


@pytest.mark.parametrize("code", SPARED)
def test_a_defect_of_x86_is_not_reported(code):
    assert code not in [each.defect for each in reflite.explain(*example(code), runtime="arm64").findings]


@pytest.mark.parametrize(
    ("model", "value", "result"),
    [
        (squares(), 300, "wrong"),
        (squares(), 3, "right"),
        (squares(b"fp16accfp32"), 300, "right"),
        (long_sum(4096), 1, "wrong"),
        (long_sum(64), 1, "right"),
    ],
)
def test_float16_arithmetic_is_emulated_and_repaired(model, value, result):
    tensor = model.main.tensors[model.main.inputs[0]]
    inputs = [np.full(tensor.shape, value, tensor.dtype)]
    assert reflite.explain(model, inputs, runtime="arm64").result == result
    assert reflite.fix(model, inputs, runtime="arm64").result == "right"


def test_the_default_row_costs_no_further_run(tmp_path, monkeypatch):
    reflite.save(chain([4], node("ABS")), path := tmp_path / "model.tflite")
    start, runs = Program.start, []
    monkeypatch.setattr(Program, "start", lambda *given, **more: runs.append(1) or start(*given, **more))

    def count(*targets):
        runs.clear()
        assert reflite.check(path, np.arange(4, dtype="f"), targets=targets).passed
        return len(runs)

    assert count("cpu", "arm64") == count("cpu")


@pytest.fixture(scope="module")
def cores():
    if reason := arm64.missing() or (arm64.is_native() and "the cores of qemu are needed"):
        pytest.skip(reason)
    yield (runners := arm64.runners(ARM, 0, None))
    for each in runners:
        each.close()


def is_wrong(runner, model, inputs):
    if (run := runner.run(model, inputs)).failure:
        return True
    got, wanted = run.tensors[model.main.outputs[0]], reflite.run(model, inputs)[0]
    return bool(gap_between(got, wanted).error > 0.02 or (np.isfinite(got) != np.isfinite(wanted)).any())


@pytest.mark.parametrize("code", OWN)
def test_the_real_cores_that_it_names_have_it_and_the_repair_cures_them(code, cores):
    known, (model, inputs) = TABLE[code], example(code)
    named = [each.name.rpartition("-")[2].upper() in known.processor for each in cores]
    assert [is_wrong(each, model, inputs) for each in cores] == named
    if known.workaround:
        repaired = repair_of([Site(Program(model).plan(), 0)], known.workaround).apply(model)
        assert not any(is_wrong(each, repaired, inputs) for each in cores)
