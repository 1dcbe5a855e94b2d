"""The main job: what is wrong, where, why, and what to do."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from typing_extensions import Unpack

from reflite.assessment import checks
from reflite.assessment.case import CHECKS, Case, Code, codes, declare, experiments
from reflite.assessment.log.contradictions import INCIDENTAL, foreign_log, unexplained, unread
from reflite.assessment.log.hypotheses import refined
from reflite.assessment.log.without_model import from_log_alone
from reflite.chance import same_draws
from reflite.errors import UsageError
from reflite.inputs.feed import Given, GivenShapes, feeds_for
from reflite.inputs.samples import Samples
from reflite.issues.finding import SEVERITIES, Finding, listed
from reflite.logs.claims import Log, parse_log, read_log
from reflite.measure.coverage import Coverage, Tally
from reflite.model.entries import entries
from reflite.model.format.read import ModelSource, load
from reflite.model.layers import layer_of
from reflite.notebook import html_table
from reflite.plugins import import_all
from reflite.targets.names import label_of
from reflite.targets.releases import CURRENT
from reflite.targets.target import Target, TargetOptions

LogSource = str | os.PathLike[str] | None
"""A log's text, or the path of its file as a `Path`."""

import_all(checks.__name__)

declare(
    foreign_log="No claim of the log is true of this file: it is of another file, or of a mixed build.",
    unexplained=Code("The file and the log cannot decide. The finding says what was ruled out, and what to try.", 10),
)


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` finds."""

    findings: tuple[Finding, ...]
    """The root cause first."""
    case: Case | None = None
    """What was examined, with what the log gave away of the release, the delegate and the sizes."""
    coverage: Coverage = field(default_factory=Coverage)

    @property
    def faults(self) -> tuple[Finding, ...]:
        """The findings that are more than notes."""
        return tuple(finding for finding in self.findings if finding.severity != "note")

    def __repr__(self) -> str:
        return f"<Explanation: {self.faults[0]!r}>" if self.faults else "<Explanation: no fault found>"

    def _repr_html_(self) -> str:
        rows = ((f.severity, f.code, "" if f.node is None else f.node, f.message, f.remedy) for f in self.findings)
        return html_table(self, ("severity", "code", "node", "cause", "remedy"), rows, len(self.findings))


def explain(
    model: ModelSource | None = None,
    inputs: Given = None,
    *,
    log: LogSource = None,
    shapes: GivenShapes = None,
    normalize: str | None = None,
    seed: int = 0,
    static: bool = False,
    tolerance: float | None = None,
    float_model: ModelSource | None = None,
    signature: str | None = None,
    samples: Samples = None,
    **target: Unpack[TargetOptions],
) -> Explanation:
    """Find what is wrong from a model, a log, or both.

    The model is run on reflite's kernels, and on the official runtime if that is installed. With `static`, nothing is
    run. `tolerance` is how far quantization may move an output, as a share of its peak. `float_model` is the model
    that this one was quantized from, which lets the weights' rounding count too.
    """
    device = Target.of(**target)
    parsed = parsed_log(log)
    if model is None:
        return _of_log_alone(parsed if log is not None else None)
    model, tally = load(model), Tally()
    first, *others = feeds_for(model, inputs, shapes, normalize, signature=signature, samples=samples)
    is_narrowed = not others and len(entries(model)) > 1
    source = None if float_model is None else load(float_model)
    case = Case(first, device, parsed, seed, False, static, tolerance, tally, is_narrowed, source)
    parts = [examine(case, log is not None)]
    case = parts[0].case or case
    for feed in others:
        parts.append(examine(replace(case, feed=feed, log=Log(), guessed_shapes=False, only_reachable=True)))
    tally.targets.insert(0, f"the tables for {_tabled(case.target)}")
    tally.signatures += [feed.entry.name for feed in (first, *others)]
    tally.not_examined += case.target.unknowns
    if static:
        tally.not_examined.append("values, since nothing was run (--static)")
    elif generated := [repr(t.name) for n, t in enumerate(first.tensors) if n not in first.given]:
        tally.not_examined.append(
            f"real values of {listed(generated)} (--input)" if first.given else "real inputs (--input)"
        )
    return Explanation(merged(parts), case, tally.coverage(model))


def parsed_log(log: LogSource) -> Log:
    return Log() if log is None else parse_log(log if isinstance(log, str) else read_log(Path(log)))


def _tabled(target: Target) -> str:
    return str(CURRENT) if target == Target() else label_of(target)


def _of_log_alone(log: Log | None) -> Explanation:
    if log is None:
        raise UsageError("There is nothing to explain. Give a model, a log with --log, or both.")
    if not (findings := tuple(from_log_alone(log))):
        raise UsageError("The log holds no TFLite error that reflite knows. Give the whole log, and the model too.")
    return Explanation(findings, coverage=Coverage(not_examined=("the model",)))


def merged(parts: Sequence[Explanation]) -> tuple[Finding, ...]:
    """The findings of every signature, by the file's own numbers. The first part has seen all subgraphs' nodes."""
    found: list[Finding] = []
    said: set[tuple[object, ...]] = set()
    for part in parts:
        assert part.case
        renumbered = [_in_file(finding, part.case) for finding in part.findings]
        found += [finding for finding in renumbered if said.isdisjoint(_keys(finding))]
        said.update(key for root in renumbered for finding in (root, *root.consequences) for key in _keys(finding))
    return tuple(sorted(found, key=lambda finding: SEVERITIES.index(finding.severity)))


def _keys(finding: Finding) -> list[tuple[object, ...]]:
    places = [(finding.code, finding.subgraph, node) for node in (*finding.nodes, finding.node) if node is not None]
    return [*places, *(((finding.code, finding.cause),) if finding.node is None else ())]


def _in_file(finding: Finding, case: Case) -> Finding:
    entry, is_placed = case.feed.entry, finding.node is not None
    return replace(
        finding,
        title=finding.title + (f", in signature {entry.name!r}" if entry.subgraph and is_placed else ""),
        subgraph=entry.number(finding.subgraph) if is_placed else 0,
        layer=(layer_of(case.model, finding.subgraph, finding.node) or None) if finding.node is not None else None,
        consequences=tuple(_in_file(each, case) for each in finding.consequences),
    )


def finding_codes() -> dict[str, str]:
    """What each code means, in alphabetical order."""
    return {name: code.meaning for name, code in sorted(codes().items())}


@same_draws()
def examine(case: Case, has_log: bool = False) -> Explanation:
    if foreign := foreign_log(case):
        return Explanation((foreign,), case)
    case = refined(case)
    findings = [_graded(finding) for check in CHECKS for finding in check(case)]
    for experiment in () if case.static else experiments():
        for finding in experiment(case, list(findings)):  # it may confirm an earlier one, and take its place
            findings = [f for f in findings if not f.defect or (f.defect, f.node) != (finding.defect, finding.node)]
            findings.append(finding)
    covered = [claim for finding in findings for claim in finding.claims]
    left = [claim for claim in case.log.claims if claim not in covered and claim.kind not in INCIDENTAL]
    left = left if left or covered else case.log.of("delegate_node")
    if left:
        # Errors that are printed after the real one are often only its fallout.
        is_fallout = any(finding.claims and finding.severity == "error" for finding in findings)
        findings.append(replace(unexplained(case, left), severity="note" if is_fallout else "warning"))
    elif has_log and not case.log.claims:
        has_cause = any(finding.severity == "error" for finding in findings)
        findings.append(replace(unread(case.log), severity="note") if has_cause else unread(case.log))
    declared = codes(case.static)
    findings.sort(key=lambda f: (SEVERITIES.index(f.severity), not f.claims, declared[f.code].stage))
    return Explanation(_folded(findings), case)


def _graded(finding: Finding) -> Finding:
    """What rests only on other people's reports is a note, unless the user's log bears it out."""
    return replace(finding, severity="note") if finding.evidence == "reported" and not finding.claims else finding


def _folded(findings: Sequence[Finding]) -> tuple[Finding, ...]:
    """A finding at a node that an earlier one already accounts for goes under it, unless it has its own repair."""
    roots: list[Finding] = []
    for finding in findings:
        for position, root in enumerate(roots):
            same_place = finding.node is not None and finding.subgraph == root.subgraph
            is_covered = (finding.subgraph, finding.node) in root.covers
            follows = is_covered or (same_place and finding.node in (root.blamed_node, *root.nodes))
            if follows and root.severity != "note" and (root.fixable or not finding.fixable):
                roots[position] = replace(root, consequences=(*root.consequences, finding))
                break
        else:
            roots.append(finding)
    return tuple(roots)
