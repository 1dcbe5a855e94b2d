"""Shapes whose dimensions may be unknown, and arithmetic on such dimensions."""

import math
from collections.abc import Iterable, Sequence
from typing import cast

from reflite.errors import OpError

Dim = int | None


class Undetermined(Exception):
    """An op needs a shape or a value that only a run can give. The runtime prepares it again then."""


class Shape(tuple[Dim, ...]):
    """A tuple of dimensions, with None for one that is unknown."""

    __slots__ = ()

    @property
    def is_static(self) -> bool:
        return None not in self

    @property
    def static(self) -> tuple[int, ...]:
        """The dimensions as plain integers. Asking too early postpones the op."""
        if None in self:
            raise Undetermined
        return cast("tuple[int, ...]", tuple(self))

    @property
    def size(self) -> Dim:
        return multiply_dims(self)

    def replace(self, axis: int, dim: Dim) -> "Shape":
        axis %= len(self)
        return Shape((*self[:axis], dim, *self[axis + 1 :]))

    def admits(self, actual: Sequence[Dim]) -> bool:
        """Whether the two can be the same shape."""
        return len(self) == len(actual) and all(dims_agree(a, b) for a, b in zip(self, actual, strict=True))

    def __str__(self) -> str:
        return shape_text(self)


def shape_text(shape: Sequence[Dim] | None) -> str:
    if shape is None:
        return "unknown"
    return "x".join("?" if dim is None else str(dim) for dim in shape) or "scalar"


def dims_agree(a: Dim, b: Dim) -> bool:
    return a is None or b is None or a == b


def sum_dims(dims: Iterable[Dim]) -> Dim:
    terms = list(dims)
    return None if None in terms else sum(cast("list[int]", terms))


def multiply_dims(dims: Iterable[Dim]) -> Dim:
    factors = list(dims)
    if 0 in factors:
        return 0
    return None if None in factors else math.prod(cast("list[int]", factors))


def first_known(dims: Iterable[Dim]) -> Dim:
    return next((dim for dim in dims if dim is not None), None)


def broadcast_shapes(*shapes: Sequence[Dim]) -> Shape:
    rank = max(map(len, shapes))
    result: list[Dim] = []
    for dims in zip(*((1,) * (rank - len(shape)) + tuple(shape) for shape in shapes), strict=True):
        stretched = {dim for dim in dims if dim not in (1, None)}
        if len(stretched) > 1:
            raise OpError(f"shapes {' and '.join(map(shape_text, shapes))} cannot be broadcast together")
        result.append(stretched.pop() if stretched else None if None in dims else 1)
    return Shape(result)
