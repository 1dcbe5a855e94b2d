"""Nodes that reach no output, and variables that nothing assigns."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from reflite.assessment.case import Case, check, refusals
from reflite.issues import rules
from reflite.issues.finding import Finding, located, other_nodes_text, sentence
from reflite.kernels.contract import OPS, Op, Prepared
from reflite.kernels.spec import Spec
from reflite.model.edit import without_unused_tensors
from reflite.model.graph import ABSENT, Model, Node, Subgraph
from reflite.rewrites.change import Repair, with_kernels
from reflite.runtime.site import Site


@check
def dead_nodes(case: Case) -> Iterator[Finding]:
    dead = [Site(case.plan, index) for index in _dead(case.model)]
    if not dead:
        return
    callees = {number: site for site in dead for number in site.node.called_subgraphs}
    places = {site.place: site for site in dead}
    failing = [
        (e, site)
        for e in refusals(case.plans)
        if (site := places.get((e.subgraph, e.index)) or callees.get(e.subgraph))
    ]
    first = failing[0][1] if failing else dead[0]
    sites = [first, *(site for site in dead if site is not first)]
    why = f" It cannot be prepared, and so the whole model fails. {sentence(failing[0][0].reason)}" if failing else ""
    baseline = with_kernels(dead, _idle, "doing nothing")
    repair = Repair("drop the nodes that reach no output", _without_dead_nodes, baseline=baseline)
    yield Finding(
        rules.DEAD_NODE,
        "error" if failing else "note",
        f"{first} is dead: no output depends on it",
        f"The runtime prepares and runs it all the same.{why}{other_nodes_text(sites)}",
        "If an output was meant to depend on it, the export lost that. Otherwise it can go.",
        repair=repair,
        own_effect="fails" if failing else None,
        claims=(*case.claims_at(sites), *case.log.of("xnnpack")) if failing else (),
        covers=tuple((error.subgraph, error.index) for error, _ in failing),
        **located(sites),
    )


def _dead(model: Model) -> list[int]:
    graph = model.main
    needed = {*graph.outputs, *(index for s in model.signatures if s.subgraph == 0 for _, index in s.outputs)}
    dead = []
    for index, node in reversed(list(enumerate(graph.nodes))):
        if needed.isdisjoint(node.outputs) and not _has_effects(model, graph, node):
            dead.append(index)
        else:
            needed.update(node.inputs)
    return dead[::-1]


def _has_effects(model: Model, graph: Subgraph, node: Node) -> bool:
    if node.op not in OPS or OPS[node.op].wants("state"):
        return True
    callees = (model.subgraphs[number] for number in node.called_subgraphs)
    holds_state = any(graph.tensors[tensor].is_variable for tensor in node.inputs if tensor != ABSENT)
    return holds_state or any(_has_effects(model, callee, inner) for callee in callees for inner in callee.nodes)


def _idle(site: Site) -> Op:
    def prepare(*inputs: Spec | None, outs: list[Spec]) -> Prepared:
        return Prepared([out.like([0]) for out in outs], lambda *arrays: [np.zeros(0, out.dtype) for out in outs])

    return Op(site.op, prepare)


def _without_dead_nodes(model: Model) -> Model:
    """A subgraph that only they called is emptied, since a delegate would still look at it."""
    dead, graph = set(_dead(model)), model.main
    orphans = {number for index in dead for number in graph.nodes[index].called_subgraphs}
    model = model.with_subgraph(0, replace(graph, nodes=tuple(n for i, n in enumerate(graph.nodes) if i not in dead)))
    orphans -= {
        0,
        *(s.subgraph for s in model.signatures),
        *(n for *_, node in model.all_nodes() for n in node.called_subgraphs),
    }
    for number in orphans:
        model = model.with_subgraph(
            number, without_unused_tensors(replace(model.subgraphs[number], nodes=(), outputs=()))[0]
        )
    return model


@check
def unassigned_variables(case: Case) -> Iterator[Finding]:
    def name_at(site: Site) -> object:
        handle = site.producer()
        return (
            (handle.option("container"), handle.option("shared_name")) if handle and handle.op == "VAR_HANDLE" else None
        )

    assigned = {name_at(site) for site in case.sites("ASSIGN_VARIABLE")}
    if None in assigned:  # a handle that comes from a caller may be any variable's
        return
    if sites := [site for site in case.sites("READ_VARIABLE") if name_at(site) not in (None, *assigned)]:
        yield Finding(
            rules.UNASSIGNED_VARIABLE,
            "error",
            f"{sites[0]} reads a variable that nothing assigns",
            "No node of any subgraph stores a value in it. If these variables were the model's weights, the file does "
            f"not hold them.{other_nodes_text(sites)}",
            "Freeze the variables before converting. With Keras 3, convert from the folder that model.export() writes.",
            claims=case.claims_at(sites),
            **located(sites),
        )
