"""The finished file against the original, by their assessments on each target."""

from collections.abc import Callable

from reflite.assessment.assess import Assessment
from reflite.assessment.trials import Trial
from reflite.policy.outputs import percent
from reflite.repair.state import State
from reflite.repair.verify import Verification
from reflite.targets.names import label_of, runner_label

_NOISE = 1.5
"""An error must grow by this factor to count as worse."""
_VERBS = {"right": "is right", "wrong": "goes wrong", "fails": "fails", "unknown": "could not be judged"}


def on_targets(after: State, original: Callable[[], State]) -> Verification:
    """It does not pass if it is worse on any of them. The original is assessed only if that is in question."""
    remarks = [_in_words(trial) for each in after.assessments for trial in each.trials if not trial.went_wrong]
    is_worse = False
    if after.result in ("wrong", "fails"):
        for new, old in zip(after.assessments, original().assessments, strict=True):
            if new.result in ("wrong", "fails"):
                is_worse |= _is_worse(new, old)
                verdict = f"on {label_of(new.target)} it {_VERBS[new.result]}, where the original {_VERBS[old.result]}"
                remarks.append(f"{verdict}: {new.causes[0].title}")
    said = tuple(dict.fromkeys(remarks)) or ("none, as no runtime was run",)
    return Verification(not is_worse, 0, 0, said)


def _is_worse(new: Assessment, old: Assessment) -> bool:
    """To be silently wrong is worse than to fail, unless the model itself is at fault."""
    if old.result == "right":
        return True
    if new.result == "fails":
        return old.result != "fails"
    is_the_targets_fault = any(trial.went_wrong for trial in new.trials) or any(each.defect for each in new.causes)
    if old.result != "wrong":
        return is_the_targets_fault
    return bool(old.trials) and is_the_targets_fault and _error(new) > _NOISE * _error(old)


def _error(assessment: Assessment) -> float:
    return max((trial.error for trial in assessment.trials), default=0.0)


def _in_words(trial: Trial) -> str:
    name = runner_label(trial.variant, real=trial.runner.is_real)
    return f"{name} is within {percent(trial.error)}" if trial.error else f"{name} gives identical outputs"
