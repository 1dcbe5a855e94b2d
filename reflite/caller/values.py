"""Mistakes that show in the values that a script sets, held against what the graph expects."""

from collections.abc import Iterator, Sequence

import numpy as np

from reflite.caller.calls import mistake
from reflite.caller.contract import IDS, IMAGE, MASK, Contract, End
from reflite.caller.recording import Event, Line
from reflite.caller.snippets import plus
from reflite.compare.relations import normalizing_advice
from reflite.issues.finding import Finding
from reflite.kernels.dtypes import Array, type_name
from reflite.kernels.numerics.quantization import dequantize
from reflite.policy.replays import is_clearly_nearer
from reflite.policy.sizes import are_too_few_levels


def wrong_values(events: Sequence[Event], contract: Contract) -> Iterator[Finding]:
    """A mistake counts if every run with data shows it, so that a warm-up or one dark frame raises no alarm."""
    for end in contract.inputs:
        line, runs = _runs_fed(events, end.index)
        fed = [run for run in runs if end.index in run.inputs and run.inputs[end.index].size > 1]
        with_data = [run for run in fed if np.ptp(run.inputs[end.index].astype(float)) != 0]
        with_data = with_data or [run for run in fed if end.index in run.has_data_for]
        found = [next(_mistakes(end, run, contract, line), None) for run in with_data]
        if found and found[0] and all(each and each.mistakes == found[0].mistakes for each in found):
            yield found[0]


def _runs_fed(events: Sequence[Event], tensor: int) -> tuple[Line | None, list[Event]]:
    """The last line that fills an input, and the runs since the first. Earlier ones read any old memory."""
    line, runs = None, list[Event]()
    for event in events:
        if event.call == "signature" or (event.tensor == tensor and event.call != "get_tensor"):
            line = event.line
        if line and event.inputs:
            runs.append(event)
    return line, runs


def _mistakes(end: End, run: Event, contract: Contract, line: Line | None) -> Iterator[Finding]:
    value = run.inputs[end.index]
    if np.isnan(value).any():
        cause = f"{int(np.isnan(value).sum()):,} of its {value.size:,} values are NaN."
        yield mistake(
            "nan", line, f"passes NaN for {end.name!r}", cause, "Look for a division by zero or a missing value."
        )
    if end.role == MASK and end.range and not _is_binary(value):
        yield _no_mask(end, run, contract, line)
    if end.quant and not end.quant.per_channel:
        yield from _not_quantized(end, value, line)
    if end.layout and value.ndim == 4:
        yield from _other_layout(end, value, line)
        yield from _other_range(end, value, line)


def _is_binary(value: Array) -> bool:
    return bool(np.isin(value, (0, 1)).all())


def _no_mask(end: End, run: Event, contract: Contract, line: Line | None) -> Finding:
    cause = f"Input {end.position}, {end.name!r}, is a mask of 0 and 1, and gets {run.inputs[end.index].max()}."
    for other in contract.inputs:
        if other.role == IDS and other.index in run.inputs and _is_binary(run.inputs[other.index]):
            cause += f" Input {other.position}, {other.name!r}, takes token ids, and gets only 0 and 1."
            remedy = "Look inputs up by name: their order can change with every conversion."
            return mistake("swapped-inputs", line, "passes the ids and the mask in swapped order", cause, remedy)
    return mistake(
        "not-a-mask", line, "passes something else for a mask", cause, "Pass 1 for a token, and 0 for padding."
    )


def _not_quantized(end: End, value: Array, line: Line | None) -> Iterator[Finding]:
    assert end.quant
    remedy = f"Quantize each real value: round(x / {end.quant.scale:.6g}) {plus(end.quant.zero_point)}, and clip it."
    low, high, name = int(value.min()), int(value.max()), type_name(end.dtype)
    # Values around the zero point may just be quiet ones.
    is_quiet = low <= end.quant.zero_point <= high and not end.layout
    if are_too_few_levels(2 * max(-low, high)) and end.quant.scale < 1 / 2 and not is_quiet:
        cause = f"The stored values of {end.name!r} are {low} to {high}, which is what a cast leaves of small floats."
        yield mistake("not-quantized", line, f"casts its values to {name}, and does not quantize them", cause, remedy)
    elif end.layout and value.itemsize == 1 and value.ndim == 4:
        shifted = (value.view(np.uint8) ^ 128).view(value.dtype)
        is_black_and_white = np.isin(value, (np.iinfo(value.dtype).min, np.iinfo(value.dtype).max)).mean() > 1 / 2
        is_wrapped = _jumps(value) and not _jumps(shifted) and is_clearly_nearer(_steps(shifted), 2 * _steps(value))
        if is_wrapped and not is_black_and_white:
            cause = f"Neighbouring pixels of {end.name!r} jump from one end of {name} to the other, as after a wrap."
            yield mistake("off-by-128", line, f"casts pixels to {name}, and does not quantize them", cause, remedy)


def _jumps(value: Array) -> float:
    """The share of neighbours along a side that lie almost the whole range of a byte apart."""
    return float(np.mean(np.abs(np.diff(value.astype(int), axis=2)) > 230))


def _steps(value: Array) -> float:
    return float(np.abs(np.diff(value.astype(int), axis=2)).mean())


def _roughness(images: Array) -> float:
    """Of channels-last images: how far neighbouring pixels differ along the worse side, as a share of any two."""
    images = images.astype(float)
    apart = np.abs(images - np.roll(images, np.array(images.shape[1:3]) // 2, (1, 2))).mean()
    return max(float(np.abs(np.diff(images, axis=axis)).mean()) for axis in (1, 2)) / apart if apart else 0.0


def _as_read(end: End, value: Array) -> Array:
    return value.transpose(0, 2, 3, 1) if end.layout == "nchw" else value


def _other_layout(end: End, value: Array, line: Line | None) -> Iterator[Finding]:
    images = _as_read(end, value)
    batch, height, width, channels = images.shape
    if min(height, width) < 2 or not np.isfinite(value).all():
        return
    other: Array
    if end.layout == "nchw":
        other, order = value.reshape(images.shape), "(0, 3, 1, 2)"
    else:
        other, order = value.reshape(batch, channels, height, width).transpose(0, 2, 3, 1), "(0, 2, 3, 1)"
    if end.role == IMAGE and _is_the_picture(other, images):
        cause = f"{end.name!r} is {str(end.layout).upper()}. Its values are a smooth picture only in the other layout."
        remedy = f"Use transpose{order}: a reshape does not move the values."
        yield mistake("layout", line, "passes an image in the wrong layout", cause, remedy)
    elif height != width and end.layout == "nhwc" and _is_the_picture(value.reshape(batch, width, height, -1), images):
        cause = (
            f"{end.name!r} has {height} rows of {width}. Its values are a smooth picture only as {width} of {height}."
        )
        remedy = "Pillow and OpenCV resize to (width, height), and the tensor's shape is height, width."
        yield mistake("swapped-sides", line, "swaps the image's height and width", cause, remedy)


def _is_the_picture(other: Array, images: Array) -> bool:
    return bool(_roughness(other)) and is_clearly_nearer(_roughness(other), 2 * _roughness(images))


def _other_range(end: End, value: Array, line: Line | None) -> Iterator[Finding]:
    if not end.normalization or (end.quant and end.quant.per_channel) or _roughness(_as_read(end, value)) > 0.9:
        return  # noise is for timing
    real = dequantize(value, end.quant) if end.quant else value
    mean, deviation = map(np.array, end.normalization)
    least, most = float((-mean / deviation).min()), float(((255 - mean) / deviation).max())
    low, high, span = float(real.min()), float(real.max()), most - least
    is_tiny = span > 100 and max(-low, high) < 3 and not np.array_equal(real, np.round(real))
    if is_tiny or low < least - span / 4 or high > most + span / 4:
        name = _range_named(low, high)
        cause = f"{end.name!r} takes {end.range}, and gets {low:.3g} to {high:.3g}. {end.evidence[-1]}"
        title = "normalizes pixels that the model normalizes itself" if is_tiny else "passes pixels in another range"
        yield mistake(f"range:{name}", line, title, cause, normalizing_advice(end.normalization))


def _range_named(low: float, high: float) -> str:
    if high > 3:
        return "0..255"
    if max(-low, high) > 1:
        return "imagenet"
    return "-1..1" if low < 0 else "0..1"
