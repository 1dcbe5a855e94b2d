"""A quantized model in real numbers: the same nodes and tensors, with every rounding taken out."""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from reflite.errors import UsageError
from reflite.kernels.dtypes import FLOAT32, Array
from reflite.kernels.numerics.quantization import real_values
from reflite.model.binding import declared, stored
from reflite.model.format.layout import default_options
from reflite.model.graph import Buffer, FrozenDict, Model, Node, Subgraph, Tensor
from reflite.rewrites.dequantize import is_quantized, representable_range

_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")
_SAME_WEIGHTS = 0.75
"""A float constant is the source of a quantized one if it lies this close, as a share of the peak. Int2 is coarse."""


def has_quantized_tensors(model: Model) -> bool:
    graphs = model.subgraphs
    return any((t.quant or t.quant_details) and t.dtype.kind != "f" for graph in graphs for t in graph.tensors)


def real_twin(model: Model, float_model: Model | None = None) -> Model:
    """With `float_model`, a constant takes the value that it had there under the same name."""
    graphs = float_model.subgraphs if float_model else ()
    sources = {t.name: t for graph in graphs for t in graph.tensors if t.is_constant and t.dtype == FLOAT32}
    twin = replace(model, subgraphs=tuple(_real_graph(graph, sources) for graph in model.subgraphs))
    taken = {id(tensor.buffer) for tensor in sources.values()}
    if float_model and not any(id(t.buffer) in taken for graph in twin.subgraphs for t in graph.tensors):
        raise UsageError(
            "No constant of the float model has the name and values of a quantized one. Give the very file that was "
            "quantized, or leave out --float-model."
        )
    return twin


def _real_graph(graph: Subgraph, sources: Mapping[str, Tensor]) -> Subgraph:
    tensors = tuple(_real_tensor(graph, index, sources) for index in range(len(graph.tensors)))
    return replace(graph, tensors=tensors, nodes=tuple(_real_node(graph, node) for node in graph.nodes))


def _real_tensor(graph: Subgraph, index: int, sources: Mapping[str, Tensor]) -> Tensor:
    tensor, spec = graph.tensors[index], stored(graph.tensors, index)
    if not is_quantized(spec):
        return tensor
    real = replace(tensor, dtype=FLOAT32, quant=None, quant_details=None, sparsity=None)
    if not tensor.is_constant:
        return real
    value, source = real_values(spec, spec.value), sources.get(tensor.name)
    if source and source.shape == value.shape and _is_rounded_from(value, source.array()):
        return replace(real, buffer=source.buffer, sparsity=source.sparsity)
    return replace(real, buffer=Buffer(memoryview(value.tobytes())))


def _is_rounded_from(value: Array, source: Array) -> bool:
    return bool(np.abs(value - source).max(initial=0) <= _SAME_WEIGHTS * np.abs(source).max(initial=0))


def _real_node(graph: Subgraph, node: Node) -> Node:
    specs = [declared(graph.tensors, index) for index in (*node.inputs[:1], *node.outputs[:1]) if index >= 0]
    if not any(map(is_quantized, specs)):
        return node
    if node.op in _CONVERSIONS:
        return Node("CAST", node.inputs, node.outputs, FrozenDict(default_options("CAST")))
    node = replace(node, intermediates=())
    if node.options.get("activation") == "NONE" and is_quantized(specs[-1]):
        # Converters drop a RELU or RELU6 where the output's range does the same.
        low, high = representable_range(specs[-1])
        return node.with_options(activation="NONE" if low else "RELU6" if 5.9 < high < 6.1 else "RELU")
    return node


def with_ends_of(model: Model, twin: Model) -> Model:
    """The twin, taking and giving the quantized types of the model."""
    for number in {0, *(signature.subgraph for signature in model.signatures)}:
        original, graph = model.subgraphs[number], twin.subgraphs[number]
        ends = [t for t in dict.fromkeys((*graph.inputs, *graph.outputs)) if original.tensors[t].dtype != FLOAT32]
        ends = [t for t in ends if graph.tensors[t].dtype == FLOAT32]
        outer = {tensor: position for position, tensor in enumerate(ends, len(graph.tensors))}
        first = [Node("DEQUANTIZE", (outer[t],), (t,)) for t in ends if t in graph.inputs]
        last = [Node("QUANTIZE", (t,), (outer[t],)) for t in ends if t not in graph.inputs]
        wrapped = Subgraph(
            (*graph.tensors, *(original.tensors[t] for t in ends)),
            (*first, *graph.nodes, *last),
            tuple(outer.get(t, t) for t in graph.inputs),
            tuple(outer.get(t, t) for t in graph.outputs),
        )
        twin = twin.with_subgraph(number, wrapped)
    return twin
