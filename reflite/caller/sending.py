"""The way from what a user means to the bytes of each input, and the mistakes that an app can make on it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cache
from itertools import combinations

import numpy as np

from reflite.backends.stored import as_real
from reflite.compare.relations import (
    Family,
    Relation,
    Stage,
    Transform,
    image_stages,
    storage_stage,
    through,
    value_stages,
)
from reflite.inputs.feed import Feed
from reflite.inputs.hints import layout_of
from reflite.inputs.images import FILTERS, NORMALIZATIONS, Normalization, Photo
from reflite.kernels.dtypes import Array

_MOST_INPUTS = 4
"""Later ones, such as the caches of a language model, are taken to be right."""


@dataclass(frozen=True)
class _Way:
    """To one input."""

    position: int
    start: Callable[[str, bool], Array]
    """The pixels or the values, by a resize filter, and by whether the app will give them a quarter turn."""
    stages: Sequence[Stage]


class Sender:
    def __init__(self, feed: Feed) -> None:
        self._feed, self._right = feed, feed.arrays()
        self._photos = feed.photos
        numeric = [n for n, value in enumerate(self._right) if value.dtype.kind in "iuf" and value.size]
        self._ways = [self._way(position) for position in numeric[:_MOST_INPUTS]]
        self._swaps = {
            self._swap(a, b): (a, b)
            for a, b in combinations(numeric[:_MOST_INPUTS], 2)
            if self._right[a].nbytes == self._right[b].nbytes
        }

    @property
    def filters(self) -> Sequence[str]:
        """One, if nothing is resized."""
        return FILTERS if any(photo.is_resized for photo in self._photos.values()) else FILTERS[:1]

    @property
    def families(self) -> list[Family]:
        return [*(stage.mistakes for way in self._ways for stage in way.stages), list(self._swaps)]

    def input_of(self, mistake: Transform) -> int | None:
        return next((way.position for way in self._ways if any(mistake in each.mistakes for each in way.stages)), None)

    def sent(self, relation: Relation, resize: str) -> list[Array]:
        arrays = list(self._right)
        for way in self._ways:
            own = [mistake for mistake in relation if self.input_of(mistake) == way.position]
            if own or resize != FILTERS[0]:
                start = way.start(resize, any(mistake.name in ("rotated", "rotated-left") for mistake in own))
                arrays[way.position] = np.resize(through(way.stages, own, start), arrays[way.position].shape)
        for a, b in (self._swaps[mistake] for mistake in relation if mistake in self._swaps):
            arrays[a], arrays[b] = _as_bytes_of(arrays[b], arrays[a]), _as_bytes_of(arrays[a], arrays[b])
        return arrays

    def _swap(self, a: int, b: int) -> Transform:
        first, second = (self._feed.tensors[position].name for position in (a, b))
        remedy = f"Input {a} is {first!r}, and input {b} is {second!r}: look inputs up by name."
        return Transform("swapped-inputs", f"with inputs {a} and {b} in swapped order", np.asarray, remedy)

    def _way(self, position: int) -> _Way:
        graph, right = self._feed.model.main, self._right[position]
        tensor = self._feed.tensors[position]
        storage = storage_stage(tensor.dtype, tensor.quant)
        if photo := self._photos.get(position):
            stages = image_stages(_normalization_of(photo), photo.layout.channels, photo.layout.channels_first)
            return _Way(position, cache(photo.pixels), [*stages, storage])
        real = as_real(right, graph, graph.inputs[position]).astype(float)
        layout, normalization = layout_of(right.shape), None
        if layout:
            real_pixels = real.transpose(0, 2, 3, 1) if layout == "nchw" else real
            normalization = _normalization_that_holds(real_pixels)
        if not normalization:
            return _Way(position, lambda resize, turned: real, [*value_stages(real), storage])
        pixels = real_pixels * normalization[1] + normalization[0]
        stages = image_stages(normalization, pixels.shape[-1], layout == "nchw")
        return _Way(position, lambda resize, turned: pixels, [*stages, storage])


def _normalization_of(photo: Photo) -> Normalization:
    """Where pixels go into a uint8 input as they are, its scale says what they mean."""
    quant = photo.slot.tensor.quant
    if photo.normalization:
        return photo.normalization
    return ([quant.zero_point], [1 / quant.scale]) if quant and quant.scales.size else NORMALIZATIONS["0..255"]


def _normalization_that_holds(real: Array) -> Normalization | None:
    """The narrowest under which these values are pixels."""
    for name in ("0..1", "-1..1", "imagenet", "0..255"):
        mean, deviation = NORMALIZATIONS[name]
        if len(mean) in (1, real.shape[-1]) and (np.abs(real * deviation + mean - 127.5) < 129).all():
            return mean, deviation
    return None


def _as_bytes_of(value: Array, like: Array) -> Array:
    return np.frombuffer(value.tobytes(), like.dtype).reshape(like.shape)
