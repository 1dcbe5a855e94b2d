"""How a constant's values lie in its buffer: plain, bit-packed, as strings, or sparse."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

import numpy as np

from reflite.errors import ModelFileError
from reflite.kernels.dtypes import INT2, INT4, OPAQUE, STRING, UINT4, Array, DType, type_name

_BITS = {INT4: 4, UINT4: 4, INT2: 2}


@dataclass(frozen=True, slots=True)
class SparseLevel:
    """One level of a sparse tensor's tree: dense, or compressed like the rows of a CSR matrix."""

    format: str
    dense_size: int = 0
    segments: tuple[int, ...] | None = None
    indices: tuple[int, ...] | None = None


@dataclass(frozen=True, slots=True)
class Sparsity:
    traversal_order: tuple[int, ...]
    block_map: tuple[int, ...]
    levels: tuple[SparseLevel, ...]


def stored_bytes(dtype: DType, count: int) -> int:
    return -(-count * _BITS.get(dtype, 8 * dtype.itemsize) // 8)


def unpack(data: memoryview, dtype: DType, shape: Sequence[int], sparsity: Sparsity | None = None) -> Array:
    """The array in a buffer. Plain types are views of it."""
    if sparsity is not None:
        coordinates = _sparse_coordinates(sparsity, shape)
        dense = np.zeros(shape, dtype)
        dense[coordinates] = unpack(data, dtype, coordinates[0].shape)
        return dense
    count = math.prod(shape)
    if dtype == STRING:
        return _unpack_strings(data, count).reshape(shape)
    if dtype in OPAQUE:
        raise ModelFileError(f"a {type_name(dtype)} tensor cannot be a constant")
    if len(data) < stored_bytes(dtype, count):
        raise ModelFileError(f"its buffer has {len(data):,} bytes, but its shape needs {stored_bytes(dtype, count):,}")
    if dtype not in _BITS:
        return np.frombuffer(data, dtype, count).reshape(shape)
    bits = _BITS[dtype]
    fields = np.frombuffer(data, np.uint8)[:, None] >> np.arange(0, 8, bits, dtype=np.uint8)  # low bits first
    return (fields.ravel()[:count] & np.uint8(2**bits - 1)).view(dtype).reshape(shape)


def pack(array: Array) -> bytes:
    if array.dtype == STRING:
        texts = array.ravel().tolist()
        ends = np.cumsum([4 * (len(texts) + 2), *map(len, texts)])
        return np.array([len(texts), *ends], "<i4").tobytes() + b"".join(texts)
    if array.dtype not in _BITS:
        return array.tobytes()
    bits = _BITS[array.dtype]
    fields = array.astype(np.int8).ravel().view(np.uint8) & np.uint8(2**bits - 1)
    fields = np.pad(fields, (0, -fields.size % (8 // bits))).reshape(-1, 8 // bits)
    return bytes((fields << np.arange(0, 8, bits, dtype=np.uint8)).sum(axis=1, dtype=np.uint8))


def _unpack_strings(data: memoryview, count: int) -> Array:
    """A count, count + 1 offsets, then the text."""
    header = np.frombuffer(data, "<i4", min(count + 2, len(data) // 4)).tolist()
    if len(header) < count + 2 or header[0] != count or not all(0 <= end <= len(data) for end in header[1:]):
        raise ModelFileError(f"its buffer does not hold the {count} strings of its shape")
    return np.array([bytes(data[start:end]) for start, end in pairwise(header[1:])], object)


def _sparse_coordinates(sparsity: Sparsity, shape: Sequence[int]) -> tuple[Array, ...]:
    """Where each stored value belongs in the dense tensor."""
    order, rank = sparsity.traversal_order, len(shape)
    if (
        rank == 0
        or sorted(order) != list(range(rank + len(sparsity.block_map)))
        or len(sparsity.levels) != len(order)
        or not set(sparsity.block_map) <= set(range(rank))
    ):
        raise ModelFileError(f"its sparse traversal order {list(order)} does not fit its rank {rank}")
    paths: Array = np.zeros((1, 0), np.int64)
    for level in sparsity.levels:
        counts, indices = _children(level, len(paths), math.prod(shape))
        paths = np.column_stack([np.repeat(paths, counts, axis=0), indices])
    coordinates = [paths[:, order.index(axis)] for axis in range(rank)]
    for block, axis in enumerate(sparsity.block_map, rank):
        inner = order.index(block)
        coordinates[axis] = coordinates[axis] * sparsity.levels[inner].dense_size + paths[:, inner]
    if any(((along < 0) | (along >= size)).any() for along, size in zip(coordinates, shape, strict=True)):
        raise ModelFileError("its sparse indices fall outside its shape")
    return tuple(coordinates)


def _children(level: SparseLevel, parents: int, most: int) -> tuple[Array, Array]:
    """How many children each parent has at this level, and their indices."""
    if level.format == "DENSE":
        if not 0 <= parents * level.dense_size <= most:
            raise ModelFileError(f"its sparse level of size {level.dense_size} does not fit its shape")
        return np.full(parents, level.dense_size), np.tile(np.arange(level.dense_size), parents)
    counts, indices = np.diff(np.array(level.segments or (), np.int64)), np.array(level.indices or (), np.int64)
    if len(counts) != parents or (counts < 0).any() or counts.sum() != len(indices):
        raise ModelFileError("its sparse segments do not match its sparse indices")
    return counts, indices
