"""Nodes that are refused only for a version that another node of their op needs."""

from collections.abc import Iterator

from reflite.assessment.case import Case, check
from reflite.issues import rules
from reflite.issues.finding import Finding, listed, located, other_nodes_text
from reflite.rewrites.change import repair_of
from reflite.rewrites.versions import needed_version, with_its_own_code
from reflite.runtime.site import Site


@check
def shared_op_version(case: Case) -> Iterator[Finding]:
    alike: dict[str, list[Site]] = {}
    for node in case.verdict.refused if case.target.delegate else ():
        site = Site(case.plan, node.index)
        if [rule.rule for rule in node.broken] == ["version-is-known"] and with_its_own_code(site):
            alike.setdefault(site.op, []).append(site)
    for op, sites in alike.items():
        version = sites[0].node.version
        peers = (site for site in case.valid_sites(op) if site.node.version == version)
        origin = next((site for site in peers if needed_version(site) in (None, version)), None)
        because = f", which {origin} needs for {listed([repr(spec) for spec in origin.inputs])}" if origin else ""
        yield Finding(
            rules.SHARED_OP_VERSION,
            "warning",
            f"{sites[0]} is refused by the GPU for a version that it does not need",
            f"Converters give all {op} nodes one op code, here at version {version}{because}. This one uses only "
            f"version {needed_version(sites[0])}.{other_nodes_text(sites)}",
            "Give these nodes an op code of their own, or avoid the newer form in the source model.",
            repair=repair_of(sites, with_its_own_code),
            **located(sites),
        )
