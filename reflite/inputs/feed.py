"""The inputs of each call of each signature: given, read from samples, or generated."""

import os
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from reflite.errors import UsageError
from reflite.inputs.generate import Generator, random_value
from reflite.inputs.given import Given, GivenShapes, Reader, input_names
from reflite.inputs.images import Photo, read_photo
from reflite.inputs.noise import is_random_bytes
from reflite.inputs.samples import Samples, listed
from reflite.inputs.slot import Slot
from reflite.kernels.dtypes import Array
from reflite.kernels.shape import Shape
from reflite.model.entries import Entry, entries
from reflite.model.format.metadata import stated_inputs
from reflite.model.graph import Model, Tensor
from reflite.model.nesting import keeps_state

__all__ = ["Call", "Feed", "Given", "GivenShapes", "Samples", "feed_for", "feeds_for", "random_value"]
CALLS_WITH_STATE = 4
Adapter = Callable[[int, Array], Array]
"""From an input's position and value, to the value that a model with another interface takes."""


class Call(NamedTuple):
    name: str
    """The sample's file, or else "call 1" and so on."""
    arrays: list[Array]


@dataclass(frozen=True)
class _Stream:
    """Samples, which are read one at a time for the first signature."""

    sources: tuple[Any, ...]
    reader: Reader
    fixed: Mapping[int, Array]
    """What --input gives for every sample."""
    adapt: Adapter | None = None

    @cached_property
    def first(self) -> dict[int, Array]:
        return self.read(0)

    def name(self, number: int) -> str:
        source = self.sources[number]
        return str(Path(source)) if isinstance(source, str | os.PathLike) else f"sample {number}"

    def read(self, number: int) -> dict[int, Array]:
        try:
            values = self.reader.read(self.sources[number], self.fixed, is_sample=True)
            if twice := values.keys() & self.fixed.keys():
                raise UsageError(f"Input {self.reader.tensors[min(twice)].name!r} is given with --input too.")
        except UsageError as error:
            raise UsageError(f"In {self.name(number)}: {error}") from None
        return {at: self.adapt(at, value) for at, value in values.items()} if self.adapt else values


@dataclass(frozen=True)
class Feed:
    """The inputs of one signature, as far as the user has settled them."""

    model: Model
    """The view in which this signature is the main subgraph."""
    shapes: tuple[tuple[int, ...], ...]
    given: Mapping[int, Array]
    """For the first call."""
    sized: frozenset[int]
    """Positions whose shape the user gave, directly or with a value."""
    entry: Entry = field(default_factory=lambda: Entry("", 0))
    remarks: dict[str, None] = field(default_factory=dict, compare=False)
    stream: _Stream | None = None
    links: Mapping[int, int] = field(default_factory=dict)
    """For each position that the samples feed, its position in the stream."""
    names: Mapping[str, int] | None = None
    """The inputs' positions, if they are known already. Finding them in a view takes a pass over all signatures."""
    normalize: str | None = None
    """The range of pixels that the user named."""
    image_files: Mapping[int, tuple[Path, Slot]] = field(default_factory=dict, compare=False)

    @property
    def photos(self) -> dict[int, Photo]:
        """The inputs that were given as images, read again."""
        return {position: read_photo(*source) for position, source in self.image_files.items()}

    @property
    def tensors(self) -> list[Tensor]:
        return [self.model.main.tensors[index] for index in self.model.main.inputs]

    @property
    def is_random(self) -> bool:
        return len(self.given) < len(self.shapes)

    @cached_property
    def is_given_noise(self) -> bool:
        return not self.is_random and all(any(map(is_random_bytes, call.arrays)) for call in self.calls())

    @property
    def is_real_data(self) -> bool:
        """Only such inputs can be expected to fit a calibration."""
        return not self.is_random and not self.is_given_noise

    @property
    def is_resized(self) -> bool:
        return any(shape != tensor.shape for shape, tensor in zip(self.shapes, self.tensors, strict=True))

    @property
    def open_shapes(self) -> list[Shape]:
        """With None for the open dimensions that the user has not settled."""
        return [Shape(self.shapes[i]) if i in self.sized else t.open_shape for i, t in enumerate(self.tensors)]

    @property
    def keeps_state(self) -> bool:
        return keeps_state(self.model)

    @property
    def notes(self) -> list[str]:
        """What was done to the given values, or left out of them. Reading samples may add to it."""
        return list(self.remarks)

    def arrays(self, seed: int = 0) -> list[Array]:
        """The inputs of the first call."""
        return next(self.calls(seed)).arrays

    def call_count(self, at_least: int = 1) -> int:
        if self.stream:
            return len(self.stream.sources)
        return max(at_least, CALLS_WITH_STATE) if self.keeps_state else at_least if self.is_random else 1

    def calls(self, seed: int = 0, at_least: int = 1) -> Iterator[Call]:
        """The inputs of consecutive calls: one for each sample, or else `at_least` generated ones.

        A model with state gets several in any case, and one without gets one if all of its inputs are given.
        """
        rng = np.random.default_rng(abs(seed))
        for number in range(self.call_count(at_least)):
            given = self._sample(self.stream, number) if self.stream and number else self.given
            arrays = [
                given[i] if i in given else self._generator.value(i, shape, rng, number)
                for i, shape in enumerate(self.shapes)
            ]
            yield Call(self.stream.name(number) if self.stream else f"call {number + 1}", arrays)

    def from_sample(self, number: int) -> "Feed":
        """The feed of one sample alone."""
        assert self.stream
        given = self._sample(self.stream, number)
        shapes = tuple(given[i].shape if i in given else shape for i, shape in enumerate(self.shapes))
        return replace(self, shapes=shapes, given=given, stream=None, links={})

    def adapted(self, model: Model, adapt: Adapter, adapt_samples: Adapter) -> "Feed":
        """For a model with another interface. The samples are those of the first signature."""
        given = {position: adapt(position, value) for position, value in self.given.items()}
        return replace(self, model=model, given=given, stream=self.stream and replace(self.stream, adapt=adapt_samples))

    @cached_property
    def _generator(self) -> Generator:
        return Generator(
            self.model, self.names or input_names(self.model), {} if self.entry.subgraph else stated_inputs(self.model)
        )

    def _sample(self, stream: _Stream, number: int) -> dict[int, Array]:
        values = stream.read(number)
        if values.keys() != stream.first.keys():
            raise UsageError(f"{stream.name(number)} holds other inputs than {stream.name(0)}. Give each the same.")
        return {**self.given, **{position: values[source] for position, source in self.links.items()}}


def feeds_for(
    model: Model,
    inputs: Given = None,
    shapes: GivenShapes = None,
    normalize: str | None = None,
    *,
    signature: str | None = None,
    samples: Samples = None,
) -> list[Feed]:
    """One for each signature, or for the named one. What is given feeds the first, and the others where it fits.

    Feeds that are given as `inputs` are returned as they are.
    """
    if ready := _ready(inputs):
        return ready
    first = feed_for(model, inputs, shapes, normalize, signature=signature, samples=samples)
    names = input_names(first.model)
    later = [_following(first, names, entry, model) for entry in entries(model, signature)[1:]]
    if short := next((feed for feed in later if first.given and feed.is_random), None):
        note = f"What was given feeds the first signature. Another, such as {short.entry.name}, takes only what fits it"
        first.remarks[f"{note} in name and shape. --signature chooses the one to feed."] = None
    return [first, *later]


def feed_for(
    model: Model,
    inputs: Given = None,
    shapes: GivenShapes = None,
    normalize: str | None = None,
    *,
    signature: str | None = None,
    samples: Samples = None,
) -> Feed:
    """For the first signature, or the named one. A value of another shape resizes its input."""
    if ready := _ready(inputs):
        return ready[0]
    entry = entries(model, signature)[0]
    sources, notes = listed(samples)
    stated = {} if entry.subgraph else stated_inputs(model)
    reader = Reader(entry.view(model), normalize, stated, notes=dict.fromkeys(notes), samples=sources)
    reader.resize(shapes)
    given = reader.read(inputs)
    stream = _Stream(sources, reader, given) if sources else None
    sampled = stream.first if stream else {}
    sizes = reader.sizes | {position: value.shape for position, value in (given | sampled).items()}
    settled = tuple(sizes.get(position, tensor.shape) for position, tensor in enumerate(reader.tensors))
    links = {position: position for position in sampled}
    return Feed(
        reader.model,
        settled,
        given | sampled,
        frozenset(sizes),
        entry,
        reader.notes,
        stream,
        links,
        normalize=normalize,
        image_files=reader.image_files,
    )


def _ready(inputs: Given) -> list[Feed]:
    feeds = inputs if isinstance(inputs, list) else [inputs]
    return feeds if feeds and isinstance(feeds[0], Feed) else []


def _following(first: Feed, names: Mapping[str, int], entry: Entry, model: Model) -> Feed:
    """A later signature takes those of the first one's inputs whose name, type, scale and shape fit."""
    view = entry.view(model)
    tensors, shared = [view.main.tensors[index] for index in view.main.inputs], {}
    own_names = input_names(model, entry.subgraph)
    for name, position in own_names.items():
        if (source := names.get(name)) in first.sized and source is not None:
            ours, theirs = tensors[position], first.model.main.tensors[first.model.main.inputs[source]]
            if (ours.dtype, ours.quant) == (theirs.dtype, theirs.quant) and ours.open_shape.admits(
                first.shapes[source]
            ):
                shared[position] = source
    shapes = tuple(first.shapes[shared[i]] if i in shared else tensor.shape for i, tensor in enumerate(tensors))
    given = {position: first.given[source] for position, source in shared.items() if source in first.given}
    links = {position: source for position, source in shared.items() if source in first.links}
    return Feed(
        view,
        shapes,
        given,
        frozenset(shared),
        entry,
        stream=first.stream if links else None,
        links=links,
        names=own_names,
    )
