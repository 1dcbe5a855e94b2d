import numpy as np
import pytest

from reflite.diagnose.gpu import gpu
from reflite.kernels.dtypes import RESOURCE
from reflite.kernels.shape import Shape
from reflite.kernels.spec import Spec
from tests.gpu_emulator.asking import blame, check_constants, emulated_program
from tests.gpu_emulator.graphs import IMAGE, Net, built, inputs_of


def filled(value, shape=IMAGE):
    return [np.full(shape, value, np.float32)]


def norm(b):
    return b.rms_norm(b.op("ABS", b.x()))


def cancelling(b):
    weights = np.float32([1, 1, -1, -1]).reshape(1, 2, 2, 1)
    return b.op("CONV_2D", b.x(1, 2, 2, 1), weights, [0.0], padding="VALID", activation="RELU6")


OVERFLOWS = {
    "a square that ends in clean zeros": (norm, filled(300), (1, "result", 90000, False)),
    "inside an accumulator": (cancelling, filled(4e4, (1, 2, 2, 1)), (0, "accumulator", 80000, True)),
    "a saturating store": (lambda b: b.op("SUM", b.x(1, 4), [1]), filled(2e4, (1, 4)), (0, "result", 80000, True)),
    "an input": (norm, filled(1e5), (0, "input", 1e5, False)),
    "a constant": (lambda b: b.op("ADD", b.x(), [-1e9]), filled(1), (0, "constant", 1e9, False)),
}


@pytest.mark.parametrize(("make", "inputs", "want"), OVERFLOWS.values(), ids=OVERFLOWS)
def test_the_first_overflow(make, inputs, want):
    result = blame(built(make), inputs, delegate="litert-gpu")
    fault = result.first("overflow")
    assert (fault.node, fault.place, fault.value, fault.hidden) == want
    assert result.nodes[fault.node].headroom < 1


def test_a_nan_comes_after_its_cause():
    model = built(lambda b: b.op("SUB", b.op("SQUARE", x := b.x()), b.op("EXP", b.op("MUL", x, [0.04]))))
    result = blame(model, filled(300))
    assert [(fault.kind, fault.node) for fault in result.faults] == [("overflow", 0), ("nan", 3)]
    assert result.error == np.inf


def test_a_nan_that_float32_makes_too_is_not_blamed():
    assert blame(built(lambda b: b.op("SQRT", b.x())), filled(-1)).faults == ()


def test_underflow():
    fault = blame(built(norm), filled(1e-4)).first("underflow")
    assert (fault.node, fault.value) == (1, pytest.approx(1e-8))


def test_harmless_infinities_are_not_blamed():
    assert blame(built(lambda b: b.op("LOGISTIC", b.x())), filled(-12), delegate="litert-gpu").faults == ()
    model = built(lambda b: b.layer_norm(b.x()))
    assert blame(model, inputs_of(model, -1000, 1000)).faults == ()


def lossy(b):
    """Node 2 loses the low bits of its input, and node 3 exposes that."""
    return b.chain(b.op("SUB", b.op("ADD", b.chain(b.x(), "ABS", "SQRT"), [1000.0]), [1000.0]), "NEG", "EXP")


def test_own_error_points_at_the_cancellation():
    model = built(lossy)
    result = blame(model, inputs_of(model))
    assert max(result.nodes, key=lambda node: node.own_error).index == 3
    assert result.nodes[2].headroom == pytest.approx(65.4, abs=0.1)


@pytest.mark.parametrize(
    ("make", "scale", "tolerance", "want"),
    [(lossy, 1, 0.01, (2, 3)), (lossy, 1, 10, ()), (norm, 400, 0.01, (1, 2, 3, 4))],
)
def test_nodes_to_keep(make, scale, tolerance, want):
    model = built(make)
    inputs = inputs_of(model, -2 * scale, 2 * scale)
    keep = gpu(model, inputs, precision="fp16", tolerance=tolerance).keep
    assert keep.nodes == want
    [got], [exact] = (
        emulated_program(model, **o).run(inputs) for o in ({"precision": "fp16", "keep_float32": want}, {})
    )
    by_peak, by_length = (
        np.linalg.norm((got - exact).ravel(), p) / np.linalg.norm(exact.ravel(), p) for p in (np.inf, 2)
    )
    assert keep.error >= 0.999 * max(by_peak, by_length)
    assert keep.error <= tolerance


CONSTANTS = {
    "a mask": (lambda b: b.op("ADD", b.x(1, 2), [0, -1e9]), [("overflow", 0, -1e9)]),
    "an epsilon": (lambda b: b.rms_norm(b.x(), 2.0**-40), [("underflow", 2, 2.0**-40)]),
    "an epsilon inside a float32 kernel": (lambda b: b.layer_norm(b.x(), 2.0**-40), []),
    "a tiny weight among others": (lambda b: b.op("MUL", b.x(1, 2), [1, 1e-12]), []),
    "a constant on the CPU": (lambda b: b.op("ATAN2", b.x(1, 2), [[0, 1e9]]), []),
}


@pytest.mark.parametrize(("make", "want"), CONSTANTS.values(), ids=CONSTANTS)
def test_constants(make, want):
    assert [(fault.kind, fault.node, fault.value) for fault in check_constants(built(make))] == want


def squaring_loop(with_a_scalar=False):
    """x becomes (x + 0)^2, three times."""
    b = Net()
    count, x = b.constant(np.int32(0)), b.x(1, 4)
    test, body = b.subgraph("test"), b.subgraph("body")
    step, _ = test.input("step", [], np.int32), test.input("x", [1, 4])
    test.returns(test.op("LESS", step, np.int32(3)))
    step, value = body.input("step", [], np.int32), body.input("x", [1, 4])
    squared = body.op("SQUARE", body.op("ABS", value))
    if with_a_scalar:  # the classic delegate takes it, and then cannot build it
        squared = body.op("MUL", squared, body.op("ABS", body.op("CAST", step, dtype=np.float32)))
    body.returns(body.op("ADD", step, np.int32(1)), squared)
    made = b.ops("WHILE", count, x, outputs=[count.spec.like([]), x.spec], cond_subgraph_index=1, body_subgraph_index=2)
    return b.build(made[1])


def test_an_overflow_in_a_loop_is_named_and_kept_in_float32():
    survey = gpu(squaring_loop(), filled(5, (1, 4)), precision="fp16", tolerance=0.01)
    fault = survey.blame.first("overflow")
    assert (survey.expect, fault.op, fault.value, survey.keep.nodes) == ("wrong", "WHILE", 5**8, (fault.node,))
    assert "node 1 (SQUARE) of subgraph 2" in fault.text
    assert gpu(squaring_loop(), filled(2, (1, 4)), precision="fp16").expect == "right"


def test_a_loop_whose_body_the_delegate_cannot_build_fails_in_float16_too():
    survey = gpu(squaring_loop(with_a_scalar=True), filled(5, (1, 4)), precision="fp16")
    assert (survey.verdict.error, survey.verdict.is_built, survey.result) == (None, False, "fails")


def test_an_overflow_that_the_state_builds_up_is_found():
    b = Net()
    handle = b.ops("VAR_HANDLE", outputs=[Spec(RESOURCE, Shape(()))], shared_name="total")[0]
    start = b.subgraph("start")
    again = start.ops("VAR_HANDLE", outputs=[Spec(RESOURCE, Shape(()))], shared_name="total")[0]
    start.ops("ASSIGN_VARIABLE", again, np.zeros((1, 4), np.float32), outputs=[])
    start.returns()
    b.ops("CALL_ONCE", outputs=[], init_subgraph_index=1)
    total = b.op("ADD", b.op("READ_VARIABLE", handle, dtype=np.float32, shape=[1, 4]), b.x(1, 4))
    b.ops("ASSIGN_VARIABLE", handle, total, outputs=[])
    model, options = b.build(total), {"precision": "fp16", "tolerance": 0.01}
    assert gpu(model, samples=[filled(3e4, (1, 4))] * 2, **options).expect == "right"
    survey = gpu(model, samples=[filled(3e4, (1, 4))] * 3, **options)
    fault = survey.blame.first("overflow")
    assert (survey.expect, fault.op, fault.value, survey.keep.nodes) == ("wrong", "ADD", 9e4, (fault.node,))
    assert "float16-overflow" in [finding.code for finding in survey.findings]
