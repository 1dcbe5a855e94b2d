"""What LiteRT's accelerator takes, and then crashes on or cannot start with."""

from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np

from reflite.gpu_emulator import delegates as d
from reflite.gpu_emulator.graph.ir import GpuGraph
from reflite.gpu_emulator.graph.lowering import PACKED_DENSE
from reflite.gpu_emulator.rules.composites import COMPOSITE, name_of
from reflite.gpu_emulator.view import NodeView
from reflite.kernels.dtypes import FLOAT32, INT2, INT4, INT8, INT16, INT32, UINT8
from reflite.kernels.spec import Quantization, Spec
from reflite.model.binding import encode_attributes
from reflite.targets.defects.defect import Occurrence
from reflite.targets.defects.examples import ExampleBuilder, Reproducer
from reflite.targets.defects.gpu.declare import MARGINS, ON_LITERT, failing_graph, failing_node, noise, split, top_k

fails = partial(failing_node, on=ON_LITERT)
crash = partial(fails, effect="crash")
_MOST_PACKED_ROWS = 8
"""With more, a dense layer with integer weights runs as a convolution."""
_NO_BATCH = "Unable to parse bc coord for BATCH axis"


def _composite(b: ExampleBuilder) -> Reproducer:
    body = b.subgraph("norm")
    x, scale = body.input("x", [1, 2, 4]), body.input("scale", [4])
    size = body.op("MEAN", body.op("SQUARE", x), [2], keep_dims=True)
    body.returns(body.op("MUL", body.op("MUL", x, body.op("RSQRT", size)), scale))
    options: dict[str, Any] = {"name": "odml.rms_norm", "composite_attributes": encode_attributes({"epsilon": 0.0})}
    made = [Spec(FLOAT32).like([1, 2, 4])]
    outputs = b.ops(COMPOSITE, b.ramp(1, 2, 4), noise(4), outputs=made, decomposition_subgraph_index=1, **options)
    return Reproducer(b.build(*outputs), b.values)


# To mark the decomposition as not to be delegated, the accelerator's library runs its own copy of a method of
# tflite::Subgraph on the runtime's object. In the wheel it finds a null pointer where it expects the subgraphs.
@crash(
    "composite-crash",
    COMPOSITE,
    says="in the Python wheel, any composite that it takes crashes it as it looks up the decomposition",
    safe="Its decomposition, inlined, is safe.",
    example=_composite,
)
def _composite_crash(node: NodeView) -> str:
    return f"the accelerator takes {name_of(node)}, and in the Python wheel it crashes on every composite that it takes"


@crash(
    "negative-permutation",
    "TRANSPOSE",
    says="a negative axis in the permutation is used as an index",
    safe="Count the axes from 0.",
    example=lambda b: b.one("TRANSPOSE", b.ramp(2, 3), [-1, 0]),
)
def _negative_permutation(node: NodeView) -> str | None:
    order = node.input(1).ints()
    return f"its permutation, {order}, has a negative axis" if min(order, default=0) < 0 else None


@crash(
    "table-rank",
    "EMBEDDING_LOOKUP",
    says="a float table must have rank 2",
    safe="Reshape the table to rank 2, or use a GATHER.",
    example=lambda b: b.one("EMBEDDING_LOOKUP", b.fed([0, 1], INT32), noise(3, 2, 2), dtype=FLOAT32),
)
def _table_rank(node: NodeView) -> str | None:
    return f"its table, {table}, does not have rank 2" if (table := node.input(1)).rank != 2 else None


def _blockwise_lookup(b: ExampleBuilder) -> Reproducer:
    """The lookup itself is left on the CPU, since a larger partition follows."""
    details = {"scales": b.constant(np.full((4, 1), 0.25, np.float16)).index, "zero_points": -1, "block_size": 32}
    stored = b.tensors[b.weights(7 * noise(4, 32), INT4).index]
    table = b.add(replace(stored, quant=Quantization.of([], []), quant_details=("BlockwiseQuantization", details)))
    rows = b.op("EMBEDDING_LOOKUP", b.fed([0, 1], INT32), table, dtype=FLOAT32)
    return b.one("NEG", b.op("ABS", b.op("L2_NORMALIZATION", rows)))


@failing_graph(
    "blockwise-table",
    "EMBEDDING_LOOKUP",
    on=ON_LITERT,
    effect="crash",
    says="a table that is quantized in blocks crashes it as it picks its nodes, even outside the chosen partition",
    safe="Give the table one scale for each row.",
    example=_blockwise_lookup,
)
def _blockwise_table(graph: GpuGraph) -> Iterator[Occurrence]:
    for node in (node for node in graph.view.nodes if node.op == "EMBEDDING_LOOKUP"):
        details = graph.view.plan.graph.tensors[node.input(1).index].quant_details
        if details and details[0] == "BlockwiseQuantization":
            yield Occurrence(node.index, f"its table, {node.input(1)}, is quantized in blocks", order=-1)


@crash(
    "unscaled-constant",
    *d.TWO_OPERANDS,
    "PADV2",
    says="an 8-bit constant or an integer pad value is dequantized, though it has no scale",
    safe="Compute it in float32.",
    example=lambda b: b.one("PADV2", b.fed(np.ones((1, 2, 2, 4)), INT32), MARGINS, np.int32(3)),
)
def _unscaled_constant(node: NodeView) -> str | None:
    for c in node.inputs[2:] if node.op == "PADV2" else node.constant_inputs:
        if not c.quantized and (c.is_8_bit or (node.op == "PADV2" and c.dtype.kind in "iu")):
            return f"it reads the scale of {c}, which has none"
    return None


@crash(
    "int16-constant",
    *d.TWO_OPERANDS,
    *d.SELECTS,
    *d.ops("CONCATENATION GATHER PACK"),
    says="it takes a node with an int16 constant, and then has no way to read that",
    safe="Compute it in float32.",
    example=lambda b: b.one("ADD", x := b.quantized([1, 4], INT16), b.constant([[1, 2, 3, 4]], INT16, x.spec.quant)),
)
def _int16_constant(node: NodeView) -> str | None:
    data = node.inputs[:1] if node.op == "GATHER" else node.inputs
    return next((f"it cannot read the constant {c}" for c in data if c.constant and c.dtype == INT16), None)


@crash(
    "top-k-tail",
    "TOPK_V2",
    says="on fewer than 4 values it divides by zero",
    safe="Pad the last axis to a multiple of 4 with a low value.",
    example=partial(top_k, length=3),
)
def _short_top_k(node: NodeView) -> str | None:
    x = node.input(0)
    return f"the last axis of {x} holds no whole group of four" if x.shape[-1] < 4 else None


@fails(
    "narrow-bitcast",
    "BITCAST",
    says="it has no kernel from 8 bits to 8 bits",
    safe="Cut the node off, and reinterpret the bytes in the app.",
    example=lambda b: b.one("BITCAST", b.fed([[1, 2, 3, 4]], INT8), dtype=UINT8),
)
def _narrow_bitcast(node: NodeView) -> Occurrence | None:
    if not ((x := node.input(0)).is_8_bit and node.output.is_8_bit):
        return None
    return Occurrence(node.index, f"it cannot reinterpret {x}", "Unsupported ucl::Reinterpret")


@fails(
    "batched-slopes",
    "PRELU",
    says="on a batch, the slopes may vary only along the channels",
    safe="Write it with MAXIMUM, MINIMUM, MUL and ADD.",
    example=lambda b: b.one("PRELU", b.ramp(2, 2, 3, 4), noise(2, 3, 4)),
)
def _batched_slopes(node: NodeView) -> Occurrence | None:
    x, slopes = node.inputs
    if x.bhwc[0] == 1 or slopes.is_linear or slopes.size == 1:
        return None
    return Occurrence(node.index, f"{x} has a batch, and its slopes, {slopes}, vary by pixel", _NO_BATCH)


@failing_graph(
    "flattened-rows",
    "FULLY_CONNECTED",
    on=ON_LITERT,
    says="with integer weights and more than 8 rows, a batch that only the result has",
    safe="Set keep_num_dims, or reshape the input to rank 2.",
    example=lambda b: b.one("FULLY_CONNECTED", b.ramp(1, 9, 4), b.weights(100 * noise(4, 4))),
)
def _rows_from_nowhere(graph: GpuGraph) -> Iterator[Occurrence]:
    for node in (operation.origin for operation in graph.operations(PACKED_DENSE)):
        batch, height, width, _ = node.input(0).bhwc
        if batch == 1 < node.output.bhwc[0] and height * width > _MOST_PACKED_ROWS:
            yield Occurrence(node.index, f"{node.output} has a batch, and {node.input(0)} has none", _NO_BATCH)


@fails(
    "empty-tensor",
    "SPLIT_V",
    says="a part without elements along the first axis has no batch to write to",
    safe="Remove the empty tensor.",
    example=partial(split, sizes=[0, 4], axis=0),
)
def _empty_batch(node: NodeView) -> Occurrence | None:
    empty = next((y for y in node.outputs if y.bhwc[0] == 0), None)
    return Occurrence(node.index, f"its part {empty} has no elements", _NO_BATCH, empty.index) if empty else None


@failing_graph(
    "empty-tensor",
    on=ON_LITERT,
    effect="crash",
    says="a kernel whose result has no elements divides by zero",
    safe="Remove the empty tensor.",
    example=lambda b: b.one("RESHAPE", b.fed(noise(1, 4, 0)), [2, 0, 1]),
)
def _empty_result(graph: GpuGraph) -> Iterator[Occurrence]:
    for operation in graph.operations():
        if operation.kind not in ("split", "const") and 0 in operation.outputs[0].shape:
            yield Occurrence(operation.origin.index, "its result has no elements", order=1)


def _with_int2_weights(b: ExampleBuilder) -> Reproducer:
    weights = b.constant(np.ones((4, 1, 1, 4)), INT2, Quantization.of(np.full(4, 0.1)))
    return b.one("CONV_2D", b.ramp(1, 2, 2, 4), weights, np.zeros(4, np.float32))


@crash(
    "int2-filter",
    "CONV_2D",
    says="it aborts when it unpacks a convolution's int2 weights",
    safe="Int4 weights work, and so does int2 in FULLY_CONNECTED.",
    example=_with_int2_weights,
)
def _int2_filter(node: NodeView) -> str | None:
    return f"its weights {node.input(1)} are int2" if node.input(1).dtype == INT2 else None
