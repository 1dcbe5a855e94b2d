"""The defects of XNNPACK's kernels for 64-bit Arm. They were measured on the aarch64 wheel under qemu."""

import math
from functools import partial

import numpy as np

from reflite.kernels import dtypes as t
from reflite.kernels.dtypes import Array
from reflite.kernels.spec import Quantization
from reflite.model.build import Ref
from reflite.model.edit import Editor
from reflite.rewrites.change import Change
from reflite.rewrites.integers import in_float32
from reflite.runtime.site import Site
from reflite.targets.defects.defect import defect
from reflite.targets.defects.examples import ExampleBuilder, Reproducer
from reflite.targets.defects.where import Stacks

arm_defect = partial(defect, on=Stacks("arm64", "Arm64"), effect="wrong", finding="official-bug")
_EVERY_CORE = "the Cortex-A53, A72, A76 and A710"
_HALF_CORES = "the Cortex-A76 and A710"
_LANES = 8
_LARGEST_ANGLE, _LARGEST_EXPONENT = 1610, 10.7


def _without_minus_128(site: Site) -> Change:
    weights = site.input(1)
    raised = np.maximum(weights.value, np.int8(-127))
    replacements = {site.index: lambda b: b.keep({1: b.constant(raised, quant=weights.quant)})}
    return Change("raise the weights of -128 to -127", replacements, "requantizes")


def _has_weights_of_minus_128(site: Site) -> bool:
    weights = site.input(1)
    if weights.dtype != t.INT8 or not weights.constant or site.input(0).dtype not in (t.INT8, t.FLOAT32):
        return False
    return bool(weights.value.min(initial=0) == -128)


def _reads_minus_128(site: Site) -> bool:
    """After a ReLU, that is how every zero is stored."""
    x, source = site.input(0), site.producer()
    if x.dtype == t.INT8:
        return (x.quant is not None and x.quant.zero_point == -128) or bool((x.value == -128).sum() > 1)
    if source and "RELU" in (source.op + str(source.option("activation"))):
        return True
    return bool((x.value == x.value.min(axis=-1, keepdims=True, initial=0)).sum(axis=-1).max(initial=0) > 1)


def _after_a_relu(b: ExampleBuilder, op: str, shape: list[int]) -> Reproducer:
    x, weights = b.fed(np.full(shape, -128), t.INT8, 0.1, -128), b.weights(np.full(shape, -128))
    bias = b.weights(np.zeros(shape[-1] if len(shape) == 4 else 1), t.INT32, 0.1 / 128)
    options = {"padding": "VALID", "depth_multiplier": 1} if len(shape) == 4 else {}
    return b.one(op, x, weights, bias, quant=Quantization.of(1), **options)


@arm_defect(
    "arm-depthwise-minus-128",
    "DEPTHWISE_CONV_2D",
    says="Two products are added in 16 bits. If both are a weight of -128 times an input of -128, that overflows.",
    workaround=_without_minus_128,
    example=lambda b: _after_a_relu(b, "DEPTHWISE_CONV_2D", [1, 3, 3, 16]),
    processor=_EVERY_CORE,
)
def depthwise_minus_128(site: Site) -> str | None:
    if site.is_hybrid or not _has_weights_of_minus_128(site):
        return None
    lowest = site.input(1).value[0] == -128
    taps = lowest.transpose(1, 0, 2).reshape(-1, lowest.shape[2])  # column by column
    return _pairs_text((taps[:-1] & taps[1:]).sum()) if _reads_minus_128(site) else None


@arm_defect(
    "arm-dense-minus-128",
    "FULLY_CONNECTED",
    "CONV_2D",
    says="Two products are added in 16 bits. If both are a weight of -128 times an input of -128, that overflows.",
    workaround=_without_minus_128,
    example=lambda b: _after_a_relu(b, "FULLY_CONNECTED", [1, 16]),
    processor="the Cortex-A72",
)
def dense_minus_128(site: Site) -> str | None:
    if not _has_weights_of_minus_128(site):
        return None
    lowest = site.input(1).value == -128
    whole = lowest[..., : lowest.shape[-1] // (2 * _LANES) * 2 * _LANES].reshape(-1, 2, _LANES)
    return _pairs_text(whole.all(axis=1).sum()) if _reads_minus_128(site) else None


def _pairs_text(count: int) -> str | None:
    return f"Here {count:,} pairs of weights are -128." if count else None


def _as_a_choice(site: Site) -> Change:
    def choose(b: Editor) -> Ref:
        x, y = b.operand(0), b.operand(1)
        wins = b.op("GREATER" if site.op == "MAXIMUM" else "LESS", x, y, dtype=t.BOOL)
        return b.op("SELECT_V2", wins, x, y, dtype=site.output.dtype)

    return Change(f"write {site.op} as a comparison and SELECT_V2, which stops NaN", {site.index: choose}, "exact")


@arm_defect(
    "arm-nan-passes",
    "MAXIMUM",
    "MINIMUM",
    says="NaN in the first operand comes through. The other kernels give the second operand, which hides it.",
    workaround=_as_a_choice,
    example=lambda b: b.one("MAXIMUM", b.fed([math.nan, 1]), b.fed([0.0, 0.0])),
    processor=_EVERY_CORE,
)
def nan_passes(site: Site) -> bool:
    a, b = site.inputs
    return a.dtype in (t.FLOAT32, t.FLOAT16) and bool((np.isnan(a.value) & ~np.isnan(b.value)).any())


def _halves(site: Site) -> Array:
    """The finite values of a float16 input."""
    x = site.input(0).value if site.input(0).dtype == t.FLOAT16 else np.zeros(0)
    return x[np.isfinite(x)]


@arm_defect(
    "arm-float16-angle",
    "SIN",
    "COS",
    says=f"In float16, the angle is reduced in float16 too. Beyond {_LARGEST_ANGLE:,} the result can be any value.",
    workaround=in_float32,
    example=lambda b: b.one("SIN", b.fed([1614, 4000], t.FLOAT16)),
    processor=_HALF_CORES,
)
def float16_angle(site: Site) -> bool:
    return bool((np.abs(_halves(site)) > _LARGEST_ANGLE).any())


@arm_defect(
    "arm-float16-exp",
    "EXP",
    says="In float16, the largest results that fit become infinite.",
    workaround=in_float32,
    example=lambda b: b.one("EXP", b.fed([11], t.FLOAT16)),
    processor=_HALF_CORES,
)
def float16_exp(site: Site) -> bool:
    x = _halves(site)
    return bool(((x > _LARGEST_EXPONENT) & (x < math.log(np.finfo(np.float16).max))).any())


@arm_defect(
    "arm-empty-softmax",
    "SOFTMAX",
    effect="crash",
    says="On uint8 with an empty last axis, it aborts.",
    example=lambda b: b.one("SOFTMAX", b.fed(np.zeros(0), t.UINT8, 1), quant=Quantization.of(1 / 256)),
    processor=_EVERY_CORE,
)
def empty_softmax(site: Site) -> bool:
    return site.input(0).dtype == t.UINT8 and site.input(0).shape[-1] == 0


@arm_defect(
    "arm-end-of-float32",
    "RSQRT",
    "LOG",
    says="Subnormal numbers count as 0.",
    example=lambda b: b.one("RSQRT", b.fed([1e-40])),
    processor=_EVERY_CORE,
)
def end_of_float32(site: Site) -> bool:
    x = site.input(0).value if site.input(0).dtype == t.FLOAT32 else np.zeros(0)
    return bool(((x > 0) & (x < np.finfo(np.float32).tiny)).any())
