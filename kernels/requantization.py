"""From a layer's exact integer sums to its stored output: add the bias, rescale, round and clamp."""

from dataclasses import dataclass

import numpy as np

from reflite.kernels.dtypes import Array, DType
from reflite.kernels.fixed_point import (
    Multiplier,
    multiply_double_rounding,
    multiply_wide,
    quantize_multiplier,
    round_half_away,
    wide,
    wrap_int32,
)

_BLOCK = 32768
"""Values at a time, so that the passes over them stay in the cache."""


@dataclass(frozen=True)
class Target:
    """The output's type, its zero point, and the range of its fused activation."""

    dtype: DType
    zero_point: int
    low: int
    high: int

    def store(self, steps: Array) -> Array:
        return np.asarray(np.minimum(np.maximum(steps + self.zero_point, self.low), self.high)).astype(self.dtype)


def widened(per_channel: Array, rows: int) -> Array:
    """A row repeated a number of times that divides `rows`. NumPy is slow along an axis as short as the channels."""
    most = min(rows, max(1, 4096 // max(1, per_channel.size)))
    return np.tile(per_channel, next((count for count in range(most, 0, -1) if rows % count == 0), 1))


class Rescaler:
    """Takes sums as a [rows, channels] float array. The bias and the real scales have one entry for each channel."""

    def __init__(self, bias: Array, scales: Array, target: Target, rows: int) -> None:
        self.bias, self.scales, self.target, self.rows = wide(bias), scales, target, rows
        self.multiplier = quantize_multiplier(scales)

    def __call__(self, sums: Array) -> Array:
        raise NotImplementedError


class RealRounding(Rescaler):
    """Multiply by the real scale in float64, and round halves away from zero."""

    def __call__(self, sums: Array) -> Array:
        return self.target.store(round_half_away((sums + self.bias) * self.scales))


class WideRounding(Rescaler):
    """The rule for 64-bit sums: a 15-bit multiplier, and one rounding."""

    def __call__(self, sums: Array) -> Array:
        return self.target.store(multiply_wide(wide(sums) + self.bias, self.multiplier))


class DoubleRounding(Rescaler):
    """`multiply_double_rounding`, in a few float64 passes wherever those are provably exact.

    With a right shift s, the two roundings equal floor(x * multiplier + 1/2 + nudge), where the nudge is 2**-(s+1)
    and has the sign of x. All terms are multiples of 2**-(31+s), so they are exact while below 2**(22-s).
    """

    def __init__(self, bias: Array, scales: Array, target: Target, rows: int) -> None:
        super().__init__(bias, scales, target, rows)
        mantissa, shift = self.multiplier
        slope = mantissa * 2.0 ** (shift - 31)
        nudge = np.where(shift < 0, 2.0 ** (shift - 1), 0)
        # Lifting the results by the type's whole range makes them positive, so that a cast is a floor, and the
        # final cast to the type drops the lift again.
        lift = 1 << 8 * target.dtype.itemsize
        origin = lift + target.zero_point + 0.5
        exact = (shift <= 0) & (np.abs(self.bias * slope) + origin + 2 * lift < 2.0 ** (22 + shift))
        self._inexact = np.flatnonzero(~exact)
        self._slope, self._offset = widened(slope, rows), widened(self.bias * slope + origin + nudge, rows)
        # After a ReLU, it does not matter how negative values are rounded.
        self._negative = (origin, widened(2 * nudge, rows)) if target.low < target.zero_point else None
        self._bounds = np.int32(target.low + lift), np.int32(target.high + lift)

    def __call__(self, sums: Array) -> Array:
        result = np.empty(sums.shape, self.target.dtype)
        source, stored = sums.reshape(-1, self._slope.size), result.reshape(-1, self._slope.size)
        step = max(1, _BLOCK // self._slope.size)
        for start in range(0, len(source), step):
            block = source[start : start + step].astype(np.float64)
            block *= self._slope
            block += self._offset
            if self._negative:
                origin, reversal = self._negative
                block -= (block < origin) * reversal
            whole = block.astype(np.int32)
            stored[start : start + step] = whole.clip(*self._bounds, out=whole)
        if (some := self._inexact).size:
            multiplier = Multiplier(self.multiplier.mantissa[some], self.multiplier.shift[some])
            totals = wrap_int32(wide(sums[:, some]) + self.bias[some])
            result[:, some] = self.target.store(multiply_double_rounding(totals, multiplier))
        return result
