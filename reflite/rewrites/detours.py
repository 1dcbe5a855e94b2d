"""Ways round the faults that a GPU shows only beside other nodes, or only on some values."""

import math
from collections.abc import Callable, Collection
from functools import partial, reduce

import numpy as np

from reflite.kernels.dtypes import FLOAT32
from reflite.kernels.nn.window import Window
from reflite.model.build import Ref
from reflite.model.edit import Editor, Replacement
from reflite.rewrites.arrange import MOST_AXES, as_output, joined, lifted, reshaped, taken
from reflite.rewrites.change import FINITE, Change, Outcome, same_op_on
from reflite.rewrites.decompose import activated, from_the_top
from reflite.rewrites.dequantize import as_float, is_quantized, quantized_like
from reflite.rewrites.indexing import axis_by_axis
from reflite.rewrites.library import instead, rule
from reflite.rewrites.ranks import ELEMENTWISE
from reflite.runtime.site import Site

_LANES = 4
_HIGHEST_POWER = 8


def _copy(b: Editor, x: Ref) -> Ref:
    """A node that changes nothing, and that no delegate drops."""
    return quantized_like(b, b.op("MUL", as_float(b, x), 1.0), x.spec)


def _can_be_copied(site: Site) -> bool:
    return len(site.outputs) == 1 and (site.output.dtype == FLOAT32 or is_quantized(site.output))


def with_a_node_after(site: Site) -> Outcome:
    if not _can_be_copied(site):
        return None
    summary = f"put a node after {site.op}, so that it is not merged with the next"
    return instead(site, summary, lambda b: _copy(b, same_op_on(b, *b.operands())[0]))


def with_a_copy_for_each_reader(site: Site) -> Outcome:
    """A result that several nodes read is never folded away."""
    if not _can_be_copied(site):
        return None
    tensor = site.node.outputs[0]
    made: list[Ref] = []

    def produce(b: Editor) -> Ref:
        made[:] = same_op_on(b, *b.operands())
        return _copy(b, made[0])

    def read(b: Editor) -> list[Ref]:
        return b.keep({at: _copy(b, made[0]) for at, each in enumerate(b.node.inputs) if each == tensor})

    readers: dict[int, Replacement] = {reader.index: read for reader in site.consumers()}
    return Change(f"give each reader of {site.op} a copy of its own", {site.index: produce, **readers}, "exact")


def reshaped_on_the_cpu(site: Site, tensors: Collection[int]) -> Outcome:
    """These operands or results cross to the GPU with a first axis of 1. No delegate takes the step through rank 6."""
    specs = [site.plan.specs[tensor] for tensor in tensors]
    if not all(spec.is_static and spec.rank > 1 and spec.shape[0] != 1 for spec in specs):
        return None

    def fenced(b: Editor, x: Ref, inward: bool) -> Ref:
        shape, size = x.shape.static, x.spec.size or 0
        steps = [[1, 1, 1, 1, 1, size], [1, 1, size // shape[-1], shape[-1]]]
        return reduce(partial(reshaped, b), [*(steps if inward else steps[::-1]), list(shape)], x)

    def fence(b: Editor) -> list[Ref]:
        operands = (x and (fenced(b, x, True) if x.index in tensors else x) for x in b.operands())
        results = zip(same_op_on(b, *operands), b.node.outputs, strict=True)
        return [fenced(b, y, False) if tensor in tensors else y for y, tensor in results]

    return instead(site, "let the CPU reshape what crosses to or from the GPU", fence, pins=True)


def kept_on_the_cpu(site: Site) -> Outcome:
    """The last resort for a node that makes a delegate fail: none takes a node of rank 5."""
    specs = (*site.inputs, *site.outputs)
    if site.op not in (*ELEMENTWISE, "GATHER") or site.option("batch_dims"):
        return None
    if not all(spec.is_static and spec.rank <= MOST_AXES for spec in specs):
        return None

    def at_rank_5(b: Editor) -> Ref:
        if site.op != "GATHER":
            return as_output(b, same_op_on(b, *(x and lifted(b, x, MOST_AXES + 1) for x in b.operands()))[0])
        indices = reshaped(b, b.operand(1), [site.input(1).size or 0])
        axis = site.option("axis") % site.input(0).rank + MOST_AXES + 1 - site.input(0).rank
        return as_output(b, same_op_on(b, lifted(b, b.operand(0), MOST_AXES + 1), indices, axis=axis)[0])

    return instead(site, f"keep {site.op} on the CPU, by giving it rank 5", at_rank_5, "reorders", pins=True)


def with_the_split_as_slices(site: Site) -> Outcome:
    split = site.producer()
    return axis_by_axis(split) if split else None


@rule(*ELEMENTWISE)
def on_whole_groups_of_four(site: Site) -> Outcome:
    """The GPU computes four channels at a time. Those that are added hold 1, of which no op makes infinity."""
    channels = site.output.shape.static[-1] if site.output.rank else 1
    if not channels % _LANES or site.output.rank > 4 or any(s.dtype != FLOAT32 for s in (*site.inputs, site.output)):
        return None

    def widened(b: Editor, x: Ref) -> Ref:
        x = lifted(b, x)
        if x.shape[3] != channels:
            return x
        ones = np.ones((*x.shape.static[:3], -channels % _LANES), FLOAT32)
        return (
            b.constant(np.concatenate([x.spec.value, ones], 3))
            if x.spec.constant
            else joined(b, [x, b.constant(ones)], 3)
        )

    def compute(b: Editor) -> Ref:
        (y,) = same_op_on(b, *(x and widened(b, x) for x in b.operands()))
        return as_output(b, taken(b, y, 3, range(channels)))

    return instead(site, f"compute {site.op} on a multiple of 4 channels", compute)


@rule("PAD", "PADV2", "CONCATENATION")
def with_channels_as_columns(site: Site) -> Outcome:
    """The last axis is lengthened as the third of four, where there are no spare lanes."""
    is_pad, rank = site.op != "CONCATENATION", site.output.rank
    if not (site.input(1).has_value and rank if is_pad else site.option("axis") % rank == rank - 1):
        return None

    def column(b: Editor, x: Ref) -> Ref:
        return reshaped(b, x, [1, math.prod(x.shape.static[:-1]), x.shape.static[-1], 1])

    def lengthen(b: Editor) -> Ref:
        if not is_pad:
            return as_output(b, same_op_on(b, *(x and column(b, x) for x in b.operands()), axis=2)[0])
        (*others, last), x, value = site.input(1).value.tolist(), b.operand(0), b.operands()[2:]
        x = same_op_on(b, x, [*others, [0, 0]], *value)[0] if np.any(others) else x
        return as_output(b, same_op_on(b, column(b, x), [[0, 0], [0, 0], last, [0, 0]], *value)[0])

    return instead(site, f"let {site.op} work on another axis than the channels", lengthen)


@rule("PAD", "PADV2")
def pad_as_concatenation(site: Site) -> Outcome:
    if not all(spec.has_value for spec in site.inputs[1:]) or site.output.quant != site.input(0).quant:
        return None
    quant = site.output.quant
    value = site.input(2).value.item() if site.has_input(2) else quant.zero_point if quant else 0

    def pad(b: Editor) -> Ref:
        x = b.operand(0)
        for axis, widths in enumerate(site.input(1).value.tolist()):
            shapes = ([*x.shape.static[:axis], width, *x.shape.static[axis + 1 :]] for width in widths)
            before, after = (b.constant(np.full(shape, value, x.spec.dtype), quant=quant) for shape in shapes)
            x = joined(b, [part for part in (before, x, after) if part.spec.size], axis)
        return x

    return instead(site, f"write {site.op} as a CONCATENATION with constants", pad)


@rule("SOFTMAX", static=False)
def with_the_maximum_subtracted(site: Site) -> Outcome:
    if site.output.dtype != FLOAT32:
        return None
    summary = "subtract each row's maximum before SOFTMAX"
    return instead(site, summary, lambda b: same_op_on(b, from_the_top(b)), "reorders", largest=1e30)


@rule("MAX_POOL_2D")
def as_maximum_of_slices(site: Site) -> Outcome:
    """A window that hangs over the edge sees the edge twice."""
    if site.output.dtype != FLOAT32:
        return None
    size, strides = ([site.option(f"{name}{axis}") for axis in axes] for name, axes in _WINDOW)
    space = site.input(0).shape.static[1:3]
    margins = Window.of(size, strides, site.option("padding")).margins(space)

    def pool(b: Editor) -> Ref:
        x, larger = b.operand(0), partial(b.op, "MAXIMUM")
        for at, count in enumerate(site.output.shape.static[1:3]):
            starts = np.arange(count) * strides[at] - margins[at][0]
            taps = dict.fromkeys(tuple((starts + tap).clip(0, space[at] - 1).tolist()) for tap in range(size[at]))
            x = reduce(larger, [taken(b, x, at + 1, places) for places in taps])
        return activated(b, x)

    return instead(site, "write MAX_POOL_2D as the maximum of slices", pool, largest=FINITE)


_WINDOW = (("filter_", ("height", "width")), ("stride_", "hw"))


@rule("POW", static=False)
def multiplied_out(site: Site) -> Outcome:
    exponent = site.input(1)
    if site.output.dtype != FLOAT32 or not (exponent.has_value and exponent.size == 1):
        return None
    if (power := exponent.value.item()) not in range(2, _HIGHEST_POWER + 1) or site.input(0).dims != site.output.dims:
        return None

    def multiply(b: Editor) -> Ref:
        times: Callable[[Ref, Ref], Ref] = partial(b.op, "MUL")
        return reduce(times, [b.operand(0)] * int(power))

    return instead(site, "write POW as products", multiply, "reorders", largest=1e4)
