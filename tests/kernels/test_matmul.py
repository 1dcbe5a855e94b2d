from dataclasses import replace

import numpy as np
import pytest

from reflite.kernels.shape import Shape
from reflite.kernels.spec import Spec
from reflite.model.build import ModelBuilder
from reflite.model.storage import SparseLevel, Sparsity
from tests.kernels.numeric import assert_both_refuse, fed, layer, quant
from tests.support import Const, Fed, Q, assert_matches_official, draw, one_op

INTEGER = [
    "uint8 uint8",
    "int8 int8 fed",
    *[f"{x} {w}{words}" for x in ("int8", "int16") for w in ("int8", "int4", "int2") for words in ("", " channels")],
    "int16 int8 narrow",
    "int16 int16 narrow channels",
]
DYNAMIC_RANGE = [f"float32 {weights}{words}" for weights in ("int8", "int4", "int2") for words in ("", " channels")]


@pytest.mark.parametrize("extra", [{}, {"keep_num_dims": True, "activation": "RELU6"}])
@pytest.mark.parametrize("arithmetic", ["float32 float32", "float32 float32 fed", *INTEGER])
def test_fully_connected(arithmetic, extra):
    depth = 2 if "int16 int16" in arithmetic else 37
    *operands, options = layer(arithmetic, [3, 20, depth], [19, depth])
    assert_matches_official(*one_op("FULLY_CONNECTED", *operands, **options, **extra))


@pytest.mark.parametrize("activation", ["NONE", "TANH"])
@pytest.mark.parametrize("asymmetric", [False, True])
@pytest.mark.parametrize("arithmetic", DYNAMIC_RANGE)
def test_dynamic_range(arithmetic, asymmetric, activation):
    x, weights, bias, _ = layer(arithmetic, [5, 37], [6, 37])
    x.value[2] = 0
    model = one_op("FULLY_CONNECTED", x, weights, bias, asymmetric_quantize_inputs=asymmetric, activation=activation)
    assert_matches_official(*model)


def test_sums_too_large_for_float32():
    x, weights = Fed(draw([9, 4001], "int8", 100, 127), Q(1, -128)), Const(draw([7, 4001], "int8", 100, 127), Q(1))
    bias = -((x.value[0] + np.int32(128)).astype(np.int64) @ weights.value.T).astype(np.int32)
    assert_matches_official(*one_op("FULLY_CONNECTED", x, weights, Const(bias, Q(1)), quant=Q(1)))


@pytest.mark.parametrize(
    ("shape", "weights"), [([2, 3, 4], [5, 6]), ([2, 5], [4, 3]), ([0, 4], [3, 4]), ([2, 0], [3, 0])]
)
def test_odd_shapes_without_a_bias(shape, weights):
    assert_matches_official(*one_op("FULLY_CONNECTED", fed(shape), draw(weights), None))


@pytest.mark.parametrize("rows", [1, 4])
def test_shuffled_weights(rows):
    x, weights, bias, _ = layer("uint8 uint8", [rows, 32], [8, 32])
    outputs = [Spec(np.dtype(np.int16), Shape([rows, 8]), Q(2**-9)), Spec(np.dtype(np.uint8), Shape([rows, 32]))]
    model = one_op("FULLY_CONNECTED", x, weights, bias, outputs=outputs, weights_format="SHUFFLED4x16INT8")
    assert_matches_official(*model)


@pytest.mark.parametrize("arithmetic", ["float32 int8", "int8 int8", "int8 int8 channels"])
def test_sparse_weights(arithmetic):
    b, (x, weights, bias, options) = ModelBuilder(), layer(arithmetic, [400, 32], [3, 16], reach=9)
    blocks = b.tensors[b.constant(weights.value, quant=weights.quant).index]
    kept = SparseLevel("SPARSE_CSR", 0, (0, 1, 1, 3), (1, 0, 1))
    levels = SparseLevel("DENSE", 3, None, None), kept, SparseLevel("DENSE", 16, None, None)
    sparse = b.add(replace(blocks, shape=(3, 32), sparsity=Sparsity((0, 1, 2), (1,), levels)))
    source = b.input("x", x.value.shape, x.value.dtype, x.quant)
    y = b.op("FULLY_CONNECTED", source, sparse, b.constant(bias.value, quant=bias.quant), **options)
    assert_matches_official(b.build(y), [x.value])


@pytest.mark.parametrize("adj_y", [False, True])
@pytest.mark.parametrize("adj_x", [False, True])
@pytest.mark.parametrize(("left", "right"), [([], []), ([2, 3], []), ([2, 1], [3]), ([], [2])])
@pytest.mark.parametrize(
    "types", ["float32 float32 float32", "int8 int8 int8", "int8 int8 int32", "int16 int16 int16", "int16 int8 int16"]
)
def test_batch_matmul(types, left, right, adj_x, adj_y):
    first, second, result = types.split()
    a, b = fed(left + [4, 9][:: -1 if adj_x else 1], first), fed(right + [9, 5][:: -1 if adj_y else 1], second, 1.1)
    b.quant = Q(b.quant.scale) if first == "int16" else b.quant
    assert_matches_official(
        *one_op("BATCH_MATMUL", a, b, dtype=result, quant=quant(result, 9), adj_x=adj_x, adj_y=adj_y)
    )


@pytest.mark.parametrize("asymmetric", [False, True])
@pytest.mark.parametrize("arithmetic", DYNAMIC_RANGE[:2])
def test_dynamic_range_batch_matmul(arithmetic, asymmetric):
    x, weights, _, _ = layer(arithmetic, [2, 4, 9], [9, 5], 1)
    assert_matches_official(*one_op("BATCH_MATMUL", x, weights, asymmetric_quantize_inputs=asymmetric))


@pytest.mark.parametrize(
    ("words", "op", "operands", "options"),
    [
        ("differ in depth", "FULLY_CONNECTED", [fed([2, 6]), draw([4, 3])], {"keep_num_dims": True}),
        ("one value for each", "FULLY_CONNECTED", [fed([2, 3]), draw([4, 3]), draw([5])], {}),
        ("cannot fuse TANH", "FULLY_CONNECTED", [fed([2, 3]), draw([4, 3])], {"activation": "TANH"}),
        ("bias has scale 1,", "FULLY_CONNECTED", [*layer("int8 int8", [1, 3], [1, 3])[:2], Const([0], Q(1))], {}),
        ("axis that is summed", "BATCH_MATMUL", [fed([2, 3]), fed([4, 5])], {}),
        ("cannot be broadcast", "BATCH_MATMUL", [fed([2, 1, 1]), fed([3, 1, 1])], {}),
    ],
)
def test_refusals(words, op, operands, options):
    assert_both_refuse(words, op, *operands, **options)


def test_integer_batch_matmul_ignores_per_channel_scales():
    x, weights, _, options = layer("int16 int8 channels", [4, 9], [9, 5], 1)
    assert_matches_official(*one_op("BATCH_MATMUL", x, weights, **options))
