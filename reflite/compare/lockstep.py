"""One side's nodes, each beside the other side's results. Every comparison is a fold over these pairs."""

from collections import ChainMap
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

from reflite.backends.protocol import Backend
from reflite.backends.stored import as_stored
from reflite.compare.localize import run_node
from reflite.kernels.dtypes import Array
from reflite.measure.gap import Gap, gap_between
from reflite.model.graph import ABSENT, Model
from reflite.policy.nodes import operand_size
from reflite.runtime.program import Program
from reflite.runtime.site import Site

Tensors = Mapping[int, Array]


@dataclass(frozen=True)
class NodePair:
    site: Site
    operands: Sequence[Array | None]
    """What our side read."""
    ours: Tensors
    theirs: Tensors
    """Those of the node's outputs that the other side shows."""

    @cached_property
    def gaps(self) -> dict[int, Gap]:
        specs, both = self.site.plan.specs, [tensor for tensor in self.ours if tensor in self.theirs]
        gaps = {t: gap_between(self.ours[t], self.theirs[t], specs[t].quant) for t in both}
        if any(gap.error and not gap.in_steps for gap in gaps.values()) and (
            size := operand_size(self.site, self.operands)
        ):
            return {t: gap_between(self.ours[t], self.theirs[t], specs[t].quant, size) for t in both}
        return gaps


def lockstep(program: Program, inputs: Sequence[Array], theirs: Tensors, *, follow: bool) -> Iterator[NodePair]:
    """Step a program beside the other side's tensors. Without `follow`, a node's error includes what it inherits.

    With it, each result is replaced by theirs. Each node then reads what theirs read, and its error is its own.
    """
    frame = program.start(inputs)
    for step in program.steps(frame):
        if step.callers:
            continue
        ours = dict(zip(step.node.outputs, step.outputs, strict=True))
        shown = {tensor: value for tensor in ours if (value := theirs.get(tensor)) is not None}
        yield NodePair(Site(frame.plan, step.number), step.inputs, ours, shown)
        for tensor, value in shown.items() if follow else ():
            stored, own = as_stored(value, frame.plan.graph, tensor), ours[tensor]
            if stored.dtype == own.dtype and not own.dtype.names and not is_identical(stored, own):
                frame.assign(tensor, stored)


def cut_by_cut(
    base: Backend, model: Model, inputs: Sequence[Array], ours: Tensors, theirs: Tensors, *, follow: bool
) -> Iterator[NodePair]:
    """The same for a backend that cannot be stepped. To follow, a node is cut out and run on their tensors."""
    graph, plan = model.main, Program(model).plan([value.shape for value in inputs])
    given = dict(zip(graph.inputs, inputs, strict=True))
    for index, node in enumerate(graph.nodes):
        read = [t for t in node.inputs if t in graph.producers]
        mine = {t: ours[t] for t in (*read, *node.outputs) if t in ours}
        fed = {t: as_stored(theirs[t], graph, t) for t in read if follow and t in theirs}
        values = ChainMap(given, fed, mine)
        inherits = any(t in mine and not is_identical(fed[t], mine[t]) for t in fed)
        alone = run_node(base, model, index, values) if inherits else None
        made = mine if alone is None or alone.failure else alone.tensors
        operands = [
            plan.specs[t].value if t != ABSENT and plan.specs[t].constant else values.get(t) for t in node.inputs
        ]
        yield NodePair(Site(plan, index), operands, {t: made[t] for t in node.outputs if t in made}, theirs)


class Streamed(Mapping[int, Array]):
    """A program's tensors, computed as `lockstep` asks for them. Only those of the latest node are held."""

    def __init__(self, program: Program, inputs: Sequence[Array]) -> None:
        self.frame = program.start(inputs)
        self._steps, self._latest = program.steps(self.frame), dict[int, Array]()

    def __getitem__(self, tensor: int) -> Array:
        while self.frame.position <= self.frame.plan.graph.producers[tensor]:
            step = next(self._steps)
            self._latest = {} if step.callers else dict(zip(step.node.outputs, step.outputs, strict=True))
        return self._latest[tensor]

    def __iter__(self) -> Iterator[int]:
        return iter(self.frame.plan.graph.producers)

    def __len__(self) -> int:
        return len(self.frame.plan.graph.producers)


def is_identical(a: Array, b: Array) -> bool:
    if (a.shape, a.dtype) != (b.shape, b.dtype):
        return False
    return bool(a.tolist() == b.tolist() if a.dtype.hasobject else a.tobytes() == b.tobytes())
