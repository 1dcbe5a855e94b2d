"""The tensors of one run of a source, and the search for one of them by its values."""

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from reflite.backends.source.layouts import all_layouts
from reflite.kernels.dtypes import FLOATS, Array

_MASKED = -9e3
"""Values this low may be a mask, beside which any error would look small."""
_PROBES = 48


@dataclass(frozen=True)
class Trace:
    tensors: Mapping[str, Array]
    """In running order."""
    outputs: Sequence[str] = ()
    """Those that the model's outputs must equal, in order. A dump does not say."""
    notes: Sequence[str] = ()
    """What was done to the inputs for this run."""
    moved_inputs: bool = False
    """They were given in another layout."""

    @cached_property
    def order(self) -> dict[str, int]:
        return {name: position for position, name in enumerate(self.tensors)}

    @cached_property
    def moments(self) -> dict[str, tuple[float, float]]:
        return {name: moments(value) for name, value in self.tensors.items() if value.dtype.kind not in "OSUc"}

    @cached_property
    def by_size(self) -> dict[int, list[str]]:
        groups: dict[int, list[str]] = {}
        for name in self.moments:
            groups.setdefault(self.tensors[name].size, []).append(name)
        return groups

    def near(self, real: Array, stored: Array, distance: float) -> Iterator[tuple[str, Array]]:
        """Each tensor and layout that may lie within `distance` of a tensor. Integers are held against `stored`."""
        places = np.random.default_rng(0).integers(0, real.size, _PROBES)
        sides = {True: (real, moments(real), distance), False: (stored, moments(stored), 1.0)}
        for name in self.by_size.get(real.size, ()):
            theirs = self.tensors[name]
            if theirs.dtype not in FLOATS and theirs.dtype != stored.dtype:
                continue
            ours, summary, reach = sides[theirs.dtype in FLOATS]
            if any(abs(a - b) > reach for a, b in zip(summary, self.moments[name], strict=True)):
                continue
            probe = unmasked(ours.flat[places])
            for view in all_layouts(theirs, real.shape):
                if np.abs(unmasked(view.flat[places]) - probe).max() <= reach:
                    yield name, view.reshape(real.shape)

    def twins(self, name: str) -> list[str]:
        """Those with the same values in any arrangement, itself included."""
        if name not in self.moments:
            return [name]
        mean, size = self.moments[name]
        peers = self.by_size[self.tensors[name].size]
        return [p for p in peers if abs(self.moments[p][0] - mean) + abs(self.moments[p][1] - size) <= 1e-10 * size]

    def named_like(self, name: str) -> str | None:
        """Converters keep a name, apart from its punctuation and a prefix."""
        return self._by_words.get(_words(name))

    @cached_property
    def _by_words(self) -> dict[str, str]:
        return {_words(name): name for name in self.tensors}


def unmasked(value: Array) -> Array:
    """In float64, with masks, infinities and NaN as zero."""
    numbers = np.atleast_1d(value).astype(np.float64)
    return np.where(np.isfinite(numbers) & (numbers > _MASKED), numbers, 0)


def moments(value: Array) -> tuple[float, float]:
    """The mean and the root mean square. No layout changes them, and they differ by no more than the values do."""
    numbers = unmasked(value).ravel()
    return (float(numbers.mean()), float(np.sqrt(numbers @ numbers / numbers.size))) if numbers.size else (0.0, 0.0)


def _words(name: str) -> str:
    return re.sub(r"^wa/|^serving_default_|:0$|[\W_]+", "", name)
