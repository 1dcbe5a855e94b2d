"""Models inside other files: zip archives (.task, .zip, .apk and the like) and .litertlm files."""

import copy
import io
import mmap
import posixpath
import re
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import BinaryIO, NamedTuple

from reflite import limits
from reflite.errors import ModelFileError, printable
from reflite.model.format.decode import Damage, Decoder

Content = Callable[[], memoryview]
Weights = Callable[[str], memoryview | None]
"""From the name of a file of weights to its bytes, if it can be found."""


class Member(NamedTuple):
    content: Content
    weights: Weights
    is_model: bool = True
    """False if only its name says so: it is encrypted or empty, or Git LFS left a pointer in its place."""


Members = dict[str, Member]
_LITERTLM = b"LITERTLM"
_ZIP = re.compile(rb"\0{0,64}PK\x03\x04")
"""MediaPipe's bundler aligns each entry, the first one too, with zeros before it."""
_HEAD = 68
_LITERTLM_HEADER_START, _LITERTLM_MODEL_SECTION, _LITERTLM_WEIGHTS_SECTION = 32, 3, 7
_DEEPEST = 4
"""A .task in a .task in an .apk in an .xapk."""
_MOST_LISTED = 20
_ZIP_HEADER, _ZIP_ALIGNMENT, _PADDING_FIELD = 30, 64, 0xD935


def is_container(head: bytes) -> bool:
    return not _is_model(head) and (head.startswith(_LITERTLM) or _ZIP.match(head) is not None)


def models_in(data: memoryview, name: str) -> list[str]:
    with _reading(data, name):
        return list(_members(data, name, _DEEPEST))


def model_inside(data: memoryview, name: str, member: str | None) -> tuple[memoryview, Weights]:
    """The only model, or the one whose name is or ends with `member`. It stays mapped unless it is compressed."""
    with _reading(data, name) as kind:
        members, chosen = _choices(data, name, member)
        if len(chosen) == 1:
            return members[chosen[0]].content(), members[chosen[0]].weights
    if not members:
        raise ModelFileError(
            f"{name} is {kind} with no TFLite model in it. If it is a Keras or PyTorch file, convert it."
        )
    choices = "".join(f"\n  {printable(f'{name}::{path}')}" for path in list(members)[:_MOST_LISTED])
    problem = f"{len(chosen)} models" + (f" named {member!r}" if member else "")
    raise ModelFileError(f"{name} is {kind} with {problem}. Choose one by giving its name after ::{choices}")


def is_zip(data: memoryview) -> bool:
    head = bytes(data[:_HEAD])
    return is_container(head) and not head.startswith(_LITERTLM)


def write_with_model_replaced(
    file: BinaryIO, data: memoryview, name: str, member: str | None, content: bytes | memoryview
) -> None:
    """A copy of a zip archive, with other content for the model that `model_inside` picks."""
    with _reading(data, name):
        _, (path,) = _choices(data, name, member)
    _copy_zip(file, data, name, path, content)


def _copy_zip(file: BinaryIO, data: memoryview, name: str, path: str, content: bytes | memoryview) -> None:
    if not is_zip(data):
        raise ModelFileError(f"The model lies in a .litertlm file inside {name}. Write it alone, as a .tflite file.")
    source = zipfile.ZipFile(_Seekable(data))
    with zipfile.ZipFile(file, "w") as archive:
        archive.comment = source.comment
        for entry in source.infolist():
            with _reading(data, name):
                stored: bytes | memoryview = _zip_content(data, source, entry, name)
            if entry.filename == path:
                stored = content
            elif not entry.is_dir() and path.startswith(f"{entry.filename}/"):
                inner = io.BytesIO()
                _copy_zip(inner, memoryview(stored), name, path.removeprefix(f"{entry.filename}/"), content)
                stored = inner.getvalue()
            archive.writestr(_aligned(entry, file.tell()), stored)


def _aligned(entry: zipfile.ZipInfo, position: int) -> zipfile.ZipInfo:
    """MediaPipe maps a stored member where it lies. An extra field pads its header, as Android's zipalign does."""
    aligned = copy.copy(entry)
    padding = -(position + _ZIP_HEADER + len(entry.filename.encode()) + 4) % _ZIP_ALIGNMENT
    aligned.extra = struct.pack("<HH", _PADDING_FIELD, padding) + bytes(padding)
    return aligned


def _choices(data: memoryview, name: str, member: str | None) -> tuple[Members, list[str]]:
    """All its models, and the paths of those that `member` may mean."""
    every = _members(data, name, _DEEPEST)
    members = {path: each for path, each in every.items() if each.is_model or path == member} or every
    return members, [member] if member in members else [path for path in members if path.endswith(member or "")]


@contextmanager
def _reading(data: memoryview, name: str) -> Iterator[str]:
    kind = "a .litertlm container" if bytes(data[:8]) == _LITERTLM else "a zip archive"
    try:
        yield kind
    except (Damage, zipfile.BadZipFile, zlib.error, struct.error, EOFError, RuntimeError, UnicodeError) as error:
        raise ModelFileError(
            f"{name} is {kind} that is truncated, damaged or locked ({error}). Get it again."
        ) from None
    except OSError as error:
        raise ModelFileError(f"Cannot unpack {name}: {error.strerror or error}. Unpack the model by hand.") from None


def _is_model(head: bytes) -> bool:
    return head[4:8] == b"TFL3"


def _members(data: memoryview, name: str, depth: int) -> Members:
    return dict(_litertlm_members(data) if bytes(data[:8]) == _LITERTLM else _zip_members(data, name, depth))


def _litertlm_members(data: memoryview) -> Iterator[tuple[str, Member]]:
    """A model and its section of weights share a `model_type`."""
    (header_end,) = struct.unpack_from("<Q", data, _LITERTLM_HEADER_START - 8)
    header = Decoder(data[_LITERTLM_HEADER_START:header_end]).root("LiteRtLmHeader")
    sections = []
    for section in (header["sections"] or {}).get("objects") or ():
        items = {item["key"]: item["value"][1].get("value") for item in section["items"] or () if item["value"]}
        begin, end = section["begin_offset"], section["end_offset"]
        content = partial(Decoder(data).span, begin, end - begin)
        sections.append((section["data_type"], items.get("model_type") or "model", content))
    weights = {role: content for kind, role, content in sections if kind == _LITERTLM_WEIGHTS_SECTION}

    def section_of(role: str, file: str) -> memoryview | None:
        with _reading(data, "The file"):
            return weights[role]() if role in weights else None

    for number, (kind, role, content) in enumerate(sections):
        if kind == _LITERTLM_MODEL_SECTION:
            yield f"{number}/{role}", Member(content, partial(section_of, role))


def _zip_members(data: memoryview, name: str, depth: int) -> Iterator[tuple[str, Member]]:
    archive = zipfile.ZipFile(_Seekable(data))
    unpacked = 0

    def beside(model: str, file: str) -> memoryview | None:
        entry = archive.NameToInfo.get(posixpath.join(posixpath.dirname(model), file))
        with _reading(data, name):
            return None if entry is None else _zip_content(data, archive, entry, name)

    for entry in archive.infolist():
        with archive.open(entry) as file:
            head = file.read(_HEAD)
        content = partial(_zip_content, data, archive, entry, name)
        if _is_model(head):
            yield entry.filename, Member(content, partial(beside, entry.filename))
        elif entry.filename.endswith(".tflite") and not posixpath.basename(entry.filename).startswith("."):
            yield entry.filename, Member(content, partial(beside, entry.filename), is_model=False)
        elif depth > 1 and entry.filename.endswith((".task", ".litertlm", ".apk")) and is_container(head):
            unpacked += entry.file_size * (entry.compress_type != zipfile.ZIP_STORED)
            limits.enforce("archive-bytes", unpacked, name)
            inner = _members(content(), name, depth - 1)
            yield from ((f"{entry.filename}/{path}", member) for path, member in inner.items())


def _zip_content(data: memoryview, archive: zipfile.ZipFile, entry: zipfile.ZipInfo, name: str) -> memoryview:
    if not entry.file_size:  # an empty file cannot be mapped
        return data[:0]
    if entry.compress_type == zipfile.ZIP_STORED:
        start = entry.header_offset + _ZIP_HEADER + sum(struct.unpack_from("<HH", data, entry.header_offset + 26))
        return Decoder(data).span(start, entry.file_size)
    limits.enforce("archive-bytes", entry.file_size, f"{entry.filename!r} in {name}")
    with archive.open(entry) as packed, tempfile.TemporaryFile() as spill:
        shutil.copyfileobj(packed, spill)
        spill.flush()
        return memoryview(mmap.mmap(spill.fileno(), 0, access=mmap.ACCESS_READ))


class _Seekable(io.RawIOBase):
    """A view as a file. `io.BytesIO` would copy it."""

    def __init__(self, data: memoryview) -> None:
        self._data = data
        self._position = 0

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, len(self._data))[whence], 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        chunk = bytes(self._data[self._position : None if size < 0 else self._position + size])
        self._position += len(chunk)
        return chunk
