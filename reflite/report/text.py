"""Plain text for an 80-column terminal."""

import os
import shlex
import subprocess
import textwrap
from collections.abc import Iterable, Sequence

from reflite.errors import counted as counted
from reflite.errors import printable as printable

WIDTH = 80


def wrapped(text: str, indent: str = "", hanging: str | None = None) -> str:
    """A paragraph. It keeps the text's own indentation, and never breaks a path or a flag."""
    indent += text[: len(text) - len(text.lstrip(" "))]
    return textwrap.fill(
        printable(text.strip(" ")),
        WIDTH,
        initial_indent=indent,
        subsequent_indent=indent if hanging is None else hanging,
        break_long_words=False,
        break_on_hyphens=False,
    )


def shortened(text: str, most: int) -> str:
    """Converters put the telling part of a name at its end."""
    text = printable(text)
    return text if len(text) <= most else "..." + text[len(text) - max(most - 3, 1) :]


def table(rows: Iterable[Sequence[object]], indent: str = "", elastic: int | None = None) -> str:
    """Left-aligned columns. The `elastic` column is shortened so that the rows fit."""
    cells = [[printable(str(cell)) for cell in row] for row in rows]
    widths = [max(len(row[i]) for row in cells if i < len(row)) for i in range(max(map(len, cells), default=0))]
    if elastic is not None and cells:
        spare = WIDTH - len(indent) - sum(widths) - 2 * (len(widths) - 1)
        widths[elastic] = min(widths[elastic], max(widths[elastic] + spare, 10))
    lines = ("  ".join(shortened(c, w).ljust(w) for c, w in zip(row, widths, strict=False)) for row in cells)
    return "\n".join((indent + line).rstrip() for line in lines)


def markdown_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    lines = (header, ["---"] * len(header), *rows)
    return "\n".join("| " + " | ".join(cell.replace("|", "\\|") for cell in line) + " |" for line in lines)


def command_line(words: Sequence[str]) -> str:
    """Quoted for the user's shell."""
    return printable(subprocess.list2cmdline(words) if os.name == "nt" else shlex.join(words))


def as_argument(path: str) -> str:
    """A name that starts with a dash would be taken for an option."""
    return f".{os.sep}{path}" if path.startswith("-") else path
