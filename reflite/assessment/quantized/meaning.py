"""A quantized model in real numbers: the same nodes and tensors, with every rounding taken out."""

from collections.abc import Mapping, Sequence
from dataclasses import replace

import numpy as np

from reflite.kernels.contract import Op, Prepared
from reflite.kernels.dtypes import FLOAT32, Array
from reflite.kernels.folding import as_arrays
from reflite.kernels.numerics.quantization import quantize, real_values
from reflite.kernels.spec import Spec
from reflite.model.binding import declared, stored
from reflite.model.format.layout import default_options
from reflite.model.graph import Buffer, FrozenDict, Model, Node, Subgraph, Tensor
from reflite.rewrites.dequantize import is_quantized, representable_range, with_dropped_activation
from reflite.runtime.failure import NodeError
from reflite.runtime.program import Program

Place = tuple[int, int]


def real_program(model: Model, inputs: Sequence[Array], originals: Mapping[int, Array] | None = None) -> Program:
    """It takes and gives real numbers. A node without a float form keeps its integer kernel, under `overrides`.

    `originals` are the values of constants before they were rounded, by their tensors in the main subgraph.
    """
    graphs = (_real_graph(graph, {} if number else originals or {}) for number, graph in enumerate(model.subgraphs))
    twin, integers = replace(model, subgraphs=tuple(graphs)), Program(model)
    # A CAST works on the stored integers, whatever they mean.
    kept = {(n, i) for n, i, node in model.all_nodes() if node.op == "CAST" and _is_rounded(model.subgraphs[n], node)}
    while True:
        program = Program(twin, overrides={place: as_quantized(integers, place) for place in kept})
        try:
            program.run(real_inputs(model, inputs))
        except NodeError as error:
            if (error.subgraph, error.index) in kept:
                raise
            kept.add((error.subgraph, error.index))
        else:
            program.state.clear()
            return program


def as_quantized(integers: Program, place: Place) -> Op:
    """A node's integer kernel, for a model in real numbers: its operands are rounded, and its results dequantized."""
    graph = integers.model.subgraphs[place[0]]
    node = graph.nodes[place[1]]

    def held(tensor: int, real: Spec | None) -> Spec | None:
        if real is None or not is_quantized(spec := stored(graph.tensors, tensor)):
            return real
        return spec if spec.constant else replace(spec.like(real.dims), variable=spec.variable)

    def prepare(*inputs: Spec | None) -> Prepared:
        specs = [held(tensor, real) for tensor, real in zip(node.inputs, inputs, strict=False)]
        stage = integers.prepare(*place, specs)
        updates = stage.prepared.updates if stage.prepared else ()
        results = [*stage.outputs, *(spec for position in updates if (spec := specs[position]))]

        def run(*arrays: Array | None) -> list[Array]:
            operands = [None if s is None or x is None else rounded(s, x) for s, x in zip(specs, arrays, strict=False)]
            made = zip(results, as_arrays(stage.run(operands)), strict=True)
            return [real_values(spec, value) if is_quantized(spec) else value for spec, value in made]

        outputs = [spec.like(spec.dims, FLOAT32 if is_quantized(spec) else None) for spec in stage.outputs]
        return Prepared(outputs, run, updates)

    return Op(node.op, prepare)


def rounded(spec: Spec, real: Array) -> Array:
    """Real numbers as a tensor would store them."""
    if spec.quant is None or not is_quantized(spec):
        return real
    if spec.constant:
        return spec.value
    return quantize(np.clip(np.nan_to_num(real), *representable_range(spec)), spec.quant, spec.dtype)


def real_inputs(model: Model, inputs: Sequence[Array]) -> list[Array]:
    specs = (declared(model.main.tensors, tensor) for tensor in model.main.inputs)
    return [real_values(s, v) if is_quantized(s) else v for s, v in zip(specs, inputs, strict=True)]


def _real_graph(graph: Subgraph, originals: Mapping[int, Array]) -> Subgraph:
    tensors = tuple(_real_tensor(graph, index, originals.get(index)) for index in range(len(graph.tensors)))
    return replace(graph, tensors=tensors, nodes=tuple(_real_node(graph, node) for node in graph.nodes))


def _real_tensor(graph: Subgraph, index: int, original: Array | None) -> Tensor:
    tensor, spec = graph.tensors[index], stored(graph.tensors, index)
    if not is_quantized(spec):
        return tensor
    real = replace(tensor, dtype=FLOAT32, quant=None, quant_details=None, sparsity=None)
    if not tensor.is_constant:
        return real
    value = real_values(spec, spec.value) if original is None else original
    return replace(real, buffer=Buffer(np.ascontiguousarray(value, FLOAT32).reshape(-1).view(np.uint8).data))


def _is_rounded(graph: Subgraph, node: Node) -> bool:
    return any(is_quantized(declared(graph.tensors, t)) for t in (*node.inputs[:1], *node.outputs[:1]) if t >= 0)


def _real_node(graph: Subgraph, node: Node) -> Node:
    if not node.outputs or not _is_rounded(graph, node):
        return node
    if node.op in ("QUANTIZE", "DEQUANTIZE"):
        return Node("CAST", node.inputs, node.outputs, FrozenDict(default_options("CAST")))
    return with_dropped_activation(replace(node, intermediates=()), declared(graph.tensors, node.outputs[0]))


def with_ends_of(model: Model, twin: Program) -> Program:
    """The twin, taking and giving the quantized types of the model."""
    wrapped, overrides = twin.model, twin.overrides
    for number in {0, *(signature.subgraph for signature in model.signatures)}:
        original, graph = model.subgraphs[number], wrapped.subgraphs[number]
        ends = [t for t in dict.fromkeys((*graph.inputs, *graph.outputs)) if original.tensors[t].dtype != FLOAT32]
        ends = [t for t in ends if graph.tensors[t].dtype == FLOAT32]
        outer = {tensor: position for position, tensor in enumerate(ends, len(graph.tensors))}
        first = [Node("DEQUANTIZE", (outer[t],), (t,)) for t in ends if t in graph.inputs]
        last = [Node("QUANTIZE", (t,), (outer[t],)) for t in ends if t not in graph.inputs]
        subgraph = Subgraph(
            (*graph.tensors, *(original.tensors[t] for t in ends)),
            (*first, *graph.nodes, *last),
            tuple(outer.get(t, t) for t in graph.inputs),
            tuple(outer.get(t, t) for t in graph.outputs),
        )
        wrapped = wrapped.with_subgraph(number, subgraph)
        overrides = {(n, index + len(first) if n == number else index): op for (n, index), op in overrides.items()}
    return Program(wrapped, overrides=overrides)
