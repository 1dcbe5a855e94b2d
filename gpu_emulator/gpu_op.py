"""A delegated node as an op of the interpreter: declared types outside, and the GPU's arithmetic inside."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from reflite.gpu_emulator import pointwise, spatial
from reflite.gpu_emulator.delegates import Delegate
from reflite.gpu_emulator.fake_quant import FakeQuantizer
from reflite.gpu_emulator.fusion import folded_into
from reflite.gpu_emulator.gpu_graph import Operation
from reflite.gpu_emulator.half import Arithmetic
from reflite.gpu_emulator.lowering import applies_activation
from reflite.gpu_emulator.site import KERNELS, Role, Site
from reflite.gpu_emulator.view import NodeView, Operand
from reflite.gpu_emulator.weighted import LAYERS
from reflite.kernels.contract import Op, Prepared, State
from reflite.kernels.dtypes import FLOAT16, FLOAT32, Array
from reflite.kernels.folding import as_arrays
from reflite.kernels.quantization import dequantize, quantize
from reflite.kernels.spec import Spec

__all__ = ["GpuOp", "is_real", "real_values", "spatial"]  # importing spatial registers its kernels
_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")


def is_real(spec: Spec) -> bool:
    return spec.dtype in (FLOAT32, FLOAT16) or spec.quant is not None


def real_values(spec: Spec, stored: Array) -> Array:
    quantized = spec.quant and stored.dtype not in (FLOAT32, FLOAT16)
    return dequantize(stored, spec.quant) if spec.quant and quantized else stored.astype(np.float32, copy=False)


def _as_float(spec: Spec | None) -> Spec | None:
    if spec is None or not is_real(spec):
        return spec
    source = (lambda: real_values(spec, spec.value)) if spec.has_value else None
    return replace(spec, dtype=FLOAT32, quant=None, source=source)


@dataclass(frozen=True)
class GpuOp(Op):
    """Its `function` is the CPU kernel, which on floats gives the shapes and does the mere moving of values."""

    node: NodeView = field(kw_only=True)
    role: Role = field(kw_only=True)
    delegate: Delegate = field(kw_only=True)
    math: Arithmetic = field(kw_only=True)

    @property
    def pure(self) -> bool:
        return False

    def prepare(self, inputs: Sequence[Spec | None], offered: Mapping[str, Any]) -> Prepared:
        outs, floats = offered["outs"], list(map(_as_float, inputs))
        if self.name in _CONVERSIONS:
            on_cpu = Prepared([spec for spec in floats if spec], lambda x: x)
        else:
            float_outs = list(map(_as_float, outs))
            plain = {"activation": "NONE"} if applies_activation(self.node) else {}
            on_cpu = super().prepare(floats, {**offered, "out": float_outs[0], "outs": float_outs, **plain})
        made = [out.like(spec.dims) if is_real(out) else spec for spec, out in zip(on_cpu.outputs, outs, strict=True)]
        return Prepared(made, _Run(self, on_cpu, inputs, made, offered["state"]))


@dataclass
class _Run:
    op: GpuOp
    on_cpu: Prepared
    inputs: Sequence[Spec | None]
    outputs: Sequence[Spec]
    state: State

    def __call__(self, *arrays: Array | None) -> list[Array]:
        op, node = self.op, self.op.node
        wide = op.role.inside_kernel or op.role.ends_kernel
        math = replace(op.math, precision="fp32") if wide else op.math
        site = Site(node, op.role, op.delegate, math, self.on_cpu.run, self.outputs[0].shape.static)
        if node.op in LAYERS or op.role.host:
            results = [self._layer(site, arrays)]
        else:
            results = self._compute(site, [self._load(position, x) for position, x in enumerate(arrays)])
        if op.role.ends_kernel:
            results = [replace(site, math=op.math).narrow(results[0])]
        if applies_activation(node):
            results = [pointwise.activate(site, results[0], node.activation)]
        return [self._store(*each) for each in zip(node.outputs, self.outputs, results, strict=True)]

    def _compute(self, site: Site, operands: list[Array | None]) -> list[Array]:
        if site.node.op in KERNELS and is_real(self.outputs[0]):
            return [KERNELS[site.node.op](site, *operands)]
        if site.node.op == "DEQUANTIZE" and site.node.input(0).runtime and site.node.input(0).quantized:
            return [self._quantizer(site.node.input(0)).rounded(site.reference(*operands))]
        return [site.math.round(x) if x.dtype == FLOAT32 else x for x in as_arrays(site.reference(*operands))]

    def _load(self, position: int, stored: Array | None, *, rounded: bool = True) -> Any:
        if stored is None or (spec := self.inputs[position]) is None or not is_real(spec):
            return stored
        operand, role = self.op.node.input(position), self.op.role
        if operand.index in role.fake_quantized and operand.is_8_bit:
            return self._quantizer(operand).decode(stored)
        values = real_values(spec, stored)
        in_kernel = operand.index in role.wide_inputs or (operand.constant and role.inside_kernel)
        if in_kernel or not rounded:
            return values
        return self.op.math.round(values, "constant" if operand.constant else "input")

    def _store(self, operand: Operand, spec: Spec, values: Array) -> Array:
        values = values.reshape(spec.shape.static)
        if not is_real(spec) or spec.dtype in (FLOAT32, FLOAT16) or spec.quant is None:
            return values.astype(spec.dtype, copy=False)
        if operand.index in self.op.role.fake_quantized:
            return self._quantizer(operand).encode(values)
        return quantize(values, spec.quant, spec.dtype)  # the CPU does this, on the way out

    def _quantizer(self, operand: Operand) -> FakeQuantizer:
        assert operand.spec.quant
        return FakeQuantizer(self.op.math, operand.spec.quant, operand.dtype, self.op.delegate.name == "gpu")

    def _layer(self, site: Site, arrays: Sequence[Array | None]) -> Array:
        """A layer, or a node that is folded into one.

        The tensors inside a folded chain do not exist on the GPU. They show their float32 values, while the real
        one travels along the chain in `state`.
        """
        node, host = site.node, site.role.host
        image = 2 if node.op == "TRANSPOSE_CONV" else 1 if node.input(0).constant else 0
        before, after = folded_into(host) if host else ([], [])
        chain = [op.origin.index for op in (*before, host, *after)] if host else [node.index]
        key = "gpu", chain[0]
        travelling: Array = self._load(image, arrays[image]) if node.index == chain[0] else self.state[key]
        if node.op in LAYERS:
            x = travelling.reshape(np.shape(arrays[image]))  # type: ignore[arg-type]
            travelling = LAYERS[node.op](site, x, *self._parameters(site, arrays, before, after))
        unrounded = [self._load(position, x, rounded=False) for position, x in enumerate(arrays)] if host else []
        if node.index == chain[-1]:
            return travelling
        if node.op not in (*LAYERS, "ADD", "ADD_N", "MUL"):  # padding
            travelling = site.reference(
                *unrounded[:image], travelling.reshape(unrounded[image].shape), *unrounded[image + 1 :]
            )
        self.state[key] = travelling
        return site.reference(*unrounded)

    def _parameters(
        self, site: Site, arrays: Sequence[Array | None], before: list[Operation], after: list[Operation]
    ) -> tuple[Array, Array]:
        """The weights and the bias, in float32, with the folded constants in them."""
        node = site.node
        weights = self._load(1, arrays[1], rounded=node.input(1).runtime)
        if node.op == "BATCH_MATMUL" and not node.options["adj_y"]:
            weights = weights.swapaxes(-1, -2)
        last = 3 if node.op == "TRANSPOSE_CONV" else 2
        bias = self._load(last, arrays[last], rounded=False) if len(arrays) > last else None
        bias = np.zeros(site.shape[-1], np.float32) if bias is None else bias.ravel()
        return _folded(weights, bias, node, before, after)


def _folded(
    weights: Array, bias: Array, node: NodeView, before: list[Operation], after: list[Operation]
) -> tuple[Array, Array]:
    per_output = (-1,) if node.op == "DEPTHWISE_CONV_2D" else (-1, *[1] * (weights.ndim - 1))
    for operation in after:
        c = _constant_of(operation)
        weights, bias = (weights * c.reshape(per_output), bias * c) if operation.kind == "mul" else (weights, bias + c)
    for operation in reversed(before):
        if operation.kind == "add":
            bias = bias + (weights * _constant_of(operation)).reshape(len(weights), -1).sum(1)
        elif operation.kind == "mul":
            weights = weights * _for_each_input(_constant_of(operation), weights, node)
    return weights, bias


def _for_each_input(c: Array, weights: Array, node: NodeView) -> Array:
    if c.size in (1, weights.shape[-1]):
        return c
    if node.op == "DEPTHWISE_CONV_2D":
        return np.repeat(c, weights.shape[-1] // c.size)
    groups = c.reshape(-1, 1, 1, weights.shape[-1])
    return np.repeat(groups, len(weights) // len(groups), 0)


def _constant_of(operation: Operation) -> Array:
    if operation.constant is None:  # x + x
        return np.full(1, 2, np.float32)
    return real_values(operation.constant.spec, operation.constant.spec.value).ravel()
