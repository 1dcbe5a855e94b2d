"""The node, input or output that a log points at, in words that reflite does not know."""

import math
from collections.abc import Sequence

from reflite.assessment.case import Case
from reflite.inputs.hints import byte_count_hints, shape_hint
from reflite.issues import rules
from reflite.issues.finding import Finding, listed, located
from reflite.kernels.shape import shape_text
from reflite.logs.buffers import described
from reflite.logs.claims import Claim
from reflite.logs.mentions import failing_lines, nodes_numbered, ops_named, shapes_named, sizes_named, tensors_named
from reflite.model.graph import Subgraph
from reflite.runtime.site import Site


def pointed_at(case: Case, claims: Sequence[Claim]) -> Finding | None:
    """By the first failing line that names something in the file."""
    for line in failing_lines(case.log.text):
        nodes, ground = _nodes_named(line, case.model.main)
        if not nodes:
            if misfit := _misfit(case, line, claims):
                return misfit
            continue
        sites, tool = [Site(case.plan, index) for index in nodes], case.log.tool or "the tool that wrote the log"
        title = f"{tool} fails at {sites[0]}" if len(sites) == 1 else f"{tool} fails at one of nodes {listed(nodes)}"
        return Finding(
            rules.NAMED_IN_LOG,
            "error" if len(sites) == 1 else "warning",
            title,
            f'The log says "{line[:300]}". {ground} '
            f"Node {nodes[0]} reads {listed([repr(s) for s in sites[0].inputs])}.",
            "reflite does not know that tool's rules. Replace the op in the source model, or leave it to the CPU. If a "
            "command shows the failure, `reflite reduce --command` confirms the node.",
            claims=tuple(claims),
            **located(sites),
        )
    return None


def _misfit(case: Case, line: str, claims: Sequence[Claim]) -> Finding | None:
    """The line sets two shapes or two sizes against each other, and one is that of an input or an output."""
    graph, shapes, sizes = case.model.main, shapes_named(line), sizes_named(line)
    ends = {index: graph.tensors[index] for index in (*graph.inputs, *graph.outputs)}
    by_size = {math.prod(tensor.shape) * tensor.dtype.itemsize: index for index, tensor in reversed(ends.items())}
    for index, tensor in ends.items():
        size = math.prod(tensor.shape) * tensor.dtype.itemsize
        if len(shapes) == 2 and tensor.shape in shapes:
            other = shapes[1 - shapes.index(tensor.shape)]
            reading = f"The other shape is {shape_text(other)}. {shape_hint(other, tensor.shape) or ''}"
        elif len(sizes) == 2 and size in sizes:
            given = sizes[1 - sizes.index(size)]
            reading = f"It takes {size:,} bytes. {byte_count_hints(given, tensor.dtype, tensor.shape)}"
            if given in by_size:
                reading = f"The other size is that of {described(case.model, by_size[given])}, so the two are mixed up."
        else:
            continue
        side = "input" if index in graph.inputs else "output"
        return Finding(
            rules.INPUT_MISMATCH,
            "warning",
            f"a buffer probably does not fit the model's {side}",
            f'The log says "{line[:300]}". One figure fits {described(case.model, index)}. {reading}'.strip(),
            "reflite knows only the figures, and not that message. `reflite info` says what the app must pass.",
            claims=tuple(claims),
        )
    return None


def _nodes_named(line: str, graph: Subgraph) -> tuple[list[int], str]:
    """Tools number nodes in their own ways, so a number counts only where the op beside it agrees."""
    ops = ops_named(line, {node.op for node in graph.nodes})
    if numbered := [index for index in nodes_numbered(line, graph) if graph.nodes[index].op in ops]:
        return numbered[:1], "The number and the op there are this node's."
    for tensor in tensors_named(line, graph):
        users = [graph.producers[tensor]] if tensor in graph.producers else graph.consumers.get(tensor, [])
        if users and tensor not in (*graph.inputs, *graph.outputs):
            verb = "makes" if tensor in graph.producers else "reads"
            return list(dict.fromkeys(users)), f"It names the tensor {graph.tensors[tensor].name!r}, which it {verb}."
    nodes = [index for index, node in enumerate(graph.nodes) if node.op in ops]
    return nodes, f"It names {listed(ops)}, of which the file has {len(nodes):,}."
