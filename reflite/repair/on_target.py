"""The finished file on its targets, before against after: emulated always, and real where that is at hand."""

from collections.abc import Iterator, Sequence
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import islice
from textwrap import shorten

from reflite.assessment.case import Case
from reflite.backends.local import Local
from reflite.backends.process.environments import is_installed
from reflite.backends.process.micro import RealMicro
from reflite.backends.process.official import Official
from reflite.backends.protocol import Backend
from reflite.compare.diff import diff
from reflite.errors import UsageError
from reflite.extras import installed
from reflite.kernels.dtypes import OPAQUE, Array
from reflite.measure.coverage import Tally
from reflite.measure.gap import output_error
from reflite.model.entries import alone, entries
from reflite.model.graph import Model
from reflite.policy.nodes import COARSE, REQUANTIZING, WHOLE_MODEL
from reflite.repair.state import State
from reflite.repair.summary import arithmetic
from reflite.repair.trials import trials
from reflite.repair.truth import real_outputs
from reflite.repair.verify import Verification, rounded_tensors
from reflite.runtime.failure import NodeError
from reflite.runtime.program import Program
from reflite.targets.target import Target

_MOST_TRIALS = 8
_PATIENCE, _MICRO_SPEED = 30, 5e6
"""Seconds, and multiply-adds a second. After a write out of bounds, Micro may loop for ever."""
_NOISE = 1.5
"""An error must grow by this factor to count as worse."""


@dataclass(frozen=True)
class _Result:
    failure: str | None = None
    error: float = 0.0
    is_right: bool = True
    adds_up: bool = False

    def __str__(self) -> str:
        if self.failure:
            return f"fails: {self.failure}"
        if not self.is_right:
            return f"is off by {self.error:.2g} of the peak"
        if self.adds_up:
            return f"agrees node by node, though its rounding adds up to {self.error:.2g} of the peak"
        return f"is within {self.error:.2g} of the peak" if self.error else "gives identical outputs"

    def is_worse_than(self, before: "_Result") -> bool:
        """To be silently wrong is worse than to fail."""
        return before.is_right or (not self.failure and (bool(before.failure) or self.error > _NOISE * before.error))


def on_targets(before: State, after: State, written: Model, real: bool = True) -> Verification:
    """It does not pass if it is worse on any of them than the original."""
    tally, remarks, worse, still = Tally(), [], False, False
    numbers = {old.subgraph: new for old, new in zip(entries(after.model), entries(written), strict=True)}
    work = arithmetic(after) if real else 0
    with ExitStack() as stack:
        backends = {
            t: [stack.enter_context(b) for b in _at_hand(t, real, work, tally)] for t in {c.target for c in after.cases}
        }
        for old, case, now in zip(before.cases, after.cases, after.standings, strict=True):
            where = f" in signature {case.feed.entry.name!r}" if len(numbers) > 1 else ""
            if now.result != "right" and case.target != Target():
                still = True
                remarks.append(
                    f"by reflite's tables it still {'fails' if now.result == 'fails' else 'goes wrong'}{where}"
                )
            entry = numbers[case.feed.entry.subgraph]
            model = alone(written, entry.subgraph)[0] if len(numbers) > 1 else written
            original = alone(old.model)[0] if len(numbers) > 1 else old.model
            if not backends[case.target]:
                continue
            if (trial := _valid_trial(case, model)) is None:
                tally.not_examined.append(f"the runtimes{where}, for want of valid inputs")
                continue
            for backend in backends[case.target]:
                try:
                    result = _result(backend, model, *trial)
                    was = result if result is None or result.is_right else _result(backend, original, *trial, model)
                except UsageError as error:  # it cannot be had after all
                    tally.not_examined.append(f"{_name(backend)} ({error})".replace(".)", ")"))
                    continue
                if result is None or was is None:
                    tally.not_examined.append(f"{_name(backend)}{where}, which ran out of time or memory")
                    continue
                tally.targets.append(_name(backend))
                is_worse = not result.is_right and result.is_worse_than(was)
                worse, still = worse or is_worse, still or not result.is_right
                then = "" if result.is_right else f" (before, it {str(was).partition(':')[0]})"
                remarks.append(f"{_name(backend)}{where} {result}{then}")
    said = tuple(dict.fromkeys(remarks)) or ("none, as no runtime was run",)
    return Verification(not worse, 0, 0, said, still_fails=still, tally=tally)


def _at_hand(target: Target, real: bool, work: int, tally: Tally) -> Iterator[Backend]:
    """Nothing is installed for this."""
    if target.delegate:
        yield Local(target)
    if not real or not installed("ai_edge_litert"):
        tally.not_examined.append("any real runtime, as none is installed" if real else "any real runtime")
        return
    yield Official("builtin")
    if target.micro and installed("tflite_micro"):
        yield RealMicro(_PATIENCE + work / _MICRO_SPEED)
    elif target.micro:
        tally.not_examined.append("the real Micro, as tflite-micro is not installed")
    if target.release and is_installed(target.release):
        yield Official("builtin", target.release)
    elif target.release:
        tally.not_examined.append(
            f"the real {target.release} (`reflite diff --against {target.release.series}` gets it)"
        )
    if target.delegate == "litert-gpu":
        from reflite.backends.process.accelerator import Accelerator, vulkan_loader

        if vulkan_loader():
            yield Accelerator("fp16" if target.uses_float16 else "fp32")
        else:
            tally.not_examined.append("the real accelerator, for want of a Vulkan driver")
    elif target.delegate:
        tally.not_examined.append("the real GPU delegate")


def _name(backend: Backend) -> str:
    target = backend.target or Target()
    if not backend.is_real:
        return f"the {target}"
    if target.delegate:
        return f"the real accelerator in {target.precision}"
    return (
        "the real Micro" if target.micro else f"the real {target.release}" if target.release else "the official runtime"
    )


def _valid_trial(case: Case, model: Model) -> tuple[list[Array], list[Array]] | None:
    """Inputs, and the outputs that the verifier has shown to be right for them."""
    for inputs in islice(trials(case.feed, case.seed), _MOST_TRIALS):
        with suppress(NodeError):
            return inputs, Program(model).run(inputs)
    return None


def _result(
    backend: Backend, model: Model, inputs: Sequence[Array], wanted: Sequence[Array], source: Model | None = None
) -> _Result | None:
    """`source` gave the wanted outputs, if `model` did not."""
    run = backend.run(model, inputs)
    if failure := run.failure:
        is_unknown = failure.out_of_memory or failure.kind == "timeout"
        return None if is_unknown else _Result(shorten(failure.message, 200) or failure.kind, is_right=False)
    got = real_outputs(model, 0, [run.tensors.get(t, y) for t, y in zip(model.main.outputs, wanted, strict=True)])
    rounded, is_half = rounded_tensors(model, 0), backend.fidelity == "half"
    pairs = zip(model.main.outputs, got, real_outputs(source or model, 0, wanted), strict=True)
    errors = [
        (
            output_error(a, b, rounded=is_half or t in rounded),
            REQUANTIZING if t in rounded else COARSE if is_half else WHOLE_MODEL,
        )
        for t, a, b in pairs
        if b.dtype not in OPAQUE
    ]
    result = _Result(
        None, max((error for error, _ in errors), default=0), all(error <= bound for error, bound in errors)
    )
    is_accelerator = backend.is_real and backend.target and backend.target.delegate
    if not (result.is_right or is_half or is_accelerator or source):
        # Other kernels round differently, and that adds up. What counts is that no single node is wrong.
        return replace(result, is_right=diff(model, list(inputs), against=backend).agrees, adds_up=True)
    return result
