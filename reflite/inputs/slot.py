"""What the reader of a file needs to know of the input that it fills."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from reflite.model.format.metadata import Stated
from reflite.model.graph import Tensor


class Untyped(np.ndarray[Any, Any]):
    """Numbers that were read from text, which does not say their type."""


@dataclass(frozen=True)
class Slot:
    tensor: Tensor
    size: tuple[int, ...] | None
    """The shape that the user insists on."""
    normalize: str | None
    stated: Stated
    notes: dict[str, None]
    text_is_real: Callable[[], bool]
    """Whether other samples show that the user writes real values, and not stored ones."""

    @property
    def shape(self) -> tuple[int, ...]:
        return self.tensor.shape if self.size is None else self.size

    def note(self, what: str) -> None:
        """Say what was done to a value. The words name no file, so that many samples make one note."""
        self.notes[f"For input {self.tensor.name!r}, {what}."] = None
