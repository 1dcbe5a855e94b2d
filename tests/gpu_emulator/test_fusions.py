"""The passes that fold, fuse and link nodes: the verdict near each pattern, and the repair of each fault."""

import numpy as np
import pytest

import reflite
from bench.gpu_fuzz import expected, result_of
from bench.gpu_patterns import PATTERNS, near_a_pattern
from reflite.report.gpu_passes import PASSES
from reflite.runtime.program import Program
from reflite.targets.defects.defect import all_defects
from reflite.targets.defects.examples import ExampleBuilder
from reflite.targets.defects.gpu.declare import noise
from tests.gpu_emulator.asking import decide
from tests.gpu_emulator.graphs import built
from tests.gpu_emulator.test_hazards import each_case, is_far

MODULES = ("folds", "fusions", "infinities")
ADRENO = {"backend": "opencl", "device": "adreno"}


def is_of_a_pass(known, target):
    module = getattr(known.affects, "func", known.affects).__module__
    return module.endswith(MODULES) or known.code == "wide-cast-output"


@each_case(is_of_a_pass)
def test_each_fault_is_repaired(known, target, request):
    model, inputs = known.example(ExampleBuilder())
    fixed = reflite.fix(model, inputs, **target.options).model
    assert target.delegation(fixed).verdict.expect == "right"
    assert target.delegation(fixed).verdict.outcome == "full"
    wanted = Program(model).run(inputs)
    assert not is_far(target.program(fixed).run(inputs), wanted)
    if target.delegate == "litert-gpu":
        real = request.getfixturevalue("accelerators")[target.precision].run(fixed, inputs).tensors
        assert not is_far([real[tensor] for tensor in fixed.main.outputs], wanted)


@pytest.mark.parametrize("pattern", PATTERNS)
def test_the_verdict_near_a_pattern_is_the_real_one(accelerators, pattern):
    for seed in "ab":
        case = near_a_pattern(pattern, seed)
        assert expected(case, "fp32") == result_of(accelerators["fp32"].run(*case), case)


def masked(mask, heads=2):
    return built(lambda b: b.op("SOFTMAX", b.op("ADD", b.x(1, heads, 4, 4), np.float32([0, 0, 0, mask])), beta=1.0))


@pytest.mark.parametrize(
    ("model", "options", "expect"),
    [
        (masked(-3e38), {**ADRENO, "precision": "fp32"}, "wrong"),
        (masked(-1e9), {**ADRENO, "precision": "fp32"}, "right"),
        (masked(-1e9), {**ADRENO, "precision": "fp16"}, "wrong"),
        (masked(-1e4), ADRENO, "right"),
        (masked(-np.inf, heads=1), ADRENO, "right"),
        (masked(-np.inf), {"backend": "opencl", "device": "mali"}, "right"),
        (masked(-np.inf), {"delegate": "litert-gpu"}, "right"),
    ],
)
def test_which_masks_break_softmax(model, options, expect):
    assert decide(model, **options).expect == expect


def test_a_mask_among_the_inputs_shows_only_on_them():
    model = built(lambda b: b.op("SOFTMAX", b.x(1, 2, 4, 4), beta=1.0))
    x = np.zeros((1, 2, 4, 4), np.float32)
    assert reflite.gpu(model, [x], **ADRENO).expect == "right"
    x[..., 3] = -np.inf
    survey = reflite.gpu(model, [x], **ADRENO)
    assert (survey.expect, [(fault.code, fault.evidence) for fault in survey.verdict.faults]) == (
        "wrong",
        [("masked-softmax", "read")],
    )


def test_infinite_padding_that_a_pool_takes_in_is_sound():
    stem = built(lambda b: b.op("MAX_POOL_2D", b.pad(b.x(), -np.inf), filter_height=3, filter_width=3))
    assert decide(stem, delegate="litert-gpu").expect == "right"


def test_the_list_of_passes_names_only_defects_that_exist():
    named = {code for passes in PASSES.values() for each in passes for code in each.defects.split()}
    assert named <= {each.code for each in all_defects()}


@pytest.mark.parametrize(("last", "expect"), [(0.0, "right"), (1.0, "wrong")])
def test_a_mask_that_was_not_folded_counts_by_its_value(last, expect):
    def attention(b):
        mask = b.op("BROADCAST_TO", b.op("MUL", [0.0, 0.0, 0.0, last], np.float32(-3e38)), [1, 2, 4, 4])
        return b.op("SOFTMAX", b.op("ADD", b.x(1, 2, 4, 4), mask), beta=1.0)

    assert decide(built(attention), **ADRENO).expect == expect


@pytest.mark.parametrize("order", [1, -1])
def test_slopes_collide_beside_a_skip_connection(accelerators, order):
    b = ExampleBuilder()
    x = b.op("CONV_2D", b.fed(noise(1, 2, 2, 4)), noise(4, 1, 1, 4), noise(4))
    case = b.one("SUB", *[x, b.op("LEAKY_RELU", b.op("PRELU", x, noise(4)), alpha=0.3)][::order])
    assert expected(case, "fp32") == result_of(accelerators["fp32"].run(*case), case) == "wrong"
