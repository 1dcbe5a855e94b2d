import numpy as np
import pytest

from tests.kernels.numeric import QUANTIZED, assert_both_refuse, every_value, fed, quant, tolerance
from tests.support import Fed, Q, assert_matches_official, draw, one_op

CASES = [
    ("RELU", {}, "float32 uint8 int8 int16"),
    ("RELU6", {}, "float32 uint8 int8 int16"),
    ("RELU_N1_TO_1", {}, "float32 uint8 int8"),
    ("RELU_0_TO_1", {}, "float32 uint8 int8"),
    *[("LEAKY_RELU", {"alpha": alpha}, "float32 uint8 int8 int16") for alpha in (0.2, 0, -0.7, 1.6)],
    ("ELU", {}, "float32 int8"),
    *[("GELU", {"approximate": flag}, "float32 float16 uint8 int8 int16") for flag in (False, True)],
    ("HARD_SWISH", {}, "float32 uint8 int8"),
]


@pytest.mark.parametrize("reach", [0.9, 7.3])
@pytest.mark.parametrize(("op", "options", "dtype"), [(*case, t) for *case, types in CASES for t in types.split()])
def test_every_value(op, options, dtype, reach):
    model = one_op(op, every_value(dtype, reach), quant=quant(dtype, reach * 0.83, -20), **options)
    # The official float16 GELU rounds after each step.
    assert_matches_official(*model, tolerance=2 * tolerance(dtype))


@pytest.mark.parametrize("reach", [1.3, 32767 / 4096, 32767 / 2048, 21.7])
@pytest.mark.parametrize("dtype", ["float32", "float16", *QUANTIZED])
@pytest.mark.parametrize(("op", "steps"), [("LOGISTIC", 256), ("TANH", 128)])
def test_sigmoids(op, steps, dtype, reach):
    scale = {"int16": Q(1 / 32768), "int8": Q(1 / steps, 128 - steps), "uint8": Q(1 / steps, 256 - steps)}.get(dtype)
    assert_matches_official(*one_op(op, every_value(dtype, reach), quant=scale), tolerance=tolerance(dtype))


@pytest.mark.parametrize("reach", [0.9, 2.5])
@pytest.mark.parametrize("shape", [[1, 1, 6], [5, 1], []])
@pytest.mark.parametrize("dtype", ["float32", *QUANTIZED])
def test_prelu(dtype, shape, reach):
    alpha = fed(shape, "int8" if dtype == "int16" else dtype, reach)
    assert_matches_official(*one_op("PRELU", fed([2, 40, 5, 6], dtype), alpha, quant=quant(dtype, 5.2)))


def test_the_negative_tail_of_gelu_is_relatively_accurate():
    assert_matches_official(*one_op("GELU", Fed(draw([50], low=-7, high=-6))), tolerance=1e-4)


@pytest.mark.parametrize(
    ("words", "op", "operands"),
    [
        ("must have 1/256", "LOGISTIC", [fed([3], "int8")]),
        ("zero point 0", "RELU", [Fed(np.zeros(3, np.int16), Q(0.1, 5))]),
        ("larger than its input", "PRELU", [fed([3]), fed([2, 3])]),
    ],
)
def test_refusals(words, op, operands):
    assert_both_refuse(words, op, *operands)
