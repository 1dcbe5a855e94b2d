"""Finding the largest values, with reductions and masks."""

from functools import partial

import numpy as np

from reflite.kernels.dtypes import FLOAT32, INT32
from reflite.model.build import Ref
from reflite.model.edit import Editor
from reflite.rewrites.arrange import along, around, as_output, joined, reshaped, tiled
from reflite.rewrites.change import FINITE, Declined, Outcome
from reflite.rewrites.dequantize import as_float
from reflite.rewrites.indexing import limits, one_hot
from reflite.rewrites.integers import cast
from reflite.rewrites.library import instead, rule
from reflite.runtime.site import Site

_LARGEST_K = 16


def first_maximum(b: Editor, x: Ref, place: int, free: Ref | None = None) -> tuple[Ref, Ref]:
    """The largest value along an axis of a tensor of rank 4, and its first index as a float, among the `free`."""
    size = x.shape.static[place]
    top = b.op("REDUCE_MAX", x, [place], keep_dims=True)
    hits = b.op("CAST", b.op("GREATER_EQUAL", x, top), dtype=FLOAT32)
    hits = b.op("MUL", hits, free) if free else hits
    from_the_end = np.arange(size, dtype=FLOAT32)[::-1].reshape([size if at == place else 1 for at in range(4)])
    return top, b.op("SUB", size - 1.0, b.op("REDUCE_MAX", b.op("MUL", hits, from_the_end), [place], keep_dims=True))


def scores(b: Editor) -> Ref:
    x = as_float(b, b.operand(0))
    return b.op("NEG", x) if b.node.op == "ARG_MIN" else x


def ranked_axis(site: Site) -> int | None:
    is_real = site.input(0).dtype == FLOAT32 or site.input(0).quant
    return site.input(1).value.item() % site.input(0).rank if is_real and site.input(1).has_value else None


def arg_max(b: Editor, x: Ref, axis: int) -> Ref:
    """At rank 4, into int32. A GPU pads the channels to fours with zeros, which would beat a negative row."""
    view, place = around(x.shape.static, axis)
    if place == 3 and view[3] % 4:
        view, place = [1, view[1] * view[2], view[3], 1], 2
    return b.op("ARG_MAX", reshaped(b, x, view), np.int32(place), dtype=INT32, output_type=INT32)


@rule("ARG_MAX", "ARG_MIN")
def as_plain_arg_max(site: Site) -> Outcome:
    if (axis := ranked_axis(site)) is None:
        return None

    def find(b: Editor) -> Ref:
        return cast(b, as_output(b, arg_max(b, scores(b), axis)), site.output.dtype)

    return instead(site, f"write {site.op} as an ARG_MAX of rank 4 that gives int32", find)


@rule("ARG_MAX", "ARG_MIN")
def arg_max_by_reductions(site: Site) -> Outcome:
    if (axis := ranked_axis(site)) is None:
        return None

    def find(b: Editor) -> Ref:
        places = along(b, scores(b), axis, lambda box, place: first_maximum(b, box, place)[1])
        return cast(b, as_int32(b, places, 0), site.output.dtype)

    size = site.input(0).shape.static[axis]
    return instead(site, f"write {site.op} with reductions", find, largest=FINITE, whole_up_to=size)


@rule("ARG_MAX", "ARG_MIN")
def arg_max_without_comparisons(site: Site) -> Outcome:
    """Four square roots lift any distance from the maximum above 2^-10, from where a product takes it to 1."""
    if (axis := ranked_axis(site)) is None:
        return None
    size = site.input(0).shape.static[axis]

    def first(b: Editor, x: Ref, place: int) -> Ref:
        top = tiled(b, b.op("REDUCE_MAX", x, [place], keep_dims=True), x.shape.static)
        distance = b.op("MINIMUM", b.op("SUB", top, x), 1.0)
        for _ in range(4):
            distance = b.op("SQRT", distance)
        hits = b.op("RELU", b.op("ADD", b.op("MUL", distance, -1024.0), 1.0))
        from_the_end = np.arange(size, dtype=FLOAT32)[::-1]
        if place != 3:
            from_the_end = np.broadcast_to(from_the_end.reshape(size, *[1] * (3 - place)), x.shape.static)
        latest = b.op("REDUCE_MAX", b.op("MUL", hits, from_the_end.copy()), [place], keep_dims=True)
        return b.op("ADD", b.op("MUL", latest, -1.0), size - 1.0)

    def find(b: Editor) -> Ref:
        places = along(b, scores(b), axis, partial(first, b))
        return cast(b, as_int32(b, places, 0), site.output.dtype)

    return instead(site, f"write {site.op} with arithmetic", find, largest=FINITE, whole_up_to=size)


def as_int32(b: Editor, places: Ref, position: int) -> Ref:
    return cast(b, as_output(b, places, position), INT32)


@rule("TOPK_V2")
def one_maximum_at_a_time(site: Site) -> Outcome:
    k, size = site.output.shape.static[-1], site.input(0).shape.static[-1]
    if site.output.dtype != FLOAT32:
        return None
    if k > _LARGEST_K:
        return Declined(f"it takes the largest {k}, and more than {_LARGEST_K} would need too many nodes")
    rows = [1, 1, (site.input(0).size or 0) // size, size]

    def find(b: Editor) -> list[Ref]:
        # What is taken sinks to the lowest float. Masked scores tie with it there, and must still win.
        x = b.op("MAXIMUM", reshaped(b, b.operand(0), rows), -FINITE)
        found, free = [first_maximum(b, x, 3)], None
        for _ in range(k - 1):
            hot = one_hot(b, found[-1][1], size)
            x, free = b.op("MINIMUM", x, limits(b, hot, -1)), b.op("SUB", free or 1.0, hot)
            found.append(first_maximum(b, x, 3, free))
        values, places = (joined(b, side, 3) for side in zip(*found, strict=True))
        return [as_output(b, values), cast(b, as_int32(b, places, 1), site.outputs[1].dtype)]

    return instead(site, "write TOPK_V2 as one maximum after another", find, largest=1e38, whole_up_to=size)
