"""Work on weights that is done once, at the first run, and kept within a memory budget."""

import operator
from collections.abc import Callable
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from reflite import limits

T = TypeVar("T")


class packed(Generic[T]):
    """Decorate a function of arrays, to remember its result for as long as it gets the very same arrays.

    Arrays never change, so identity is enough: constant weights are packed once, and weights that are computed
    or edited are packed again. Once the budget is spent, newcomers are not kept. Evicting instead would make
    every layer of a large model miss on every run.
    """

    __slots__ = ("_arguments", "_bytes", "_function", "_result")
    held_bytes: ClassVar[int] = 0

    def __init__(self, function: Callable[..., T]) -> None:
        self._function = function
        self._arguments: tuple[Any, ...] = ()
        self._result: tuple[T] | None = None
        self._bytes = 0

    def __call__(self, *arguments: Any) -> T:
        if self._result is not None and all(map(operator.is_, arguments, self._arguments)):
            return self._result[0]
        self._forget()
        result = self._function(*arguments)
        size = 0 if _is_view(result, arguments) else _bytes_in(result)
        if packed.held_bytes + size <= limits.current("packed-bytes"):
            self._arguments, self._result, self._bytes = arguments, (result,), size
            packed.held_bytes += size
        return result

    @property
    def kept(self) -> T | None:
        """The result that it remembers, if any."""
        return None if self._result is None else self._result[0]

    def _forget(self) -> None:
        type(self).held_bytes -= self._bytes
        self._arguments, self._result, self._bytes = (), None, 0

    __del__ = _forget


def _is_view(result: object, arguments: tuple[Any, ...]) -> bool:
    """Such as transposed weights, which cost no memory."""
    return isinstance(result, np.ndarray) and any(
        isinstance(argument, np.ndarray) and np.may_share_memory(result, argument) for argument in arguments
    )


def _bytes_in(result: object) -> int:
    if isinstance(result, tuple | list):
        return sum(map(_bytes_in, result))
    return getattr(result, "nbytes", 0)
