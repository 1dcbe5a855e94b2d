"""The quality gate, and the repairs that stay quantized. The truths are NumPy's, and the official runtime's."""

import importlib.util
import json
import re
from dataclasses import replace

import numpy as np
import pytest

import reflite
from reflite.assessment.quantized.originals import original_constants
from reflite.issues.finding import flattened
from reflite.measure.quality import loss_of
from reflite.policy.quality import Quality, SampleLoss
from reflite.report.findings import explanation_sheet
from reflite.rewrites.schemes import with_schemes
from reflite.runtime.program import Program
from tests.diagnose.faults import chain, node
from tests.diagnose.test_quantization import dequantize, quantize
from tests.support import Q, run_official

RANDOM = np.random.default_rng(0)
SAMPLES = RANDOM.uniform(-1, 1, (3, 1, 8, 32)).astype(np.float32)
FIRST, LAST = (RANDOM.normal(size=(rows, 32)).astype(np.float32) / 4 for rows in (32, 16))
LAST[:, 0] = 0


def meant(x, huge):
    return np.maximum(x @ FIRST.T + huge * np.eye(32)[0], 0) @ LAST.T


def network(huge, quantized=True, last=LAST):
    """Two dense layers. Between them, channel 0 carries a constant that the second ignores."""

    def layer(weights, bias, scale, output, name):
        def build(b, x):
            if not quantized:
                return b.op("FULLY_CONNECTED", x, weights, bias, keep_num_dims=True, activation=name)
            step = np.abs(weights).max() / 127
            stored = b.constant(np.rint(weights / step), np.int8, Q(step))
            offsets = b.constant(np.rint(bias / step / scale), np.int32, Q(step * scale))
            return b.op("FULLY_CONNECTED", x, stored, offsets, keep_num_dims=True, quant=output)

        return build

    middle, biases = (huge + 4) / 255, (huge * np.eye(32, dtype=np.float32)[0], np.zeros(16, np.float32))
    layers = (
        layer(FIRST, biases[0], 1 / 127, Q(middle, -128), "RELU"),
        layer(last, biases[1], middle, Q(0.04), "NONE"),
    )
    return chain([1, 8, 32], *((quantize(1 / 127), *layers, dequantize) if quantized else layers))


@pytest.fixture
def samples(tmp_path):
    (folder := tmp_path / "samples").mkdir()
    for number, x in enumerate(SAMPLES):
        np.save(folder / f"s{number}.npy", x)
    return folder


def relative(got, wanted):
    return np.linalg.norm(got - wanted) / np.linalg.norm(wanted)


def loss_in(explanation):
    return next(each for each in explanation.faults if each.code == "quantization-loss")


def test_a_ruined_model_is_wrong_and_its_scale_is_traced(samples):
    explanation = reflite.explain(network(300), samples=samples)
    finding = loss_in(explanation)
    assert explanation.result == "wrong" and "Channel 0 of node 1" in finding.message
    outputs = [(run_official(network(300), [x])[0], meant(x, 300)) for x in SAMPLES]
    cosine = np.mean([np.vdot(a, b) / np.linalg.norm(a) / np.linalg.norm(b) for a, b in outputs])
    assert float(re.search(r"cosine ([\d.]+)", finding.title)[1]) == pytest.approx(cosine, abs=0.005)
    assert re.search(r"on \S*s\d.npy\), \d+ of 24 top choices kept", finding.title)
    (chart,) = explanation_sheet(explanation, "m", "").charts
    assert chart.bars.values[1] + chart.bars.values[2] > 0.95


def test_check_holds_a_model_to_its_float_original(samples, tmp_path):
    files = {"int8": network(0), "float": network(0, False), "other": network(0, False, LAST[::-1].copy())}
    for name, model in files.items():
        reflite.save(model, tmp_path / f"{name}.tflite")
    for name, result in (("float", "right"), ("other", "wrong")):
        source = tmp_path / f"{name}.tflite"
        (row,) = reflite.check(tmp_path / "int8.tflite", samples=samples, targets=["cpu"], float_model=source).rows
        assert row.result == result and "cosine" in row.why


def test_constants_are_matched_by_value_and_not_by_name():
    def weights_found(source):
        return [value for value in original_constants(network(0), source).values() if value.ndim == 2]

    source = network(0, False)
    nameless = replace(source.main, tensors=tuple(replace(each, name="") for each in source.main.tensors))
    first, last = weights_found(source.with_subgraph(0, nameless))
    assert np.array_equal(first, FIRST) and np.array_equal(last, LAST)
    assert len(weights_found(network(0, False, LAST[::-1].copy()))) == 1


@pytest.mark.parametrize("scheme", ["int16", "dynamic", "float"])
@pytest.mark.parametrize("nodes", [(0, 1, 2, 3), (1, 2)])
def test_each_scheme_runs_officially_with_its_weights_in_int8(scheme, nodes):
    huge = 0 if scheme == "dynamic" else 300  # dynamic range has one scale for each row
    model = with_schemes(Program(network(huge)).plan(), dict.fromkeys(nodes, scheme))
    assert {each.dtype for each in model.main.tensors if each.is_constant and len(each.shape) == 2} == {
        np.dtype("int8")
    }
    assert relative(run_official(model, [SAMPLES[0]])[0], meant(SAMPLES[0], huge)) < 0.03


def test_fix_needs_no_tolerance_and_writes_a_recipe(samples, tmp_path):
    fixed = reflite.fix(network(300), samples=samples, output=tmp_path / "fixed.tflite")
    assert fixed.result == "right" and fixed.changes.after.file_bytes < 1.25 * fixed.changes.before.file_bytes
    assert all(relative(run_official(fixed.model, [x])[0], meant(x, 300)) < 0.1 for x in SAMPLES)
    (rule,) = json.loads((tmp_path / "fixed.recipe.json").read_text())
    assert rule["regex"] == ".*" and "activation_tensor_config" not in rule["op_config"]


@pytest.mark.skipif(not importlib.util.find_spec("ai_edge_quantizer"), reason="ai-edge-quantizer is not installed")
def test_the_quantizer_loads_the_recipe(samples, tmp_path):
    from ai_edge_quantizer.quantizer import Quantizer

    reflite.fix(network(300), samples=samples, output=tmp_path / "fixed.tflite")
    reflite.save(network(300, False), tmp_path / "float.tflite")
    tool = Quantizer(str(tmp_path / "float.tflite"), str(tmp_path / "fixed.recipe.json"))
    model = reflite.load(bytes(tool.quantize().quantized_model))
    assert np.int8 in [each.dtype for each in model.main.tensors]
    assert relative(run_official(model, [SAMPLES[0]])[0], meant(SAMPLES[0], 300)) < 0.1


def test_a_search_that_cannot_succeed_says_so():
    fixed = reflite.fix(network(0), SAMPLES[0], float_model=network(0, False), tolerance=1e-4)
    assert fixed.model is None and "gave up" in str(fixed.rejected[0].verification)


@pytest.mark.parametrize(
    "layers",
    [
        (lambda b, x: b.op("CONCATENATION", x, x, axis=1, quant=Q(0.5, -128)), dequantize),
        (node("CAST", dtype=np.float32), node("ADD", 128.0), node("MUL", 0.5)),
    ],
)
def test_no_op_stops_the_experiment(layers):
    model = chain([1, 64], node("ABS"), node("MUL", 900.0), quantize(0.5, -128), *layers)
    coverage = reflite.explain(model, SAMPLES[0].reshape(4, 64)[:1]).coverage
    assert coverage.quality and not any("quantization" in gap for gap in coverage.not_examined)


@pytest.mark.parametrize(("rows", "noise", "is_kept"), [(400, 0.25, False), (12, 0.25, True), (400, 0.05, True)])
def test_changed_answers_count_once_chance_cannot_explain_them(rows, noise, is_kept):
    logits, errors = np.random.default_rng(1).normal(size=(2, rows, 500))
    loss = loss_of(logits - 100 + noise * errors, logits - 100, scores=True)
    assert loss.cosine > 0.9999 and Quality([SampleLoss("", {0: loss})]).is_kept == is_kept


def test_xnnpack_is_not_blamed_for_rounding_a_dynamic_range_input_better():
    """The small values are 0.45 of a symmetric step, and 0.9 of one with a zero point."""
    x = np.where(np.arange(64), 0.45, 127).astype(np.float32)[None]
    weights = np.where(np.arange(64), 100, 50) * np.ones((8, 1))
    model = chain(
        [1, 64], lambda b, x: b.op("FULLY_CONNECTED", x, b.constant(weights, np.int8, Q([0.01] * 8, [0] * 8)), None)
    )
    meant = x @ weights.T / 100
    assert relative(reflite.run(model, x)[0], meant) > 0.25
    assert "runtime-fault" not in {each.code for each in flattened(reflite.explain(model, x).findings)}


def test_random_bytes_are_no_evidence_against_a_calibration(tmp_path):
    """It is calibrated on faint signals, and full-range bytes saturate it."""
    b = reflite.ModelBuilder()
    x = b.input("x", [1, 1024], np.int8, quant=Q(1))
    model = b.build(b.op("ADD", x, x, quant=Q(0.25)))
    noise = np.random.default_rng(1).integers(-128, 128, (1, 1024), np.int8)
    reflite.save(model, tmp_path / "m.tflite")
    (row,) = reflite.check(tmp_path / "m.tflite", targets=["cpu"], samples=[noise]).rows
    assert row.result == "right" and "random bytes" in row.why
    assert reflite.fix(model, inputs=[noise]).model is None
    assert reflite.explain(model, inputs=[noise], tolerance=0.05).result == "wrong"
    assert reflite.explain(model, inputs=[np.sort(noise)]).result == "wrong"
    assert reflite.explain(model, samples=[noise, np.sort(noise)]).result == "wrong"
