"""Seeded graphs for the rewrites that need several nodes, or a form that the fuzzer seldom draws."""

import struct

import numpy as np

from reflite.kernels.spec import Spec
from tests.support import Q

PATTERNS = {}


def pattern(*names):
    return lambda build: PATTERNS.update(dict.fromkeys(names, build))


def dims(rng, least=1, most=4):
    return rng.integers(1, 6, rng.integers(least, most + 1)).tolist()


def floats(rng, *shape):
    return rng.uniform(-1, 1, shape).astype("f")


def pick(rng, *choices):
    return choices[rng.integers(len(choices))]


@pattern("one_reshape")
def reshapes(b, rng):
    shape = dims(rng)
    x = b.op("RESHAPE", b.input("x", shape, pick(rng, "float32", "int32")), [1, -1])
    return b.op("NEG", b.op("RESHAPE", x, pick(rng, shape, shape[::-1])))


@pattern("one_transpose")
def transposes(b, rng):
    shape = dims(rng, 2, 5)
    first, second = (rng.permutation(len(shape)).tolist() for _ in range(2))
    return b.op("TRANSPOSE", b.op("TRANSPOSE", b.input("x", shape), first), second)


@pattern("one_cast")
def casts(b, rng):
    first, middle, last = (pick(rng, "bool", "int8", "int16", "int32", "int64", "float32") for _ in range(3))
    return b.op("CAST", b.op("CAST", b.input("x", dims(rng), first), dtype=middle), dtype=pick(rng, first, last))


@pattern("without_empty_operands")
def empty_operand(b, rng):
    shape = dims(rng)
    parts = [b.input("x", shape), np.zeros([0, *shape[1:]], "f"), *[floats(rng, *shape)] * pick(rng, 0, 1)]
    return b.op("CONCATENATION", *parts, axis=0)


@pattern("folded")
def constant_chain(b, rng):
    shape = dims(rng)
    constant = b.op(pick(rng, "MUL", "SUB", "MAXIMUM"), floats(rng, *shape), b.op("EXP", floats(rng, shape[-1])))
    return b.op("ADD", b.input("x", shape), constant)


@pattern("with_a_copy_for_each_reader", "with_operands_apart")
def two_readers(b, rng):
    x = b.op("TANH", b.input("x", dims(rng)))
    return [b.op(pick(rng, "ADD", "MUL", "SUB"), x, x), b.op("ABS", x)]


@pattern("with_the_split_as_slices")
def split(b, rng):
    x = b.input("x", [*dims(rng, 0, 3), 6])
    count = pick(rng, 2, 3)
    return [b.op("EXP", part) for part in b.ops("SPLIT", np.int32(-1), x, outputs=count, num_splits=count)]


@pattern("with_one_reader", "cast_as_select")
def mask(b, rng):
    x = b.input("x", dims(rng))
    switch = b.op("CAST", b.op("GREATER", x, 0.0), dtype="f")
    return [b.op("MUL", switch, x), b.op("NEG", switch)]


@pattern("multiplied_out")
def power(b, rng):
    return b.op("POW", b.input("x", dims(rng)), float(rng.integers(2, 9)))


@pattern("without_rounding")
def rounding(b, rng):
    dtype, zero_point = pick(rng, ("int8", -20), ("uint8", 100), ("int16", 0))
    quant = Q(rng.uniform(0.5, 3) / 256 ** np.dtype(dtype).itemsize, zero_point)
    x = b.op(pick(rng, "TANH", "ABS", "NEG"), b.input("x", dims(rng)))
    x = pick(rng, x, b.op("QUANTIZE", x, dtype=dtype, quant=Q(quant.scale * rng.uniform(0.5, 1), zero_point)))
    return b.op("DEQUANTIZE", b.op("QUANTIZE", x, dtype=dtype, quant=quant), dtype="f")


@pattern("without_float16_rounding")
def halved(b, rng):
    x = b.op("CAST", b.input("x", dims(rng)), dtype="float16")
    x = pick(rng, x, b.op("TRANSPOSE", b.op("RESHAPE", x, [-1, 1]), [1, 0]))
    return pick(rng, x, b.op("CAST", x, dtype="f"), b.op("DEQUANTIZE", x, dtype="f"))


@pattern("float16_by_dequantize")
def widened(b, rng):
    return b.op("CAST", b.input("x", dims(rng), "float16"), dtype="f")


@pattern("output_as_int32")
def wide_output(b, rng):
    return b.op("CAST", b.input("x", dims(rng), "int32"), dtype="int64")


@pattern("unpacked_in_the_file")
def packed(b, rng):
    shape = dims(rng)
    stored = b.constant(rng.integers(-127, 128, shape, "int8"), quant=Q(0.01, pick(rng, 0, 3)))
    weights = b.op("DEQUANTIZE", pick(rng, stored, floats(rng, *shape).astype("float16")), dtype="f")
    return b.op("MUL", b.input("x", shape), weights)


@pattern("on_one_scale")
def dynamic_range(b, rng):
    units, depth = rng.integers(2, 20, 2).tolist()
    weights = b.constant(rng.integers(-127, 128, [units, depth], "int8"), quant=Q(rng.uniform(0.002, 0.02, units)))
    bias, activation = pick(rng, None, floats(rng, units)), pick(rng, "NONE", "RELU", "RELU6")
    x = b.input("x", [*dims(rng, 1, 2), depth])
    return b.op("FULLY_CONNECTED", x, weights, bias, activation=activation, keep_num_dims=pick(rng, True, False))


@pattern("strided_beforehand")
def pointwise(b, rng):
    x, strides = b.input("x", [*dims(rng, 3, 3), 3]), {"stride_h": pick(rng, 1, 2, 3), "stride_w": pick(rng, 2, 3)}
    return b.op("CONV_2D", x, floats(rng, 2, 1, 1, 3), floats(rng, 2), padding=pick(rng, "SAME", "VALID"), **strides)


@pattern("groups_apart")
def grouped(b, rng):
    groups, depth, each = rng.integers(1, 4, 3).tolist()
    shape = [(groups + 1) * each, *dims(rng, 2, 2), depth]
    weights = pick(rng, floats(rng, *shape), None)
    weights = b.input("weights", shape) if weights is None else weights
    x, bias = b.input("x", [*dims(rng, 3, 3), (groups + 1) * depth]), floats(rng, shape[0])
    return b.op("CONV_2D", x, weights, bias, padding="SAME", activation=pick(rng, "NONE", "RELU"), op_version=6)


@pattern("gather_as_lookup", "int32_indices")
def lookup(b, rng):
    indices = b.input("ids", dims(rng, 0, 2), pick(rng, "int32", "int64"))
    return b.op("GATHER", floats(rng, 7, *dims(rng, 0, 2)), indices)


@pattern("arg_max_in_blocks")
def long_rows(b, rng):
    shape, axis, dtype = [1, pick(rng, 1, 2), 1], pick(rng, 0, 2), pick(rng, "int32", "int64")
    shape[axis] = rng.integers(2049, 4500).item()
    return b.op(pick(rng, "ARG_MAX", "ARG_MIN"), b.input("x", shape), np.int32(axis), dtype=dtype, output_type=dtype)


@pattern("one_hot_in_blocks")
def many_classes(b, rng):
    ids, depth = b.input("ids", [1, pick(rng, 1, 2)], "int32"), np.int32(rng.integers(2049, 4500))
    return b.op("ONE_HOT", ids, depth, pick(rng, 1.0, 0.9), pick(rng, 0.0, -1.0), dtype="f", axis=pick(rng, -1, 1))


@pattern("dense_as_product")
def computed_weights(b, rng):
    units, depth = dims(rng, 2, 2)
    operands = (
        b.input("x", [*dims(rng, 1, 3), depth]),
        b.input("w", [units, depth]),
        pick(rng, None, floats(rng, units)),
    )
    return b.op(
        "FULLY_CONNECTED", *operands, activation=pick(rng, "NONE", "RELU"), keep_num_dims=pick(rng, True, False)
    )


@pattern("with_its_own_code")
def overstated(b, rng):
    x = b.input("x", dims(rng), pick(rng, "float32", "int32"))
    return b.op(pick(rng, "ADD", "MUL", "SUB", "MAXIMUM"), x, x, op_version=pick(rng, 2, 3, 4))


@pattern("floor_of_a_quotient")
def floor_division(b, rng):
    return b.op("FLOOR_DIV", b.input("x", dims(rng)), pick(rng, 1, -1) * 2.0 ** rng.integers(-4, 5).item())


@pattern("cast_by_way_of_real_values")
def quantized_cast(b, rng):
    dtype, zero_point = pick(rng, ("int8", -20), ("uint8", 100), ("int16", 0))
    x = b.input("x", dims(rng), dtype, Q(rng.uniform(0.001, 3), zero_point))
    return b.ops("CAST", x, outputs=[Spec(np.dtype("f"))])


@pattern("cast_as_dequantize")
def pixels(b, rng):
    return b.op("CAST", b.input("x", dims(rng), pick(rng, "uint8", "int8")), dtype="f")


@pattern("in_builtins")
def pooled_and_back(b, rng):
    height, width = dims(rng, 2, 2)
    shape = dims(rng, 4, 4)
    x = b.input("x", [shape[0], shape[1] * height, shape[2] * width, shape[3]])
    options = struct.pack("<6i", pick(rng, 1, 2), width, height, width, height, 0)
    if pick(rng, True, False):
        return b.ops("MaxPoolingWithArgmax2D", x, outputs=2, custom_options=options)
    places = rng.integers(0, height * width, shape).astype("f")
    return b.op("MaxUnpooling2D", b.input("values", shape), places, custom_options=options)


@pattern("quantize_by_way_of_int8")
def unsigned(b, rng):
    quant = Q(rng.uniform(0.002, 0.02), rng.integers(256))
    return b.op("QUANTIZE", b.input("x", dims(rng)), dtype="uint8", quant=quant)


@pattern("in_float32")
def native_float16(b, rng):
    x = b.input("x", dims(rng), "float16")
    op, *operands = pick(rng, ("DIV", np.float16(3)), ("SOFTMAX",), ("MEAN", [0]), ("GELU",))
    return b.op(op, x, *operands)


@pattern("spectrum_as_products")
def spectrum(b, rng):
    lengths = [pick(rng, 1, 2, 4), pick(rng, 2, 4, 8)]
    x = b.op("RFFT2D", b.input("x", dims(rng, 2, 4)), lengths, dtype="complex64")
    x = b.op("RESHAPE", x, [-1]) if pick(rng, True, False) else x
    return b.op(pick(rng, "COMPLEX_ABS", "REAL", "IMAG"), x, dtype="f")


@pattern("one_dilated_convolution")
def dilation(b, rng):
    rates, crops = rng.integers(2, 4, 2), rng.integers(0, 2, 2)
    x = b.input("x", [pick(rng, 1, 2), *(rates * 3 - crops).tolist(), 2])
    paddings = np.stack([rates, rates + crops], 1).astype("int32")
    op, weights = pick(rng, ("CONV_2D", floats(rng, 2, 3, 3, 2)), ("DEPTHWISE_CONV_2D", floats(rng, 1, 3, 2, 2)))
    y = b.op(op, b.op("SPACE_TO_BATCH_ND", x, rates.tolist(), paddings), weights, floats(rng, 2), padding="VALID")
    y = b.op("BATCH_TO_SPACE_ND", y, rates.tolist(), [[0, crop] for crop in crops.tolist()])
    return b.op("ADD", y, floats(rng, 2), activation=pick(rng, "NONE", "RELU")) if pick(rng, True, False) else y
