"""Finding a source's tensors in the converted model by their values."""

from collections.abc import MutableMapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from reflite.backends.source.layouts import usual_layouts
from reflite.backends.source.trace import Trace, unmasked
from reflite.backends.stored import as_real, as_stored
from reflite.errors import LimitError
from reflite.kernels.contract import OPS
from reflite.kernels.dtypes import FLOATS, Array
from reflite.measure.gap import Gap, gap_between, peak
from reflite.model.binding import quantization_of
from reflite.model.build import as_array
from reflite.policy.nodes import Tolerance, operand_size
from reflite.runtime.failure import NodeError
from reflite.runtime.program import Program
from reflite.runtime.site import Site
from reflite.runtime.steps import Frame, Step


class Match(NamedTuple):
    name: str
    value: Array
    """The source's, in the model's layout."""
    excess: float
    """The error, in multiples of what is allowed. Above 1, the pair rests on more than its values."""


@dataclass
class Walk:
    """A run of the model that goes on with the source's value wherever it finds one."""

    values: MutableMapping[int, Array]
    matches: dict[int, Match] = field(default_factory=dict)
    claimed: set[str] = field(default_factory=set)
    """The source's tensors that are accounted for."""
    failed: list[int] = field(default_factory=list)


class Matcher:
    def __init__(self, program: Program, inputs: Sequence[Array], trace: Trace, tolerance: Tolerance) -> None:
        self.program, self.trace, self.tolerance = program, trace, tolerance
        self.graph = program.model.main
        self.plan = program.plan([value.shape for value in inputs])
        self.inputs = dict(zip(self.graph.inputs, inputs, strict=True))
        self.pinned: dict[int, str] = {}
        """Pairs that hold whatever the values are."""
        self.proved: dict[int, Match] = {}
        """Wrong tensors, each with what it should have been."""

    def walk(self) -> Walk:
        walk = Walk(dict(self.inputs))
        self.program.state.clear()
        for index in range(len(self.graph.nodes)):
            self.advance(walk, index)
        return walk

    def advance(self, walk: Walk, index: int) -> None:
        """Run one node, unless it lacks an input, and look for its results."""
        node = self.graph.nodes[index]
        if any(tensor in self.graph.producers and tensor not in walk.values for tensor in node.inputs):
            return
        frame = Frame(self.plan, self.program.state, {t: walk.values[t] for t in node.inputs if t in walk.values}, True)
        frame.position, frame.edited = index, True
        try:
            step = next(step for step in self.program.steps(frame) if not step.callers)
        except (NodeError, LimitError):
            walk.failed.append(index)
            return
        for tensor, value in zip(node.outputs, step.outputs, strict=True):
            walk.values[tensor] = value
            if match := self.proved.get(tensor) or self._find(walk, step, tensor, value):
                walk.matches[tensor] = match
                walk.claimed.update(self.trace.twins(match.name))
                if (stored := as_stored(match.value, self.graph, tensor)).dtype == value.dtype:
                    walk.values[tensor] = stored

    def is_real(self, tensor: int) -> bool:
        """It stands for real numbers. Indices and sizes would match by chance."""
        return self.graph.tensors[tensor].dtype in FLOATS or quantization_of(self.graph.tensors, tensor) is not None

    def only_moves(self, index: int) -> bool:
        name = self.graph.nodes[index].op
        return name in ("QUANTIZE", "DEQUANTIZE", "CAST") or (name in OPS and OPS[name].moves_data)

    def excess(self, step: Step, tensor: int, ours: Array, theirs: Array) -> float:
        gap = self._gap(step, tensor, ours, theirs)
        allowed = self.tolerance.allowed(self.graph, step.number, gap)
        return gap.error / allowed if allowed else np.inf if gap.error else 0.0

    def _gap(self, step: Step, tensor: int, ours: Array, theirs: Array) -> Gap:
        size = operand_size(Site(self.plan, step.number), step.inputs) if ours.dtype in FLOATS else 0
        return gap_between(ours, theirs, quantization_of(self.graph.tensors, tensor), size)

    def _find(self, walk: Walk, step: Step, tensor: int, ours: Array) -> Match | None:
        if (name := self.pinned.get(tensor)) is not None:
            return self._closest_layout(step, tensor, ours, name)
        if not self.is_real(tensor) or ours.size == 0:
            return None
        real = as_real(ours, self.graph, tensor)
        numbers = unmasked(real)
        if numbers.min() == numbers.max() and (ours.size > 1 or not numbers.any()):
            return None
        gap, quant = Gap(0.0, in_steps=ours.dtype not in FLOATS), quantization_of(self.graph.tensors, tensor)
        unit = float(quant.scales.max()) if quant and gap.in_steps else peak(numbers)
        distance = self.tolerance.allowed(self.graph, step.number, gap) * unit
        found = []
        for name, theirs in self.trace.near(real, ours, distance):
            errors = unmasked(theirs) - (numbers if theirs.dtype in FLOATS else ours)
            # A node that computes does not give an earlier tensor again: it has only changed its input little.
            is_new = name not in walk.claimed or self.only_moves(step.number) or not errors.any()
            if is_new and np.abs(errors).max() <= (distance if theirs.dtype in FLOATS else 1):
                found.append((float(np.linalg.norm(errors)), self.trace.order[name], name, theirs))
        if not found:
            return None
        *_, name, theirs = min(found, key=lambda each: each[:2])
        excess = self.excess(step, tensor, ours, theirs)
        return Match(name, theirs, excess) if excess <= 1 else None

    def _closest_layout(self, step: Step, tensor: int, ours: Array, name: str) -> Match:
        """Only the usual layouts count here, or a wrong TRANSPOSE would pass."""
        theirs = _in_type(self.trace.tensors[name], ours)
        layouts = usual_layouts(theirs, ours.shape) or [theirs]
        gaps = [self._gap(step, tensor, ours, layout) for layout in layouts]
        best = layouts[min(range(len(gaps)), key=lambda i: (-(gaps[i].cosine or 0), gaps[i].error))]
        return Match(name, best, self.excess(step, tensor, ours, best))


def _in_type(theirs: Array, ours: Array) -> Array:
    """A framework's integers are often wider."""
    if theirs.dtype.kind in "biu" and ours.dtype.kind in "biu" and np.array_equal(theirs.astype(ours.dtype), theirs):
        return theirs.astype(ours.dtype)
    return as_array(theirs)
