"""The one table of named transforms, and the search for those that turn some numbers into others.

At an output, a transform is applied to the model's answer. At an input, it is applied before the model runs.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations, permutations, product

import numpy as np

from reflite.kernels.dtypes import Array
from reflite.kernels.shape import shape_text
from reflite.measure.outputs import FEWEST_VALUES

_MOST_AXES = 5
_FEWEST_FITTED = 4
"""A line goes through any two points, and near any three."""


@dataclass(frozen=True)
class Transform:
    name: str
    """For programs, such as "softmax" or "axes:0,2,1"."""
    words: str
    """It completes "the output ...", as in "after a softmax"."""
    apply: Callable[[Array], Array]


Family = Sequence[Transform]
"""Transforms that exclude each other, such as the orders of the axes."""
Relation = tuple[Transform, ...]
"""They are applied in this order."""


def relations(families: Sequence[Family], fits: Callable[[Relation], bool], most: int = 2) -> list[Relation]:
    """All the shortest relations that fit. Each takes at most one transform from a family, in the families' order."""
    for length in range(1, most + 1):
        tried = (relation for chosen in combinations(families, length) for relation in product(*chosen))
        if found := [relation for relation in tried if fits(relation)]:
            return found
    return []


def applied(relation: Iterable[Transform], value: Array) -> Array:
    with np.errstate(all="ignore"):
        for transform in relation:
            value = transform.apply(value)
    return value


def in_words(relation: Relation) -> str:
    return ", and then ".join(transform.words for transform in relation)


def axis_orders(shape: Sequence[int]) -> list[Transform]:
    """The values of `shape` in each other order of its axes. They come back flat, as they would lie in memory."""
    axes = [axis for axis, size in enumerate(shape) if size > 1]
    orders = list(permutations(axes))[1:] if len(axes) <= _MOST_AXES else []
    return [_axis_order(tuple(shape), dict(zip(axes, order, strict=True))) for order in orders]


def _axis_order(shape: tuple[int, ...], moved: dict[int, int]) -> Transform:
    order = [moved.get(axis, axis) for axis in range(len(shape))]
    words = f"with its axes transposed from {shape_text(shape)} by the permutation {order}"
    return Transform(f"axes:{','.join(map(str, order))}", words, lambda x: x.reshape(shape).transpose(order).ravel())


def activations(shape: Sequence[int]) -> list[Transform]:
    """The last functions that an export commonly drops or adds."""
    found = [
        Transform("sigmoid", "after a sigmoid", lambda x: 1 / (1 + np.exp(-x))),
        Transform("tanh", "after a tanh", np.tanh),
        Transform("relu", "after a ReLU", lambda x: np.maximum(x, 0)),
        Transform("relu6", "after a ReLU6", lambda x: np.clip(x, 0, 6)),
        Transform("exp", "after an exponential", np.exp),
    ]
    along_axis = {"softmax": _softmax, "log-softmax": _log_softmax, "L2 normalization": _l2_normalized}
    for axis in reversed([axis for axis, size in enumerate(shape) if size > 1]):
        for name, function in along_axis.items():
            words = f"after {'an' if name[0] == 'L' else 'a'} {name} over axis {axis}"
            found.append(Transform(f"{name}:{axis}", words, partial(function, axis=axis)))
    return found


def _log_softmax(x: Array, axis: int) -> Array:
    shifted = x - x.max(axis, keepdims=True)
    return np.asarray(shifted - np.log(np.exp(shifted).sum(axis, keepdims=True)))


def _softmax(x: Array, axis: int) -> Array:
    return np.asarray(np.exp(_log_softmax(x, axis)))


def _l2_normalized(x: Array, axis: int) -> Array:
    return np.asarray(x / np.linalg.norm(x, axis=axis, keepdims=True))


def scaling(factor: float, offset: float = 0.0) -> Transform:
    parts = [f"times {factor:.4g}"] if factor != 1 else []
    if offset:
        parts.append(f"{'plus' if offset > 0 else 'minus'} {abs(offset):.4g}")
    return Transform(f"scale:{factor:.4g},{offset:.4g}", " ".join(parts), lambda x: x * factor + offset)


def fitted_scalings(value: Array, wanted: Array) -> list[Transform]:
    """The factor, the offset, and both, that bring `value` nearest to `wanted` by least squares."""
    x, y = value.ravel(), wanted.ravel()
    if x.size < _FEWEST_FITTED or not (np.isfinite(x).all() and np.isfinite(y).all()) or not (x.std() and y.std()):
        return []
    found = [scaling(float(x @ y / (x @ x))), scaling(1, float((y - x).mean()))]
    if x.size >= FEWEST_VALUES:
        factor = float(np.mean((x - x.mean()) * (y - y.mean())) / x.var())
        found.append(scaling(factor, float(y.mean() - factor * x.mean())))
    return found


def output_relation(value: Array, wanted: Array, bound: float, shape: Sequence[int]) -> Relation | None:
    """The plainest way from an output to the wanted one. `shape` is the output's, before any flatten."""
    if value.size != wanted.size or value.size < 2:
        return None

    def fits(relation: Relation) -> bool:
        # Against the spread, since any transform that flattens the values would come near a flat answer.
        distance = np.abs(applied(relation, value).ravel() - wanted.ravel()).max()
        return bool(distance <= bound * np.ptp(wanted))

    if not np.ptp(wanted):
        return None
    orders = axis_orders(shape)
    if found := relations([[*orders, *activations(value.shape), *fitted_scalings(value, wanted)]], fits):
        return found[0]
    if found := relations([activations(value.shape), orders], fits):
        return found[0]
    scaled = ((order, scale) for order in orders for scale in fitted_scalings(order.apply(value), wanted))
    return next(filter(fits, scaled), None)
