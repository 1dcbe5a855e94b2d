"""A model bound to a table of kernels: prepares its subgraphs, and runs them as a stream of steps."""

from collections.abc import Generator, Mapping, Sequence
from dataclasses import replace
from functools import partial
from types import GeneratorType
from typing import Any

import numpy as np

from reflite.deadline import check_time
from reflite.errors import OpError, UnknownOpError, UsageError
from reflite.kernels.contract import OPS, Op, OpTable, Running, State, finish
from reflite.kernels.dtypes import Array
from reflite.kernels.shape import Dim, Shape, Undetermined
from reflite.kernels.spec import Spec
from reflite.model import binding
from reflite.model.graph import Model
from reflite.model.nesting import require_finite_nesting
from reflite.plugins import load_installed_plugins
from reflite.runtime.failure import NodeError, belongs_to_node
from reflite.runtime.plan import Plan, Stage, infer, stage_of
from reflite.runtime.steps import Frame, Step

Steps = Generator[Step, None, Sequence[Array]]
InputShapes = Sequence[Sequence[Dim] | None]
_PLANS_KEPT = 4


class Program:
    """Another runtime is another `ops` table; `overrides` swaps the kernel of single (subgraph, node) places."""

    def __init__(self, model: Model, ops: OpTable = OPS, overrides: Mapping[tuple[int, int], Op] | None = None) -> None:
        require_finite_nesting(model)
        load_installed_plugins()
        self.model = model
        self.ops = ops
        self.overrides = dict(overrides or {})
        self.state: State = {}
        """Variables, resources and random streams. Its values never change, so a copy of it is a checkpoint."""
        self.plans: list[dict[object, Plan]] = [{} for _ in model.subgraphs]
        """The latest plans of each subgraph, the newest last."""
        self._stored: dict[int, list[Spec]] = {}
        self._callees = [_Callee(self, number) for number in range(len(model.subgraphs))]

    def plan(self, shapes: InputShapes | None = None, subgraph: int = 0, *, trust_stored: bool = False) -> Plan:
        """Infer every shape from the inputs' shapes, which default to the stored ones.

        Failures are collected in the plan. The shapes after one are unknown, unless `trust_stored` takes the file's.
        """
        graph, plans = self.model.subgraphs[subgraph], self.plans[subgraph]
        shapes = [graph.tensors[index].shape for index in graph.inputs] if shapes is None else shapes
        if len(shapes) != len(graph.inputs):
            error = OpError if subgraph else UsageError
            raise error(f"subgraph {subgraph} takes {len(graph.inputs)} inputs, but gets {len(shapes)}")
        given = tuple(None if shape is None else Shape(shape) for shape in shapes)
        plan = plans.pop((given, trust_stored), None)
        if plan is None:
            specs = list(self._stored_specs(subgraph))
            for index, shape in zip(graph.inputs, given, strict=True):
                specs[index] = replace(specs[index], dims=shape, source=None, constant=False)
            plan = infer(Plan(self.model, subgraph, graph, specs), partial(self.prepare, subgraph), trust_stored)
        plans[given, trust_stored] = plan
        if len(plans) > _PLANS_KEPT:
            del plans[next(iter(plans))]
        return plan

    def all_plans(self, shapes: InputShapes | None = None) -> list[Plan]:
        """A plan for each subgraph: for the shapes that its caller gives it, or else for its stored ones."""
        plans = [self.plan(shapes)]
        for number, graph in enumerate(self.model.subgraphs[1:], 1):
            called = list(self.plans[number].values())
            stored = [graph.tensors[index].open_shape for index in graph.inputs]
            plans.append(called[-1] if called else self.plan(stored, number))
        return plans

    def prepare(self, subgraph: int, index: int, inputs: Sequence[Spec | None]) -> Stage:
        """The first half of one node."""
        graph = self.model.subgraphs[subgraph]
        node = graph.nodes[index]
        try:
            op = self.overrides.get((subgraph, index)) or self.ops.get(node.op)
            if op is None:
                kind = "unresolved custom op" if node.is_custom else "builtin op without a kernel"
                raise UnknownOpError(
                    f"{kind}: {node.op}. Register a kernel for it with @reflite.op, and load it with --plugin"
                )
            offered = binding.keywords_for(op, node, graph.tensors)
            offered.update(state=self.state, node_key=(subgraph, index), subgraphs=self._callees)
            try:
                return stage_of(op, inputs, op.prepare(inputs, offered), offered["outs"], f"Node {index} ({node.op})")
            except Undetermined:
                return Stage(op, None, offered["outs"], settled=False)
        except Exception as error:
            if belongs_to_node(error):
                raise NodeError(self.model, subgraph, index, inputs, error, "prepare") from error
            raise

    def start(self, inputs: Sequence[Array], subgraph: int = 0, *, keep: bool = False) -> Frame:
        """A frame before its first node. A node that cannot be prepared fails only when it is reached."""
        plan = self.plan([value.shape for value in inputs], subgraph)
        frame = Frame(plan, self.state, {}, keep)
        for tensor, value in zip(plan.graph.inputs, inputs, strict=True):
            frame.write(tensor, value)
        return frame

    def steps(self, frame: Frame, *, shown: bool = True) -> Steps:
        """Run a frame from its position on. A called subgraph's steps come before that of the node that calls it."""
        plan, values, loaded = frame.plan, frame.values, frame.plan.loaded
        nodes, last_uses = plan.graph.nodes, plan.last_uses
        while (index := frame.position) < len(nodes):
            check_time()
            node, stage = nodes[index], plan.stages[index]
            if stage and stage.once and not (shown or frame.edited) and type(kept := stage.once.kept) is np.ndarray:
                values[node.outputs[0]] = kept
                frame.position += 1
                continue
            inputs: list[Array | None] = []
            try:
                inputs = [
                    values[t] if t in values else loaded[t] if t in loaded else frame.read(t) for t in node.inputs
                ]
                if stage is None or not stage.settled or frame.edited:
                    stage = self._prepare_again(frame, index, inputs)
                result = _quietly(stage, inputs) if shown else stage.run(inputs)
                if isinstance(result, GeneratorType):
                    result = yield from _called_from(frame, result)
                outputs = frame.store(node, stage, result)
            except Exception as error:
                if (placed := self._placed(error, frame, inputs)) is error:
                    raise
                raise placed from error
            frame.position += 1
            if shown:
                yield Step(frame, index, inputs, outputs)
            if not frame.keep:
                for tensor in last_uses.get(index, ()):
                    values.pop(tensor, None)
        return frame.outputs

    def finish(self, frame: Frame) -> list[Array]:
        """Run a frame to its end, with no one watching."""
        with np.errstate(all="ignore"):
            return list(finish(self.steps(frame, shown=False)))

    def run(self, inputs: Sequence[Array], subgraph: int = 0) -> list[Array]:
        return self.finish(self.start(inputs, subgraph))

    def _prepare_again(self, frame: Frame, index: int, inputs: Sequence[Array | None]) -> Stage:
        """With the actual shapes, which is worth remembering; failing that, with the actual values too."""
        plan = frame.plan
        pairs = list(zip(plan.inputs_of(index), inputs, strict=True))
        if not frame.edited:
            shapes = [None if value is None else value.shape for value in inputs]
            if index not in plan.retried or plan.retried[index][0] != shapes:
                specs = [None if s is None or v is None else replace(s, dims=Shape(v.shape)) for s, v in pairs]
                plan.retried[index] = shapes, self.prepare(plan.number, index, specs)
            if (stage := plan.retried[index][1]).settled:
                return stage
        specs = [None if s is None or v is None else _holding(s, v) for s, v in pairs]
        return self.prepare(plan.number, index, specs)

    def _placed(self, error: Exception, frame: Frame, inputs: Sequence[Array | None]) -> Exception:
        if belongs_to_node(error):
            specs = [None if value is None else Spec.of(value) for value in inputs]
            error = NodeError(self.model, frame.plan.number, frame.position, specs, error, "invoke")
        if isinstance(error, NodeError) and error.frame is None and error.subgraph == frame.plan.number:
            error.frame, error.inputs = frame, inputs
        return error

    def _stored_specs(self, subgraph: int) -> list[Spec]:
        """Shared by all plans, so that a constant is loaded once."""
        if subgraph not in self._stored:
            graph = self.model.subgraphs[subgraph]
            self._stored[subgraph] = [
                (binding.declared if index in graph.producers else binding.stored)(graph.tensors, index)
                for index in range(len(graph.tensors))
            ]
        return self._stored[subgraph]


class _Callee:
    def __init__(self, program: Program, number: int) -> None:
        self._program = program
        self._number = number
        self._graph = program.model.subgraphs[number]

    @property
    def inputs(self) -> Sequence[Spec]:
        return [binding.stored(self._graph.tensors, index) for index in self._graph.inputs]

    @property
    def ops(self) -> Sequence[str]:
        return [node.op for node in self._graph.nodes]

    def infer(self, *inputs: Spec) -> Sequence[Spec]:
        plan = self._program.plan([spec.dims for spec in inputs], self._number)
        if refusal := next((error for error in plan.errors if not error.is_unknown_op), None):
            raise refusal
        return [plan.specs[index].like(plan.specs[index].dims) for index in self._graph.outputs]

    def __call__(self, *inputs: Array) -> Running:
        return self._program.steps(self._program.start(inputs, self._number))


def _quietly(stage: Stage, inputs: Sequence[Array | None]) -> Any:
    """Overflow and NaN are results here. The consumer of the steps keeps its own NumPy settings."""
    with np.errstate(all="ignore"):
        return stage.run(inputs)


def _called_from(frame: Frame, running: Running) -> Steps:
    while True:
        try:
            with np.errstate(all="ignore"):
                step: Step = next(running)
        except StopIteration as stop:
            outputs: Sequence[Array] = stop.value
            return outputs
        yield step._replace(callers=(frame, *step.callers))


def _holding(spec: Spec, value: Array) -> Spec:
    return replace(spec, dtype=value.dtype, dims=Shape(value.shape), source=value, entries=None)
