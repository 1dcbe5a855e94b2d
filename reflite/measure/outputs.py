"""How far an output is from the right one, as the app that reads it would notice."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from reflite.kernels.dtypes import Array

SMALLEST_SCALE = 1e-6
FEWEST_VALUES = 8
"""Fewer values say too little of their own scale."""
_MASKED = -5000.0
_MASK_GAP = 20
"""A mask is this many times larger than any value that it leaves."""


class Deviation(NamedTuple):
    error: float
    """As a share of the scale of the values in which it lies."""
    where: str = ""
    """Such as "in channel 4 of axis 2". Empty for the whole tensor."""


def deviation(
    got: Array,
    wanted: Array,
    *,
    parts: Array | None = None,
    logits: bool = False,
    ranked_axis: int | None = None,
    least_scale: float = 0.0,
    outlier_weight: float = 1.0,
) -> Deviation:
    """The worst of the ways to read two finite tensors. `parts` numbers the piece that each value was joined from.

    A later node picks the best along `ranked_axis`. `outlier_weight` is how much the single worst value counts.
    """
    difference, sizes = np.abs(got - wanted), np.abs(wanted)
    if not difference.any():
        return Deviation(0.0)
    peak = max(float(sizes.max()), least_scale, SMALLEST_SCALE)
    # A score near 0 is still read on a scale of 1, so no piece gets a smaller scale than that.
    floor = max(min(peak, 1.0), least_scale)
    found = [Deviation(outlier_weight * float(difference.max()) / peak), _by_length(difference, sizes, least_scale)]
    if peak > floor:
        found += _by_channel(difference, sizes, floor)
        found += _by_part(difference, sizes, parts, floor)
    if logits and wanted.shape[-1] >= FEWEST_VALUES:
        found += _as_logits(got, wanted, floor)
    if ranked_axis is not None:
        found.append(_as_ranked(got, wanted, ranked_axis, floor, outlier_weight))
    if masked_places(wanted).any():
        least = max(least_scale, 1.0)
        rest = deviation(*unmasked(got, wanted), parts=parts, logits=logits, ranked_axis=ranked_axis, least_scale=least)
        found.append(Deviation(rest.error, rest.where or "outside its mask"))
    return max(found, key=lambda each: each.error)


def spread(got: Array, wanted: Array) -> float:
    """How many values, each as far off as the worst, would make up the whole squared error."""
    if got.shape != wanted.shape or wanted.dtype.kind not in "fiu":
        return 1.0
    with np.errstate(all="ignore"):
        squares = np.square(got.astype(np.float32) - wanted)
        count = float(squares.sum() / squares.max(initial=0))
    return count if math.isfinite(count) else 1.0


def masked_places(values: Array) -> Array:
    """Where a huge negative number rules a choice out, as for the padding of a sentence."""
    masked = values < _MASKED
    if masked.any() and not masked.all() and _MASK_GAP * np.abs(values[~masked]).max() < -values[masked].max():
        return np.asarray(masked)
    return np.zeros(values.shape, bool)


def unmasked(got: Array, wanted: Array) -> tuple[Array, Array]:
    """With a usual value in each masked place, since the mask's size would hide any error in the others."""
    masked = masked_places(wanted)
    if not masked.any():
        return got, wanted
    usual = max(float(np.median(wanted[~masked])), _MASKED)
    return np.where(masked & (got < _MASKED), usual, got), np.where(masked, usual, wanted)


def _rms(values: Array) -> float:
    return float(np.linalg.norm(values.ravel())) / math.sqrt(values.size)


def _by_length(difference: Array, sizes: Array, least_scale: float) -> Deviation:
    """One huge value cannot hide the others here. An embedding that is off by e has a cosine over 1 - e^2."""
    return Deviation(_rms(difference) / max(_rms(sizes), least_scale, SMALLEST_SCALE))


def _by_channel(difference: Array, sizes: Array, floor: float) -> Iterator[Deviation]:
    for axis, length in enumerate(sizes.shape):
        count = sizes.size // length
        if length == 1 or count < FEWEST_VALUES:
            continue
        others = tuple(other for other in range(sizes.ndim) if other != axis)
        errors = difference.max(others) / np.maximum(sizes.max(others), floor)
        # A channel that a ReLU has mostly cut off is as inexact as the others, however small its values are.
        errors[2 * np.count_nonzero(sizes, others) <= count] = 0
        yield Deviation(float(errors.max()), f"in channel {errors.argmax()} of axis {axis}")


def _by_part(difference: Array, sizes: Array, parts: Array | None, floor: float) -> Iterator[Deviation]:
    if parts is None:
        return
    count = int(parts.max()) + 1
    errors, scales = np.zeros(count), np.full(count, floor)
    np.maximum.at(errors, parts, difference)
    np.maximum.at(scales, parts, sizes)
    errors /= scales
    yield Deviation(float(errors.max()), f"in part {errors.argmax()} of the {count} that it joins")


def _centred(values: Array, axis: int) -> Array:
    return np.asarray(values - values.mean(axis, keepdims=True))


def _as_ranked(got: Array, wanted: Array, axis: int, floor: float, weight: float) -> Deviation:
    """A ranking sees only how its values differ from one another, however large they all are."""
    scale = max(float(np.abs(_centred(wanted, axis)).max()), floor)
    error = float(np.abs(_centred(got - wanted, axis)).max()) / scale
    return Deviation(weight * error, "among the values that it ranks, after centring")


def _as_logits(got: Array, wanted: Array, floor: float) -> Iterator[Deviation]:
    """SOFTMAX ignores what a row has in common, so a large offset must not hide a change of the answer."""
    got, wanted = _centred(got, -1), _centred(wanted, -1)
    scales = np.maximum(np.abs(wanted).max(-1), floor)
    yield Deviation(float((np.abs(got - wanted).max(-1) / scales).max()), "among its logits, after centring")
    chosen = np.take_along_axis(wanted, got.argmax(-1)[..., None], -1)[..., 0]
    yield Deviation(float(((wanted.max(-1) - chosen) / scales).max()), "in its top choice")
