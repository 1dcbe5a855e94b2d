"""Matrix products and convolutions, written as each other."""

import math
from collections.abc import Sequence

import numpy as np

from reflite.kernels.dtypes import FLOAT32, INT32, Array
from reflite.kernels.nn.window import Window
from reflite.model.build import Ref
from reflite.model.edit import Editor
from reflite.rewrites.arrange import along, as_output, joined, reshaped, taken, tiled, transposed
from reflite.rewrites.change import FINITE, Change, Declined, Outcome, same_op_on
from reflite.rewrites.decompose import activated, peak_along_last
from reflite.rewrites.library import instead, rule
from reflite.rewrites.ranks import RESHAPES
from reflite.rewrites.stored import is_stored, stored_value
from reflite.runtime.site import Site

_LARGEST_MATRIX = 1 << 24
_NO_OVERFLOW = 1e15
_LARGEST_SUM = 2.0**15
"""Half of what float16 holds."""


def _matrices(b: Editor, position: int, flipped: bool = False) -> Ref:
    """A factor of BATCH_MATMUL as it is multiplied, or the transpose of that."""
    x, order = b.operand(position), list(range(b.operand(position).spec.rank))
    is_adjoint = bool(b.node.options["adj_y" if position else "adj_x"])
    return transposed(b, x, [*order[:-2], order[-1], order[-2]]) if is_adjoint != flipped else x


@rule("BATCH_MATMUL")
def as_equal_stacks(site: Site) -> Outcome:
    if site.is_hybrid:
        return None
    stack = site.output.shape.static[:-2]

    def stacked(b: Editor, position: int) -> Ref:
        x = _matrices(b, position)
        return reshaped(b, tiled(b, x, [*stack, *x.shape.static[-2:]]), [1, math.prod(stack), *x.shape.static[-2:]])

    def multiply(b: Editor) -> Ref:
        return as_output(b, same_op_on(b, stacked(b, 0), stacked(b, 1), adj_x=False, adj_y=False)[0])

    return instead(site, "give BATCH_MATMUL two equal stacks of rank 4, transposed beforehand", multiply, "reorders")


def dense(b: Editor, x: Ref, weights: Ref | Array) -> Ref:
    """Along the last axis."""
    *leading, depth = x.shape.static
    y = b.op("FULLY_CONNECTED", reshaped(b, x, [1, 1, math.prod(leading), depth]), weights, None, keep_num_dims=True)
    return reshaped(b, y, [*leading, y.shape.static[-1]])


@rule("BATCH_MATMUL")
def as_dense(site: Site) -> Outcome:
    """Where one factor is a single constant matrix."""
    single = [at for at in (1, 0) if is_stored(site, at) and math.prod(site.input(at).shape.static[:-2]) == 1]
    if not single or any(spec.dtype != FLOAT32 for spec in site.inputs):
        return None

    def multiply(b: Editor) -> Ref:
        weights = _matrices(b, single[0], flipped=bool(single[0]))
        y = dense(
            b, _matrices(b, 1 - single[0], flipped=not single[0]), reshaped(b, weights, weights.shape.static[-2:])
        )
        order = list(range(y.spec.rank))
        return as_output(b, y if single[0] else transposed(b, y, [*order[:-2], order[-1], order[-2]]))

    return instead(site, "write BATCH_MATMUL as FULLY_CONNECTED", multiply, "reorders")


def _on_rows(site: Site, leading: Sequence[int]) -> Change:
    depth = site.input(1).shape.static[1]

    def multiply(b: Editor) -> Ref:
        rows = reshaped(b, b.operand(0), [*leading, (site.input(0).size or 0) // depth, depth])
        return as_output(b, same_op_on(b, rows, *b.operands()[1:], keep_num_dims=bool(leading))[0])

    return instead(site, "flatten the input of FULLY_CONNECTED beforehand", multiply, "reorders")


@rule("FULLY_CONNECTED")
def on_rows_of_rank_2(site: Site) -> Outcome:
    return _on_rows(site, [])


@rule("FULLY_CONNECTED")
def on_rows_of_rank_4(site: Site) -> Outcome:
    return _on_rows(site, [1, 1])


@rule("FULLY_CONNECTED")
def dense_as_product(site: Site) -> Outcome:
    """For weights that are computed."""
    if is_stored(site, 1) or any(spec.dtype != FLOAT32 for spec in site.inputs):
        return None
    units, depth = site.input(1).shape.static

    def multiply(b: Editor) -> Ref:
        rows = reshaped(b, b.operand(0), [1, 1, (site.input(0).size or 0) // depth, depth])
        y = b.op("BATCH_MATMUL", rows, reshaped(b, transposed(b, b.operand(1), [1, 0]), [1, 1, depth, units]))
        y = b.op("ADD", y, reshaped(b, b.operand(2), [1, 1, 1, units])) if site.has_input(2) else y
        return as_output(b, activated(b, y))

    return instead(site, "write FULLY_CONNECTED as BATCH_MATMUL and ADD", multiply, "reorders")


@rule("CUMSUM")
def cumsum_as_product(site: Site) -> Outcome:
    if site.output.dtype != FLOAT32 or not site.input(1).has_value:
        return None
    rank, axis = site.output.rank, site.input(1).value.item() % site.output.rank
    size, order = site.output.shape.static[axis], [*range(axis), *range(axis + 1, rank), axis]
    if size * size > _LARGEST_MATRIX:
        return None

    def multiply(b: Editor) -> Ref:
        ones = np.tri(size, k=-int(site.option("exclusive")), dtype=FLOAT32)
        y = dense(
            b, transposed(b, b.operand(0), order), np.ascontiguousarray(ones.T if site.option("reverse") else ones)
        )
        return transposed(b, y, np.argsort(order).tolist())

    return instead(
        site, "write CUMSUM as a product with a triangle of ones", multiply, "reorders", largest=_NO_OVERFLOW
    )


@rule("COMPLEX_ABS", "REAL", "IMAG")
def spectrum_as_products(site: Site) -> Outcome:
    """The real and imaginary parts of an RFFT2D are each a matrix times its input."""
    source = site.producer()
    while source and source.op in RESHAPES:
        source = source.producer()
    if (
        not source
        or source.op != "RFFT2D"
        or not (source.is_valid and source.input(0).is_static and source.input(1).has_value)
    ):
        return Declined("its complex input does not come straight from an RFFT2D")
    *leading, height, width = source.input(0).shape.static
    if height * width * math.prod(source.output.shape.static[-2:]) > _LARGEST_MATRIX:
        return Declined("the transform is too long to be stored as a matrix")

    def multiply(b: Editor) -> Ref:
        impulses = np.eye(height * width).reshape(-1, height, width)
        matrix = np.fft.rfft2(impulses, source.input(1).value.tolist()).reshape(height * width, -1).T
        rows = reshaped(b, b.operand(0, source.node), [1, 1, math.prod(leading), height * width])
        wanted = {"REAL": [matrix.real], "IMAG": [matrix.imag]}.get(site.op, [matrix.real, matrix.imag])
        parts = [dense(b, rows, np.ascontiguousarray(part, FLOAT32)) for part in wanted]
        return as_output(b, _length(b, *parts) if parts[1:] else parts[0])

    return instead(site, f"write RFFT2D and {site.op} as products", multiply, "reorders", largest=_NO_OVERFLOW)


def _length(b: Editor, *parts: Ref) -> Ref:
    """Large parts are divided first, since the square of a loud tone's peak is beyond float16."""
    scale = b.op("MAXIMUM", b.op("MAXIMUM", *(b.op("ABS", part) for part in parts)), 1.0)
    squares = (b.op("SQUARE", b.op("DIV", part, scale)) for part in parts)
    return b.op("MUL", b.op("SQRT", b.op("ADD", *squares)), scale)


def _planes(b: Editor, x: Ref, sources: Array) -> Ref:
    """[batch * planes, height, width, taps * channels], from each tap's plane of the input. -1 is a plane of zeros."""
    batch, depth, height, width, channels = x.shape.static
    if (sources < 0).any():
        x = along(b, x, 1, lambda box, at: b.op("PAD", box, [[0, int(axis == at)] for axis in range(4)]))
    taps = [taken(b, x, 1, np.where(places < 0, depth, places).tolist()) for places in sources]
    return reshaped(b, joined(b, taps, 4), [batch * sources.shape[1], height, width, len(taps) * channels])


@rule("CONV_3D", "CONV_3D_TRANSPOSE")
def plane_by_plane(site: Site) -> Outcome:
    """Depth goes to the batch, and the filter's depth to the channels."""
    is_transposed = site.op == "CONV_3D_TRANSPOSE"
    data, bias = (2, 3) if is_transposed else (0, 2)
    if not is_stored(site, 1):
        return Declined("its filter is computed")
    if is_transposed and max(site.option("dilation_h_factor"), site.option("dilation_w_factor")) > 1:
        return Declined("TRANSPOSE_CONV has no dilation")
    depth, out, taps = site.input(data).shape.static[1], site.output.shape.static, site.input(1).shape.static[0]
    stride, dilation = site.option("stride_d"), site.option("dilation_d_factor")
    ((margin, _),) = Window.of([taps], [stride], site.option("padding"), [dilation]).margins(
        [out[1] if is_transposed else depth]
    )
    reach, planes = np.arange(taps)[:, None] * dilation - margin, np.arange(out[1])
    sources = (
        np.where((planes - reach) % stride, -1, (planes - reach) // stride)
        if is_transposed
        else planes * stride + reach
    )
    options = {name: site.option(name) for name in ("padding", "stride_h", "stride_w")}

    def convolve(b: Editor) -> Ref:
        x = _planes(b, b.operand(data), np.where((sources >= 0) & (sources < depth), sources, -1))
        weights = stored_value(site, 1).transpose((3, 1, 2, 0, 4) if is_transposed else (4, 1, 2, 0, 3))
        weights = np.ascontiguousarray(weights).reshape(*weights.shape[:3], -1)
        offsets = b.operand(bias) if site.has_input(bias) else np.zeros(out[4], FLOAT32)
        if is_transposed:
            size = np.array([out[0] * out[1], *out[2:]], INT32)
            y = b.op("TRANSPOSE_CONV", size, weights, x, offsets, dtype=FLOAT32, **options)
        else:
            spread = {name: site.option(name) for name in ("dilation_h_factor", "dilation_w_factor")}
            y = b.op("CONV_2D", x, weights, offsets, **options, **spread)
        return as_output(b, activated(b, y))

    return instead(site, f"write {site.op} as a 2-D convolution", convolve, "reorders", largest=FINITE)


@rule("TRANSPOSE_CONV")
def cropped_afterwards(site: Site) -> Outcome:
    if site.option("padding") != "SAME":
        return None
    (batch, *space, _), out = site.input(2).shape.static, site.output.shape.static
    window = Window.of(site.input(1).shape.static[1:3], (site.option("stride_h"), site.option("stride_w")), "SAME")
    starts = [before for before, _ in window.margins(out[1:3])]
    extent = [(size - 1) * step + taps for size, step, taps in zip(space, window.strides, window.size, strict=True)]
    if any(start + size > whole for start, size, whole in zip(starts, out[1:3], extent, strict=True)):
        return None

    def convolve(b: Editor) -> Ref:
        (whole,) = same_op_on(b, [batch, *extent, out[3]], *b.operands()[1:], padding="VALID")
        return b.op("SLICE", whole, [0, *starts, 0], list(out))

    return instead(site, "compute TRANSPOSE_CONV without padding, and crop it", convolve, "reorders")


@rule("CONV_2D")
def strided_beforehand(site: Site) -> Outcome:
    strides = site.option("stride_h"), site.option("stride_w")
    if site.input(1).shape[1:3] != (1, 1) or max(strides) == 1 or site.is_hybrid:
        return None

    def convolve(b: Editor) -> list[Ref]:
        pixels = b.op("STRIDED_SLICE", b.operand(0), [0] * 4, list(site.input(0).shape.static), [1, *strides, 1])
        return same_op_on(b, pixels, *b.operands()[1:], stride_h=1, stride_w=1)

    return instead(site, "take the stride of a 1x1 convolution beforehand", convolve, "reorders")


@rule("DEPTHWISE_CONV_2D")
def without_multiplier(site: Site) -> Outcome:
    channels, outputs = site.input(0).shape.static[3], site.output.shape.static[3]
    if outputs == channels and site.option("depth_multiplier") == 1:
        return None

    def convolve(b: Editor) -> list[Ref]:
        x = reshaped(b, b.operand(0), [1, 1, (site.input(0).size or 0), 1])
        x = reshaped(
            b, tiled(b, x, [*x.shape.static[:3], outputs // channels]), [*site.input(0).shape.static[:3], outputs]
        )
        return same_op_on(b, x, *b.operands()[1:], depth_multiplier=1)

    return instead(site, "repeat the channels in place of a depth multiplier", convolve, "reorders")


@rule("LOCAL_RESPONSE_NORMALIZATION")
def window_sums_as_a_product(site: Site) -> Outcome:
    channels = np.arange(site.input(0).shape.static[3])
    radius, bias, alpha, beta = map(site.option, ("radius", "bias", "alpha", "beta"))
    if bias <= 0 or alpha < 0:
        return Declined("its base need not be positive")

    def normalize(b: Editor) -> Ref:
        window = (np.abs(channels - channels[:, None]) <= radius).astype(FLOAT32)
        # Loud pixels are divided by a scale s before they are squared: the base is s^2 * (bias / s^2 + the sum).
        weighted = b.op("MUL", b.operand(0), math.sqrt(alpha))
        most = math.sqrt(_LARGEST_SUM / int(window.sum(axis=1).max()))
        scale = b.op("MUL", peak_along_last(b, weighted, most), 1 / most)
        sums = dense(b, b.op("SQUARE", b.op("DIV", weighted, scale)), window)
        base = b.op("ADD", sums, b.op("MUL", b.op("POW", scale, -2.0), bias))
        return b.op("MUL", b.op("MUL", b.operand(0), b.op("POW", base, -beta)), b.op("POW", scale, -2 * beta))

    return instead(site, "write LOCAL_RESPONSE_NORMALIZATION with a product", normalize, "reorders", largest=1e15)
