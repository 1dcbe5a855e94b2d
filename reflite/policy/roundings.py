"""Which tensors lie behind a rounding, where the least difference can become a whole step."""

from reflite.model.graph import Model, Node, Subgraph
from reflite.model.nesting import reachable


def rounded_tensors(model: Model, number: int, changed: set[int] | None = None) -> set[int]:
    """The tensors in which the least difference at the changed nodes (or at any) can flip a rounding."""
    graph = model.subgraphs[number]
    moved: set[int] = set()
    rounded: set[int] = set()
    for index, node in enumerate(graph.nodes):
        callees = [model.subgraphs[n] for callee in node.called_subgraphs for n in reachable(model, callee)]
        if changed is None or index in changed or callees or not moved.isdisjoint(node.inputs):
            moved.update(node.outputs)
            inner = any(_rounds(callee, each) for callee in callees for each in callee.nodes)
            if inner or _rounds(graph, node) or not rounded.isdisjoint(node.inputs):
                rounded.update(node.outputs)
    return rounded


def _rounds(graph: Subgraph, node: Node) -> bool:
    tensors = [graph.tensors[t] for t in (*node.inputs, *node.outputs) if t >= 0]
    if node.op == "DEQUANTIZE" and tensors[0].is_constant:
        return False
    narrow = (t.dtype.kind == "f" and t.dtype.itemsize == 2 and not t.is_constant for t in tensors)
    return any(narrow) or any(
        t.dtype.kind != "f" and (t.quant_details or (t.quant and t.quant.scales.size)) for t in tensors
    )
