"""The one table of named transforms, and the search for those that turn some numbers into others.

At an output, a transform is applied to the model's answer. At an input, it is applied before the model runs.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import partial
from itertools import combinations, permutations, product

import numpy as np
from numpy.typing import DTypeLike

from reflite.inputs.images import NORMALIZATIONS, Normalization
from reflite.kernels.dtypes import Array, DType, type_name
from reflite.kernels.shape import shape_text
from reflite.kernels.spec import Quantization
from reflite.measure.outputs import FEWEST_VALUES

_MOST_AXES = 5
_HALF_NORMALIZED: dict[str, Normalization] = {"-128..127": ([127.5], [1]), "-0.5..0.5": ([127.5], [255])}
"""The mean is right, and the deviation is not."""
_CONFUSED_WITH = {
    "float32": ("int8", "int32", "float64"),
    "int32": ("float32", "int64"),
    "int64": ("int32",),
    "int8": ("float32",),
    "uint8": ("float32",),
}
"""For a tensor's type, those that apps write into its buffer."""
_FEWEST_FITTED = 4
"""A line goes through any two points, and near any three."""


@dataclass(frozen=True, eq=False)
class Transform:
    name: str
    """For programs, such as "softmax" or "axes:0,2,1"."""
    words: str
    """It completes "the output ...", as in "after a softmax"."""
    apply: Callable[[Array], Array]
    remedy: str = ""
    """For an app's mistake."""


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


@dataclass(frozen=True)
class Stage:
    """One step on the way to an input: what a sound app does, and what others do in its place."""

    right: Callable[[Array], Array]
    mistakes: Family


def through(stages: Sequence[Stage], relation: Sequence[Transform], value: Array) -> Array:
    """What an app sends that makes just these mistakes."""
    with np.errstate(all="ignore"):
        for stage in stages:
            value = next((each.apply for each in relation if each in stage.mistakes), stage.right)(value)
    return value


def image_stages(normalization: Normalization, channels: int, channels_first: bool) -> list[Stage]:
    """From pixels of 0..255, whose last axes are rows, columns and channels, to an input's real values."""
    signed = Transform(
        "signed-bytes",
        "with its pixels read as signed bytes",
        lambda x: np.where(x > 127.5, x - 256, x),
        "Read each byte as unsigned: byte & 0xFF.",
    )
    inverted = Transform("inverted", "with black and white swapped", lambda x: 255 - x, "Use 255 - pixel.")
    bgr = Transform(
        "bgr",
        "with red and blue swapped",
        lambda x: x[..., [2, 1, 0, *range(3, channels)]],
        "Put the channels in the order red, green, blue.",
    )
    return [
        Stage(np.asarray, [signed, inverted] if channels == 1 else [signed]),
        Stage(np.asarray, _turns()),
        Stage(np.asarray, [bgr] if channels > 1 else []),
        _range_stage(normalization, channels),
        _layout_stage(channels_first),
    ]


def _turns() -> list[Transform]:
    upright = "Turn the frame upright first, by the camera's or the photo's orientation."
    rows_first = "Write row after row: y in the outer loop, and x in the inner."
    return [
        Transform("transposed", "with rows and columns swapped", lambda x: x.swapaxes(-3, -2), rows_first),
        Transform("rotated", "with a quarter turn clockwise", lambda x: np.rot90(x, -1, (-3, -2)), upright),
        Transform("rotated-left", "with a quarter turn anticlockwise", lambda x: np.rot90(x, 1, (-3, -2)), upright),
        Transform("rotated-180", "with a half turn", lambda x: np.rot90(x, 2, (-3, -2)), upright),
        Transform("flipped", "with its rows from the bottom up", lambda x: np.flip(x, -3), "Start with the top row."),
        Transform("mirrored", "with left and right swapped", lambda x: np.flip(x, -2), "Undo the camera's mirroring."),
    ]


def _normalized(normalization: Normalization, pixels: Array) -> Array:
    return np.asarray((pixels - np.array(normalization[0])) / np.array(normalization[1]))


def normalizing_advice(normalization: Normalization) -> str:
    mean, deviation = (" ".join(f"{number:.6g}" for number in each) for each in normalization)
    if len(normalization[0]) > 1:
        return f"Compute (pixel - mean) / deviation, with the means {mean} and the deviations {deviation}."
    if (mean, deviation) == ("0", "1"):
        return "Pass the pixels as they are, from 0 to 255."
    return f"Compute pixel / {deviation}." if mean == "0" else f"Compute (pixel - {mean}) / {deviation}."


def _range_stage(right: Normalization, channels: int) -> Stage:
    remedy, mistakes = normalizing_advice(right), []
    for name, other in (NORMALIZATIONS | _HALF_NORMALIZED).items():
        if len(other[0]) in (1, channels):
            words = "with ImageNet's normalization" if name == "imagenet" else f"with values of {name}"
            mistakes.append(Transform(f"range:{name}", words, partial(_normalized, other), remedy))
    mistakes.append(
        Transform(
            "integer-division", "with its pixels divided as integers", lambda x: x // 255, f"{remedy} Use floats."
        )
    )
    return Stage(partial(_normalized, right), mistakes)


def _layout_stage(channels_first: bool) -> Stage:
    def planar(x: Array) -> Array:
        return np.moveaxis(x, -1, -3)

    if channels_first:
        remedy = "Write all red values, then all green, then all blue. Or run `reflite fix --layout nhwc`."
        return Stage(planar, [Transform("layout", "with its channels last (NHWC)", np.asarray, remedy)])
    remedy = "Write each pixel's channels together. Or run `reflite fix --layout nchw`."
    return Stage(np.asarray, [Transform("layout", "with its channels first (NCHW)", planar, remedy)])


def value_stages(real: Array) -> list[Stage]:
    """For values that are no picture, such as features or sound."""
    factors = {"255": 255.0, "1/255": 1 / 255, "32768": 32768.0, "1/32768": 1 / 32768}
    scalings = [
        Transform(
            f"times:{name}", f"with its values times {name}", partial(np.multiply, factor), "Leave that factor out."
        )
        for name, factor in factors.items()
    ]
    orders = [
        Transform("layout", each.words, each.apply, f"Write the values in the order of {shape_text(real.shape)}.")
        for each in axis_orders(real.shape)[:_MOST_AXES]
    ]
    return [Stage(np.asarray, scalings), Stage(np.asarray, orders)]


def storage_stage(dtype: DType, quant: Quantization | None) -> Stage:
    """From real values to the bytes of a tensor."""
    name, scaled = type_name(dtype), quant if quant and quant.scales.size and dtype.kind in "iu" else None

    def stored(x: Array) -> Array:
        if dtype.kind == "f":
            return x.astype(dtype)
        steps = x / scaled.scale + scaled.zero_point if scaled else x
        return np.asarray(np.clip(np.round(steps), np.iinfo(dtype).min, np.iinfo(dtype).max)).astype(dtype)

    def cast(x: Array, kind: DTypeLike) -> Array:
        return (x if np.dtype(kind).kind == "f" else x.astype(np.int64)).astype(kind)

    def written_as(kind: str, x: Array) -> Array:
        size = x.size * dtype.itemsize
        return np.frombuffer(cast(x, kind).tobytes().ljust(size, b"\0")[:size], dtype)

    filled = "Fill the input before each invoke, and rewind its buffer."
    mistakes = [Transform("empty", "with nothing but zeros in its place", lambda x: np.zeros(x.shape, dtype), filled)]
    if dtype.itemsize > 1:
        remedy = "Give the buffer the device's byte order: order(ByteOrder.nativeOrder())."
        mistakes.append(Transform("big-endian", "with its bytes swapped", lambda x: stored(x).byteswap(), remedy))
    if scaled:
        remedy = f"Quantize each value: round(x / {scaled.scale:.6g}) + {scaled.zero_point}."
        words = f"with its values cast to {name}, and not quantized"
        mistakes.append(Transform("not-quantized", words, partial(cast, kind=dtype), remedy))
    if scaled and dtype.itemsize == 1:
        words = f"with its values as {'uint8' if dtype.kind == 'i' else 'int8'}, which is off by 128"
        mistakes.append(Transform("off-by-128", words, lambda x: (stored(x).view(np.uint8) ^ 128).view(dtype), remedy))
    for kind in _CONFUSED_WITH.get(name, ()):
        words = f"with {kind} values written into its {name} buffer"
        mistakes.append(Transform(f"type:{kind}", words, partial(written_as, kind), f"Write {name} values."))
    return Stage(stored, mistakes)


def misreadings(dtype: DType, shape: Sequence[int]) -> list[Transform]:
    """What an app makes of an output's bytes by mistake, and the last steps that it may add."""
    found = []
    if dtype.itemsize > 1:
        remedy = "Give the output buffer the device's byte order: order(ByteOrder.nativeOrder())."
        found.append(Transform("output:big-endian", "with its bytes swapped", lambda x: x.byteswap(), remedy))
    if dtype.itemsize == 1 and dtype.kind in "iu":
        other = "int8" if dtype.kind == "u" else "uint8"
        remedy = "Read each byte as unsigned: byte & 0xFF." if dtype.kind == "u" else "Read each byte as signed."
        found.append(Transform(f"output:{other}", f"read as {other}", lambda x: x.view(other), remedy))
    return [*found, *axis_orders(shape), *(activations(shape) if dtype.kind == "f" else ())]
