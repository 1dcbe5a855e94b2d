"""Running small ops during shape inference, so that shape arithmetic gives known shapes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from reflite.kernels.contract import Op, Prepared
from reflite.kernels.dtypes import Array
from reflite.kernels.spec import Spec

_MOST_ELEMENTS = 256


def with_folded_values(op: Op, inputs: Sequence[Spec | None], prepared: Prepared) -> Sequence[Spec]:
    """The outputs' specs, with their values where the inputs' values settle them."""
    present = [spec for spec in inputs if spec is not None]
    partial = [spec for spec in present if not spec.has_value]
    if any(spec.entries is None for spec in partial) and not (op.moves_data and op.variadic):
        return prepared.outputs
    if not op.pure or prepared.updates or not all(map(_is_small, [*present, *prepared.outputs])):
        return prepared.outputs
    if not partial:
        values = _run(op, inputs, prepared, 0)
        return [replace(spec, source=value) for spec, value in zip(prepared.outputs, values, strict=True)]
    data = present if op.variadic else present[:1]
    if not op.moves_data or any(spec not in data or spec.dtype.kind != "i" or spec.quant for spec in partial):
        return prepared.outputs
    # An entry that stays the same when the unknowns change does not depend on them.
    trials = zip(prepared.outputs, _run(op, inputs, prepared, 0), _run(op, inputs, prepared, 1), strict=True)
    return [_with_common_entries(*trial) for trial in trials]


def as_arrays(result: Any) -> list[Array]:
    """What a `run` returned, as a list."""
    return [np.asarray(value) for value in result] if isinstance(result, list | tuple) else [np.asarray(result)]


def _is_small(spec: Spec) -> bool:
    return spec.is_static and (spec.size or 0) <= _MOST_ELEMENTS


def _run(op: Op, inputs: Sequence[Spec | None], prepared: Prepared, stand_in: int) -> list[Array]:
    def value(spec: Spec) -> Array:
        if spec.has_value:
            return spec.value
        return np.array([stand_in if n is None else n for n in spec.ints()], spec.dtype).reshape(spec.shape.static)

    arrays = [None if spec is None else value(spec) for spec in inputs]
    with np.errstate(all="ignore"):
        return as_arrays(prepared.run(*arrays, *[None] * (op.arity - len(arrays))))


def _with_common_entries(spec: Spec, one: Array, other: Array) -> Spec:
    if np.array_equal(one, other):
        return replace(spec, source=one)
    if spec.dtype.kind != "i":
        return spec
    pairs = zip(one.ravel().tolist(), other.ravel().tolist(), strict=True)
    return replace(spec, entries=tuple(a if a == b else None for a, b in pairs))
