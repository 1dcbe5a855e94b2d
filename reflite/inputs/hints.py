"""What a wrong byte count or shape says about the caller's mistake."""

import math
from collections.abc import Sequence

from reflite.kernels.dtypes import DType, type_name
from reflite.kernels.shape import shape_text

_TYPES_BY_WIDTH = {1: "uint8 or int8", 2: "float16 or int16", 4: "float32 or int32", 8: "float64 or int64"}
_CHANNELS = {1: "grey", 3: "RGB", 4: "RGBA"}
_SIDES = (28, 32, 48, 64, 96, 128, 150, 160, 180, 192, 200, 224, 256, 257, 299, 300, 320, 384, 416, 448, 512, 640)
_FRAMES = ((320, 240), (640, 480), (720, 480), (800, 600), (1280, 720), (1280, 960), (1920, 1080))
_MOST_READINGS = 4


def byte_count_hints(given: int, dtype: DType, shape: Sequence[int]) -> str:
    """Every simple reading of `given` bytes as a mistaken form of this tensor. Several often fit."""
    count = math.prod(shape)
    if given <= 0 or count == 0:
        return "One of the two is empty."
    readings = []
    for width, types in _TYPES_BY_WIDTH.items():
        if given == count * width and width != dtype.itemsize:
            readings.append(f"the right shape in {types} instead of {type_name(dtype)}")
    values, spare = divmod(given, dtype.itemsize)
    if not spare:
        readings += _other_shapes(values, shape)
    if not readings and len(shape) == 4:
        for width in {1, 4} - {dtype.itemsize}:
            others = _other_images(given // width, shape) if given % width == 0 else []
            readings += [f"{other} in {_TYPES_BY_WIDTH[width]}" for other in others]
    if layout_of(shape):
        # A size that apps really use is likelier than one that only the arithmetic allows.
        usual = _usual_images(given, dtype, shape)
        is_odd = len(readings) == 1 and not _has_usual_side(given, dtype, shape)
        readings = [*usual, *readings] if is_odd else [*readings, *usual]
    if not readings:
        return "No simple change of type, side, channels or batch gives that count: look for a header or padded rows."
    rest = f" It could also be {', or '.join(readings[1:_MOST_READINGS])}." if len(readings) > 1 else ""
    return f"{given:,} bytes is {readings[0]}.{rest}"


def _sizes(shape: Sequence[int]) -> tuple[int, int, int]:
    """An image's height, width and channels."""
    return (shape[2], shape[3], shape[1]) if is_channels_first(shape) else (shape[1], shape[2], shape[3])


def _has_usual_side(given: int, dtype: DType, shape: Sequence[int]) -> bool:
    """Whether the count fits the tensor's own sides, or a usual square in its own type and channels."""
    height, width, channels = _sizes(shape)
    return given % (height * width) == 0 or any(given == side * side * channels * dtype.itemsize for side in _SIDES)


def _usual_images(given: int, dtype: DType, shape: Sequence[int]) -> list[str]:
    """Camera frames and other models' inputs. Those that differ only in size are among the simple readings."""
    height, width, channels = _sizes(shape)
    return [
        f"a {across}x{down} {_CHANNELS[count]} image in {'uint8' if size == 1 else 'float32'}"
        for count, size in ((3, 1), (3, 4), (4, 1), (1, 1), (1, 4))
        for across, down in (*_FRAMES, *((side, side) for side in _SIDES))
        if given == across * down * count * size
        and (down, across) != (height, width)
        and not ((count, size) == (channels, dtype.itemsize) and across * height == down * width)
    ]


def _other_shapes(values: int, shape: Sequence[int]) -> list[str]:
    item = math.prod(shape[1:])
    batch = [f"a batch of {values // item} instead of {shape[0]}"] if len(shape) > 1 and values % item == 0 else []
    return (_other_images(values, shape) if len(shape) == 4 else []) + batch


def _other_images(values: int, shape: Sequence[int]) -> list[str]:
    batch, height, width, channels = (shape[0], *shape[2:], shape[1]) if is_channels_first(shape) else shape
    readings = [
        f"{name} ({n} channel{'s' * (n > 1)}) instead of {channels}"
        for n, name in _CHANNELS.items()
        if n != channels and values == batch * height * width * n
    ]
    ratio = math.sqrt(values / (batch * height * width * channels))
    sides = round(height * ratio), round(width * ratio)
    if ratio != 1 and batch * math.prod(sides) * channels == values:
        readings.append(f"an image of {shape_text(sides)} instead of {height}x{width}")
    return readings


def is_channels_first(shape: Sequence[int]) -> bool:
    return len(shape) == 4 and shape[1] in _CHANNELS and shape[3] not in _CHANNELS


def layout_of(shape: Sequence[int]) -> str | None:
    """Either "nhwc" or "nchw", if this is the shape of an image."""
    if is_channels_first(shape):
        return "nchw"
    return "nhwc" if len(shape) == 4 and shape[3] in _CHANNELS else None


def shape_hint(given: Sequence[int], expected: Sequence[int]) -> str | None:
    """The likely mistake, if `given` is `expected` in another layout."""
    given, expected = tuple(given), tuple(expected)
    if given == expected:
        return None
    if len(given) == len(expected) == 4:
        if (given[0], *given[2:], given[1]) == expected:
            return "It is channels-first (NCHW), and the model takes channels-last: transpose it with (0, 2, 3, 1)."
        if (given[0], given[3], *given[1:3]) == expected:
            return "It is channels-last (NHWC), and the model takes channels-first: transpose it with (0, 3, 1, 2)."
    if given == expected[1:]:
        return "It lacks the batch axis: add one in front."
    if len(given) != len(expected) and math.prod(given) == math.prod(expected):
        return f"It has the right number of values in another rank: reshape it to {shape_text(expected)}."
    return None
