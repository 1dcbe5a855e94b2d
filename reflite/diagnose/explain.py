"""The main job: what is wrong, where, why, and what to do."""

import os
from dataclasses import dataclass, field
from pathlib import Path

from typing_extensions import Unpack

from reflite.assessment.assess import assess
from reflite.assessment.budget import STATIC, Budget
from reflite.assessment.case import Case
from reflite.assessment.log.without_model import from_log_alone
from reflite.caller.got import Got, GotSource, read_got
from reflite.deadline import OutOfTime, within
from reflite.errors import UsageError
from reflite.inputs.feed import Feed, Given, GivenShapes, feeds_for
from reflite.inputs.samples import Samples
from reflite.issues.effect import Basis, Result, result_of, worst_result
from reflite.issues.finding import SEVERITIES, Finding, not_run
from reflite.logs.claims import Log, parse_log, read_log
from reflite.measure.coverage import Coverage
from reflite.model.format.read import ModelSource, load
from reflite.notebook import html_table
from reflite.policy.outputs import Policy
from reflite.targets.target import Target, TargetOptions

LogSource = str | os.PathLike[str] | None
"""A log's text, or the path of its file as a `Path`."""


@dataclass(frozen=True, repr=False)
class Explanation:
    """What `explain` finds."""

    findings: tuple[Finding, ...]
    """The root cause first."""
    case: Case | None = None
    """What was examined, with what the log gave away of the release, the delegate and the sizes."""
    coverage: Coverage = field(default_factory=Coverage)
    result: Result = "unknown"
    basis: Basis = "table"

    @property
    def faults(self) -> tuple[Finding, ...]:
        """The findings that are more than notes."""
        return tuple(finding for finding in self.findings if finding.severity != "note")

    def __repr__(self) -> str:
        return f"<Explanation: {self.faults[0]!r}>" if self.faults else f"<Explanation: no fault found, {self.result}>"

    def _repr_html_(self) -> str:
        rows = ((f.severity, f.code, "" if f.node is None else f.node, f.message, f.remedy) for f in self.findings)
        return html_table(self, ("severity", "code", "node", "cause", "remedy"), rows, len(self.findings))


def explain(
    model: ModelSource | None = None,
    inputs: Given = None,
    *,
    log: LogSource = None,
    got: GotSource = None,
    shapes: GivenShapes = None,
    normalize: str | None = None,
    seed: int = 0,
    static: bool = False,
    seconds: float | None = None,
    tolerance: float | None = None,
    float_model: ModelSource | None = None,
    signature: str | None = None,
    samples: Samples = None,
    **target: Unpack[TargetOptions],
) -> Explanation:
    """Find what is wrong from a model, a log, or both.

    The model is run on reflite's kernels, and on the target's real runtime if that is installed. With `static`, nothing
    is run. `tolerance` is how far an output may be off, as a share of its scale. `float_model` is the model that this
    one was quantized from, which lets the weights' rounding count too. What `seconds` leave undone is unknown.
    `got` holds the numbers that an app got for these `inputs`, even just the first few: its mistakes are then sought.
    """
    asked, parsed = Target.of(**target), parsed_log(log)
    numbers = None if got is None else read_got(got)
    if numbers and (model is None or static):
        raise UsageError("--got replays the model, so it needs the model and cannot be --static.")
    if model is None:
        return _of_log_alone(parsed)
    model = load(model)
    with within(seconds):
        feeds = feeds_for(model, inputs, shapes, normalize, signature=signature, samples=samples)
        of_the_app = [_replayed(feeds[0], numbers, Policy(tolerance))] if numbers else []
        assessment = assess(
            model,
            asked,
            feeds,
            policy=Policy(tolerance),
            budget=STATIC if static else Budget(),
            seed=seed,
            log=parsed,
            float_model=None if float_model is None else load(float_model),
        )
    case = assessment.parts[0].case
    # Numbers that no mistake explains may be due to a fault of the model on its target, which then comes first.
    findings = sorted([*assessment.findings, *of_the_app], key=lambda f: (SEVERITIES.index(f.severity), not f.mistakes))
    result = worst_result([assessment.result, result_of(finding.effect for finding in of_the_app)])
    return Explanation(tuple(findings), case, assessment.coverage, result, assessment.basis)


def _replayed(feed: Feed, got: Got, policy: Policy) -> Finding:
    from reflite.caller.replay import replayed

    try:
        return replayed(feed, got, policy)
    except OutOfTime as stop:
        return not_run(f"the app's numbers, since {stop}", stop.remedy)


def parsed_log(log: LogSource) -> Log | None:
    if log is None:
        return None
    return parse_log(log if isinstance(log, str) else read_log(Path(log)))


def _of_log_alone(log: Log | None) -> Explanation:
    if log is None:
        raise UsageError("There is nothing to explain. Give a model, a log with --log, or both.")
    if not (findings := tuple(from_log_alone(log))):
        raise UsageError("The log holds no TFLite error that reflite knows. Give the whole log, and the model too.")
    result = result_of(["unknown", *(finding.effect for finding in findings)])
    return Explanation(findings, coverage=Coverage(not_examined=("the model",)), result=result)
