"""Ops that combine many values without weights. Most of them accumulate in float32 in every precision."""

import math

import numpy as np

from reflite.gpu_emulator.site import Kernel, Site, registrar
from reflite.gpu_emulator.sums import SLICE, sliced
from reflite.kernels.dtypes import Array
from reflite.kernels.window import Window

KERNELS: dict[str, Kernel] = {}
kernel = registrar(KERNELS)
LOWEST_MAXIMUM = -10000
"""Max pooling starts from this, so that lower values are lost."""


def _total(x: Array, axes: tuple[int, ...], scale: float) -> Array:
    """Each of the four lanes of a slice is summed and scaled by itself. That shows once a store truncates."""
    if x.ndim < 2 or x.ndim - 1 not in axes:
        return np.asarray(x.sum(axes, np.float32) * np.float32(scale))
    lanes = sliced(x).reshape(*x.shape[:-1], -1, SLICE).sum(axes, np.float32) * np.float32(scale)
    return np.asarray(lanes.cumsum(-1)[..., -1])


@kernel("SUM", "MEAN")
def total(site: Site, x: Array, axes: Array) -> Array:
    chosen = tuple({int(axis) % x.ndim for axis in axes.flat})
    count = max(math.prod(x.shape[axis] for axis in chosen), 1)
    return site.narrow(_total(x, chosen, 1 / count if site.node.op == "MEAN" else 1))


@kernel("REDUCE_PROD", "SOFTMAX")
def wide(site: Site, *operands: Array) -> Array:
    return site.narrow(site.reference(*operands))


def _window(site: Site) -> Window:
    o = site.node.options
    return Window.of((o["filter_height"], o["filter_width"]), (o["stride_h"], o["stride_w"]), o["padding"])


@kernel("AVERAGE_POOL_2D")
def average_pool(site: Site, x: Array) -> Array:
    window = _window(site)
    if window.size == x.shape[1:3] and tuple(site.shape[1:3]) == (1, 1):
        return site.narrow(_total(x, (1, 2), 1 / math.prod(window.size)))
    cells = window.reduce(np.add, np.ones((1, *x.shape[1:3], 1), np.float32), 0)
    return site.narrow(window.reduce(np.add, x, 0) / cells)


@kernel("MAX_POOL_2D")
def max_pool(site: Site, x: Array) -> Array:
    return np.asarray(np.fmax(_window(site).reduce(np.fmax, x, LOWEST_MAXIMUM), np.float32(LOWEST_MAXIMUM)))


@kernel("CUMSUM")
def cumsum(site: Site, x: Array, axis: Array) -> Array:
    options = site.node.options
    if site.is_classic or options["exclusive"] or options["reverse"]:
        return site.narrow(site.reference(x, axis))
    sums = np.moveaxis(x, axis.item(), 0).copy()
    for i in range(1, len(sums)):
        sums[i] = site.math.round(sums[i - 1] + sums[i], "accumulator")
    return np.moveaxis(sums, 0, axis.item())


@kernel("RESIZE_BILINEAR")
def resize_bilinear(site: Site, x: Array, size: Array) -> Array:
    if site.is_classic:
        return site.narrow(site.reference(x, size))
    return _interpolate(site, _interpolate(site, x, 2), 1)


def _interpolate(site: Site, x: Array, axis: int) -> Array:
    m, options, given, wanted = site.math, site.node.options, x.shape[axis], site.shape[axis]
    ends = int(options["align_corners"] and given > 1 and wanted > 1)
    shift = np.float32(0.5 * options["half_pixel_centers"])
    places = (np.arange(wanted, dtype=np.float32) + shift) * np.float32((given - ends) / (wanted - ends)) - shift
    cells = np.floor(places)
    low, high = (x.take(np.clip(cells.astype(int) + step, 0, given - 1), axis) for step in (0, 1))
    return m.multiply_add(m.round(high - low), m.round(places - cells).reshape(-1, *[1] * (3 - axis)), low)
