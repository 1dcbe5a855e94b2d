"""Writing files so that nothing is ever half written."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import BinaryIO

from reflite.errors import UsageError

PathLike = str | os.PathLike[str]


@contextmanager
def atomic_write(path: PathLike) -> Iterator[BinaryIO]:
    """Yield a file that takes the name `path` only once the block has finished."""
    target = Path(path)
    if target.exists() and not target.is_file():
        raise UsageError(f"Cannot write {target}: it is a folder or a device. Give the name of a file.")
    draft = target.with_name(f".{target.name}.{os.getpid()}.part")
    try:
        with draft.open("wb") as file:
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
        if source is not None and Path(source).exists() and Path(output).samefile(source):
            raise UsageError(f"The output {output} is also an input, and inputs are never changed. Name another file.")
