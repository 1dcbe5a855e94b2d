"""Float16 arithmetic on float32 arrays. NumPy's own float16 is too slow, and hides what overflowed."""

from dataclasses import dataclass, field, replace

import numpy as np
from numpy.typing import ArrayLike

from reflite.gpu_emulator.shaders.profiles import Profile
from reflite.kernels.dtypes import Array

LARGEST = 65504.0
OVERFLOWS_AT = 65520.0
VANISHES_AT = 2.0**-25
"""This and anything smaller rounds to zero."""

_FEWEST_TO_ESTIMATE = 1 << 21
"""For fewer multiply-adds, the exact order is quick enough."""
_BLOCK = 1 << 15
_SIGN = np.uint32(0x80000000)
_EXPONENT = np.uint32(0x7F800000)
_SMALLEST_NORMAL = np.float32(2.0**-14)
_SHIFT = np.float32(1.5 * 2**13)
_SPLIT = np.float32(2**13 + 1)


def peak_of(x: Array) -> float:
    """The largest finite magnitude."""
    peak = max(float(x.max(initial=0)), -float(x.min(initial=0)))
    return peak if np.isfinite(peak) else float(np.abs(x[np.isfinite(x)]).max(initial=0))


def round_in_place(x: Array, scratch: Array) -> None:
    """Round finite values below the overflow: adding 1.5 * 2**13 times a value's power of two pushes out 13 bits."""
    np.bitwise_and(x.view(np.uint32), _EXPONENT, out=scratch.view(np.uint32))
    np.maximum(scratch, _SMALLEST_NORMAL, out=scratch)
    scratch *= _SHIFT
    x += scratch
    x -= scratch


def round_sum_in_place(x: Array, scratch: Array) -> None:
    """The same for a sum of float16 values, by Veltkamp's splitting. Such a sum is exact where it is subnormal."""
    np.multiply(x, _SPLIT, out=scratch)
    np.subtract(scratch, x, out=x)
    np.subtract(scratch, x, out=x)


def nearest(x: ArrayLike) -> Array:
    """The nearest float16, ties to even, as float32."""
    values = np.asarray(x, np.float32)
    if values.size > 256 and values.min() > -OVERFLOWS_AT and values.max() < OVERFLOWS_AT:
        return _nearest_in_range(values)
    with np.errstate(over="ignore", invalid="ignore"):
        return values.astype(np.float16).astype(np.float32)


def _nearest_in_range(values: Array) -> Array:
    """A block at a time, so that all passes over it stay in the cache."""
    if values.flags.f_contiguous and not values.flags.c_contiguous:
        return _nearest_in_range(values.T).T
    flat = values.reshape(-1)
    rounded, scratch = np.empty_like(flat), np.empty(min(flat.size, _BLOCK), np.float32)
    for start in range(0, flat.size, _BLOCK):
        source, block = flat[start : start + _BLOCK], rounded[start : start + _BLOCK]
        block[...] = source
        round_in_place(block, scratch[: block.size])
        block.view(np.uint32)[...] |= np.bitwise_and(
            source.view(np.uint32), _SIGN, scratch[: block.size].view(np.uint32)
        )
    return rounded.reshape(values.shape)


def toward_zero(x: Array) -> Array:
    rounded = np.asarray(nearest(x), np.float16)
    with np.errstate(all="ignore"):
        return np.where(np.abs(rounded) > np.abs(x), np.nextafter(rounded, np.float16(0)), rounded).astype(np.float32)


@dataclass
class Watch:
    """The largest magnitude that one node has had to round, before it was rounded, by the place where it arose."""

    peaks: dict[str, float] = field(default_factory=dict)

    def see(self, place: str, x: Array) -> None:
        self.peaks[place] = max(self.peaks.get(place, 0.0), peak_of(x))


@dataclass(frozen=True)
class Arithmetic:
    """One precision on one driver. In fp32 nothing is rounded."""

    precision: str
    profile: Profile
    watch: Watch | None = None
    estimates: bool = False
    """Large matrix products get an error of the right size, and not the very bits."""

    @property
    def is_half(self) -> bool:
        return self.precision != "fp32"

    @property
    def unwatched(self) -> "Arithmetic":
        """For the inside of a formula, where an infinity does no harm."""
        return replace(self, watch=None)

    def round(self, x: ArrayLike, place: str = "result") -> Array:
        values = np.asarray(x, np.float32)
        if not self.is_half:
            return values
        if self.watch:
            self.watch.see(place, values)
        return nearest(values)

    def round_weights(self, weights: Array, rows: int) -> Array:
        """For a product with this many rows. An estimate counts their rounding by itself, which saves a copy."""
        return weights if self.estimates_product(rows * weights.size) else self.round(weights, "constant")

    def estimates_product(self, products: int) -> bool:
        return self.estimates and self.precision == "fp16" and products >= _FEWEST_TO_ESTIMATE

    def store(self, x: Array) -> Array:
        """Write a float32 result to memory."""
        rounded = self.round(x)
        return toward_zero(x) if self.is_half and self.profile.truncates_stores else rounded

    def multiply_add(self, a: ArrayLike, b: ArrayLike, c: ArrayLike, place: str = "result") -> Array:
        product = np.multiply(a, b, dtype=np.float32)
        return self.round(np.add(product if self.profile.fuses_multiply_add else self.round(product, place), c), place)
