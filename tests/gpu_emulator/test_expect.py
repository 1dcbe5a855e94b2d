"""What `gpu` expects: over signatures, subgraphs, releases and given values."""

from dataclasses import replace

import numpy as np
import pytest

import reflite
from reflite.backends.process.accelerator import Accelerator
from reflite.fuzz.examples import Example
from reflite.fuzz.judge import Judge
from reflite.model.graph import Signature
from reflite.report.gpu import gpu_json, gpu_sheet
from reflite.report.terminal import sheet_text
from reflite.targets.defects.gpu.releases import OLDER_RULES
from reflite.targets.target import Target
from tests.gpu_emulator.asking import decide
from tests.gpu_emulator.graphs import built, inputs_of
from tests.support import Q


def text_of(model, *inputs, **options):
    return " ".join(sheet_text(gpu_sheet(reflite.gpu(model, *inputs, **options), "m", model)).split())


def two_signatures():
    """The second takes the softmax of a vector, which the delegates get wrong."""
    sound, faulty = built(lambda b: b.op("ABS", b.x())), built(lambda b: b.op("SOFTMAX", b.x(3), beta=1.0))
    signatures = tuple(Signature(key, n, (("x", 0),), (("y", 1),)) for n, key in enumerate(("sound", "faulty")))
    return replace(sound, subgraphs=(sound.main, faulty.main), signatures=signatures)


def branching(op):
    def make(b):
        x, branch = b.x(3), b.subgraph("branch")
        branch.returns(branch.op(op, branch.input("x", [3])))
        return b.ops("IF", b.x(1, dtype=bool), x, outputs=[x.spec], then_subgraph_index=1, else_subgraph_index=1)

    return built(make)


@pytest.mark.parametrize(("signature", "expect"), [(None, "wrong"), ("sound", "right"), ("faulty", "wrong")])
def test_every_signature_counts(signature, expect):
    assert reflite.gpu(two_signatures(), signature=signature).expect == expect


def test_a_later_signature_is_named_with_the_files_numbers():
    model = two_signatures()
    assert "node 0 (SOFTMAX), in subgraph 1" in text_of(model)
    (later,) = gpu_json(reflite.gpu(model))["signatures"]
    assert (later["signature"], later["subgraph"], later["expect"]) == ("faulty", 1, "wrong")


@pytest.mark.parametrize(
    ("op", "expect", "code"), [("SOFTMAX", "wrong", "gpu-miscompute"), ("FLOOR", "fails", "gpu-init")]
)
def test_a_branch_is_delegated_too(op, expect, code):
    assert reflite.gpu(branching(op), backend="opencl").expect == expect
    findings = reflite.explain(branching(op), backend="opencl", static=True).findings
    assert (code, 1, 0) in {(each.code, each.subgraph, each.node) for each in findings}


def test_the_first_line_and_the_other_settings():
    model = built(lambda b: b.op("CUMSUM", b.x(), np.int32(1)))
    assert text_of(model).startswith("Expect: right, with the classic GPU delegate on OpenCL in fp32.")
    assert "OpenCL: no known fault in mixed (not run); fails in fp16 (float16-cumsum). OpenGL: f" in text_of(model)
    assert "OpenGL" not in text_of(model, backend="opencl")


@pytest.mark.parametrize(("value", "expect"), [(1, "right"), (-2e4, "wrong")])
def test_some_defects_need_the_values(value, expect):
    model = built(lambda b: b.pool("MAX_POOL_2D", b.x(1, 2, 2, 4)))
    assert reflite.gpu(model, [np.full((1, 2, 2, 4), value, np.float32)]).expect == expect
    assert "Some values would bring out low-maximum" in text_of(model)


def test_inputs_that_hide_a_defect_do_not_clear_the_model():
    model, positive = built(lambda b: b.op("LEAKY_RELU", b.x(1, 4), alpha=2.0)), [np.ones((1, 4), np.float32)]
    survey = reflite.gpu(model, positive)
    assert (survey.expect, survey.spared, survey.is_sound) == ("right", True, False)
    assert text_of(model, positive).startswith("Expect: right on these inputs ONLY")
    assert reflite.gpu(model, [-positive[0]]).expect == reflite.gpu(model).expect == "wrong"


def test_the_emulated_run_finds_what_no_entry_names(accelerators):
    model, inputs = built(lambda b: b.chain(b.x(1, 4), "SQRT", "SIGN")), [np.float32([[-1, 1, 4, 9]])]
    findings = reflite.gpu(model, inputs, delegate="litert-gpu", profile="lavapipe").findings
    assert (findings[0].code, findings[0].node) == ("gpu-values", 1)
    assert accelerators["fp32"].run(model, inputs).tensors[2].tolist() == [[0, 1, 1, 1]]


def test_an_overflow_is_wrong_and_outputs_that_are_all_nan_prove_nothing():
    large = [np.full((1, 4), 300, np.float32)]
    assert reflite.gpu(built(lambda b: b.op("SQUARE", b.x(1, 4))), large, precision="fp16").expect == "wrong"
    assert "all NaN" in text_of(built(lambda b: b.op("ADD", b.x(1, 4), [np.nan])), precision="fp16")


OLDER = [
    (lambda b: b.op("CUMSUM", b.x(), np.int32(1)), "2.9", "2.10"),
    (lambda b: b.op("LOGICAL_AND", b.x(dtype=bool), b.x(dtype=bool)), "2.11", "2.12"),
    (lambda b: b.op("GELU", b.x()), "2.12", "2.16"),
    (lambda b: b.op("RELU_0_TO_1", b.x()), "litert-2.0", None),
    (lambda b: b.depthwise(b.x(), multiplier=2), "litert-2.0", None),
    (lambda b: b.op("SELECT_V2", b.x(2, 4, dtype=bool), b.w(2, 4), b.w(1)), "litert-2.1", "litert-2.2"),
    (lambda b: b.op("SELECT_V2", b.x(2, 4, dtype=bool), b.w(1), b.w(2, 4)), "litert-2.1", "litert-2.2"),
]


@pytest.mark.parametrize(("rule", "case"), [*zip(OLDER_RULES, OLDER, strict=True)])
def test_an_old_release_has_its_own_rules(rule, case):
    make, old, new = case
    refused = [[b.rule for b in decide(built(make), runtime=runtime).nodes[0].broken][:1] for runtime in (old, new)]
    assert (refused[0], refused[1] == ["in-this-release"]) == (["in-this-release"], False)


@pytest.mark.parametrize(
    "make", [lambda b: b.pad(b.x(), -np.inf), lambda b: b.op("SOFTMAX", b.op("MUL", b.x(), [6e4]), beta=1.0)]
)
def test_infinite_float_capping(accelerator, make):
    model = built(make)
    inputs, target = inputs_of(model), Target.of(delegate="litert-gpu", precision="fp16", infinite_float_capping=True)
    with Accelerator(infinite_float_capping=True) as capped:
        real, uncapped = (each.run(model, inputs).tensors[model.main.outputs[0]] for each in (capped, accelerator))
    np.testing.assert_allclose(target.program(model).run(inputs)[0], real, atol=1e-3)
    assert not np.allclose(real, uncapped)


def test_the_fuzzer_knows_the_gpus_defects(accelerators):
    model = built(lambda b: b.op("SOFTMAX", b.x(3), beta=1.0))
    outcome = Judge(accelerators["fp32"]).compare(Example(model, tuple(inputs_of(model)), (("SOFTMAX", "float32"),)))
    assert (outcome.status, outcome.kind) == ("known", "rank-1-softmax")


@pytest.mark.parametrize(("got", "node"), [("8", 1), ("2", 0), ("8 values with divergent batch sizes", 0)])
def test_the_logs_batch_size_picks_the_node(got, node):
    model = built(lambda b: b.op("RESHAPE", b.op("RESHAPE", b.x(1, 32), [2, 16]), [8, 4]))
    log = f"Falling back to OpenGL\nTfLiteGpuDelegate Init: Batch size mismatch, expected 1 but got {got}"
    first = reflite.explain(model, log=log, static=True).findings[0]
    assert (first.code, first.node) == ("gpu-init", node)


def test_a_cast_keeps_the_stored_integers_of_int16(accelerators):
    model = built(lambda b: b.op("CAST", b.op("CAST", b.x(1, 4), dtype=np.int16, quant=Q(0.3)), dtype=np.float32))
    inputs = [np.float32([[-7, 1, 4, 900]])]
    assert reflite.gpu(model, inputs, delegate="litert-gpu").expect == "right"
    assert accelerators["fp32"].run(model, inputs).tensors[2].tolist() == inputs[0].tolist()


def test_the_failure_is_told_before_earlier_wrong_values():
    text = text_of(built(lambda b: b.op("FLOOR", b.op("SOFTMAX", b.x(3), beta=1.0))))
    assert 0 < text.index("error[opencl-no-selector]") < text.index("error[rank-1-softmax]")


def test_small_int16_values_that_are_lost_do_not_count_as_spared():
    b = reflite.ModelBuilder()
    x = b.input("x", [1, 2, 2, 4], np.int16, reflite.Quantization.of(0.001))
    model = b.build(b.op("PAD", x, [[0, 0], [1, 1], [0, 0], [0, 0]]))
    assert reflite.gpu(model, np.full((1, 2, 2, 4), 900, np.int16), delegate="litert-gpu").expect == "wrong"
