"""Giving some nodes of a quantized model a finer scheme. Their weights keep their integer type."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Literal

import numpy as np

from reflite.kernels.dtypes import FLOAT32, INT8, INT16, INT64, Array, DType, type_name
from reflite.kernels.numerics.quantization import quantize, real_values
from reflite.kernels.spec import Quantization, Spec
from reflite.model.edit import renumbered, with_tidy_subgraph
from reflite.model.format.layout import default_options
from reflite.model.graph import ABSENT, Buffer, Model, Node, Tensor
from reflite.model.op_versions import least_version
from reflite.rewrites.dequantize import is_quantized, representable_range, with_dropped_activation
from reflite.runtime.plan import Plan
from reflite.runtime.site import Site, sites_of

Scheme = Literal["int16", "dynamic", "float"]
"""Activations in 16 bits; in float, and rounded to int8 inside each layer at run time; or in float throughout."""

LAYERS = ("FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D")
_INT16_VERSIONS = {"FULLY_CONNECTED": 7, "CONV_2D": 4, "DEPTHWISE_CONV_2D": 5, "ADD": 4, "MUL": 4, "RESHAPE": 1}
_DYNAMIC_VERSIONS = {"FULLY_CONNECTED": 12, "CONV_2D": 5, "DEPTHWISE_CONV_2D": 6}
_FEW_VALUES = 16
"""A DEQUANTIZE node takes more room than so many floats."""


def scheme_for(site: Site, wanted: Scheme) -> Scheme:
    """The wanted scheme if the node has a kernel for it, and else float."""
    if site.op in LAYERS and not _has_symmetric_weights(site):
        return "float"
    if wanted == "dynamic" and site.op in LAYERS:
        weights = site.input(1).quant
        return wanted if site.op != "DEPTHWISE_CONV_2D" or (weights and weights.per_channel) else "float"
    if wanted == "int16" and site.op in _INT16_VERSIONS and site.input(0).dtype == site.output.dtype == INT8:
        return wanted
    return "float"


def _has_symmetric_weights(site: Site) -> bool:
    weights = site.input(1)
    return bool(weights.constant and weights.dtype == INT8 and weights.quant and not weights.quant.zero_points.any())


def with_schemes(plan: Plan, schemes: Mapping[int, Scheme]) -> Model:
    """The model's inputs and outputs keep their types. Between two changed nodes, nothing is rounded to 8 bits."""
    rewriter = _Rewriter(plan)
    for site in sites_of(plan):
        rewriter.add(site, schemes.get(site.index))
    for tensor in plan.graph.outputs:
        rewriter.as_stored(tensor)
    nodes = tuple(renumbered(node, lambda t: rewriter.renamed.get(t, t)) for node in rewriter.nodes)
    return with_tidy_subgraph(
        plan.model, plan.number, replace(plan.graph, tensors=tuple(rewriter.tensors), nodes=nodes)
    )


def _int16_scale(spec: Spec) -> Quantization:
    """The calibrated range, in finer steps."""
    return Quantization.of(max(map(abs, representable_range(spec))) / np.iinfo(INT16).max)


class _Rewriter:
    """Copies the nodes in order, and converts a tensor wherever its reader wants another form."""

    def __init__(self, plan: Plan) -> None:
        self.graph, self.specs = plan.graph, plan.specs
        self.tensors, self.nodes = list(plan.graph.tensors), list[Node]()
        self.renamed: dict[int, int] = {}
        self._finest: dict[int, int] = {}
        """For each old tensor whose node has changed, the tensor that now holds its values."""
        self._forms: dict[tuple[int, DType], int] = {}

    def add(self, site: Site, scheme: Scheme | None) -> None:
        source = site.node.inputs[0] if site.node.inputs else ABSENT
        if site.op == "DEQUANTIZE" and source in self._finest:
            self._dequantize(site, self._finest[source])
        elif scheme is None or site.op == "DEQUANTIZE":
            self.nodes.append(replace(site.node, inputs=tuple(map(self.as_stored, site.node.inputs))))
        elif site.op == "QUANTIZE":
            self._finest[site.node.outputs[0]] = self._finest.get(source, source)
        elif scheme_for(site, scheme) == "int16":
            self._in_int16(site)
        else:
            self._in_float(site, is_dynamic=scheme_for(site, scheme) == "dynamic")

    def as_stored(self, tensor: int) -> int:
        if tensor in self._finest and (key := (tensor, self.tensors[tensor].dtype)) not in self._forms:
            self._convert(self._finest[tensor], tensor)
            self._forms[key] = tensor
        return tensor

    def _dequantize(self, site: Site, source: int) -> None:
        result, ends = site.node.outputs[0], (*self.graph.inputs, *self.graph.outputs)
        if self.tensors[source].dtype != FLOAT32:
            self._convert(source, result)
        elif source in ends or source in self.renamed or self.tensors[source].is_constant:
            self._convert(self.as_stored(site.node.inputs[0]), result)
        else:
            self.renamed[source] = result

    def _in_float(self, site: Site, *, is_dynamic: bool) -> None:
        inputs = [
            tensor if is_dynamic and position == 1 else self._form(tensor, FLOAT32)
            for position, tensor in enumerate(site.node.inputs)
        ]
        node = self._copied(site, inputs, FLOAT32)
        if "asymmetric_quantize_inputs" in node.options:
            node = node.with_options(asymmetric_quantize_inputs=is_dynamic)
        if is_dynamic:
            version: int | None = _DYNAMIC_VERSIONS[site.op]
        else:
            operands = [spec and _as_float(spec) for spec in site.plan.inputs_of(site.index)]
            version = least_version(node, operands, [_as_float(spec) for spec in site.outputs])
        self.nodes.append(replace(node, version=version or node.version))

    def _in_int16(self, site: Site) -> None:
        if site.op not in LAYERS:
            inputs = [self._form(tensor, INT16) for tensor in site.node.inputs]
        else:
            inputs = [self._form(site.node.inputs[0], INT16), site.node.inputs[1], self._wide_bias(site)]
        node = self._copied(site, inputs, INT16)
        if "pot_scale_int16" in node.options:
            node = node.with_options(pot_scale_int16=False)
        self.nodes.append(replace(node, version=_INT16_VERSIONS[site.op]))

    def _wide_bias(self, site: Site) -> int:
        weights = site.input(1).quant
        if not site.has_input(2) or weights is None:
            return ABSENT
        scales = _int16_scale(site.input(0)).scale * weights.scales
        value = np.rint(real_values(site.input(2), site.input(2).value) / scales).astype(INT64)
        return self._new(site.node.inputs[2], INT64, Quantization.of(scales, np.zeros(scales.size, INT64)), value)

    def _copied(self, site: Site, inputs: list[int], dtype: DType) -> Node:
        """The node on these operands, with its quantized results in new tensors of that type."""
        for tensor in site.node.outputs:
            if is_quantized(spec := self.specs[tensor]):
                self._finest[tensor] = self._new(tensor, dtype, _int16_scale(spec) if dtype == INT16 else None)
        outputs = tuple(self._finest.get(tensor, tensor) for tensor in site.node.outputs)
        node = replace(with_dropped_activation(site.node, site.output), inputs=tuple(inputs), outputs=outputs)
        if "quantized_bias_type" in node.options:
            return node.with_options(quantized_bias_type=default_options(node.op)["quantized_bias_type"])
        return node

    def _form(self, tensor: int, dtype: DType) -> int:
        """The values of an old tensor in float32 or int16."""
        if tensor == ABSENT or not is_quantized(spec := self.specs[tensor]):
            return tensor
        source, quant = self._finest.get(tensor, tensor), _int16_scale(spec) if dtype == INT16 else None
        if (self.tensors[source].dtype, self.tensors[source].quant) == (dtype, quant):
            return source
        if (tensor, dtype) not in self._forms:
            self._forms[tensor, dtype] = self._converted(tensor, source, dtype, quant)
        return self._forms[tensor, dtype]

    def _converted(self, tensor: int, source: int, dtype: DType, quant: Quantization | None) -> int:
        spec = self.specs[tensor]
        is_constant = self.tensors[tensor].is_constant
        if is_constant and (quant or spec.dtype.itemsize > 2 or spec.value.size <= _FEW_VALUES):
            real = real_values(spec, spec.value)
            return self._new(tensor, dtype, quant, quantize(real, quant, dtype) if quant else real)
        result = self._new(tensor, dtype, quant)
        self._convert(source, result)
        return result

    def _new(self, like: int, dtype: DType, quant: Quantization | None, value: Array | None = None) -> int:
        old = self.tensors[like]
        buffer = None if value is None else Buffer(memoryview(value.astype(dtype).tobytes()))
        name = f"{old.name};{type_name(dtype)}"
        self.tensors.append(Tensor(name, dtype, old.shape, buffer, quant, old.signature, old.has_rank))
        return len(self.tensors) - 1

    def _convert(self, source: int, result: int) -> None:
        before, after = self.tensors[source], self.tensors[result]
        if after.dtype != FLOAT32:
            node = Node("QUANTIZE", (source,), (result,), version=2 if INT16 in (before.dtype, after.dtype) else 1)
        elif before.quant and before.quant.per_channel:
            node = Node("DEQUANTIZE", (source,), (result,), version=5)
        else:
            node = Node("DEQUANTIZE", (source,), (result,), version={INT8: 2, INT16: 3}.get(before.dtype, 1))
        self.nodes.append(node)


def _as_float(spec: Spec) -> Spec:
    return spec.like(spec.dims, FLOAT32) if is_quantized(spec) else spec
