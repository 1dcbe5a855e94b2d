"""What a run is made of: a frame of live tensors, and a step for each node that has run."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from reflite.errors import OpError
from reflite.kernels.contract import State
from reflite.kernels.dtypes import INT8, STRING, Array
from reflite.kernels.folding import as_arrays
from reflite.kernels.spec import Spec
from reflite.model.graph import Node
from reflite.notebook import html_table
from reflite.runtime.plan import Plan, Stage

Progress = Callable[[int, int], None]
"""Called with how much is done, and how much there is."""


class Frame:
    """One activation of a subgraph: its live tensors and the next node to run."""

    def __init__(self, plan: Plan, state: State, values: dict[int, Array], keep: bool = False) -> None:
        self.plan = plan
        self.state = state
        self.values = values
        self.keep = keep
        """Keep every tensor instead of freeing it after its last use."""
        self.position = 0
        self.edited = False

    def read(self, tensor: int) -> Array:
        value = self.values.get(tensor)
        if value is not None:
            return value
        spec = self.plan.specs[tensor]
        if spec.constant:
            value = self.plan.loaded[tensor] = spec.value
            return value
        if spec.variable:
            held: Array | None = self.state.get(self.variable_key(tensor))
            return initial_value(spec) if held is None else held
        if spec.dims is not None and spec.size == 0:
            return np.zeros(spec.shape.static, spec.dtype)
        raise OpError(f"tensor {tensor} lacks data: it is no input or constant, and no earlier node makes it")

    def write(self, tensor: int, value: Array) -> None:
        if self.plan.specs[tensor].variable:
            self.state[self.variable_key(tensor)] = value
        else:
            self.values[tensor] = value

    def store(self, node: Node, stage: Stage, result: Any) -> list[Array]:
        """Keep what a kernel made, holding it to what its first half promised. Returns the node's outputs."""
        if type(result) is np.ndarray and (result.shape, result.dtype) == stage.promised:
            self.values[node.outputs[0]] = result
            return [result]
        made = as_arrays(result)
        updates = stage.prepared.updates if stage.prepared else ()
        if len(made) != len(node.outputs) + len(updates):
            raise TypeError(f"it promised {len(node.outputs) + len(updates)} results and made {len(made)}")
        for position in reversed(updates):
            self.write(node.inputs[position], made.pop())
        for tensor, spec, value in zip(node.outputs, stage.outputs, made, strict=False):
            fits = value.shape == spec.dims or spec.dims is None or spec.dims.admits(value.shape)
            if value.dtype != spec.dtype or not fits:
                raise TypeError(f"it promised {spec!r} and made {Spec.of(value)!r}")
            if not self._is_initialized(node, tensor):
                self.write(tensor, value)
        return made

    def _is_initialized(self, node: Node, tensor: int) -> bool:
        """TFLite dequantizes a constant only once. Float16 files give an LSTM its first state that way."""
        is_constant = node.op == "DEQUANTIZE" and self.plan.graph.tensors[node.inputs[0]].is_constant
        return is_constant and self.variable_key(tensor) in self.state

    def assign(self, tensor: int, value: Array) -> None:
        """Change a tensor from outside. Later nodes are prepared again, since shapes may have hung on it."""
        self.write(tensor, value)
        self.edited = True

    def variable_key(self, tensor: int) -> tuple[str, int, int]:
        return "variable", self.plan.number, tensor

    @property
    def outputs(self) -> list[Array]:
        return [self.read(tensor) for tensor in self.plan.graph.outputs]


def initial_value(spec: Spec) -> Array:
    """Zeros, which for int8 means the zero point."""
    zero = spec.quant.zero_point if spec.quant and spec.dtype == INT8 else b"" if spec.dtype == STRING else 0
    return np.full(spec.shape.static, np.array(zero).astype(spec.dtype), spec.dtype)


class Step(NamedTuple):
    """A node that has just run. Its inputs are freed when the next step is asked for."""

    frame: Frame
    number: int
    """The node's number in its subgraph."""
    inputs: Sequence[Array | None]
    outputs: Sequence[Array]
    callers: tuple[Frame, ...] = ()
    """The frames above this one, outermost first. Each has its `position` at the calling node."""

    @property
    def subgraph(self) -> int:
        return self.frame.plan.number

    @property
    def node(self) -> Node:
        return self.frame.plan.graph.nodes[self.number]

    def __repr__(self) -> str:
        where = f" of subgraph {self.subgraph}" if self.subgraph else ""
        results = ", ".join(repr(Spec.of(value)) for value in self.outputs)
        return f"<Step node {self.number} ({self.node.op}){where} -> {results}>"

    def _repr_html_(self) -> str:
        tensors = self.frame.plan.graph.tensors
        sides = (("input", self.node.inputs, self.inputs), ("output", self.node.outputs, self.outputs))
        rows = [
            (f"{side} {position}", tensor, tensors[tensor].name, repr(Spec.of(value)), _glimpse(value))
            for side, numbers, values in sides
            for position, (tensor, value) in enumerate(zip(numbers, values, strict=True))
            if value is not None
        ]
        return html_table(repr(self), ("", "tensor", "name", "type", "values"), rows, len(rows))


def _glimpse(value: Array) -> str:
    return np.array2string(value.ravel(), precision=4, threshold=6, edgeitems=3)
