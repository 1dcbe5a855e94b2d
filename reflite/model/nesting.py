"""How subgraphs call each other."""

from reflite import limits
from reflite.errors import ModelFileError
from reflite.model.graph import Model


def require_finite_nesting(model: Model) -> None:
    """Refuse calls to missing subgraphs, recursion, and nesting past the limit."""
    count = len(model.subgraphs)
    calls = [{callee for node in graph.nodes for callee in node.called_subgraphs} for graph in model.subgraphs]
    if missing := {callee for callees in calls for callee in callees if not 0 <= callee < count}:
        raise ModelFileError(f"A node calls subgraph {min(missing)}, but the model has {count}. Export it again.")
    level, depth = set(range(count)), 0
    while deeper := {callee for caller in level for callee in calls[caller]}:
        if deeper == level:
            raise ModelFileError(f"Subgraph {min(level)} is called recursively, which cannot run. Export it again.")
        level, depth = deeper, depth + 1
        limits.enforce("nesting", depth, "The model")
