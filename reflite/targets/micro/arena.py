"""The arena of TFLite Micro: what its planner gives to tensors, and all that comes on top."""

import math
from collections.abc import Iterable
from dataclasses import replace
from itertools import count

from reflite.kernels.dtypes import INT8, INT16
from reflite.model.graph import ABSENT, Model, Node, Subgraph, Tensor

_ALIGNMENT = 16
_Place = tuple[int, int]

# The interpreter's records on a 64-bit host, in bytes, fitted to the real Micro. On 32 bits they are smaller.
_FIXED, _PER_TENSOR, _PER_NODE, _PER_CHANNEL = 660, 61, 68, 8
_SOFTMAX_TABLES = 2 * 513 * 2
_CHANNEL_AXES = {"CONV_2D": 0, "DEPTHWISE_CONV_2D": 3, "TRANSPOSE_CONV": 0}


def whole_arena(model: Model) -> int:
    """An estimate, with the portable kernels."""
    tensors = [tensor for graph in model.subgraphs for tensor in graph.tensors]
    nodes = [(model.subgraphs[number], node) for number, _, node in model.all_nodes()]
    variables = sum(_size(tensor) for tensor in tensors if tensor.is_variable)
    kept = sum(_PER_NODE + _kept_by(graph, node) for graph, node in nodes)
    return tensor_arena(_with_scratch(model)) + _FIXED + _PER_TENSOR * len(tensors) + variables + kept


def _kept_by(graph: Subgraph, node: Node) -> int:
    """What its kernel holds for good: a multiplier and a shift for each channel, tables, or a resource's value."""
    operands = [graph.tensors[index] for index in node.inputs if index != ABSENT]
    if node.op in _CHANNEL_AXES and len(operands) > 1 and len(operands[1].shape) == 4:
        return _PER_CHANNEL * operands[1].shape[_CHANNEL_AXES[node.op]]
    if node.op == "FULLY_CONNECTED" and len(operands) > 1 and (quant := operands[1].quant) and quant.per_channel:
        return _PER_CHANNEL * quant.scales.size
    if node.op == "SOFTMAX" and operands and operands[0].dtype == INT16:
        return _SOFTMAX_TABLES
    if node.op == "READ_VARIABLE" and node.outputs:
        return _size(graph.tensors[node.outputs[0]])
    return 0


def _scratch_of(graph: Subgraph, node: Node) -> int:
    if not node.outputs:
        return 0
    result = graph.tensors[node.outputs[0]]
    if node.op in ("TRANSPOSE_CONV", "MEAN", "SUM") and result.dtype.kind in "iu":
        is_wide = node.op == "TRANSPOSE_CONV" and result.dtype == INT16
        return math.prod(result.shape) * (8 if is_wide else 4)
    states = [graph.tensors[index] for index in node.inputs if index != ABSENT and graph.tensors[index].is_variable]
    return 4 * _size(states[-1]) if node.op == "UNIDIRECTIONAL_SEQUENCE_LSTM" and states else 0


def _with_scratch(model: Model) -> Model:
    """The planner places a scratch buffer like a result that nothing reads."""
    for number, graph in enumerate(model.subgraphs):
        scratch = [Tensor("scratch", INT8, (_scratch_of(graph, node),)) for node in graph.nodes]
        nodes = (replace(node, outputs=(*node.outputs, at)) for at, node in enumerate(graph.nodes, len(graph.tensors)))
        model = model.with_subgraph(number, replace(graph, tensors=(*graph.tensors, *scratch), nodes=tuple(nodes)))
    return model


def tensor_arena(model: Model) -> int:
    """In bytes. The largest is placed first, each at the lowest offset that is free for as long as it lives."""
    lives = _lifetimes(model)
    sizes = {place: _bytes(model.subgraphs[place[0]].tensors[place[1]]) for place in lives}
    placed: list[tuple[int, int, int, int]] = []
    for place in sorted(lives, key=lambda place: (sizes[place], place), reverse=True):
        (first, last), offset = lives[place], 0
        for start, end, *_ in sorted(other for other in placed if other[2] <= last and first <= other[3]):
            if start - offset >= sizes[place]:
                break
            offset = max(offset, end)
        placed.append((offset, offset + sizes[place], first, last))
    return max((end for _, end, *_ in placed), default=0)


def _bytes(tensor: Tensor) -> int:
    return 0 if tensor.is_constant or tensor.is_variable else _size(tensor)


def _size(tensor: Tensor) -> int:
    return -(-math.prod(tensor.shape) * tensor.dtype.itemsize // _ALIGNMENT) * _ALIGNMENT


def _lifetimes(model: Model) -> dict[_Place, tuple[int, int]]:
    """The first and last step at which each tensor is needed. A called subgraph's steps lie within its caller's."""
    lives: dict[_Place, tuple[int, int]] = {}
    steps, now = count(1), 0

    def use(number: int, tensors: Iterable[int]) -> None:
        for place in ((number, tensor) for tensor in tensors if tensor != ABSENT):
            lives[place] = lives.get(place, (now, now))[0], now

    def walk(number: int, callers: frozenset[int]) -> None:
        nonlocal now
        graph = model.subgraphs[number]
        use(number, graph.inputs)
        for node in graph.nodes:
            now = next(steps)
            use(number, node.outputs)
            for callee in node.called_subgraphs:
                if callee not in callers and 0 <= callee < len(model.subgraphs):
                    now = next(steps)
                    walk(callee, callers | {callee})
            use(number, (*node.inputs, *node.outputs))
        use(number, graph.outputs)

    walk(0, frozenset([0]))
    return {place: life for place, life in lives.items() if _bytes(model.subgraphs[place[0]].tensors[place[1]])}
