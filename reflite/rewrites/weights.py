"""Quantized forms that a target lacks, written with those that it has. The weights stay small where they can."""

import math
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from reflite.kernels.dtypes import FLOAT16, FLOAT32, INT2, INT4, INT8, UINT8, Array
from reflite.kernels.numerics.quantization import integer_range
from reflite.kernels.spec import Quantization, Spec
from reflite.model.build import Ref
from reflite.model.edit import Editor
from reflite.rewrites.change import Declined, Outcome
from reflite.rewrites.decompose import activated, clamped
from reflite.rewrites.dequantize import as_float, in_float, is_quantized, quantized_like, representable_range
from reflite.rewrites.integers import cast
from reflite.rewrites.library import instead, rule
from reflite.rewrites.ranges import WHOLE_IN_FLOAT32, magnitude, range_of
from reflite.rewrites.stored import is_stored, stored_value
from reflite.runtime.site import Site

_LAYERS = ("FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D")
_LEFT_OUT = ("activation", "asymmetric_quantize_inputs", "quantized_bias_type")

dequantized = rule(static=False)(in_float)


def _with_scales_apart(site: Site, summary: str, store: Callable[[Editor, Array, float], Ref]) -> Outcome:
    """The layer sums the stored integers times one power of two. A MUL then gives each channel its own scale."""
    weights, quant = site.input(1), site.input(1).quant
    if not (weights.constant and quant and weights.dtype in (INT8, INT4, INT2)) or quant.zero_points.any():
        return None
    if quant.block_size or quant.block_shape or quant.axes or site.option("quant_spec") or not quant.scales.max() > 0:
        return None
    if quant.per_channel and quant.axis != (3 if site.op == "DEPTHWISE_CONV_2D" else 0):
        return None
    common = 2.0 ** max(math.floor(math.log2(quant.scales.max())), -14)
    options = {name: value for name, value in site.node.options.items() if name not in _LEFT_OUT}

    def compute(b: Editor) -> Ref:
        values = weights.value.astype(INT8)
        zeros = np.zeros(values.shape[3 if site.op == "DEPTHWISE_CONV_2D" else 0], FLOAT32)
        y = b.op(site.op, as_float(b, b.operand(0)), store(b, values, common), zeros, **options)
        y = b.op("MUL", y, (quant.scales / common).astype(FLOAT32))
        y = b.op("ADD", y, as_float(b, b.operand(2))) if site.has_input(2) else y
        return quantized_like(b, activated(b, y), site.output)

    return instead(site, summary, compute, "requantizes")


@rule(*_LAYERS, static=False)
def on_one_scale(site: Site) -> Outcome:
    """It stays a dynamic-range layer, in the oldest form of one."""
    if not site.is_hybrid or site.op == "DEPTHWISE_CONV_2D":
        return None
    if site.option("asymmetric_quantize_inputs") or site.op == "CONV_2D" or site.input(1).dtype != INT8:
        return None  # those round their input more finely than the oldest form does
    summary = f"give the weights of {site.op} one scale, and multiply by each channel's afterwards"
    return _with_scales_apart(site, summary, lambda b, values, scale: b.constant(values, quant=Quantization.of(scale)))


@rule(*_LAYERS, static=False)
def on_float16_weights(site: Site) -> Outcome:
    def store(b: Editor, values: Array, scale: float) -> Ref:
        return b.op("DEQUANTIZE", (values * scale).astype(FLOAT16), dtype=FLOAT32)

    return _with_scales_apart(site, f"compute {site.op} in float32, on weights stored exactly as float16", store)


@rule("DEQUANTIZE", "DENSIFY", static=False)
def unpacked_in_the_file(site: Site) -> Outcome:
    if not is_stored(site, 0) or (site.input(0).dtype == FLOAT32 and site.op != "DENSIFY"):
        return None
    if site.output.variable and stored_value(site, 0).any():
        return Declined("its result is a recurrent op's first state, which is not zeros")
    if site.output.variable:
        return instead(
            site, "start a state at zeros without unpacking them", lambda b: b.variable(site.output.shape.static)
        )
    if site.op == "DENSIFY":
        return instead(
            site, "store sparse weights dense", lambda b: b.constant(site.input(0).value, quant=site.output.quant)
        )
    return instead(site, "store packed weights as float32", lambda b: b.constant(stored_value(site, 0)))


@rule("DEQUANTIZE", static=False)
def without_rounding(site: Site) -> Outcome:
    """Of a QUANTIZE and a DEQUANTIZE, only the saturation is kept. Converters fold activations into it."""
    source = site.producer()
    if not (source and source.op == "QUANTIZE" and source.is_valid and is_quantized(site.input(0))):
        return None
    if (quant := site.input(0).quant) is None or quant.per_channel:
        return None
    low, high = representable_range(site.input(0))
    while (earlier := source.producer()) and earlier.op == "QUANTIZE" and earlier.is_valid:
        if not is_quantized(earlier.output) or (earlier.output.quant and earlier.output.quant.per_channel):
            break
        first, source = representable_range(earlier.output), earlier
        low, high = (min(max(end, low), high) for end in first)
    bounds = range_of(site.plan, source.node.inputs[0])

    def saturate(b: Editor) -> Ref:
        x = as_float(b, b.operand(0, source.node))
        x = b.op("MAXIMUM", x, low) if bounds[0] < low else x
        return b.op("MINIMUM", x, high) if bounds[1] > high else x

    within = {} if is_quantized(source.input(0)) else {source.node.inputs[0]: bounds}
    return instead(site, "leave out the rounding between two float nodes", saturate, "requantizes", within=within)


@rule("DEQUANTIZE", static=False)
def dequantize_by_arithmetic(site: Site) -> Outcome:
    quant = site.input(0).quant
    if not quant or quant.per_channel or site.input(0).dtype.kind not in "iu" or is_stored(site, 0):
        return None

    def compute(b: Editor) -> Ref:
        steps = cast(b, b.operand(0), FLOAT32)
        return b.op("MUL", b.op("SUB", steps, float(quant.zero_point)) if quant.zero_point else steps, quant.scale)

    return instead(site, "write DEQUANTIZE as a CAST and a MUL", compute)


@rule("QUANTIZE", static=False)
def quantize_by_arithmetic(site: Site) -> Outcome:
    quant, dtype = site.output.quant, site.output.dtype
    if not quant or quant.per_channel or not quant.scale or dtype.kind not in "iu":
        return None
    low, high = (float(end - quant.zero_point) for end in integer_range(dtype))

    def compute(b: Editor) -> Ref:
        steps = b.op("ROUND", clamped(b, b.op("MUL", as_float(b, b.operand(0)), 1 / quant.scale), low, high))
        steps = b.op("ADD", steps, float(quant.zero_point)) if quant.zero_point else steps
        return b.op("CAST", steps, dtype=dtype, quant=quant, in_data_type=FLOAT32, out_data_type=dtype)

    # A float rounds a large step count by no more than it rounded the value. But float16 would overflow.
    reach = min(max(-low, high), magnitude(site.plan, site.node.inputs[0]) / quant.scale)
    whole_up_to = min(reach, WHOLE_IN_FLOAT32) if reach > np.finfo(FLOAT16).max.item() else 0
    summary = "write QUANTIZE with arithmetic and a CAST"
    return instead(site, summary, compute, "requantizes", whole_up_to=whole_up_to, writes_steps=dtype.itemsize == 1)


@rule("QUANTIZE", static=False)
def requantize_through_floats(site: Site) -> Outcome:
    if not is_quantized(site.input(0)):
        return None
    summary = "requantize by way of float32"
    return instead(site, summary, lambda b: quantized_like(b, as_float(b, b.operand(0)), site.output), "requantizes")


@rule("CAST", static=False)
def cast_by_way_of_real_values(site: Site) -> Outcome:
    """A CAST takes the stored integers of a quantized tensor, which a GPU does not keep."""
    quant = site.input(0).quant
    if not quant or quant.per_channel or not is_quantized(site.input(0)) or site.input(0).dtype.itemsize > 2:
        return None

    def compute(b: Editor) -> Ref:
        steps = b.op("ROUND", b.op("DIV", as_float(b, b.operand(0)), quant.scale))
        return b.op("ADD", steps, float(quant.zero_point))

    summary = "work out a quantized tensor's integers from its real values"
    return instead(site, summary, compute) if site.output.dtype == FLOAT32 else None


@rule("CAST", static=False)
def cast_as_dequantize(site: Site) -> Outcome:
    """The bytes of an input mean the same under a scale of 1, and a GPU takes those."""
    x, tensor = site.input(0), site.node.inputs[0]
    if x.dtype not in (UINT8, INT8) or is_quantized(x) or site.output.dtype != FLOAT32:
        return None
    if site.plan.number or tensor not in site.graph.inputs or site.graph.consumers[tensor] != [site.index]:
        return None

    def dequantize(b: Editor) -> Ref:
        b.tensors[tensor] = replace(b.tensors[tensor], quant=Quantization.of(1.0))
        return b.ops("DEQUANTIZE", Ref(tensor, replace(x, quant=Quantization.of(1.0))), outputs=[Spec(FLOAT32)])[0]

    return instead(site, "give an 8-bit input the scale 1, and write its CAST as DEQUANTIZE", dequantize)


@rule("QUANTIZE", static=False)
def quantize_by_way_of_int8(site: Site) -> Outcome:
    quant = site.output.quant
    if not quant or quant.per_channel or (site.input(0).dtype, site.output.dtype) != (FLOAT32, UINT8):
        return None
    signed = Spec(INT8, quant=Quantization.of(quant.scale, quant.zero_point - 128))

    def quantize(b: Editor) -> Ref:
        return quantized_like(b, quantized_like(b, b.operand(0), signed), site.output)

    # Further out, the reference kernel wraps around.
    return instead(site, "quantize to uint8 by way of int8", quantize, largest=2.0**30 * quant.scale)
