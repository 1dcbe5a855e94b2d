"""Stepping through a model, forwards and backwards."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Literal, NamedTuple

from numpy.typing import ArrayLike
from typing_extensions import Unpack

from reflite.debug import breakpoints
from reflite.debug.breakpoints import Breakpoint, Predicate, node_at
from reflite.debug.calls import invocation
from reflite.debug.changes import Kernel, op_around, replacement
from reflite.debug.timeline import Timeline
from reflite.errors import RefliteError, UsageError, suggestion
from reflite.inputs.feed import Given, GivenShapes, Samples, feed_for
from reflite.kernels.contract import OPS, Op
from reflite.kernels.dtypes import FLOATS, Array
from reflite.kernels.numerics.quantization import dequantize
from reflite.measure.gap import Gap, gap_between
from reflite.model.format.read import ModelSource, load
from reflite.model.graph import Model
from reflite.model.layers import node_text
from reflite.notebook import html_table
from reflite.policy.nodes import is_unseeded
from reflite.runtime.failure import NodeError
from reflite.runtime.program import Program
from reflite.runtime.steps import Frame, Step
from reflite.targets.target import Target, TargetOptions

TensorKey = str | int


@dataclass(frozen=True, repr=False)
class Stop:
    """Where a debugger stands, and why."""

    kind: Literal["start", "step", "breakpoint", "error", "end"]
    step: Step | None = None
    """The node that has just run. None at the start, at an error and at the end."""
    breakpoint: Breakpoint | None = None
    error: NodeError | None = None

    def __repr__(self) -> str:
        if self.step:
            return f"<Stop after {self.step!r}{f' on {self.breakpoint.text}' if self.breakpoint else ''}>"
        return f"<Stop: {str(self.error).splitlines()[0]}>" if self.error else f"<Stop at the {self.kind}>"

    def _repr_html_(self) -> str:
        return self.step._repr_html_() if self.step else html_table(self.kind, (), [(self.error or self,)])


class Pair(NamedTuple):
    """One node on two machines."""

    left: Step
    right: Step
    gap: Gap
    """Of the output that differs most, inherited error included."""


class Debugger:
    """Runs a model a node at a time. It stops after a node has run, with that node's inputs and outputs in hand.

    `runtime` replays an old release, and `delegate`, `backend` and `precision` emulate a GPU. `memory` bounds the
    bytes that are kept in checkpoints; less makes going back slower, and changes no result. It starts in the first
    signature, or the named one, and `call` goes on to the next call. A `subgraph` that is left out is the signature's.
    """

    def __init__(
        self,
        model: ModelSource,
        inputs: Given = None,
        *,
        shapes: GivenShapes = None,
        normalize: str | None = None,
        seed: int = 0,
        signature: str | None = None,
        samples: Samples = None,
        memory: int = 256 << 20,
        **target: Unpack[TargetOptions],
    ) -> None:
        self.model = _seeded(load(model), seed)
        self.target = Target.of(**target)
        self.breakpoints: list[Breakpoint] = []
        self.stop = Stop("start")
        self._seed, self._memory, self._normalize = seed, memory, normalize
        self._swaps: dict[tuple[int, int], Op | None] = {}
        feed = feed_for(self.model, inputs, shapes, normalize, signature=signature, samples=samples)
        # A feed that was made elsewhere has the model without its seeds.
        self.calls = [invocation(replace(feed, model=feed.entry.view(self.model)), 0, seed, {}, {}, {})]
        """Those up to the current one."""
        self._begin()

    def __iter__(self) -> Iterator[Step]:
        """Each further step, those in subgraphs too. Breakpoints are passed, and a failure is raised."""
        while step := self._advance().step:
            yield step
        if self.stop.error:
            raise self.stop.error

    def step(self) -> Stop:
        """Run one node, going into the bodies of WHILE and IF."""
        return self._run_until(lambda step: True)

    def next(self) -> Stop:
        """Run one node of this subgraph, with all that it calls."""
        depth = len(self.frames)
        return self._run_until(lambda step: len(step.callers) < depth)

    def out(self) -> Stop:
        """Finish the node that called this subgraph."""
        depth = len(self.frames) - 1
        return self._run_until(lambda step: len(step.callers) < depth)

    def resume(self) -> Stop:
        """Run to a breakpoint, an error or the end."""
        return self._run_until(lambda step: False)

    def back(self, steps: int = 1) -> Stop:
        """Undo steps, and any change to a tensor that was made after them."""
        if steps < 1:
            raise UsageError(f"Cannot go back {steps} steps. Give 1 or more.")
        is_past_last_step = self.stop.kind in ("error", "end")
        return self._seek(max(self._timeline.time + is_past_last_step - steps, 0))

    def finish(self) -> Stop:
        """Run to the end of this call, or to an error. Breakpoints are passed."""
        while self._advance().step:
            pass
        return self.stop

    def call(
        self, signature: str | None = None, inputs: Given = None, *, feed_back: Mapping[str, str] | None = None
    ) -> Stop:
        """Finish this call, and go to the start of the next: of the same signature, or the named one.

        Variables keep their values. An input that is not given takes the next sample, or else the latest output of
        the same name, or else a generated value. `feed_back` maps other outputs' names to inputs' names.
        """
        if error := self.finish().error:
            raise UsageError(f"This call fails at node {error.index}, so no other can follow. Change or swap it first.")
        first, last = self.calls[0].feed, self.calls[-1]
        name = signature or last.feed.entry.name or None
        feed = feed_for(self.model, inputs, None, self._normalize, signature=name)
        if inputs is None and first.stream and feed.entry.subgraph == first.entry.subgraph:
            used = 1 + sum(call.is_sample for call in self.calls[1:])
            if used == first.call_count():
                raise UsageError(f"There is no sample after {first.stream.name(used - 1)}. Give the inputs.")
            feed = first.from_sample(used)
        elif feed.entry.subgraph == last.feed.entry.subgraph:  # a resize lasts, as in the runtime
            shapes = (new if i in feed.sized else last.inputs[i].shape for i, new in enumerate(feed.shapes))
            feed = replace(feed, shapes=tuple(shapes))
        state, earlier = dict(self._timeline.main.state), {**last.earlier, **last.named(self.outputs)}
        made = invocation(feed, len(self.calls), self._seed, state, earlier, feed_back or {})
        self.calls.append(replace(made, is_sample=inputs is None and bool(feed.given)))
        return self._begin()

    def goto_call(self, number: int) -> Stop:
        """Go back to the start of a call, counted from 1. Later calls, and changes to its tensors, are forgotten."""
        if not 1 <= number <= len(self.calls):
            raise UsageError(f"There is no call {number}. The calls so far are 1 to {len(self.calls)}.")
        del self.calls[number:]
        return self._begin()

    def goto(self, node: int, subgraph: int | None = None) -> Stop:
        """Go, in either direction, to just after a node's first run in this call. Breakpoints are passed."""
        subgraph = self._timeline.root if subgraph is None else subgraph
        node_at(self.model, subgraph, node)
        if (time := self._timeline.first_runs.get((subgraph, node))) is not None:
            return self._seek(time)
        while (step := self._advance().step) and (step.subgraph, step.number) != (subgraph, node):
            pass
        return self.stop

    def restart(self) -> Stop:
        """Go to the start of this call and undo every change to a tensor. Breakpoints and swapped kernels stay."""
        self._timeline.restart()
        return self._seek(0)

    def break_at(
        self,
        node: int | None = None,
        *,
        subgraph: int | None = None,
        op: str | None = None,
        layer: str | None = None,
        tensor: str | None = None,
        when: str | Predicate | None = None,
        share: float = breakpoints.SATURATED_SHARE,
    ) -> Breakpoint:
        """Stop after each node for which all that is given holds. To drop one, remove it from `breakpoints`.

        `layer` is a part of a source layer's name and `tensor` the name of an output; both may hold * and ?. `when` is
        a function of the step, "nan" for a new NaN or infinity, or "saturation" for more than `share` of an output at
        an end of its range.
        """
        subgraph = self._timeline.root if subgraph is None else subgraph
        self.breakpoints.append(breakpoints.breakpoint_for(self.model, node, subgraph, op, layer, tensor, when, share))
        return self.breakpoints[-1]

    @property
    def frames(self) -> list[Frame]:
        """The subgraphs that are running, outermost first."""
        if step := self.stop.step:
            return [*step.callers, step.frame]
        return self._timeline.unfinished if self.stop.error else [self._timeline.main]

    @property
    def node(self) -> int | None:
        """The number, in the innermost subgraph, of the node that has just run or failed."""
        return self.stop.step.number if self.stop.step else self.frames[-1].position if self.stop.error else None

    @property
    def inputs(self) -> list[Array | None]:
        """Those of the node that has just run or failed. At the start and the end, the model's."""
        graph = self.frames[-1].plan.graph
        tensors = graph.inputs if self.node is None else graph.nodes[self.node].inputs
        if self.stop.step:
            return list(self.stop.step.inputs)
        values: list[Array | None] = [None] * len(tensors)
        for position, tensor in enumerate(tensors):
            with suppress(RefliteError):  # it is absent, or the very lack of it is the error
                values[position] = self.read(tensor)
        return values

    @property
    def outputs(self) -> list[Array]:
        """Those of the node that has just run. At the end, the model's."""
        if step := self.stop.step:
            return [step.frame.read(tensor) for tensor in step.node.outputs]
        return self._timeline.main.outputs if self.stop.kind == "end" else []

    def read(self, tensor: TensorKey, *, subgraph: int | None = None, real: bool = False) -> Array:
        """A tensor by name or number; dequantized, with `real`. One that has been freed is computed again."""
        frame, index = self.locate(tensor, subgraph)
        plan, maker = frame.plan, frame.plan.graph.producers.get(index, -1)
        if maker >= frame.position:
            raise UsageError(f"Tensor {index} does not exist yet: run {node_text(self.model, plan.number, maker)}.")
        value, quant = self._timeline.recall(frame, index), plan.specs[index].quant
        return dequantize(value, quant) if real and quant and value.dtype not in FLOATS else value

    __getitem__ = read

    def write(self, tensor: TensorKey, value: ArrayLike, *, subgraph: int | None = None, real: bool = False) -> None:
        """Change a tensor for the nodes still to read it. The value is broadcast; and quantized, with `real`."""
        frame, index = self.locate(tensor, subgraph)
        graph, spec = frame.plan.graph, frame.plan.specs[index]
        old = self.read(index, subgraph=frame.plan.number)
        # A caller's node has taken its inputs already.
        first_reader = frame.position + (frame is not self.frames[-1])
        last_reader = max(graph.consumers.get(index, [-1]))
        if last_reader < first_reader and index not in graph.outputs and not spec.variable:
            remedy = f" Go back to before node {last_reader} first." if last_reader >= 0 else ""
            raise UsageError(f"No node is still to read tensor {index}, so changing it would do nothing.{remedy}")
        for reader in graph.consumers.get(index, ()):
            stage = frame.plan.stages[reader]
            if reader >= first_reader and stage and stage.op.ignores(index):
                raise UsageError(
                    f"The GPU folds node {reader} and its neighbours into one layer, which would not see a change to "
                    f"tensor {index}. Swap node {reader} for the plain kernel first."
                )
        self._timeline.edit(frame, index, replacement(old, value, spec.quant if real else None))

    __setitem__ = write

    def swap(self, node: int, kernel: Kernel | None = None, *, subgraph: int | None = None) -> Stop:
        """Give a node a function of its input arrays as its kernel, or with None, reflite's plain CPU kernel.

        If the node has run already, this goes back to just before its first run.
        """
        subgraph = self._timeline.root if subgraph is None else subgraph
        name = node_at(self.model, subgraph, node).op
        if kernel is not None and not callable(kernel):
            raise UsageError(f"A kernel is a function of the node's inputs, not a {type(kernel).__name__}.")
        self._swaps[subgraph, node] = OPS.get(name) if kernel is None else op_around(name, kernel)
        time = self._timeline.first_runs.get((subgraph, node), self._timeline.time + 1) - 1
        self._timeline.change_program(self._program(), time)
        return self._seek(time)

    def beside(self, other: "Debugger") -> Iterator[Pair]:
        """Step two machines through the same model. Steps in a loop or a branch that only one takes are left out."""
        for _ in self:
            if pair := self.pair_with(other):
                yield pair
            elif other.stop.error:
                raise other.stop.error

    def pair_with(self, other: "Debugger") -> Pair | None:
        """Bring another debugger to this one's step. None if it fails earlier or takes another path."""
        if other._wiring != self._wiring:
            raise UsageError("Only models with the same nodes can be stepped side by side. Compare others with diff.")
        if (left := self.stop.step) is None or other._timeline.root != (root := self._timeline.root):
            return None
        if left.callers:
            caller = left.callers[0].position
            other._enter(caller, self._timeline.time - self._timeline.first_runs.get((root, caller - 1), 0))
        else:
            other.goto(left.number)
        right = other.stop.step
        if right is None or _path(right) != _path(left):
            return None
        outputs = zip(self.outputs, other.outputs, left.frame.plan.outputs_of(left.number), strict=True)
        gaps = (gap_between(ours, theirs, spec.quant) for ours, theirs, spec in outputs if not ours.dtype.names)
        return Pair(left, right, max(gaps, key=lambda gap: gap.error, default=Gap(0.0)))

    def locate(self, tensor: TensorKey, subgraph: int | None = None) -> tuple[Frame, int]:
        """A number is of the innermost subgraph, and a name is looked for from there outwards."""
        frames = [frame for frame in reversed(self.frames) if subgraph in (None, frame.plan.number)]
        if not frames:
            raise UsageError(f"Subgraph {subgraph} is not running, so it has no tensors. Stop at one of its nodes.")
        if not isinstance(tensor, str):
            if not 0 <= tensor < (count := len(frames[0].plan.graph.tensors)):
                raise UsageError(f"There is no tensor {tensor}. Subgraph {frames[0].plan.number} has 0 to {count - 1}.")
            return frames[0], int(tensor)
        named = self.names.get(tensor, [])
        for frame in frames:
            found = sorted({index for number, index in named if number == frame.plan.number})
            if len(found) > 1 and (published := self._published.get((frame.plan.number, tensor))):
                # An input and an output may share a name, as a cache does. It means the output once that exists.
                made = [t for t in published if frame.plan.graph.producers.get(t, -1) < frame.position]
                return frame, (made or published)[-1]
            if len(found) > 1:
                raise UsageError(f"Tensors {found[0]} and {found[1]} are both named {tensor!r}. Give the number.")
            if found:
                return frame, found[0]
        if named:
            raise UsageError(f"{tensor!r} exists only while subgraph {named[0][0]} runs. Stop at one of its nodes.")
        raise UsageError(f"There is no tensor named {tensor!r}.{suggestion(tensor, self.names)}")

    @cached_property
    def names(self) -> dict[str, list[tuple[int, int]]]:
        """The (subgraph, tensor) places of each tensor name, and of each name in a signature."""
        places: dict[str, list[tuple[int, int]]] = {}
        for number, graph in enumerate(self.model.subgraphs):
            for index, tensor in enumerate(graph.tensors):
                places.setdefault(tensor.name, []).append((number, index))
        for (number, name), tensors in self._published.items():
            places.setdefault(name, []).extend((number, index) for index in tensors)
        return places

    @cached_property
    def _published(self) -> dict[tuple[int, str], list[int]]:
        tensors: dict[tuple[int, str], list[int]] = {}
        for signature in self.model.signatures:
            for name, index in (*signature.inputs, *signature.outputs):
                tensors.setdefault((signature.subgraph, name), []).append(index)
        return tensors

    def __repr__(self) -> str:
        return f"<Debugger on {self.target}: {self.stop!r}>"

    def _repr_html_(self) -> str:
        return self.stop._repr_html_()

    @cached_property
    def _wiring(self) -> int:
        return hash(tuple((number, node.op, len(node.outputs)) for number, _, node in self.model.all_nodes()))

    def _begin(self) -> Stop:
        call = self.calls[-1]
        self._timeline = Timeline(self._program(), call.feed.entry.subgraph, call.inputs, call.state, self._memory)
        self.stop = Stop("start")
        return self.stop

    def _program(self) -> Program:
        call = self.calls[-1]
        entry, shapes = call.feed.entry, [value.shape for value in call.inputs]
        # On a GPU, a swapped node must not stay fused with its neighbours.
        program = self.target.program(call.feed.model, shapes, [n for at, n in self._swaps if at == entry.subgraph])
        overrides = {(entry.number(subgraph), index): op for (subgraph, index), op in program.overrides.items()}
        return Program(self.model, program.ops, {place: op for place, op in (overrides | self._swaps).items() if op})

    def _advance(self) -> Stop:
        try:
            step = self._timeline.advance()
            self.stop = Stop("step", step) if step else Stop("end")
        except NodeError as error:
            self.stop = Stop("error", error=error)
        except BaseException:  # such as Ctrl-C, in the middle of a node
            self._seek(self._timeline.time, again=True)
            raise
        return self.stop

    def _run_until(self, is_there: Callable[[Step], bool]) -> Stop:
        while step := self._advance().step:
            if hit := next((point for point in self.breakpoints if point.holds(step)), None):
                self.stop = Stop("breakpoint", step, hit)
            if hit or is_there(step):
                break
        return self.stop

    def _seek(self, time: int, again: bool = False) -> Stop:
        try:
            if again or time != self._timeline.time or self.stop.step is None:
                self._timeline.rewind(time)
        finally:
            self.stop = Stop("step", self._timeline.step) if self._timeline.step else Stop("start")
        return self.stop

    def _enter(self, caller: int, steps: int) -> None:
        """Go so many steps into a node of the main graph, but not past its end."""
        timeline, root = self._timeline, self._timeline.root
        if caller and (root, caller - 1) not in timeline.first_runs and self.goto(caller - 1).step is None:
            return
        time = timeline.first_runs.get((root, caller - 1), 0) + steps
        if (end := min(time, timeline.first_runs.get((root, caller), time))) <= timeline.time:
            self._seek(end)
        while timeline.time < time and (root, caller) not in timeline.first_runs and self._advance().step:
            pass


def _seeded(model: Model, seed: int) -> Model:
    """A random op without a seed gets one, or the past would change each time that it is replayed."""
    for number in {number for number, _, node in model.all_nodes() if is_unseeded(node)}:
        graph = model.subgraphs[number]
        nodes = tuple(
            node.with_options(seed=seed + (number << 16), seed2=index + 1) if is_unseeded(node) else node
            for index, node in enumerate(graph.nodes)
        )
        model = model.with_subgraph(number, replace(graph, nodes=nodes))
    return model


def _path(step: Step) -> list[tuple[int, int]]:
    return [*((frame.plan.number, frame.position) for frame in step.callers), (step.subgraph, step.number)]
