"""Quantized nodes against what they mean. The truths here are NumPy's."""

import re
from dataclasses import replace

import numpy as np
import pytest

import reflite
from tests.diagnose.faults import chain, node
from tests.support import Q, draw, run_official

SCORES, KEPT = draw([1, 2, 6, 6]) * 2, np.arange(6) < 3
X = draw([1, 64])


def quantize(scale, zero_point=0, dtype=np.int8):
    return node("QUANTIZE", dtype=dtype, quant=Q(scale, zero_point))


def dequantize(b, x):
    return b.op("DEQUANTIZE", x, dtype=np.float32)


def attention(mask_scale, sum_scale, masked=-32767, kept=None):
    """As ai-edge-quantizer writes it in 16x8."""
    b = reflite.ModelBuilder()
    scores = quantize(2 / 32767, dtype=np.int16)(b, b.input("scores", SCORES.shape))
    zero, lowest = (b.constant(value, np.int16, Q(mask_scale)) for value in (0, masked))
    condition = b.input("kept", [6], bool) if kept is None else kept
    mask = b.op("SELECT_V2", condition, zero, lowest, dtype=np.int16, quant=Q(mask_scale))
    return b.build(dequantize(b, b.op("SOFTMAX", b.op("ADD", scores, mask, quant=Q(sum_scale)), quant=Q(2**-15))))


def cosine(a, b):
    return np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b)


@pytest.mark.parametrize(("scale", "sum_scale", "words"), [(3.05e-14, 2 / 32767, "masks nothing"), (3e4, 3e4, "away")])
def test_a_useless_mask_is_found_and_mended(scale, sum_scale, words):
    model, powers = attention(scale, sum_scale), np.exp(SCORES) * KEPT
    meant, first = powers / powers.sum(-1, keepdims=True), reflite.explain(model, static=True).faults[0]
    assert (first.code, first.node) == ("quantized-mask", 2) and words in first.title
    assert cosine(reflite.run(model, [SCORES, KEPT])[0], meant) < 0.9
    assert cosine(run_official(reflite.fix(model, static=True).model, [SCORES, KEPT])[0], meant) > 0.9999


def test_a_mask_whose_marks_are_lost_has_no_repair():
    (finding,) = reflite.explain(attention(3.05e-14, 2 / 32767, masked=0), static=True).faults
    assert not finding.fixable and "no longer says" in finding.message


@pytest.mark.parametrize("model", [attention(100 / 32767, 102 / 32767), attention(3e-14, 1e-4, kept=np.ones(6, bool))])
def test_a_finite_mask_and_an_idle_one_are_sound(model):
    assert reflite.explain(model, static=True).faults == ()


def overflowing_accumulator():
    def layer(b, x):
        weights = b.constant(np.full((1, 140_000), 127, np.int8), quant=Q(1e-3))
        return b.op("FULLY_CONNECTED", x, weights, None, quant=Q(400))

    return chain([1, 140_000], layer, dtype=np.int8, quant=Q(0.01, -128))


PLANTED = [
    (chain([1, 64], quantize(1.0, -128), dequantize), np.abs(X), "calibration-range", 0, "2 of 256"),
    (chain([1, 64], quantize(1 / 255, -128), dequantize), np.abs(X) * 255, "calibration-range", 0, "are clipped"),
    (chain([1, 64], node("MUL", 9.0), quantize(0.011), node("ABS"), dequantize), X, "clipping", 1, "1.397"),
    (chain([1, 64], node("ABS"), quantize(0.4), dequantize), X, "coarse-scale", 1, "[34] levels"),
    (chain([1, 64], node("MUL", 9.0), quantize(1 / 255), dequantize), None, "clipping", 1, "placeholder"),
    (chain([1, 9], node("SOFTMAX"), quantize(1 / 255, 128, np.uint8)), None, "clipping", 1, "above 0.498"),
    (overflowing_accumulator(), np.full((1, 140_000), 127, np.int8), "kernel-nonsense", 0, "4.534e.04"),
]


@pytest.mark.parametrize(("model", "inputs", "code", "culprit", "words"), PLANTED, ids=[row[2] for row in PLANTED])
def test_the_planted_fault_comes_first(model, inputs, code, culprit, words):
    first = reflite.explain(model, inputs).faults[0]
    assert (first.code, first.node) == (code, culprit)
    assert re.search(words, first.message), first.message


def test_nonsense_in_a_model_without_outputs_is_only_a_note():
    model = overflowing_accumulator()
    model = replace(model, subgraphs=(replace(model.main, outputs=()),), signatures=())
    findings = reflite.explain(model, np.full((1, 140_000), 127, np.int8)).findings
    assert [each.severity for each in findings if each.code == "kernel-nonsense"] == ["note"]


def test_a_range_that_stands_for_a_dropped_relu6_is_no_clipping():
    def doubled(b, x):
        return b.op("ADD", x, x, quant=Q(6 / 255, -128))

    assert reflite.explain(chain([1, 64], quantize(8 / 127), doubled, dequantize), X * 8).faults == ()


def test_a_tolerance_keeps_only_the_lossy_nodes_in_float():
    def add(scale):
        return lambda b, x: b.op("ADD", x, b.constant([16], np.int16, Q(1 / 64)), quant=Q(scale))

    model = chain([1, 64], quantize(1e-4, dtype=np.int16), add(1e-4), add(0.2), add(1e-4), add(1e-4), dequantize)
    (finding,) = reflite.explain(model, X, tolerance=0.002).faults
    assert finding.code == "quantization-loss" and {row[0] for row in finding.chain.rows[:2]} == {2, 3}
    fixed = reflite.fix(model, X, tolerance=0.002)
    types = [fixed.model.main.tensors[n.outputs[0]].dtype for n in fixed.model.main.nodes if n.op == "ADD"]
    assert types == [np.int16, np.float32, np.float32, np.int16]
    assert (
        np.abs(run_official(fixed.model, [X])[0] - (X + 1)).max()
        < 0.004
        < np.abs(reflite.run(model, X)[0] - X - 1).max()
    )
