"""Each output is read on the scale that matters to an app: no mask or background hides an error, and no 0 makes one."""

import numpy as np
import pytest

import reflite
from reflite import ModelBuilder
from reflite.measure.quality import error_of_finds
from tests.diagnose.faults import chain, node
from tests.support import Q

HALF = {"delegate": "gpu", "precision": "fp16"}
RUIN = node("ADD", 4000.0), node("ABS"), node("SUB", 4000.0)
CHOOSE = node("ARG_MAX", 1, dtype=np.int32, output_type=np.int32)
MASK = node("ADD", np.float32([0] * 12 + [-1e4] * 4))
RAMP = np.linspace(0, 0.9, 16, dtype=np.float32)[None]
DIFFERENCE = node("FULLY_CONNECTED", np.float32([[1, -1]]), None)


def result(model, inputs=None, **options):
    return reflite.explain(model, inputs, **options).result


def through_int8(scale, zero_point=0):
    return node("QUANTIZE", dtype=np.int8, quant=Q(scale, zero_point)), node("DEQUANTIZE", dtype=np.float32)


@pytest.mark.parametrize("last", [(), (CHOOSE,)])
def test_a_mask_does_not_hide_the_logits_that_it_leaves(last):
    assert result(chain([1, 16], *RUIN, MASK, *last), RAMP, **HALF) == "wrong"
    assert result(chain([1, 16], node("MUL", 3.0), MASK, *last), RAMP, **HALF) == "right"


@pytest.mark.parametrize(("scale", "want"), [(0.004, "right"), (0.5, "wrong")])
def test_a_mask_does_not_hide_what_quantization_loses(scale, want):
    model = chain([1, 16], *through_int8(scale, -128), MASK)
    assert result(model, samples=[RAMP / 2] * 2) == want


@pytest.mark.parametrize(("zero_point", "want"), [(0, "right"), (100, "wrong")])
def test_a_small_object_that_quantization_loses(zero_point, want):
    model = chain([1, 64, 64, 1], *through_int8(0.04, zero_point), node("SUB", 3.0), node("MUL", 3.0), node("LOGISTIC"))
    image = np.random.default_rng(0).normal(-1, 0.2, (1, 64, 64, 1)).astype(np.float32)
    image[0, :10, :10] = 4
    assert result(model, samples=[image] * 2) == want


def test_the_background_is_no_find():
    empty = np.tile([1.0, 0.0], (1000, 1))
    found = np.concatenate([empty[:10, ::-1], empty[10:]])
    assert [error_of_finds(got, found, has_background=True) for got in (found, empty)] == [0, 1]


def test_a_large_feature_with_a_small_weight_does_not_widen_the_scale():
    model = chain([1, 4], node("FULLY_CONNECTED", np.float32([[2e-8, 1e-3, 1e-3, 1e-3]]), None))
    assert result(model, np.float32([[60000, 0.1, 0.1, 0.1]]), **HALF) == "wrong"


@pytest.mark.parametrize(
    "steps",
    [
        (DIFFERENCE, node("ADD", np.float32([1e-4]))),
        (DIFFERENCE, node("TANH")),
        (node("MUL", np.float32([1, -1])), node("MEAN", [1], keep_dims=True)),
        (node("SUB", 15.0), node("LOGISTIC")),
    ],
)
def test_an_output_near_zero_raises_no_alarm(steps):
    assert result(chain([1, 2], *steps), np.float32([[1.0003, 1]]), **HALF) == "right"


def test_a_tie_in_one_output_excuses_no_changed_id_in_another():
    b = ModelBuilder()
    ids = b.op("CAST", b.op("ABS", b.input("ids", [1, 64])), dtype=np.int32)
    model = b.build(ids, CHOOSE(b, b.op("ABS", b.input("scores", [1, 16]))))
    assert result(model, [np.float32([[*range(63), 4097]]), RAMP], **HALF) == "wrong"


@pytest.mark.parametrize(("steps", "want"), [((node("MUL", 3.0),), "right"), (RUIN, "wrong")])
def test_a_near_tie_may_turn_in_a_model_with_state(steps, want):
    def summing(b, x):
        same = np.eye(4, dtype=np.float32)
        return b.op("RNN", x, same, same, np.zeros(4, np.float32), b.variable([1, 4]), activation="RELU")

    samples = [np.float32([[0.1, 0.5, 0.3, 0.2]]), np.float32([[0, 0, 0.20001, 0]]), np.float32([[0, 0, 0.2, 0]])]
    assert result(chain([1, 4], summing, *steps, CHOOSE), samples=samples, **HALF) == want


@pytest.mark.parametrize(("size", "want"), [(1, "right"), (640, "wrong")])
def test_boxes_do_not_hide_the_scores_that_quantization_loses(size, want):
    def joining(b, x):
        return b.op("CONCATENATION", b.op("MUL", x, float(size)), b.op("LOGISTIC", x), axis=1)

    model = chain([1, 16], joining, *through_int8(size / 255, -128))
    assert result(model, samples=[RAMP] * 2) == want


def test_a_sample_with_nan_is_judged_and_a_foreign_float_model_is_refused():
    model, ramp = chain([2, 16], *through_int8(0.004, -128)), np.tile(RAMP, (2, 1))
    assert result(model, samples=[ramp, np.where(ramp > 0.8, np.float32("nan"), ramp)]) == "right"
    with pytest.raises(reflite.UsageError, match="not its original"):
        result(model, samples=[ramp], float_model=chain([2, 16], node("SUM", [1])))


@pytest.mark.parametrize(("root", "last"), [("RSQRT", "MUL"), ("SQRT", "DIV")])
def test_a_norm_that_was_scaled_down_still_takes_silence(root, last):
    b = ModelBuilder()
    x = b.input("x", [1, 16])
    variance = b.op("ADD", b.op("MEAN", b.op("MUL", x, x), [1], keep_dims=True), 1e-6)
    options = {**HALF, "device": "mali"}
    fixed = reflite.fix(b.build(b.op(last, x, b.op(root, variance))), 1000 * RAMP, **options)
    assert fixed.is_sound and not reflite.run(fixed.model, 0 * RAMP, **options)[0].any()
