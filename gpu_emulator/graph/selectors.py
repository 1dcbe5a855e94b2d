"""The selectors that give several operations one kernel. Each tests just what the delegate tests.

The delegate goes through its operations in order, and tries each selector on the first that has no kernel yet. None
asks whether the rest of the model needs a value inside its pattern.
"""

from collections.abc import Iterator
from typing import Literal, NamedTuple

from reflite.gpu_emulator.graph.ir import GpuGraph, Operation, Value
from reflite.gpu_emulator.graph.lowering import REDUCTIONS, axis_of, reduced_axes


class Fusion(NamedTuple):
    kind: Literal["normalization", "correlation", "added reduction", "padded sum"]
    members: list[Operation]
    """The selector starts at the first. The kernel writes only the result of the last."""

    @property
    def unwritten(self) -> list[Value]:
        """A member that comes before the first has a kernel of its own by then."""
        first, *_, last = self.members
        return [op.outputs[0] for op in self.members if op is not last and op.number >= first.number]


def fusions(graph: GpuGraph, *kinds: str) -> Iterator[Fusion]:
    """Those of these kinds, or all. OpenGL has none."""
    selectors = (
        _correlation,
        _normalization,
        _padded_sum,
        *([_added_reduction] if graph.delegate.fuses_moments else []),
    )
    taken: set[Operation] = set()
    for first in graph.operations("slice", "mean", "pad", "add"):
        if first not in taken and (found := next(filter(None, (each(first) for each in selectors)), None)):
            taken.update(found.members)
            if found.kind in kinds or not kinds:
                yield found


def _chain(first: Operation, *kinds: str) -> list[Operation]:
    """The operations of these kinds that follow, each the only reader of the one before. Empty if there are none."""
    chain = [first]
    for choices in kinds:
        readers = list(chain[-1].outputs[0].readers)
        if len(readers) != 1 or readers[0].kind not in choices.split():
            return []
        chain += readers
    return chain[1:]


def _is_over_channels(operation: Operation) -> bool:
    return operation.kind in ("mean", "reduce_sum") and reduced_axes(operation) == {3}


def _normalization(mean: Operation) -> Fusion | None:
    """(x - mean(x)) * rsqrt(mean((x - mean(x))^2) + epsilon). The two x need only have one maker, or none."""
    if mean.kind != "mean" or not _is_over_channels(mean) or not (chain := _chain(mean, "subtract")):
        return None
    [subtract] = chain
    if subtract.inputs[1:] != mean.outputs or subtract.inputs[0].producer is not mean.inputs[0].producer:
        return None
    readers = {reader.kind: reader for reader in subtract.outputs[0].readers}
    if len(subtract.outputs[0].readers) != 2 or readers.keys() != {"square", "mul"}:
        return None
    if not (chain := _chain(readers["square"], "mean", "add", "rsqrt", "mul")):
        return None
    variance, add, _, product = chain
    if not _is_over_channels(variance) or not add.constant or add.constant.size != 1 or product is not readers["mul"]:
        return None
    return Fusion("normalization", [mean, subtract, readers["square"], *chain])


class Branch(NamedTuple):
    """One channel of a correlation: reduce(factor * slice(image))."""

    window: Operation
    product: Operation
    reduction: Operation

    @property
    def factor(self) -> Value:
        first, second = self.product.inputs
        return second if first.producer is self.window else first


def _is_window(operation: Operation | None) -> bool:
    return operation is not None and operation.kind == "slice" and set(operation.origin.input(3).ints()) <= {1}


def _is_plain_product(operation: Operation | None) -> bool:
    if operation is None or operation.kind != "mul" or len(operation.inputs) != 2:
        return False
    return operation.inputs[0].shape == operation.inputs[1].shape


def _correlation(window: Operation) -> Fusion | None:
    """Branches that are joined along the channels. Only the first one's inner values are tested for other readers."""
    if not _is_window(window) or not (chain := _chain(window, "mul", "mean reduce_sum", "concat")):
        return None
    product, reduction, concat = chain
    node = concat.origin
    if not _is_plain_product(product) or axis_of(node.output.rank, node.options["axis"]) != 3:
        return None
    first = Branch(window, product, reduction)
    branches = [_branch(value, first.factor) for value in concat.inputs]
    if not all(branches):
        return None
    others = (op for branch in branches if branch and branch.reduction is not reduction for op in branch)
    return Fusion("correlation", [*first, *others, concat])


def _branch(result: Value, factor: Value) -> Branch | None:
    """Whichever operand is not the first branch's factor is taken for the slice, and else the first operand."""
    if not (reduction := result.producer) or not _is_over_channels(reduction):
        return None
    if not (product := reduction.inputs[0].producer) or not _is_plain_product(product):
        return None
    window = product.inputs[1 if product.inputs[0] is factor else 0].producer
    return Branch(window, product, reduction) if window and _is_window(window) else None


def branches_of(correlation: Fusion) -> list[Branch]:
    members = correlation.members[:-1]
    return [Branch(*members[start : start + 3]) for start in range(0, len(members), 3)]


def _added_reduction(add: Operation) -> Fusion | None:
    """A reduction adds two tensors of one shape as it reads them."""
    if add.kind != "add" or [value.shape for value in add.inputs] != [add.outputs[0].shape] * 2:
        return None
    chain = _chain(add, " ".join((*REDUCTIONS, "pooling_2d")))
    if not chain or (chain[0].kind == "pooling_2d" and not _is_global_average(chain[0])):
        return None
    return Fusion("added reduction", [add, *chain])


def _is_global_average(pool: Operation) -> bool:
    node = pool.origin
    window = node.options.get("filter_height"), node.options.get("filter_width")
    return node.op == "AVERAGE_POOL_2D" and window == pool.inputs[0].shape[1:3] and node.output.shape[1:3] == (1, 1)


def _padded_sum(pad: Operation) -> Fusion | None:
    """A sum takes the channels that one operand lacks for zeros, so a PAD that appends them is dropped."""
    if not pad.padding or pad.origin.op == "MIRROR_PAD" or pad.inputs[0].shape[3] % 4:
        return None
    before, after = pad.padding
    if any(before) or any(after[:3]) or not (chain := _chain(pad, "add")) or len(chain[0].inputs) < 2:
        return None
    return Fusion("padded sum", [pad, *chain])
