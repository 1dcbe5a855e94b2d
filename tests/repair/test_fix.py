"""Each repair removes its finding, and the official runtime gives the same outputs before and after."""

import math
import struct
from dataclasses import replace
from functools import partial

import numpy as np
import pytest

import reflite
from examples.build import dilated_conv, float16_overflow, int64_pad, sound, wide_bias
from reflite import ModelBuilder
from reflite.inputs.feed import feed_for
from reflite.model.graph import Buffer
from reflite.rewrites.change import Change
from reflite.targets.defects.defect import all_defects
from tests.diagnose import faults
from tests.diagnose.faults import chain, conv, node
from tests.gpu_emulator.asking import decide
from tests.support import Q, assert_same, draw, run_official

fix = partial(reflite.fix, static=True)  # each test asks the official runtime itself
GPU = {"delegate": "gpu"}


def dilated(op, weights, block, paddings, crops, shape):
    def convolve(b, x):
        y = b.op(op, b.op("EXPAND_DIMS", x, 1) if len(shape) == 3 else x, weights, draw([2]), padding="VALID")
        return b.op("SQUEEZE", y, squeeze_dims=[1]) if len(shape) == 3 else y

    return chain(shape, node("SPACE_TO_BATCH_ND", block, paddings), convolve, node("BATCH_TO_SPACE_ND", block, crops))


def through_rank_5(*layers):
    return chain([1, 6, 4, 10], node("RESHAPE", [1, 6, 4, 2, 5]), *layers, node("RESHAPE", [1, 1, 1, -1]))


def scaled_bias(b, x):
    bias = b.op("DIV", b.op("MUL", draw([3]), np.full((1, 1), 2, "f")), np.full((1, 1), 3, "f"))
    return b.op("FULLY_CONNECTED", x, draw([3, 4]), bias)


def alternating_broadcast():
    b = ModelBuilder()
    return b.build(b.op("ADD", b.input("x", [2, 1, 3, 1, 2]), b.input("y", [1, 3, 1, 2, 2])))


def upsampled(b, x):
    weights = draw([2, 2, 2, 2])
    return b.op(
        "TRANSPOSE_CONV", [1, 8, 8, 2], weights, x, dtype="f", stride_h=2, stride_w=2, activation="RELU", op_version=4
    )


def unpacked(b, x):
    first, second = b.ops("UNPACK", x, outputs=2, num=2, axis=3)
    return b.op("PACK", second, first, values_count=2, axis=1)


# The model, the options, and how far the official outputs may move.
EQUIVALENT = {
    "int64 paddings": (int64_pad(), {"runtime": "2.11"}, 0),
    "appended weights": (faults.appended_weights(), {"runtime": "2.12"}, 0),
    "int16 add": (chain([5], node("ADD", np.int16(30000)), dtype=np.int16), {"runtime": "2.12"}, 0),
    "alternating broadcast": (alternating_broadcast(), {"runtime": "2.12"}, 0),
    "per-row scales": (faults.hybrid_dense(), {"runtime": "2.11"}, 0.02),
    "no GELU yet": (chain([64], node("MUL", 6.0), node("GELU")), {"runtime": "2.7"}, 2e-6),
    "no SIGN yet": (chain([9], node("SIGN")), {"runtime": "2.7"}, 0),
    "fused transpose": (chain([1, 4, 4, 2], upsampled), {"runtime": "2.9"}, 0),
    "grouped": (chain([1, 4, 4, 4], conv(2, 6, op_version=6)), {"runtime": "2.7"}, 1e-6),
    "wide bias": (wide_bias(), {}, 0),
    "bias through a chain": (chain([1, 4], scaled_bias), {}, 0),
    "dilated": (dilated_conv(), GPU, 1e-6),
    "dilated depthwise": (
        dilated("DEPTHWISE_CONV_2D", draw([1, 3, 3, 2]), [2, 3], [[1, 2], [0, 2]], [[0, 1], [0, 2]], [1, 9, 10, 2]),
        GPU,
        1e-6,
    ),
    "dilated line": (dilated("CONV_2D", draw([2, 1, 3, 2]), [4], [[4, 6]], [[0, 2]], [1, 10, 2]), GPU, 1e-6),
    "shape arithmetic": (
        faults.open_batch_arithmetic(),
        {**GPU, "backend": "opencl", "shapes": {0: faults.open_batch_arithmetic().main.tensors[0].shape}},
        0,
    ),
    "shuffle": (faults.shuffled_channels(), GPU, 0),
    "rank 5 broadcast": (through_rank_5(node("MUL", draw([4, 1, 5]))), {**GPU, "precision": "fp16"}, 0),
    "rank 5 mean": (through_rank_5(node("MEAN", [1, 2, 4], keep_dims=True), node("TANH")), GPU, 1e-6),
    "rank 5 softmax": (through_rank_5(node("SOFTMAX")), GPU, 0),
    "rank 5 slice": (through_rank_5(node("STRIDED_SLICE", [0, 1], [0, 4], [1, 1], ellipsis_mask=1)), GPU, 0),
    "rank 5 join": (through_rank_5(lambda b, x: b.op("CONCATENATION", x, b.op("NEG", x), axis=4)), GPU, 0),
    "rank 5 unpack": (through_rank_5(unpacked), GPU, 0),
    "beta": (chain([1, 8], node("SOFTMAX", beta=2)), GPU, 1e-6),
    "squeeze": (chain([1, 1, 1, 8], node("ABS"), node("SQUEEZE", squeeze_dims=[1, 2])), GPU, 0),
    "log softmax": (chain([1, 2, 2, 8], node("LOG_SOFTMAX")), GPU, 1e-6),
    "l2 norm": (chain([1, 2, 2, 8], node("L2_NORMALIZATION")), GPU, 1e-6),
    "broadcast": (chain([1, 1, 4, 2], node("BROADCAST_TO", [1, 3, 4, 2])), GPU, 0),
    "mixed ranks": (faults.mixed_ranks(), {**GPU, "precision": "fp16"}, 0),
    "steep scales": (faults.steep_requantization(), {}, 0),
}


@pytest.mark.parametrize("name", EQUIVALENT)
def test_an_equivalent_model_comes_out(name):
    model, options, tolerance = EQUIVALENT[name]
    result = fix(model, **options)
    assert result.applied, result.rejected
    assert (result.rejected, result.remaining) == ((), ())
    inputs = feed_for(model).arrays(seed=9)
    for got, want in zip(run_official(result.model, inputs), run_official(model, inputs), strict=True):
        assert_same(got, want, tolerance)
    if "delegate" in options:
        assert decide(result.model).outcome == "full"


@pytest.mark.parametrize(
    ("model", "shape", "expected"),
    [
        (faults.swallowed_batch(), (3, 4, 4, 2), (3, 48)),
        (faults.frozen_upsample(), (1, 12, 16, 2), (1, 12, 16, 4)),
        (chain([1, 4, 4, 2], node("RESHAPE", [1, 16, 2])), (3, 6, 6, 2), (3, 36, 2)),
        (chain([1, 16, 2], node("RESHAPE", [1, 4, 4, 2])), (2, 16, 2), (2, 4, 4, 2)),
        (chain([1, 4, 4, 2], upsampled), (2, 5, 4, 2), (2, 10, 8, 2)),
    ],
)
def test_frozen_sizes_follow_the_input(model, shape, expected):
    fixed = fix(model, shapes={"x": shape}, guess=True).model
    assert run_official(fixed, [draw(shape)])[0].shape == expected
    stored = feed_for(model).arrays()
    assert_same(run_official(fixed, stored)[0], run_official(model, stored)[0], 0)


@pytest.mark.parametrize(
    ("build", "options"), [(faults.misplaced_scales, {}), (faults.int16_squares, {"runtime": "2.7"})]
)
def test_a_file_that_the_runtime_refuses_comes_to_run(build, options):
    inputs = feed_for(build()).arrays()
    with pytest.raises((ValueError, RuntimeError)):
        run_official(build(), inputs)
    result = fix(build(), **options)
    assert (result.rejected, result.remaining) == ((), ())
    assert_same(run_official(result.model, inputs)[0], reflite.run(result.model, inputs)[0])


@pytest.mark.parametrize("build", [float16_overflow, faults.large_sum, faults.layer_norm, faults.huge_mask])
def test_float16_safe_forms(build):
    model, half = build(), {"delegate": "gpu", "precision": "fp16"}
    inputs = feed_for(model).arrays(seed=5)
    (want,) = run_official(model, inputs)
    with pytest.raises(AssertionError):
        assert_same(reflite.run(model, inputs, **half)[0], want, 0.1)
    fixed = reflite.fix(model, **half).model
    assert_same(reflite.run(fixed, inputs, **half)[0], want, 5e-3)
    assert_same(run_official(fixed, inputs)[0], want, 1e-6)


def test_a_dense_layer_cannot_be_unfrozen_in_width():
    result = fix(faults.flattened_dense(), shapes={"x": [1, 5, 5, 2]})
    assert result.model is None
    assert "node 1 would fail" in result.remaining[0].message


@pytest.mark.parametrize("dequantized", [True, False])
def test_scores_survive_a_split_scale(dequantized):
    x = np.arange(-108, -92, dtype=np.int8)[None]
    result = fix(faults.crushed_scores(dequantized))
    np.testing.assert_allclose(run_official(result.model, [x])[0][:, 16:], 1 / (1 + np.exp(-(x + 100.0))), atol=1 / 255)
    assert ("becomes float32" in result.applied[0].summary) != dequantized


def test_required_scales_are_given():
    x = draw([1, 8], "int8")
    (y,) = run_official(fix(faults.wrong_logistic_scale()).model, [x])
    np.testing.assert_allclose((y + 100.0) * 0.005, 1 / (1 + np.exp(-0.05 * x)), atol=0.01)
    (joined,) = run_official(fix(faults.unequal_concatenation()).model, [x])
    np.testing.assert_allclose(joined[:, 8:] * 0.05, (x - 5.0) * 0.04, atol=0.03)


def test_an_infinite_mask_is_judged_against_a_huge_finite_one():
    result = fix(faults.infinite_mask())
    assert np.isnan(reflite.run(faults.infinite_mask())[0]).all() and result.applied[0].verification.runs
    assert run_official(result.model, [np.zeros((2, 4), "f")])[0][0].tolist() == pytest.approx([0, 1 / 3, 1 / 3, 1 / 3])


@pytest.mark.parametrize(("op", "meaning"), [("FlexErf", "erf"), ("Tan", "tan"), ("FlexExp", "exp")])
def test_tensorflow_ops_become_builtins(op, meaning):
    x = np.linspace(-1.2, 1.2, 9, dtype="f") * (4 if meaning == "erf" else 1)
    (y,) = run_official(fix(chain([9], node(op, shape=[9]))).model, [x])
    np.testing.assert_allclose(y, [getattr(math, meaning)(value) for value in x], atol=2e-6)


def test_the_mediapipe_convolution():
    options = struct.pack("<3i", 1, 2, 2)
    model = chain(
        [1, 3, 3, 2], node("Convolution2DTransposeBias", draw([4, 2, 2, 2]), draw([4]), custom_options=options)
    )
    x = [draw([1, 3, 3, 2])]
    assert_same(run_official(fix(model).model, x)[0], run_official(model, x, "xnnpack")[0])


def test_a_wrong_repair_is_not_written(monkeypatch, tmp_path):
    def wrong(site):
        return Change("pad on one side", {site.index: lambda b: b.keep({1: [[0, 0], [2, 0], [2, 0], [0, 0]]})})

    monkeypatch.setattr("reflite.targets.forms.rules_for", lambda op: [])
    monkeypatch.setitem(
        vars(next(each for each in all_defects() if each.code == "int64-paddings")), "workaround", wrong
    )
    result = fix(int64_pad(), runtime="2.11", output=tmp_path / "fixed.tflite")
    assert "on its own" in str(result.rejected[0].verification)
    assert (result.model, list(tmp_path.iterdir())) == (None, [])


def test_all_else_is_kept():
    b = ModelBuilder()
    first, second = b.input("b", [None, 2], np.int8, Q(0.1)), b.input("a", [2])
    outputs = b.op("PAD", second, np.array([[1, 1]]), name="z"), b.op("ABS", first, name="y")
    model = replace(b.build(*outputs, signature="s"), metadata=(("m", Buffer(memoryview(b"x"))),), trailer=b"labels")
    fixed = reflite.load(reflite.to_bytes(fix(model, runtime="2.11").model))

    def interface(of):
        named = [(name, of.main.tensors[index]) for name, index in of.signatures[0].inputs + of.signatures[0].outputs]
        return [of.main.tensors[index] for index in of.main.inputs + of.main.outputs], named, of.metadata, of.trailer

    assert interface(fixed) == interface(model)


def test_only_the_chosen_codes():
    assert fix(sound()).model is None
    assert fix(wide_bias(), only=["flex"]).model is None
    assert fix(int64_pad(), only=["int64-paddings"]).model is not None
