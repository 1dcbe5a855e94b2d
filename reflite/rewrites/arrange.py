"""Moving values about with the few ops that every target has, at rank 4 and with a first axis of 1 where possible."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from reflite.kernels.dtypes import INT32, Array
from reflite.kernels.numerics.quantization import real_values
from reflite.model.build import Ref
from reflite.model.edit import Editor

MOST_AXES = 4
FEW_SLICES = 8


def rearranged(b: Editor, x: Ref, move: Callable[[Array], Array]) -> Ref | None:
    """A constant with its values moved, stored as it was. None for any other tensor."""
    stored = b.packed(x) or x
    if not stored.spec.constant or (stored.spec.quant and stored.spec.quant.per_channel):
        return b.constant(move(real_values(stored.spec, stored.spec.value))) if stored is not x else None
    moved = b.constant(
        np.ascontiguousarray(value := move(stored.spec.value)).reshape(value.shape), quant=stored.spec.quant
    )
    return moved if stored is x else b.op("DEQUANTIZE", moved, dtype=x.spec.dtype)


def reshaped(b: Editor, x: Ref, shape: Sequence[int]) -> Ref:
    if x.spec.dims == tuple(shape):
        return x
    return rearranged(b, x, lambda value: value.reshape(shape)) or b.reshape(x, shape)


def lifted(b: Editor, x: Ref, rank: int = MOST_AXES) -> Ref:
    return reshaped(b, x, (1,) * (rank - x.spec.rank) + x.shape.static)


def around(shape: Sequence[int], axis: int) -> tuple[list[int], int]:
    """A shape of rank 4 that keeps one axis whole, and where that axis then is."""
    axis %= len(shape)
    if len(shape) == MOST_AXES and shape[0] == 1 and axis:
        return list(shape), axis
    before, after = math.prod(shape[:axis]), math.prod(shape[axis + 1 :])
    return ([1, before, shape[axis], after], 2) if after > 1 else ([1, 1, before, shape[axis]], 3)


def along(b: Editor, x: Ref, axis: int, compute: Callable[[Ref, int], Ref]) -> Ref:
    """Do something to one axis of a tensor of any rank. `compute` gets it at rank 4, and may change its length."""
    shape = list(x.shape.static)
    view, place = around(shape, axis)
    y = compute(reshaped(b, x, view), place)
    shape[axis] = y.shape.static[place]
    return reshaped(b, y, shape)


def joined(b: Editor, parts: Sequence[Ref], axis: int) -> Ref:
    if len(parts) == 1:
        return parts[0]
    shape = list(parts[0].shape.static)
    shape[axis] = sum(part.shape.static[axis] for part in parts)
    view, place = around(shape, axis)
    boxes = [reshaped(b, x, [*view[:place], x.shape.static[axis], *view[place + 1 :]]) for x in parts]
    return reshaped(b, b.op("CONCATENATION", *boxes, axis=place), shape)


def runs(indices: Sequence[int]) -> list[range]:
    """As few slices as a greedy walk finds."""
    found: list[range] = []
    for index in indices:
        last = found[-1] if found else range(0)
        if last and index > last[-1] and (len(last) == 1 or index - last[-1] == last.step):
            found[-1] = range(last.start, index + 1, index - last[-1])
        else:
            found.append(range(index, index + 1))
    return found


def taken(b: Editor, x: Ref, axis: int, indices: Sequence[int], most_slices: int = FEW_SLICES) -> Ref:
    """Like `np.take`."""
    if list(indices) == list(range(x.shape.static[axis])):
        return x
    pieces = runs(indices)

    def sliced(box: Ref, place: int, run: range) -> Ref:
        begin, end, strides = [0] * MOST_AXES, list(box.shape.static), [1] * MOST_AXES
        if run == range(end[place]):
            return box
        begin[place], end[place], strides[place] = run.start, run[-1] + 1, run.step
        if run.step == 1:
            return b.op("SLICE", box, begin, np.subtract(end, begin, dtype=INT32))
        return b.op("STRIDED_SLICE", box, begin, end, strides)

    def pick(box: Ref, place: int) -> Ref:
        if len(pieces) > most_slices:
            return b.op("GATHER", box, np.array(indices, INT32), axis=place)
        return joined(b, [sliced(box, place, run) for run in pieces], place)

    return rearranged(b, x, lambda value: value.take(indices, axis)) or along(b, x, axis, pick)


def tiled(b: Editor, x: Ref, shape: Sequence[int]) -> Ref:
    """Like `np.broadcast_to`."""
    x = lifted(b, x, len(shape))
    times = [whole // part for whole, part in zip(shape, x.shape.static, strict=True)]
    if math.prod(times) == 1:
        return x
    if constant := rearranged(b, x, lambda value: np.tile(value, times)):
        return constant
    if len(shape) == MOST_AXES and shape[0] == 1:
        return b.op("TILE", x, times)

    def repeat(box: Ref, place: int) -> Ref:
        return b.op("TILE", box, [times[axis] if at == place else 1 for at in range(MOST_AXES)])

    for axis in np.flatnonzero(np.array(times) > 1).tolist():
        x = along(b, x, axis, repeat)
    return x


def _swapped(b: Editor, x: Ref, before: int, rows: int, columns: int, after: int) -> Ref:
    if after == 1:
        return b.op("TRANSPOSE", reshaped(b, x, [1, before, rows, columns]), [0, 1, 3, 2])
    return b.op("TRANSPOSE", reshaped(b, x, [before, rows, columns, after]), [0, 2, 1, 3])


def transposed(b: Editor, x: Ref, order: Sequence[int], swap: Callable[..., Ref] = _swapped) -> Ref:
    """At any rank: each step brings one block of axes forward, as [before, passed, block, after]."""
    if constant := rearranged(b, x, lambda value: value.transpose(order)):
        return constant
    shape = x.shape.static
    wanted = [axis for axis in order if shape[axis] > 1]
    now = sorted(wanted)
    while now != wanted:
        done = next(at for at, axis in enumerate(wanted) if now[at] != axis)
        start = end = now.index(wanted[done])
        while end < len(now) and now[end] == wanted[done + end - start]:
            end += 1
        blocks = now[:done], now[done:start], now[start:end], now[end:]
        sizes = [math.prod(shape[axis] for axis in block) for block in blocks]
        x = swap(b, x, *sizes)
        now = [*blocks[0], *blocks[2], *blocks[1], *blocks[3]]
    return reshaped(b, x, [shape[axis] for axis in order])


def as_output(b: Editor, y: Ref, position: int = 0) -> Ref:
    """In the shape of what it stands in for."""
    return reshaped(b, y, b.ref(b.node.outputs[position]).shape.static)


def as_computed(b: Editor, constant: Ref, source: Ref) -> Ref:
    """A constant that a target takes for computed: it is joined to a row from `source`, which is cut off again."""
    columns = constant.shape.static[-1]
    rows = (constant.spec.size or 0) // columns
    first = taken(b, reshaped(b, source, [1, 1, 1, source.spec.size or 0]), 3, [0])
    both = joined(b, [reshaped(b, constant, [1, 1, rows, columns]), tiled(b, first, [1, 1, 1, columns])], 2)
    return reshaped(b, taken(b, both, 2, range(rows)), constant.shape.static)
