from dataclasses import replace

import ml_dtypes
import numpy as np
import pytest

from reflite.model.build import ModelBuilder
from reflite.model.storage import SparseLevel, Sparsity
from tests.kernels.numeric import QUANTIZED, assert_both_refuse, every_value, fed, quant
from tests.support import Const, Fed, Q, assert_matches_official, draw, one_op

CASTABLE = "float16 float32 float64 int8 uint8 int16 uint16 int32 uint32 int64 bool complex64".split()  # noqa: SIM905
EDGES = np.array([np.nan, np.inf, -np.inf, 1e20, -1e20, 2**31, 0.49999997, -0.5, 0.5, 1.5, 2.5, -300.7], np.float32)
REQUANTIZED = "uint8:uint8 uint8:int8 uint8:int16 int8:uint8 int8:int8 int8:int16 int16:int8 int16:int16 int16:int32"


@pytest.mark.parametrize(
    "pair", [*REQUANTIZED.split(), *[f"{a}:{b}" for a in ("float32", "float16") for b in QUANTIZED]]
)
def test_quantize(pair):
    source, result = pair.split(":")
    assert_matches_official(
        *one_op("QUANTIZE", every_value(source), dtype=result, quant=quant(result, 3.3) or Q(1e-6, 9))
    )


@pytest.mark.parametrize("dtype", ["int8", "int16"])
def test_quantize_int32(dtype):
    assert_matches_official(*one_op("QUANTIZE", Fed(draw([99], "int32"), Q(0.05, 3)), dtype=dtype, quant=quant(dtype)))


@pytest.mark.parametrize("zero_point", [-5, 5])
def test_quantize_edges(zero_point):
    assert_matches_official(*one_op("QUANTIZE", Fed(EDGES), dtype="int8", quant=Q(1, zero_point)))


@pytest.mark.parametrize("dtype", [*QUANTIZED, "float16"])
def test_dequantize(dtype):
    assert_matches_official(*one_op("DEQUANTIZE", every_value(dtype), dtype="float32"), tolerance=0)


@pytest.mark.parametrize(
    ("dtype", "scale"),
    [
        *[(t, Q([0.1, 0.7, 0.03], [0, 1, 2], axis=1)) for t in (np.int8, np.uint8)],
        *[(t, Q(0.6, 1)) for t in (ml_dtypes.int4, ml_dtypes.uint4)],
    ],
)
def test_there_and_back(dtype, scale):
    b, x = ModelBuilder(), draw([4, 3, 5], low=-9, high=9)
    stored = b.op("QUANTIZE", b.input("x", x.shape), dtype=dtype, quant=scale)
    assert_matches_official(b.build(b.op("DEQUANTIZE", stored)), [x], tolerance=0)


@pytest.mark.parametrize("op", ["DEQUANTIZE", "CAST"])
@pytest.mark.parametrize("dtype", [ml_dtypes.int4, ml_dtypes.uint4, ml_dtypes.int2])
def test_packed_constants(op, dtype):
    values = np.arange(ml_dtypes.iinfo(dtype).min, ml_dtypes.iinfo(dtype).max + 1).astype(dtype)
    assert_matches_official(*one_op(op, Const(values, Q(0.3)), dtype="float32"), tolerance=0)


@pytest.mark.parametrize("result", CASTABLE)
@pytest.mark.parametrize("source", CASTABLE)
def test_cast(source, result):
    x = draw([40], "float32", -300, 300).astype("int64" if "int" in source else "float32").astype(source)
    assert_matches_official(*one_op("CAST", Fed(x), dtype=result), tolerance=0)


@pytest.mark.parametrize("result", ["uint8", "int32", "uint32", "int64", "bool", "float16"])
def test_cast_edges(result):
    assert_matches_official(*one_op("CAST", Fed(EDGES), dtype=result), tolerance=0)


@pytest.mark.parametrize("op", ["NEG", "FLOOR", "ROUND", "TANH", "LOGISTIC", "MAXIMUM", "MINIMUM", "ATAN2", "LESS"])
def test_bfloat16(op):
    b, x = ModelBuilder(), draw([50], low=-9, high=9)
    half = b.op("CAST", b.input("x", x.shape), dtype=ml_dtypes.bfloat16)
    others = [x[::-1].astype(ml_dtypes.bfloat16)] * (op in ("MAXIMUM", "MINIMUM", "ATAN2", "LESS"))
    assert_matches_official(b.build(b.op("CAST", b.op(op, half, *others), dtype="float32")), [x], tolerance=2**-8)


@pytest.mark.parametrize(("low", "high", "bits"), [(-1.3, 2.2, 8), (0.4, 3, 3), (-3, -1, 16)])
def test_fake_quant(low, high, bits):
    assert_matches_official(*one_op("FAKE_QUANT", fed([300]), min=low, max=high, num_bits=bits), tolerance=0)


@pytest.mark.parametrize("dtype", ["float32", "float16", "int8"])
def test_densify(dtype):
    b = ModelBuilder()
    values = b.tensors[b.constant([1, 2, 3], dtype).index]
    levels = SparseLevel("DENSE", 2, None, None), SparseLevel("SPARSE_CSR", 0, (0, 2, 3), (0, 3, 1))
    sparse = b.add(replace(values, shape=(2, 4), sparsity=Sparsity((0, 1), (), levels)))
    assert_matches_official(b.build(b.op("DENSIFY", sparse)), [])


@pytest.mark.parametrize(
    ("words", "op", "x", "options"),
    [
        ("no quantization", "QUANTIZE", fed([2]), {"dtype": "int8"}),
        ("input is int32", "DEQUANTIZE", fed([2], "int32"), {"dtype": "float32"}),
        ("narrow_range", "FAKE_QUANT", fed([2]), {"narrow_range": True, "num_bits": 8, "max": 1}),
        ("not a sparse constant", "DENSIFY", fed([2]), {}),
    ],
)
def test_refusals(words, op, x, options):
    assert_both_refuse(words, op, x, **options)


def test_dequantized_weights_serve_every_call():
    b, x = ModelBuilder(), draw([2, 300])
    weights = b.op("DEQUANTIZE", draw([3, 300], "float16"))
    assert_matches_official(b.build(b.op("FULLY_CONNECTED", b.input("x", x.shape), weights), weights), [x], calls=3)
