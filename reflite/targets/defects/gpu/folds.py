"""What follows when a constant ADD or MUL is folded into a layer. `graph/transforms.py` has the conditions."""

from collections.abc import Iterator

import numpy as np

from reflite.gpu_emulator.graph.ir import GpuGraph, Operation
from reflite.gpu_emulator.graph.lowering import CONV
from reflite.gpu_emulator.shaders.replay import Call
from reflite.kernels.dtypes import Array
from reflite.kernels.shape import shape_text
from reflite.rewrites import unfusing
from reflite.targets.defects.defect import Occurrence
from reflite.targets.defects.gpu.declare import ON_LITERT, failing_graph, known, noise, wrong_graph


def _constant_steps(folded: list[Operation]) -> list[Operation]:
    return [step for step in folded if step.kind in ("add", "mul") and step.constant]


@wrong_graph(
    "folded-broadcast",
    "ADD",
    "MUL",
    says="a constant that adds an axis or widens one channel is folded into a layer, and the change of shape is lost",
    safe="RESHAPE or TILE the computed operand to the result's shape first.",
    workaround=unfusing.with_the_broadcast_spelled_out,
    example=lambda b: b.one("CONV_2D", b.op("MUL", b.ramp(1, 2, 2, 1), noise(1, 1, 1, 3)), noise(4, 1, 1, 3), noise(4)),
    **known("read", "measured"),
)
def _folded_broadcast(graph: GpuGraph) -> Iterator[Occurrence]:
    for layer in graph.operations():
        for step in _constant_steps(layer.before + layer.after):
            if (given := step.inputs[0].shape) != (made := step.outputs[0].shape):
                text = (
                    f"it is folded into node {layer.origin.index} ({layer.origin.op}), though on the GPU it turns "
                    f"{shape_text(given)} into {shape_text(made)}"
                )
                yield Occurrence(step.origin.index, text)


def _with_the_first_constants(call: Call, *operands: Array) -> Array:
    """`detail` is how many channels a group has."""
    pairs = zip(call.node.inputs, operands, strict=True)
    repeated = (np.resize(x.ravel()[: call.detail], x.shape) if each.constant else x for each, x in pairs)
    return np.asarray(call.compute(*repeated))


@wrong_graph(
    "folded-into-groups",
    "MUL",
    says="a scale for each channel is folded into a grouped CONV_2D, and every group gets the first group's",
    safe="Multiply it into the weights, or put a SUB between the two.",
    workaround=unfusing.with_zero_subtracted,
    replay=_with_the_first_constants,
    example=lambda b: b.one("CONV_2D", b.op("MUL", b.ramp(1, 2, 2, 8), noise(8)), noise(8, 1, 1, 4), noise(8)),
    **known("read", "measured"),
)
def _folded_into_groups(graph: GpuGraph) -> Iterator[Occurrence]:
    for layer in (each for each in graph.operations(CONV) if each.origin.op == "CONV_2D"):
        depth = layer.origin.input(1).bhwc[3]
        for step in _constant_steps(layer.before):
            assert step.constant
            if step.constant.size > depth and np.ptp(step.constant.spec.value.reshape(-1, depth), axis=0).any():
                text = f"it is folded into node {layer.origin.index} (CONV_2D), whose groups all get its first {depth}"
                yield Occurrence(step.origin.index, f"{text} constants", detail=depth)


@failing_graph(
    "folded-past-the-end",
    "FULLY_CONNECTED",
    on=ON_LITERT,
    effect="crash",
    says="a constant for each channel is folded into a dense layer that flattens its input, and is read past its end",
    safe="Put a RESHAPE before it.",
    example=lambda b: b.one("FULLY_CONNECTED", b.op("MUL", b.ramp(1, 2, 2, 4), noise(4)), noise(3, 16)),
)
def _folded_past_the_end(graph: GpuGraph) -> Iterator[Occurrence]:
    for layer in (each for each in graph.operations() if each.origin.op == "FULLY_CONNECTED"):
        depth = layer.origin.input(1).bhwc[3]
        for step in _constant_steps(layer.before):
            if step.constant and 1 < step.constant.size < depth:
                text = f"{step.constant} of node {step.origin.index} is folded into weights that take {depth} values"
                yield Occurrence(layer.origin.index, text)
