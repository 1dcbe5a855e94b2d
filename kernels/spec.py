"""What is known about a tensor before it is computed."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from reflite.kernels.dtypes import Array, DType, type_name
from reflite.kernels.shape import Dim, Shape, Undetermined, shape_text

_MOST_UNKNOWN_ENTRIES = 1024
"""A damaged file can claim billions."""


@dataclass(frozen=True, slots=True, eq=False)
class Quantization:
    """real = scale * (stored - zero_point), with one pair for the tensor, for each channel, or for each block."""

    scales: Array
    zero_points: Array
    axis: int = 0
    block_size: int = 0
    """Above 0, each run of this many values along the last axis has its own scale."""
    axes: tuple[int, ...] = ()
    """The axes that the scales span, where there are several."""
    block_shape: tuple[int, ...] = ()
    """The extent of a block on every axis, where blocks are not plain runs."""

    @classmethod
    def of(cls, scale: ArrayLike, zero_point: ArrayLike = 0, axis: int = 0) -> "Quantization":
        scales = np.asarray(scale, np.float32).ravel()
        return cls(scales, np.broadcast_to(np.asarray(zero_point, np.int64), scales.shape), axis)

    @property
    def per_channel(self) -> bool:
        return self.scales.size > 1

    @property
    def scale(self) -> float:
        return float(self.scales.flat[0])

    @property
    def zero_point(self) -> int:
        return int(self.zero_points.flat[0]) if self.zero_points.size else 0

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Quantization)
            and (self.axis, self.block_size, self.axes) == (other.axis, other.block_size, other.axes)
            and self.block_shape == other.block_shape
            and self.scales.tobytes() == other.scales.tobytes()
            and np.array_equal(self.zero_points, other.zero_points)
        )

    def __str__(self) -> str:
        if self.per_channel:
            return f"{self.scales.size} scales on axis {self.axis}"
        return f"scale {self.scale:.6g}, zero point {self.zero_point}"


@dataclass(frozen=True, slots=True, eq=False, repr=False)
class Spec:
    """A tensor's type and quantization, and as much of its shape and value as is known."""

    dtype: DType
    dims: Shape | None = None
    """None where even the rank is unknown. Ops read `shape`."""
    quant: Quantization | None = None
    source: Array | Callable[[], Array] | None = None
    """The value, or a way to load it. Ops read `value`."""
    entries: tuple[Dim, ...] | None = None
    """A partly known integer value, flattened: SHAPE of a tensor with an open dimension gives one."""
    constant: bool = field(default=False, kw_only=True)
    """Stored in the file. Some official kernels take another path for such operands."""
    variable: bool = field(default=False, kw_only=True)
    sparse: bool = field(default=False, kw_only=True)
    """Stored sparse in the file. Its value is dense all the same."""

    @classmethod
    def of(cls, array: Array, quant: Quantization | None = None) -> "Spec":
        return cls(array.dtype, Shape(array.shape), quant, array)

    @property
    def shape(self) -> Shape:
        if self.dims is None:
            raise Undetermined
        return self.dims

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def size(self) -> Dim:
        return self.shape.size

    @property
    def is_static(self) -> bool:
        return self.dims is not None and None not in self.dims

    @property
    def has_value(self) -> bool:
        return self.source is not None

    @property
    def value(self) -> Array:
        """The value. Asking for one that only a run can give postpones the op; check `has_value` to do better."""
        if self.source is None:
            raise Undetermined
        return self.source() if callable(self.source) else self.source

    def ints(self) -> tuple[Dim, ...]:
        """The flattened value of an integer operand, with None for each entry that is not known yet."""
        if self.source is not None:
            return tuple(self.value.ravel().tolist())
        if self.entries is not None:
            return self.entries
        if self.size is None or self.size > _MOST_UNKNOWN_ENTRIES:
            raise Undetermined
        return (None,) * self.size

    def like(self, shape: Iterable[Dim] | None, dtype: DType | None = None) -> "Spec":
        """A computed tensor of this type and quantization, with another shape (None: unknown rank)."""
        if dtype is None or dtype == self.dtype:
            return Spec(self.dtype, None if shape is None else Shape(shape), self.quant)
        return Spec(dtype, None if shape is None else Shape(shape))

    def __repr__(self) -> str:
        return f"{type_name(self.dtype)} {shape_text(self.dims)}"
