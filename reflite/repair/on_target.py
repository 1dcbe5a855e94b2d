"""The finished file against the original, by their assessments on each target."""

from collections.abc import Callable, Iterator

from reflite.assessment.assess import Assessment
from reflite.assessment.trials import Trial
from reflite.deadline import OutOfTime
from reflite.policy.outputs import percent
from reflite.repair.harm import NOISE, Duel
from reflite.repair.state import State
from reflite.repair.verify import Verification, refused
from reflite.targets.names import label_of, runner_label

_VERBS = {"right": "is right", "wrong": "goes wrong", "fails": "fails", "unknown": "could not be judged"}


def on_targets(
    first: State, after: State, original: Callable[[], State], *, keeps_outputs: bool, finite: bool
) -> Verification:
    """It does not pass if it is worse on any of them. The `original` is assessed only if that is in question."""
    remarks = [_in_words(trial) for each in after.assessments for trial in each.trials if not trial.went_wrong]
    for number, new in enumerate(after.guarded):
        if new.result in ("wrong", "fails"):
            old = original().guarded[number]
            verdict = f"on {label_of(new.target)} it {_VERBS[new.result]}, where the original {_VERBS[old.result]}"
            remarks.append(f"{verdict}: {new.causes[0].title}")
            if _is_worse(new, old):
                return refused(remarks[-1])
    try:
        harm = next(filter(None, _harms(first, after, keeps_outputs, finite)), None)
    except OutOfTime:
        harm = "the time ran out before it was held against the original. Allow more with --seconds"
    if harm:
        return refused(harm)
    return Verification(True, 0, 0, tuple(dict.fromkeys(remarks)) or ("none, as no other runtime gave outputs",))


def _harms(first: State, after: State, keeps_outputs: bool, finite: bool) -> Iterator[str | None]:
    """An assessment has only the worst sample, which may hide that another has gone wrong."""
    for before, now in zip(first.guarded, after.guarded, strict=True):
        for old, new in zip(before.parts, now.parts, strict=True):
            duel = Duel(old.case, new.case, keeps_outputs)
            if new.result == "wrong":
                yield duel.harm_on_samples()
            if new.case.observed.usable and "fails" not in (old.result, new.result):
                yield duel.harm_on_probes(finite=finite)


def _is_worse(new: Assessment, old: Assessment) -> bool:
    """To be silently wrong is worse than to fail, unless the model itself is at fault."""
    if old.result == "right":
        return True
    if new.result == "fails":
        return old.result != "fails"
    is_the_targets_fault = any(trial.went_wrong for trial in new.trials) or any(each.defect for each in new.causes)
    if old.result != "wrong":
        return is_the_targets_fault
    return bool(old.trials) and is_the_targets_fault and _error(new) > NOISE * _error(old)


def _error(assessment: Assessment) -> float:
    return max((trial.error for trial in assessment.trials), default=0.0)


def _in_words(trial: Trial) -> str:
    name = runner_label(trial.variant, real=trial.runner.is_real)
    return f"{name} is within {percent(trial.error)}" if trial.error else f"{name} gives identical outputs"
