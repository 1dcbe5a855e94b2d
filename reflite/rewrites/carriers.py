"""Integers and booleans carried in another type, where their range makes that exact.

A node is put between CASTs, and those between two such nodes then cancel.
"""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from reflite.kernels.dtypes import BOOL, FLOAT32, INT32, INT64, DType
from reflite.kernels.spec import Spec
from reflite.model.build import Ref
from reflite.model.edit import Editor
from reflite.rewrites.arrange import as_output, reshaped
from reflite.rewrites.change import FINITE, Declined, Outcome
from reflite.rewrites.decompose import clamped, odd_polynomial
from reflite.rewrites.dequantize import MOVEMENT
from reflite.rewrites.integers import cast
from reflite.rewrites.library import instead, rule
from reflite.rewrites.ranges import (
    WHOLE_IN_FLOAT32,
    on_small_integers,
    range_of,
    relying_on,
    source_of_infinity,
    unless_finite,
)
from reflite.rewrites.ranks import COMPARISONS, in_full
from reflite.rewrites.stored import is_stored, stored_value
from reflite.runtime.site import Site

SELECTS = ("SELECT", "SELECT_V2")
_MOVING = (*MOVEMENT, "BROADCAST_TO", "PAD", "PADV2", "MIRROR_PAD", "DYNAMIC_UPDATE_SLICE", "FILL")
_ARITHMETIC = ("ADD", "SUB", "MUL", "MAXIMUM", "MINIMUM", "NEG", "ABS", "SUM", "REDUCE_MAX", "REDUCE_MIN", "CUMSUM")
_LOGIC = {"LOGICAL_AND": "MINIMUM", "LOGICAL_OR": "MAXIMUM", "REDUCE_ALL": "REDUCE_MIN", "REDUCE_ANY": "REDUCE_MAX"}
_DIVISIONS = ("FLOOR_DIV", "FLOOR_MOD")
_CARRIED = (*_MOVING, *_ARITHMETIC, *_DIVISIONS, *COMPARISONS, *SELECTS, "ARG_MAX", "ARG_MIN")
_DATA = {"SPLIT": (1,), "FILL": (1,), "PADV2": (0, 2), "DYNAMIC_UPDATE_SLICE": (0, 1), **dict.fromkeys(SELECTS, (1, 2))}
_ALL_ARE_DATA = ("CONCATENATION", "PACK", *_ARITHMETIC[:5], *_DIVISIONS, *COMPARISONS, "LOGICAL_AND", "LOGICAL_OR")
# Within 2e-7 of the arctangent, from 0 to 1.
_ARCTANGENT = (0.99999925, -0.33329538, 0.19943078, -0.13892024, 0.096016118, -0.055381065, 0.0215088, -0.0039601275)


def _data(site: Site) -> Sequence[int]:
    return range(len(site.inputs)) if site.op in _ALL_ARE_DATA else _DATA.get(site.op, (0,))


def _is_plain_integer(spec: Spec) -> bool:
    return spec.dtype.kind in "iub" and not (spec.quant and spec.quant.scale)


def _largest(site: Site, usual: bool) -> float:
    """Of its operands and its results. It is infinite if a result may wrap around."""
    sizes = [max(map(abs, range_of(site.plan, site.node.inputs[at], usual=usual))) for at in _data(site)]
    if site.op in COMPARISONS:  # rounding a far larger operand changes nothing
        return min(sizes) + 1
    if site.op in _ARITHMETIC:
        bounds, info = range_of(site.plan, site.node.outputs[0], usual=usual), np.iinfo(site.output.dtype)
        sizes += [math.inf] if bounds == (info.min, info.max) else map(abs, bounds)
    return max(sizes)


def _same_op_in(b: Editor, op: str, operands: Sequence[Ref | None], dtype: DType) -> list[Ref]:
    keeps_type = op in (*COMPARISONS, "ARG_MAX", "ARG_MIN")
    outputs = [Spec(b.ref(tensor).spec.dtype if keeps_type else dtype) for tensor in b.node.outputs]
    return b.ops(op, *operands, outputs=outputs, **(b.node.options if op == b.node.op or "REDUCE" in op else {}))


def _carried(site: Site, b: Editor, dtype: DType) -> list[Ref | None]:
    return [x and (cast(b, x, dtype) if at in _data(site) else x) for at, x in enumerate(b.operands())]


def _restored(b: Editor, results: Sequence[Ref]) -> list[Ref]:
    return [cast(b, y, b.ref(tensor).spec.dtype) for y, tensor in zip(results, b.node.outputs, strict=True)]


def _too_large(site: Site, largest: float, kind: str) -> Declined:
    reach = f"reach {largest:,.0f}" if largest < 2**31 else "be of any size"
    return Declined(f"its integers may {reach}, which {kind} does not hold exactly")


def _reliance(site: Site, usual: bool) -> dict[str, Any]:
    return relying_on(site.plan, [site.node.inputs[at] for at in _data(site)], usual)


@rule(*_CARRIED, static=False)
@on_small_integers
def in_int32(site: Site, usual: bool) -> Outcome:
    if site.input(_data(site)[0]).dtype != INT64:
        return None
    if (
        largest := max(_largest(site, usual), *(abs(x) for r in _reliance(site, usual)["within"].values() for x in r))
    ) >= 2**31:
        return _too_large(site, largest, "int32")

    def compute(b: Editor) -> list[Ref]:
        return _restored(b, _same_op_in(b, site.op, _carried(site, b, INT32), INT32))

    return instead(site, f"compute {site.op} in int32", compute, **_reliance(site, usual))


@rule(*_CARRIED, *_LOGIC, "LOGICAL_NOT", static=False)
@on_small_integers
def in_floats(site: Site, usual: bool) -> Outcome:
    if not _is_plain_integer(site.input(_data(site)[0])) or (site.op in _ARITHMETIC and site.output.dtype == BOOL):
        return None
    if site.op in _DIVISIONS and range_of(site.plan, site.node.inputs[1], usual=usual)[0] < 1:
        return Declined("its divisor may be zero or negative")
    if site.op == "SELECT" and site.input(0).dims != site.output.dims:
        return None
    # A GPU's division is a few last places off, so the half that `_quotient` adds must count for more than those.
    if (largest := _largest(site, usual) * (8 if site.op in _DIVISIONS else 1)) > WHOLE_IN_FLOAT32:
        return _too_large(site, largest, "float32")

    def compute(b: Editor) -> list[Ref]:
        operands = _carried(site, b, FLOAT32)
        if (y := _by_arithmetic(b, [x for x in operands if x])) is not None:
            return _restored(b, [y])
        return _restored(b, _same_op_in(b, _LOGIC.get(site.op, site.op), operands, FLOAT32))

    return instead(site, f"compute {site.op} on floats", compute, whole_up_to=largest, **_reliance(site, usual))


def _by_arithmetic(b: Editor, operands: Sequence[Ref]) -> Ref | None:
    """For whole numbers, a comparison is a clamped difference."""
    op, x, y = b.node.op, operands[0], operands[-1]
    if op in SELECTS:
        return _blended(b, cast(b, x, FLOAT32), operands[1], y)
    if op == "LOGICAL_NOT":
        return b.op("SUB", 1.0, x)
    if op in _DIVISIONS:
        quotient = b.op("FLOOR", b.op("DIV", b.op("ADD", x, 0.5), y))
        return quotient if op == "FLOOR_DIV" else b.op("SUB", x, b.op("MUL", quotient, y))
    if op not in COMPARISONS:
        return None
    difference = b.op("SUB", y, x) if op in ("LESS", "GREATER_EQUAL") else b.op("SUB", x, y)
    holds = clamped(b, b.op("ABS", difference) if op in ("EQUAL", "NOT_EQUAL") else difference, 0.0, 1.0)
    return b.op("SUB", 1.0, holds) if op in ("EQUAL", "LESS_EQUAL", "GREATER_EQUAL") else holds


def _blended(b: Editor, switch: Ref, chosen: Ref, other: Ref) -> Ref:
    return b.op("ADD", b.op("MUL", switch, chosen), b.op("MUL", b.op("SUB", 1.0, switch), other))


@rule("CAST", static=False)
@on_small_integers
def cast_through_floats(site: Site, usual: bool) -> Outcome:
    if not (_is_plain_integer(site.input(0)) and _is_plain_integer(site.output)):
        return None
    low, high = range_of(site.plan, site.node.inputs[0], usual=usual)
    if site.output.dtype == BOOL:

        def test(b: Editor) -> Ref:
            return cast(b, b.op("MINIMUM", b.op("ABS", cast(b, b.operand(0), FLOAT32)), 1.0), BOOL)

        return instead(site, "test for zero on floats", test)
    info = np.iinfo(site.output.dtype)
    if low < info.min or high > info.max or max(-low, high) > WHOLE_IN_FLOAT32:
        return _too_large(site, max(-low, high), "float32")

    def convert(b: Editor) -> Ref:
        return cast(b, cast(b, b.operand(0), FLOAT32), site.output.dtype)

    return instead(
        site, "convert integers by way of floats", convert, whole_up_to=max(-low, high), **_reliance(site, usual)
    )


@rule("CAST", static=False)
def with_one_reader(site: Site) -> Outcome:
    if (site.input(0).dtype, site.output.dtype) != (BOOL, FLOAT32) or len(site.consumers()) == 1:
        return None
    summary = "give a CAST from bool just one reader"
    return instead(site, summary, lambda b: b.op("MINIMUM", cast(b, b.operand(0), FLOAT32), 1.0))


@rule("CAST")
def cast_as_select(site: Site) -> Outcome:
    if (site.input(0).dtype, site.output.dtype) != (BOOL, FLOAT32) or is_stored(site, 0):
        return None
    summary = "write a CAST from bool as a choice between 1 and 0"
    return instead(site, summary, lambda b: b.op("SELECT_V2", b.operand(0), 1.0, 0.0, dtype=FLOAT32))


def holds(b: Editor, comparison: str, x: Ref, y: Ref | float) -> Ref:
    """1 or 0 as a float. The classic delegate wants one reader for a comparison, and one for its CAST."""
    return b.op("MINIMUM", b.op("CAST", b.op(comparison, x, y), dtype=FLOAT32), 1.0)


@rule(*COMPARISONS, static=False)
def compared_into_floats(site: Site) -> Outcome:
    if site.input(0).dtype != FLOAT32:
        return None
    summary = f"carry the result of {site.op} as a float"
    return instead(site, summary, lambda b: cast(b, holds(b, site.op, b.operand(0), b.operand(1)), BOOL))


def _switch(b: Editor) -> Ref:
    """The condition of a select as floats. SELECT lays a vector along the first axis."""
    switch, rank = cast(b, b.operand(0), FLOAT32), b.ref(b.node.outputs[0]).spec.rank
    is_vector = b.node.op == "SELECT" and switch.spec.rank == 1
    return reshaped(b, switch, [*switch.shape.static, *[1] * (rank - 1)]) if is_vector else switch


@rule(*SELECTS)
def select_in_full(site: Site) -> Outcome:
    if site.output.dtype != FLOAT32 or is_stored(site, 0):
        return None
    out = site.output.shape.static

    def select(b: Editor) -> Ref:
        switch, chosen, other = (in_full(b, x, out) for x in (_switch(b), b.operand(1), b.operand(2)))
        return as_output(b, b.op("SELECT_V2", b.op("GREATER", switch, 0.5), chosen, other, dtype=FLOAT32))

    return instead(site, f"write the operands of {site.op} out in full", select)


@rule(*SELECTS)
def select_by_arithmetic(site: Site) -> Outcome:
    is_a_cast = [spec.has_value and spec.value.ravel().tolist() for spec in site.inputs[1:]] == [[1], [0]]
    if site.output.dtype != FLOAT32 or is_a_cast:  # the blend would start with that very CAST
        return None
    if any(is_stored(site, at) and not np.isfinite(stored_value(site, at)).all() for at in (1, 2)):
        return Declined("one of its choices is NaN or infinite, which a product with 0 would not remove")
    for source in filter(None, (source_of_infinity(site.plan, tensor) for tensor in site.node.inputs[1:])):
        return Declined(f"a {source.op} may make a choice NaN or infinite, which a product with 0 would not remove")
    summary = f"write {site.op} as a blend"

    def blend(b: Editor) -> Ref:
        return as_output(b, _blended(b, _switch(b), b.operand(1), b.operand(2)))

    return instead(site, summary, blend, largest=FINITE, needs=unless_finite(site, 1, 2))


@rule("FLOOR", static=False)
def floor_by_truncation(site: Site) -> Outcome:
    """Beyond 2^23 every float is whole, and is left alone."""

    def floor(b: Editor) -> Ref:
        x = b.operand(0)
        near = clamped(b, x, -(2.0**23), 2.0**23) if reach > 2**23 else x
        cut = cast(b, cast(b, near, INT32), FLOAT32)
        below = b.op("SUB", cut, holds(b, "GREATER", cut, near)) if low < 0 else b.op("MAXIMUM", cut, 0.0)
        return b.op("ADD", below, b.op("SUB", x, near)) if near is not x else below

    low, high = range_of(site.plan, site.node.inputs[0])
    reach, within = max(-low, high), {site.node.inputs[0]: (max(low, -FINITE), min(high, FINITE))}
    return (
        instead(site, "write FLOOR with a CAST to int32", floor, within=within)
        if site.output.dtype == FLOAT32
        else None
    )


@rule("ROUND", static=False)
def round_by_floor(site: Site) -> Outcome:
    """A half goes to the even neighbour."""

    def rounded(b: Editor) -> Ref:
        below = b.op("FLOOR", b.operand(0))
        rest = b.op("SUB", b.operand(0), below)
        is_odd = b.op("SUB", below, b.op("MUL", b.op("FLOOR", b.op("MUL", below, 0.5)), 2.0))
        up = b.op("MAXIMUM", holds(b, "GREATER", rest, 0.5), b.op("MUL", holds(b, "EQUAL", rest, 0.5), is_odd))
        return b.op("ADD", below, up)

    return instead(site, "write ROUND with FLOOR", rounded, largest=FINITE) if site.output.dtype == FLOAT32 else None


@rule("FLOOR_DIV", static=False)
def floor_of_a_quotient(site: Site) -> Outcome:
    if site.output.dtype != FLOAT32:
        return None
    divisor = site.input(1)
    if not (divisor.has_value and (np.abs(np.frexp(divisor.value)[0]) == 0.5).all()):
        return Declined("its divisor is no constant power of two, so float32 may round a quotient up to a whole number")
    summary = "write FLOOR_DIV as DIV and FLOOR"
    return instead(site, summary, lambda b: b.op("FLOOR", b.op("DIV", *b.operands())), largest=FINITE)


@rule("ATAN2", static=False)
def angle_by_a_polynomial(site: Site) -> Outcome:
    """The angle within the first octant, mirrored into its own."""

    def is_negative(b: Editor, x: Ref) -> Ref:
        return holds(b, "LESS", b.op("ADD", x, b.op("DIV", 1.0, x)), 0.0)  # true of -0 too

    def mirrored(b: Editor, angle: Ref, switch: Ref, about: float) -> Ref:
        return b.op("ADD", angle, b.op("MUL", switch, b.op("SUB", 2 * about, b.op("MUL", angle, 2.0))))

    def compute(b: Editor) -> Ref:
        y, x = b.operand(0), b.operand(1)
        rise, run = b.op("ABS", y), b.op("ABS", x)
        longer = b.op("MAXIMUM", rise, run)
        slope = b.op("DIV", b.op("MINIMUM", rise, run), b.op("ADD", longer, holds(b, "EQUAL", longer, 0.0)))
        angle = mirrored(b, odd_polynomial(b, slope, _ARCTANGENT), holds(b, "GREATER", rise, run), math.pi / 4)
        return mirrored(b, mirrored(b, angle, is_negative(b, x), math.pi / 2), is_negative(b, y), 0.0)

    summary = "write ATAN2 as a polynomial"
    return instead(site, summary, compute, "reorders", largest=FINITE) if site.output.dtype == FLOAT32 else None


@rule("RIGHT_SHIFT", static=False)
def with_the_shift_clamped(site: Site) -> Outcome:
    if site.output.dtype != INT32:
        return None

    def shift(b: Editor) -> list[Ref]:
        return b.keep({1: b.op("MINIMUM", b.op("MAXIMUM", b.operand(1), 0), 31)})

    return instead(site, "clamp the shift of RIGHT_SHIFT beforehand", shift)
