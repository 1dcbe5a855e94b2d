"""From a `Model` to a file, without loss."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from reflite.errors import ModelFileError
from reflite.files import PathLike, atomic_write
from reflite.model.format.decode import Record
from reflite.model.format.encode import encode
from reflite.model.format.external import self_contained
from reflite.model.format.read import UNKNOWN_BUILTIN
from reflite.model.format.schema import BUILTINS, OPTIONS_TABLE, UNIONS
from reflite.model.format.trailer import placed_at
from reflite.model.graph import Buffer, Model, Node, Signature, Subgraph, Tensor
from reflite.model.storage import Sparsity

_NUMBERS = {name: number for number, name in enumerate(BUILTINS)}
_SECOND_UNION = frozenset(UNIONS["BuiltinOptions2"].split())
_ALIGNMENT = 64
_NO_BYTES = Buffer(memoryview(b""))
_FLATBUFFER_CAPACITY = 2**31 - (1 << 24)


def save(model: Model, path: PathLike) -> None:
    """Write a model to a file, atomically."""
    chunks = _whole(model)
    with atomic_write(path) as file:
        file.writelines(chunks)


def to_bytes(model: Model) -> bytes:
    """A model as the content of a .tflite file."""
    return b"".join(_whole(model))


def content_of(model: Model) -> bytes | memoryview:
    """To hand to a runtime or to measure: the bytes that it was read from, if it has not been edited."""
    return model.content or b"".join(_Writer(model).chunks())


def has_appended_bytecode(model: Model) -> bool:
    """LiteRT's NPU compiler puts that after the flatbuffer, and each DISPATCH_OP holds its offset in the file."""
    options = (node.custom_options for *_, node in model.all_nodes() if node.op == "DISPATCH_OP")
    return bool(model.trailer) and any(each and b"bytecode_offset" in bytes(each.data) for each in options)


def _whole(model: Model) -> Iterable[bytes | memoryview]:
    if not has_appended_bytecode(model):
        return _Writer(model).chunks()
    if model.content is None:
        raise ModelFileError(
            "The model has NPU bytecode at fixed places in its file, which an edit would move. "
            "Change the model that it was compiled from, and compile that again."
        )
    return [model.content]


class _Writer:
    def __init__(self, model: Model) -> None:
        if model.unknown_fields:
            raise ModelFileError(
                f"The model holds {', '.join(model.unknown_fields)}, which this reflite does not know and would lose. "
                "Upgrade reflite to rewrite it."
            )
        self.model = self_contained(model)
        self.buffers: list[Record] = [{}]
        self.buffer_numbers: dict[int, int] = {}
        self.codes: dict[tuple[str, int, bool], int] = {}
        self.appended: list[tuple[Record, str, memoryview]] = []
        """Data that follows the flatbuffer, with the record and field that must point to it."""

    def chunks(self) -> Iterator[bytes | memoryview]:
        root = self._root()
        if (inline := sum(len(buffer.get("data", b"")) for buffer in self.buffers)) > _FLATBUFFER_CAPACITY:
            raise ModelFileError(f"{inline:,} bytes of weights do not fit in a flatbuffer. Store them after it.")
        flatbuffer = encode("Model", root, b"TFL3")
        position = len(flatbuffer)
        tail: list[bytes | memoryview] = []
        for record, field, data in self.appended:
            padding = -position % _ALIGNMENT
            record[field] = position + padding
            position += padding + len(data)
            tail += [bytes(padding), data]
        # Offsets have a fixed width, so filling them in leaves the flatbuffer's size alone.
        yield encode("Model", root, b"TFL3") if tail else flatbuffer
        yield from tail
        yield placed_at(self.model.trailer, position)

    def _root(self) -> Record:
        model = self.model
        root = {
            "version": model.schema_version,
            "subgraphs": [self._subgraph(subgraph) for subgraph in model.subgraphs],
            "description": model.description or None,
            "metadata": [{"name": name, "buffer": self._buffer(buffer)} for name, buffer in model.metadata] or None,
            "metadata_buffer": [self._buffer(buffer) for buffer in model.legacy_metadata] or None,
            "signature_defs": [_signature(signature) for signature in model.signatures] or None,
            **model.extras,
        }
        for buffer in model.unused_buffers:
            self._buffer(buffer)
        codes = [*self.codes, *((code.op, code.version, code.is_custom) for code in model.unused_codes)]
        return {**root, "operator_codes": [_code(*code) for code in codes], "buffers": self.buffers}

    def _buffer(self, buffer: Buffer | None) -> int:
        if buffer is None:
            return 0
        if id(buffer) not in self.buffer_numbers:
            self.buffer_numbers[id(buffer)] = len(self.buffers)
            self.buffers.append(self._store(buffer, {}, "data", "offset", "size"))
        return self.buffer_numbers[id(buffer)]

    def _store(self, buffer: Buffer, record: Record, inline: str, offset: str, size: str) -> Record:
        if buffer.after_flatbuffer:
            record.update({offset: 1, size: len(buffer.data)})
            self.appended.append((record, offset, buffer.data))
        else:
            record[inline] = buffer.data
        return record

    def _subgraph(self, subgraph: Subgraph) -> Record:
        computed = {*subgraph.inputs, *(index for node in subgraph.nodes for index in node.outputs)}
        tensors = (each if index in computed else _stored_if_empty(each) for index, each in enumerate(subgraph.tensors))
        return {
            "tensors": list(map(self._tensor, tensors)),
            "inputs": subgraph.inputs,
            "outputs": subgraph.outputs,
            "operators": [self._node(node) for node in subgraph.nodes],
            "name": subgraph.name or None,
            "debug_metadata_index": subgraph.debug_metadata_index,
        }

    def _tensor(self, tensor: Tensor) -> Record:
        return {
            "shape": tensor.shape,
            "type": tensor.dtype,
            "buffer": self._buffer(tensor.buffer),
            "name": tensor.name or None,
            "quantization": _quantization(tensor) or None,
            "is_variable": tensor.is_variable,
            "sparsity": tensor.sparsity and _sparsity(tensor.sparsity),
            "shape_signature": tensor.signature,
            "has_rank": tensor.has_rank,
            "variant_tensors": tensor.variant_types,
            "external_buffer": tensor.external_buffer,
        }

    def _node(self, node: Node) -> Record:
        own_table = None if node.is_custom else OPTIONS_TABLE.get(node.op)
        table, options = node.stored_options or (own_table, node.options)
        if table is None and options:
            raise ModelFileError(f"{node.op} has no options, so {min(options)!r} cannot be stored.")
        record = {
            "opcode_index": self.codes.setdefault((node.op, node.version, node.is_custom), len(self.codes)),
            "inputs": node.inputs,
            "outputs": node.outputs,
            "builtin_options_2" if table in _SECOND_UNION else "builtin_options": table and (table, options),
            "intermediates": node.intermediates or None,
            **node.extras,
        }
        if node.custom_options is None:
            return record
        large = "large_custom_options"
        return self._store(node.custom_options, record, "custom_options", f"{large}_offset", f"{large}_size")


def _stored_if_empty(tensor: Tensor) -> Tensor:
    """An empty shape or list of axes is constant to the runtime only with a data vector, as converters write it."""
    is_empty_list = 0 in tensor.shape and tensor.dtype.name in ("int32", "int64") and not tensor.is_constant
    return replace(tensor, buffer=_NO_BYTES) if is_empty_list else tensor


def _code(op: str, version: int, is_custom: bool) -> Record:
    name = "CUSTOM" if is_custom else op
    number = _NUMBERS[name] if name in _NUMBERS else int(name.removeprefix(UNKNOWN_BUILTIN))
    return {
        "deprecated_builtin_code": min(number, _NUMBERS["PLACEHOLDER_FOR_GREATER_OP_CODES"]),
        "builtin_code": number,
        "custom_code": op if is_custom else None,
        "version": version,
    }


def _quantization(tensor: Tensor) -> Record:
    record: dict[str, Any] = {"details": tensor.quant_details} if tensor.quant_details else {}
    if quant := tensor.quant:
        record.update(scale=quant.scales, zero_point=quant.zero_points, quantized_dimension=quant.axis)
    if tensor.calibration:
        record["min"], record["max"] = tensor.calibration
    return record


def _sparsity(sparsity: Sparsity) -> Record:
    def vector(numbers: tuple[int, ...] | None) -> tuple[str, Record] | None:
        if numbers is None:
            return None
        top = max(numbers, default=0) if min(numbers, default=0) >= 0 else 1 << 16
        if top < 1 << 8:
            return "Uint8Vector", {"values": bytes(numbers)}
        return "Uint16Vector" if top < 1 << 16 else "Int32Vector", {"values": numbers}

    levels = [
        {
            "format": level.format,
            "dense_size": level.dense_size,
            "array_segments": vector(level.segments),
            "array_indices": vector(level.indices),
        }
        for level in sparsity.levels
    ]
    block_map = sparsity.block_map or None
    return {"traversal_order": sparsity.traversal_order, "block_map": block_map, "dim_metadata": levels}


def _signature(signature: Signature) -> Record:
    return {
        "inputs": [{"name": name, "tensor_index": index} for name, index in signature.inputs],
        "outputs": [{"name": name, "tensor_index": index} for name, index in signature.outputs],
        "signature_key": signature.key,
        "deprecated_tag": signature.deprecated_tag,
        "subgraph_index": signature.subgraph,
    }
