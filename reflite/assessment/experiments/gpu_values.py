"""Defects of a GPU delegate that only some values bring out."""

from collections.abc import Iterator, Sequence
from itertools import islice

from reflite.assessment.case import Case, Code, experiment
from reflite.issues.finding import EVIDENCE, Finding, located, other_nodes_text, sentence
from reflite.rewrites.change import repair_of
from reflite.runtime.site import Site

_REMEDY = "Dump the outputs on the device, and compare: `reflite diff --against dump.npz`."
_RUNS_OF_A_COMPARISON = 4


@experiment(gpu_values=Code("The GPU delegate computes something else on the values that were given.", effect="wrong"))
def brought_out(case: Case, found: Sequence[Finding]) -> Iterator[Finding]:
    if case.target.delegate is None or case.feed.is_random or not case.observed.calls:
        return
    from reflite.precision.expectation import on_values, tried

    delegation = case.target.delegation(case.model, case.feed.shapes)
    calls = (call.arrays for call in case.feed.calls(case.seed))
    shown = on_values(delegation, case.model, calls).verdict.warnings[len(delegation.verdict.warnings) :]
    for code, warning in {each.code: each for each in shown}.items():
        sites = [Site(case.plan, each.node) for each in shown if each.code == code and each.node is not None]
        workaround = next(each.workaround for each in case.target.defects if each.code == code)
        yield Finding(
            "gpu-values",
            "warning",
            f"{sites[0]} goes wrong on the GPU with these inputs",
            f"{sentence(warning.text)} {EVIDENCE[warning.evidence]}{other_nodes_text(sites)}",
            _REMEDY,
            defect=code,
            evidence=warning.evidence,
            repair=repair_of(sites, workaround) if workaround else None,
            **located(sites),
        )
    if shown or delegation.verdict.expect != "right" or not delegation.verdict.delegated:
        return
    most = case.observed.spare_runs // _RUNS_OF_A_COMPARISON
    if most < (count := case.feed.call_count()):
        left = f"{count - most:,} of {count:,} calls"
        case.tally.not_examined.append(f"the GPU's arithmetic in {left} (raise --limit experiment-work)")
    calls = (call.arrays for call in islice(case.feed.calls(case.seed), most))
    verdict, _ = tried(case.target.emulator(case.model, case.feed.shapes), calls)
    for warning in verdict.warnings[len(delegation.verdict.warnings) :]:
        site = Site(case.plan, warning.node or 0)
        title = f"{site} goes wrong on the GPU with these inputs"
        yield Finding("gpu-values", "warning", title, sentence(warning.text), _REMEDY, **located([site]))
