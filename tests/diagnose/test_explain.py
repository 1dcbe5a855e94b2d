"""Each kind of failure is planted, and must come out first, at its node."""

import re

import numpy as np
import pytest

import reflite
from examples.build import dilated_conv, float16_overflow, int64_pad, int64_pad_concat, sound, wide_bias
from reflite.issues.rules import all_rules
from tests.diagnose import faults
from tests.diagnose.faults import chain, conv, node

GPU = {"delegate": "gpu"}
HALF = {"delegate": "gpu", "precision": "fp16"}
COPY = "Cannot copy to a TensorFlowLite tensor (image) with 768 bytes from a Java Buffer with 192 bytes."
SWAPPED = "Cannot copy from a TensorFlowLite tensor (scores) with shape [1, 10] to a Java object with shape [1, 10, 4]."
NO_SHADER = "Falling back to OpenGL\nTfLiteGpuDelegate Init: No shader implementation for transpose"


def failed(numbers, index, op, stage="prepare"):
    return {"log": f"kernel.cc:1 a != b {numbers}Node number {index} ({op}) failed to {stage}."}


# The model, the options, and the first finding's code, node and words.
PLANTED = [
    (
        sound(),
        {"log": COPY},
        "input-mismatch",
        None,
        "uint8 or int8 instead of float32. It could also be an image of 4x4",
    ),
    (
        sound(),
        {"log": "Got value of type UINT8 but expected type FLOAT32 for input 0"},
        "input-mismatch",
        None,
        "uint8",
    ),
    (
        sound(),
        {"log": "Dimension mismatch. Got 3 but expected 8 for dimension 1 of input 0."},
        "input-mismatch",
        None,
        "channels-first",
    ),
    (sound(), {"log": "Bad state: failed precondition"}, "input-mismatch", None, "1x8x8x3"),
    (sound(), {"log": "model identifier 'CTYP', should be 'TFL3'"}, "bad-file", None, "web page"),
    (faults.hybrid_dense(), {"runtime": "2.14"}, "op-version", 0, "version 12.*1 to 10.*each channel"),
    (
        faults.hybrid_dense(),
        {"log": "Didn't find op for builtin opcode 'FULLY_CONNECTED' version '12'"},
        "op-version",
        0,
        "2.16",
    ),
    (chain([4], node("ABS"), node("GELU")), {"log": "Op builtin_code out of range: 150."}, "op-version", 1, "GELU"),
    (faults.two_outputs(), {"log": SWAPPED}, "io-order", None, "position 1"),
    (chain([1, 4, 4, 2], conv(2, 2), node("TRANSPOSE", [0, 3, 1, 2])), {"log": NO_SHADER}, "gpu-init", 1, "transpose"),
    (faults.frozen_upsample(), failed("(12 != 8)", 3, "CONCATENATION"), "frozen-shape", 1, "12 != 8"),
    (faults.swallowed_batch(), {"shapes": {"x": [3, 4, 4, 2]}}, "frozen-shape", 1, "3x48.*without an error"),
    (
        faults.flattened_dense(),
        {"log": "XNNPack delegate failed to reshape runtimeNode number 2 (TfLiteXNNPackDelegate) failed to prepare."},
        "frozen-shape",
        0,
        "guess",
    ),
    (sound(), {"shapes": {"image": [1, 8, 8, 1]}}, "bad-resize", 0, "4x3x3x3"),
    (chain([1, 4], node("ABS"), node("LOG_SOFTMAX")), GPU, "gpu-unsupported", 1, "not supported"),
    (dilated_conv(), GPU, "dilated-conv", 0, "dilated"),
    (faults.shuffled_channels(), GPU, "gpu-rank", 1, "rank 5"),
    (
        chain([1, 4], lambda b, x: b.op("ADD", x, b.op("EXP", np.ones((1, 4), "f")))),
        GPU,
        "unfolded-constant",
        0,
        "constant",
    ),
    (
        chain([1, 4], lambda b, x: b.op("ADD", x, x, activation="TANH")),
        GPU,
        "gpu-miscompute",
        0,
        "measured on the real",
    ),
    (chain([4], node("edgetpu-custom-op", shape=[4])), {}, "custom-op", 0, "Edge TPU"),
    (faults.hybrid_dense(), {"log": "Hybrid models are not supported on TFLite Micro."}, "micro", 0, "calibration"),
    (
        sound(),
        {"log": "Failed to get registration from op code MEAN"},
        "micro",
        1,
        "CONV_2D, FULLY_CONNECTED, MEAN, SOFTMAX",
    ),
    (chain([4], node("ABS"), node("FlexTensorListStack", shape=[4])), {}, "flex", 1, "no builtin equivalent"),
    (faults.misstated_transpose(), failed("", 2, "ADD"), "converter-bug", 0, "not node 2.*2x3.*3x2"),
    (faults.open_batch_arithmetic(), GPU, "dynamic-tensor", 1, "pinned"),
    (float16_overflow(), HALF, "float16-overflow", 1, "65504.*random inputs"),
    (faults.huge_mask(), HALF, "float16-overflow", 2, "1e.09"),
    (faults.cancellation(), HALF, "float16-drift", 2, "own errors"),
    (faults.infinite_mask(), {}, "infinite-weights", 0, "65504"),
    (faults.steep_requantization(), {"log": "failed to create XNNPACK runtime"}, "cpu-backend", 0, "500"),
    (wide_bias(), {}, "bias-rank", 0, "1x5"),
    (faults.crushed_scores(), {}, "shared-scale", 2, "2.5"),
    (faults.wrong_logistic_scale(), failed("", 0, "LOGISTIC"), "quant-constraint", 0, "0.005"),
    (
        faults.unequal_concatenation(),
        failed("t->params.scale != output->params.scale (0 != -1875126784)", 0, "CONCATENATION"),
        "quant-constraint",
        0,
        "junk",
    ),
    (sound(), {"log": "it requires specifying NormalizationOptions metadata"}, "metadata", None, "no TFLITE_METADATA"),
    (faults.two_outputs(), {"log": "expected to have exactly 4 outputs, found 2"}, "metadata", None, "has 2"),
    (faults.negative_index(), {"inputs": np.array([1, 2, 3])}, "bad-value", 0, "-1"),
    (
        chain([2], lambda b, x: b.op("GATHER", [1.0], x), dtype=np.int32),
        {"inputs": np.array([0, 7])},
        "bad-value",
        None,
        "input 'x'.*7",
    ),
    (chain([2], node("NEG"), node("LOG")), {"inputs": np.ones(2)}, "not-a-number", 0, "NaN"),
    (faults.misplaced_scales(), {}, "scale-layout", 0, "axis 3, but has rank 1"),
    (
        faults.misplaced_scales(),
        {"log": "Was 3.Tensor 2 has invalid quantization parameters."},
        "scale-layout",
        0,
        "Micro",
    ),
    (faults.int16_squares(), {}, "fails-at-invoke", 1, "int16"),
    (faults.int16_squares(), failed("", 1, "SQUARED_DIFFERENCE", "invoke"), "fails-at-invoke", 1, "int16"),
    (faults.recurrent(), {}, "stateful", 0, "state"),
    (sound(), failed("(1 != 4)", 0, "CONV_2D"), "implicit-resize", None, "192"),
    (int64_pad(), {"runtime": "2.13.0"}, "int64-paddings", 0, "not node 2"),
    (int64_pad_concat(), failed("(10 != 12)", 4, "CONCATENATION"), "int64-paddings", 0, "10 != 12"),
    (faults.appended_weights(), {"log": "Input tensor 1 lacks data"}, "appended-weights", None, "2.13"),
    (chain([2], node("ADD", np.ones(3, "f"), shape=[3])), {}, "refused-node", 0, "float32 2, input 0"),
    (sound(), failed("(3 != 4)", 2, "RESHAPE"), "foreign-log", None, "no RESHAPE.*another file"),
    (sound(), failed("(7 != 9)", 3, "SOFTMAX"), "unexplained", None, "No known bug"),
    (int64_pad(), failed("(12289 != 12288)", 2, "RESHAPE"), "unexplained", None, "No known bug"),
]


@pytest.mark.parametrize(("model", "options", "code", "culprit", "words"), PLANTED, ids=[row[2] for row in PLANTED])
def test_the_planted_fault_comes_first(model, options, code, culprit, words):
    first = reflite.explain(model, **options).findings[0]
    assert (first.code, first.node) == (code, culprit)
    assert re.search(words, first.message), first.message
    assert code in all_rules()


@pytest.mark.parametrize("options", [{}, {"runtime": "2.7"}, GPU, HALF, {"inputs": np.ones((5, 9, 9, 3))}])
def test_a_sound_model_is_left_alone(options):
    assert reflite.explain(sound(), **options).faults == ()


def test_a_foreign_log_advises_no_edit():
    (finding,) = reflite.explain(wide_bias(), **failed("(1 != 2)", 0, "ADD")).findings
    assert not finding.fixable
    assert "Do not edit" in finding.remedy


def test_nothing_is_said_of_a_release_that_nobody_named():
    assert reflite.explain(int64_pad()).findings == ()
    assert reflite.fix(int64_pad(), only=["int64-paddings"]).model is not None
    assert reflite.explain(int64_pad(), runtime="2.14").findings == ()


@pytest.mark.parametrize(("runtime", "is_unknown"), [("2.7", True), (None, False)])
def test_it_says_that_an_old_delegates_own_defects_are_unknown(runtime, is_unknown):
    gaps = reflite.explain(sound(), static=True, runtime=runtime, **GPU).coverage.not_examined
    notes = reflite.gpu(sound(), runtime=runtime, **GPU).notes
    assert ["today's lacks" in " ".join(each) for each in (gaps, notes)] == [is_unknown] * 2


def test_a_node_is_not_listed_as_its_own_like():
    b = reflite.ModelBuilder()
    first = b.op("TANH", b.op("ABS", b.input("x", [1, 4, 4, 4])))
    (finding,) = reflite.explain(b.build(first, b.op("ABS", first)), static=True, **GPU).faults
    assert finding.node == 1 and "The same holds" not in finding.message
