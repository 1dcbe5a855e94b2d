"""Rewrites around the limits that only TFLite Micro has."""

from dataclasses import replace

from reflite.model.build import Ref
from reflite.model.edit import Editor
from reflite.rewrites.change import Change, Declined, Outcome, same_op_on
from reflite.rewrites.dequantize import as_float
from reflite.rewrites.windows import reduced_by_a_pool
from reflite.runtime.site import Site

MOST_JOINED = 10


def with_constant_parameters(site: Site) -> Change | Declined:
    computed = {n: spec for n, spec in enumerate(site.inputs) if spec.has_value and not spec.constant}
    if not computed:
        return Declined("its sizes or axes depend on the inputs' values")
    values = {position: spec.value for position, spec in computed.items() if spec.quant is None}
    return Change("store sizes and axes as constants", {site.index: lambda b: b.keep(values)}, "exact", pins=True)


def joined_in_groups(site: Site) -> Change:
    def join(b: Editor) -> list[Ref]:
        parts = [part for part in b.operands() if part]
        while len(parts) > MOST_JOINED:
            parts[:MOST_JOINED] = same_op_on(b, *parts[:MOST_JOINED])
        return same_op_on(b, *parts)

    return Change(f"join at most {MOST_JOINED} tensors at a time", {site.index: join}, "exact")


def with_dense_constants(site: Site) -> Change:
    def densify(b: Editor) -> list[Ref]:
        specs = {n: x.spec for n, x in enumerate(b.operands()) if x and x.spec.sparse}
        return b.keep({n: b.constant(spec.value, quant=spec.quant) for n, spec in specs.items()})

    return Change("store sparse weights as dense ones", {site.index: densify})


def on_real_values(site: Site) -> Change:
    """For an op that dequantizes its operands itself, and gives floats."""

    def dequantized(b: Editor) -> list[Ref]:
        return b.keep({n: as_float(b, x) for n, x in enumerate(b.operands()) if x})

    return Change(f"dequantize the operands of {site.op}", {site.index: dequantized}, "exact")


def without_scratch(site: Site) -> Outcome:
    """A pool needs no scratch buffer. In a signature of fixed sizes, it pins none."""
    is_fixed = all(None not in site.graph.tensors[index].open_shape for index in site.graph.inputs)
    change = reduced_by_a_pool(site)
    return replace(change, pins=False) if isinstance(change, Change) and is_fixed else change


def clamped_apart(site: Site) -> Change | None:
    bounds = {"RELU": (0, None), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1)}.get(site.option("activation"))
    if bounds is None:
        return None

    def clamp(b: Editor) -> Ref:
        (x,) = same_op_on(b, *b.operands(), activation="NONE")
        for op, bound in zip(("MAXIMUM", "MINIMUM"), bounds, strict=True):
            x = x if bound is None else b.op(op, x, b.constant(bound))
        return x

    return Change("clamp with MAXIMUM and MINIMUM", {site.index: clamp}, "exact")
