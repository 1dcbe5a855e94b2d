"""What a delegate accepts and then gets wrong. Each hazard says how it is known."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from reflite.gpu_emulator import delegates as d
from reflite.gpu_emulator.delegates import CLASSIC, LITERT, Delegate
from reflite.gpu_emulator.fusion import fused_norms
from reflite.gpu_emulator.gpu_graph import GpuGraph
from reflite.gpu_emulator.lowering import applies_activation, axis_of
from reflite.gpu_emulator.rules_composites import COMPOSITE, UNCHECKED_COMPOSITES, name_of
from reflite.gpu_emulator.verdict import Evidence, GpuWarning
from reflite.gpu_emulator.view import NodeView
from reflite.kernels.dtypes import FLOAT32, INT32
from reflite.runtime.plan import Plan

Check = Callable[[NodeView], str | None]
_HALF_OVERFLOW = 65520


@dataclass(frozen=True)
class Hazard:
    code: str
    ops: tuple[str, ...]
    says: str
    only: Delegate | None
    evidence: Evidence
    check: Check


HAZARDS: list[Hazard] = []
GRAPH_HAZARDS: dict[str, tuple[str, Evidence]] = {
    "lost-output": ("a tensor that the rest of the model needs is fused away and never written", "measured"),
    "dropped-node": ("an ADD or CONCATENATION of one split's results is taken for a no-op and dropped", "read"),
    "norm-fusion": ("a normalization is fused into one kernel, which has given wrong results", "reported"),
    "unprepared": ("reflite cannot prepare the node, so the verdict rests on the file's shapes from there on", "read"),
    "partition-tie": ("another partition is as large as the chosen one, and a device may pick either", "measured"),
    "folded-padding": ("a PAD is folded into the next op, which then pads differently", "read"),
}


def hazard(
    code: str, *ops: str, says: str, evidence: Evidence, only: Delegate | None = None
) -> Callable[[Check], Check]:
    def register(check: Check) -> Check:
        HAZARDS.append(Hazard(code, ops, says, only, evidence, check))
        return check

    return register


def node_warnings(nodes: Sequence[NodeView], delegate: Delegate) -> Iterator[GpuWarning]:
    by_op: dict[str, list[Hazard]] = {}
    for known in HAZARDS:
        for op in known.ops if known.only in (None, delegate) else ():
            by_op.setdefault(op, []).append(known)
    for node in nodes:
        for known in by_op.get(node.op, ()):
            if text := known.check(node):
                yield GpuWarning(known.code, node.index, text, known.evidence)


def preparation_warnings(plan: Plan) -> Iterator[GpuWarning]:
    for error in plan.errors:
        if not error.is_unknown_op:
            text = (
                f"reflite's CPU kernel refuses it ({error.reason}); if the official one does too, no delegate is asked"
            )
            yield GpuWarning("unprepared", error.index, text, "read")


def graph_warnings(graph: GpuGraph, delegate: Delegate, producers: Callable[[int], int | None]) -> Iterator[GpuWarning]:
    evidence: Evidence = "measured" if delegate is CLASSIC else "read"
    for tensor in graph.lost_outputs:
        text = f"its result, tensor {tensor}, is needed outside the GPU, but is fused away and never written"
        yield GpuWarning("lost-output", producers(tensor), text, evidence, tensor=tensor)
    for _, last in fused_norms(graph, delegate):
        text = "it ends a normalization that the delegate fuses into one kernel, which has given wrong results"
        yield GpuWarning("norm-fusion", last.origin.index, text, "reported")
    for operation in graph.operations():
        for dropped in operation.after:
            if len(dropped.inputs) > 1:
                text = f"all its inputs come from node {operation.origin.index}, so the delegate drops it as a no-op"
                yield GpuWarning("dropped-node", dropped.origin.index, text, "read")
        for pad in operation.before:
            if pad.padding and any(map(any, pad.padding)):
                where = f"it is folded into node {operation.origin.index} ({operation.origin.op})"
                if operation.kind == "pooling_2d" and not (
                    operation.origin.op == "MAX_POOL_2D" and _pads_low(pad.origin)
                ):
                    yield GpuWarning("folded-padding", pad.origin.index, f"{where}, which skips padding", "read")
                elif operation.kind != "pooling_2d" and _pad_value(pad.origin):
                    yield GpuWarning("folded-padding", pad.origin.index, f"{where}, which pads with 0", "read")


def _pad_value(node: NodeView) -> float:
    value = node.input(2)
    return float(np.ravel(value.spec.value)[0]) if node.op == "PADV2" and value.constant and value.is_float else 0.0


def _pads_low(node: NodeView) -> bool:
    """Whether no real value is below the padding, so that a maximum cannot tell."""
    source = node.graph.producer(node.input(0))
    rectified = source is not None and bool({source.op, source.activation} & {"RELU", "RELU6"})
    return _pad_value(node) <= (0 if rectified else -1e4)


@hazard("ignored-option", "BATCH_MATMUL", says="adj_x and adj_y are never read", evidence="read", only=CLASSIC)
@hazard("ignored-option", "CUMSUM", says="exclusive and reverse are never read", evidence="read")
@hazard("ignored-option", "GATHER", says="batch_dims is never read", evidence="read")
@hazard("ignored-option", "STRIDED_SLICE", says="offset is never read", evidence="read")
def _ignored_flags(node: NodeView) -> str | None:
    names = [key for key in ("adj_x", "adj_y", "exclusive", "reverse", "batch_dims", "offset") if node.options.get(key)]
    return f"it sets {' and '.join(names)}, which the delegate never reads" if names else None


@hazard("wrong-axis", "CUMSUM", says="a negative axis, or the first one below rank 4, is misplaced", evidence="read")
def _cumsum_axis(node: NodeView) -> str | None:
    x, [axis] = node.input(0), node.input(1).ints()
    misplaced = axis + 4 - x.rank != axis_of(x.rank, axis)
    return (
        f"the delegate takes axis {axis} of {x} for another; use rank 4 and an axis from 0 to 3" if misplaced else None
    )


@hazard("ignored-option", "TRANSPOSE_CONV", says="the fused activation is never applied", evidence="read")
def _ignored_activation(node: NodeView) -> str | None:
    return None if node.activation == "NONE" else f"the delegate never applies its fused {node.activation}"


@hazard(
    "extra-activation",
    *d.POOLS,
    *d.ops("ADD SUB MUL DIV CONCATENATION CONV_2D DEPTHWISE_CONV_2D FULLY_CONNECTED"),
    says="a fused TANH is applied, which the CPU kernels ignore",
    evidence="read",
)
def _fused_tanh(node: NodeView) -> str | None:
    applied = node.activation == "TANH" and applies_activation(node)
    return "the delegate applies its fused TANH, which the CPU kernels ignore" if applied else None


@hazard("infinite-pad", "PADV2", says="a pad value beyond float16 zeroes the output", evidence="measured", only=LITERT)
def _infinite_pad(node: NodeView) -> str | None:
    value = _pad_value(node)
    if abs(value) < _HALF_OVERFLOW:
        return None
    when = "in either precision" if np.isinf(value) else "in float16"
    return f"it pads with {value:g}: {when} the shader does not compile, and the output is all zeros with no error"


@hazard("misread-pad-value", "PADV2", says="the pad value is read as float32", evidence="read", only=CLASSIC)
def _misread_pad_value(node: NodeView) -> str | None:
    value = node.input(2)
    return f"the bytes of its value, {value}, are read as float32" if value.present and value.dtype != FLOAT32 else None


@hazard(
    "dropped-bias",
    "FULLY_CONNECTED",
    says="with computed weights the bias is dropped",
    evidence="measured",
    only=LITERT,
)
def _dropped_bias(node: NodeView) -> str | None:
    if node.input(1).runtime and (bias := node.input(2)).constant and np.any(bias.spec.value):
        return f"its weights are computed, so the accelerator silently drops its bias, {bias}"
    return None


@hazard("integer-constant", "ADD", says="an int32 constant vector zeroes the output", evidence="measured", only=LITERT)
def _integer_constant(node: NodeView) -> str | None:
    for c in node.constant_inputs:
        if c.dtype == INT32 and c.size > 1:
            return (
                f"with an int32 constant such as {c} the shader did not compile, and the output was zeros with no error"
            )
    return None


@hazard(
    "mixed-rank-broadcast",
    *d.TWO_OPERANDS,
    says="computed inputs of different ranks are aligned on their first axis, not their last",
    evidence="reported",
    only=CLASSIC,
)
def _mixed_ranks(node: NodeView) -> str | None:
    if len(node.runtime_inputs) != 2:
        return None
    low, high = sorted(node.inputs, key=lambda operand: operand.rank)
    if low.rank == high.rank or low.size == 1 or (low.shape[0] == 1 and (high.rank == 4 or low.is_linear)):
        return None
    return f"the first axis of {low} is taken for the batch when it meets {high}; reshape it to rank {high.rank}"


@hazard("rank-3-pad", *d.PADS, says="at rank 3, padding of the first axis lands on another", evidence="reported")
def _rank_3_pad(node: NodeView) -> str | None:
    if node.input(0).rank == 3 and any(node.input(1).ints()[:2]):
        return f"it pads the first axis of {node.input(0)}, which the delegate lays on another; reshape it to rank 4"
    return None


@hazard(
    "output-also-read", "ADD", says="a result that is both an output and read again can be wrong", evidence="reported"
)
def _tapped_add(node: NodeView) -> str | None:
    if node.output.index in node.graph.outputs and node.graph.readers(node.output):
        return (
            f"its result, {node.output}, is both an output and read by another node; such outputs have come back wrong"
        )
    return None


@hazard("heads-on-batch", "BATCH_MATMUL", says="attention heads on the first axis can be wrong", evidence="reported")
def _heads_on_batch(node: NodeView) -> str | None:
    x, view = node.input(0), node.graph
    batch = view.tensors[view.plan.graph.inputs[0]].bhwc[0] if view.plan.graph.inputs else 1
    if x.rank == 3 and x.shape[0] > batch and len(node.runtime_inputs) == 2:
        return f"{x} has more rows on its first axis than the model's batch; keep a leading 1 and use rank 4"
    return None


@hazard("unchecked-composite", COMPOSITE, says="reflite does not model its conditions", evidence="read", only=LITERT)
def _unchecked(node: NodeView) -> str | None:
    name = name_of(node)
    return (
        f"the accelerator knows {name}, but reflite does not check its conditions"
        if name in UNCHECKED_COMPOSITES
        else None
    )
