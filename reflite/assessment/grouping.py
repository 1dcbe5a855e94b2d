"""Putting findings in order: the root cause first, with what follows from it beneath."""

from collections.abc import Iterable, Sequence
from dataclasses import replace

from reflite.assessment.case import Case
from reflite.issues import rules
from reflite.issues.finding import SEVERITIES, Finding, flattened
from reflite.model.layers import layer_of


def ranked(findings: Iterable[Finding]) -> list[Finding]:
    def rank(finding: Finding) -> tuple[int, bool, bool, int]:
        is_of_another_runtime = bool(finding.defect) and finding.effect == "none"
        return (
            SEVERITIES.index(finding.severity),
            not finding.claims,
            is_of_another_runtime,
            rules.position(finding.rule),
        )

    return sorted(findings, key=rank)


def folded(findings: Sequence[Finding]) -> tuple[Finding, ...]:
    """A finding at a node that an earlier one already accounts for goes under it, unless it has its own repair."""
    roots: list[Finding] = []
    for finding in findings:
        position = next((n for n, root in enumerate(roots) if _follows_from(finding, root)), None)
        if position is None:
            roots.append(finding)
        else:
            roots[position] = replace(roots[position], consequences=(*roots[position].consequences, finding))
    return tuple(roots)


def _follows_from(finding: Finding, root: Finding) -> bool:
    if root.severity == "note" or (finding.fixable and not root.fixable):
        return False
    if (finding.subgraph, finding.node) in root.covers:
        return True
    is_same_graph = finding.node is not None and finding.subgraph == root.subgraph
    return is_same_graph and finding.node in (root.blamed_node, *root.nodes)


def merged(parts: Sequence[tuple[Case, Sequence[Finding]]]) -> tuple[Finding, ...]:
    """The findings of every signature, by the file's own numbers. The first part has seen all subgraphs' nodes."""
    found: list[Finding] = []
    said: set[tuple[object, ...]] = set()
    for case, findings in parts:
        renumbered = [_in_file(finding, case) for finding in findings]
        found += [root for root in renumbered if any(said.isdisjoint(_keys(each)) for each in flattened([root]))]
        said.update(key for finding in flattened(renumbered) for key in _keys(finding))
    return tuple(sorted(found, key=lambda finding: SEVERITIES.index(finding.severity)))


def _keys(finding: Finding) -> list[tuple[object, ...]]:
    places: list[object] = [(finding.subgraph, node) for node in (*finding.nodes, finding.node) if node is not None]
    return [(finding.code, finding.effect, place) for place in places or [finding.cause]]


def with_its_signature(finding: Finding, case: Case) -> Finding:
    """A node's number alone would be taken for one in the first signature."""
    entry = case.feed.entry
    if finding.node is None or not entry.subgraph:
        return finding
    return replace(finding, title=f"{finding.title}, in signature {entry.name!r}")


def _in_file(finding: Finding, case: Case) -> Finding:
    consequences = tuple(_in_file(each, case) for each in finding.consequences)
    if finding.node is None:
        return replace(finding, subgraph=0, consequences=consequences)
    return replace(
        with_its_signature(finding, case),
        subgraph=case.feed.entry.number(finding.subgraph),
        layer=layer_of(case.model, finding.subgraph, finding.node) or None,
        consequences=consequences,
    )
