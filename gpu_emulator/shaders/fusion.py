"""Which nodes share a GPU kernel, since that decides where values are rounded."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from reflite.gpu_emulator.delegates import Delegate
from reflite.gpu_emulator.graph.ir import GpuGraph, Operation, Value
from reflite.gpu_emulator.graph.lowering import ELEMENTWISE, FAKE_QUANT, reduced_axes
from reflite.gpu_emulator.graph.selectors import fusions
from reflite.gpu_emulator.shaders.context import Role
from reflite.gpu_emulator.shaders.folding import FoldedLayer
from reflite.patterns import Pattern, made_by, match

_HELPERS = ("const", "copy", "reshape", "split")

_X = Pattern()
_MEAN = made_by("mean", _X)
_CENTERED = made_by("subtract", _X, _MEAN)
_MOMENTS = made_by("subtract", made_by("mean", made_by("square", _X)), made_by("square", _MEAN))
_NORM_BY_MOMENTS = made_by("mul", _CENTERED, made_by("mul", made_by("rsqrt", made_by("add", _MOMENTS))))


def roles_in(graphs: Iterable[GpuGraph], delegate: Delegate, backend: str | None) -> dict[int, Role]:
    roles: dict[int, Role] = defaultdict(Role)
    for graph in graphs:
        owed = set(graph.outputs.values())
        for members, last in fused_norms(graph, delegate) if backend != "opengl" else ():
            _fuse(members, last, roles)
        for operation in graph.operations():
            _note_rewrites(operation, roles)
        for add, reduction in (fusion.members for fusion in fusions(graph, "added reduction")):
            _fuse([add], reduction, roles)
        for operation in graph.operations():
            role = roles[operation.origin.index]
            if operation is role.operation or operation.kind == "tanh":
                role.stored = len(operation.outputs) != 1 or not is_linked(operation.outputs[0], owed, roles)
    return roles


def fused_norms(graph: GpuGraph, delegate: Delegate) -> Iterator[tuple[list[Operation], Operation]]:
    """The inner operations and the last one of each normalization that runs as one float32 kernel."""
    for fusion in fusions(graph, "normalization"):
        yield fusion.members[:-1], fusion.members[-1]
    owed = set(graph.outputs.values())
    for last in graph.operations("mul") if delegate.fuses_moments else ():
        if members := _match(last, _NORM_BY_MOMENTS, owed):
            yield members, last


def _note_rewrites(operation: Operation, roles: dict[int, Role]) -> None:
    role = roles[operation.origin.index]
    if role.operation is None or role.operation.kind in _HELPERS:
        role.operation = operation
    if chain := FoldedLayer.around(operation):
        for index in chain.nodes:
            roles[index].chain = chain
    if operation.kind == FAKE_QUANT and (tensor := operation.outputs[0].tensor) is not None:
        view = operation.origin.graph
        for index in (operation.origin.index, *view.readers(view.tensors[tensor])):
            roles[index].fake_quantized.add(tensor)


def _fuse(members: list[Operation], last: Operation, roles: dict[int, Role]) -> None:
    inner = {operand.index for member in members for operand in member.origin.outputs}
    for member in (*members, last):
        role = roles[member.origin.index]
        role.wide_inputs |= inner
        role.inside_kernel, role.ends_kernel = member is not last, member is last


def _match(last: Operation, pattern: Pattern, owed: set[Value]) -> list[Operation]:
    """The other operations of a normalization over the channels that ends in `last`."""
    bound = match(pattern, last.outputs[0], lambda v: (v.producer.kind, v.producer.inputs) if v.producer else None)
    members = {value.producer: value for key, value in (bound or {}).items() if key != _X and value.producer}
    for member, value in members.items():
        if member is not last and (value in owed or not members.keys() >= value.readers.keys()):
            return []
        if member.kind == "mean" and reduced_axes(member) != {3}:
            return []
    return [member for member in members if member is not last]


def is_linked(value: Value, owed: set[Value], roles: dict[int, Role]) -> bool:
    """Whether all that reads the value is elementwise work that runs in the kernel that makes it."""

    def is_linkable(op: Operation) -> bool:
        role = roles.get(op.origin.index)
        fused = role is not None and op is role.operation and (role.inside_kernel or role.ends_kernel)
        return op.kind in ELEMENTWISE and not fused and op.outputs[0].shape == value.shape

    def meeting_point(op: Operation) -> Operation:
        while len(op.inputs) == 1 and len(op.outputs[0].readers) == 1 and is_linkable(op) and op.outputs[0] not in owed:
            [op] = op.outputs[0].readers
        return op

    if value in owed or not 1 <= len(value.readers) <= 2 or not all(map(is_linkable, value.readers)):
        return False
    first, *others = value.readers
    if not others:
        last_made = max(first.inputs, key=lambda operand: operand.producer.origin.index if operand.producer else -1)
        return value is last_made and (value is first.inputs[0] or first.kind in ("add", "mul"))
    end = meeting_point(first)
    return end is meeting_point(others[0]) and len(end.inputs) == 2 and is_linkable(end)
