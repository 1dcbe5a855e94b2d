"""Reading text as people save it, and writing files so that nothing is ever half written."""

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO
from uuid import uuid4

from reflite.errors import UsageError

PathLike = str | os.PathLike[str]
MODEL_SUFFIXES = (".tflite", ".lite", ".task", ".litertlm", ".apk", ".aab", ".ipa")
_ENCODINGS = ["utf_8", "utf_16", "utf_32", "cp1252"]


@contextmanager
def atomic_write(path: PathLike, like: PathLike | None = None) -> Iterator[BinaryIO]:
    """Yield a file that takes the name `path` only once the block has finished.

    It has the permissions of the file that it replaces, or else of the one that it is `like`.
    """
    target = Path(path)
    if target.exists() and not target.is_file():
        raise UsageError(f"Cannot write {target}: it is a folder or a device. Give the name of a file.")
    draft = target.with_name(f".{target.name}.{uuid4().hex}.part")
    try:
        with draft.open("xb") as file:
            if source := next((each for each in (target, like) if each and Path(each).is_file()), None):
                draft.chmod(Path(source).stat().st_mode & 0o666)
            yield file
        draft.replace(target)
    except OSError as error:
        raise UsageError(f"Cannot write {target}: {error.strerror}. Choose another place or make room.") from error
    finally:
        if draft.exists():
            draft.unlink()


def write_text(path: PathLike, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode("utf-8", "replace"))


def refuse_to_overwrite(output: PathLike | None, *sources: PathLike | None) -> None:
    """Keep an output from landing on one of the user's own files."""
    if output is None or not Path(output).exists():
        return
    for source in sources:
        path = Path(os.fspath(source or "").partition("::")[0])  # a model may be named as ARCHIVE::MEMBER
        if path.is_file() and Path(output).samefile(path):
            raise UsageError(f"The output {output} is also an input, and inputs are never changed. Name another file.")


def refuse_to_replace_model(output: PathLike) -> None:
    """In `--junit *.tflite`, the shell hands the first model to the flag, and it is then no input of the command."""
    if Path(output).suffix.lower() in (*MODEL_SUFFIXES, ".zip", ".onnx"):
        raise UsageError(f"{output} is the name of a model, and would be overwritten. Give the flag a file of its own.")


def model_files_in(folder: Path, above: frozenset[Path] = frozenset()) -> Iterator[Path]:
    """In order, without hidden ones. Links are followed. A broken one, or a locked folder, is listed as it is."""
    if folder.resolve() in above:
        return
    try:
        entries = sorted(entry for entry in folder.iterdir() if not entry.name.startswith("."))
    except OSError:
        yield folder
        return
    for entry in entries:
        if entry.is_dir():
            yield from model_files_in(entry, above | {folder.resolve()})
        elif entry.suffix.lower() in MODEL_SUFFIXES or (not entry.exists() and not entry.suffix):
            yield entry


def paths_in(given: object) -> list[PathLike]:
    """The files that an argument names, alone or in lists and mappings."""
    if isinstance(given, str | os.PathLike):
        return [given]
    parts = given.values() if isinstance(given, Mapping) else given if isinstance(given, list | tuple) else ()
    return [path for part in parts for path in paths_in(part)]


def decode_text(data: bytes) -> str:
    """Text in UTF-8, UTF-16, UTF-32 or a Windows code page, with or without a byte order mark, and any line ends."""
    from charset_normalizer import from_bytes

    text = str(from_bytes(data, cp_isolation=_ENCODINGS, threshold=1).best() or data.decode("utf-8", "replace"))
    # UTF-16 without a byte order mark reads as its ASCII characters, with a NUL beside each.
    return text.replace("\0", "").replace("\ufeff", "").replace("\r\n", "\n").replace("\r", "\n")
