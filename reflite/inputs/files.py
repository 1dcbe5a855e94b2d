"""Reading an input from the files that people have: NumPy, raw bytes, CSV, JSON, images and sound."""

import csv
import json
import math
import re
import zipfile
import zlib
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np

from reflite import limits
from reflite.errors import UsageError
from reflite.files import decode_text
from reflite.inputs.audio import read_wav
from reflite.inputs.hints import byte_count_hints
from reflite.inputs.images import IMAGE_SUFFIXES, read_image
from reflite.inputs.slot import Slot, Untyped
from reflite.kernels.dtypes import STRING, Array, type_name
from reflite.kernels.shape import shape_text
from reflite.model.graph import Tensor

_TEXT_SUFFIXES = (".csv", ".tsv", ".txt")
_RAW_SUFFIXES = (".bin", ".raw", ".dat")
SUFFIXES = (".npy", ".npz", ".json", *_TEXT_SUFFIXES, *_RAW_SUFFIXES, ".wav", *IMAGE_SUFFIXES)


@contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except UsageError:
        raise
    except OSError as error:
        raise UsageError(f"Cannot read {path}: {error.strerror or error}. Check the path.") from error
    except (ValueError, EOFError, RecursionError, zipfile.BadZipFile, zlib.error, csv.Error) as error:
        if "pickle" in str(error):
            raise UsageError(f"{path} is not plain NumPy data, and reflite never unpickles. Save numbers.") from error
        raise UsageError(f"{path} is not a readable {path.suffix} file ({error}). Save it again.") from error


def read_archive(path: Path) -> dict[str, Array]:
    """The arrays of an .npz file, in their stored order."""
    with _reading(path):
        with zipfile.ZipFile(path) as archive:
            limits.enforce("archive-bytes", sum(member.file_size for member in archive.infolist()), str(path))
        with np.load(path, allow_pickle=False) as arrays:
            return {name: _in_native_order(np.asarray(arrays[name])) for name in arrays.files}


def read_array(path: Path) -> Array:
    """The array of an .npy file."""
    with _reading(path):
        return _in_native_order(np.array(np.load(path, mmap_mode="r", allow_pickle=False)))


def _in_native_order(value: Array) -> Array:
    return value.astype(value.dtype.newbyteorder("="), copy=False)


def read_named(path: Path) -> dict[str, Array] | None:
    """The arrays of a file that holds several by name (.npz, or a JSON object). None for any other file."""
    if path.suffix.lower() == ".npz":
        return read_archive(path)
    if path.suffix.lower() == ".json":
        with _reading(path):
            if isinstance(content := json.loads(decode_text(path.read_bytes())), dict):
                return {name: np.array(value).view(Untyped) for name, value in content.items()}
    return None


def read_one(path: Path, slot: Slot) -> Array:
    """One input. A file that records no shape takes the input's."""
    tensor, shape, suffix = slot.tensor, slot.shape, path.suffix.lower()
    if (named := read_named(path)) is not None:
        if tensor.name not in named and len(named) != 1:
            raise UsageError(f"{path} holds {list(named)}, and none is named {tensor.name!r}. Save that one alone.")
        return named.get(tensor.name, next(iter(named.values())))
    with _reading(path):
        if suffix == ".npy":
            return np.array(np.load(path, mmap_mode="r", allow_pickle=False))
        if suffix in IMAGE_SUFFIXES:
            return read_image(path, slot)
        if suffix not in SUFFIXES:
            kinds = ", ".join(kind for kind in SUFFIXES if kind not in IMAGE_SUFFIXES)
            raise UsageError(f"{path} is not a kind of input that reflite reads. Give an image, or one of {kinds}.")
        limits.enforce("tensor-bytes", path.stat().st_size, str(path))
        data = path.read_bytes()
        if suffix == ".wav":
            return read_wav(data, path, slot)
        if suffix in _RAW_SUFFIXES:
            return _raw(data, path, tensor, shape)
        if suffix == ".json":
            values = np.array(json.loads(decode_text(data))).view(Untyped)
            return values if values.ndim == len(shape) > 1 else _shaped(values, path, tensor, shape)
        text = decode_text(data)
        cells = np.array(text.splitlines()) if tensor.dtype == STRING else _table(text, path)
        return _shaped(cells.view(Untyped), path, tensor, shape)


def has_fractions(source: object) -> bool:
    """Whether this is a text file of numbers, not all of them whole."""
    if not isinstance(source, Path) or source.suffix.lower() not in (".json", *_TEXT_SUFFIXES):
        return False
    with _reading(source):
        return bool(re.search(r"\d\.\d", decode_text(source.read_bytes())))


def _raw(data: bytes, path: Path, tensor: Tensor, shape: Sequence[int]) -> Array:
    if tensor.dtype.hasobject:
        raise UsageError(f"Input {tensor.name!r} is of type {type_name(tensor.dtype)}. Give it as text or JSON.")
    if len(data) != (expected := math.prod(shape) * tensor.dtype.itemsize):
        raise UsageError(
            f"{path} has {len(data):,} bytes, but input {tensor.name!r} ({type_name(tensor.dtype)} "
            f"{shape_text(shape)}) takes {expected:,}. {byte_count_hints(len(data), tensor.dtype, shape)} "
            "If another size is meant, give it with --shape."
        )
    return np.frombuffer(data, tensor.dtype).reshape(shape)


def _shaped(values: Array, path: Path, tensor: Tensor, shape: Sequence[int]) -> Array:
    if values.size != math.prod(shape):
        raise UsageError(
            f"{path} has {values.size:,} values ({shape_text(values.shape)}), but input {tensor.name!r} "
            f"({shape_text(shape)}) takes {math.prod(shape):,}. Drop any index or label column, or give --shape."
        )
    row_lengths = {math.prod(shape[axis:]) for axis in range(len(shape) + 1)}
    if values.ndim == 2 and values.shape[1] not in row_lengths:
        raise UsageError(
            f"{path} has rows of {values.shape[1]:,} values, which are no rows of input {tensor.name!r} "
            f"({shape_text(shape)}). Transpose the table, or write one value on each line."
        )
    return values.reshape(shape)


def _table(text: str, path: Path) -> Array:
    """Rows of numbers. Comments, blank rows, and a title or header above them are skipped."""
    lines = [(n, line) for n, line in enumerate(text.splitlines(), 1) if not _is_comment(line)]
    body = "\n".join(line for _, line in lines if re.search(r"\d", line))
    # Beside semicolons or tabs, a comma is a decimal comma.
    separator = next((mark for mark in ";\t|," if re.search(rf"[\d\"] *{re.escape(mark)}", body)), None)
    table = [(n, [cell.strip("\"' \t\xa0\x1a") for cell in _cells(line, separator)]) for n, line in lines]
    comma = _meaning_of_commas([cell for _, cells in table for cell in cells], separator, path)
    rows: list[list[float]] = []
    for number, cells in table:
        while cells and not cells[-1]:
            cells.pop()
        row = [_number(cell.replace(",", comma)) for cell in cells]
        if None not in row:
            rows += [[value for value in row if value is not None]] if row else []
        elif rows or any(value is not None for value in row):
            raise UsageError(f"Line {number} of {path} has {cells[row.index(None)]!r}, which is no number. Correct it.")
    return np.array(rows if len(set(map(len, rows))) == 1 else [value for row in rows for value in row])


def _is_comment(line: str) -> bool:
    """A spreadsheet's errors, such as #N/A, are cells."""
    return line.lstrip().startswith("#") and not re.match(r"\s*#(N/A|NUM!|DIV/0!|VALUE!|REF!|NAME\?|NULL!)", line)


def _meaning_of_commas(cells: list[str], separator: str | None, path: Path) -> str:
    """What a comma inside a number stands for: a decimal point, or nothing if it groups thousands."""
    numbers = [cell for cell in cells if re.fullmatch(r"[-+\u2212]?[\d.,]+", cell)]
    marked = [cell for cell in numbers if "," in cell]
    if not marked or not all(re.fullmatch(r"\D?[1-9]\d{0,2}(,\d{3})+(\.\d*)?", cell) for cell in marked):
        return "."
    if any("." in cell or cell.count(",") > 1 for cell in numbers):
        return ""
    if separator == ",":
        raise UsageError(f"In {path}, {marked[0]!r} may have thousands or a decimal comma. Save it without either.")
    return "."


def _cells(line: str, separator: str | None) -> list[str]:
    return next(csv.reader([line], delimiter=separator, skipinitialspace=True), []) if separator else line.split()


def _number(cell: str) -> float | None:
    written = cell.replace("\N{MINUS SIGN}", "-")
    try:
        return int(written) if re.fullmatch(r"[-+]?\d{1,18}", written) else float(written)
    except ValueError:
        return {"true": 1, "false": 0}.get(cell.lower())
