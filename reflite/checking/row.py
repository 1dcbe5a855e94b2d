"""One model on one target: right, wrong or fails, and why."""

from collections.abc import Collection, Iterable, Iterator
from dataclasses import dataclass, field, replace
from typing import Any, Literal

from reflite.assessment.case import codes
from reflite.backends.choose import has_real_runtime
from reflite.checking.settings import Settings
from reflite.diagnose.explain import Explanation, explain
from reflite.errors import RefliteError
from reflite.inputs.feed import feeds_for
from reflite.inputs.samples import Samples
from reflite.issues.finding import Effect, Finding
from reflite.measure.coverage import Coverage
from reflite.model.format.read import load
from reflite.targets.names import name_of
from reflite.targets.target import Target

Result = Literal["right", "wrong", "fails", "unknown"]
_WORST_FIRST: tuple[Result, ...] = ("fails", "wrong", "unknown")
_SPOILING = ("not-a-number", "bad-value")


@dataclass(frozen=True)
class Row:
    """One line of the table of `check`."""

    model: str
    target: str
    result: Result
    """`unknown` if the file cannot be read, or a part of it cannot be judged."""
    why: str
    fixable: bool = False
    """`fix` was tried, and its verified file is right on this target."""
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


@dataclass(frozen=True)
class Job:
    model: str
    label: str
    target: Target
    settings: Settings
    accepted: Collection[str]
    is_first: bool
    """The experiments on the model itself are made once, for its first target."""
    options: dict[str, Any]
    """`inputs`, `shapes`, `signature` and `seed`."""


def effect_of(finding: Finding) -> Effect:
    effect = finding.effect or codes()[finding.code].effect
    if finding.severity == "note":
        return "unknown" if effect == "unknown" else "harmless"
    return "fails" if (finding.severity, effect) == ("error", "harmless") else effect


def _causes(findings: Iterable[Finding], accepted: Collection[str]) -> list[Finding]:
    """The worst first, and those that are not accepted before all others."""
    every = (each for root in findings for each in (root, *root.consequences))
    harmful = [each for each in every if effect_of(each) != "harmless"]
    return sorted(harmful, key=lambda each: (each.code in accepted, _WORST_FIRST.index(_result([each]))))


def _result(causes: Iterable[Finding]) -> Result:
    effects = {effect_of(each) for each in causes}
    return next((result for result in _WORST_FIRST if result in effects), "right")


def judged(job: Job) -> Row:
    try:
        return _judged(job)
    except RefliteError as error:
        return Row(job.model, job.label, "unknown", " ".join(str(error).split()))
    except MemoryError:
        return Row(job.model, job.label, "unknown", "There is not enough memory to examine it. Try --jobs 1.")


def _judged(job: Job) -> Row:
    model, settings, target, options = load(job.model), job.settings, job.target, job.options
    feeds = feeds_for(
        model,
        options["inputs"],
        options["shapes"],
        settings.normalize,
        signature=options["signature"],
        samples=settings.samples,
    )
    is_emulated = target.delegate and (target.precision != "fp32" or not feeds[0].is_random)
    runs = job.is_first or is_emulated or _is_another_real_runtime(target)
    asked: dict[str, Any] = {"seed": options["seed"], "tolerance": settings.tolerance, "static": not runs}
    explanation = explain(model, feeds, **asked, **target.options)
    causes = _causes(explanation.findings, job.accepted)
    row = Row(job.model, job.label, "right", _grounds(explanation), findings=explanation.findings, name=name_of(target))
    row = replace(row, coverage=explanation.coverage, flags=tuple(target.flags), notes=tuple(feeds[0].notes))
    row = _with_causes(
        replace(row, settings=replace(settings, samples=_path_of(settings.samples))), causes, job.accepted
    )
    if row.result == "right" and job.is_first and not explanation.coverage.nodes_run and model.main.nodes:
        gaps = explanation.coverage.not_examined
        return replace(row, result="unknown", why=f"it was not run; not examined: {gaps[0] if gaps else 'any value'}")
    if row.passed or row.result == "unknown" or not any(map(_may_be_repaired, causes)):
        return row
    from reflite.repair.fix import fix

    fixed = fix(model, feeds, **asked, **target.options)
    left = [cause for cause in _causes(fixed.remaining, job.accepted) if cause.code not in job.accepted]
    return replace(
        row, fixable=fixed.model is not None and not left and not (fixed.official and fixed.official.still_fails)
    )


def _path_of(samples: Samples) -> str | None:
    return samples if isinstance(samples, str) else None


def _may_be_repaired(cause: Finding) -> bool:
    """The legalizer may find a way where no single rewrite does."""
    return cause.fixable or bool(cause.defect) or codes()[cause.code].progress == "legalizer"


def _is_another_real_runtime(target: Target) -> bool:
    return not target.delegate and has_real_runtime(target)


def _with_causes(row: Row, causes: list[Finding], accepted: Collection[str]) -> Row:
    if not causes:
        return row
    first, is_accepted = causes[0], all(cause.code in accepted for cause in causes)
    result = _result(cause for cause in causes if is_accepted or cause.code not in accepted)
    why = first.title + (f", in {first.layer}" if first.layer else "")
    return replace(row, result=result, why=why, accepted=is_accepted, causes=tuple(causes))


def inheriting(row: Row, first: Row, accepted: Collection[str]) -> Row:
    """What a run on reflite's own kernels shows of the model holds on every target."""
    known = {(cause.code, cause.subgraph, cause.node) for cause in row.causes}
    shown = [
        c
        for c in first.causes
        if c.evidence == "replayed" and not c.defect and (c.code, c.subgraph, c.node) not in known
    ]
    if not shown or not row.coverage.nodes:
        return row
    causes = _causes([replace(cause, consequences=()) for cause in (*row.causes, *shown)], accepted)
    return replace(_with_causes(row, causes, accepted), fixable=first.fixable and (row.fixable or not row.causes))


def _grounds(explanation: Explanation) -> str:
    return "; ".join(_facts(explanation))


def _facts(explanation: Explanation) -> Iterator[str]:
    case, coverage = explanation.case, explanation.coverage
    assert case
    inputs = f"{coverage.inputs:,} {'generated ' * case.feed.is_random}input{'s' * (coverage.inputs != 1)}"
    if not case.target.delegate and case.tally.measured:
        yield f"measured on {inputs}" if coverage.inputs == 1 else f"ran {inputs}, and measured the first"
    elif case.tally.float16_error is not None:
        yield f"emulated, {case.tally.float16_error:.2%} from float32"
    else:
        yield "by the tables, not run there"
    if case.target.delegate:
        yield f"{len(case.verdict.delegated):,} of {len(case.verdict.nodes):,} nodes on the GPU"
    for finding in explanation.findings:  # on generated inputs these are notes, and leave the run without worth
        if finding.code in _SPOILING and case.feed.is_random:
            yield f"but {finding.title}: give real inputs"
            break
    if 0 < coverage.nodes_run < coverage.nodes:
        yield f"only {coverage.nodes_run:,} of {coverage.nodes:,} nodes ran"
