"""Keeping the fewest nodes in float that bring the outputs within a tolerance."""

import json
import re
from collections.abc import Collection, Sequence
from dataclasses import replace
from functools import cache, partial

from reflite.assessment.quantized.meaning import with_ends_of
from reflite.assessment.quantized.rounding import Roundings
from reflite.errors import UsageError
from reflite.issues.finding import listed
from reflite.minimize import few_that_suffice
from reflite.model.edit import replace_nodes
from reflite.model.graph import Model
from reflite.rewrites.change import Baseline, Repair
from reflite.rewrites.dequantize import compute_in_float, is_quantized
from reflite.runtime.plan import Plan
from reflite.runtime.program import Program
from reflite.runtime.site import Site

_MOST_TRIALS = 64


def with_float_nodes(plan: Plan, twin: Model, nodes: Collection[int]) -> Model:
    """A tensor between two such nodes is not rounded. Their constants are the twin's."""
    graph, tensors, specs = plan.graph, list(plan.graph.tensors), list(plan.specs)
    inner = {t for index in nodes for t in graph.nodes[index].outputs if t not in graph.outputs}
    inner = {t for t in inner if all(reader in nodes for reader in graph.consumers.get(t, ()))}
    real = Program(twin).plan().specs
    for tensor in {t for index in nodes for t in graph.nodes[index].inputs if t >= 0 and specs[t].constant}:
        if is_quantized(specs[tensor]) and all(reader in nodes for reader in graph.consumers[tensor]):
            tensors[tensor], specs[tensor] = twin.main.tensors[tensor], real[tensor]
    model = plan.model.with_subgraph(0, replace(graph, tensors=tuple(tensors)))
    return replace_nodes(model, 0, specs, dict.fromkeys(nodes, partial(compute_in_float, stay_float=inner)))


def kept_in_float(
    roundings: Roundings, ranked: Sequence[Site], tolerance: float, trials: int
) -> tuple[Repair | None, str]:
    """The repair and the quantizer's setting for it, or else how near it came."""
    plan, twin = ranked[0].plan, roundings.twin.model

    @cache
    def error(nodes: frozenset[int]) -> float:
        try:
            return roundings.error_of(Program(with_float_nodes(plan, twin, nodes)))
        except UsageError:  # one of those ops has no float form
            return float("inf")

    def suffices(nodes: Sequence[int]) -> bool:
        return error.cache_info().misses < min(trials, _MOST_TRIALS) and error(frozenset(nodes)) <= tolerance

    every = [site.index for site in ranked]
    if (least := error(frozenset(every))) > tolerance:
        return None, f"Even with every such node in float, the outputs are {least:.2g} of their peak off."
    nodes = frozenset(few_that_suffice(every, suffices))
    kept = [Site(plan, index) for index in sorted(nodes)]
    repair = Repair(
        f"keep {len(kept)} of {len(ranked)} quantized nodes in float32: {listed(kept)}",
        lambda model: with_float_nodes(plan, twin, nodes),
        "requantizes",
        baseline=Baseline(lambda model: Program(with_ends_of(model, twin)), "the model in real numbers"),
        tolerance=tolerance,
        advice=quantizer_setting(kept),
    )
    return repair, f"With {len(kept)} of its {len(ranked)} quantized nodes in float, that is {error(nodes):.2g}."


def quantizer_setting(sites: Sequence[Site]) -> str:
    """ai-edge-quantizer knows a node by the names of its outputs, each with a semicolon after it."""
    graph = sites[0].graph
    scopes = ["".join(f"{graph.tensors[tensor].name};" for tensor in node.outputs) for node in graph.nodes]
    patterns = [_pattern(scopes[s.index], scopes) for s in sites if s.op not in ("QUANTIZE", "DEQUANTIZE")]
    entry = json.dumps({"regex": f"({'|'.join(patterns)})$", "operation": "*", "algorithm_key": "no_quantize"})
    return f"To leave them out in ai-edge-quantizer, end its recipe with: {entry}" if patterns else ""


def _pattern(scope: str, scopes: Sequence[str]) -> str:
    """Converters' names run to hundreds of characters. The last word of two of its parts mostly tells one apart."""
    *parents, last = (re.escape(part.rpartition(".")[2]) for part in scope.split("/"))
    rivals = [other for other in scopes if other != scope and re.search(f"{last}$", other)]
    for pattern in (last, *(f"{parent}/.*{last}" for parent in reversed(parents))):
        if not any(re.search(f"{pattern}$", other) for other in rivals):
            return pattern
    return f"^{re.escape(scope)}"
