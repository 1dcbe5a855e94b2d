"""One model on each of its targets: the assessments as rows of a table."""

import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from reflite import deadline
from reflite.assessment.assess import Assessment, assess
from reflite.assessment.reference import Reference, work_of
from reflite.checking.settings import Settings
from reflite.errors import RefliteError
from reflite.inputs.feed import Feed, feeds_for
from reflite.issues import rules
from reflite.issues.effect import Basis, Result, result_of
from reflite.issues.finding import Finding, counted, flattened
from reflite.measure.coverage import Coverage
from reflite.model.binding import has_quantized_tensors
from reflite.model.format.read import load
from reflite.model.graph import Model
from reflite.policy.outputs import Policy, percent
from reflite.runtime.program import Program
from reflite.targets.names import name_of
from reflite.targets.target import Target

_MOST_WORK_TO_REPAIR = 1 << 30
"""For a larger model, a repair takes many times as long as the verdict."""
_NO_MEMORY = "There is not enough memory to examine it. Try --jobs 1."


@dataclass(frozen=True)
class Row:
    """One line of the table of `check`."""

    model: str
    target: str
    result: Result
    why: str
    basis: Basis = "table"
    fixable: bool = False
    """`fix` was tried, and its verified file is right on this target."""
    may_be_fixable: bool = False
    """A repair is known, and trying it would have taken too long."""
    accepted: bool = False
    """Every cause is among the accepted findings."""
    causes: tuple[Finding, ...] = ()
    findings: tuple[Finding, ...] = field(default=(), repr=False)
    coverage: Coverage = field(default_factory=Coverage, repr=False)
    flags: tuple[str, ...] = field(default=(), repr=False)
    """Those that name the target in other commands."""
    name: str | None = field(default=None, repr=False)
    """The target as `--target` takes it."""
    notes: tuple[str, ...] = field(default=(), repr=False)
    """What was done to the given inputs, or left out of them."""
    settings: Settings = field(default_factory=Settings, repr=False, compare=False)
    """Those that held for this model."""

    @property
    def passed(self) -> bool:
        return self.result == "right" or self.accepted


class Column(NamedTuple):
    label: str
    target: Target
    accepted: Collection[str]


@dataclass(frozen=True)
class Job:
    """One model. Its targets share one reference run."""

    model: str
    columns: tuple[Column, ...]
    settings: Settings
    options: dict[str, Any]
    """`inputs`, `shapes`, `signature` and `seed`."""

    @cached_property
    def float_model(self) -> Model | None:
        return load(self.settings.float_model) if self.settings.float_model else None

    def unknown(self, why: str) -> list[Row]:
        return [Row(self.model, column.label, "unknown", why) for column in self.columns]


def rows_of(job: Job) -> Iterator[Row]:
    options, settings = job.options, job.settings
    try:
        model = load(job.model)
        given = options["inputs"], options["shapes"], settings.normalize
        feeds = feeds_for(model, *given, signature=options["signature"], samples=settings.samples)
    except (RefliteError, MemoryError) as error:
        yield from job.unknown(_in_one_line(error))
        return
    reference = Reference()
    rows: Iterable[Row] = (_row_or_excuse(job, column, model, feeds, reference) for column in job.columns)
    if deadline.current().end < math.inf:
        rows = list(rows)  # every verdict comes before any repair
    for column, row in zip(job.columns, rows, strict=True):
        yield _with_repair_tried(job, column, row, model, feeds)


def all_rows_of(job: Job) -> list[Row]:
    return list(rows_of(job))


def _row_or_excuse(job: Job, column: Column, model: Model, feeds: Sequence[Feed], reference: Reference) -> Row:
    try:
        return _row(job, column, model, feeds, reference)
    except (RefliteError, MemoryError) as error:
        return Row(job.model, column.label, "unknown", _in_one_line(error))


def _in_one_line(error: BaseException) -> str:
    return _NO_MEMORY if isinstance(error, MemoryError) else " ".join(str(error).split())


def _row(job: Job, column: Column, model: Model, feeds: Sequence[Feed], reference: Reference) -> Row:
    settings, target, seed = job.settings, column.target, job.options["seed"]
    policy, source = Policy(settings.tolerance), job.float_model
    assessment = assess(model, target, feeds, policy=policy, reference=reference, seed=seed, float_model=source)
    open_causes = [cause for cause in assessment.causes if not cause.is_among(column.accepted)]
    causes = [*open_causes, *(cause for cause in assessment.causes if cause not in open_causes)]
    return Row(
        job.model,
        column.label,
        result_of(cause.effect for cause in open_causes) if open_causes else assessment.result,
        _reason(causes[0]) if causes else "; ".join(_grounds(assessment)),
        assessment.basis,
        accepted=bool(causes) and not open_causes,
        causes=tuple(causes),
        findings=assessment.findings,
        coverage=assessment.coverage,
        flags=tuple(target.flags),
        name=name_of(target),
        notes=tuple(feeds[0].notes),
        settings=replace(settings, samples=settings.samples if isinstance(settings.samples, str) else None),
    )


def _with_repair_tried(job: Job, column: Column, row: Row, model: Model, feeds: Sequence[Feed]) -> Row:
    if row.passed or row.result == "unknown" or not any(map(_may_be_repaired, flattened(row.findings))):
        return row
    if work_of(Program(feeds[0].model).plan(feeds[0].shapes)) > _MOST_WORK_TO_REPAIR:
        return replace(row, may_be_fixable=True)
    from reflite.repair.fix import fix

    options: dict[str, Any] = {"seed": job.options["seed"], "tolerance": job.settings.tolerance}
    try:
        fixed = fix(model, list(feeds), float_model=job.float_model, **options, **column.target.options)
    except (RefliteError, MemoryError):
        return replace(row, may_be_fixable=True)
    if fixed.result == "unknown" and deadline.current().remaining <= 0:
        return replace(row, may_be_fixable=True)
    is_right = all(cause.is_among(column.accepted) for cause in fixed.causes)
    return replace(row, fixable=fixed.model is not None and is_right)


def _may_be_repaired(finding: Finding) -> bool:
    """The legalizer may find a way where no single rewrite does."""
    is_harmful = finding.effect in ("fails", "wrong") or finding.is_latent
    return is_harmful and (finding.fixable or bool(finding.defect) or finding.rule.legalized)


def _reason(cause: Finding) -> str:
    reason = f"{cause.title}, in {cause.layer}" if cause.layer else cause.title
    return f"{reason}. {cause.remedy.rstrip('.')}" if cause.effect == "unknown" else reason


def _grounds(assessment: Assessment) -> Iterator[str]:
    """What "right" rests on."""
    case, coverage = assessment.parts[0].case, assessment.coverage
    noun = "sample" if case.feed.stream else "input"
    inputs = counted(len(case.observed.judged), f"generated {noun}" if case.feed.is_random else noun)
    yield inputs if assessment.trials else f"{inputs}, run on reflite's kernels"
    if case.feed.is_given_noise and has_quantized_tensors(case.model) and not coverage.quality:
        yield "random bytes cannot show the loss from quantization"
    yield from coverage.quality[:1]
    if halves := [trial.error for trial in assessment.trials if trial.variant.uses_float16]:
        yield f"{percent(max(halves))} off in float16"
    if drifts := [trial.error for trial in assessment.trials if trial.went_wrong]:
        yield f"each node agrees, and their rounding adds up to {percent(max(drifts))}"
    if case.target.delegate:
        yield f"{len(case.verdict.delegated):,} of {len(case.verdict.nodes):,} nodes on the GPU"
    if case.target.is_compiled:
        left = (finding.title for finding in flattened(assessment.findings) if finding.rule is rules.LEFT_ON_CPU)
        yield next(left, "the compiler takes every node")
    if coverage.nodes_run < coverage.nodes:
        yield f"only {coverage.nodes_run:,} of {coverage.nodes:,} nodes ran"
    for finding in flattened(assessment.findings):
        if finding.is_latent:
            yield f"note: {finding.title} [{finding.defect or finding.code}]"
            break
