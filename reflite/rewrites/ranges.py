"""Range analysis: bounds that a tensor keeps to for every input. Where nothing is known, they are infinite."""

import math
from collections.abc import Callable, Iterable
from functools import wraps
from itertools import product
from typing import Any

import numpy as np

from reflite.kernels.dtypes import BOOL, FLOAT16, FLOAT32, INT32, INT64, DType
from reflite.kernels.numerics.quantization import real_values
from reflite.kernels.spec import Spec
from reflite.model.graph import ABSENT
from reflite.rewrites.assumptions import FINITE_VALUES, SMALL_INTEGERS, USUAL
from reflite.rewrites.change import Outcome, Rewrite
from reflite.rewrites.dequantize import MOVEMENT, is_quantized, representable_range
from reflite.rewrites.stored import is_stored, stored_value
from reflite.runtime.plan import Plan
from reflite.runtime.site import Site, sites_of

Range = tuple[float, float]
ANY: Range = (-math.inf, math.inf)
INDEXING = {"GATHER": 1, "GATHER_ND": 1, "EMBEDDING_LOOKUP": 0}
"""Ops that fail if the operand at this position is no index into their table."""

WHOLE_IN_FLOAT32, WHOLE_IN_FLOAT16 = 2**24, 2**11

_FUSING = ("ADD", "SUB", "MUL", "DIV", "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED")
_KEEP_WHOLE = MOVEMENT | {
    *("CAST", "ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "NEG", "ABS", "SUM", "CUMSUM", "REDUCE_MAX", "REDUCE_MIN"),
    *("SELECT", "SELECT_V2", "PAD", "PADV2", "MIRROR_PAD", "BROADCAST_TO", "DYNAMIC_UPDATE_SLICE", "FILL"),
}
_FIXED: dict[str, Range] = {
    "SQUARED_DIFFERENCE": (0, math.inf),
    **dict.fromkeys(("LOGISTIC", "SOFTMAX"), (0, 1)),
    **dict.fromkeys(("TANH", "SIN", "COS", "SIGN", "L2_NORMALIZATION"), (-1, 1)),
}
_CLAMPS: dict[str, Range] = {"RELU": (0, math.inf), "RELU6": (0, 6), "RELU_N1_TO_1": (-1, 1), "RELU_0_TO_1": (0, 1)}
_WITHIN_FIRST = (MOVEMENT - {"CONCATENATION", "PACK", "SPLIT"}) | {
    *("DEQUANTIZE", "DENSIFY", "BROADCAST_TO", "MIRROR_PAD", "MEAN", "REDUCE_MAX", "REDUCE_MIN"),
    *("MAX_POOL_2D", "AVERAGE_POOL_2D", "RESIZE_BILINEAR", *_CLAMPS),
}
# Functions that are monotonic in each operand, so that their extremes lie at the corners.
_MONOTONIC: dict[str, Callable[..., float]] = {
    "ADD": lambda a, b: a + b,
    "SUB": lambda a, b: a - b,
    "MUL": lambda a, b: a * b if a and b else 0,
    "MAXIMUM": max,
    "MINIMUM": min,
    "NEG": lambda a: -a,
    "FLOOR": np.floor,
    "CEIL": np.ceil,
    "ROUND": np.rint,
    "EXP": np.exp,
}

# The operand that decides whether the result is finite, and a test of its range.
_SAFE_WHERE: dict[str, tuple[int, Callable[[float, float], bool]]] = {
    **dict.fromkeys(("DIV", "FLOOR_DIV", "FLOOR_MOD"), (1, lambda low, high: low > 0 or high < 0)),
    **dict.fromkeys(("LOG", "RSQRT", "POW"), (0, lambda low, high: low > 0)),
    "SQRT": (0, lambda low, high: low >= 0),
    "EXP": (0, lambda low, high: high < 88),
}
_PLACE_BY_PLACE = {*MOVEMENT, *_MONOTONIC, *_SAFE_WHERE, *_CLAMPS, "ABS", "SQUARE", "SIN", "COS", "TANH", "LOGISTIC"}
_FARTHEST = 32
_KEEP_FINITE = {*_KEEP_WHOLE, *_WITHIN_FIRST, *_FIXED, *_FUSING, "EMBEDDING_LOOKUP", "ONE_HOT", "SQUARE"} - {"DIV"}
_LARGEST_FLOAT32 = float(np.finfo(FLOAT32).max)


def range_of(plan: Plan, tensor: int, *, usual: bool = False) -> Range:
    """In real numbers. A tensor that is used as an index is taken to be a valid one.

    With `usual`, any other integer input of the model is taken to be a size, a position or a flag: see `USUAL`.
    """
    if (key := (range_of, usual)) not in plan.derived:
        found: dict[int, Range] = {}
        plan.derived[key] = found
        wide = [t for t in plan.graph.inputs if plan.specs[t].dtype in (INT32, INT64) and not plan.specs[t].quant]
        found.update(dict.fromkeys(wide if usual and not plan.number else (), (-USUAL, USUAL)))
        found.update({t: bounds for t in plan.graph.inputs if (bounds := _as_an_index(plan, t))})
        with np.errstate(all="ignore"):
            for site in sites_of(plan):
                low, high = _result(site, usual) if site.is_valid and site.node.outputs else ANY
                low, high = (_clamp(x, _CLAMPS.get(_activation(site), ANY)) for x in (low, high))
                for result in site.node.outputs:
                    fitted = _positions(site, result) or _fitted((low, high), plan.specs[result])
                    found[result] = _narrowed(fitted, _as_an_index(plan, result))
    spec = plan.specs[tensor]
    if spec.has_value and spec.dtype.kind in "fiub" and spec.size:
        values = real_values(spec, spec.value)
        return _fitted((float(values.min()), float(values.max())), spec)
    known: Range = plan.derived[key].get(tensor) or _of_type(spec)
    return known


def _activation(site: Site) -> str:
    """Recurrent ops name that of their gates."""
    return str(site.option("activation")) if site.op in _FUSING else site.op


def relying_on(plan: Plan, tensors: Iterable[int], usual: bool) -> dict[str, Any]:
    """The fields of a `Change` that needs these whole numbers to keep to their proved or their usual ranges."""
    within = {tensor: range_of(plan, tensor, usual=usual) for tensor in tensors}
    return {"within": within, "whole": tuple(within), "needs": frozenset([SMALL_INTEGERS] if usual else [])}


def on_small_integers(attempt: Callable[[Site, bool], Outcome]) -> Rewrite:
    """A rewrite that tries the proved ranges, and the usual ones only if those are too wide."""

    @wraps(attempt)
    def rewrite(site: Site) -> Outcome:
        return attempt(site, False) or attempt(site, True)

    return rewrite


def whole_range(dtype: DType) -> Range:
    """The whole numbers that a type holds without a gap."""
    reach = {FLOAT32: WHOLE_IN_FLOAT32, FLOAT16: WHOLE_IN_FLOAT16}.get(dtype, 0)
    return (-reach, reach) if dtype.kind == "f" else _of_type(Spec(dtype))


def is_whole(plan: Plan, tensor: int) -> bool:
    """Whether it holds whole numbers, whatever its type."""
    if is_whole not in plan.derived:
        found: set[int] = set()
        plan.derived[is_whole] = found
        for site in sites_of(plan):
            keeps = site.op in _KEEP_WHOLE and all(is_whole(plan, t) for t in site.node.inputs if t != ABSENT)
            if site.op in ("FLOOR", "CEIL", "ROUND") or (keeps and not any(s.quant for s in site.outputs)):
                found.update(site.node.outputs)
    spec = plan.specs[tensor]
    if spec.dtype.kind != "f":
        return spec.dtype.kind in "iub" and not is_quantized(spec)
    return bool((spec.value == np.rint(spec.value)).all()) if spec.constant else tensor in plan.derived[is_whole]


def is_finite(plan: Plan, tensor: int) -> bool:
    """Whether no input makes it NaN or infinite. A range does not show that: TANH hands a NaN on."""
    if is_finite not in plan.derived:
        found: set[int] = set()
        plan.derived[is_finite] = found
        for site in sites_of(plan):
            keeps = site.op in _KEEP_FINITE and all(is_finite(plan, t) for t in site.node.inputs if t != ABSENT)
            if keeps:
                found.update(t for t in site.node.outputs if magnitude(plan, t) <= _LARGEST_FLOAT32)
    spec = plan.specs[tensor]
    if spec.dtype.kind in "iub":
        return True
    if spec.has_value:
        return bool(np.isfinite(spec.value).all())
    return tensor in plan.derived[is_finite]


def unless_finite(site: Site, *positions: int) -> frozenset[str]:
    """What a rewrite needs that multiplies by 0 where the node drops values of these operands."""
    proved = all(is_stored(site, at) or is_finite(site.plan, site.node.inputs[at]) for at in positions)
    return frozenset([] if proved else [FINITE_VALUES])


def magnitude(plan: Plan, tensor: int) -> float:
    return max(map(abs, range_of(plan, tensor)))


def source_of_infinity(plan: Plan, tensor: int) -> Site | None:
    """A node that may put NaN or infinity into single places of it, on finite inputs. A select often guards one."""
    pending, seen = [tensor], set[int]()
    while pending and len(seen) < _FARTHEST:
        if (index := plan.graph.producers.get(pending.pop())) is None or index in seen:
            continue
        seen.add(index)
        site = Site(plan, index)
        if site.op in _SAFE_WHERE and site.is_valid and site.output.dtype.kind == "f":
            position, is_safe = _SAFE_WHERE[site.op]
            if not is_safe(*range_of(plan, site.node.inputs[position])):
                return site
        pending += site.node.inputs if site.op in _PLACE_BY_PLACE else ()
    return None


def _narrowed(bounds: Range, limits: Range | None) -> Range:
    return (_clamp(bounds[0], limits), _clamp(bounds[1], limits)) if limits else bounds


def _positions(site: Site, tensor: int) -> Range | None:
    """A ranking's indices lie on the axis that it ranks."""
    if site.op == "TOPK_V2" and tensor == site.node.outputs[-1] and site.is_valid and site.input(0).is_static:
        return 0, site.input(0).shape.static[-1] - 1
    return None


def _clamp(value: float, bounds: Range) -> float:
    return min(max(value, bounds[0]), bounds[1])


def _of_type(spec: Spec) -> Range:
    if is_quantized(spec) and spec.quant and not spec.quant.per_channel:
        return representable_range(spec)
    if spec.dtype.kind in "iu" and not spec.quant:
        return float(np.iinfo(spec.dtype).min), float(np.iinfo(spec.dtype).max)
    return (0, 1) if spec.dtype == BOOL else ANY


def _fitted(bounds: Range, spec: Spec) -> Range:
    """Quantized values saturate, and plain integers wrap around."""
    whole = _of_type(spec)
    if math.isnan(bounds[0]) or math.isnan(bounds[1]):
        return whole
    if is_quantized(spec) and spec.quant:
        step = float(spec.quant.scales.max())
        return _clamp(bounds[0] - step, whole), _clamp(bounds[1] + step, whole)
    return bounds if whole[0] <= bounds[0] and bounds[1] <= whole[1] else whole


def _as_an_index(plan: Plan, tensor: int) -> Range | None:
    if plan.specs[tensor].dtype not in (INT32, INT64):
        return None
    for reader in (Site(plan, index) for index in plan.graph.consumers.get(tensor, ())):
        position = INDEXING.get(reader.op)
        if position is not None and reader.node.inputs[position] == tensor and reader.input(1 - position).is_static:
            shape = reader.input(1 - position).shape.static
            return 0, (shape[reader.option("axis") or 0] if reader.op != "GATHER_ND" else max(shape)) - 1
        is_reshape = reader.op in ("RESHAPE", "SQUEEZE", "EXPAND_DIMS") and reader.node.inputs[0] == tensor
        if is_reshape and (bounds := _as_an_index(plan, reader.node.outputs[0])):
            return bounds
        if _widens(reader) and (bounds := _as_an_index(plan, reader.node.outputs[0])):
            return bounds
    return None


def _widens(site: Site) -> bool:
    return site.op == "CAST" and site.is_valid and (site.input(0).dtype, site.output.dtype) == (INT32, INT64)


def _result(site: Site, usual: bool) -> Range:
    op, tensors = site.op, [tensor for tensor in site.node.inputs if tensor != ABSENT]

    def of(position: int) -> Range:
        return range_of(site.plan, tensors[position], usual=usual)

    def either(*ranges: Range) -> Range:
        return min(low for low, _ in ranges), max(high for _, high in ranges)

    if op in _WITHIN_FIRST or op == "QUANTIZE":
        return of(0)
    if op in _MONOTONIC:
        corners = [_MONOTONIC[op](*corner) for corner in product(*map(of, range(len(tensors))))]
        return float(np.min(corners)), float(np.max(corners))
    match op:
        case "CAST" if site.output.dtype == BOOL or site.output.quant:
            return ANY
        case "CAST":
            low, high = _of_type(Spec(site.input(0).dtype)) if site.input(0).quant else of(0)
            return (low, high) if site.output.dtype.kind == "f" else (float(np.trunc(low)), float(np.trunc(high)))
        case "SPLIT" | "EMBEDDING_LOOKUP":
            return of(1)
        case "CONCATENATION" | "PACK":
            return either(*map(of, range(len(tensors))))
        case "SELECT" | "SELECT_V2":
            return either(of(1), of(2))
        case "PAD" | "PADV2":
            return either(of(0), of(2) if len(tensors) > 2 else (0, 0))
        case "DYNAMIC_UPDATE_SLICE":
            return either(of(0), of(1))
        case "FILL":
            return of(1)
        case "CUMSUM" if site.input(0).is_static and site.input(1).has_value:
            terms = site.input(0).shape.static[site.input(1).value.item()]
            return either((0, 0), (of(0)[0] * terms, of(0)[1] * terms))
        case "ONE_HOT":
            return either(of(2), of(3))
        case "ABS" | "SQUARE":
            return 0, np.float64(max(map(abs, of(0)))) ** (1 if op == "ABS" else 2)
        case "ARG_MAX" | "ARG_MIN" if site.input(0).is_static and site.input(1).has_value:
            return 0, site.input(0).shape.static[site.input(1).value.item()] - 1
        case "FLOOR_MOD" if of(1)[0] > 0:
            return 0, of(1)[1]
        case "DIV" | "FLOOR_DIV" if of(1)[0] > 0:
            corners = [a / b for a, b in product(of(0), of(1))]
            return float(np.floor(np.min(corners))), float(np.max(corners))
        case "SUM" if site.input(0).is_static and site.output.is_static and site.output.size:
            terms = (site.input(0).size or 0) // site.output.size
            return of(0)[0] * terms, of(0)[1] * terms
        case "FULLY_CONNECTED" | "CONV_2D" | "DEPTHWISE_CONV_2D" if math.isfinite(magnitude(site.plan, tensors[0])):
            return _weighted(site, tensors)
    return _FIXED.get(op, ANY)


def _weighted(site: Site, tensors: list[int]) -> Range:
    if not is_stored(site, 1):
        return ANY
    weights = np.abs(stored_value(site, 1))
    rows = np.moveaxis(weights, -1, 0) if site.op == "DEPTHWISE_CONV_2D" else weights
    gain = float(rows.reshape(len(rows), -1).sum(axis=1).max(initial=0))
    size = gain * magnitude(site.plan, tensors[0]) + sum(magnitude(site.plan, bias) for bias in tensors[2:])
    return -size, size
