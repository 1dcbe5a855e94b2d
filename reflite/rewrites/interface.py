"""Another type or layout at a model's inputs and outputs. Their names, order and signatures stay."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import replace

import numpy as np

from reflite.errors import UsageError
from reflite.inputs.hints import layout_of
from reflite.kernels.dtypes import FLOAT32, INT8, INT16, UINT8, Array, DType, type_name
from reflite.kernels.spec import Quantization
from reflite.model.binding import declared
from reflite.model.edit import renumbered, with_tidy_subgraph
from reflite.model.graph import Buffer, Model, Node, Tensor
from reflite.model.op_versions import least_version

TYPES = {"float32": FLOAT32, "int8": INT8, "uint8": UINT8}
ORDERS = {"nhwc": (0, 2, 3, 1), "nchw": (0, 3, 1, 2)}
"""The transposition that leads to each layout, from the other."""
Ranges = Callable[[int], tuple[float, float]]
"""The least and the largest real value of an input or output, by its tensor. It raises if that is not known."""
_CONVERSIONS = ("QUANTIZE", "DEQUANTIZE")
_POINTWISE = (
    *("ADD", "SUB", "MUL", "DIV", "MAXIMUM", "MINIMUM", "POW", "SQUARED_DIFFERENCE", "PRELU", "CAST", *_CONVERSIONS),
    *("ABS", "NEG", "EXP", "LOG", "SQRT", "RSQRT", "SQUARE", "ROUND", "FLOOR", "LOGISTIC", "TANH", "GELU", "ELU"),
    *("RELU", "RELU6", "RELU_0_TO_1", "RELU_N1_TO_1", "LEAKY_RELU", "HARD_SWISH"),
)
_PADS = ("PAD", "PADV2", "MIRROR_PAD")


class _Draft:
    """The main subgraph, while its ends are being replaced."""

    def __init__(self, model: Model) -> None:
        self.model, self.graph = model, model.main
        self.tensors, self.nodes = list(self.graph.tensors), list[Node]()
        self.ends: dict[int, int] = {}
        """What stands for each old input and output."""

    def add(self, tensor: Tensor) -> int:
        self.tensors.append(tensor)
        return len(self.tensors) - 1

    def constant(self, value: Array, like: Tensor) -> int:
        data = Buffer(memoryview(np.ascontiguousarray(value).tobytes()))
        return self.add(Tensor(f"{like.name}/moved", value.dtype, value.shape, data, like.quant))

    def link(self, op: str, inputs: Sequence[int], output: int) -> None:
        node = Node(op, tuple(inputs), (output,))
        specs = [declared(self.tensors, index) for index in inputs]
        version = least_version(node, specs, [declared(self.tensors, output)])
        self.nodes.append(replace(node, version=version or 1))

    def convert(self, source: int, result: int) -> None:
        self.link("DEQUANTIZE" if self.tensors[result].dtype == FLOAT32 else "QUANTIZE", [source], result)

    def transpose(self, source: int, order: Sequence[int], result: int) -> None:
        permutation = self.constant(np.array(order, np.int32), Tensor("permutation", FLOAT32, ()))
        self.link("TRANSPOSE", [source, permutation], result)

    def finished(self) -> Model:
        def end(index: int) -> int:
            return self.ends.get(index, index)

        def published(pairs: Sequence[tuple[str, int]]) -> tuple[tuple[str, int], ...]:
            return tuple((name, end(index)) for name, index in pairs)

        for old, new in self.ends.items():
            name = self.graph.tensors[old].name
            self.tensors[old] = replace(self.tensors[old], name=f"{name}/inner")
            self.tensors[new] = replace(self.tensors[new], name=name)
        signatures = tuple(
            each if each.subgraph else replace(each, inputs=published(each.inputs), outputs=published(each.outputs))
            for each in self.model.signatures
        )
        graph = replace(
            self.graph,
            tensors=tuple(self.tensors),
            nodes=tuple(self.nodes),
            inputs=tuple(map(end, self.graph.inputs)),
            outputs=tuple(map(end, self.graph.outputs)),
        )
        return with_tidy_subgraph(replace(self.model, signatures=signatures), 0, graph)


def with_io(model: Model, dtype: DType, ranges: Ranges, sides: Collection[str] = ("inputs", "outputs")) -> Model:
    """The real numbers at the ends of the main subgraph in another type. Indices and flags stay as they are.

    A conversion that is there already is replaced, not undone by a second one.
    """
    draft, graph = _Draft(model), model.main
    passed_through = set(graph.inputs) & set(graph.outputs)
    dropped: set[int] = set()

    def is_to_change(index: int) -> bool:
        return graph.tensors[index].dtype != dtype and index not in passed_through and _holds_reals(model, index)

    for index in filter(is_to_change, graph.inputs if "inputs" in sides else ()):
        inner, readers = index, graph.consumers.get(index, [])
        reader = graph.nodes[readers[0]] if len(readers) == 1 else None
        if reader and reader.op in _CONVERSIONS and reader.outputs[0] not in graph.outputs:
            inner = reader.outputs[0]
            dropped.add(readers[0])
        draft.ends[index] = _end_for(draft, index, inner, dtype, ranges)
        if draft.ends[index] != inner:
            if not _scale_of(graph.tensors[inner]) and graph.tensors[inner].dtype != FLOAT32:
                draft.tensors[inner] = replace(graph.tensors[inner], quant=Quantization.of(1))
            draft.convert(draft.ends[index], inner)
    draft.nodes += [node for number, node in enumerate(graph.nodes) if number not in dropped]
    for index in filter(is_to_change, dict.fromkeys(graph.outputs) if "outputs" in sides else ()):
        inner = index
        if index in graph.producers and (maker := graph.nodes[graph.producers[index]]).op in _CONVERSIONS:
            source = maker.inputs[0]
            is_an_end = source in (*graph.inputs, *graph.outputs, *draft.ends.values())
            if not is_an_end and source in graph.producers and _holds_reals(model, source):
                inner = source
        draft.ends[index] = _end_for(draft, index, inner, dtype, ranges)
        if draft.ends[index] != inner:
            draft.convert(inner, draft.ends[index])
    return draft.finished() if draft.ends else model


def _holds_reals(model: Model, index: int) -> bool:
    """Raw bytes that the graph casts to floats count too."""
    graph, tensor = model.main, model.main.tensors[index]
    if tensor.dtype == FLOAT32 or (tensor.dtype in (INT8, UINT8, INT16) and _scale_of(tensor)):
        return True
    readers = [graph.nodes[number] for number in graph.consumers.get(index, ())]
    widened = [node.op == "CAST" and graph.tensors[node.outputs[0]].dtype == FLOAT32 for node in readers]
    return tensor.dtype in (INT8, UINT8) and index in graph.inputs and bool(widened) and all(widened)


def _scale_of(tensor: Tensor) -> Quantization | None:
    quant = tensor.quant
    return quant if quant and quant.scales.size == 1 and quant.scale > 0 and tensor.dtype.kind in "iu" else None


def _end_for(draft: _Draft, old: int, inner: int, dtype: DType, ranges: Ranges) -> int:
    tensor = draft.tensors[inner]
    if tensor.dtype == dtype:
        return inner
    if dtype == FLOAT32:
        return draft.add(replace(tensor, dtype=dtype, quant=None))
    scaled = next((each for each in (tensor, draft.tensors[old]) if each.dtype != FLOAT32), None)
    quant = _same_range(scaled, dtype) if scaled else _covering(*ranges(old), dtype)
    return draft.add(replace(tensor, dtype=dtype, quant=quant))


def _same_range(tensor: Tensor, dtype: DType) -> Quantization:
    quant, old, new = _scale_of(tensor) or Quantization.of(1), np.iinfo(tensor.dtype), np.iinfo(dtype)
    if old.bits == new.bits:
        return Quantization.of(quant.scale, quant.zero_point + new.min - old.min)
    return _covering((old.min - quant.zero_point) * quant.scale, (old.max - quant.zero_point) * quant.scale, dtype)


def _covering(low: float, high: float, dtype: DType) -> Quantization:
    if not np.isfinite([low, high]).all():
        raise UsageError(f"An input or output holds NaN or infinity, which {type_name(dtype)} cannot. Keep float32.")
    low, high = min(low, 0), max(high, 0)
    scale = (high - low) / 255 or 1.0
    return Quantization.of(scale, np.iinfo(dtype).min + round(-low / scale))


def images_to_move(model: Model, layout: str) -> list[int]:
    """The inputs that are images in the other layout."""
    graph = model.main
    images = (index for index in graph.inputs if index not in graph.outputs)
    return [index for index in images if layout_of(graph.tensors[index].shape) not in (None, layout)]


def with_layout(model: Model, layout: str, kept: Collection[int] = ()) -> tuple[Model, list[int]]:
    """The model with its images in this layout, and the positions of the outputs that moved with them.

    The new layout goes as far into the graph as the ops allow, so that it cancels a transposition there.
    """
    draft, graph, order = _Draft(model), model.main, ORDERS[layout]
    images = images_to_move(model, layout)
    if not images:
        return model, []
    mover = _Mover(draft, order)
    for index in images:
        draft.ends[index] = mover.twins[index] = draft.add(_permuted(graph.tensors[index], order))
        draft.transpose(mover.twins[index], mover.back, index)
    for node in graph.nodes:
        mover.push(node)
    planes = {_permuted(graph.tensors[index], order).shape[mover.plane] for index in images}
    moved = []
    for position, index in enumerate(graph.outputs):
        tensor = graph.tensors[index]
        if len(tensor.shape) != 4 or position in kept or index in graph.inputs:
            continue
        plane = _permuted(tensor, order).shape[mover.plane]
        is_picture = layout_of(tensor.shape) not in (None, layout) and any(_is_scaled(plane, each) for each in planes)
        if mover.cancels(index) or plane in planes or is_picture:
            draft.ends.setdefault(index, mover.pulled(index))
            moved.append(position)
    return draft.finished(), moved


def _is_scaled(plane: Sequence[int], other: Sequence[int]) -> bool:
    """Larger or smaller by one factor, as an enlarged picture or a coarse mask is. A single pixel is neither."""
    return min(plane) > 1 and plane[0] * other[1] == plane[1] * other[0]


def _permuted(tensor: Tensor, order: Sequence[int]) -> Tensor:
    signature = tensor.signature and tuple(tensor.signature[axis] for axis in order)
    shape = tuple(tensor.shape[axis] for axis in order)
    return replace(tensor, name=f"{tensor.name}/moved", shape=shape, signature=signature)


class _Mover:
    """Gives tensors a twin in the new layout. Whichever of the two nothing reads is cleared away at the end."""

    def __init__(self, draft: _Draft, order: tuple[int, ...]) -> None:
        self.draft, self.graph, self.order = draft, draft.graph, order
        self.back = tuple(np.argsort(order).tolist())
        self.plane = slice(1, 3) if order == ORDERS["nhwc"] else slice(2, 4)
        self.twins: dict[int, int] = {}
        self._aliases: dict[int, int] = {}

    def push(self, node: Node) -> None:
        draft, computed = self.draft, self._computed(node)
        is_reached = bool(computed) and all(index in self.twins for index in computed)
        if is_reached and self._order_of(node) == self.order and node.outputs[0] not in self.graph.outputs:
            self._aliases[node.outputs[0]] = self.twins[computed[0]]
        elif is_reached and self._takes_any_layout(node):
            draft.transpose(self._twin_of(node, self.twins), self.back, node.outputs[0])
        else:
            draft.nodes.append(renumbered(node, lambda index: self._aliases.get(index, index)))

    def cancels(self, index: int) -> bool:
        """Whether a transposition from the new layout leads to this tensor."""
        pending, seen = [index], set[int]()
        while pending:
            seen.add(tensor := pending.pop())
            if tensor in self.twins:
                continue
            node = self.graph.nodes[self.graph.producers[tensor]] if tensor in self.graph.producers else None
            if node and self._takes_any_layout(node):
                pending += set(self._computed(node)) - seen
            elif not node or self._order_of(node) != self.back:
                return False
        return True

    def pulled(self, index: int) -> int:
        """An output's twin, which is a tensor of its own."""
        if not self.cancels(index):
            return self._transposed(index)
        twin = self._cancelled(index)
        is_taken = twin in (*self.draft.ends.values(), *self.graph.inputs, *self.graph.outputs)
        return self._transposed(index) if is_taken else twin

    def _transposed(self, index: int) -> int:
        twin = self.draft.add(_permuted(self.graph.tensors[index], self.order))
        self.draft.transpose(index, self.order, twin)
        return twin

    def _cancelled(self, index: int) -> int:
        if index in self.twins:
            return self.twins[index]
        node = self.graph.nodes[self.graph.producers[index]]
        if node.op == "TRANSPOSE":
            return self._aliases.get(node.inputs[0], node.inputs[0])
        return self._twin_of(node, {operand: self._cancelled(operand) for operand in self._computed(node)})

    def _twin_of(self, node: Node, twins: Mapping[int, int]) -> int:
        draft, tensors = self.draft, self.graph.tensors

        def operand(position: int, index: int) -> int:
            if index in twins:
                return twins[index]
            value = tensors[index].array()
            if node.op in _PADS and position == 1:
                return draft.constant(value[list(self.order)], tensors[index])
            if value.size == 1:
                return index
            return draft.constant(np.array(value, ndmin=4).transpose(self.order), tensors[index])

        inputs = tuple(operand(position, index) for position, index in enumerate(node.inputs))
        twin = self.twins[node.outputs[0]] = draft.add(_permuted(tensors[node.outputs[0]], self.order))
        draft.nodes.append(replace(node, inputs=inputs, outputs=(twin,)))
        return twin

    def _computed(self, node: Node) -> list[int]:
        return [index for index in node.inputs if index >= 0 and not self.graph.tensors[index].is_constant]

    def _order_of(self, node: Node) -> tuple[int, ...] | None:
        if node.op != "TRANSPOSE" or not (permutation := self.graph.tensors[node.inputs[1]]).buffer:
            return None
        return tuple(permutation.array().tolist())

    def _takes_any_layout(self, node: Node) -> bool:
        if node.op not in (*_POINTWISE, *_PADS) or not (computed := self._computed(node)):
            return False
        tensors = [self.graph.tensors[index] for index in (*node.inputs, *node.outputs)]
        is_plain = not any(each.sparsity or (each.quant and each.quant.per_channel) for each in tensors)
        return is_plain and all(len(self.graph.tensors[index].shape) == 4 for index in (*computed, *node.outputs))
