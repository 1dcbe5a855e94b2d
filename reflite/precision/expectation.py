"""What a delegate's outputs will be: with these values, and with the settings that were not asked about."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

import numpy as np

from reflite.compare.lockstep import Streamed, lockstep
from reflite.gpu_emulator.delegates import DELEGATES
from reflite.gpu_emulator.emulate import Emulator
from reflite.gpu_emulator.stages.decide import Delegation
from reflite.gpu_emulator.verdict import Expectation, GpuWarning, Verdict
from reflite.inputs.feed import Feed
from reflite.kernels.dtypes import Array
from reflite.kernels.numerics.quantization import real_values
from reflite.kernels.spec import Quantization
from reflite.measure.gap import gap_between, peak
from reflite.model.graph import Model
from reflite.policy.nodes import GPU_ROUNDING, GPU_STEPS, REQUANTIZING
from reflite.runtime.failure import NodeError
from reflite.runtime.program import Program
from reflite.targets.delegation import Decided
from reflite.targets.target import Target

_BEST_FIRST: tuple[Expectation, ...] = ("right", "wrong", "fails")


def worst(expectations: Iterable[Expectation]) -> Expectation:
    return max(expectations, key=_BEST_FIRST.index, default="right")


@dataclass(frozen=True)
class Setting:
    """What another backend or precision makes of the model. Float16 is not emulated, so overflow is not seen."""

    backend: str | None
    precision: str
    expect: Expectation
    cause: str | None
    """The code of the first defect, or the stage that fails."""


def settings(target: Target, feeds: Sequence[Feed], seed: int, decided: Decided) -> Iterator[Setting]:
    """For every precision, and every backend unless the target names one."""
    delegate = DELEGATES[target.delegate or "gpu"]
    known: dict[object, list[Verdict]] = {}
    for backend in [target.backend] if target.backend else delegate.backends or [None]:
        for precision in delegate.precisions_on(backend):
            other = replace(target, backend=backend, precision=precision)
            if (key := (backend, *other.defects)) not in known:
                known[key] = [_verdict(other, feed, seed, decided) for feed in feeds]
            expect = worst(verdict.expect for verdict in known[key])
            causes = (
                _cause(each) for verdict in known[key] for each in (verdict, *verdict.called) if each.expect == expect
            )
            yield Setting(backend, precision, expect, next(filter(None, causes), None))


def _verdict(target: Target, feed: Feed, seed: int, decided: Decided) -> Verdict:
    delegation = target.delegation(feed.model, feed.shapes, decided)
    if feed.given and not delegation.verdict.error:
        delegation = on_values(delegation, feed.model, (call.arrays for call in feed.calls(seed)))
    return delegation.verdict


def _cause(verdict: Verdict) -> str | None:
    if verdict.error:
        return verdict.error.rule or verdict.error.stage
    return next((fault.code for fault in verdict.faults), None)


def strays(emulator: Emulator, inputs: Sequence[Array]) -> GpuWarning | None:
    """Where the emulated GPU in float32, with its defects replayed, leaves the CPU, if that reaches an output."""
    gpu, cpu, graph = emulator.program("fp32", defects=True), Program(emulator.model), emulator.model.main
    share = REQUANTIZING if any(tensor.quant for tensor in graph.tensors) else GPU_ROUNDING
    first, reaches_output = None, False
    for pair in lockstep(gpu, inputs, Streamed(cpu, inputs), follow=False):
        for tensor in (
            t for t in pair.theirs if is_astray(pair.ours[t], pair.theirs[t], graph.tensors[t].quant, share)
        ):
            first, reaches_output = first or pair.site, reaches_output or tensor in graph.outputs
    if not (first and reaches_output):
        return None
    text = (
        "on these inputs the emulated GPU leaves the CPU here, and that reaches an output. A GPU computes quantized "
        "nodes in floats, and treats NaN and 0 in its own way"
    )
    return GpuWarning("other-arithmetic", first.index, text, "replayed", replayed=True)


def is_astray(got: Array, wanted: Array, quant: Quantization | None, share: float) -> bool:
    if quant and wanted.dtype.kind in "iu":
        # A wide type may use little of its range, so an 8-bit step is one of the range in use.
        step = 1 if wanted.itemsize == 1 else max(peak(wanted) / 128, 1)
        return bool(np.abs(got.astype(np.int64) - wanted).max(initial=0) > GPU_STEPS * step)
    return gap_between(got, wanted).error > share


def tried(emulator: Emulator, calls: Iterable[Sequence[Array]]) -> tuple[Verdict, bool]:
    """The verdict after an emulated run, and whether these inputs bring out none of its defects."""
    verdict = emulator.verdict
    if not all(fault.replayed for each in (verdict, *verdict.called) for fault in each.faults):
        return verdict, False
    try:
        found = next(filter(None, (strays(emulator, arrays) for arrays in calls)), None)
    except NodeError:
        return verdict, False
    if verdict.expect == "right" and found:
        return replace(verdict, warnings=(*verdict.warnings, found)), False
    return verdict, verdict.expect == "wrong" and not found


def on_values(delegation: Delegation, model: Model, calls: Iterable[Sequence[Array]]) -> Delegation:
    """With the suspected faults that these inputs bring out, by the values that the CPU gives each node."""
    waiting, found = list(delegation.suspicions), []
    program = Program(model)
    with suppress(NodeError):
        for arrays in calls if waiting else ():
            frame = program.start(arrays)
            for step in program.steps(frame):
                for each in [each for each in waiting if step.frame is frame and each.warning.node == step.number]:
                    operands = zip(step.node.inputs, step.inputs, strict=False)
                    if each.shows(*(real_values(frame.plan.specs[t], x) for t, x in operands if x is not None)):
                        waiting.remove(each)
                        found.append(each.warning)
    return replace(delegation, verdict=replace(delegation.verdict, warnings=(*delegation.verdict.warnings, *found)))
