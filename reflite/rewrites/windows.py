"""Reductions, transposes, products and resizes from slices, pools and convolutions, for a GPU that has little else."""

import math
from functools import reduce

import numpy as np

from reflite.errors import UsageError
from reflite.kernels.dtypes import FLOAT32, Array
from reflite.model.build import ModelBuilder, Ref
from reflite.model.edit import Editor
from reflite.rewrites.arrange import (
    MOST_AXES,
    along,
    as_output,
    joined,
    reshaped,
    runs,
    taken,
    tiled,
    transposed,
)
from reflite.rewrites.change import FINITE, Declined, Outcome
from reflite.rewrites.library import instead, rule
from reflite.rewrites.stored import is_stored, stored_value
from reflite.runtime.program import Program
from reflite.runtime.site import Site

_MOST_SLICES = 256
_MOST_TERMS = 1 << 22
_NO_OVERFLOW = 1e9
_LONGEST_SUM = 64
"""A pool adds its window up before it divides, and a long sum loses its small terms in float16."""


def _pooled(b: Editor, op: str, x: Ref, width: int) -> Ref:
    return b.op(op, x, padding="VALID", filter_height=1, filter_width=width, stride_h=1, stride_w=width)


def _mean_of_columns(b: Editor, x: Ref) -> Ref:
    """A mean of means, where the width has a divisor that keeps each of them short."""
    while (width := x.shape.static[2]) > 1:
        step = next((step for step in range(min(width, _LONGEST_SUM), 1, -1) if not width % step), width)
        x = _pooled(b, "AVERAGE_POOL_2D", x, step)
    return x


def _reduced(b: Editor, op: str, x: Ref, axis: int) -> Ref:
    """That axis becomes the width of an image, which one window covers."""
    shape = x.shape.static
    size = shape[axis]
    image = reshaped(b, x, [1, math.prod(shape[:axis]), size, math.prod(shape[axis + 1 :])])
    if op == "REDUCE_MAX":
        y = _pooled(b, "MAX_POOL_2D", image, size)
    elif op == "REDUCE_MIN":
        y = b.op("NEG", _pooled(b, "MAX_POOL_2D", b.op("NEG", image), size))
    elif op == "MEAN":
        y = _mean_of_columns(b, image)
    else:
        y = b.op("MUL", _mean_of_columns(b, image), float(size))
    return reshaped(b, y, [*shape[:axis], 1, *shape[axis + 1 :]])


def _reduced_axes(site: Site) -> list[int]:
    """Those that are longer than 1. There are none if the node is not a plain reduction of floats."""
    if site.output.dtype != FLOAT32 or not site.input(1).has_value or not site.input(0).rank:
        return []
    shape = site.input(0).shape.static
    return sorted({axis % len(shape) for axis in site.input(1).value.ravel().tolist() if shape[axis] > 1})


@rule("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN")
def reduced_by_a_pool(site: Site) -> Outcome:
    if not (axes := _reduced_axes(site)):
        return None

    def pool(b: Editor) -> Ref:
        return as_output(b, reduce(lambda x, axis: _reduced(b, site.op, x, axis), axes, b.operand(0)))

    return instead(site, f"write {site.op} as a pool", pool, "reorders", largest=_NO_OVERFLOW)


@rule("MEAN", "SUM")
def reduced_by_a_convolution(site: Site) -> Outcome:
    """Over the channels, with weights that are all alike."""
    if _reduced_axes(site) != [site.input(0).rank - 1]:
        return None
    channels = site.input(0).shape.static[-1]
    weights = np.full((1, 1, 1, channels), 1 / channels if site.op == "MEAN" else 1, FLOAT32)

    def convolve(b: Editor) -> Ref:
        def over_channels(image: Ref, _: int) -> Ref:
            return b.op("CONV_2D", image, weights, np.zeros(1, FLOAT32), padding="VALID")

        return as_output(b, along(b, b.operand(0), -1, over_channels))

    return instead(site, f"write {site.op} as a 1x1 convolution", convolve, "reorders", largest=_NO_OVERFLOW)


def _swapped_by_slices(b: Editor, x: Ref, before: int, rows: int, columns: int, after: int) -> Ref:
    """From [before, rows, columns, after] to [before, columns, rows, after], by cutting the shorter axis."""
    if min(rows, columns) > _MOST_SLICES:
        raise _too_long(min(rows, columns))
    image = reshaped(b, x, [1, before, rows, columns * after])
    if rows <= columns:
        parts = [reshaped(b, taken(b, image, 2, [row]), [1, before, columns, after]) for row in range(rows)]
        return joined(b, parts, 3)
    parts = [taken(b, image, 3, range(column * after, (column + 1) * after)) for column in range(columns)]
    return joined(b, parts, 2)


def _too_long(count: int) -> UsageError:
    return UsageError(f"it would take {count:,} slices, and more than {_MOST_SLICES} are too slow")


@rule("TRANSPOSE")
def transposed_by_slices(site: Site) -> Outcome:
    if not site.input(1).has_value:
        return None
    order = (site.input(1).value % max(site.output.rank, 1)).tolist()

    def cut(b: Editor) -> Ref:
        return transposed(b, b.operand(0), order, _swapped_by_slices)

    return instead(site, "write TRANSPOSE as slices and a CONCATENATION", cut)


@rule("BATCH_MATMUL")
def as_products_and_a_pool(site: Site) -> Outcome:
    """All terms are written out as [stack * rows, depth, columns], and added along the depth."""
    if any(spec.dtype != FLOAT32 for spec in site.inputs) or site.option("adj_x") or site.option("adj_y"):
        return None
    *stack, rows, columns = site.output.shape.static
    depth, count = site.input(0).shape.static[-1], math.prod(stack)
    if count * rows * depth * columns > _MOST_TERMS:
        return Declined("its terms are too many to be written out")

    def multiply(b: Editor) -> Ref:
        left = reshaped(b, tiled(b, b.operand(0), [*stack, rows, depth]), [1, count * rows, depth, 1])
        right = reshaped(b, tiled(b, b.operand(1), [*stack, depth, columns]), [1, count, 1, depth * columns])
        right = reshaped(b, tiled(b, right, [1, count, rows, depth * columns]), [1, count * rows, depth, columns])
        return as_output(b, _reduced(b, "SUM", b.op("MUL", right, left), 2))

    return instead(site, "write BATCH_MATMUL as MUL and a pool", multiply, "reorders", largest=_NO_OVERFLOW)


@rule("PADV2")
def margins_added(site: Site) -> Outcome:
    """For a shader that pads only with zeros."""
    if site.output.dtype != FLOAT32 or not all(spec.has_value for spec in site.inputs[1:]):
        return None

    def pad(b: Editor) -> Ref:
        inside = np.zeros(site.input(0).shape.static, FLOAT32)
        margins = np.pad(inside, site.input(1).value, constant_values=site.input(2).value.item())
        return b.op("ADD", b.op("PAD", b.operand(0), b.operand(1)), margins)

    return instead(site, "write PADV2 as a PAD, and add the margins", pad, "reorders")


@rule("CONCATENATION")
def constants_added(site: Site) -> Outcome:
    """Constants at the ends, such as a class token, are added to zeros that a PAD puts there."""
    computed = [at for at in range(len(site.inputs)) if not is_stored(site, at)]
    if site.output.dtype != FLOAT32 or len(computed) in (0, len(site.inputs)) or site.option("activation") != "NONE":
        return None
    if computed != list(range(computed[0], computed[-1] + 1)):
        return None
    axis = site.option("axis") % site.output.rank
    lengths = [spec.shape.static[axis] for spec in site.inputs]
    widths = [sum(lengths[: computed[0]]), sum(lengths[computed[-1] + 1 :])]

    def part(at: int) -> Array:
        return np.zeros(site.input(at).shape.static, FLOAT32) if at in computed else stored_value(site, at)

    def pad(b: Editor) -> Ref:
        def padded(box: Ref, place: int) -> Ref:
            y = b.op("PAD", box, [widths if at == place else [0, 0] for at in range(MOST_AXES)])
            constants = np.concatenate([part(at) for at in range(len(lengths))], axis)
            return b.op("ADD", y, constants.reshape(y.shape.static))

        return along(b, joined(b, [b.operand(at) for at in computed], axis), axis, padded)

    return instead(site, "write a CONCATENATION with constants as a PAD and an ADD", pad, "reorders")


def _resize_weights(site: Site, axis: int) -> Array:
    """[new size, old size]. They are found by resizing an identity matrix with the node's own options."""
    old, new = site.input(0).shape.static[axis], site.output.shape.static[axis]
    b = ModelBuilder()
    model = b.build(b.op(site.op, b.input("x", [1, old, 1, old]), [new, 1], **site.node.options))
    return Program(model).run([np.eye(old, dtype=FLOAT32).reshape(1, old, 1, old)])[0].reshape(new, old)


def _resampled(b: Editor, x: Ref, axis: int, weights: Array) -> Ref:
    """Each new row or column blends at most two old ones."""
    first = (weights != 0).argmax(axis=1)
    share = 1 - weights[np.arange(len(weights)), first]
    second = first + (share != 0)
    if (count := len(runs(first.tolist()))) > _MOST_SLICES:
        raise _too_long(count)
    near = taken(b, x, axis, first.tolist(), _MOST_SLICES)
    if not share.any():
        return near
    far = taken(b, x, axis, np.minimum(second, weights.shape[1] - 1).tolist(), _MOST_SLICES)
    shares = share[:1] if (share == share[0]).all() else _along_axis(share, axis, near.shape.static)
    return b.op("ADD", b.op("MUL", near, 1 - shares), b.op("MUL", far, shares))


def _along_axis(values: Array, axis: int, shape: tuple[int, ...]) -> Array:
    line = values.reshape([-1 if at == axis else 1 for at in range(MOST_AXES)])
    return np.ascontiguousarray(np.broadcast_to(line, shape))


@rule("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
def resized_by_slices(site: Site) -> Outcome:
    if site.producer(1):  # folding its size may be all that it needs
        return None
    if site.output.dtype != FLOAT32 or max(site.input(0).shape.static[1:3]) ** 2 > _MOST_TERMS:
        return None

    def resize(b: Editor) -> Ref:
        rows = _resampled(b, b.operand(0), 1, _resize_weights(site, 1))
        return _resampled(b, rows, 2, _resize_weights(site, 2))

    return instead(site, f"write {site.op} as slices", resize, "reorders", largest=FINITE)
