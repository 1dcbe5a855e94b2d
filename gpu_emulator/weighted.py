"""Convolutions and matrix products, each in the order of the kernel that the delegate picks for its shapes."""

import struct
from collections.abc import Callable
from functools import reduce

import numpy as np

from reflite.gpu_emulator import winograd
from reflite.gpu_emulator.site import Site
from reflite.gpu_emulator.sums import SLICE, dealt, matmul, matmul_by_slices, running_sum, sliced, slices
from reflite.kernels.dtypes import Array
from reflite.kernels.window import Window

Layer = Callable[[Site, Array, Array, Array], Array]
"""Takes the rounded input, and the weights and the bias in float32: Winograd rounds its weights only later."""

_MOST_DENSE_ROWS = 16
_THREADS, _COMPUTE_UNITS = 32, 4
"""What LiteRT assumes of a GPU whose maker it does not know."""
_CLASSIC_ACCUMULATORS = 4
# Window height, vertical stride and vertical dilation.
_TILED_DEPTHWISE = {(3, 1, 1), (3, 2, 1), (3, 1, 2), (5, 1, 1), (5, 2, 1), (5, 1, 2), (7, 3, 1)}
_MOST_PATCH_VALUES = 1 << 22


def _biased(site: Site, sums: Array, bias: Array) -> Array:
    m = site.math
    return m.round(m.round(sums, "accumulator") + m.round(bias, "constant"))


def _window(site: Site, weights: Array) -> Window:
    o = site.node.options
    dilations = o.get("dilation_h_factor", 1), o.get("dilation_w_factor", 1)
    return Window.of(weights.shape[1:3], (o["stride_h"], o["stride_w"]), o["padding"], dilations)


def _over_patches(site: Site, patches: Array, weights: Array) -> Array:
    """[batch, height, width, window height, window width, channels] by rounded [outputs, the same three]."""
    if site.math.precision == "mixed":
        patches, weights = sliced(patches), sliced(weights)
    matrix = weights.reshape(len(weights), -1).T[None]
    result = np.empty((*patches.shape[:3], len(weights)), np.float32)
    band = max(_MOST_PATCH_VALUES // max(patches[:1, :1].size, 1), 1)
    for image, out in zip(patches, result, strict=True):
        for rows in (slice(i, i + band) for i in range(0, len(image), band)):
            out[rows] = matmul(site.math, image[rows].reshape(1, -1, matrix.shape[1]), matrix).reshape(out[rows].shape)
    return result


def convolution(site: Site, x: Array, weights: Array, bias: Array) -> Array:
    window, groups = _window(site, weights), x.shape[3] // weights.shape[3]
    constant = site.node.input(1).constant
    if constant and weights.shape[3] == 1 and groups == len(weights):
        return depthwise(site, x, weights.transpose(3, 1, 2, 0), bias)
    if groups == 1 and window.strides == window.dilations == (1, 1):
        if window.size == (1, 1):
            return dense(site, x, weights[:, 0, 0], bias)
        tiles = winograd.tiles_in(*site.shape[1:3]) * (1 if site.is_classic else len(x))
        worthwhile = constant and site.math.is_half and winograd.is_worthwhile(tiles, x.shape[3], len(weights))
        if window.size == (3, 3) and worthwhile:
            padded = np.pad(x, [(0, 0), *window.margins(x.shape[1:3]), (0, 0)])
            spread = site.math.round(winograd.transformed_weights(weights), "constant")
            return site.math.round(winograd.convolve(site.math, padded, spread, site.math.round(bias, "constant")))
    pairs = zip(
        np.split(window.slide(x), groups, -1), np.split(site.math.round(weights, "constant"), groups), strict=True
    )
    return _biased(site, np.concatenate([_over_patches(site, *pair) for pair in pairs], -1), bias)


def depthwise(site: Site, x: Array, weights: Array, bias: Array) -> Array:
    window, multiplier = _window(site, weights), weights.shape[3] // x.shape[3]
    patches, taps = window.slide(np.repeat(x, multiplier, 3)), site.math.round(weights[0], "constant")
    cells = list(np.ndindex(window.size))
    tiled = (window.size[0], window.strides[0], window.dilations[0]) in _TILED_DEPTHWISE
    if tiled and multiplier == 1 and site.node.input(1).constant and not site.is_classic:
        cells.sort(key=lambda cell: cell[::-1])
    return _biased(site, running_sum(site.math, ((patches[:, :, :, i, j], taps[i, j]) for i, j in cells)), bias)


def transposed(site: Site, x: Array, weights: Array, bias: Array) -> Array:
    """Each phase of the output, modulo the stride, is an ordinary convolution with every stride-th tap."""
    if custom := site.node.node.custom_options:
        padding, stride_w, stride_h = struct.unpack_from("<3i", custom.data)
        window = Window.of(weights.shape[1:3], (stride_h, stride_w), "SAME" if padding == 1 else "VALID")
    else:
        window = _window(site, weights)
    (top, _), (left, _) = window.margins(site.shape[1:3])
    (step_y, step_x), (_, height, width, filters) = window.strides, site.shape
    extent = [
        max(dim * step + size, cut)
        for dim, step, size, cut in zip(
            x.shape[1:3], window.strides, window.size, (top + height, left + width), strict=True
        )
    ]
    sums, rounded = np.zeros((len(x), *extent, filters), np.float32), site.math.round(weights, "constant")
    for i, j in np.ndindex(min(step_y, window.size[0]), min(step_x, window.size[1])):
        taps = rounded[:, i::step_y, j::step_x]
        padded = np.pad(x, [(0, 0), *((count - 1, count - 1) for count in taps.shape[1:3]), (0, 0)])
        phase = _over_patches(site, Window.of(taps.shape[1:3], (1, 1), "VALID").slide(padded)[..., ::-1, ::-1, :], taps)
        sums[:, i::step_y, j::step_x][:, : phase.shape[1], : phase.shape[2]] = phase
    return _biased(site, sums[:, top : top + height, left : left + width], bias)


def dense(site: Site, x: Array, weights: Array, bias: Array) -> Array:
    """For a few rows, several threads share each sum, and their partial sums are merged at the end."""
    if not weights.size:
        return _biased(site, np.zeros(site.shape, np.float32), bias)
    m, rows = site.math, x.reshape(-1, weights.shape[1])
    packed = site.role.operation is not None and site.role.operation.kind == "fully_connected_int8"
    few = len(rows) == 1 if site.is_classic else len(rows) <= _MOST_DENSE_ROWS
    if computed := site.node.input(1).runtime:
        few = few and not site.is_classic and not any(dim % SLICE for dim in weights.shape)
    matrix = (_unpacked(site) if packed and few and m.is_half else m.round(weights, "constant")).T
    if not (few and m.is_half and rows.size):
        return _biased(site, matmul(m, rows[None], matrix[None])[0], bias)

    def add(a: Array, b: Array) -> Array:
        return a + b if m.precision == "mixed" else m.round(a + b, "accumulator")

    if site.is_classic:
        parts = matmul_by_slices(m, *dealt(rows, matrix, _CLASSIC_ACCUMULATORS), wide=m.precision == "mixed")
        return _biased(site, reduce(add, parts), bias)
    ways = accumulators(len(matrix), len(weights), packed)
    if computed:  # this kernel uses dot(), which sums from the last channel to the first
        backwards = np.arange(len(matrix)) ^ (SLICE - 1)
        parts = matmul_by_slices(m, *dealt(rows[:, backwards], matrix[backwards], ways), wide=m.precision == "mixed")
    else:
        parts = matmul(m, *dealt(rows, matrix, ways))
    while len(parts) > 1:
        parts = add(*np.split(parts, 2))
    return _biased(site, parts[0], bias)


def accumulators(inputs: int, outputs: int, packed: bool) -> int:
    """How many threads of LiteRT's dense kernel share one sum: fewer where there are many outputs or few inputs."""
    lanes, enough = slices(outputs), slices(inputs) if packed else slices(slices(inputs))
    sharing = (16 if packed else 8) >> sum(lanes >= limit for limit in (512, 1024, 2048, *[8192] * packed))
    while sharing > enough and _THREADS // sharing < lanes:
        sharing //= 2
    while sharing < _THREADS:
        across = _THREADS // sharing
        if across <= lanes and (lanes // across >= _COMPUTE_UNITS or 2 * sharing > enough):
            break
        sharing *= 2
    return sharing


def _unpacked(site: Site) -> Array:
    """LiteRT keeps narrow weights as unsigned integers, and scales them in float16 in the shader."""
    m, spec = site.math, site.node.input(1).spec
    assert spec.quant
    stored = spec.value.reshape(len(spec.value), -1).astype(np.float32)
    middle = np.float32({"int8": 128, "int4": 8, "int2": 2}[spec.dtype.name])
    repeats = spec.quant.block_size or stored.shape[1]
    scale, zero = (
        np.repeat(m.round(np.reshape(values, (min(values.size, len(stored)), -1)), "constant"), repeats, 1)
        for values in (spec.quant.scales, spec.quant.zero_points)
    )
    return m.multiply_add(stored + middle, scale, m.round(-scale * (middle + zero)), "constant")


def batch_matmul(site: Site, a: Array, b: Array, bias: Array) -> Array:
    """`b` comes with its last two axes as [outputs, terms], like any weights."""
    a = a.swapaxes(-1, -2) if site.node.options["adj_x"] else a
    if site.node.input(1).constant and b.ndim == 2:
        return dense(site, a, b, bias)
    left, right = (np.broadcast_to(x, (*site.shape[:-2], *x.shape[-2:])).reshape(-1, *x.shape[-2:]) for x in (a, b))
    if site.node.options["adj_y"] and site.node.input(1).runtime and left.shape[1] <= _MOST_DENSE_ROWS:
        return np.stack([dense(site, *pair, bias) for pair in zip(left, right, strict=True)])
    return _biased(site, matmul(site.math, left, site.math.round(right, "constant").transpose(0, 2, 1)), bias)


LAYERS: dict[str, Layer] = {
    "BATCH_MATMUL": batch_matmul,
    "CONV_2D": convolution,
    "Convolution2DTransposeBias": transposed,
    "DEPTHWISE_CONV_2D": depthwise,
    "FULLY_CONNECTED": dense,
    "TRANSPOSE_CONV": transposed,
}
