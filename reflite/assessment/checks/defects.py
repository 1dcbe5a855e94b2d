"""Nodes that the table of defects knows. Those of a GPU come with its verdict."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace

from reflite.assessment.case import Case, check, numbers_proof, refusals, shape_chain
from reflite.assessment.log.hypotheses import claims_due_to, replayed_plans
from reflite.issues.effect import Effect
from reflite.issues.finding import Finding, Severity, located, other_nodes_text
from reflite.issues.rules import rule_of
from reflite.model.walk import upstream
from reflite.rewrites.change import REWRITES, first_of, repair_of, with_kernels
from reflite.runtime.failure import NodeError
from reflite.runtime.program import Program
from reflite.runtime.site import Site
from reflite.targets.defects.defect import Defect, all_defects
from reflite.targets.defects.where import Stacks
from reflite.targets.target import Target

_VERBS = {"wrong": "goes wrong", "crash": "can crash", "error": "fails"}


@check
def known_defects(case: Case) -> Iterator[Finding]:
    table = tuple(each for each in all_defects(gpu=False) if each.on.is_cpu and _is_worth_saying(case, each))
    for defect, sites in _sites_of(case, table).items():
        if on_cpu := [site for site in sites if not _is_on_gpu(case, site)]:
            finding = defect_finding(case, defect, on_cpu)
            yield _with_replay(case, defect, on_cpu, finding) if defect.replay and defect.on(case.target) else finding
        elif defect.is_copied:
            yield defect_finding(case, defect, sites).as_latent("The GPU takes that node, so it differs from the CPU.")


def _is_on_gpu(case: Case, site: Site) -> bool:
    if not case.target.delegate or case.verdict.error or site.plan.number:
        return False
    return site.index in case.verdict.delegated


def _is_worth_saying(case: Case, defect: Defect) -> bool:
    """Of a runtime that nobody named, only the log or the user can raise a defect."""
    if _is_usual(case, defect):
        return True
    is_asked_for = not case.also.isdisjoint((defect.code, defect.finding))
    return defect.on.is_possible(case.target) and (is_asked_for or bool(claims_due_to(case, defect)))


def _needs_xnnpack(case: Case, defect: Defect) -> bool:
    """The model is right as it is, but does not even start in an app that turns XNNPACK off."""
    is_refused = defect.effect == "error" and defect.on(replace(case.target, kernels="builtin"))
    return is_refused and not defect.on(case.target)


def _sites_of(case: Case, table: tuple[Defect, ...]) -> dict[Defect, list[Site]]:
    by_op = {op: [each for each in table if op in each.ops or not each.ops] for op in {s.op for s in case.sites()}}
    found = {(each, site.place) for site in case.sites() for each in by_op[site.op] if each.applies(site)}
    if not case.feed.is_random and case.observed.usable:  # generated values would prove nothing about the user's
        found |= {(each, place) for each, place in _triggered(case, table) if each in table}
    places: dict[Defect, list[Site]] = {}
    for each, (subgraph, index) in sorted(found, key=lambda pair: (table.index(pair[0]), pair[1])):
        places.setdefault(each, []).append(Site(case.plans[subgraph], index))
    return places


def _triggered(case: Case, table: tuple[Defect, ...]) -> set[tuple[Defect, tuple[int, int]]]:
    """The default targets share one pass over the samples."""
    plain = replace(case, target=Target())
    on_cpus = (each for each in all_defects(gpu=False) if each.on.is_cpu)
    shared = tuple(d for d in on_cpus if d in table or isinstance(d.on, Stacks) or _is_usual(plain, d))
    by_op = {op: [each for each in shared if op in each.ops or not each.ops] for op in {s.op for s in case.sites()}}
    return case.reference.once(case.feed, shared, lambda: _triggered_by_values(case, by_op))


def _is_usual(case: Case, defect: Defect) -> bool:
    return defect.on(case.target) or _needs_xnnpack(case, defect)


def _triggered_by_values(case: Case, by_op: Mapping[str, list[Defect]]) -> set[tuple[Defect, tuple[int, int]]]:
    program, found = Program(case.model), set()
    for call in case.feed.calls(case.seed):
        with suppress(NodeError):  # another check reports that
            for step in program.steps(program.start(call.arrays)):
                pairs = zip((*step.node.inputs, *step.node.outputs), (*step.inputs, *step.outputs), strict=True)
                site = Site(step.frame.plan, step.number).holding({t: x for t, x in pairs if x is not None})
                found |= {(each, site.place) for each in by_op[site.op] if each.applies(site)}
    return found


def defect_finding(case: Case, defect: Defect, sites: list[Site]) -> Finding:
    on, target, claims = defect.on, case.target, claims_due_to(case, defect)
    repair = repair_of(sites, first_of(*filter(None, [defect.workaround]), *REWRITES))
    if repair and defect.definition:
        repair = replace(repair, baseline=with_kernels(sites, defect.definition))
    who = target.release if on(target) and target.release else on.who_in_a_sentence
    named = f" This is the known defect {defect.code}." if defect.finding else ""
    effect: Effect = "wrong" if defect.effect == "wrong" else "fails"
    might = f"If the app ships one of those, add --runtime {on.newest.series}." if on.newest else on.remedy
    return Finding(
        rule_of(defect),
        _severity(case, defect, is_logged=bool(claims)),
        f"{sites[0]} {_VERBS[defect.effect]} on {who}",
        " ".join(filter(None, [defect.description, defect.detail(sites[0])])) + named + other_nodes_text(sites),
        on.remedy if on(target) else might,
        defect=defect.code,
        own_effect=effect if on(target) or claims else "none",
        evidence=defect.evidence_on(None),
        repair=repair,
        claims=claims,
        **located(sites),
    )


def _severity(case: Case, defect: Defect, is_logged: bool) -> Severity:
    if not defect.on(case.target):
        return "warning" if is_logged or _needs_xnnpack(case, defect) else "note"
    # Today's defects may depend on the processor.
    is_certain = is_logged or defect.is_copied or not defect.on(Target())
    return "error" if is_certain else "warning"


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
            own_effect="fails",
            blamed_node=error.index,
            chain=shape_chain(
                {"in the file": sound, f"on {defect.on.newest} and older" if defect.on.newest else "replayed": broken},
                culprit.index,
                error.index,
            ),
            **located(ordered),
        )
    return replace(finding, proof="No later node need object, so the results can be wrong with no error at all.")
