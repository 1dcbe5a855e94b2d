"""A given value in the type of its input."""

from typing import Any

import numpy as np

from reflite.errors import UsageError
from reflite.inputs.slot import Slot, Untyped
from reflite.kernels.dtypes import FLOATS, STRING, Array, type_name
from reflite.kernels.numerics.quantization import quantize
from reflite.model.build import as_array
from reflite.model.graph import Tensor


def converted(source: Any, slot: Slot, floats_are_real: bool = False) -> Array:
    """A value in the input's type. For a quantized input, floats are real numbers, unless they are all stored ones."""
    value, tensor = np.asarray(source), slot.tensor
    if tensor.dtype.kind not in "iu" or not (tensor.quant and tensor.quant.scales.size):
        return _in_type(value, tensor)
    if isinstance(source, Untyped) and value.dtype.kind in "if":
        floats_are_real = value.dtype.kind == "f" or slot.text_is_real() or _are_real(value, slot)
        value = value.astype(float) if floats_are_real else value
    if value.dtype.kind != "f":
        return _in_type(value, tensor)
    quant, ends = tensor.quant, np.iinfo(tensor.dtype)
    if not floats_are_real and np.array_equal(value, np.clip(np.round(value), ends.min, ends.max)):
        slot.note("floats that are all whole numbers were taken as stored values, and not quantized")
        return value.astype(tensor.dtype)
    if np.isnan(value).any() or quant.scales.size > 1 or not quant.scale > 0:
        raise UsageError(
            f"Floats cannot be quantized for input {tensor.name!r}: they hold NaN, or it has no single scale. "
            f"Give {type_name(tensor.dtype)} values."
        )
    slot.note(f"floats were quantized as round(x / {quant.scale:.6g}) + {quant.zero_point}")
    low, high = ((end - quant.zero_point) * quant.scale for end in (ends.min, ends.max))
    if ((value < low - quant.scale) | (value > high + quant.scale)).any():
        slot.note(f"values outside {low:.4g} to {high:.4g} were clipped")
    return quantize(np.clip(value, low, high).astype(np.float32), quant, tensor.dtype)


def _are_real(whole: Array, slot: Slot) -> bool:
    """Whole numbers in a text may be real values or stored ones. Only their range can tell."""
    tensor, ends = slot.tensor, np.iinfo(slot.tensor.dtype)
    quant = tensor.quant
    if not quant or quant.scales.size > 1 or not whole.size or (quant.scale, quant.zero_point) == (1, 0):
        return False
    if whole.min() < ends.min or whole.max() > ends.max:
        return True
    low, high = ((end - quant.zero_point) * quant.scale for end in (ends.min - 1, ends.max + 1))
    if whole.min() < low or whole.max() > high:
        slot.note("whole numbers beyond its range of real values were taken as stored ones")
        return False
    first = int(whole.flat[0])
    raise UsageError(
        f"Input {tensor.name!r} is quantized, and its text holds only whole numbers. So {first} may be a real value, "
        f"or a stored one that means {(first - quant.zero_point) * quant.scale:.6g}. Write real values with a point, "
        f"as {first}.0, or save stored ones as {type_name(tensor.dtype)} in a .npy or .bin file."
    )


def _in_type(value: Array, tensor: Tensor) -> Array:
    """Where that changes no more than a float's precision."""
    dtype = tensor.dtype
    if value.dtype.kind in "SU" or (value.dtype == STRING and all(isinstance(x, bytes | str) for x in value.flat)):
        if dtype == STRING:
            return as_array(value)
    elif value.dtype == dtype != STRING:
        return value.copy() if value.flags.writeable else value  # the caller may change theirs
    elif value.dtype.kind == "V" and value.itemsize == dtype.itemsize and dtype.kind == "V" and not dtype.hasobject:
        return value.view(dtype)  # NumPy saves bfloat16 as anonymous bytes
    elif value.dtype.kind in "biuf" and not dtype.hasobject and not (value.dtype == np.uint8 and dtype in FLOATS):
        with np.errstate(all="ignore"):
            cast = value.astype(dtype)
        if dtype in FLOATS or np.array_equal(cast, value):
            return cast
    raise UsageError(
        f"Input {tensor.name!r} takes {type_name(dtype)}, but its value is {_kind_in_words(value)}. "
        + _type_remedy(value, tensor)
    )


def _kind_in_words(value: Array) -> str:
    if value.dtype.kind in "SU":
        return "text"
    return "a mix of kinds, or holds null" if value.dtype.hasobject else type_name(value.dtype)


def _type_remedy(value: Array, tensor: Tensor) -> str:
    if value.dtype == np.uint8 and tensor.dtype in FLOATS:
        return "Raw pixels usually need normalizing first; or give the image file itself, with --normalize."
    if value.dtype == np.uint8 and tensor.dtype == np.int8:
        return "For pixels, that usually means subtracting 128."
    return "Its values do not fit that type: convert them first."
