"""Nodes that the table of defects knows. Those of a GPU come with its verdict."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace

from reflite.assessment.case import Case, check, numbers_proof, refusals, shape_chain
from reflite.assessment.log.hypotheses import claims_due_to, replayed_plans
from reflite.issues.finding import Finding, Severity, located, other_nodes_text
from reflite.model.walk import upstream
from reflite.rewrites.change import REWRITES, first_of, repair_of, with_kernels
from reflite.runtime.failure import NodeError
from reflite.runtime.program import Program
from reflite.runtime.site import Site
from reflite.targets.defects.defect import Defect, all_defects
from reflite.targets.target import Target

_VERBS = {"wrong": "goes wrong", "crash": "can crash", "error": "fails"}


@check(
    official_bug="The node is valid, and an official kernel of the current release gets it wrong.",
    cpu_backend="XNNPACK or Arm NN refuses a node that the builtin kernels run.",
)
def known_defects(case: Case) -> Iterator[Finding]:
    table = [each for each in all_defects(gpu=False) if each.on.is_cpu and _is_worth_saying(case, each)]
    for defect, sites in _sites_of(case, table).items():
        finding = defect_finding(case, defect, sites)
        yield _with_replay(case, defect, sites, finding) if defect.replay and defect.on(case.target) else finding


def _is_worth_saying(case: Case, defect: Defect) -> bool:
    """Of an old release that nobody named, only a silent defect is, and only if that release can load the file."""
    if defect.on(case.target) or not defect.on.is_possible(case.target):
        return defect.on(case.target)
    return defect.on.newest is None or (defect.effect == "wrong" and Target(defect.on.newest).loads(case.model))


def _sites_of(case: Case, table: list[Defect]) -> dict[Defect, list[Site]]:
    by_op = {op: [each for each in table if op in each.ops or not each.ops] for op in {s.op for s in case.sites()}}
    found: dict[Defect, dict[tuple[int, int], Site]] = {each: {} for each in table}
    for site in case.sites():
        for each in by_op[site.op]:
            if each.applies(site):
                found[each][site.place] = site
    for site in _with_values(case):
        for each in by_op[site.op]:
            if site.place not in found[each] and each.applies(site):
                found[each][site.place] = Site(case.plans[site.plan.number], site.index)
    return {each: [sites[place] for place in sorted(sites)] for each, sites in found.items() if sites}


def _with_values(case: Case) -> Iterator[Site]:
    """Some defects depend on values. Random ones would prove nothing about the user's."""
    if case.feed.is_random or not case.observed.spare_runs:
        return
    program = Program(case.model)
    with suppress(NodeError):  # another check reports that
        for step in program.steps(program.start(case.feed.arrays(case.seed))):
            pairs = zip((*step.node.inputs, *step.node.outputs), (*step.inputs, *step.outputs), strict=True)
            yield Site(step.frame.plan, step.number).holding({t: value for t, value in pairs if value is not None})


def defect_finding(case: Case, defect: Defect, sites: list[Site]) -> Finding:
    on, target, claims = defect.on, case.target, claims_due_to(case, defect)
    is_certain = claims or defect.is_copied or not on(Target())
    severity: Severity = ("error" if is_certain else "warning") if on(target) else "warning" if claims else "note"
    repair = repair_of(sites, first_of(*filter(None, [defect.workaround]), *REWRITES))
    if repair and defect.definition:
        repair = replace(repair, baseline=with_kernels(sites, defect.definition))
    who = (
        target.release
        if on(target) and target.release
        else on.who.replace("Runtimes", "runtimes").replace("The", "the")
    )
    named = f" This is the known defect {defect.code}." if defect.finding else ""
    might = f"If the app ships one of those, add --runtime {on.newest.series}." if on.newest else on.remedy
    return Finding(
        defect.finding or defect.code,
        severity,
        f"{sites[0]} {_VERBS[defect.effect]} on {who}",
        " ".join(filter(None, [defect.description, defect.detail(sites[0])])) + named + other_nodes_text(sites),
        on.remedy if on(target) else might,
        defect=defect.code,
        effect="wrong" if defect.effect == "wrong" else "fails",
        evidence=defect.evidence_on(None),
        repair=repair,
        claims=claims,
        **located(sites),
    )


def _with_replay(case: Case, defect: Defect, sites: list[Site], finding: Finding) -> Finding:
    """Follow the defect to the node that would get the blame."""
    replayed = replayed_plans(case, [defect])
    anyway = {(error.subgraph, error.index) for error in refusals(case.plans)}
    errors = [error for error in refusals(replayed) if (error.subgraph, error.index) not in anyway]
    for error in sorted(errors, key=lambda error: not case.claims_about(error))[:1]:
        sound, broken = case.plans[error.subgraph], replayed[error.subgraph]
        above = upstream(sound.graph, error.index)
        culprits = [site for site in sites if site.plan is sound and site.index in above]
        culprits.sort(key=lambda site: site.output.dims == Site(broken, site.index).output.dims)
        if not culprits:
            continue
        culprit = culprits[0]
        ordered = [culprit, *(site for site in sites if site is not culprit)]
        blamed = f", not node {error.index} ({error.node.op})" if error.index != culprit.index else ""
        return replace(
            finding,
            title=f"{culprit} is the cause{blamed}",
            cause=defect.description + other_nodes_text(ordered),
            proof=numbers_proof(error, finding.claims, "Replaying that bug"),
            evidence="replayed",
            effect="fails",
            blamed_node=error.index,
            chain=shape_chain(
                {"in the file": sound, f"on {defect.on.newest} and older" if defect.on.newest else "replayed": broken},
                culprit.index,
                error.index,
            ),
            **located(ordered),
        )
    return replace(finding, proof="No later node need object, so the results can be wrong with no error at all.")
