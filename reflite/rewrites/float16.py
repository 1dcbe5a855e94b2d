"""Keeping values inside float16's range without changing what a model computes."""

import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from reflite.kernels.contract import OPS, Op, OpFunction, Prepared
from reflite.kernels.dtypes import FLOAT16, FLOAT32, Array
from reflite.kernels.spec import Spec
from reflite.model.build import Ref
from reflite.model.edit import Editor
from reflite.model.graph import Buffer, Model
from reflite.rewrites.change import Change, Repair, repair_of, same_op_on, with_kernels
from reflite.rewrites.dequantize import MOVEMENT
from reflite.rewrites.masks import MASK_VALUE, bounding_repair
from reflite.rewrites.ranges import magnitude
from reflite.runtime.plan import Plan
from reflite.runtime.site import Site, sites_of

FLOAT16_MAX = 65504.0
_SCALED_TO = 2.0**12
_LOOSEST_BOUND = 2.0**8
_LARGEST_SHIFT = 14
_LEAST_FLOAT16 = 2.0**-24
_LEAST_NORMAL = 2.0**-14

# Ops for which scaling all float operands by s scales the result by s to this power.
_DEGREES: dict[str, float] = {
    **dict.fromkeys(MOVEMENT, 1),
    **dict.fromkeys(
        ("ADD", "SUB", "ADD_N", "SUM", "MEAN", "CUMSUM", "REDUCE_MAX", "REDUCE_MIN", "MAXIMUM", "MINIMUM"), 1
    ),
    **dict.fromkeys(
        ("AVERAGE_POOL_2D", "MAX_POOL_2D", "RESIZE_BILINEAR", "PAD", "RELU", "LEAKY_RELU", "ABS", "NEG"), 1
    ),
    **{"SQUARE": 2, "SQUARED_DIFFERENCE": 2, "SQRT": 0.5, "RSQRT": -0.5},
}
_WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
_PRODUCTS = {"MUL": 1, "BATCH_MATMUL": 1, "DIV": -1}


def scaling_repair(plan: Plan, peaks: Mapping[int, float]) -> Repair | None:
    """Hold each tensor that is too large divided by a power of two, which costs no precision.

    Its producer and its readers make up for that, so sums are divided before they are taken and norms are prescaled.
    """
    graph, sizes = plan.graph, {}
    for tensor, peak in peaks.items():
        if _SCALED_TO < peak < math.inf and tensor in graph.producers:
            users = [Site(plan, i) for i in (graph.producers[tensor], *graph.consumers.get(tensor, ()))]
            if tensor not in graph.outputs and all(map(_is_scalable, users)):
                # A bound that is far too loose would push the real values down among the subnormals.
                sizes[tensor] = bound if (bound := magnitude(plan, tensor)) < _LOOSEST_BOUND * peak else peak
            elif peak > FLOAT16_MAX:
                return None
    # Each shift is even, so that a square root can follow.
    shifts = {tensor: 2 * math.ceil(math.log2(size / _SCALED_TO) / 2) for tensor, size in sizes.items()}
    sites = [site for site in sites_of(plan) if not shifts.keys().isdisjoint((*site.node.inputs, *site.node.outputs))]
    proved = all(magnitude(plan, tensor) <= FLOAT16_MAX * 2.0 ** shifts.get(tensor, 0) for tensor in peaks)
    held = max((peak / 2.0 ** shifts.get(t, 0) for t, peak in peaks.items() if peak < math.inf), default=1)
    grounds = (
        "range analysis shows that no input can then overflow"
        if proved
        else f"the inputs that were tried then stay {FLOAT16_MAX / (held or 1):.2g} times below overflow, and others "
        "may not: give more with --samples"
    )
    summary = f"divide large values by a power of two before they grow, and multiply back afterwards ({grounds})"
    # The nodes hand each other scaled values, so they are one region.
    builders = {site.index: partial(_scaled, shifts=shifts, epsilon=_epsilon_of(site)) for site in sites}
    change = Change(summary, builders, largest=FLOAT16_MAX)
    return repair_of(sites[:1], lambda site: change)


def _is_scalable(site: Site) -> bool:
    known = site.op in _DEGREES or site.op in _WEIGHTED or site.op in _PRODUCTS
    return (
        known and site.is_valid and site.output.dtype == FLOAT32 and site.option("activation") in (None, "NONE", "RELU")
    )


def _epsilon_of(site: Site) -> float:
    """The constant that keeps a norm's root away from 0. It is 0 for any other node."""
    guard = site.producer() if site.op in ("SQRT", "RSQRT") else None
    if guard is None or guard.op not in ("ADD", "MAXIMUM"):
        return 0.0
    for position, other in (0, 1), (1, 0):
        constant = guard.input(position)
        if constant.constant and constant.size == 1 and _is_of_squares(guard.producer(other)):
            return max(float(constant.value.item()), 0.0)
    return 0.0


def _is_of_squares(site: Site | None) -> bool:
    while site and site.op in ("MEAN", "SUM", "RESHAPE"):
        site = site.producer()
    if site is None:
        return False
    return site.op in ("SQUARE", "SQUARED_DIFFERENCE") or (site.op == "MUL" and len(set(site.node.inputs)) == 1)


def _scaled(b: Editor, shifts: Mapping[int, int], epsilon: float) -> list[Ref]:
    """A tensor with shift k holds its true value over 2**k."""
    node, operands = b.node, b.operands()
    has = [shifts.get(tensor, 0) for tensor in node.inputs]
    wanted = max(shifts.get(tensor, 0) for tensor in node.outputs)
    if node.op in _PRODUCTS:
        sign = _PRODUCTS[node.op]
        # A constant factor absorbs the change for free.
        free = int(b.operand(1).spec.constant)
        gets = list(has)
        gets[free] += (wanted - has[0] - sign * has[1]) * (sign if free else 1)
        if gets[free] < has[free] and not b.operand(free).spec.constant:
            gets = has
        made = gets[0] + sign * gets[1]
    else:
        degree = _DEGREES.get(node.op, 1)
        common = max(*has, math.ceil(wanted / degree))
        gets = [0 if node.op in _WEIGHTED and position == 1 else common for position in range(len(has))]
        made = round(common * degree)
    fed = [x and _shifted(b, x, get - had) for x, get, had in zip(operands, gets, has, strict=True)]
    made_for = zip(same_op_on(b, *fed), node.outputs, strict=True)
    results = [_shifted(b, y, shifts.get(old, 0) - made) for y, old in made_for]
    # A scaled epsilon may vanish in float16, and silence would then give 0 / 0. So the root itself is bounded.
    if has[0] and epsilon >= _LEAST_FLOAT16 and math.ldexp(epsilon, -has[0]) < _LEAST_NORMAL:
        limit = math.ldexp(epsilon ** _DEGREES[node.op], -wanted)
        return [b.op("MINIMUM" if node.op == "RSQRT" else "MAXIMUM", results[0], limit)]
    return results


def _shifted(b: Editor, x: Ref, shift: int) -> Ref:
    if x.spec.dtype != FLOAT32 or shift == 0:
        return x
    if x.spec.constant:
        return b.constant(np.ldexp(x.spec.value, -shift))
    while shift:  # each factor must itself be a normal float16
        part = max(-_LARGEST_SHIFT, min(shift, _LARGEST_SHIFT))
        x, shift = b.op("MUL", x, 2.0**-part), shift - part
    return x


def is_mask(plan: Plan, tensor: int) -> bool:
    """Whether a constant's huge values can only end up added to the input of a SOFTMAX, to shut positions out."""
    pending, seen = [(tensor, _huge_sign(plan.specs[tensor].value))], set()
    while pending:
        tensor, sign = state = pending.pop()
        if tensor in plan.graph.outputs or not sign:
            return False
        for reader in (Site(plan, index) for index in plan.graph.consumers.get(tensor, ()) if state not in seen):
            if reader.op != "SOFTMAX" or sign > 0:
                onward = sign * _passes_a_mask(reader, reader.node.inputs.index(tensor))
                pending += [(output, onward) for output in reader.node.outputs]
        seen.add(state)
    return True


def _huge_sign(values: Array) -> int:
    signs = set(np.sign(values[np.abs(values.astype(FLOAT32)) > FLOAT16_MAX]).tolist())
    return int(signs.pop()) if len(signs) == 1 else 0


def _passes_a_mask(site: Site, position: int) -> int:
    """The sign with which an operand's huge values reach the result, or 0 if they may act in any other way."""
    if not site.is_valid or site.option("activation") not in (None, "NONE"):
        return 0
    if site.op in (*MOVEMENT, "DEQUANTIZE", "BROADCAST_TO", "ADD") or (site.op.startswith("SELECT") and position):
        return 1
    if site.op == "SUB":
        return -1 if position else 1
    if site.op == "MUL" and _is_a_switch(site.plan, site.node.inputs[1 - position]):
        return 1
    return 0


def _is_a_switch(plan: Plan, tensor: int) -> bool:
    """Whether it holds whole numbers, as the 0 and 1 of an attention mask are. A fraction would let a mask through."""
    spec, index = plan.specs[tensor], plan.graph.producers.get(tensor)
    if spec.has_value:
        return bool(np.isin(spec.value, (0, 1)).all())
    if index is None or (spec.dtype.kind in "iub" and not spec.quant):
        return spec.dtype.kind in "iub" and not spec.quant
    site = Site(plan, index)
    if site.op in ("SUB", "MUL"):
        return all(_is_a_switch(plan, operand) for operand in site.node.inputs)
    moves = site.op in ("CAST", "BROADCAST_TO", "DEQUANTIZE", *MOVEMENT - {"CONCATENATION", "PACK", "SPLIT"})
    return moves and _is_a_switch(plan, site.node.inputs[0])


def clamping_repair(plans: Sequence[Plan], constants: Collection[tuple[int, int]]) -> Repair | None:
    """Shrink those of the constants, by subgraph and tensor, that are proved masks, or else bound their products."""
    places = [(number, tensor) for number, tensor in constants if is_mask(plans[number], tensor)]
    if not places:
        readers = {(n, index) for n, tensor in constants for index in plans[n].graph.consumers.get(tensor, ())}
        return bounding_repair(Site(plans[number], index) for number, index in sorted(readers))

    def apply(model: Model) -> Model:
        for number in {number for number, _ in places}:
            graph = model.subgraphs[number]
            tensors = list(graph.tensors)
            for index in (index for subgraph, index in places if subgraph == number):
                values = tensors[index].array()
                huge = np.abs(values.astype(FLOAT32)) > FLOAT16_MAX
                clamped = np.where(huge, np.copysign(MASK_VALUE, values), values).astype(values.dtype)
                tensors[index] = replace(tensors[index], buffer=Buffer(memoryview(clamped.tobytes())), sparsity=None)
            model = model.with_subgraph(number, replace(graph, tensors=tuple(tensors)))
        return model

    summary = (
        f"shrink masks that only reach a SOFTMAX to {MASK_VALUE:g}, which still shuts out logits of up to thousands "
        "(a row that is masked throughout then follows its logits, where it gave equal shares)"
    )
    halved = [
        Site(plans[n], i)
        for n, t in places
        if plans[n].specs[t].dtype == FLOAT16
        for i in plans[n].graph.consumers.get(t, ())
    ]
    unpacking = [site for site in halved if site.op == "DEQUANTIZE"]
    baseline = with_kernels(unpacking, _before_it_overflowed, "giving 1e30 for infinity")
    return Repair(summary, apply, "reorders", baseline=baseline, cures_nan=True)


def _before_it_overflowed(site: Site) -> Op:
    """An infinite mask stands for a huge finite one, which makes no NaN where it meets a zero."""

    def prepare(original: OpFunction, x: Spec) -> Prepared:
        prepared = original(x)
        return prepared._replace(run=lambda values: prepared.run(values).clip(-1e30, 1e30))

    return OPS[site.op].altered(prepare)
