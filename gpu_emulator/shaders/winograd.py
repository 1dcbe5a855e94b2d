"""Winograd's F(4x4, 3x3), which both delegates use for wide 3x3 convolutions. In float16 it is far less exact."""

from dataclasses import replace
from functools import cache

import numpy as np

from reflite.gpu_emulator.shaders.estimate import estimated_transform
from reflite.gpu_emulator.shaders.half import LARGEST, Arithmetic, peak_of
from reflite.gpu_emulator.shaders.kernel_sets import KernelSet
from reflite.gpu_emulator.shaders.sums import matmul, running_sum, slices
from reflite.kernels.dtypes import Array
from reflite.kernels.nn.window import Window

_TILE, _STEP = 6, 4
_HALF_ROOT = np.float32(0.5**0.5)
_POINTS = np.array([0, _HALF_ROOT, -_HALF_ROOT, 1 / _HALF_ROOT, -1 / _HALF_ROOT], np.float32)


def is_worthwhile(kernels: KernelSet, tiles: int, inputs: int, outputs: int) -> bool:
    if kernels.winograd_from is None:
        return False
    fewest_slices, fewest_tiles = kernels.winograd_from
    return tiles >= fewest_tiles and min(slices(inputs), slices(outputs)) >= fewest_slices


def tiles_in(height: int, width: int) -> int:
    return -(-height // _STEP) * -(-width // _STEP)


@cache
def _powers(count: int) -> Array:
    """Row k holds the k-th powers of the points. The last point is infinity, which only the top power sees."""
    finite = np.vander(_POINTS.astype(np.float64), count, increasing=True).T
    return np.column_stack([finite, np.arange(count) == count - 1])


def transformed_weights(weights: Array) -> Array:
    """From [outputs, 3, 3, inputs] to [36, inputs, outputs]. This is done in float32, on the CPU."""
    powers, total = _powers(3).astype(np.float32), np.zeros((), np.float32)
    for y, x in np.ndindex(3, 3):
        total = total + np.outer(powers[y], powers[x]).reshape(-1, 1, 1) * weights[:, y, x].T
    return total


def convolve(math: Arithmetic, kernels: KernelSet, padded: Array, weights: Array, bias: Array) -> Array:
    batch, height, width = len(padded), padded.shape[1] - 2, padded.shape[2] - 2
    whole = np.pad(padded, ((0, 0), (0, -height % _STEP), (0, -width % _STEP), (0, 0)))
    tiles = Window.of((_TILE, _TILE), (_STEP, _STEP), "VALID").slide(whole).transpose(3, 4, 0, 1, 2, 5)
    rounded, outer = math.unwatched.round, replace(math, precision="fp16") if kernels.half_transforms else math
    spread = _both_axes(outer, rounded(np.linalg.inv(_powers(_TILE))), tiles, None)
    products = math.round(matmul(math, spread.reshape(_TILE**2, -1, padded.shape[3]), weights), "accumulator")
    result = _both_axes(outer, rounded(_powers(_STEP)), products.reshape(*tiles.shape[:5], -1), bias)
    image = result.transpose(2, 3, 0, 4, 1, 5).reshape(batch, whole.shape[1] - 2, whole.shape[2] - 2, -1)
    return image[:, :height, :width]


def _both_axes(math: Arithmetic, matrix: Array, tiles: Array, start: Array | None) -> Array:
    """matrix @ tile @ matrix.T over the first two axes: down the columns first, and then along the rows."""
    if math.estimates and math.precision == "fp16" and peak_of(tiles) * np.abs(matrix).sum(1).max() ** 2 < LARGEST:
        down = estimated_transform(matrix, tiles).swapaxes(0, 1)
        across = estimated_transform(matrix, down).swapaxes(0, 1)
        return math.round(across if start is None else across + start, "accumulator")
    down = np.stack([running_sum(math, zip(row, tiles, strict=True)) for row in matrix], axis=1)
    return np.stack([running_sum(math, zip(row, down, strict=True), start) for row in matrix], axis=1)
