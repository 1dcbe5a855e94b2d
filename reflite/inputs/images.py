"""An image file as a model's input."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from reflite.errors import UsageError
from reflite.extras import require_extra
from reflite.inputs.layouts import Layout, layout_for
from reflite.inputs.slot import Slot
from reflite.kernels.dtypes import UINT8, Array

if TYPE_CHECKING:
    from PIL.Image import Image

IMAGE_SUFFIXES = (".png", ".jpg", ".jpeg", ".bmp", ".gif", ".webp", ".tif", ".tiff")
# (pixel - mean) / deviation, for pixels from 0 to 255.
Normalization = tuple[Sequence[float], Sequence[float]]
NORMALIZATIONS: dict[str, Normalization] = {
    "0..1": ([0], [255]),
    "-1..1": ([127.5], [127.5]),
    "0..255": ([0], [1]),
    "imagenet": ([123.675, 116.28, 103.53], [58.395, 57.12, 57.375]),
}
_MODES = {1: "L", 3: "RGB", 4: "RGBA"}
FILTERS = (
    "bilinearly",
    "by the nearest pixel",
    "bilinearly without smoothing",
    "by the nearest pixel from the corner",
    "bicubically",
    "after a crop of its centre",
    "with a Lanczos filter",
    "by the mean of each area",
)
"""How apps resize. reflite uses the first. OpenCV, TensorFlow and Android use the third or the fourth."""


@dataclass(frozen=True)
class Photo:
    """An image file that was given for an input."""

    image: "Image"
    layout: Layout
    slot: Slot

    @property
    def is_resized(self) -> bool:
        return self.image.size != (self.layout.width, self.layout.height)

    @property
    def normalization(self) -> Normalization | None:
        return _normalization_for(self.slot, self.layout.channels)

    def pixels(self, resize: str, sideways: bool = False) -> Array:
        """From 0 to 255. Sideways, they have the input's size after a quarter turn."""
        layout = self.layout._replace(height=self.layout.width, width=self.layout.height) if sideways else self.layout
        return _pixels(self.image, layout, replace(self.slot, notes={}), resize).astype(float)


def read_photo(path: Path, slot: Slot) -> Photo:
    require_extra("PIL", "Reading an image")
    from PIL import Image, UnidentifiedImageError

    try:
        with Image.open(path) as image:
            upright = _upright(image, path, slot)
            return Photo(upright, layout_for(slot, upright.height, upright.width), slot)
    except (UnidentifiedImageError, Image.DecompressionBombError) as error:
        raise UsageError(f"{path} is not an image that can be read ({error}). Save it again as PNG.") from error


def read_image(path: Path, slot: Slot) -> Array:
    """Upright, stretched bilinearly to the input's size, normalized, and quantized to the input's scale."""
    photo = read_photo(path, slot)
    layout = photo.layout
    values = _as_input(_pixels(photo.image, layout, slot), slot)
    if layout.channels_first:
        values = values.transpose(2, 0, 1)
    copies = math.prod(layout.shape) // values.size
    return np.tile(values.ravel(), copies).reshape(layout.shape)


def _upright(image: "Image", path: Path, slot: Slot) -> "Image":
    from PIL import ImageOps

    if image.mode == "F" or (image.mode == "I" and image.format != "PNG"):
        raise UsageError(f"{path} has 32-bit pixels, whose range is not known. Save them as a .npy file.")
    if image.mode.startswith("RGB") and ";16" in str(getattr(image, "tile", "")):
        if _has_own_range(slot):
            raise UsageError(f"{path} has 16-bit colours, of which only 8 bits can be read. Save them as a .npy file.")
        slot.note("16-bit pixels were scaled to 0..255")
    if getattr(image, "n_frames", 1) > 1:
        slot.note("only the first frame of an image was read")
    return ImageOps.exif_transpose(image)


def _has_own_range(slot: Slot) -> bool:
    """The named ranges are about 8-bit pixels. A mean and a deviation are about the values as they are."""
    return slot.normalize is not None and slot.normalize not in NORMALIZATIONS


def _pixels(image: "Image", layout: Layout, slot: Slot, resize: str = FILTERS[0]) -> Array:
    """As rows, columns and channels."""
    from PIL import Image

    size = layout.width, layout.height
    if image.size != size:
        slot.note(f"images were stretched to {layout.height}x{layout.width}")
    if image.mode.startswith("I"):
        grey = np.asarray(Image.fromarray(np.asarray(image, np.float32)).resize(size, Image.Resampling.BILINEAR))
        return np.repeat(_from_16_bits(grey, slot)[..., None], layout.channels, -1)
    if layout.channels < 4 and image.convert("RGBA").getchannel("A").getextrema() != (255, 255):
        slot.note("transparent pixels were put on white")
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    if layout.channels == 1 and image.mode.startswith("RGB"):
        slot.note("colour images were made grey")
    resized = _resized(image.convert(_MODES[layout.channels]), size, resize)
    return np.asarray(resized).reshape(layout.height, layout.width, layout.channels)


def _resized(image: "Image", size: tuple[int, int], how: str) -> "Image":
    from PIL import Image, ImageOps

    across, down = image.width / size[0], image.height / size[1]
    match FILTERS.index(how):
        case 0:
            return image.resize(size, Image.Resampling.BILINEAR)
        case 1:
            return image.resize(size, Image.Resampling.NEAREST)
        case 2:
            return image.transform(size, Image.Transform.AFFINE, (across, 0, 0, 0, down, 0), Image.Resampling.BILINEAR)
        case 3:
            rows, columns = (np.arange(size[1]) * down).astype(int), (np.arange(size[0]) * across).astype(int)
            return Image.fromarray(np.asarray(image)[rows][:, columns])
        case 4:
            return image.resize(size, Image.Resampling.BICUBIC)
        case 6:
            return image.resize(size, Image.Resampling.LANCZOS)
        case 7:
            return image.resize(size, Image.Resampling.BOX)
    return ImageOps.fit(image, size, Image.Resampling.BILINEAR)


def _from_16_bits(grey: Array, slot: Slot) -> Array:
    if _has_own_range(slot):
        slot.note("16-bit pixels were normalized as they are, from 0 to 65535")
        return grey
    slot.note("16-bit pixels were scaled to 0..255. To keep their values, give --normalize MEAN,DEVIATION")
    return np.round(grey / 257).astype(np.uint8)


def _normalization_for(slot: Slot, channels: int) -> Normalization | None:
    """None if the pixels go in as they are."""
    tensor = slot.tensor
    if slot.normalize is not None:
        mean, deviation = normalization(slot.normalize)
        if len(mean) not in (1, channels):
            raise UsageError(
                f"--normalize {slot.normalize} is for RGB, but input {tensor.name!r} has {channels} channels."
            )
    elif tensor.dtype == UINT8:
        return None
    elif len(slot.stated.mean) in (1, channels):
        mean, deviation = slot.stated.mean, slot.stated.deviation
        figures = [", ".join(f"{number:g}" for number in each) for each in (mean, deviation)]
        slot.note(f"pixels were normalized as the metadata states: mean {figures[0]}, deviation {figures[1]}")
    else:
        raise UsageError(
            f"The file does not say what range of pixels input {tensor.name!r} was trained on. "
            f"Say so with --normalize: {', '.join(NORMALIZATIONS)}, or MEAN,DEVIATION."
        )
    return mean, deviation


def _as_input(pixels: Array, slot: Slot) -> Array:
    if not (normalization := _normalization_for(slot, pixels.shape[-1])):
        return pixels
    tensor, (mean, deviation) = slot.tensor, normalization
    real: Array = (pixels - np.array(mean)) / np.array(deviation)
    if tensor.dtype.kind not in "iu":
        return real.astype(tensor.dtype)
    if tensor.quant and tensor.quant.scales.size:
        real = real / tensor.quant.scale + tensor.quant.zero_point
    stored: Array = np.clip(np.round(real), np.iinfo(tensor.dtype).min, np.iinfo(tensor.dtype).max)
    return stored.astype(tensor.dtype)


def normalization(text: str) -> Normalization:
    if text in NORMALIZATIONS:
        return NORMALIZATIONS[text]
    try:
        mean, deviation = map(float, text.split(","))
    except ValueError:
        deviation = 0
    if not deviation:
        raise UsageError(f"--normalize {text!r} is not {', '.join(NORMALIZATIONS)}, or a pair such as 127.5,127.5.")
    return [mean], [deviation]
