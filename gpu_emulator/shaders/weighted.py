"""Convolutions and matrix products, each in the order of the kernel that the delegate picks for its shapes."""

import math
import struct
from collections.abc import Callable
from functools import reduce

import numpy as np

from reflite.gpu_emulator.graph.lowering import PACKED_DENSE
from reflite.gpu_emulator.shaders import winograd
from reflite.gpu_emulator.shaders.context import ShaderContext
from reflite.gpu_emulator.shaders.sums import SLICE, interleaved, matmul, matmul_by_slices, running_sum, sliced, slices
from reflite.kernels.dtypes import Array
from reflite.kernels.nn.window import Window

Layer = Callable[[ShaderContext, Array, Array, Array], Array]
"""Takes the rounded input, and the weights and the bias in float32: Winograd rounds its weights only later."""

_THREADS, _COMPUTE_UNITS = 32, 4
"""What LiteRT assumes of a GPU whose maker it does not know."""
# Window height, vertical stride and vertical dilation.
_TILED_DEPTHWISE = {(3, 1, 1), (3, 2, 1), (3, 1, 2), (5, 1, 1), (5, 2, 1), (5, 1, 2), (7, 3, 1)}
_CONSTANT_MEMORY, _MOST_SMALL_OUTPUTS = 3584, 32
"""Adreno 6xx and later."""
_MOST_PATCH_VALUES = 1 << 22


def _biased(shader: ShaderContext, sums: Array, bias: Array) -> Array:
    m = shader.math
    return m.round(m.round(sums, "accumulator") + m.round(bias, "constant"))


def _window(shader: ShaderContext, weights: Array) -> Window:
    o = shader.node.options
    dilations = o.get("dilation_h_factor", 1), o.get("dilation_w_factor", 1)
    return Window.of(weights.shape[1:3], (o["stride_h"], o["stride_w"]), o["padding"], dilations)


def _over_patches(shader: ShaderContext, patches: Array, weights: Array) -> Array:
    """[batch, height, width, window height, window width, channels] by rounded [outputs, the same three]."""
    if shader.math.precision == "mixed":
        patches, weights = sliced(patches), sliced(weights)
    matrix = weights.reshape(len(weights), -1).T[None]
    result = np.empty((*patches.shape[:3], len(weights)), np.float32)
    band = max(_MOST_PATCH_VALUES // max(patches[:1, :1].size, 1), 1)
    for image, out in zip(patches, result, strict=True):
        for rows in (slice(i, i + band) for i in range(0, len(image), band)):
            out[rows] = matmul(shader.math, image[rows].reshape(1, -1, matrix.shape[1]), matrix).reshape(
                out[rows].shape
            )
    return result


def _sums_fours_first(inputs: int, outputs: int) -> bool:
    """Whether the kernel for small convolutions pads the inputs to fours and takes dot products."""
    return outputs % SLICE != 0 and (inputs % SLICE == 0 or outputs * slices(inputs) < inputs * slices(outputs))


def fits_constant_memory(shape: tuple[int, ...], value_bytes: int) -> bool:
    """Whether weights of this shape make a small convolution on Adreno."""
    outputs, height, width, inputs = shape
    padded = outputs * slices(inputs) if _sums_fours_first(inputs, outputs) else inputs * slices(outputs)
    return outputs <= _MOST_SMALL_OUTPUTS and padded * SLICE * height * width * value_bytes <= _CONSTANT_MEMORY


def _is_small(shader: ShaderContext, weights: Array) -> bool:
    return shader.kernels.small_convolutions and shader.math.is_half and fits_constant_memory(weights.shape, 2)


def _small_convolution(shader: ShaderContext, patches: Array, weights: Array, bias: Array) -> Array:
    """The slices of the input are the outermost loop, where the generic kernel has them innermost."""

    def by_slice(x: Array) -> Array:
        fours = sliced(x).reshape(-1, math.prod(weights.shape[1:3]), slices(weights.shape[3]), SLICE)
        return fours.swapaxes(1, 2).reshape(1, len(fours), -1)

    m = shader.math
    rows, matrix = by_slice(patches), by_slice(m.round(weights, "constant")).swapaxes(1, 2)
    if _sums_fours_first(weights.shape[3], len(weights)):
        sums = matmul_by_slices(m, rows, matrix, wide=m.precision == "mixed")
    else:
        sums = matmul(m, rows, matrix)
    return _biased(shader, sums.reshape(*patches.shape[:3], -1), bias)


def convolution(shader: ShaderContext, x: Array, weights: Array, bias: Array) -> Array:
    window, groups = _window(shader, weights), x.shape[3] // weights.shape[3]
    constant = shader.node.input(1).constant
    if constant and weights.shape[3] == 1 and groups == len(weights):
        return depthwise(shader, x, weights.transpose(3, 1, 2, 0), bias)
    kernels, is_plain = shader.kernels, groups == 1 and window.strides == window.dilations == (1, 1)
    is_one_row = is_plain and window.size == (1, 1) and x.shape[:3] == (1, 1, 1)
    if groups == 1 and constant and not is_one_row and _is_small(shader, weights):
        return _small_convolution(shader, window.slide(x), weights, bias)
    if is_plain:
        if window.size == (1, 1):
            return dense(shader, x, weights[:, 0, 0], bias)
        tiles = winograd.tiles_in(*shader.shape[1:3]) * (len(x) if kernels.counts_tiles_of_batch else 1)
        worthwhile = winograd.is_worthwhile(kernels, tiles, x.shape[3], len(weights))
        if window.size == (3, 3) and constant and shader.math.is_half and worthwhile:
            padded = np.pad(x, [(0, 0), *window.margins(x.shape[1:3]), (0, 0)])
            spread = shader.math.round(winograd.transformed_weights(weights), "constant")
            return shader.math.round(
                winograd.convolve(shader.math, kernels, padded, spread, shader.math.round(bias, "constant"))
            )
    rounded = shader.math.round_weights(weights, math.prod(shader.shape[:3]))
    pairs = zip(np.split(window.slide(x), groups, -1), np.split(rounded, groups), strict=True)
    return _biased(shader, np.concatenate([_over_patches(shader, *pair) for pair in pairs], -1), bias)


def depthwise(shader: ShaderContext, x: Array, weights: Array, bias: Array) -> Array:
    window, multiplier = _window(shader, weights), weights.shape[3] // x.shape[3]
    patches, taps = window.slide(np.repeat(x, multiplier, 3)), shader.math.round(weights[0], "constant")
    cells = list(np.ndindex(window.size))
    tiled = (window.size[0], window.strides[0], window.dilations[0]) in _TILED_DEPTHWISE
    if tiled and multiplier == 1 and shader.node.input(1).constant and shader.kernels.tiled_depthwise:
        cells.sort(key=lambda cell: cell[::-1])
    sums = running_sum(shader.math, ((patches[:, :, :, i, j], taps[i, j]) for i, j in cells))
    is_plain = window.size == (3, 3) and window.strides == window.dilations == (1, 1) and sums.shape == x.shape
    if is_plain and shader.kernels.wide_depthwise_bias:
        return shader.math.round(sums + shader.math.round(bias, "constant"))
    return _biased(shader, sums, bias)


def transposed(shader: ShaderContext, x: Array, weights: Array, bias: Array) -> Array:
    """Each phase of the output, modulo the stride, is an ordinary convolution with every stride-th tap."""
    if custom := shader.node.node.custom_options:
        padding, stride_w, stride_h = struct.unpack_from("<3i", custom.data)
        window = Window.of(weights.shape[1:3], (stride_h, stride_w), "SAME" if padding == 1 else "VALID")
    else:
        window = _window(shader, weights)
    (top, _), (left, _) = window.margins(shader.shape[1:3])
    (step_y, step_x), (_, height, width, filters) = window.strides, shader.shape
    extent = [
        max(dim * step + size, cut)
        for dim, step, size, cut in zip(
            x.shape[1:3], window.strides, window.size, (top + height, left + width), strict=True
        )
    ]
    sums, rounded = np.zeros((len(x), *extent, filters), np.float32), shader.math.round(weights, "constant")
    for i, j in np.ndindex(min(step_y, window.size[0]), min(step_x, window.size[1])):
        taps = rounded[:, i::step_y, j::step_x]
        padded = np.pad(x, [(0, 0), *((count - 1, count - 1) for count in taps.shape[1:3]), (0, 0)])
        phase = _over_patches(
            shader, Window.of(taps.shape[1:3], (1, 1), "VALID").slide(padded)[..., ::-1, ::-1, :], taps
        )
        sums[:, i::step_y, j::step_x][:, : phase.shape[1], : phase.shape[2]] = phase
    return _biased(shader, sums[:, top : top + height, left : left + width], bias)


def dense(shader: ShaderContext, x: Array, weights: Array, bias: Array) -> Array:
    """For a few rows, several threads share each sum, and their partial sums are merged at the end."""
    if not weights.size:
        return _biased(shader, np.zeros(shader.shape, np.float32), bias)
    m, rows = shader.math, x.reshape(-1, weights.shape[1])
    packed = shader.role.operation is not None and shader.role.operation.kind == PACKED_DENSE
    few, fixed = len(rows) <= shader.kernels.most_dense_rows, shader.kernels.dense_accumulators
    given = shader.node.input(1)
    if computed := given.runtime or (shader.node.op == "BATCH_MATMUL" and given.rank > 2):  # a stack is a tensor
        few = few and not fixed and not any(dim % SLICE for dim in weights.shape)
    if not few and not _is_small(shader, weights[:, None, None]):
        return _biased(shader, matmul(m, rows[None], m.round_weights(weights, len(rows)).T[None])[0], bias)
    matrix = (_unpacked(shader) if packed and few and m.is_half else m.round(weights, "constant")).T
    if not few and not computed and rows.size and _is_small(shader, weights[:, None, None]):
        return _small_convolution(shader, rows[:, None, None, None, None], weights[:, None, None], bias)[:, 0, 0]
    if not (few and m.is_half and rows.size):
        return _biased(shader, matmul(m, rows[None], matrix[None])[0], bias)

    def add(a: Array, b: Array) -> Array:
        return a + b if m.precision == "mixed" else m.round(a + b, "accumulator")

    if fixed:
        parts = matmul_by_slices(m, *interleaved(rows, matrix, fixed), wide=m.precision == "mixed")
        return _biased(shader, reduce(add, parts), bias)
    ways = accumulators(len(matrix), len(weights), packed)
    if computed:  # this kernel uses dot(), which sums from the last channel to the first
        backwards = np.arange(len(matrix)) ^ (SLICE - 1)
        parts = matmul_by_slices(
            m, *interleaved(rows[:, backwards], matrix[backwards], ways), wide=m.precision == "mixed"
        )
    else:
        parts = matmul(m, *interleaved(rows, matrix, ways))
    while len(parts) > 1:
        parts = add(*np.split(parts, 2))
    return _biased(shader, parts[0], bias)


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


def _unpacked(shader: ShaderContext) -> Array:
    """LiteRT keeps narrow weights as unsigned integers, and scales them in float16 in the shader."""
    m, spec = shader.math, shader.node.input(1).spec
    assert spec.quant
    stored = spec.value.reshape(len(spec.value), -1).astype(np.float32)
    middle = np.float32({"int8": 128, "int4": 8, "int2": 2}[spec.dtype.name])
    repeats = spec.quant.block_size or stored.shape[1]
    scale, zero = (
        np.repeat(m.round(np.reshape(values, (min(values.size, len(stored)), -1)), "constant"), repeats, 1)
        for values in (spec.quant.scales, spec.quant.zero_points)
    )
    return m.multiply_add(stored + middle, scale, m.round(-scale * (middle + zero)), "constant")


def batch_matmul(shader: ShaderContext, a: Array, b: Array, bias: Array) -> Array:
    """`b` comes with its last two axes as [outputs, terms], like any weights."""
    a = a.swapaxes(-1, -2) if shader.node.options["adj_x"] else a
    if shader.node.input(1).constant and b.ndim == 2:
        return dense(shader, a, b, bias)
    left, right = (np.broadcast_to(x, (*shader.shape[:-2], *x.shape[-2:])).reshape(-1, *x.shape[-2:]) for x in (a, b))
    if shader.node.options["adj_y"] and left.shape[1] <= shader.kernels.most_dense_rows:
        return np.stack([dense(shader, *pair, bias) for pair in zip(left, right, strict=True)])
    return _biased(shader, matmul(shader.math, left, shader.math.round(right, "constant").transpose(0, 2, 1)), bias)


LAYERS: dict[str, Layer] = {
    "BATCH_MATMUL": batch_matmul,
    "CONV_2D": convolution,
    "Convolution2DTransposeBias": transposed,
    "DEPTHWISE_CONV_2D": depthwise,
    "FULLY_CONNECTED": dense,
    "TRANSPOSE_CONV": transposed,
}
