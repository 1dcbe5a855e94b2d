"""Sums of products in the GPU's order. Every partial sum is rounded, so no matrix library can do them."""

from collections.abc import Iterable
from dataclasses import replace

import numpy as np

from reflite.deadline import check_time
from reflite.gpu_emulator.shaders.estimate import estimated_matmul
from reflite.gpu_emulator.shaders.half import LARGEST, Arithmetic, round_in_place, round_sum_in_place
from reflite.kernels.dtypes import Array

SLICE = 4
"""The GPU keeps channels in groups of four."""
_BLOCK = 1 << 15
"""Elements at a time: few enough to stay in the cache, and enough to make NumPy's calls cheap."""


def slices(channels: int) -> int:
    return -(-channels // SLICE)


def sliced(x: Array, axis: int = -1) -> Array:
    """With zeros up to a whole number of slices."""
    widths = [(0, -dim % SLICE if i == axis % x.ndim else 0) for i, dim in enumerate(x.shape)]
    return np.pad(x, widths) if x.shape[axis] % SLICE else x


def matmul(math: Arithmetic, a: Array, b: Array) -> Array:
    """[stack, rows, terms] by [stack, terms, columns], one term after the other."""
    if not math.is_half or not a.size or not b.size:
        return np.asarray(a @ b)
    if math.precision == "mixed":
        return matmul_by_slices(math, a, b, wide=True)
    if math.estimates:
        estimate = estimated_matmul(a, b) if math.estimates_product(a.size * b.shape[2]) else None
        if estimate is not None:
            return estimate
        return matmul(replace(math, estimates=False), a, math.round(b, "constant"))
    if a.shape[1] > b.shape[2]:  # NumPy is fastest along a long last axis
        return matmul(math, b.transpose(0, 2, 1), a.transpose(0, 2, 1)).transpose(0, 2, 1)
    # Rounding adds at most a term's own size to a sum, so below half the range nothing can overflow.
    safe = (np.abs(a) @ np.abs(b)).max() < LARGEST / 2
    left, right = a.transpose(2, 0, 1)[..., None], b.transpose(1, 0, 2)[:, :, None]
    stack, rows, columns = result_shape = len(a), a.shape[1], b.shape[2]
    width = min(columns, _BLOCK // 8)
    height = min(rows, max(_BLOCK // width, 1))
    depth = max(_BLOCK // (height * width), 1)
    result = np.empty(result_shape, np.float32)
    for s in (slice(i, i + depth) for i in range(0, stack, depth)):
        for c in (slice(i, i + width) for i in range(0, columns, width)):
            columns_block = np.ascontiguousarray(right[:, s, :, c])
            for r in (slice(i, i + height) for i in range(0, rows, height)):
                check_time()
                pairs = zip(left[:, s, r], columns_block, strict=True)
                out = result[s, r, c]
                out[...] = _quick_sum(math, pairs, out.shape) if safe else running_sum(math, pairs)
    return result


def _quick_sum(math: Arithmetic, pairs: Iterable[tuple[Array, Array]], shape: tuple[int, ...]) -> Array:
    total, term, scratch = np.zeros((3, *shape), np.float32)
    fused = math.profile.fuses_multiply_add
    for a, b in pairs:
        np.multiply(a, b, out=term)
        if fused:
            total += term
            round_in_place(total, scratch)
        else:
            round_in_place(term, scratch)
            total += term
            round_sum_in_place(total, scratch)
    return np.asarray(total)


def running_sum(math: Arithmetic, pairs: Iterable[tuple[Array, Array]], start: Array | None = None) -> Array:
    """The same sum with every step in the open. In mixed precision only the products are float16."""
    total = np.zeros((), np.float32) if start is None else start
    for a, b in pairs:
        if math.precision == "mixed":
            total = total + math.round(a * b, "accumulator")
        else:
            total = math.multiply_add(a, b, total, "accumulator")
    return total


def matmul_by_slices(math: Arithmetic, a: Array, b: Array, *, wide: bool) -> Array:
    """Each four products are summed in float16 on their own, and then added to the accumulator."""
    half = Arithmetic("fp16", math.profile, math.watch)
    total = np.zeros((len(a), a.shape[1], b.shape[2]), np.float32)
    height = max(_BLOCK // (len(a) * b.shape[2]), 1)
    for rows in (slice(i, i + height) for i in range(0, a.shape[1], height)):
        check_time()
        for start in range(0, a.shape[2], SLICE):
            terms = range(start, min(start + SLICE, a.shape[2]))
            total[:, rows] += running_sum(half, ((a[:, rows, k, None], b[:, None, k]) for k in terms))
            if not wide:
                total[:, rows] = math.round(total[:, rows], "accumulator")
    return total


def interleaved(x: Array, weights: Array, ways: int) -> tuple[Array, Array]:
    """Deal the slices of [rows, terms] and [terms, columns] out in turn, as a stack of `ways` smaller products."""
    missing = -len(weights) % (ways * SLICE)
    a = np.pad(x, ((0, 0), (0, missing))).reshape(len(x), -1, ways, SLICE).transpose(2, 0, 1, 3)
    b = np.pad(weights, ((0, missing), (0, 0))).reshape(-1, ways, SLICE, weights.shape[1]).transpose(1, 0, 2, 3)
    return a.reshape(ways, len(x), -1), b.reshape(ways, -1, weights.shape[1])
