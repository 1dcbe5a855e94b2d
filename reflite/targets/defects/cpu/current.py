"""Where the current official kernels are wrong, and reflite does not follow them."""

import math
from functools import partial

import numpy as np

from reflite.kernels import dtypes as t
from reflite.kernels.dtypes import Array
from reflite.kernels.spec import Quantization
from reflite.rewrites import bits, products, workarounds
from reflite.rewrites.dequantize import in_float
from reflite.rewrites.integers import in_a_wider_type
from reflite.rewrites.ranks import COMPARISONS
from reflite.runtime.site import Site
from reflite.targets.defects.defect import defect
from reflite.targets.defects.where import KernelSets

current_defect = partial(defect, on=KernelSets(), finding="official-bug")


@current_defect(
    "lrn-window",
    "LOCAL_RESPONSE_NORMALIZATION",
    on=KernelSets("reference"),
    effect="wrong",
    says="The window lacks its last channel: it ends before channel + radius.",
    workaround=products.window_sums_as_a_product,
    example=lambda b: b.one("LOCAL_RESPONSE_NORMALIZATION", b.ramp(1, 1, 1, 2), radius=1, bias=1, alpha=1),
)
def lrn_window(site: Site) -> bool:
    return bool(site.option("radius") < site.input(0).shape.static[3] and site.option("alpha"))


@current_defect(
    "plain-int16-not-equal",
    "NOT_EQUAL",
    effect="wrong",
    says="On int16 without quantization, the result is not the comparison.",
    example=lambda b: b.one("NOT_EQUAL", b.fed(range(32), t.INT16), b.fed([0, 5] * 16, t.INT16), dtype=bool),
)
def plain_int16_not_equal(site: Site) -> bool:
    return site.input(0).dtype == t.INT16 and site.input(0).quant is None


@current_defect(
    "plain-8-bit-comparison",
    *COMPARISONS,
    effect="crash",
    says="On int8 or uint8 without quantization, it aborts.",
    example=lambda b: b.one("LESS", b.fed([1, 2], t.INT8), b.fed([2, 1], t.INT8), dtype=bool),
    workaround=in_a_wider_type,
)
def plain_8_bit_comparison(site: Site) -> bool:
    return any(x.dtype in (t.INT8, t.UINT8) and x.quant is None for x in site.inputs)


@current_defect(
    "coarse-comparison",
    *COMPARISONS,
    on=KernelSets(micro=True),
    effect="crash",
    says="An 8-bit operand has a scale of 1 or more. At 1 it aborts, and above that it silently reads the values as 0.",
    example=lambda b: b.one("GREATER", b.fed([1, 2], t.INT8, 1.5), b.fed([2, 1], t.INT8, 1.5), dtype=bool),
    workaround=in_float,
)
def coarse_comparison(site: Site) -> bool:
    return any(x.dtype in (t.INT8, t.UINT8) and x.quant and x.quant.scale >= 1 for x in site.inputs)


def _divides_lowest_by_minus_1(site: Site) -> bool:
    a, b = site.inputs
    return a.dtype.kind == "i" and bool(((a.value == np.iinfo(a.dtype).min) & (b.value == -1)).any())


@current_defect(
    "floor-div-overflow",
    "FLOOR_DIV",
    effect="wrong",
    says="The lowest integer over -1 wraps in some tensors, and saturates in others.",
    example=lambda b: b.one("FLOOR_DIV", b.fed([-128], t.INT8), b.fed([-1], t.INT8)),
    processor="x86-64",
)
def floor_div_overflow(site: Site) -> bool:
    return _divides_lowest_by_minus_1(site)


@current_defect(
    "floor-mod-overflow",
    "FLOOR_MOD",
    on=KernelSets(only_on="x86-64"),
    effect="crash",
    says="The lowest int32 or int64 modulo -1 traps, where the remainder is 0.",
    example=lambda b: b.one("FLOOR_MOD", b.fed([-(2**31)]), b.fed([-1])),
    processor="x86-64",
)
def division_traps(site: Site) -> bool:
    return site.input(0).dtype.itemsize >= 4 and _divides_lowest_by_minus_1(site)


@current_defect(
    "power-overflow",
    "POW",
    effect="wrong",
    says="With one whole exponent that is broadcast, infinity becomes the largest float. With any other, it stays.",
    example=lambda b: b.one("POW", b.fed([1, math.inf]), [2.0]),
)
def power_overflow(site: Site) -> bool:
    a, b = site.inputs
    if a.dtype != t.FLOAT32 or b.size != 1 or a.shape == b.shape:
        return False
    return bool(b.value.item() >= 2 and b.value.item() % 1 == 0 and np.isinf(site.output.value).any())


@current_defect(
    "arg-extreme-nan",
    "ARG_MAX",
    "ARG_MIN",
    effect="wrong",
    on=KernelSets(micro=True),
    says="Along a last axis of 4 or more, NaN hides other values. Along any other axis, it is passed over.",
    example=lambda b: b.one("ARG_MIN", b.fed([math.nan, 2, 1, 3]), [0], output_type=t.INT32, dtype=t.INT32),
    processor="x86-64",
)
def arg_extreme_nan(site: Site) -> bool:
    x, axis = site.inputs
    if x.dtype != t.FLOAT32 or not np.isnan(x.value).any():
        return False
    length, *inner = x.shape.static[axis.value.item() :]
    return length >= 4 and math.prod(inner) == 1


def _nan_by_result(site: Site) -> Array:
    """Where a reduction's input is NaN, with a column for each result."""
    x, axes = site.inputs
    if x.dtype not in t.FLOATS or not x.size or not x.rank:
        return np.zeros((1, 1), bool)
    reduced = sorted({axis % x.rank for axis in axes.value.ravel().tolist()})
    count = math.prod(x.shape.static[axis] for axis in reduced)
    return np.moveaxis(np.isnan(x.value), reduced, range(len(reduced))).reshape(count, -1)


@current_defect(
    "leading-nan",
    "REDUCE_MAX",
    "REDUCE_MIN",
    on=KernelSets("reference"),
    effect="wrong",
    says="Over all axes, NaN in the first place becomes the result. In any other place, it is passed over.",
    example=lambda b: b.one("REDUCE_MAX", b.fed([math.nan, 1]), [0]),
)
def leading_nan(site: Site) -> bool:
    nan = _nan_by_result(site)
    return nan.shape[1] == 1 and bool(nan[0, 0])


@current_defect(
    "later-nan",
    "REDUCE_MAX",
    "REDUCE_MIN",
    on=KernelSets("builtin", "xnnpack"),
    effect="wrong",
    says="NaN hides the values before it, and is the result if it comes last. In the first place, it is passed over.",
    example=lambda b: b.one("REDUCE_MAX", b.fed([3, math.nan, 1]), [0]),
)
def later_nan(site: Site) -> bool:
    nan = _nan_by_result(site)
    return bool(nan[1:].any() or nan[-1].any())


@current_defect(
    "empty-quantized-product",
    "REDUCE_PROD",
    effect="wrong",
    says="A quantized product over an empty axis is never written.",
    example=lambda b: b.one("REDUCE_PROD", b.fed(np.zeros((64, 0)), t.INT8, 0.5), [1]),
)
def empty_quantized_product(site: Site) -> bool:
    return site.input(0).quant is not None and site.input(0).size == 0 and site.output.size != 0


@current_defect(
    "empty-quantized-sum",
    "SUM",
    on=KernelSets("builtin", "xnnpack"),
    effect="wrong",
    says="A quantized sum over an empty axis is never written, or is the zero point. The reference kernels store 0.",
    example=lambda b: b.one("SUM", b.fed(np.zeros((64, 0)), t.INT8, 0.5, 9), [1], quant=Quantization.of(0.5, 9)),
)
def empty_quantized_sum(site: Site) -> bool:
    return empty_quantized_product(site)


@current_defect(
    "unscaled-product",
    "REDUCE_PROD",
    on=KernelSets("builtin", "xnnpack"),
    effect="wrong",
    says="A quantized product over axes of size 1 is copied, without going to the output's scale.",
    workaround=in_float,
    example=lambda b: b.one("REDUCE_PROD", b.fed([100], t.INT8, 0.5), [0], quant=Quantization.of(1)),
)
def unscaled_product(site: Site) -> bool:
    x, out = site.input(0), site.output
    return x.quant != out.quant and math.prod(x.shape.static) == math.prod(out.shape.static)


@current_defect(
    "unscaled-constant-product",
    "REDUCE_PROD",
    on=KernelSets("reference"),
    effect="wrong",
    says="A quantized product of a constant over axes of size 1 is copied, without going to the output's scale.",
    workaround=in_float,
    example=lambda b: b.one("REDUCE_PROD", b.weights([100]), [0], quant=Quantization.of(1)),
)
def unscaled_constant_product(site: Site) -> bool:
    return all(spec.constant for spec in site.inputs) and bool(unscaled_product(site))


@current_defect(
    "hlo-extreme-nan",
    "STABLEHLO_MAXIMUM",
    "STABLEHLO_MINIMUM",
    effect="wrong",
    says="NaN in the second operand is passed over, where StableHLO has it spread.",
    example=lambda b: b.one("STABLEHLO_MAXIMUM", b.fed([1.0]), b.fed([math.nan])),
)
def hlo_extreme_nan(site: Site) -> bool:
    a, b = site.inputs
    return a.dtype in t.FLOATS and bool((np.isnan(b.value) & ~np.isnan(a.value)).any())


@current_defect(
    "shift-past-the-width",
    "STABLEHLO_SHIFT_LEFT",
    effect="wrong",
    says="A count that is negative, or at least the width of the type, wraps around. StableHLO gives 0.",
    workaround=bits.with_wide_shifts_as_zero,
    example=lambda b: b.one("STABLEHLO_SHIFT_LEFT", b.fed([3]), b.fed([33])),
    processor="x86-64",
)
def shift_past_the_width(site: Site) -> bool:
    if site.input(1).dtype not in (t.INT8, t.INT16, t.INT32):  # the kernel refuses the others
        return False
    counts = site.input(1).value
    return bool(((counts < 0) | (counts >= 8 * counts.itemsize)).any())


@current_defect(
    "rfft-width-1",
    "RFFT2D",
    effect="wrong",
    says="With a length of 1 on the last axis, the spectrum is wrong.",
    workaround=workarounds.as_two_columns,
    example=lambda b: b.one("RFFT2D", b.ramp(1, 1), [2, 1]),
)
def rfft_width_1(site: Site) -> bool:
    return site.input(1).ints()[1] == 1


@current_defect(
    "boolean-extreme",
    "REDUCE_MAX",
    "REDUCE_MIN",
    on=KernelSets("builtin", "xnnpack"),
    effect="error",
    says="On booleans it fails, unless every reduced axis has size 1.",
    workaround=workarounds.as_logical_reduction,
    example=lambda b: b.one("REDUCE_MAX", b.fed([True, False]), [0]),
)
def boolean_extreme(site: Site) -> bool:
    x = site.input(0)
    return x.dtype == t.BOOL and (x.size == 0 or x.size is None or x.size != site.output.size)


@current_defect(
    "empty-softmax",
    "SOFTMAX",
    "LOG_SOFTMAX",
    on=KernelSets("builtin", "xnnpack"),
    effect="crash",
    says="With an empty last axis, or with none, it goes out of bounds or fails.",
    workaround=workarounds.as_it_came,
    example=lambda b: b.one("SOFTMAX", b.ramp(2, 0)),
)
def empty_softmax(site: Site) -> bool:
    return site.input(0).dtype == t.FLOAT32 and (site.input(0).rank == 0 or site.input(0).shape[-1] == 0)


@current_defect(
    "scalar-log-softmax",
    "LOG_SOFTMAX",
    on=KernelSets("reference"),
    effect="wrong",
    says="On a scalar, the output is never written.",
    example=lambda b: b.one("LOG_SOFTMAX", b.fed(2.0)),
)
def scalar_log_softmax(site: Site) -> bool:
    return site.input(0).dtype == t.FLOAT32 and site.input(0).rank == 0


@current_defect(
    "empty-wide-softmax",
    "SOFTMAX",
    on=KernelSets("reference", micro=True),
    effect="crash",
    says="From 8 bits to int16 with an empty last axis, it aborts.",
    example=lambda b: b.one("SOFTMAX", b.fed([], t.INT8, 1 / 64), dtype=t.INT16, quant=Quantization.of(2**-16, -32768)),
)
def empty_wide_softmax(site: Site) -> bool:
    x = site.input(0)
    return x.dtype != site.output.dtype and x.shape[-1] == 0 and 0 not in x.shape[:-1]


@current_defect(
    "flat-softmax",
    "SOFTMAX",
    on=KernelSets("reference", micro=True),
    effect="crash",
    says="In 8 bits, it aborts on a row whose largest probability is at most 1/512.",
    workaround=in_float,
    example=lambda b: b.one("SOFTMAX", b.fed([0] * 512, t.INT8, 1 / 64), quant=Quantization.of(1 / 256, -128)),
)
def flat_softmax(site: Site) -> bool:
    x = site.input(0)
    if site.output.dtype.itemsize > 1 or x.quant is None or (x.shape[-1] or 0) < 512 or not x.size:
        return False
    logits = x.value * np.float64(x.quant.scale * site.option("beta"))
    return bool(np.exp(logits - logits.max(-1, keepdims=True)).sum(-1).max() >= 511.9)  # the kernel rounds each term
