"""From a file to a `Model`. The weights of a large one stay in the mapped file."""

import mmap
import os
from collections.abc import Callable
from functools import partial
from pathlib import Path, PurePath
from typing import Any

import numpy as np

from reflite import limits
from reflite.errors import ModelFileError
from reflite.files import PathLike
from reflite.kernels.spec import Quantization
from reflite.model.format import c_array, sniff
from reflite.model.format.decode import Damage, Decoder, Record
from reflite.model.format.external import EXTERNAL_TABLES, weight_files, with_external_weights
from reflite.model.format.layout import TENSOR_TYPES, defaults_of, zeroed_options
from reflite.model.format.schema import BUILTINS, OPTIONS_TABLE
from reflite.model.format.trailer import placed_at
from reflite.model.graph import (
    ABSENT,
    NO_OPTIONS,
    Buffer,
    FrozenDict,
    Model,
    Node,
    Options,
    Signature,
    Subgraph,
    Tensor,
)
from reflite.model.storage import SparseLevel, Sparsity

ModelSource = Model | PathLike | bytes | bytearray | memoryview
UNKNOWN_BUILTIN = "BUILTIN_"
"""The start of the name of an op code that is newer than reflite."""
_MEMBER_MARK = "::"
_HEAD = 512
_MAPPED_FROM = 1 << 28
"""A smaller file is copied, so that its model outlives a new export to the same path."""


def load(source: ModelSource) -> Model:
    """Read a model from a path or from bytes. A `Model` is returned as it is.

    A .task, .zip, .apk or .litertlm file opens directly. If it holds several models, name one as ARCHIVE::MEMBER.
    So does a C array in a .cc or .h file.
    """
    if isinstance(source, Model):
        return source
    if isinstance(source, bytes | bytearray | memoryview):
        return parse(memoryview(bytes(source)), "The content")
    path, member = split_member(source)
    model = parse(data := map_file(path), str(path), member, partial(_beside, path))
    if model.content is data and path.is_file():
        object.__setattr__(model, "path", str(path.resolve()))
    return model


def models_at(path: PathLike) -> list[str]:
    """The file itself, or each model in it as ARCHIVE::MEMBER."""
    from reflite.model.format.containers import is_container, models_in

    file, member = split_member(path)
    if member is not None or not is_container(bytes((data := map_file(file))[:_HEAD])):
        return [os.fspath(path)]
    return [f"{os.fspath(path)}{_MEMBER_MARK}{name}" for name in models_in(data, str(file))]


def weight_paths(source: ModelSource, model: Model) -> list[Path]:
    """The files beside `source` in which its model keeps weights."""
    if not isinstance(source, str | os.PathLike):
        return []
    return [Path(os.fspath(source)).parent / name for name in weight_files(model)]


def _beside(model: Path, name: str) -> memoryview | None:
    """A model may name only a file in or below its own folder."""
    place = PurePath(name)
    is_inside = name.isprintable() and not place.anchor and ".." not in place.parts
    return map_file(model.parent / place) if is_inside and os.path.isfile(model.parent / place) else None  # noqa: PTH113


def split_member(source: PathLike) -> tuple[Path, str | None]:
    """The file and the member in ARCHIVE::MEMBER."""
    path, separator, member = os.fspath(source).partition(_MEMBER_MARK)
    return (Path(path), member) if separator and Path(path).is_file() else (Path(source), None)


def map_file(path: Path) -> memoryview:
    if path.is_dir():
        raise ModelFileError(f"{path} is a folder, not a TFLite model. Name the .tflite file itself.")
    try:
        with path.open("rb") as file:
            if not path.is_file() or path.stat().st_size < _MAPPED_FROM:  # a pipe cannot be mapped
                return memoryview(file.read(-1 if path.is_file() else 2**31))
            return memoryview(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
    except OSError as error:
        raise ModelFileError(f"Could not open '{path}': {error.strerror}. Check the path.") from error


def parse(
    data: memoryview, name: str, member: str | None = None, weights: Callable[[str], memoryview | None] = lambda _: None
) -> Model:
    if bytes(data[4:8]) != b"TFL3" or member is not None:
        from reflite.model.format.containers import is_container, model_inside

        if is_container(bytes(data[:_HEAD])):
            data, weights = model_inside(data, name, member)
        elif c_array.is_source(bytes(data[:_HEAD])):
            data = memoryview(c_array.model_in_source(bytes(data), name, member))
        elif member is not None:
            raise ModelFileError(f"{name} is no archive, so it has no member {member!r}. Leave that part out.")
    if bytes(data[4:8]) != b"TFL3":
        raise ModelFileError(f"{name} is {sniff.describe(bytes(data[:_HEAD]))}")
    try:
        model = _Reader(data).model()
    except Damage as damage:
        state = "truncated (an incomplete download) or damaged" if damage.past_end else "damaged"
        raise ModelFileError(f"{name} is {state}: {damage}. Download or export it again.") from None
    object.__setattr__(model, "content", data)
    return with_external_weights(model, weights)


class _Reader:
    def __init__(self, data: memoryview) -> None:
        self.decoder = Decoder(data)
        self.root = self.decoder.root("Model")
        self.buffers = [self._bytes(b["data"], b["offset"], b["size"]) for b in self.root["buffers"] or ()]
        self.codes = [_code(code) for code in self.root["operator_codes"] or ()]
        self.used_buffers: set[int] = set()
        self.used_codes: set[int] = set()

    def model(self) -> Model:
        root = self.root
        subgraphs = tuple(map(self._subgraph, root["subgraphs"] or ()))
        if not subgraphs:
            raise Damage("it has no subgraph")
        metadata = tuple((entry["name"] or "", self._buffer(entry["buffer"])) for entry in root["metadata"] or ())
        legacy_metadata = tuple(map(self._buffer, root["metadata_buffer"] or ()))
        trailer = bytes(self.decoder.data[self.decoder.end :])
        return Model(
            subgraphs,
            signatures=tuple(_signature(record, subgraphs) for record in root["signature_defs"] or ()),
            metadata=metadata,
            description=root["description"] or "",
            schema_version=root["version"],
            trailer=placed_at(trailer, 0) if trailer.strip(b"\0") else b"",
            unused_codes=tuple(code for i, code in enumerate(self.codes) if i not in self.used_codes),
            legacy_metadata=legacy_metadata,
            unused_buffers=tuple(b for i, b in enumerate(self.buffers) if b and i not in self.used_buffers),
            extras=_extras("Model", root, *EXTERNAL_TABLES),
            unknown_fields=tuple(sorted(self.decoder.unknown)),
        )

    def _bytes(self, inline: memoryview | None, offset: int, size: int) -> Buffer | None:
        if offset > 1:  # 1 is the converter's placeholder
            return Buffer(self.decoder.span(offset, size), after_flatbuffer=True) if size else None
        return Buffer(inline) if inline else None

    def _buffer(self, index: int) -> Buffer | None:
        if index == 0 and not self.buffers:
            return None
        _require_within(index, len(self.buffers), "buffer")
        self.used_buffers.add(index)
        return self.buffers[index]

    def _subgraph(self, record: Record) -> Subgraph:
        tensors = tuple(map(self._tensor, record["tensors"] or ()))
        nodes = tuple(map(self._node, record["operators"] or ()))
        inputs, outputs = record["inputs"] or (), record["outputs"] or ()
        optional = (index for node in nodes for index in (*node.inputs, *node.intermediates) if index != ABSENT)
        for index in (*inputs, *outputs, *optional, *(index for node in nodes for index in node.outputs)):
            _require_within(index, len(tensors), "tensor")
        return Subgraph(tensors, nodes, inputs, outputs, record["name"] or "", record["debug_metadata_index"])

    def _tensor(self, record: Record) -> Tensor:
        name, shape = record["name"] or "", record["shape"] or ()
        if not isinstance(record["type"], np.dtype):
            if record["type"] < 0 or record["type"] > 2 * len(TENSOR_TYPES):
                raise Damage(f"tensor {name!r} has type number {record['type']}, which no release defines")
            raise ModelFileError(
                f"Tensor {name!r} has type number {record['type']}, which reflite does not know. The file seems to be "
                "from a newer converter than this reflite, and than any release that it knows. Update both."
            )
        limits.enforce("rank", len(shape), f"Tensor {name!r}")
        if shape and min(shape) < 0:
            raise Damage(f"tensor {name!r} has the negative shape {list(shape)}")
        variants = record["variant_tensors"]
        return Tensor(
            name,
            record["type"],
            shape,
            self._buffer(record["buffer"]),
            signature=record["shape_signature"] or None,
            has_rank=record["has_rank"],
            is_variable=record["is_variable"],
            sparsity=record["sparsity"] and _sparsity(record["sparsity"]),
            variant_types=tuple(map(FrozenDict, variants)) if variants else None,
            external_buffer=record["external_buffer"],
            **(_quantization(record["quantization"]) if record["quantization"] else {}),
        )

    def _node(self, record: Record) -> Node:
        _require_within(record["opcode_index"], len(self.codes), "op code")
        self.used_codes.add(record["opcode_index"])
        code = self.codes[record["opcode_index"]]
        member: tuple[str | None, Record] = record["builtin_options"] or record["builtin_options_2"] or (None, {})
        table, stored = member
        if record["builtin_options"] and record["builtin_options_2"]:
            self.decoder.unknown.add("two options tables on one node")
        own = table == (None if code.is_custom else OPTIONS_TABLE.get(code.op))
        options: Record = stored if own else zeroed_options("" if code.is_custom else code.op)
        return Node(
            code.op,
            record["inputs"] or (),
            record["outputs"] or (),
            FrozenDict(options) if options else NO_OPTIONS,
            code.version,
            code.is_custom,
            self._bytes(
                record["custom_options"], record["large_custom_options_offset"], record["large_custom_options_size"]
            ),
            record["intermediates"] or (),
            None if own else (table, FrozenDict(stored)),
            _extras("Operator", record, "custom_options_format", "mutating_variable_inputs", "debug_metadata_index"),
        )


def _require_within(index: int, count: int, what: str) -> None:
    if not 0 <= index < count:
        raise Damage(f"it refers to {what} {index}, but has {count}")


def _extras(table: str, record: Record, *names: str) -> Options:
    kept = {name: record[name] for name in names if record[name] not in (defaults_of(table)[name], (), [])}
    return FrozenDict(kept) if kept else NO_OPTIONS


def _code(record: Record) -> Node:
    # Old files fill only the one-byte field, and new ones put 127 there for the codes that do not fit.
    number = max(record["deprecated_builtin_code"], record["builtin_code"])
    name = BUILTINS[number] if 0 <= number < len(BUILTINS) else f"{UNKNOWN_BUILTIN}{number}"
    is_custom = name == "CUSTOM"
    return Node(record["custom_code"] or "" if is_custom else name, (), (), NO_OPTIONS, record["version"], is_custom)


def _quantization(record: Record) -> dict[str, Any]:
    scales, zero_points, low, high = (
        np.zeros(0) if record[name] is None else record[name] for name in ("scale", "zero_point", "min", "max")
    )
    axis, details = record["quantized_dimension"], record["details"]
    return {
        "quant": Quantization(scales, zero_points, axis) if scales.size or zero_points.size or axis else None,
        "calibration": (tuple(low.tolist()), tuple(high.tolist())) if low.size or high.size else None,
        "quant_details": details and (details[0], FrozenDict(details[1])),
    }


def _sparsity(record: Record) -> Sparsity:
    def numbers(member: tuple[str, Record] | None) -> tuple[int, ...] | None:
        return None if member is None or member[1]["values"] is None else tuple(member[1]["values"].tolist())

    levels = tuple(
        SparseLevel(d["format"], d["dense_size"], numbers(d["array_segments"]), numbers(d["array_indices"]))
        for d in record["dim_metadata"] or ()
    )
    return Sparsity(record["traversal_order"] or (), record["block_map"] or (), levels)


def _signature(record: Record, subgraphs: tuple[Subgraph, ...]) -> Signature:
    number = record["subgraph_index"]
    _require_within(number, len(subgraphs), "subgraph")
    inputs, outputs = (
        tuple((entry["name"] or "", entry["tensor_index"]) for entry in record[side] or ())
        for side in ("inputs", "outputs")
    )
    for _, index in (*inputs, *outputs):
        _require_within(index, len(subgraphs[number].tensors), "tensor")
    return Signature(record["signature_key"] or "", number, inputs, outputs, record["deprecated_tag"])
