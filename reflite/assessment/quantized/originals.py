"""Finding in a float model the constants that a quantized one's were rounded from. Converters rename them."""

from collections import defaultdict
from collections.abc import Iterator

import numpy as np

from reflite.kernels.dtypes import FLOAT32, FLOATS, Array
from reflite.kernels.numerics.quantization import real_values
from reflite.kernels.spec import Spec
from reflite.model.binding import stored
from reflite.model.graph import Model, Subgraph
from reflite.rewrites.dequantize import is_quantized

_PROBES = 512
_MOST_STEPS = 1.0
"""Rounding moves a value by half a step. A few values may have been clipped, so this bounds the mean."""
Role = tuple[str, int, int]
"""The op that reads a constant, as which operand, and the constant's size."""


def original_constants(model: Model, float_model: Model) -> dict[int, Array]:
    """For each quantized constant, the nearest float one with the same role, if it rounds to it."""
    candidates: dict[Role, list[Array]] = defaultdict(list)
    for graph in float_model.subgraphs:
        for tensor, role in _constants(graph):
            if graph.tensors[tensor].dtype in FLOATS:
                candidates[role].append(graph.tensors[tensor].array())
    found = {}
    for tensor, role in _constants(model.main):
        spec = stored(model.main.tensors, tensor)
        if is_quantized(spec) and (source := _rounded_from(spec, candidates[role])) is not None:
            found[tensor] = source.astype(FLOAT32, copy=False).reshape(spec.value.shape)
    return found


def quantized_weights(model: Model) -> set[int]:
    """The quantized constants with two axes or more."""
    tensors = model.main.tensors
    return {t for t, _ in _constants(model.main) if len(tensors[t].shape) > 1 and is_quantized(stored(tensors, t))}


def _constants(graph: Subgraph) -> Iterator[tuple[int, Role]]:
    """One that is only unpacked has the role of its unpacked form."""
    for node in graph.nodes:
        for position, tensor in enumerate(node.inputs):
            maker = graph.nodes[graph.producers[tensor]] if tensor in graph.producers else None
            source = maker.inputs[0] if maker and maker.op == "DEQUANTIZE" else tensor
            if source >= 0 and graph.tensors[source].is_constant and node.op != "DEQUANTIZE":
                yield source, (node.op, position, int(np.prod(graph.tensors[source].shape)))


def _rounded_from(spec: Spec, candidates: list[Array]) -> Array | None:
    if not candidates or spec.quant is None or not spec.value.size:
        return None
    places = np.unique(np.linspace(0, spec.value.size - 1, _PROBES).astype(int))
    probe = real_values(spec, spec.value).flat[places]
    with np.errstate(all="ignore"):
        distances = [np.nan_to_num(np.abs(each.flat[places] - probe).mean(), nan=np.inf) for each in candidates]
    nearest = int(np.argmin(distances))
    return candidates[nearest] if distances[nearest] <= _MOST_STEPS * spec.quant.scales.mean() else None
