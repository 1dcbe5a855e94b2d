"""Most bindings run a GPU in float16 unless told otherwise. So that is examined when no precision is named."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

from reflite.assessment.case import Case, experiment
from reflite.assessment.checks import float16
from reflite.issues.finding import Finding


@experiment()
def assumed_float16(case: Case, found: Sequence[Finding]) -> Iterator[Finding]:
    if case.target.delegate is None or case.target.precision is not None:
        return
    if case.observed.spare_runs < float16.RUNS_OF_AN_EMULATION:
        case.tally.not_examined.append("float16, which most apps use on the GPU (add --precision fp16)")
        return
    assumed = replace(case, target=replace(case.target, precision="fp16"))
    for finding in (*float16.constants(assumed), *float16.values(assumed, found)):
        yield replace(
            finding,
            severity="note" if finding.severity == "note" else "warning",
            cause=f"{finding.cause} No precision was named, and most apps run the GPU in float16.",
            remedy=finding.remedy
            + (" With --precision fp16, `reflite fix` tries a repair." if finding.fixable else ""),
            repair=None,
        )
