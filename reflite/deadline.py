"""The time that a job may take. Long loops ask here, so a job stops soon after its time is up."""

import math
import time
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

from reflite.errors import RefliteError, UsageError


class OutOfTime(RefliteError):
    """What is left undone is unknown."""

    @property
    def remedy(self) -> str:
        return "Let it run to its end." if current().is_interrupted else "Allow more with --seconds."


@dataclass
class Deadline:
    end: float = math.inf
    """By the wall clock, so that it holds in other processes too."""
    is_interrupted: bool = False

    @property
    def remaining(self) -> float:
        return self.end - time.time()

    def interrupt(self) -> None:
        self.end, self.is_interrupted = 0.0, True


_current: ContextVar[Deadline | None] = ContextVar("deadline", default=None)


def current() -> Deadline:
    return _current.get() or Deadline()


def check_time() -> None:
    deadline = _current.get()
    if deadline and deadline.remaining <= 0:
        raise OutOfTime("it was interrupted" if deadline.is_interrupted else "the time ran out")


@contextmanager
def until(deadline: Deadline) -> Iterator[Deadline]:
    token = _current.set(deadline)
    try:
        yield deadline
    finally:
        _current.reset(token)


@contextmanager
def within(seconds: float | None) -> Iterator[Deadline]:
    """Without `seconds`, any deadline that is in force stays so."""
    if seconds is not None and not seconds > 0:
        raise UsageError(f"--seconds is {seconds}. Give a number above 0.")
    with until(current() if seconds is None else Deadline(min(time.time() + seconds, current().end))) as deadline:
        yield deadline
