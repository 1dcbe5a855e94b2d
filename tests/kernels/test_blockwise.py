from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from reflite.model.binding import encode_attributes
from reflite.model.build import ModelBuilder
from tests.kernels.numeric import assert_both_refuse, fed, layer, quant, tolerance
from tests.support import Const, Q, assert_matches_official, draw, one_op

# Weight type, block shape, and the zero points: none, one for all, or one for each block.
FORMS = [
    ("int4", (1, 32), None),
    ("int2", (2, 24), np.full((1, 1), -0.5, np.float32)),
    ("uint4", (1, 16), draw([7, 4], "int8", 6, 9)),
    ("int8", (7, 64), None),
]


def in_blocks(op, x, form, *more, block_size=0, **options):
    """A model of one op, on the input `x` if there is one, 7x64 blockwise weights, and `more` constants."""
    (name, block, zero_points), b = form, ModelBuilder()
    dtype = np.dtype(getattr(ml_dtypes, name, name))
    info = ml_dtypes.iinfo(dtype)
    scales = draw([-(-7 // block[0]), -(-64 // block[1])], "float16", 0.5 / info.max, 1 / info.max)
    details = {
        "scales": b.constant(scales).index,
        "zero_points": -1 if zero_points is None else b.constant(zero_points).index,
        "block_size": block_size,
        "block_shape": None if block_size else block,
    }
    stored = b.tensors[b.constant(draw([7, 64], "int32", info.min, info.max).astype(dtype)).index]
    weights = b.add(replace(stored, quant=Q([], []), quant_details=("BlockwiseQuantization", details)))
    sources = [b.input("x", x.value.shape, x.value.dtype, x.quant)] if x else []
    constants = [b.constant(operand.value, quant=operand.quant) for operand in more]
    return b.build(b.op(op, *sources, weights, *constants, **options)), [x.value] if x else []


@pytest.mark.parametrize("form", FORMS)
def test_dequantize(form):
    assert_matches_official(*in_blocks("DEQUANTIZE", None, form, dtype="float32"), tolerance=0)


@pytest.mark.parametrize("options", [{"activation": "RELU"}, {"asymmetric_quantize_inputs": True}])
@pytest.mark.parametrize("dtype", ["float32", "float16"])
@pytest.mark.parametrize("form", FORMS)
def test_dynamic_range(form, dtype, options):
    model = in_blocks("FULLY_CONNECTED", fed([5, 64], dtype), form, Const(draw([7], dtype)), **options)
    assert_matches_official(*model, tolerance=tolerance(dtype))


def test_the_older_form():
    model = in_blocks("FULLY_CONNECTED", fed([5, 64]), FORMS[0], Const(draw([7])), block_size=32)
    assert_matches_official(*model, kernels="builtin")


@pytest.mark.parametrize(
    "bias",
    [[], [Const(draw([7], "int32"), Q(0.07))], [Const(draw([7], "int32"), Q(draw([7], low=0)))]],
)
@pytest.mark.parametrize("form", FORMS)
def test_int8(form, bias):
    assert_matches_official(*in_blocks("FULLY_CONNECTED", fed([300, 64], "int8"), form, *bias, quant=quant("int8", 30)))


@pytest.mark.parametrize(("depth", "adj_y"), [(64, True), (7, False)])
@pytest.mark.parametrize("form", FORMS)
def test_batch_matmul(form, depth, adj_y):
    x = fed([2, 90, depth], "int8")
    assert_matches_official(*in_blocks("BATCH_MATMUL", x, form, adj_y=adj_y, quant=quant("int8", 20)))


@pytest.mark.parametrize("dilation", [0.0, 0.5, 1.5])
def test_4_bit_inputs_and_2_bit_weights(dilation):
    x, weights, bias, _ = layer("float32 int2 channels", [40, 96], [5, 96])
    x.value *= draw([40, 1], low=0, high=9)
    x.value[0], x.value[1, :32] = 0, np.linspace(-7, 7, 32)
    spec = tuple(encode_attributes({"spec": "cint2_fp32_int4_e8m0_drq", "act_dilation": dilation}))
    assert_matches_official(*one_op("FULLY_CONNECTED", x, weights, bias, quant_spec=spec, activation="RELU"))


def test_an_unknown_quant_spec():
    x, weights, _, _ = layer("float32 int2 channels", [1, 32], [2, 32])
    spec = tuple(encode_attributes({"spec": "other"}))
    assert_both_refuse("'other'", "FULLY_CONNECTED", x, weights, quant_spec=spec)
