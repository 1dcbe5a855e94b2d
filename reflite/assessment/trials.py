"""One runner on every sample, with each output judged by the policy."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import dataclass, replace

from reflite.assessment.case import Case
from reflite.assessment.reference import Sample
from reflite.assessment.ties import SecondLook
from reflite.backends.local import Local
from reflite.backends.protocol import Backend, Failure, Run
from reflite.compare.lockstep import is_identical
from reflite.errors import UsageError
from reflite.inputs.feed import Call
from reflite.policy.nodes import is_unseeded
from reflite.policy.outputs import OutputError, Reading, is_too_close_to_call
from reflite.targets.target import Target


@dataclass(frozen=True)
class Trial:
    runner: Backend
    samples: int = 0
    """How many ran to their end."""
    call: Call | None = None
    """The one that fails, or else the worst."""
    failure: Failure | None = None
    worst: OutputError | None = None
    is_unsteady: bool = False
    """Two runs on the same inputs gave different outputs."""

    @property
    def variant(self) -> Target:
        return self.runner.target or Target()

    @property
    def error(self) -> float:
        return self.worst.error if self.worst else 0.0

    @property
    def is_estimate(self) -> bool:
        return self.variant.estimates and self.variant.precision == "fp16"

    @property
    def is_cut_short(self) -> bool:
        """The machine or the emulator gave out, which says nothing of the model. A software GPU may take any time."""
        if self.failure is None:
            return False
        is_too_slow = self.failure.kind == "timeout" and bool(self.variant.delegate)
        return self.failure.out_of_memory or self.failure.is_our_own or is_too_slow

    @property
    def went_wrong(self) -> bool:
        return bool(self.failure or self.is_unsteady or (self.worst and self.worst.exceeds_bound))


def trial_of(case: Case, runner: Backend) -> Trial:
    """The samples are consecutive calls of one interpreter, as in an app."""
    trial, session, undecided = Trial(runner), runner.remembering(), list[Sample]()
    with session or nullcontext(), SecondLook(case, runner) as look:
        for sample in case.observed.samples():
            run = run_on(session or runner, case, sample.call)
            if run.failure:
                return replace(trial, call=sample.call, failure=run.failure)
            if not trial.samples and _is_unsteady(case, session or runner, sample.call, run):
                trial = replace(trial, is_unsteady=True)
            errors = _errors(case, runner, sample, run, look)
            if trial.is_estimate and is_too_close_to_call(errors):
                undecided.append(sample)
            else:
                trial = _counting(trial, sample.call, errors)
    exact = Local(replace(trial.variant, estimates=False))
    for sample in undecided:
        if not trial.went_wrong:
            run = run_on(exact, case, sample.call)
            trial = _counting(trial, sample.call, _errors(case, exact, sample, run, SecondLook(case, exact)))
    return trial


def trial_on(case: Case, runner: Backend, session: Backend, sample: Sample) -> Trial:
    """One call of a runner's session. The sample's outputs may be those of another version of the file."""
    run = run_on(session, case, sample.call)
    if run.failure:
        return Trial(runner, call=sample.call, failure=run.failure)
    look = None if case.feed.keeps_state else SecondLook(case, runner)
    return _counting(Trial(runner), sample.call, _errors(case, runner, sample, run, look))


def run_on(runner: Backend, case: Case, call: Call) -> Run:
    try:
        return runner.run(case.file, call.arrays)
    except UsageError as error:
        if runner.is_real:  # it cannot be had after all
            raise
        return Run(failure=Failure("error", str(error)))  # the delegate fails at this sample's sizes


def _counting(trial: Trial, call: Call, errors: Sequence[OutputError]) -> Trial:
    trial = replace(trial, samples=trial.samples + 1, call=trial.call or call)
    for error in errors:
        if trial.worst is None or error.excess > trial.worst.excess:
            trial = replace(trial, call=call, worst=error)
    return trial


def is_random(case: Case) -> bool:
    """Its outputs differ on every run, so only a failure can be seen."""
    return any(is_unseeded(node) for *_, node in case.model.all_nodes())


def _is_unsteady(case: Case, runner: Backend, call: Call, first: Run) -> bool:
    """A kernel that reads out of bounds shows itself so. A GPU may sum in any order."""
    if not runner.is_real or (runner.target and runner.target.delegate) or case.feed.keeps_state or is_random(case):
        return False
    again = runner.run(case.file, call.arrays).tensors
    return not all(tensor in again and is_identical(value, again[tensor]) for tensor, value in first.tensors.items())


def _errors(case: Case, runner: Backend, sample: Sample, run: Run, look: SecondLook | None) -> list[OutputError]:
    if is_random(case):
        return []
    plan = case.plan_for(sample.call)
    reading = Reading(float16=runner.fidelity_on(case.model) == "half", generated=case.feed.is_random)
    wanted = dict(zip(plan.graph.outputs, sample.outputs, strict=True))
    errors = case.policy.judge(plan, run.tensors, wanted, reading)
    if look is None:
        return errors
    if any(error.exceeds_bound for error in errors):
        return look.errors(sample.call, run, reading) or errors
    look.skip(sample.call)
    return errors
