"""The node that a log points at, in words that reflite does not know."""

from collections.abc import Sequence

from reflite.assessment.case import Case
from reflite.issues import rules
from reflite.issues.finding import Finding, listed, located
from reflite.logs.claims import Claim
from reflite.logs.mentions import failing_lines, nodes_numbered, ops_named, tensors_named
from reflite.model.graph import Subgraph
from reflite.runtime.site import Site


def pointed_at(case: Case, claims: Sequence[Claim]) -> Finding | None:
    """By the first failing line that names something in the file."""
    for line in failing_lines(case.log.text):
        nodes, ground = _nodes_named(line, case.model.main)
        if not nodes:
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
