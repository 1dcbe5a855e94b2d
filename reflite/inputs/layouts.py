"""Where an input keeps an image's rows, columns and channels."""

import math
from typing import NamedTuple

from reflite.errors import UsageError
from reflite.inputs.hints import is_channels_first
from reflite.inputs.slot import Slot
from reflite.kernels.shape import shape_text

_CHANNELS = (1, 3, 4)


class Layout(NamedTuple):
    shape: tuple[int, ...]
    """Of the input. If it has room for several images, each gets a copy."""
    height: int
    width: int
    channels: int
    channels_first: bool = False


def layout_for(slot: Slot, height: int, width: int) -> Layout:
    """For an image of this size. A side that the file leaves open takes the image's own."""
    shape = list(slot.shape)
    if 0 in shape or not 1 <= len(shape) <= 4:
        raise _no_image(slot)
    if len(shape) == 1:
        return _flat(slot, height, width)
    rows, columns, channels = _axes(slot)
    for axis, size in ((rows, height), (columns, width)):
        if slot.size is None and slot.tensor.open_shape[axis] is None and shape[axis] == 1:
            shape[axis] = size
    if (shape[rows] == 1 and height > 1) or (shape[columns] == 1 and width > 1):
        return _flat(slot, height, width)
    count = 1 if channels is None else shape[channels]
    return Layout(tuple(shape), shape[rows], shape[columns], count, channels is not None and channels < rows)


def _axes(slot: Slot) -> tuple[int, int, int | None]:
    """Those of the rows, the columns and the channels."""
    shape, last = slot.shape, len(slot.shape) - 1
    is_open = [slot.size is None and size is None for size in slot.tensor.open_shape]
    if last >= 2 and is_open[-1] and not is_open[-3] and shape[-3] in _CHANNELS:
        return last - 1, last, last - 2
    if is_channels_first(shape) or (last == 2 and shape[0] in (3, 4) and shape[2] not in _CHANNELS):
        return last - 1, last, last - 2
    if last >= 2 and shape[last] in _CHANNELS:
        return last - 2, last - 1, last
    if last == 3:
        raise _no_image(slot)
    return last - 1, last, None


def _flat(slot: Slot, height: int, width: int) -> Layout:
    """One row of all pixels, as in MNIST examples. Its length does not say the image's size, so that must fit."""
    size = math.prod(slot.shape)
    channels, rest = divmod(size, height * width)
    if rest or channels not in _CHANNELS:
        raise UsageError(
            f"Input {slot.tensor.name!r} is one row of {size:,} values, and the image has {height}x{width} pixels. "
            "Scale the image to the size that the model was trained on, or give a .npy file."
        )
    slot.note("images were laid out in one row, pixel after pixel")
    return Layout(slot.shape, height, width, channels)


def _no_image(slot: Slot) -> UsageError:
    return UsageError(
        f"Input {slot.tensor.name!r} is {shape_text(slot.shape)}, which is no image. Give it as a .npy file."
    )
