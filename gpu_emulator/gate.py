"""The runtime's gate: one tensor that the CPU kernels cannot size in advance keeps every GPU delegate out.

This follows the official kernels, which give up far sooner than reflite's own shape inference.
"""

from collections.abc import Iterator, Set

from reflite.gpu_emulator.verdict import DynamicTensor
from reflite.kernels.dtypes import OPAQUE, STRING, type_name
from reflite.model.graph import ABSENT, Node, Tensor
from reflite.runtime.plan import Plan
from reflite.runtime.program import Program

REDUCTIONS = ("MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN", "REDUCE_PROD", "REDUCE_ALL", "REDUCE_ANY")
_SEGMENTS = tuple(f"UNSORTED_SEGMENT_{kind}" for kind in ("SUM", "PROD", "MAX", "MIN"))

# For each op, the inputs that decide its outputs' sizes, by position.
SIZING_OPERANDS: dict[str, dict[int, str]] = {
    **{op: {1: "axis"} for op in (*REDUCTIONS, "ARG_MAX", "ARG_MIN", "EXPAND_DIMS")},
    **{op: {1: "paddings"} for op in ("PAD", "PADV2", "MIRROR_PAD")},
    **{op: {1: "size"} for op in ("RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")},
    **{op: {1: "shape"} for op in ("RESHAPE", "BROADCAST_TO", "SPARSE_TO_DENSE")},
    **{op: {0: "shape"} for op in ("FILL", "RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL")},
    **{op: {0: "output shape"} for op in ("TRANSPOSE_CONV", "CONV_3D_TRANSPOSE")},
    **{op: {1: "segment ids", 2: "number of segments"} for op in _SEGMENTS},
    **{op: {1: "FFT length"} for op in ("RFFT2D", "IRFFT2D")},
    "BATCH_TO_SPACE_ND": {1: "block shape", 2: "crops"},
    "SPACE_TO_BATCH_ND": {1: "block shape", 2: "paddings"},
    "DILATE": {1: "dilations"},
    "MULTINOMIAL": {0: "logits", 1: "number of samples"},
    "NON_MAX_SUPPRESSION_V4": {2: "largest output size"},
    "NON_MAX_SUPPRESSION_V5": {2: "largest output size"},
    "ONE_HOT": {1: "depth"},
    "RANGE": {0: "start", 1: "limit", 2: "delta"},
    "SCATTER_ND": {2: "shape"},
    "SEGMENT_SUM": {0: "data", 1: "segment ids"},
    "SLICE": {1: "begin", 2: "size"},
    "SPLIT": {0: "axis"},
    "SPLIT_V": {1: "sizes", 2: "axis"},
    "STRIDED_SLICE": {1: "begin", 2: "end", 3: "strides"},
    "TILE": {1: "multiples"},
    "TOPK_V2": {1: "k"},
    "TRANSPOSE": {1: "permutation"},
    "WHERE": {0: "condition"},
}
_NEED_FILE_CONSTANTS = ("TRANSPOSE_CONV", "DILATE")
_SIZED_BY_DATA = ("UNIQUE", "EMBEDDING_LOOKUP_SPARSE")
_ALWAYS_FOLD = ("SHAPE", "RANK")
_FOLD_KNOWN_INPUTS = ("BROADCAST_ARGS", "CONCATENATION", "GATHER", "MUL", "RANGE", "RESHAPE", "STRIDED_SLICE", "TILE")
_LARGEST_FOLDED_PRODUCT = 8
_CONTROL_FLOW = ("IF", "WHILE", "STABLEHLO_CASE", "STABLEHLO_COMPOSITE", "STABLEHLO_WHILE")


def is_constant(plan: Plan, tensor: int) -> bool:
    """An empty constant has no bytes to be known by."""
    graph = plan.graph
    empty = 0 in graph.tensors[tensor].shape and tensor not in graph.producers and tensor not in graph.inputs
    return plan.specs[tensor].constant or empty


def folded_tensors(plan: Plan) -> set[int]:
    """The tensors that the official kernels compute while they prepare."""
    folded: set[int] = set()
    for node in plan.graph.nodes:
        folds = node.op in _FOLD_KNOWN_INPUTS or (node.op == "REDUCE_PROD" and _are_few(plan, node.outputs))
        if node.op in _ALWAYS_FOLD or (folds and all(_is_known(plan, folded, tensor) for tensor in node.inputs)):
            folded.update(node.outputs)
    return folded


def first_dynamic_tensor(program: Program, plan: Plan) -> DynamicTensor | None:
    return _Gate(program).check(plan)


def dynamic_tensors(program: Program, plan: Plan) -> Iterator[DynamicTensor]:
    """The first result of each node that is sized at run time."""
    return _Gate(program).each(plan)


class _Gate:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._callees: dict[object, DynamicTensor | None] = {}

    def check(self, plan: Plan) -> DynamicTensor | None:
        return next(self.each(plan), None)

    def each(self, plan: Plan) -> Iterator[DynamicTensor]:
        graph, folded = plan.graph, folded_tensors(plan)
        for index, node in enumerate(graph.nodes):
            if node.outputs:
                for operand, reason in self._causes(plan, folded, node):
                    yield DynamicTensor(node.outputs[0], index, operand, reason)
                    break
        for tensor in graph.outputs:
            if _is_unsized(graph.tensors[tensor]) and tensor not in graph.producers:
                yield DynamicTensor(tensor, None, None, "this output has no fixed size in bytes")

    def _causes(self, plan: Plan, folded: Set[int], node: Node) -> Iterator[tuple[int | None, str]]:
        tensors = plan.graph.tensors
        output = tensors[node.outputs[0]]
        if node.op == "SLICE" and output.shape and output.open_shape.is_static and not _is_unsized(output):
            return  # this one kernel trusts the shape in the file
        for position, role in SIZING_OPERANDS.get(node.op, {}).items():
            if node.op == "STRIDED_SLICE" and node.options.get("offset") and position < 3:
                continue
            tensor = node.inputs[position] if position < len(node.inputs) else ABSENT
            if not _is_known(plan, frozenset() if node.op in _NEED_FILE_CONSTANTS else folded, tensor):
                yield tensor, f"its {role} operand, tensor {tensor}, is not constant ({plan.graph.origin(tensor)})"
        if node.op in ("SLICE", "TOPK_V2") and node.inputs and not tensors[node.inputs[0]].open_shape.is_static:
            yield None, f"its input, tensor {node.inputs[0]}, is stored with an open dimension"
        if node.op in _SIZED_BY_DATA:
            yield None, "the size of its output depends on the values of its input"
        if node.op == "READ_VARIABLE" and not output.shape:
            yield None, "the file stores no shape for the variable that it reads"
        if node.op in ("PAD", "PADV2") and node.inputs and plan.specs[node.inputs[0]].dims == ():
            yield None, "it pads a scalar"
        for tensor in node.outputs:
            if _is_unsized(tensors[tensor]) and node.op != "VAR_HANDLE":
                yield None, f"its output is of type {type_name(tensors[tensor].dtype)}, which has no fixed size"
        if node.op in _CONTROL_FLOW:
            yield from self._causes_in_callees(plan, node)

    def _causes_in_callees(self, plan: Plan, node: Node) -> Iterator[tuple[None, str]]:
        operands = node.inputs[1:] if node.op in ("IF", "STABLEHLO_CASE") else node.inputs
        shapes = tuple(plan.specs[tensor].dims for tensor in operands)
        for number in node.called_subgraphs:
            graphs = self._program.model.subgraphs
            if number == node.options.get("cond_subgraph_index") or len(graphs[number].inputs) != len(shapes):
                continue
            if (number, shapes) not in self._callees:
                self._callees[number, shapes] = self.check(self._program.plan(shapes, number, trust_stored=True))
            if inner := self._callees[number, shapes]:
                yield None, f"it calls subgraph {number}, where node {inner.node} is dynamic: {inner.reason}"
        if not all(plan.specs[tensor].is_static for tensor in node.outputs) and node.outputs[0] not in plan.assumed:
            yield None, "its outputs' shapes differ between its branches or iterations"


def _are_few(plan: Plan, tensors: tuple[int, ...]) -> bool:
    specs = [plan.specs[tensor] for tensor in tensors]
    return all(spec.is_static and (spec.size or 0) <= _LARGEST_FOLDED_PRODUCT for spec in specs)


def _is_known(plan: Plan, folded: Set[int], tensor: int) -> bool:
    return tensor == ABSENT or tensor in folded or is_constant(plan, tensor)


def _is_unsized(tensor: Tensor) -> bool:
    return (tensor.dtype == STRING or tensor.dtype in OPAQUE) and not tensor.is_constant
