"""Constant ADDs and MULs that a delegate folds into a layer's weights and bias, in float32, before it rounds them."""

from dataclasses import dataclass

import numpy as np

from reflite.gpu_emulator.graph.ir import Operation
from reflite.gpu_emulator.view import NodeView
from reflite.kernels.dtypes import Array
from reflite.kernels.numerics.quantization import real_values


@dataclass(frozen=True)
class FoldedLayer:
    """A layer, and the nodes before and after it that it absorbed, in the order of the data."""

    layer: NodeView
    before: tuple[Operation, ...] = ()
    after: tuple[Operation, ...] = ()

    @classmethod
    def around(cls, layer: Operation) -> "FoldedLayer | None":
        """Padding alone makes no chain, since folding it changes no rounding. Nor does a fold that loses a shape."""
        before = [op for op in reversed(layer.before) if op.kind in ("add", "mul", "pad") and len(op.inputs) == 1]
        after = [op for op in layer.after if op.kind in ("add", "mul") and len(op.inputs) == 1]
        steps = [op for op in before + after if op.kind != "pad"]
        if not steps or any(op.inputs[0].shape != op.outputs[0].shape for op in steps):
            return None
        return cls(layer.origin, tuple(before), tuple(after))

    @property
    def nodes(self) -> list[int]:
        return [*(op.origin.index for op in self.before), self.layer.index, *(op.origin.index for op in self.after)]

    @property
    def first(self) -> int:
        return (self.before[0].origin if self.before else self.layer).index

    @property
    def last(self) -> int:
        return (self.after[-1].origin if self.after else self.layer).index

    def fold(self, weights: Array, bias: Array) -> tuple[Array, Array]:
        per_output = (-1,) if self.layer.op == "DEPTHWISE_CONV_2D" else (-1, *[1] * (weights.ndim - 1))
        for operation in self.after:
            c = _constant_of(operation)
            if operation.kind == "mul":
                weights, bias = weights * c.reshape(per_output), bias * c
            else:
                bias = bias + c
        for operation in reversed(self.before):
            if operation.kind == "add":
                bias = bias + (weights * _constant_of(operation)).reshape(len(weights), -1).sum(1)
            elif operation.kind == "mul":
                weights = weights * self._for_each_input(_constant_of(operation), weights)
        return weights, bias

    def _for_each_input(self, c: Array, weights: Array) -> Array:
        if c.size in (1, weights.shape[-1]):
            return c
        if self.layer.op == "DEPTHWISE_CONV_2D":
            return np.repeat(c, weights.shape[-1] // c.size)
        groups = c.reshape(-1, 1, 1, weights.shape[-1])
        return np.repeat(groups, len(weights) // len(groups), 0)


def _constant_of(operation: Operation) -> Array:
    if operation.constant is None:  # x + x
        return np.full(1, 2, np.float32)
    return real_values(operation.constant.spec, operation.constant.spec.value).ravel()
