"""Non-maximum suppression as plain arithmetic, with one round for each box that it may pick."""

from dataclasses import dataclass

import numpy as np

from reflite.kernels.dtypes import FLOAT32
from reflite.model.build import Operand, Ref
from reflite.model.edit import Editor
from reflite.rewrites.arrange import as_output, joined, reshaped, taken, tiled, transposed
from reflite.rewrites.change import Declined, Outcome
from reflite.rewrites.dequantize import MOVEMENT
from reflite.rewrites.indexing import one_hot
from reflite.rewrites.library import instead, rule
from reflite.rewrites.ranking import as_int32, first_maximum
from reflite.runtime.site import Site

_MOST_BOXES = 25
_PIXELS = 64.0
_TIES = "no two boxes have the same score (of those that do, the first is now picked first)"


@dataclass(frozen=True)
class _Boxes:
    """A column for each box. Corners are [1, 1, 2, count], and areas [1, 1, 1, count]."""

    low: Ref
    high: Ref
    area: Ref


def _mask(b: Editor, comparison: str, x: Ref, limit: Operand) -> Ref:
    return b.op("CAST", b.op(comparison, x, limit), dtype=FLOAT32)


def _area(b: Editor, sides: Ref) -> Ref:
    return b.op("MUL", taken(b, sides, 2, [0]), taken(b, sides, 2, [1]))


def _within_float16(b: Editor, columns: Ref) -> Ref:
    """Areas in pixels overflow float16. A power of two brings them down, and changes no overlap."""
    are_pixels = _mask(b, "GREATER", b.op("REDUCE_MAX", b.op("ABS", columns), [2, 3], keep_dims=True), _PIXELS)
    return b.op("MUL", columns, b.op("ADD", b.op("MUL", are_pixels, 1 / _PIXELS - 1), 1.0))


def _boxes(b: Editor, corners: Ref) -> _Boxes:
    columns = transposed(b, reshaped(b, corners, [1, 1, *corners.shape.static]), [0, 1, 3, 2])
    columns = _within_float16(b, columns)
    pair = taken(b, columns, 2, [0, 1]), taken(b, columns, 2, [2, 3])
    low, high = b.op("MINIMUM", *pair), b.op("MAXIMUM", *pair)
    return _Boxes(low, high, _area(b, b.op("SUB", high, low)))


def _overlaps(b: Editor, boxes: _Boxes, hot: Ref) -> Ref:
    """Intersection over union of each box with the one that is marked."""
    low, high, area = (
        b.op("SUM", b.op("MUL", x, hot), [3], keep_dims=True) for x in (boxes.low, boxes.high, boxes.area)
    )
    sides = b.op("SUB", b.op("MINIMUM", boxes.high, high), b.op("MAXIMUM", boxes.low, low))
    shared = _area(b, b.op("RELU", sides))
    union = b.op("SUB", b.op("ADD", boxes.area, area), shared)
    return b.op("DIV", shared, b.op("ADD", union, _mask(b, "LESS_EQUAL", union, 0.0)))  # no 0 / 0 for empty boxes


def _are_levels(source: Site | None) -> bool:
    while source and source.op in (*MOVEMENT, "REDUCE_MAX"):
        source = source.producer()
    return source is not None and source.op == "DEQUANTIZE"


@rule("NON_MAX_SUPPRESSION_V4", "NON_MAX_SUPPRESSION_V5")
def one_box_at_a_time(site: Site) -> Outcome:
    count, most, has_scores = site.input(1).size or 0, site.output.size or 0, site.has_input(5)
    if site.input(1).constant or not all(spec.has_value for spec in site.inputs[2:]):
        return Declined("its scores are constant, or its settings are not")
    if _are_levels(site.producer(1)):
        return Declined("its scores are quantized, so many are equal, and no other op breaks ties in the same order")
    iou, least, *sigma = (spec.value.item() for spec in site.inputs[3:])
    if any(sigma):
        return Declined("it lowers the scores of overlapping boxes, and does not just drop them")
    if iou >= 1:
        return Declined("at an overlap threshold of 1, a box would drop itself only where division is exact")
    if most > _MOST_BOXES:
        return Declined(f"it picks up to {most} boxes, and more than {_MOST_BOXES} would need too many nodes")

    def suppress(b: Editor) -> list[Ref]:
        boxes, scores = _boxes(b, b.operand(0)), reshaped(b, b.operand(1), [1, 1, 1, count])
        passes = b.op("GREATER", scores, least)
        scores = b.op("SELECT_V2", passes, scores, 0.0, dtype=FLOAT32)  # one masked with -inf would be NaN times 0
        free, rounds = b.op("CAST", passes, dtype=FLOAT32), []
        lowest = b.op("NEG", b.op("REDUCE_MAX", b.op("NEG", scores), [3], keep_dims=True))
        candidates = tiled(b, b.op("SUM", free, [3], keep_dims=True), [1, 1, 1, most])
        for number in range(most):
            sunk = b.op("ADD", b.op("MUL", scores, free), b.op("MUL", b.op("SUB", 1.0, free), lowest))
            rounds.append((*first_maximum(b, sunk, 3, free), b.op("REDUCE_MAX", free, [3], keep_dims=True)))
            if number < most - 1:  # the picked box overlaps itself, and so drops out with the others
                free = b.op("MUL", free, _mask(b, "LESS", _overlaps(b, boxes, one_hot(b, rounds[-1][1], count)), iou))
        tops, places, found = (joined(b, side, 3) for side in zip(*rounds, strict=True))
        # A box without area is picked again and again, but only as often as there were candidates.
        found = b.op("MUL", found, _mask(b, "GREATER", candidates, np.arange(most, dtype=FLOAT32)))
        results = [as_int32(b, b.op("MUL", places, found), 0)]
        results += [as_output(b, b.op("MUL", tops, found), 1)] if has_scores else []
        return [*results, as_int32(b, b.op("SUM", found, [3], keep_dims=True), len(results))]

    summary = "write non-maximum suppression as one round of arithmetic for each box"
    promises = {"largest": 1e15, "whole_up_to": count, "distinct": [site.node.inputs[1]], "remark": _TIES}
    return instead(site, summary, suppress, "exact", **promises)
