"""Shaders that LiteRT's accelerator writes and cannot compile. That is logged, and the partition never runs."""

from collections.abc import Iterator
from functools import partial

import numpy as np

from reflite.gpu_emulator import delegates as d
from reflite.gpu_emulator.graph.ir import GpuGraph, Operation, Value
from reflite.gpu_emulator.graph.layout import has_stray_batch
from reflite.gpu_emulator.graph.lowering import ELEMENTWISE
from reflite.gpu_emulator.graph.selectors import fusions
from reflite.gpu_emulator.shaders.fusion import is_linked
from reflite.gpu_emulator.shaders.half import OVERFLOWS_AT
from reflite.gpu_emulator.shaders.replay import AtTheEdge
from reflite.gpu_emulator.view import NodeView
from reflite.kernels.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, INT8, INT16, INT32, UINT8, UINT16
from reflite.kernels.spec import Quantization, Spec
from reflite.rewrites import bits, detours
from reflite.targets.defects.defect import Occurrence
from reflite.targets.defects.examples import ExampleBuilder, Reproducer
from reflite.targets.defects.gpu.declare import (
    MARGINS,
    ON_LITERT,
    blank,
    noise,
    pad_value,
    split,
    wrong_graph,
    wrong_node,
)
from reflite.targets.defects.gpu.edges import node_at
from reflite.targets.defects.where import Delegates

NOTHING_RUNS = AtTheEdge(copied_out=blank, whole_partition=True)
unwritten = partial(wrong_node, on=ON_LITERT, replay=NOTHING_RUNS)
_IN_FLOAT = "Compute it in float32."
_IN_THE_APP = "Cut the node off, and reinterpret the bytes in the app."
_SO = "so its shader does not compile"

_infinite_pad = partial(
    wrong_graph,
    "infinite-pad",
    "PADV2",
    replay=NOTHING_RUNS,
    safe="Pad with a value within 65504, or with capping an infinite one.",
)


def _pads(graph: GpuGraph) -> Iterator[tuple[int, float]]:
    """The node and the value of each that has a shader. One that is folded into the next op has none."""
    folded = [fusion.members[0] for fusion in fusions(graph, "padded sum")]
    return ((pad.origin.index, pad_value(pad.origin)) for pad in graph.operations("pad") if pad not in folded)


@_infinite_pad(
    on=Delegates("litert-gpu", uncapped=True),
    says="an infinite pad value zeroes the output, unless infinite_float_capping is on",
    example=lambda b: b.one("MAXIMUM", b.op("PADV2", b.ramp(1, 2, 2, 4), MARGINS, np.float32("-inf")), [-3.0]),
)
def _infinite_value(graph: GpuGraph) -> Iterator[Occurrence]:
    return (Occurrence(node, f"it pads with {value}, {_SO}") for node, value in _pads(graph) if np.isinf(value))


@_infinite_pad(
    on=Delegates("litert-gpu", precisions=("fp16", "mixed")),
    says="in float16, a finite pad value beyond its range zeroes the output",
    example=lambda b: b.one("MAXIMUM", b.op("PADV2", b.ramp(1, 2, 2, 4), MARGINS, np.float32(-1e5)), [-3.0]),
)
def _huge_value(graph: GpuGraph) -> Iterator[Occurrence]:
    for node, value in _pads(graph):
        if OVERFLOWS_AT <= abs(value) < np.inf:
            yield Occurrence(node, f"it pads with {value:g}, {_SO} in float16")


@unwritten(
    "integer-constant",
    *d.TWO_OPERANDS,
    says="an integer or boolean constant of lower rank has its first axis on the batch, which the result lacks",
    safe="Give the constant the result's rank.",
    example=lambda b: b.one("ADD", b.fed([[[[1, 5, 2, 7]]]]), [1, 2, 3, 4]),
)
def _integer_constant(node: NodeView) -> str | None:
    return f"the first axis of {node.input(1)} is taken for a batch, {_SO}" if has_stray_batch(node) else None


@unwritten(
    "integer-activation",
    *d.ops("ADD SUB MUL DIV"),
    says="a fused activation on plain integers or int16",
    safe="Use MAXIMUM and MINIMUM nodes.",
    example=lambda b: b.one("ADD", b.fed([[1, 5]]), b.fed([[2, 1]]), activation="RELU6"),
)
def _integer_activation(node: NodeView) -> str | None:
    is_plain = not node.output.is_held_as_floats and node.activation.startswith("RELU")
    return f"it has a fused {node.activation} on integers, {_SO}" if is_plain else None


@unwritten(
    "boolean-arg-max",
    "ARG_MAX",
    says="booleans are compared by size",
    safe=_IN_FLOAT,
    example=lambda b: b.one("ARG_MAX", b.fed([[False, True]]), np.int32(1), output_type=INT32),
)
def _boolean_arg_max(node: NodeView) -> str | None:
    return f"its input is {node.input(0)}, {_SO}" if node.input(0).dtype == BOOL else None


@unwritten(
    "integer-pad",
    "PAD",
    says="plain integers, int16 and booleans are padded with a float",
    safe=_IN_FLOAT,
    example=lambda b: b.one("PAD", b.fed(np.ones((1, 2, 2, 4)), INT32), MARGINS),
)
def _integer_pad(node: NodeView) -> str | None:
    return None if node.input(0).is_held_as_floats else f"its input is {node.input(0)}, {_SO}"


@unwritten(
    "missing-axis",
    "CUMSUM",
    says="it sums along a batch of 1, which the tensor lacks",
    safe="Remove the node.",
    example=lambda b: b.one("CUMSUM", b.ramp(1, 2, 2, 4), np.int32(0)),
)
def _missing_axis(node: NodeView) -> str | None:
    x = node.input(0)
    is_on_batch = any(axis + 4 - x.rank == 0 for axis in node.input(1).ints())
    return f"its axis is taken for the batch, which {x} lacks, {_SO}" if is_on_batch and x.bhwc[0] == 1 else None


@unwritten(
    "bfloat16-cast",
    "CAST",
    says="a cast to bfloat16",
    safe=_IN_FLOAT,
    example=lambda b: b.one("CAST", b.op("CAST", b.ramp(1, 4), dtype=BFLOAT16), dtype=FLOAT32),
)
def _bfloat16_cast(node: NodeView) -> str | None:
    return f"it makes {node.output}, {_SO}" if node.output.dtype == BFLOAT16 else None


@unwritten(
    "narrowing-bitcast",
    "BITCAST",
    says="a wider type is cut into int8",
    safe="uint8 is right.",
    example=lambda b: b.one("BITCAST", b.ramp(1, 2), dtype=INT8),
)
def _narrowing_bitcast(node: NodeView) -> str | None:
    x, y = node.input(0), node.output
    return f"it makes {y} from {x}, {_SO}" if y.dtype == INT8 and x.dtype.itemsize > 1 else None


@unwritten(
    "int16-bitcast",
    "BITCAST",
    says="int16 is held in 32 bits, so it does not fit a type of another width",
    safe=_IN_THE_APP,
    example=lambda b: b.one("BITCAST", b.fed([[1, 2]], INT16), dtype=INT32),
)
def _int16_bitcast(node: NodeView) -> str | None:
    x, y = node.input(0), node.output
    changes_width = x.dtype.itemsize != y.dtype.itemsize and not _narrowing_bitcast(node)
    return f"it makes {y} from {x}, {_SO}" if changes_width and {x.dtype, y.dtype} & {INT16, UINT16} else None


@wrong_node(
    "int16-sign",
    "BITCAST",
    on=ON_LITERT,
    says="int16 is held in 32 bits, so a value with its top bit set is clamped to the other type's range",
    safe=_IN_THE_APP,
    example=lambda b: b.one("BITCAST", b.fed([[-2000, 5]], INT16), dtype=UINT16),
)
def _int16_sign(node: NodeView) -> str | None:
    x, y = node.input(0), node.output
    return (
        f"it makes {y} from {x}, which is right only from 0 to 32,767"
        if {x.dtype, y.dtype} == {INT16, UINT16}
        else None
    )


@wrong_node(
    "float16-bitcast",
    "BITCAST",
    on=ON_LITERT,
    says="float16 is made from another type, or read as 8 or 16 bits",
    safe=_IN_THE_APP,
    example=lambda b: b.one("BITCAST", b.fed([[15360, 16384]], INT16), dtype=FLOAT16),
)
def _float16_bitcast(node: NodeView) -> str | None:
    x, y = node.input(0), node.output
    is_hit = x.dtype != y.dtype and (y.dtype == FLOAT16 or (x.dtype == FLOAT16 and y.dtype.itemsize <= 2))
    return f"it makes {y} from {x}, {_SO}" if is_hit and not _narrowing_bitcast(node) else None


@wrong_node(
    "float32-bitcast",
    "BITCAST",
    on=Delegates("litert-gpu", precisions=("fp16", "mixed")),
    says="in float16, a float32 tensor has other bytes than on the CPU",
    safe="Run the model in float32, or reinterpret the bytes in the app.",
    example=lambda b: b.one("BITCAST", b.fed([[1 << 30, 7 << 27]]), dtype=FLOAT32),
)
def _float32_bitcast(node: NodeView) -> str | None:
    x, y = node.input(0), node.output
    is_hit = x.dtype != y.dtype and FLOAT32 in (x.dtype, y.dtype)
    return f"it makes {y} from {x}, but the GPU holds the floats in 16 bits" if is_hit else None


def _quantized_top_k(b: ExampleBuilder) -> Reproducer:
    x = b.quantized([8], UINT8)
    return Reproducer(b.build(*b.ops("TOPK_V2", x, np.int32(2), outputs=[x.spec.like(None), Spec(INT32)])), b.values)


@unwritten(
    "quantized-top-k",
    "TOPK_V2",
    says="quantized values of rank 1 are reshaped as integers, though the GPU holds floats",
    safe="Give them a first axis of 1.",
    example=_quantized_top_k,
)
def _stores_integers(node: NodeView) -> str | None:
    x = node.input(0)
    return f"its input is {x}, {_SO}" if x.rank == 1 and x.quantized and x.is_8_bit else None


@wrong_graph(
    "merged-bitcast",
    "BITCAST",
    on=ON_LITERT,
    says="an elementwise op is merged into it, and takes its expression for the name of a variable",
    safe="It is right as a model's output, or before a RESHAPE to another shape.",
    replay=NOTHING_RUNS,
    workaround=bits.in_another_shape,
    example=lambda b: b.one("NEG", b.op("BITCAST", b.fed([[1 << 30, 7 << 27]]), dtype=FLOAT32)),
)
def _merged_bitcast(graph: GpuGraph) -> Iterator[Occurrence]:
    for operation in graph.operations("bitcast"):
        [source], [result] = operation.inputs, operation.outputs
        if source.shape == result.shape and is_linked(result, set(graph.outputs.values()), {}):
            reader = next(iter(result.readers)).origin
            text = f"node {reader.index} ({reader.op}) is merged into it, {_SO}"
            yield Occurrence(operation.origin.index, text)


def _returned_mask(b: ExampleBuilder) -> Reproducer:
    mask = b.op("CAST", b.fed([[1, 1, 0, 1]]), dtype=FLOAT32)
    return Reproducer(b.build(mask, b.op("MUL", b.ramp(1, 4), mask)), b.values)


def _needs_halves(reader: Operation, value: Value) -> bool:
    """The other kernels convert what they read."""
    if reader.kind in ELEMENTWISE:
        return reader.kind != "cast" and reader.origin.output.is_float
    is_first_factor = reader.kind == "batched_matmul" and reader.inputs[0] is value
    return is_first_factor or reader.kind in ("concat", "resize", "slice")


@wrong_graph(
    "wide-cast-output",
    "CAST",
    on=Delegates("litert-gpu", precisions=("fp16", "mixed")),
    says="in float16, a CAST's result that is an output stays float32, which many kernels cannot read",
    safe="Give the output a copy of its own.",
    replay=NOTHING_RUNS,
    workaround=detours.with_a_copy_for_each_reader,
    example=_returned_mask,
)
def _wide_cast_output(graph: GpuGraph) -> Iterator[Occurrence]:
    for cast in graph.operations("cast"):
        [result] = cast.outputs
        if cast.origin.output.dtype != FLOAT32 or result not in graph.outputs.values():
            continue
        if reader := next((each.origin for each in result.readers if _needs_halves(each, result)), None):
            text = f"its result is needed outside the GPU and stays float32; node {reader.index} ({reader.op}) reads it"
            yield Occurrence(cast.origin.index, f"{text} as float16, {_SO}")


@wrong_graph(
    "single-concatenation",
    "CONCATENATION",
    on=ON_LITERT,
    says="one input is joined along the batch, which it lacks",
    safe="Remove the node.",
    replay=NOTHING_RUNS,
    example=lambda b: b.one("CONCATENATION", b.ramp(1, 4), axis=1),
)
def _single_concatenation(graph: GpuGraph) -> Iterator[Occurrence]:
    for operation in graph.operations("concat"):
        if len(operation.inputs) == 1 and operation.outputs[0].shape[0] == 1:
            yield Occurrence(operation.origin.index, f"it has one input and no batch, {_SO}")


@wrong_node(
    "quantized-mixed-ranks",
    *d.TWO_OPERANDS,
    on=ON_LITERT,
    says="quantized operands of different ranks are reshaped as integers, though the GPU holds floats",
    safe="Reshape both to one rank.",
    example=lambda b: b.one("ADD", b.quantized([3]), b.quantized([1, 2, 2, 3]), quant=Quantization.of(0.05)),
)
def _quantized_mixed_ranks(node: NodeView) -> str | None:
    ranks = {x.rank for x in node.runtime_inputs}
    if len(ranks) > 1 and node.output.is_8_bit and node.output.quantized:
        return f"its operands are quantized and have ranks {min(ranks)} and {max(ranks)}, {_SO}"
    return None


def _packed_halves(b: ExampleBuilder) -> Reproducer:
    constant = b.op("DEQUANTIZE", noise(1, 4).astype(FLOAT16), dtype=FLOAT32)
    return b.one("PACK", b.ramp(1, 4), constant, values_count=2, axis=2)


@unwritten(
    "packed-float16",
    "PACK",
    says="in fp32, a float16 constant is reshaped without being converted",
    safe="Store that constant as float32.",
    on=Delegates("litert-gpu", precisions=("fp32",)),
    example=_packed_halves,
)
def _packed_float16(node: NodeView) -> str | None:
    return next((f"it packs {c}, {_SO}" for c in node.constant_inputs if c.dtype == FLOAT16), None)


@wrong_graph(
    "empty-tensor",
    on=ON_LITERT,
    says="a tensor without elements gets no texture, and then no kernel runs",
    safe="Remove the empty tensor.",
    replay=NOTHING_RUNS,
    example=partial(split, sizes=[0, 4], axis=1),
)
def _no_texture(graph: GpuGraph) -> Iterator[Occurrence]:
    for value in (value for value in graph.values if 0 in value.shape):
        text = f"tensor {value.tensor} has no elements, so the GPU runs nothing"
        yield Occurrence(node_at(value), text, tensor=value.tensor)
