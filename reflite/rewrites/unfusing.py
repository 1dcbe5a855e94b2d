"""Forms that keep a GPU delegate from folding or fusing nodes wrongly, and from kernels that infinity breaks."""

import math

from reflite.kernels.dtypes import FLOAT32
from reflite.model.build import Ref
from reflite.model.edit import Editor
from reflite.rewrites.arrange import as_output, reshaped, tiled
from reflite.rewrites.change import Outcome, same_op_on
from reflite.rewrites.dequantize import as_float, is_quantized, quantized_like
from reflite.rewrites.library import instead
from reflite.runtime.site import Site

_LOWEST_LOGIT = -6e4
"""Float16 holds it, and its exponential is 0 beside that of any logit above -59,000."""


def with_the_broadcast_spelled_out(site: Site) -> Outcome:
    if not all(spec.is_static for spec in (*site.inputs, site.output)):
        return None

    def compute(b: Editor) -> list[Ref]:
        operands = (b.operand(position) for position in range(len(site.inputs)))
        shape = site.output.shape.static
        return same_op_on(b, *(x if x.spec.constant or b.packed(x) else tiled(b, x, shape) for x in operands))

    return instead(site, f"give the computed operands of {site.op} the shape of its result", compute, pins=True)


def with_zero_subtracted(site: Site) -> Outcome:
    """A delegate folds no SUB into a layer."""
    if site.output.dtype != FLOAT32 and not is_quantized(site.output):
        return None

    def compute(b: Editor) -> Ref:
        (y,) = same_op_on(b, *b.operands())
        return quantized_like(b, b.op("SUB", as_float(b, y), 0.0), y.spec)

    return instead(site, f"subtract 0 after {site.op}, so that it is not folded into the next layer", compute)


def with_bounded_logits(site: Site) -> Outcome:
    if site.input(0).dtype != FLOAT32:
        return None

    def compute(b: Editor) -> list[Ref]:
        return same_op_on(b, b.op("MAXIMUM", b.operand(0), _LOWEST_LOGIT))

    return instead(site, f"raise the masked logits of SOFTMAX to {_LOWEST_LOGIT:,.0f}", compute, largest=5e4)


def reduced_as_columns(site: Site) -> Outcome:
    """The last axis becomes the third of four, where each value has a group of four lanes to itself."""
    if not (site.input(0).is_static and site.input(1).has_value):
        return None
    *outer, channels = site.input(0).shape.static
    others = sorted({axis % (len(outer) + 1) for axis in site.input(1).value.ravel().tolist()} - {len(outer)})

    def compute(b: Editor) -> Ref:
        x = same_op_on(b, b.operand(0), others, keep_dims=True)[0] if others else b.operand(0)
        columns = reshaped(b, x, [1, math.prod(x.shape.static[:-1]), channels, 1])
        return as_output(b, same_op_on(b, columns, [2], keep_dims=True)[0])

    return instead(site, f"let {site.op} work on another axis than the channels", compute, pins=True)


def as_maximum_and_minimum(site: Site) -> Outcome:
    """LEAKY_RELU without a slope of its own."""
    if site.output.dtype != FLOAT32:
        return None

    def compute(b: Editor) -> Ref:
        below = b.op("MUL", b.op("MINIMUM", b.operand(0), 0.0), float(site.option("alpha")))
        return b.op("ADD", b.op("MAXIMUM", b.operand(0), 0.0), below)

    return instead(site, "write LEAKY_RELU with MAXIMUM and MINIMUM", compute)
