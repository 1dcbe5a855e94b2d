"""The one family of exceptions. Every message gives the value, the cause and, where there is one, the remedy."""

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any


class RefliteError(Exception):
    """Base of everything that reflite raises on purpose."""

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy is made without `__init__`, whose arguments are not kept."""
        return type(self).__new__, (type(self), *self.args), vars(self)


class UsageError(RefliteError, ValueError):
    """The job cannot be done as asked: a bad argument, a bad input or a missing extra."""


class ModelFileError(RefliteError, ValueError):
    """The file is not a usable model, or a model cannot be written without loss."""


class StateError(RefliteError, RuntimeError):
    """The interpreter was asked for something that its present state does not allow."""


class LimitError(RefliteError):
    """The job is past one of the stated limits."""


class OpError(RefliteError):
    """An op refuses its operands. The runtime adds the node, which an op does not know.

    `mismatch` holds the two numbers that the official kernel prints as "(a != b)", in its order, so that a
    user's log can be matched to this failure.
    """

    def __init__(self, message: str, mismatch: tuple[int, int] | None = None) -> None:
        super().__init__(message)
        self.mismatch = mismatch


class UnknownOpError(OpError):
    """There is no kernel for this op, or the file does not hold its meaning."""


def printable(text: str) -> str:
    """Spell out control characters, so that a name cannot move the cursor or forge a line."""
    return text if text.isprintable() else "".join(c if c.isprintable() else ascii(c)[1:-1] for c in text)


def suggestion(wanted: str, names: Iterable[str]) -> str:
    """A sentence with a space before it, or nothing."""
    known = list(dict.fromkeys(names))
    close = [name for name in known if wanted in name][:3] or get_close_matches(wanted, known[:5000])
    return f" Did you mean {' or '.join(map(repr, close))}?" if close else ""


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
