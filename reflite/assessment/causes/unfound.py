"""A run that went wrong, where no time was left to find the node."""

from reflite.assessment.trials import Trial
from reflite.deadline import OutOfTime
from reflite.issues import rules
from reflite.issues.finding import Finding, sentence
from reflite.targets.names import runner_label


def without_a_cause(trial: Trial, stop: OutOfTime) -> Finding:
    where = runner_label(trial.variant, real=trial.runner.is_real)
    seen = f'it says "{trial.failure.message[:400]}"' if trial.failure else f"an output {trial.worst}"
    return Finding(
        rules.GPU_VALUES if trial.variant.delegate and not trial.failure else rules.RUNTIME_FAULT,
        "warning",
        f"the model {'fails' if trial.failure else 'goes wrong'} on {where}",
        f"{sentence(seen)} The node at fault was not found, since {stop}.",
        stop.remedy,
        evidence="measured" if trial.runner.is_real else "replayed",
    )
