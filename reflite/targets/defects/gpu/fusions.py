"""What follows when several operations get one kernel. `graph/` has the selectors and the linking."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import takewhile
from typing import Any

import numpy as np

from reflite.gpu_emulator.graph.ir import GpuGraph, Operation
from reflite.gpu_emulator.graph.linking import is_linkable, linked_after
from reflite.gpu_emulator.graph.lowering import ELEMENTWISE, reduced_axes
from reflite.gpu_emulator.graph.selectors import Branch, Fusion, branches_of, fusions
from reflite.gpu_emulator.shaders.replay import AtTheEdge, Call
from reflite.kernels.dtypes import FLOAT32, Array
from reflite.rewrites import detours, unfusing
from reflite.targets.defects.defect import Occurrence
from reflite.targets.defects.examples import ExampleBuilder, Reproducer
from reflite.targets.defects.gpu.accelerator_shaders import NOTHING_RUNS
from reflite.targets.defects.gpu.declare import ON_LITERT, OPENCL, blank, failing_graph, noise, pad_value, wrong_graph

Affects = Callable[[GpuGraph], Iterator[Occurrence]]


def _on_both(code: str, *ops: str, **more: Any) -> Callable[[Affects], Affects]:
    """The accelerator descends from the classic delegate's OpenCL backend, and has its selectors."""
    read = wrong_graph(code, *ops, on=OPENCL, evidence="read", **more)
    measured = wrong_graph(code, *ops, on=ON_LITERT, **more)
    return lambda affects: measured(read(affects))


def _normalized(b: ExampleBuilder, *, by_another: bool) -> Reproducer:
    x = b.fed(noise(1, 2, 2, 8))
    mean = b.op("MEAN", b.ramp(1, 2, 2, 8) if by_another else x, [3], keep_dims=True)
    centered = b.op("SUB", x, mean)
    variance = b.op("MEAN", b.op("SQUARE", centered), [3], keep_dims=True)
    y = b.op("MUL", centered, b.op("RSQRT", b.op("ADD", variance, [1e-5])))
    return Reproducer(b.build(y) if by_another else b.build(y, mean), b.values)


@_on_both(
    "output-inside-kernel",
    says="an output inside a fused normalization or correlation, or of an ADD before a reduction, is never written",
    safe="Give the output a copy of its own, so that the tensor has two readers.",
    workaround=detours.with_a_copy_for_each_reader,
    replay=AtTheEdge(copied_out=blank),
    example=partial(_normalized, by_another=False),
)
def _output_inside_kernel(graph: GpuGraph) -> Iterator[Occurrence]:
    owed = {value: tensor for tensor, value in graph.outputs.items()}
    for fusion in fusions(graph):
        last = fusion.members[-1].origin
        for tensor in (owed[value] for value in fusion.unwritten if value in owed):
            text = (
                f"its result, tensor {tensor}, is needed outside the GPU, but lies inside the kernel of node "
                f"{last.index} ({last.op}), and is never written"
            )
            yield Occurrence(graph.view.plan.graph.producers.get(tensor), text, tensor=tensor)


@_on_both(
    "lookalike-pattern",
    says="nodes that only resemble a normalization or a correlation get that kernel",
    safe="Put a MUL by 1 after the reduction.",
    workaround=detours.with_a_node_after,
    example=partial(_normalized, by_another=True),
)
def _lookalike(graph: GpuGraph) -> Iterator[Occurrence]:
    for fusion in fusions(graph, "normalization", "correlation"):
        if fusion.kind == "normalization":
            mean, subtract, *_ = fusion.members
            if mean.inputs[0] is not subtract.inputs[0]:
                text = f"it is taken for the start of a normalization, though node {subtract.origin.index} (SUB) reads"
                yield Occurrence(mean.origin.index, f"{text} another tensor")
        elif found := next(_unlike_a_correlation(fusion), None):
            branch, how = found
            yield Occurrence(branch.reduction.origin.index, f"it is taken for one channel of a correlation, but {how}")


def _unlike_a_correlation(fusion: Fusion) -> Iterator[tuple[Branch, str]]:
    """The kernel takes each slice's row and column, and all else from the first branch."""
    branches, unwritten = branches_of(fusion), fusion.unwritten
    first = branches[0]
    if (maker := first.factor.producer) and maker.number > first.window.number:
        yield first, "the kernel runs before its factor is computed"
    for branch in branches:
        starts = branch.window.origin.input(1).ints()
        if branch.factor is not first.factor or branch.window.inputs != first.window.inputs:
            yield branch, "it multiplies other tensors than the first channel"
        if branch.reduction.kind != first.reduction.kind:
            yield branch, f"the first channel has a {first.reduction.origin.op}"
        if starts[0] or starts[-1]:
            yield branch, "its slice does not start at the first item and channel"
        for value in (step.outputs[0] for step in branch):
            if value in unwritten and not set(fusion.members).issuperset(value.readers):
                yield branch, f"another node reads tensor {value.tensor}, which is then never written"


@_on_both(
    "folded-channel-padding",
    "PAD",
    "PADV2",
    says="channels that are appended before an ADD are taken for zeros, and that ADD does not broadcast",
    safe="Put a node between the two.",
    workaround=detours.with_a_node_after,
    replay=lambda call, x, amounts, value: np.pad(x, amounts),
    example=lambda b: b.one(
        "ADD", b.op("PADV2", b.ramp(1, 2, 2, 4), [[0, 0], [0, 0], [0, 0], [0, 4]], np.float32(9)), b.ramp(1, 2, 2, 8)
    ),
)
def _folded_channel_padding(graph: GpuGraph) -> Iterator[Occurrence]:
    for pad, add in (fusion.members for fusion in fusions(graph, "padded sum")):
        text = f"it is folded into node {add.origin.index} (ADD), which then"
        if any(term.shape != add.outputs[0].shape for term in add.inputs):
            yield Occurrence(pad.origin.index, f"{text} does not broadcast", replayed_at=())
        elif pad_value(pad.origin):
            yield Occurrence(pad.origin.index, f"{text} pads with 0")


def _with_the_first_term(call: Call, *terms: Array) -> Array:
    """Only the reduction reads this sum, so its starting values can stand in it."""
    position, reduction = call.detail
    shape, axes = call.node.output.bhwc, reduced_axes(reduction)
    first = tuple(slice(1) if axis in axes else slice(None) for axis in range(4))
    total = np.array(call.compute(*terms)).reshape(shape)
    better = np.fmax if reduction.kind == "reduce_maximum" else np.fmin
    total[first] = better(total[first], terms[position].reshape(shape)[first])
    return total


@wrong_graph(
    "half-added-start",
    "ADD",
    on=ON_LITERT,
    says="a REDUCE_MAX or REDUCE_MIN takes in the ADD before it, and starts from the first values of one term alone",
    safe="Put a MUL by 1 between the two.",
    workaround=detours.with_a_node_after,
    replay=_with_the_first_term,
    example=lambda b: b.one("REDUCE_MIN", b.op("ADD", b.ramp(1, 3, 4), b.fed(2 + noise(1, 3, 4))), [1]),
)
def _half_added_start(graph: GpuGraph) -> Iterator[Occurrence]:
    for add, reduction in (fusion.members for fusion in fusions(graph, "added reduction")):
        if reduction.kind in ("reduce_maximum", "reduce_minimum") and len(add.origin.inputs) == 2:
            position = int(add.inputs[0].tensor != add.origin.input(0).index)
            node = reduction.origin
            text = f"node {node.index} ({node.op}) takes it in, and starts from {add.origin.input(position)} alone"
            yield Occurrence(add.origin.index, text, detail=(position, reduction))


def _two_slopes(b: ExampleBuilder) -> Reproducer:
    x = b.op("CONV_2D", b.fed(noise(1, 2, 2, 4)), noise(4, 1, 1, 4), noise(4))
    return b.one("LEAKY_RELU", b.op("PRELU", x, noise(4)), alpha=0.3)


def _has_one_input(operation: Operation) -> bool:
    return is_linkable(operation) and len(operation.inputs) == 1


def _joins_an_earlier_kernel(graph: GpuGraph, run: list[Operation]) -> bool:
    """By itself, or as the f of f(x) + x."""
    source, result = run[0].inputs[0], run[-1].outputs[0]
    if not source.producer or _has_one_input(source.producer) or source in graph.outputs.values():
        return False
    others = source.readers.keys() - {run[0]}
    return not others or (len(others) == 1 and others == result.readers.keys() and is_linkable(*others))


_slopes: dict[str, Any] = {
    "says": "a PRELU and a later LEAKY_RELU are linked into the kernel before them, where their slopes get one name",
    "safe": "Write the LEAKY_RELU with MAXIMUM and MINIMUM.",
    "workaround": unfusing.as_maximum_and_minimum,
    "example": _two_slopes,
}


@failing_graph("slopes-collide", "LEAKY_RELU", on=OPENCL, evidence="read", **_slopes)
@wrong_graph("slopes-collide", "LEAKY_RELU", on=ON_LITERT, replay=NOTHING_RUNS, **_slopes)
def _slopes_collide(graph: GpuGraph) -> Iterator[Occurrence]:
    """The PRELU's slopes keep their plain name only at the head of a run of operations with one input."""
    for prelu in graph.operations("prelu"):
        run = [prelu, *takewhile(_has_one_input, linked_after(graph, prelu))]
        for later in run if _joins_an_earlier_kernel(graph, run) else ():
            if later.origin.op == "LEAKY_RELU":
                text = f"it shares a kernel with node {prelu.origin.index} (PRELU), which then does not compile"
                yield Occurrence(later.origin.index, text)


def _threshold(b: ExampleBuilder) -> Reproducer:
    x = b.ramp(1, 1, 3, 4)
    is_above = b.op("LESS", b.op("SUB", b.ramp(1, 1, 3, 1), x), np.float32(0))
    return b.one("SELECT_V2", is_above, x, np.float32(0), dtype=FLOAT32)


@failing_graph(
    "broadcast-changes-type",
    on=OPENCL,
    evidence="read",
    says="a kernel that broadcasts its first operand does not compile if a linked comparison or CAST ends it",
    safe="TILE the first operand to the result's shape.",
    workaround=unfusing.with_the_broadcast_spelled_out,
    example=_threshold,
)
def _broadcast_changes_type(graph: GpuGraph) -> Iterator[Occurrence]:
    """It holds its result in the type of its output, which linking changes."""
    for head in graph.operations(*ELEMENTWISE):
        if is_linkable(head) or head.kind == "add" or not head.origin.output.is_held_as_floats:
            continue
        *_, last = head, *linked_after(graph, head)
        if not (end := last.origin).output.is_held_as_floats:
            text = f"it broadcasts floats, and node {end.index} ({end.op}) is linked to it and makes {end.output}"
            yield Occurrence(head.origin.index, text, "Failed to build program executable")
