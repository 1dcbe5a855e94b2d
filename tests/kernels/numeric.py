"""What the tests of the arithmetic ops share."""

import ml_dtypes
import numpy as np
import pytest

from reflite.errors import OpError, RefliteError
from tests.support import Const, Fed, Q, draw, one_op, run_official, run_ours

QUANTIZED = ["uint8", "int8", "int16"]


def quant(dtype, reach=4.1, zero_point=7):
    """Quantization that spans about [-reach, reach], or None for a type that has none."""
    if dtype == "int16":
        return Q(reach / 32767)
    return Q(reach / 127, zero_point + 128 * (dtype == "uint8")) if dtype in QUANTIZED else None


def fed(shape, dtype="float32", reach=4.1, seed=0):
    bounds = (-reach, reach) if dtype.startswith("float") else ()
    return Fed(draw(shape, dtype, *bounds, seed=seed), quant(dtype, reach))


def every_value(dtype, reach=4.1):
    """All the values of a narrow type; a sample of any other."""
    if dtype not in QUANTIZED:
        return fed([500], dtype, reach)
    return Fed(np.arange(np.iinfo(dtype).min, np.iinfo(dtype).max + 1).astype(dtype), quant(dtype, reach))


def tolerance(dtype):
    return 1e-3 if dtype == "float16" else 1e-5


def assert_both_refuse(words, op, *operands, **options):
    """Ours says `words`, and where it gives the two numbers of a mismatch, the official message has them too."""
    model, inputs = one_op(op, *operands, shape=[1], **options)
    with pytest.raises(RefliteError, match=words) as ours:
        run_ours(model, inputs)
    assert isinstance(ours.value.__cause__, OpError)
    with pytest.raises((RuntimeError, ValueError)) as official:
        run_official(model, inputs)
    if mismatch := ours.value.__cause__.mismatch:
        assert "({} != {})".format(*mismatch) in str(official.value)


def layer(arithmetic, input_shape, weight_shape, channel_axis=0, reach=30):
    """Input, weights, bias and options for an op with weights. `arithmetic` is "input weights [words ...]"."""
    dtype, weight_type, *words = arithmetic.split()
    x, channels = fed(input_shape, dtype), weight_shape[channel_axis]
    options = {"dtype": dtype, "quant": quant(dtype, reach, -11)}
    if weight_type == "float32":
        return x, (Fed if "fed" in words else Const)(draw(weight_shape)), Const(draw([channels])), options
    stored = np.dtype(getattr(ml_dtypes, weight_type, weight_type))
    most = ml_dtypes.iinfo(stored).max
    values = draw(weight_shape, "int32", 0 if weight_type == "uint8" else -most, most).astype(stored)
    # The first channel is all but dead, as some are in trained networks.
    scales = draw([channels], low=0.5, high=1) / most * np.where(np.arange(channels), 1, 1e-4)
    scale = Q(scales, 0, channel_axis) if "channels" in words else Q(0.9 / most, 120 * (dtype == "uint8"))
    weights = (Fed if "fed" in words else Const)(values, scale)
    if x.quant is None:
        return x, weights, Const(draw([channels])), options
    if "narrow" in words:
        options["quantized_bias_type"] = "int32"
    bias = draw([channels], "int64" if dtype == "int16" and "narrow" not in words else "int32", -9000, 9000)
    return x, weights, Const(bias, Q(scale.scales * x.quant.scale)), options
