"""The repaired file beside the original, call by call, on each runner of a target. The original is the truth."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from reflite.assessment.case import Case
from reflite.assessment.reference import Sample, is_finite
from reflite.assessment.trials import Trial, trial_on
from reflite.backends.protocol import Backend
from reflite.backends.runners import emulators, missing_runtime, real_runners
from reflite.errors import LimitError, UsageError
from reflite.inputs.feed import Call
from reflite.kernels.dtypes import FLOAT32, Array
from reflite.policy.outputs import percent
from reflite.rewrites.ranks import COMPARISONS
from reflite.runtime.failure import NodeError
from reflite.runtime.program import Program
from reflite.targets.names import runner_label

NOISE = 1.5
"""On the user's inputs, an error must grow by this factor to count as worse."""
_NOISE_OF_PROBES = 3.0
_NEAR_GAINS, _FAR_GAINS = (8, 1 / 8), (128, 1 / 128)
"""The far ones are for generated values, which stay below 1 where real ones may be pixels or a quiet signal."""
_NEAR_SLACK, _FAR_SLACK = 3.0, 20.0
"""In multiples of the bound. Inputs that a model is not made for amplify each rounding, and an overflow does more."""
_DROPPING = (*COMPARISONS, "SELECT", "SELECT_V2", "UNSORTED_SEGMENT_SUM")
_SHARE_MISSING = 0.1


class Probe(NamedTuple):
    call: Call
    slack: float
    """How many times its bound an output must be off, for that to count."""


@dataclass(frozen=True)
class Duel:
    """One signature on one target, before and after."""

    old: Case
    new: Case
    keeps_outputs: bool
    """False after a repair that is meant to change them. Each file is then held against its own reference run."""

    def harm_on_samples(self) -> str | None:
        return self._harm([Probe(call, 1) for call in self.new.feed.calls(self.new.seed)], NOISE)

    def harm_on_probes(self, *, finite: bool) -> str | None:
        """On louder and quieter inputs, and unless the user vouches for `finite` ones, on some that are not."""
        probes = [*_scaled(self.new), *([] if finite else _with_missing_values(self.old))]
        return self._harm(probes, _NOISE_OF_PROBES)

    def _harm(self, probes: Sequence[Probe], noise: float) -> str | None:
        calls, slack = [probe.call for probe in probes], {id(probe.call): probe.slack for probe in probes}
        truth = self.old if self.keeps_outputs else self.new
        samples = _with_finite_outputs(truth, calls)
        for runner in _runners(self.new) if samples else ():
            new = _trials(self.new, runner, samples)
            suspects = [trial for trial in new if _excess(trial) > slack[id(trial.call)] and not trial.is_cut_short]
            if not suspects:
                continue
            own = samples if self.keeps_outputs else _with_finite_outputs(self.old, calls)
            old = {id(trial.call): trial for trial in _trials(self.old, runner, own)}
            for trial in suspects:
                before = old.get(id(trial.call))
                if before and (not before.went_wrong or _has_grown(trial, before, noise)):
                    return _in_words(trial, before)
        return None


def _runners(case: Case) -> list[Backend]:
    if case.budget.real_runtimes and not missing_runtime(case.target):
        return real_runners(case.target, case.work)
    return emulators(case.target)


def _trials(case: Case, runner: Backend, samples: Sequence[Sample]) -> list[Trial]:
    """One for each sample. They are consecutive calls, as in an app."""
    try:
        with runner, runner.remembering() or nullcontext(runner) as session:
            return [trial_on(case, runner, session, sample) for sample in samples]
    except UsageError:  # the runtime does not start, which the assessment reports
        return []


def _with_finite_outputs(case: Case, calls: Sequence[Call]) -> list[Sample]:
    """A call that the model itself cannot answer says nothing of a repair."""
    program, samples = Program(case.model), []
    for call in calls:
        try:
            outputs = program.run(call.arrays)
        except (NodeError, LimitError):
            continue
        if all(map(is_finite, outputs)):
            samples.append(Sample(call, outputs))
    return samples


def _excess(trial: Trial) -> float:
    if trial.failure:
        return np.inf
    return trial.worst.excess if trial.worst else 0.0


def _has_grown(new: Trial, old: Trial, noise: float) -> bool:
    return _excess(new) > noise * _excess(old)


def _in_words(new: Trial, old: Trial) -> str:
    assert new.call
    outcome = "it fails" if new.failure else f"an output {new.worst}"
    runner = runner_label(new.variant, real=new.runner.is_real)
    return f"for {new.call.name} on {runner}, {outcome}, where the original is within {percent(old.error)}"


def _is_a_signal(value: Array) -> bool:
    """Masks and flags have no magnitude."""
    return value.dtype == FLOAT32 and not np.isin(value, (0, 1)).all()


def _scaled(case: Case) -> Iterator[Probe]:
    first = next(case.feed.calls(case.seed))
    signals = [position for position, value in enumerate(first.arrays) if _is_a_signal(value)]
    is_given = all(position in case.feed.given for position in signals)
    gains = _NEAR_GAINS if is_given else _NEAR_GAINS + _FAR_GAINS
    for gain in gains if signals else ():
        with np.errstate(over="ignore"):
            arrays = [np.asarray(x * gain, FLOAT32) if at in signals else x for at, x in enumerate(first.arrays)]
        size = f"{gain:g} times larger" if gain > 1 else f"{1 / gain:g} times smaller"
        call = Call(f"{'your' if is_given else 'generated'} inputs made {size}", arrays)
        yield Probe(call, _NEAR_SLACK if gain in _NEAR_GAINS else _FAR_SLACK)
    if signals:  # as in padding, or a muted microphone
        silence = [np.zeros_like(x) if at in signals else x for at, x in enumerate(first.arrays)]
        yield Probe(Call("inputs that are all zero", silence), _FAR_SLACK)


def _with_missing_values(case: Case) -> Iterator[Probe]:
    """Only for a model that has a node to drop them with."""
    first, rng = next(case.feed.calls(case.seed)), np.random.default_rng(abs(case.seed))
    if not any(case.sites(*_DROPPING)) or not any(map(_is_a_signal, first.arrays)):
        return

    def spoiled(x: Array, missing: float) -> Array:
        places = rng.random(x.shape) < _SHARE_MISSING
        return np.where(places, np.float32(missing), x) if _is_a_signal(x) else x

    for name, missing in ("NaN", np.nan), ("infinity", np.inf):
        arrays = [spoiled(x, missing) for x in first.arrays]
        yield Probe(Call(f"inputs that hold {name} (--assume finite rules them out)", arrays), _NEAR_SLACK)
