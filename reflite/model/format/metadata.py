"""What the TFLITE_METADATA buffer says of the main subgraph's inputs and outputs."""

import io
import struct
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

import numpy as np
from flatbuffers import Builder
from flatbuffers.table import Table

from reflite import limits
from reflite.files import decode_text
from reflite.model.graph import Buffer, Model

# Field numbers and union tags of the metadata schema.
_SUBGRAPHS, _INPUTS, _OUTPUTS = 3, 2, 3
_CONTENT, _PROCESS_UNITS, _FILES = 3, 4, 6
_NORMALIZATION, _IMAGE, _AUDIO = 1, 2, 4
_NAME, _RGB = 0, 1
_FILE_TYPE, _AXIS_LABELS, _VALUE_LABELS = 2, 2, 3


@dataclass(frozen=True)
class Stated:
    """One input or output."""

    mean: tuple[float, ...] = ()
    deviation: tuple[float, ...] = ()
    sample_rate: int = 0
    labels: str = ""
    """The name of a file in the model's archive."""
    labels_values: bool = False
    """The labels name its values, as with a detector's classes, and not the places on its last axis."""


def stated_inputs(model: Model) -> dict[int, Stated]:
    """By position. Empty if the metadata is missing, damaged, or about another number of tensors."""
    return _stated(model, _INPUTS, len(model.main.inputs))


def stated_outputs(model: Model) -> dict[int, Stated]:
    return _stated(model, _OUTPUTS, len(model.main.outputs))


def has_metadata(model: Model) -> bool:
    return bool(dict(model.metadata).get("TFLITE_METADATA"))


def with_normalization(model: Model, mean: Sequence[float], deviation: Sequence[float]) -> Model:
    """With new metadata, which says that its one input is an RGB image of this range."""
    b = Builder()
    numbers = [b.CreateNumpyVector(np.array(each, np.float32)) for each in (mean, deviation)]
    unit = _written(b, {1: _written(b, dict(enumerate(numbers)))}, tag=_NORMALIZATION)
    content = _written(b, {1: _written(b, {}, tag=_RGB)}, tag=_IMAGE)
    # MediaPipe crashes on a tensor without a name.
    image = _written(b, {_NAME: b.CreateString("image"), _CONTENT: content, _PROCESS_UNITS: _vector(b, [unit])})
    outputs = [_written(b, {_NAME: b.CreateString(model.main.tensors[index].name)}) for index in model.main.outputs]
    graph = _written(b, {_INPUTS: _vector(b, [image]), _OUTPUTS: _vector(b, outputs)})
    b.Finish(_written(b, {_SUBGRAPHS: _vector(b, [graph])}), b"M001")
    others = (entry for entry in model.metadata if entry[0] != "TFLITE_METADATA")
    return replace(model, metadata=(*others, ("TFLITE_METADATA", Buffer(memoryview(bytes(b.Output()))))))


def _written(b: Builder, offsets: Mapping[int, int], tag: int = 0) -> int:
    """A table. `tag` is the byte in its first field."""
    b.StartObject(max(offsets, default=0) + 1)
    b.PrependUint8Slot(0, tag, 0)
    for field, offset in offsets.items():
        b.PrependUOffsetTRelativeSlot(field, offset, 0)
    return int(b.EndObject())


def _vector(b: Builder, tables: Sequence[int]) -> int:
    b.StartVector(4, len(tables), 4)
    for offset in reversed(tables):
        b.PrependUOffsetTRelative(offset)
    return int(b.EndVector())


def labels_in(model: Model, name: str) -> list[str]:
    try:
        with zipfile.ZipFile(io.BytesIO(model.trailer)) as archive:
            limits.enforce("log-bytes", archive.getinfo(name).file_size, f"The label file {name!r}")
            return [line.strip() for line in decode_text(archive.read(name)).splitlines()]
    except (zipfile.BadZipFile, KeyError, zlib.error, NotImplementedError):
        return []


def _stated(model: Model, side: int, count: int) -> dict[int, Stated]:
    if not (buffer := dict(model.metadata).get("TFLITE_METADATA")):
        return {}
    try:
        root = Table(data := bytes(buffer.data), struct.unpack_from("<I", data)[0])
        tensors = list(_tables(next(_tables(root, _SUBGRAPHS)), side))
        return dict(enumerate(map(_tensor, tensors))) if len(tensors) == count else {}
    except (struct.error, TypeError, ValueError, StopIteration):  # the runtime never reads it, so the model is sound
        return {}


def _tensor(tensor: Table) -> Stated:
    mean = deviation = tuple[float, ...]()
    for unit in _tables(tensor, _PROCESS_UNITS):
        if options := _member(unit, _NORMALIZATION):
            mean, deviation = _floats(options, 0), _floats(options, 1)
    audio = _member(content, _AUDIO) if (content := _table(tensor, _CONTENT)) else None
    files = [(_number(file, _FILE_TYPE, "b"), file) for file in _tables(tensor, _FILES) if _at(file, 0)]
    named = [(kind, file.String(file.Pos + _at(file, 0))) for kind, file in files]
    kind, name = next((pair for pair in named if pair[0] in (_AXIS_LABELS, _VALUE_LABELS)), (0, b""))
    if not mean or len(mean) != len(deviation) or not all(deviation):
        mean = deviation = ()
    return Stated(mean, deviation, _number(audio, 0, "I") if audio else 0, name.decode(), kind == _VALUE_LABELS)


def _at(table: Table, field: int) -> int:
    return int(table.Offset(4 + 2 * field))


def _number(table: Table, field: int, form: str) -> int:
    return struct.unpack_from(f"<{form}", table.Bytes, table.Pos + at)[0] if (at := _at(table, field)) else 0


def _floats(table: Table, field: int) -> tuple[float, ...]:
    at = _at(table, field)
    return struct.unpack_from(f"<{table.VectorLen(at)}f", table.Bytes, table.Vector(at)) if at else ()


def _table(table: Table, field: int) -> Table | None:
    return Table(table.Bytes, table.Indirect(table.Pos + at)) if (at := _at(table, field)) else None


def _member(holder: Table, tag: int) -> Table | None:
    """Of a union that is a table's first field."""
    return _table(holder, 1) if _number(holder, 0, "B") == tag else None


def _tables(table: Table, field: int) -> Iterator[Table]:
    for position in range(table.VectorLen(at) if (at := _at(table, field)) else 0):
        yield Table(table.Bytes, table.Indirect(table.Vector(at) + 4 * position))
