"""What a delegate's outputs will be: with these values, and with the settings that were not asked about."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace

from reflite.compare.lockstep import Streamed, is_identical, lockstep
from reflite.gpu_emulator.delegates import DELEGATES
from reflite.gpu_emulator.emulate import Emulator
from reflite.gpu_emulator.stages.decide import Delegation
from reflite.gpu_emulator.verdict import Verdict
from reflite.inputs.feed import Feed
from reflite.issues.effect import Result, worst_result
from reflite.kernels.dtypes import Array
from reflite.kernels.numerics.quantization import real_values
from reflite.model.graph import Model
from reflite.model.nesting import keeps_state
from reflite.policy.outputs import Policy, Reading
from reflite.runtime.failure import NodeError
from reflite.runtime.program import Program
from reflite.runtime.site import Site
from reflite.targets.delegation import Decided
from reflite.targets.target import Target


@dataclass(frozen=True)
class Setting:
    """What another backend or precision makes of the model. Float16 is not emulated, so overflow is not seen."""

    backend: str | None
    precision: str
    expect: Result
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
            expect = worst_result(verdict.expect for verdict in known[key])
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


def first_divergence(emulator: Emulator, inputs: Sequence[Array], policy: Policy) -> Site | None:
    """Where the emulated GPU in float32, with its defects replayed, leaves the CPU, if that reaches an output."""
    gpu, cpu, first = emulator.program("fp32", defects=True), Program(emulator.model), None
    for pair in lockstep(gpu, inputs, Streamed(cpu, inputs), follow=False):
        differing = {
            tensor: value for tensor, value in pair.theirs.items() if not is_identical(value, pair.ours[tensor])
        }
        errors = policy.judge(pair.site.plan, pair.ours, differing, Reading()) if differing else []
        for error in (error for error in errors if error.exceeds_bound):
            first = first or pair.site
            if error.tensor in pair.site.graph.outputs:
                return first
    return None


def on_values(delegation: Delegation, model: Model, calls: Iterable[Sequence[Array]]) -> Delegation:
    """With the suspected faults that these inputs bring out, by the values that the CPU gives each node."""
    waiting, found, has_state = list(delegation.suspicions), [], keeps_state(model)
    program = Program(model)
    with suppress(NodeError):
        for arrays in calls if waiting else ():
            frame = program.start(arrays)
            for step in (step for step in program.steps(frame) if step.frame is frame):
                for each in [each for each in waiting if each.warning.node == step.number]:
                    operands = zip(step.node.inputs, step.inputs, strict=False)
                    if each.shows(*(real_values(frame.plan.specs[t], x) for t, x in operands if x is not None)):
                        waiting.remove(each)
                        found.append(each.warning)
                is_past_them = all((each.warning.node or 0) <= step.number for each in waiting)
                if is_past_them and not has_state:
                    break
    return replace(delegation, verdict=replace(delegation.verdict, warnings=(*delegation.verdict.warnings, *found)))
