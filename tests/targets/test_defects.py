"""Each known defect still reproduces, on just the kernel sets that it names, and is cited where it applies."""

import platform
from dataclasses import replace

import numpy as np
import pytest

import reflite
from reflite.backends.local import Local
from reflite.backends.process.official import KERNEL_SETS, Official
from reflite.fuzz.witness import Ours, Witnesses, by_definition
from reflite.kernels.numerics.quantization import dequantize
from reflite.measure.gap import gap_between
from reflite.model.binding import quantization_of
from reflite.runtime.program import Program
from reflite.runtime.site import Site
from reflite.targets.defects.defect import all_defects
from reflite.targets.defects.examples import ExampleBuilder
from reflite.targets.defects.where import KernelSets
from reflite.targets.target import Target
from tests.support import run_official

CURRENT = {each.code: each for each in all_defects() if isinstance(each.on, KernelSets)}
COPIED = [code for code, each in CURRENT.items() if each.is_copied]
SIMD = " ".join(np.show_config(mode="dicts").get("SIMD Extensions", {}).get("found", ()))
IS_X86 = platform.machine().lower() in ("x86_64", "amd64")
HAS_AVX512 = "AVX512" in SIMD or "V4" in SIMD
IS_THIS_PROCESSOR = {
    "": True,
    "x86-64": IS_X86,
    "x86-64 with AVX2 but not AVX-512": ("AVX2" in SIMD or "X86_V3" in SIMD) and not HAS_AVX512,
    "x86-64 with AVX-512": HAS_AVX512,
}
CRASH_TRIES = 6
PATTERNED_MEMORY = "glibc.malloc.tcache_count=0:glibc.malloc.perturb=165"
"""Fresh memory is filled with a pattern, so that an output that is never written cannot be right by chance."""


def example(code):
    return CURRENT[code].example(ExampleBuilder())


def started(kernels, **environment):
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"GLIBC_TUNABLES": PATTERNED_MEMORY, **environment}.items():
            patch.setenv(name, value)
        return Official(kernels, timeout=10)


@pytest.fixture(scope="module")
def runtimes():
    each = {kernels: started(kernels) for kernels in KERNEL_SETS}
    yield each
    for runtime in each.values():
        runtime.close()


def diverges(runtime, model, inputs, ours):
    run = runtime.run(model, inputs)
    pairs = [] if run.failure else [(run.tensors[i], ours[i]) for i in model.main.outputs]
    return not pairs or any(gap_between(a, b).error > 0.02 or (np.isinf(a) != np.isinf(b)).any() for a, b in pairs)


def goes_out_of_bounds(kernels, model, inputs, ours):
    """What such an access hits depends on the heap, so it is tried in new processes, whose heaps differ.

    From the second on, glibc also marks the end of each block, and aborts if a mark was overwritten.
    """
    marking = {"LD_PRELOAD": "libc_malloc_debug.so.0", "GLIBC_TUNABLES": f"{PATTERNED_MEMORY}:glibc.malloc.check=3"}
    for number in range(CRASH_TRIES):
        with started(kernels, HEAP_PADDING="x" * 1000 * number, **(marking if number else {})) as runtime:
            if diverges(runtime, model, inputs, ours):
                return True
    return False


@pytest.mark.parametrize("code", CURRENT)
def test_it_still_reproduces(code, runtimes):
    known, (model, inputs) = CURRENT[code], example(code)
    ours = Local().run(model, inputs, keep_all=True)
    assert ours.failure is None
    site = Site(Program(model).plan(), 0).holding(ours.tensors)
    assert [each for each in Target(kernels=known.on.names[0]).defects if each.applies(site)] == [known]
    if known.effect == "crash":
        for kernels in known.on.names:
            assert not IS_THIS_PROCESSOR[known.processor] or goes_out_of_bounds(kernels, model, inputs, ours.tensors)
        return
    differing = {kernels for kernels, runtime in runtimes.items() if diverges(runtime, model, inputs, ours.tensors)}
    named = {name for name in runtimes if any(each.applies(site) for each in Target(kernels=name).departures)}
    if IS_THIS_PROCESSOR[known.processor]:
        assert differing == named
    elif not known.is_copied:
        assert differing <= named


@pytest.fixture(scope="module")
def witnesses():
    yield (started := Witnesses(timeout=10))
    started.close()


@pytest.mark.parametrize("code", [code for code in CURRENT if code not in COPIED])
def test_a_witness_confirms_our_result_and_would_refuse_another(code, witnesses):
    model, inputs = example(code)
    program = Program(model)
    frame = program.start(inputs, keep=True)
    step, *_ = program.steps(frame)
    site = Site(frame.plan, 0).holding(frame.values)
    ours = Ours(site, step.inputs, step.outputs)

    def fault(node):
        return (witnesses.heard(node, inputs, frame.values) or by_definition(node, integer_cells=True)).fault

    assert fault(ours) is None
    first, *others = step.outputs
    with np.errstate(all="ignore"):
        other = ~first if first.dtype == bool else (np.nan_to_num(first) * -7 + 50).astype(first.dtype)
    wrong = replace(ours, results=[other if first.size else np.zeros(1, first.dtype), *others])
    assert fault(wrong)


def real_outputs(model, inputs, calls):
    (stored,), quant = (
        run_official(model, inputs, calls=calls),
        quantization_of(model.main.tensors, model.main.outputs[0]),
    )
    return dequantize(stored, quant) if quant else stored


def lstm_by_definition(model, inputs, calls):
    """Coupled gates, with peepholes or with layer norm, and a projection."""
    tensors, (node,) = model.main.tensors, model.main.nodes
    w = {
        n: dequantize(tensors[t].array(), tensors[t].quant)
        for n, t in enumerate(node.inputs)
        if t >= 0 and tensors[t].is_constant
    }
    x, h, c = dequantize(inputs[0], tensors[node.inputs[0]].quant)[0], np.zeros(2), np.zeros(4)

    def gate(n, peephole):
        total = w[n] @ x + w[n + 4] @ h + w.get(peephole, 0) * c
        return (total - total.mean()) / total.std() * w[n + 19] if n + 19 in w else total

    for _ in range(calls):
        forget = 1 / (1 + np.exp(-gate(2, 10)))
        c = forget * c + (1 - forget) * np.tanh(gate(3, None))
        h = w[16] @ (np.tanh(c) / (1 + np.exp(-gate(4, 11))))
    return h


def stretched(row):
    return np.interp(np.arange(224) / 7, np.arange(32), row.ravel()).reshape(1, 1, 224, 1)


MEANT = {
    "per-channel-integer-matmul": lambda x: (x - 9.0) * 2 / 127 @ np.array([[9, 70], [80, -16]]).T * 0.01,
    "unscaled-stablehlo": lambda a, b: (a - 9.0) * (b - 9.0) * (2 / 127) ** 2,
    "unscaled-pool": lambda x: (x.max() - 9.0) * 2 / 127,
    "tiny-quotient": lambda a, b: a * 1e-3 / b,
    "log-softmax-cutoff": lambda x: [0, -15.625],
    "int8-resize-drift": lambda x: stretched(x / 127),
    "int16-resize-drift": lambda x: stretched(x / 32767),
    "quantize-overflow": lambda x: [1, 13.2, -12.3],
    "ignored-tanh": lambda a, b: np.tanh(a + b),
}


@pytest.mark.parametrize("code", COPIED)
def test_a_copied_defect_is_found_and_its_repair_computes_what_was_meant(code):
    (model, inputs), calls = example(code), 1 if code in MEANT else 3
    found = reflite.explain(model, inputs, runtime="reference").findings
    findings = (each for root in found for each in (root, *root.consequences))
    assert code in [finding.defect for finding in findings]
    fixed = reflite.fix(model, inputs, only=[code]).model
    meant = MEANT[code](*inputs) if code in MEANT else lstm_by_definition(model, inputs, calls)
    quant = quantization_of(model.main.tensors, model.main.outputs[0])
    step = quant.scale if quant else 1e-6
    assert np.abs(real_outputs(fixed, inputs, calls) - meant).max() <= step
    program = Program(model)
    (copied,) = [program.run(inputs) for _ in range(calls)][-1]
    assert np.abs((dequantize(copied, quant) if quant else copied) - meant).max() > 2 * step


@pytest.mark.parametrize(
    ("code", "runtime", "severity"), [("lrn-window", "reference", "error"), ("rfft-width-1", None, "warning")]
)
def test_explain_cites_it(code, runtime, severity):
    (finding,) = reflite.explain(example(code).model, runtime=runtime).findings
    assert (finding.code, finding.severity, finding.node) == ("official-bug", severity, 0)
    assert code in finding.message


def test_it_is_cited_where_only_the_run_gives_the_shapes(runtimes):
    b = ExampleBuilder()
    x = b.op("REDUCE_MAX", b.ramp(1, 1, 1, 1, 2, 2), b.fed([0, 1]), shape=[1, 1, 2, 2])
    model, inputs = b.one("LOCAL_RESPONSE_NORMALIZATION", x, radius=1, bias=1, alpha=1)
    assert any("lrn-window" in note for note in reflite.diff(model, inputs, against=runtimes["reference"]).notes)


def test_explain_is_silent_where_only_the_values_could_tell():
    assert not reflite.explain(example("hlo-extreme-nan").model).findings


def test_explain_accounts_for_the_error_of_a_resized_slice(runtimes):
    b = ExampleBuilder()
    model = b.one("SLICE", b.ramp(3), [1], [-1]).model
    larger = ExampleBuilder()
    larger.ramp(4)
    log = runtimes["builtin"].run(model, larger.values).failure.message
    assert not reflite.explain(model).findings
    findings = reflite.explain(model, larger.values, log=log).findings
    assert any("slice-stored-shape" in finding.message for finding in findings)
    assert "unexplained" not in {finding.code for finding in findings}


@pytest.mark.parametrize("code", ["lrn-window", "hlo-extreme-nan"])
def test_diff_cites_it(code, runtimes):
    model, inputs = example(code)
    result = reflite.diff(model, inputs, against=runtimes["reference"])
    assert result.first_divergence.node == 0
    assert any(f"has the defect {code}" in note for note in result.notes)


@pytest.mark.skipif(not IS_X86, reason="the defect is that of x86-64")
def test_diff_cites_a_copied_defect_that_the_other_side_lacks(runtimes):
    result = reflite.diff(*example("quantize-overflow"), against=runtimes["xnnpack"])
    assert any("has the defect quantize-overflow" in note for note in result.notes)


@pytest.mark.parametrize(
    "make",
    [
        lambda b: b.one("ABS", b.fed(np.ones([1] * 7, np.float16))),
        lambda b: b.one("SUB", b.fed([1, 2], np.float16), b.fed([2, 1], np.float16), activation="TANH"),
        lambda b: b.one("DEPTHWISE_CONV_2D", b.fed([[[[1]]]], np.float16), np.float16([[[[2]]]]), None),
    ],
)
def test_other_float16_forms_that_xnnpack_leaves(make, runtimes):
    model, inputs = make(ExampleBuilder())
    assert runtimes["xnnpack"].run(model, inputs).failure
    for runtime in (None, "litert-2.2"):
        assert "float16-left-over" in {
            each.code for each in reflite.explain(model, static=True, runtime=runtime).faults
        }
