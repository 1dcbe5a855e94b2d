"""Ops that pick values, written as slices, as each other, or as products."""

import math
from collections.abc import Callable, Sequence

import numpy as np

from reflite.kernels.dtypes import FLOAT32, INT32, Array
from reflite.kernels.folding import as_arrays
from reflite.model.build import Ref
from reflite.model.edit import Editor
from reflite.rewrites.arrange import along, as_output, joined, lifted, reshaped, runs, taken, tiled, transposed
from reflite.rewrites.change import FINITE, Declined, Kind, Outcome
from reflite.rewrites.decompose import clamped
from reflite.rewrites.integers import cast
from reflite.rewrites.library import instead, rule
from reflite.rewrites.ranges import unless_finite
from reflite.rewrites.stored import is_stored, stored_value
from reflite.runtime.site import Site

_SLICING = ("SLICE", "STRIDED_SLICE", "SPLIT", "SPLIT_V", "UNPACK")
_MOST_SLICES = 512
_MOST_ONE_HOT = 1 << 24


def _picks(site: Site, data: int) -> list[list[list[int]]]:
    """For each output, the places that it takes on each axis of the data. They are found by running the node."""
    stage, shape = site.plan.stages[site.index], site.input(data).shape.static
    assert stage
    picks: list[list[list[int]]] = [[] for _ in site.outputs]
    for axis, grid in enumerate(np.indices(shape, INT32, sparse=True)):
        operands = [np.broadcast_to(grid, shape) if at == data else spec.value for at, spec in enumerate(site.inputs)]
        for found, places in zip(picks, as_arrays(stage.run(operands)), strict=True):
            if site.op in _SLICING:  # it may drop and add axes, but takes no place twice
                found.append(places.ravel()[np.sort(np.unique(places, return_index=True)[1])].tolist())
            else:
                found.append(np.moveaxis(places, axis, 0).reshape(places.shape[axis], -1)[:, 0].tolist())
    return picks


@rule(*_SLICING, "REVERSE_V2", "MIRROR_PAD", "TILE")
def axis_by_axis(site: Site) -> Outcome:
    data = int(site.op == "SPLIT")
    if not all(spec.has_value for at, spec in enumerate(site.inputs) if at != data):
        return Declined("where it cuts is known only at run time")
    if any(spec.quant != site.input(data).quant for spec in site.outputs):
        return None

    def cut(b: Editor) -> list[Ref]:
        results = []
        for position, picks in enumerate(_picks(site, data)):
            x = b.operand(data)
            for axis, places in enumerate(picks):
                x = taken(b, x, axis, places)
            results.append(as_output(b, x, position))
        return results

    return instead(site, f"write {site.op} as plain slices of rank 4", cut)


@rule("BROADCAST_TO")
def as_tile(site: Site) -> Outcome:
    return instead(site, "write BROADCAST_TO as TILE", lambda b: tiled(b, b.operand(0), site.output.shape.static))


@rule("FILL")
def fill_as_tile(site: Site) -> Outcome:
    return instead(site, "write FILL as TILE", lambda b: tiled(b, b.operand(1), site.output.shape.static))


def _flat(b: Editor, x: Ref) -> Ref:
    return reshaped(b, x, [x.spec.size or 0])


def _is_plain_gather(site: Site) -> bool:
    return not site.option("batch_dims") and site.input(0).quant == site.output.quant


@rule("GATHER")
def gather_as_slices(site: Site) -> Outcome:
    if not _is_plain_gather(site) or not site.input(1).has_value:
        return None
    places, axis = site.input(1).value.ravel().tolist(), site.option("axis") % site.input(0).rank
    if len(runs(places)) > _MOST_SLICES or not 0 <= min(places) <= max(places) < site.input(0).shape.static[axis]:
        return None
    return instead(
        site, "write GATHER as slices", lambda b: as_output(b, taken(b, b.operand(0), axis, places, _MOST_SLICES))
    )


def gathered(b: Editor, x: Ref, axis: int, indices: Ref) -> Ref:
    if indices.spec.has_value:
        return taken(b, x, axis, indices.spec.value.ravel().tolist())
    vector = cast(b, _flat(b, indices), INT32) if indices.spec.dtype == FLOAT32 else _flat(b, cast(b, indices, INT32))
    return along(b, x, axis, lambda box, place: b.op("GATHER", box, vector, axis=place))


@rule("GATHER")
def gather_by_a_vector(site: Site) -> Outcome:
    if not _is_plain_gather(site):
        return None
    axis = site.option("axis") % site.input(0).rank
    return instead(
        site, "gather by a vector of indices", lambda b: as_output(b, gathered(b, b.operand(0), axis, b.operand(1)))
    )


@rule("GATHER")
def gather_as_lookup(site: Site) -> Outcome:
    if not _is_plain_gather(site) or site.option("axis") % site.input(0).rank or not is_stored(site, 0):
        return None
    rows = site.input(0).shape.static[0]

    def look_up(b: Editor) -> Ref:
        table = b.operand(0) if site.input(0).constant else b.constant(stored_value(site, 0))
        table = reshaped(b, table, [rows, (table.spec.size or 0) // rows])
        return as_output(b, b.op("EMBEDDING_LOOKUP", _flat(b, cast(b, b.operand(1), INT32)), table, dtype=FLOAT32))

    return instead(site, "write GATHER as EMBEDDING_LOOKUP", look_up) if site.output.dtype == FLOAT32 else None


@rule("EMBEDDING_LOOKUP")
def lookup_as_gather(site: Site) -> Outcome:
    table, quant = site.input(1), site.input(1).quant

    def gather(b: Editor) -> Ref:
        rows = b.operand(1) if table.dtype == site.output.dtype else b.constant(stored_value(site, 1))
        return as_output(b, gathered(b, rows, 0, b.operand(0)))

    if table.dtype != site.output.dtype and not table.constant:
        return None
    on = " on floats" if quant and not site.output.quant else ""
    return instead(site, f"write EMBEDDING_LOOKUP as GATHER{on}", gather)


@rule("GATHER_ND", "GATHER")
def by_one_index(site: Site) -> Outcome:
    """The axes that are indexed merge into one."""
    shape, indices = site.input(0).shape.static, site.input(1)
    if site.op == "GATHER":
        batch = site.option("batch_dims") % (indices.rank + 1)
        if not batch or site.option("axis") % len(shape) != batch:
            return None
        depth, strides = batch + 1, np.ones(1, int)
        offsets = np.repeat(np.arange(math.prod(shape[:batch])) * shape[batch], math.prod(indices.shape.static[batch:]))
    else:
        depth = indices.shape.static[-1]
        strides, offsets = np.array([math.prod(shape[at + 1 : depth]) for at in range(depth)]), np.zeros(1, int)
    rows, is_computed = math.prod(shape[:depth]), not indices.has_value and depth > 1

    def gather(b: Editor) -> Ref:
        places = b.operand(1)
        if indices.has_value:
            places = b.constant(indices.value.reshape(-1, len(strides)) @ strides + offsets, INT32)
        elif is_computed:
            parts = reshaped(b, cast(b, places, FLOAT32), [1, 1, (indices.size or 0) // len(strides), len(strides)])
            places = b.op("SUM", b.op("MUL", parts, strides.astype(FLOAT32)), [3], keep_dims=True)
            places = b.op("ADD", places, offsets.reshape(1, 1, -1, 1).astype(FLOAT32)) if offsets.any() else places
        return as_output(b, gathered(b, reshaped(b, b.operand(0), [rows, math.prod(shape[depth:])]), 0, places))

    return instead(site, f"write {site.op} as a GATHER by one index", gather, whole_up_to=rows * is_computed)


def _columns(b: Editor, indices: Ref) -> list[Ref]:
    """Each coordinate of the points of a GATHER_ND, as [1, 1, 1, points]."""
    depth = indices.shape.static[-1]
    points = (indices.spec.size or 0) // depth
    rows = reshaped(b, indices, [1, 1, points, depth])
    return [reshaped(b, taken(b, rows, 3, [at]), [1, 1, 1, points]) for at in range(depth)]


def _has_computed_points(site: Site) -> bool:
    return not site.input(1).has_value and site.input(1).shape.static[-1] > 1


@rule("GATHER_ND")
def by_one_integer_index(site: Site) -> Outcome:
    """As `by_one_index`, for more rows than the target's floats can count."""
    shape, depth = site.input(0).shape.static, site.input(1).shape.static[-1]
    if not _has_computed_points(site):
        return None

    def gather(b: Editor) -> Ref:
        places, *others = _columns(b, cast(b, b.operand(1), INT32))
        for size, column in zip(shape[1:], others, strict=False):
            places = b.op("ADD", b.op("MUL", places, np.int32(size)), column)
        table = reshaped(b, b.operand(0), [math.prod(shape[:depth]), math.prod(shape[depth:])])
        return as_output(b, gathered(b, table, 0, places))

    return instead(site, "write GATHER_ND as a GATHER by one index, computed in int32", gather)


@rule("GATHER_ND")
def one_coordinate_at_a_time(site: Site) -> Outcome:
    """The index stays split into its coordinates, each of which is small. A select keeps each point's own place."""
    shape, depth = site.input(0).shape.static, site.input(1).shape.static[-1]
    points = (site.input(1).size or 0) // max(depth, 1)
    if not _has_computed_points(site) or site.output.dtype != FLOAT32:
        return None
    if points * math.prod(shape[1:]) > _MOST_ONE_HOT:
        return Declined("it picks too many points to fetch a whole row for each")

    def gather(b: Editor) -> Ref:
        first, *others = _columns(b, cast(b, b.operand(1), FLOAT32))
        x = gathered(b, b.operand(0), 0, first)
        for axis, column in enumerate(others, 1):
            box = [1, points, shape[axis], math.prod(shape[axis + 1 :])]
            marks = tiled(b, reshaped(b, one_hot(b, column, shape[axis]), [*box[:3], 1]), box)
            kept = b.op("SELECT_V2", b.op("GREATER", marks, 0.5), reshaped(b, x, box), 0.0, dtype=FLOAT32)
            x = b.op("SUM", kept, [2], keep_dims=True)
        return as_output(b, x)

    summary = "gather by one coordinate after another"
    return instead(site, summary, gather, "reorders", whole_up_to=max(shape[:depth]))


def one_hot(b: Editor, indices: Ref, depth: int) -> Ref:
    """[1, 1, n, depth] in floats. An index that is out of range gives a row of zeros."""
    count = indices.spec.size or 0
    if indices.spec.has_value:
        return b.constant((indices.spec.value.reshape(1, 1, count, 1) == np.arange(depth)).astype(FLOAT32))
    column = tiled(b, reshaped(b, cast(b, indices, FLOAT32), [1, 1, count, 1]), [1, 1, count, depth])
    distance = b.op("ABS", b.op("SUB", column, np.arange(depth, dtype=FLOAT32)))
    return b.op("MAXIMUM", b.op("SUB", 1.0, distance), 0.0)


@rule("ONE_HOT")
def one_hot_by_arithmetic(site: Site) -> Outcome:
    if not site.input(1).has_value:
        return None
    depth = site.input(1).value.item()
    return one_hot_change(site, "write ONE_HOT with arithmetic", lambda b: one_hot(b, b.operand(0), depth), depth)


def one_hot_change(site: Site, summary: str, marks: Callable[[Editor], Ref], reach: int) -> Outcome:
    """`marks` builds the rows of 0 and 1, and carries whole numbers up to `reach` in floats."""
    if site.output.quant or not all(s.has_value and np.isfinite(s.value).all() for s in site.inputs[1:]):
        return None
    (depth, on, off), shape = (spec.value.item() for spec in site.inputs[1:]), site.input(0).shape.static
    largest = reach if site.output.dtype == FLOAT32 else max(reach, abs(on), abs(off))
    order = list(range(len(shape)))
    order.insert(site.option("axis") % (len(shape) + 1), len(shape))

    def compute(b: Editor) -> Ref:
        hot = marks(b)
        if (on, off) != (1, 0):
            hot = b.op("ADD", b.op("MUL", hot, float(on)), b.op("MUL", b.op("SUB", 1.0, hot), float(off)))
        return cast(b, transposed(b, reshaped(b, hot, [*shape, depth]), order), site.output.dtype)

    return instead(site, summary, compute, whole_up_to=largest)


@rule("GATHER")
def gather_as_product(site: Site) -> Outcome:
    if not _is_plain_gather(site) or site.output.dtype != FLOAT32 or site.input(1).has_value:
        return None
    shape, axis = site.input(0).shape.static, site.option("axis") % site.input(0).rank
    before, depth, count = math.prod(shape[:axis]), shape[axis], site.input(1).size or 0
    if depth * count > _MOST_ONE_HOT or (is_stored(site, 0) and not np.isfinite(stored_value(site, 0)).all()):
        return None

    def multiply(b: Editor) -> Ref:
        table = transposed(b, reshaped(b, b.operand(0), [before, depth, math.prod(shape[axis + 1 :])]), [1, 0, 2])
        table = reshaped(b, table, [1, 1, depth, math.prod(shape) // depth])
        rows = b.op("BATCH_MATMUL", one_hot(b, b.operand(1), depth), table)
        return as_output(b, transposed(b, reshaped(b, rows, [count, before, math.prod(shape[axis + 1 :])]), [1, 0, 2]))

    largest = math.inf if is_stored(site, 0) else FINITE
    summary = "write GATHER as a product with one-hot rows"
    return instead(site, summary, multiply, largest=largest, whole_up_to=depth, needs=unless_finite(site, 0))


@rule("DYNAMIC_UPDATE_SLICE")
def update_as_gather(site: Site) -> Outcome:
    """Along each axis, the update is joined to the operand, and each place is gathered from one or the other."""
    whole, part = site.input(0).shape.static, site.input(1).shape.static
    moving, known = [axis for axis, size in enumerate(whole) if size != part[axis]], site.input(2).ints()

    def places(b: Editor, axis: int) -> tuple[Ref, Ref]:
        """Those that the update covers, and where each place of the result lies in the joined tensor."""
        size, length = whole[axis], part[axis]
        line = np.arange(size, dtype=FLOAT32)
        if (begin := known[axis]) is not None:
            begin = min(max(begin, 0), size - length)
            line[begin : begin + length] = size + np.arange(length)
            return b.constant(begin + np.arange(length), INT32), b.constant(line, INT32)
        start = clamped(b, taken(b, lifted(b, cast(b, b.operand(2), FLOAT32)), 3, [axis]), 0.0, float(size - length))
        offset = b.op("SUB", line, tiled(b, start, [1, 1, 1, size]))
        beyond = b.op("ABS", b.op("SUB", offset, clamped(b, offset, 0.0, length - 1.0)))
        shift = b.op("MUL", b.op("MAXIMUM", b.op("SUB", 1.0, beyond), 0.0), b.op("SUB", float(size), start))
        return b.op("ADD", tiled(b, start, [1, 1, 1, length]), line[:length]), b.op("ADD", shift, line)

    def updated(b: Editor, x: Ref, axes: Sequence[int]) -> Ref:
        if not axes:
            return b.operand(1)
        covered, sources = places(b, axes[0])
        update = updated(b, gathered(b, x, axes[0], covered), axes[1:]) if axes[1:] else b.operand(1)
        return gathered(b, joined(b, [x, update], axes[0]), axes[0], sources)

    largest = max((whole[axis] + part[axis] for axis in moving if known[axis] is None), default=0)
    summary = "write DYNAMIC_UPDATE_SLICE as a CONCATENATION and a GATHER"
    return instead(site, summary, lambda b: updated(b, b.operand(0), moving), whole_up_to=largest)


@rule("SEGMENT_SUM", "UNSORTED_SEGMENT_SUM", "UNSORTED_SEGMENT_MAX", "UNSORTED_SEGMENT_MIN")
def segments_by_a_mask(site: Site) -> Outcome:
    if site.output.dtype != FLOAT32:
        return None
    segments, rows = site.output.shape.static[0], site.input(1).size or 0
    columns = (site.input(0).size or 0) // rows

    def compute(b: Editor) -> Ref:
        members = transposed(b, one_hot(b, b.operand(1), segments), [0, 1, 3, 2])
        data = reshaped(b, b.operand(0), [1, 1, rows, columns])
        if site.op.endswith("SUM"):
            return as_output(b, b.op("BATCH_MATMUL", members, data))
        # Outside its segment, a row is pushed to the value that an empty segment gets.
        sign, push, reduce = (1, "MINIMUM", "REDUCE_MAX") if site.op.endswith("MAX") else (-1, "MAXIMUM", "REDUCE_MIN")
        bounds = limits(b, reshaped(b, members, [1, segments, rows, 1]), sign)
        pushed = b.op(push, tiled(b, data, [1, segments, rows, columns]), bounds)
        return as_output(b, b.op(reduce, pushed, [2], keep_dims=True))

    kind: Kind = "reorders" if site.op.endswith("SUM") else "exact"
    summary = f"write {site.op} with a mask of its segments"
    return instead(site, summary, compute, kind, largest=1e30, whole_up_to=segments, needs=unless_finite(site, 0))


def limits(b: Editor, mask: Ref, sign: int) -> Ref:
    """The largest float of this sign where the mask is 1, and of the other where it is 0."""

    def of(values: Array) -> Array:
        return np.asarray((2 * values - 1) * np.float32(sign * FINITE))

    if mask.spec.constant:
        return b.constant(of(mask.spec.value))
    return b.op("MUL", b.op("SUB", b.op("MUL", mask, 2.0), 1.0), sign * FINITE)
