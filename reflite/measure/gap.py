"""How far one tensor is from another: the one measure of every tool."""

import math
from dataclasses import dataclass

import numpy as np

from reflite.kernels.dtypes import FLOAT16, FLOAT32, FLOAT64, FLOATS, OPAQUE, Array, type_name
from reflite.kernels.numerics.quantization import dequantize
from reflite.kernels.shape import shape_text
from reflite.kernels.spec import Quantization

_SMALLEST_PEAK = 1e-6
_LARGEST = {dtype: float(np.finfo(dtype).max) for dtype in (FLOAT16, FLOAT32, FLOAT64)}


@dataclass(frozen=True, slots=True)
class Gap:
    """The difference between two tensors."""

    error: float
    """The largest difference: in steps for integers, and for floats as a share of the max absolute value (the peak)."""
    in_steps: bool = False
    cosine: float | None = None
    snr_db: float | None = None
    mismatch: str | None = None
    """What makes the error infinite: another shape or type, other text, or NaN and infinity in other places."""
    other_shape: bool = False

    def __str__(self) -> str:
        if self.mismatch:
            return self.mismatch
        return f"{self.error:.3g} step{'s' * (self.error != 1)}" if self.in_steps else f"{self.error:.2g} of the peak"


def gap_between(got: Array, expected: Array, quant: Quantization | None = None, least_peak: float = 0) -> Gap:
    """`quant` is that of `got`. A quantized tensor may be held against real numbers.

    A float error is a share of the expected peak, or of `least_peak` if that is more: see `bounds.operand_size`.
    """
    if got.shape != expected.shape:
        shapes = f"shape {shape_text(got.shape)} against {shape_text(expected.shape)}"
        return Gap(math.inf, mismatch=shapes, other_shape=True)
    if expected.dtype in OPAQUE:  # a handle has no value to compare
        return Gap(0.0, True)
    if got.dtype.hasobject or expected.dtype.hasobject or expected.dtype.kind in "SU":
        return Gap(0.0, True) if got.tolist() == expected.tolist() else Gap(math.inf, True, mismatch="other text")
    against_real = quant is not None and got.dtype not in FLOATS and expected.dtype in FLOATS
    if got.dtype != expected.dtype and not against_real and not (got.dtype in FLOATS and expected.dtype in FLOATS):
        return Gap(math.inf, mismatch=f"type {type_name(got.dtype)} against {type_name(expected.dtype)}")
    in_steps = got.dtype not in FLOATS and got.dtype.kind != "c"
    if not against_real and np.array_equal(got, expected):
        return Gap(0.0, in_steps, 1.0, math.inf)
    with np.errstate(all="ignore"):
        a, b = widened(got, quant), widened(expected, quant)
        finite = np.isfinite(b)
        if not finite.all() or not np.isfinite(a).all():
            if not np.array_equal(np.isfinite(a), finite) or not np.array_equal(a[~finite], b[~finite], equal_nan=True):
                return Gap(math.inf, mismatch="NaN or infinity in other places")
            a, b = a[finite], b[finite]
        largest = float(np.abs(a - b).max(initial=0))
        if against_real and quant:
            error = largest / float(quant.scales.max())
        elif in_steps:
            error = max(float(np.abs(got.astype(float) - expected.astype(float)).max()), 1.0)  # int64 outruns floats
        else:
            error = largest / float(np.abs(b).max(initial=max(least_peak, _SMALLEST_PEAK)))
        signal, noise, length = (float(np.linalg.norm(x)) for x in (b, a - b, a))
        cosine = float(np.vdot(a, b).real) / (length * signal) if length * signal else None
        snr = float(20 * (np.log10(signal) - np.log10(noise))) if noise else math.inf
    return Gap(error, in_steps, cosine, snr)


def real_error(got: Array, expected: Array, quant: Quantization | None = None) -> float:
    """As a share of the peak, also for quantized values."""
    if quant is not None and got.dtype.kind in "iu" and expected.dtype.kind in "iu":
        got, expected = dequantize(got, quant), dequantize(expected, quant)
    gap = gap_between(got, expected)
    return math.inf if gap.in_steps and gap.error else gap.error  # indices and flags must not change at all


def output_error(got: Array, wanted: Array, *, rounded: bool, least_peak: float = 0) -> float:
    """As a share of the peak. Indices must not change, unless a rounding has moved: then it is the share that did."""
    if wanted.dtype.kind in "iub" and got.shape == wanted.shape:
        changed = float(np.mean(got != wanted)) if wanted.size else 0.0
        return changed if rounded or not changed else math.inf
    return gap_between(got, wanted, least_peak=least_peak).error


def widened(value: Array, quant: Quantization | None = None) -> Array:
    """Real numbers in 64 bits. The largest float counts as infinity, since only some kernels clamp to it."""
    if quant is not None and value.dtype.kind in "iu":
        value = dequantize(value, quant)
    numbers = np.atleast_1d(value).astype(np.complex128 if value.dtype.kind == "c" else np.float64)
    if value.dtype in _LARGEST:
        clamped = np.abs(numbers) == _LARGEST[value.dtype]
        numbers[clamped] *= np.inf
    return numbers


def peak(value: Array) -> float:
    """The max absolute value of those that are finite."""
    sizes = np.abs(widened(value))
    return float(sizes.max(initial=0, where=np.isfinite(sizes)))


def is_all_nan(value: Array) -> bool:
    return value.dtype.kind == "f" and bool(value.size and np.isnan(value).all())
