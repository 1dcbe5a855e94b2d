"""Where float16 goes wrong: the first node to leave its range, each node's own error, and what to keep in float32."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from reflite.compare.lockstep import NodePair, Streamed, lockstep
from reflite.gpu_emulator.emulate import Emulator
from reflite.gpu_emulator.shaders.half import LARGEST, OVERFLOWS_AT, VANISHES_AT, Watch
from reflite.gpu_emulator.view import is_real
from reflite.kernels.contract import State
from reflite.kernels.dtypes import Array
from reflite.kernels.numerics.quantization import real_values
from reflite.measure.gap import real_error
from reflite.policy.outputs import OutputError, Policy, Reading
from reflite.runtime.program import Program
from reflite.runtime.steps import Progress

Calls = Sequence[Sequence[Array]]
_PLACES = {"input": "its input", "constant": "its constants", "accumulator": "its accumulator", "result": "its result"}


@dataclass(frozen=True, slots=True)
class Fault:
    kind: Literal["overflow", "underflow", "nan"]
    node: int
    op: str
    place: str
    """One of input, constant, accumulator and result."""
    value: float
    """The magnitude that did not fit."""
    text: str
    hidden: bool = False
    """The node's output shows no infinity for it."""


@dataclass(frozen=True, slots=True)
class NodeBlame:
    """One node in float16, given the inputs that it has in float32."""

    index: int
    op: str
    own_error: float
    """The largest difference from float32, as a share of the output's peak."""
    peak: float
    """The largest magnitude that it has to hold."""

    @property
    def headroom(self) -> float:
        """By what factor its values could still grow. Below 1 they overflow."""
        return LARGEST / self.peak if self.peak else float("inf")


@dataclass(frozen=True)
class Blame:
    """What float16 does to each node and output."""

    precision: str
    profile: str
    faults: tuple[Fault, ...]
    """The first of each kind, in running order."""
    nodes: tuple[NodeBlame, ...]
    outputs: tuple[OutputError, ...]

    @property
    def error(self) -> float:
        return max((output.error for output in self.outputs), default=0.0)

    def first(self, kind: str) -> Fault | None:
        return next((fault for fault in self.faults if fault.kind == kind), None)


def blame(
    emulator: Emulator,
    inputs: Sequence[Array],
    precision: str,
    progress: Progress | None = None,
    earlier: Calls = (),
) -> tuple[Blame, list[Array]]:
    """Compare a precision with the same delegate in float32. Also returns the outputs in float32.

    The `earlier` calls build up the model's state, in each precision by itself.
    """
    graph, watch = emulator.model.main, Watch()
    on_gpu, exact = {node.index for node in emulator.nodes}.union(emulator.callers), emulator.program("fp32")
    exact_state, own_state = (after(emulator.program(each), earlier).state for each in ("fp32", precision))
    faults: dict[str, Fault | None] = {}
    nodes, got, wanted = [], dict(zip(graph.inputs, inputs, strict=True)), dict[int, Array]()
    for follow in (True, False):
        half = emulator.program(precision, watch=watch)
        half.state.update(exact_state if follow else own_state)
        exact.state.clear()
        exact.state.update(exact_state)
        for pair in lockstep(half, inputs, Streamed(exact, inputs), follow=follow):
            site = pair.site
            if site.index in on_gpu and follow:
                errors = (real_error(pair.ours[t], pair.theirs[t], site.plan.specs[t].quant) for t in pair.ours)
                peak = max(watch.peaks.values(), default=0.0)
                nodes.append(NodeBlame(site.index, site.op, max(errors, default=0.0), peak))
                faults["underflow"] = faults.get("underflow") or _underflow(pair)
            elif site.index in on_gpu:
                faults["overflow"] = faults.get("overflow") or _overflow(pair, watch)
                faults["nan"] = faults.get("nan") or _new_nan(pair)
            for tensor in set(pair.ours).intersection(graph.outputs):
                got[tensor], wanted[tensor] = pair.ours[tensor], pair.theirs[tensor]
            watch.peaks.clear()
            if progress:
                progress(site.index + (0 if follow else len(graph.nodes)), 2 * len(graph.nodes))
    if (overflow := faults.get("overflow")) and overflow.node in emulator.callers:
        faults["overflow"] = _inside_callee(overflow, emulator, precision, inputs, own_state)
    unchanged = exact.start(inputs)  # an output may be an input or a constant
    sides = [[side[t] if t in side else unchanged.read(t) for t in graph.outputs] for side in (got, wanted)]
    ordered = tuple(sorted(filter(None, faults.values()), key=lambda fault: fault.node))
    return Blame(precision, emulator.profile.name, ordered, tuple(nodes), output_errors(emulator, *sides)), sides[1]


def after(program: Program, calls: Calls) -> Program:
    """With the state that these calls leave behind."""
    for arrays in calls:
        program.run(arrays)
    return program


def _inside_callee(fault: Fault, emulator: Emulator, precision: str, inputs: Sequence[Array], state: State) -> Fault:
    """The overflow of a calling node, with the node of its subgraphs that has it first."""
    watch = Watch()
    program = emulator.program(precision, watch=watch)
    program.state.update(state)
    for step in program.steps(program.start(inputs)):
        if places := [place for place in _PLACES if watch.peaks.get(place, 0.0) >= OVERFLOWS_AT]:
            place, value = places[0], watch.peaks[places[0]]
            inner = f"node {step.number} ({step.node.op}) of subgraph {step.subgraph}"
            text = f"it runs {inner}, where {value:.6g} in {_PLACES[place]} is beyond float16's {LARGEST:g}"
            return replace(fault, place=place, value=value, text=text)
    return fault


def output_errors(emulator: Emulator, got: Sequence[Array], wanted: Sequence[Array]) -> tuple[OutputError, ...]:
    """Rounding turns a near tie, so of indices and flags it is the share that changes."""
    plan = emulator.delegation.view.plan
    ours, theirs = (dict(zip(plan.graph.outputs, side, strict=True)) for side in (got, wanted))
    return tuple(Policy().judge(plan, ours, theirs, Reading(float16=True, ties_remain=True)))


def _has_nan(values: Iterable[Array | None]) -> bool:
    return any(value is not None and value.dtype.kind == "f" and bool(np.isnan(value).any()) for value in values)


def _overflow(pair: NodePair, watch: Watch) -> Fault | None:
    for place, words in _PLACES.items():
        if (value := watch.peaks.get(place, 0.0)) >= OVERFLOWS_AT:
            hidden = all(value.dtype.kind != "f" or np.isfinite(value).all() for value in pair.ours.values())
            text = f"{value:.6g} in {words} is beyond float16's {LARGEST:g}"
            text += "; its output is finite all the same, which hides it" if hidden else ", and becomes infinity"
            return Fault("overflow", pair.site.index, pair.site.op, place, value, text, hidden)
    return None


def _underflow(pair: NodePair) -> Fault | None:
    for tensor in (tensor for tensor in pair.ours if is_real(pair.site.plan.specs[tensor])):
        got, wanted = (real_values(pair.site.plan.specs[tensor], side[tensor]) for side in (pair.ours, pair.theirs))
        lost = np.abs(wanted[(got == 0) & (wanted != 0) & (np.abs(wanted) <= VANISHES_AT)])
        if lost.size:
            value = float(lost.max())
            text = f"{lost.size:,} of its {wanted.size:,} results, up to {value:.3g}, are too small and become 0"
            return Fault("underflow", pair.site.index, pair.site.op, "result", value, text)
    return None


def _new_nan(pair: NodePair) -> Fault | None:
    if not _has_nan(pair.ours.values()) or _has_nan(pair.operands) or _has_nan(pair.theirs.values()):
        return None
    count = sum(int(np.isnan(value).sum()) for value in pair.ours.values() if value.dtype.kind == "f")
    infinite = any(value is not None and value.dtype.kind == "f" and np.isinf(value).any() for value in pair.operands)
    text = f"it makes {count:,} NaN{'s' * (count != 1)}" + (", from an input that holds infinity" if infinite else "")
    return Fault("nan", pair.site.index, pair.site.op, "result", float("nan"), text)
