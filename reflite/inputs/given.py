"""Matching what a user gives to the inputs of a model's main subgraph."""

import os
import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

from reflite import limits
from reflite.errors import UsageError
from reflite.inputs.convert import converted
from reflite.inputs.files import has_fractions, read_named, read_one
from reflite.inputs.hints import shape_hint
from reflite.inputs.images import IMAGE_SUFFIXES
from reflite.inputs.slot import Slot
from reflite.kernels.dtypes import Array
from reflite.kernels.shape import shape_text
from reflite.model.format.metadata import Stated
from reflite.model.graph import Model, Tensor

Given = Any
"""An array or a file, a sequence of them in input order, or a mapping from input names (or positions) to them."""
GivenShapes = Mapping[Any, Sequence[int]] | None
_MOST_LISTED = 12


@dataclass
class Reader:
    """Turns what is given into arrays, by input position."""

    model: Model
    normalize: str | None = None
    stated: Mapping[int, Stated] = field(default_factory=dict)
    """What the metadata says of each input."""
    sizes: dict[int, tuple[int, ...]] = field(default_factory=dict)
    """The shapes that the user insists on."""
    notes: dict[str, None] = field(default_factory=dict)
    """What was done to a value on the way, each once."""
    samples: Sequence[Any] = ()
    image_files: dict[int, tuple[Path, Slot]] = field(default_factory=dict)
    """The inputs that were given as images, apart from the samples."""

    @cached_property
    def _has_fractions(self) -> bool:
        return any(map(has_fractions, self.samples))

    @cached_property
    def tensors(self) -> list[Tensor]:
        return [self.model.main.tensors[index] for index in self.model.main.inputs]

    @cached_property
    def names(self) -> dict[str, int]:
        return input_names(self.model)

    def position(self, key: str | int) -> int:
        if key in self.names:
            return self.names[str(key)]
        if (match := re.fullmatch(r"(?:arr_)?(\d{1,9})", str(key))) and int(match[1]) < len(self.tensors):
            return int(match[1])
        listed = ", ".join(f"{i}: {tensor.name!r}" for i, tensor in enumerate(self.tensors[:_MOST_LISTED]))
        more = ", ..." if len(self.tensors) > _MOST_LISTED else ""
        raise UsageError(f"The model has no input {key!r}. Give a name or a position from: {listed or 'none'}{more}.")

    def resize(self, shapes: GivenShapes) -> None:
        if shapes and not isinstance(shapes, Mapping):
            raise UsageError(f"shapes is {shapes!r}. Give a dict by name or position, such as {{0: (1, 224, 224, 3)}}.")
        self.sizes |= {self.position(key): _checked_shape(shape) for key, shape in (shapes or {}).items()}

    def read(self, inputs: Given, taken: Collection[int] = (), is_sample: bool = False) -> dict[int, Array]:
        """Values without a name fill the positions that are not `taken`."""
        return {at: self._value(at, source, is_sample) for at, source in self._placed(inputs, taken).items()}

    def _placed(self, inputs: Given, taken: Collection[int]) -> dict[int, Any]:
        placed: dict[int, Any] = {}
        loose: list[Any] = []
        for source in inputs if isinstance(inputs, list | tuple) else [] if inputs is None else [inputs]:
            named = read_named(Path(source)) if isinstance(source, str | os.PathLike) else None
            if named is not None and len(named) == len(self.tensors) == 1:
                loose += named.values()
            elif named is not None or isinstance(source, Mapping):
                for key, value in (source if named is None else named).items():
                    if (position := self.position(key)) in placed:
                        raise UsageError(f"Input {self.tensors[position].name!r} is given twice. Drop one of them.")
                    placed[position] = value
            else:
                loose.append(source)
        free = [position for position in range(len(self.tensors)) if position not in placed and position not in taken]
        if len(loose) > len(free):
            count = len(self.tensors) - len(free) + len(loose)
            raise UsageError(f"{count} inputs were given, but the model has {len(self.tensors)}.")
        return placed | dict(zip(free, loose, strict=False))

    def _value(self, position: int, source: Any, is_sample: bool) -> Array:
        tensor, size = self.tensors[position], self.sizes.get(position)
        slot = Slot(
            tensor, size, self.normalize, self.stated.get(position, Stated()), self.notes, lambda: self._has_fractions
        )
        if isinstance(source, str | os.PathLike):
            if not is_sample and Path(source).suffix.lower() in IMAGE_SUFFIXES:
                self.image_files[position] = Path(source), replace(slot, text_is_real=bool)
            source = read_one(Path(source), slot)
        value = converted(source, slot, floats_are_real=is_sample)
        if size is not None and size != value.shape:
            raise UsageError(
                f"Input {tensor.name!r} is given the shape {shape_text(size)} and a value of shape "
                f"{shape_text(value.shape)}. Drop one of them."
            )
        hint = shape_hint(value.shape, tensor.shape)
        if hint and size is None and not tensor.open_shape.admits(value.shape):
            raise UsageError(
                f"Input {tensor.name!r} is {tensor.open_shape}, but its value is {shape_text(value.shape)}. "
                f"{hint} To resize the model all the same, give that shape with --shape too."
            )
        return value


def input_names(model: Model, subgraph: int = 0) -> dict[str, int]:
    """Positions by signature name and by tensor name."""
    graph = model.subgraphs[subgraph]
    positions = {index: position for position, index in reversed(list(enumerate(graph.inputs)))}
    published = [pair for signature in model.signatures_of(subgraph) for pair in signature.inputs]
    named = [*published, *((graph.tensors[index].name, index) for index in graph.inputs)]
    return {name: positions[index] for name, index in named if index in positions}


def _checked_shape(shape: Sequence[int]) -> tuple[int, ...]:
    if min(shape, default=0) < 0:
        raise UsageError(f"The shape {list(shape)} has a negative size. Give every dimension its actual size.")
    limits.enforce("rank", len(shape), "The given shape")
    return tuple(map(int, shape))
