"""Putting a graph's tensors and nodes in the terms that ops take."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import numpy as np

from reflite.errors import ModelFileError, OpError
from reflite.kernels.contract import Op
from reflite.kernels.dtypes import Array
from reflite.kernels.shape import Shape
from reflite.kernels.spec import Quantization, Spec
from reflite.model.graph import ABSENT, Model, Node, Tensor


def declared(tensors: Sequence[Tensor], index: int) -> Spec:
    """A tensor's type and quantization, with its shape withheld."""
    return Spec(tensors[index].dtype, None, quantization_of(tensors, index), variable=tensors[index].is_variable)


def stored(tensors: Sequence[Tensor], index: int) -> Spec:
    """A tensor as the file has it. A constant's value is loaded when it is first asked for."""
    tensor = tensors[index]
    constant = tensor.is_constant and not tensor.is_variable
    return Spec(
        tensor.dtype,
        Shape(tensor.shape),
        quantization_of(tensors, index),
        _Once(tensor) if constant else None,
        constant=constant,
        variable=tensor.is_variable,
        sparse=tensor.sparsity is not None,
    )


class _Once:
    """Loads a constant once, so that every reader gets the very same array."""

    __slots__ = ("array", "tensor")

    def __init__(self, tensor: Tensor) -> None:
        self.tensor = tensor
        self.array: Array | None = None

    def __call__(self) -> Array:
        if self.array is None:
            self.array = self.tensor.array()
        return self.array


def quantization_of(tensors: Sequence[Tensor], index: int) -> Quantization | None:
    """Blockwise and multi-axis quantization keep their scales in other tensors."""
    tensor = tensors[index]
    if tensor.quant_details is None or "scales" not in tensor.quant_details[1]:
        return tensor.quant if tensor.quant and tensor.quant.scales.size else None
    details = tensor.quant_details[1]
    if not (0 <= details["scales"] < len(tensors) and details["zero_points"] < len(tensors)):
        raise ModelFileError(f"The scales of {tensor!r} are in a tensor that does not exist. Export the model again.")
    scales = tensors[details["scales"]].array()
    has_zero_points = details["zero_points"] >= 0 and tensors[details["zero_points"]].is_constant
    zero_points = tensors[details["zero_points"]].array() if has_zero_points else np.broadcast_to(0, scales.shape)
    axis = tensor.quant.axis if tensor.quant else 0
    axes, block_shape = (details.get(name) or () for name in ("quantized_dimensions", "block_shape"))
    return Quantization(scales, zero_points, axis, details["block_size"], axes, block_shape)


def keywords_for(op: Op, node: Node, tensors: Sequence[Tensor]) -> dict[str, Any]:
    """What the file offers to an op's function: see `reflite.kernels.contract`."""
    outs = [declared(tensors, index) for index in node.outputs]
    offered = {"version": node.version, "outs": outs, **node.options}
    if outs:
        offered["out"] = outs[0]
    if op.wants("stored_shapes"):
        results = [tensors[index] for index in node.outputs]
        offered["stored_shapes"] = [t.open_shape if t.shape or t.has_rank else None for t in results]
    if op.wants("intermediates"):
        offered["intermediates"] = [declared(tensors, index) for index in node.intermediates if index != ABSENT]
    if op.wants("custom_options") or op.wants("attributes"):
        offered["custom_options"] = bytes(node.custom_options.data) if node.custom_options else b""
    if op.wants("quant_spec"):
        offered["quant_spec"] = decode_attributes(bytes(offered.get("quant_spec") or b""))
    if op.wants("attributes"):
        offered["attributes"] = decode_attributes(offered["custom_options"])
    return offered


def decode_attributes(raw: bytes) -> Mapping[str, Any]:
    if not raw:
        return {}
    try:
        attributes = _flexbuffers().Loads(raw)
    except Exception as error:  # the decoder checks nothing, so bad bytes can raise anything
        raise OpError(f"its {len(raw)} bytes of custom options are not a flexbuffer") from error
    if not isinstance(attributes, dict):
        raise OpError("its custom options are not a flexbuffer map")
    return attributes


def encode_attributes(attributes: Mapping[str, Any]) -> bytes:
    return bytes(_flexbuffers().Dumps(dict(attributes)))


@cache
def _flexbuffers() -> Any:
    from flatbuffers import flexbuffers

    return flexbuffers


def has_quantized_tensors(model: Model) -> bool:
    graphs = model.subgraphs
    return any((t.quant or t.quant_details) and t.dtype.kind != "f" for graph in graphs for t in graph.tensors)
