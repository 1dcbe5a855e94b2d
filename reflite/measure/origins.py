"""What the graph says an output is: pieces that were joined, logits, a choice, or a quantized tensor in disguise."""

from collections.abc import Iterable

import numpy as np

from reflite.kernels.dtypes import FLOAT32, Array
from reflite.kernels.spec import Quantization
from reflite.runtime.plan import Plan
from reflite.runtime.site import Site, sites_of

LINEAR_LAYERS = ("FULLY_CONNECTED", "BATCH_MATMUL", "CONV_2D")
_KEEPING_ORDER = ("RESHAPE", "SQUEEZE", "EXPAND_DIMS", "QUANTIZE", "DEQUANTIZE")
RANKINGS = ("ARG_MAX", "ARG_MIN", "TOPK_V2")
_SELECTIONS = (
    *RANKINGS,
    "MaxPoolingWithArgmax2D",
    *("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5", "TFLite_Detection_PostProcess"),
)
_CHOICES = (
    *_SELECTIONS,
    *("GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL", "SIGN", "ROUND", "FLOOR", "CEIL", "CAST"),
)


def maker_of(plan: Plan, tensor: int) -> Site | None:
    """The node that computed these values, before any that only reshape or requantize them."""
    site = Site(plan, plan.graph.producers[tensor]) if tensor in plan.graph.producers else None
    while site and site.op in _KEEPING_ORDER:
        site = site.producer()
    return site


def before_bias(site: Site | None) -> Site | None:
    if site and site.op == "ADD" and site.has_input(1) and site.input(1).constant:
        return maker_of(site.plan, site.node.inputs[0])
    return site


def are_logits(plan: Plan, tensor: int) -> bool:
    """Rows that come straight from a linear layer, or from one and its bias."""
    site = before_bias(maker_of(plan, tensor))
    if not site or site.op not in LINEAR_LAYERS or site.option("activation") not in (None, "NONE"):
        return False
    own, shown = site.output.dims, plan.specs[tensor].dims
    return bool(own and shown and own[-1] == shown[-1])


def last_quantization(plan: Plan, tensor: int) -> Quantization | None:
    """That of the tensor, or of the one that it was dequantized from."""
    spec = plan.specs[tensor]
    if spec.quant and spec.dtype.kind in "iu":
        return spec.quant
    site = Site(plan, plan.graph.producers[tensor]) if tensor in plan.graph.producers else None
    if site and site.op == "DEQUANTIZE" and site.input(0).dtype.kind in "iu":
        return site.input(0).quant
    return None


def joined_parts(plan: Plan, tensor: int) -> Array | None:
    """For each value, the number of the piece that it comes from. None if the tensor was not joined."""
    site, spec = maker_of(plan, tensor), plan.specs[tensor]
    if not site or not site.is_valid or not all(each.is_static for each in (spec, site.output, *site.inputs)):
        return None
    if site.op == "TRANSPOSE" and site.input(1).constant:
        parts = joined_parts(plan, site.node.inputs[0])
        return None if parts is None else parts.transpose(site.input(1).value.tolist()).reshape(spec.shape.static)
    if site.op not in ("CONCATENATION", "PACK"):
        return None
    pieces, count = [], 0
    for operand in site.node.inputs:
        own = joined_parts(plan, operand)
        own = np.zeros(plan.specs[operand].shape.static, np.int32) if own is None else own
        pieces.append(own + count)
        count += int(own.max(initial=0)) + 1
    join = np.stack if site.op == "PACK" else np.concatenate
    return np.asarray(join(pieces, site.option("axis"))).reshape(spec.shape.static)


def choices(plan: Plan) -> list[Site]:
    """The nodes at which the least change of a value can change the result altogether."""
    return [site for site in sites_of(plan, *_CHOICES) if site.op != "CAST" or site.output.dtype.kind in "iub"]


def ranked_axis(plan: Plan, tensor: int) -> int | None:
    """The axis along which a node picks the best of these values. None if no node does."""
    for site in (Site(plan, index) for index in plan.graph.consumers.get(tensor, ())):
        if site.op == "TOPK_V2":
            return -1
        if site.op in RANKINGS and site.input(1).has_value:
            return int(site.input(1).value.item())
    return None


def operands_of_choices(plan: Plan) -> set[int]:
    operands = {tensor for site in choices(plan) for tensor in site.node.inputs if tensor >= 0}
    computed = (tensor for tensor in operands if not plan.specs[tensor].constant)
    return {tensor for tensor in computed if plan.specs[tensor].dtype == FLOAT32 or plan.specs[tensor].quant}


def before_selections(plan: Plan) -> list[int]:
    """The outputs that no selection by value leads to, and the operands of the first selections."""
    real, operands, after = operands_of_choices(plan), list[int](), set[int]()
    for node in plan.graph.nodes:
        selected = [tensor for tensor in node.inputs if tensor in real] if node.op in _SELECTIONS else []
        if selected or not after.isdisjoint(node.inputs):
            operands += selected
            after.update(node.outputs)
    return [tensor for tensor in dict.fromkeys([*plan.graph.outputs, *operands]) if tensor not in after]


def after_readers(plan: Plan, tensors: Iterable[int]) -> set[int]:
    """These tensors, and all that are computed from them."""
    after = set(tensors)
    for node in plan.graph.nodes:
        if not after.isdisjoint(node.inputs):
            after.update(node.outputs)
    return after


def before_any_choice(plan: Plan) -> set[int]:
    """The outputs and the operands of choices that no earlier choice can have changed."""
    turning, after = {site.index for site in choices(plan)}, set[int]()
    for index, node in enumerate(plan.graph.nodes):
        if index in turning or not after.isdisjoint(node.inputs):
            after.update(node.outputs)
    return {*plan.graph.outputs, *operands_of_choices(plan)} - after
