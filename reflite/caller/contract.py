"""What a caller must know of each input and output, with its evidence. What the file does not show is None."""

import math
import re
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from reflite.inputs.feed import Feed
from reflite.inputs.hints import layout_of
from reflite.inputs.images import NORMALIZATIONS, Normalization
from reflite.inputs.uses import IndexLimits
from reflite.kernels.contract import OPS
from reflite.kernels.dtypes import UINT8, Array, DType
from reflite.kernels.shape import Shape
from reflite.kernels.spec import Quantization
from reflite.measure.origins import are_logits, maker_of
from reflite.model.format.metadata import Stated, stated_inputs, stated_outputs
from reflite.runtime.plan import Plan
from reflite.runtime.program import Program
from reflite.runtime.site import Site

IMAGE, PLANE, IDS, MASK = "image", "gray image or spectrogram", "token ids", "mask"
DETECTIONS = ("boxes", "classes", "scores", "count")
"""The outputs of the detection op, in its own order."""
_PASSES_ON = ("CAST", "QUANTIZE", "DEQUANTIZE", "RESIZE_BILINEAR", "RESIZE_NEAREST_NEIGHBOR")
_USUAL_RANGES = {"0..1": (0, 1), "-1..1": (-1, 1), "0..255": (0, 255), "imagenet": (-2.118, 2.64)}
_CENTRED_BYTES = (-123.68, 151.06), (-128, 127)
"""What Caffe's networks, and those on signed bytes, take."""
_RESULTS: dict[str, tuple[tuple[str, str | None], ...]] = {
    "TFLite_Detection_PostProcess": tuple((role, None) for role in DETECTIONS),
    "SOFTMAX": (("probabilities", "0..1"),),
    "LOG_SOFTMAX": (("log probabilities", None),),
    "LOGISTIC": (("independent scores", "0..1"),),
    "L2_NORMALIZATION": (("embedding of length 1", "-1..1"),),
    "ARG_MAX": (("index of the largest", None),),
    "TOPK_V2": (("largest values", None), ("indices of the largest", None)),
    "DYNAMIC_UPDATE_SLICE": (("updated cache", None),),
}
"""By the op that makes an output: the role and the range of each of its results."""


@dataclass(frozen=True)
class End:
    """An input or an output."""

    position: int
    index: int
    name: str
    key: str | None
    """Its name in the signature."""
    dtype: DType
    shape: Shape | None
    quant: Quantization | None
    bytes: int | None
    """With each open size as the file stores it, which is what an app gets until it resizes."""
    role: str | None = None
    layout: str | None = None
    range: str | None = None
    """Of the real values, such as "0..1"."""
    normalization: Normalization | None = None
    """For an image whose range is known: real = (pixel - mean) / deviation."""
    evidence: tuple[str, ...] = ()

    def shown_by(self, evidence: str) -> "End":
        return replace(self, evidence=(*self.evidence, evidence))


@dataclass(frozen=True)
class Contract:
    """One signature."""

    signature: str | None
    inputs: tuple[End, ...]
    outputs: tuple[End, ...]
    is_main: bool = field(default=True, repr=False)


def contract_of(feed: Feed) -> Contract:
    model, is_main = feed.model, not feed.entry.subgraph
    program, graph = Program(model), model.main
    plan, opened = program.plan(feed.shapes), program.plan(feed.open_shapes)
    signature = next(iter(model.signatures_of(0)), None)

    def ends(side: str) -> Iterator[End]:
        keys = {index: key for key, index in getattr(signature, side, ())}
        for position, index in enumerate(getattr(graph, side)):
            tensor = graph.tensors[index]
            is_scaled = tensor.dtype.kind in "iu" and tensor.quant and tensor.quant.scales.size
            quant = tensor.quant if is_scaled else None
            spec, shape = plan.specs[index], opened.specs[index].dims
            size = spec.shape.size if spec.is_static and not tensor.dtype.hasobject else None
            size = None if size is None else size * tensor.dtype.itemsize
            yield End(position, index, tensor.name, keys.get(index), tensor.dtype, shape, quant, size)

    of_inputs, of_outputs = (stated_inputs(model), stated_outputs(model)) if is_main else ({}, {})
    limits = IndexLimits(model).of_inputs()
    inputs = (_input(plan, end, of_inputs.get(end.position, Stated()), limits) for end in ends("inputs"))
    outputs = (_output(plan, end, of_outputs.get(end.position, Stated())) for end in ends("outputs"))
    return Contract(feed.entry.name or None, tuple(inputs), tuple(outputs), is_main)


def _input(plan: Plan, end: End, stated: Stated, limits: list[float]) -> End:
    names, limit = f"{end.name} {end.key}", limits[end.position]
    if end.dtype.kind in "iu" and not end.quant and 1 < limit < math.inf:
        end = replace(end, role=_kind_of_indices(plan, names, limit), range=f"0..{int(limit) - 1}")
        return end.shown_by(f"It picks from a table of {int(limit):,} rows.")
    if any(
        site.op == "DYNAMIC_UPDATE_SLICE" and site.node.inputs[0] == end.index for site in _readers(plan, end.index)
    ):
        return replace(end, role="cache").shown_by("The graph writes into a copy of it.")
    has_ids = any(1 < each < math.inf for each in limits)
    if has_ids and (site := _masking(plan, end)):
        return replace(end, role=MASK, range="0..1").shown_by(f"It weighs the tokens at {site}: 1 keeps one.")
    if re.search("(?i)mask", names):
        return replace(end, role=MASK).shown_by("Its name says that it is a mask.")
    if stated.sample_rate:
        end = replace(end, role="audio").shown_by(f"The metadata gives {stated.sample_rate:,} samples a second.")
    elif end.shape is not None and (image := _as_image(plan, end)):
        return _with_pixel_range(plan, image, stated)
    return _with_calibrated_range(plan, end)


def _kind_of_indices(plan: Plan, names: str, rows: float) -> str:
    if re.search(r"(?i)(?<![a-z])pos", names):
        return "positions"
    tables = (tensor for tensor in plan.graph.tensors if tensor.is_constant and len(tensor.shape) == 2)
    if not any(tensor.shape[0] == rows for tensor in tables):
        return "indices"
    return "segment ids" if rows == 2 else IDS


def _readers(plan: Plan, tensor: int) -> list[Site]:
    return [Site(plan, index) for index in dict.fromkeys(plan.graph.consumers.get(tensor, ()))]


def _only_moves(site: Site) -> bool:
    return site.op in _PASSES_ON or (site.op in OPS and OPS[site.op].moves_data)


def _masking(plan: Plan, end: End) -> Site | None:
    """The node at which whole numbers become a factor, a condition, or 1 - x."""
    if end.dtype.kind not in "iub" or end.quant:
        return None
    reached = {end.index}
    for index, node in enumerate(plan.graph.nodes):
        site = Site(plan, index)
        if reached.isdisjoint(node.inputs) or not site.is_valid:
            continue
        if node.op in ("SELECT", "SELECT_V2") and node.inputs[0] in reached:
            return site
        if node.op == "SUB" and site.input(0).constant and (site.input(0).value == 1).all():
            return site
        if node.op == "MUL" and site.output.dtype.kind == "f" and not any(each.constant for each in site.inputs):
            return site
        if _only_moves(site) and node.inputs[0] in reached:
            reached.update(node.outputs)
    return None


def _as_image(plan: Plan, end: End) -> End | None:
    shape = plan.graph.tensors[end.index].shape
    if not (layout := layout_of(shape)) or end.shape is None or len(end.shape) != 4:
        return None
    axis = 1 if layout == "nchw" else 3
    sides = [end.shape[each] for each in range(1, 4) if each != axis]
    if any(side is not None and side < 4 for side in sides):
        return None
    end = replace(end, role=PLANE if shape[axis] == 1 else IMAGE, layout=layout)
    return end.shown_by(f"Axis {axis} has the size of an image's channels.")


class _Affine(NamedTuple):
    """What the nodes up to this one do to a value: x * factor + offset, for each channel."""

    site: Site
    factor: Array
    offset: Array


def _leading_arithmetic(plan: Plan, tensor: int) -> Iterator[_Affine]:
    factor, offset = np.ones(1), np.zeros(1)
    for _ in plan.graph.nodes:
        readers = [site for site in _readers(plan, tensor) if site.op != "SHAPE"]
        if len(readers) != 1 or not (site := readers[0]).is_valid:
            return
        if not _only_moves(site):
            if (value := _constant_operand(site, tensor)) is None or len({value.size, factor.size, offset.size, 1}) > 2:
                return
            if site.op in ("MUL", "DIV"):
                value = value if site.op == "MUL" else 1 / value
                factor, offset = factor * value, offset * value
            else:
                offset = offset + value if site.op == "ADD" else offset - value
            yield _Affine(site, factor, offset)
        tensor = site.node.outputs[0]


def _constant_operand(site: Site, tensor: int) -> Array | None:
    if site.op not in ("ADD", "SUB", "MUL", "DIV") or (site.op in ("SUB", "DIV") and site.node.inputs[0] != tensor):
        return None
    other = site.input(int(site.node.inputs[0] == tensor))
    if not other.constant or other.value.size > 4:
        return None
    value = other.value.astype(float).ravel()
    if other.quant and other.dtype.kind in "iu":
        value = (value - other.quant.zero_point) * other.quant.scale
    return value if site.op != "DIV" or value.all() else None


def _is_about(found: tuple[float, float], usual: tuple[float, float]) -> bool:
    """Calibration seldom sees the very darkest and brightest pixel."""
    return bool(np.allclose(found, usual, rtol=0, atol=(usual[1] - usual[0]) / 16))


def _states_bytes(end: End, stated: Stated) -> bool:
    """A mean of 0 and a deviation of 1 on a uint8 input are about the bytes. The scale says what those mean."""
    return bool(end.dtype == UINT8 and end.quant and set(stated.mean) == {0} and set(stated.deviation) == {1})


def _with_pixel_range(plan: Plan, end: End, stated: Stated) -> End:
    if stated.mean and not _states_bytes(end, stated):
        ends = (np.array([[0], [255]]) - stated.mean) / stated.deviation
        end = replace(end, range=f"{ends.min():.4g}..{ends.max():.4g}", normalization=(stated.mean, stated.deviation))
        mean, deviation = (", ".join(f"{n:g}" for n in each) for each in (stated.mean, stated.deviation))
        return end.shown_by(f"The metadata gives the mean {mean} and the deviation {deviation}.")
    for site, factor, offset in reversed(list(_leading_arithmetic(plan, end.index))):
        for name in ("0..255", "0..1", "-1..1"):
            ends = np.array(_USUAL_RANGES[name])[:, None] * factor + offset
            made = float(ends.min()), float(ends.max())
            is_usual = any(_is_about(made, usual) for usual in (*_USUAL_RANGES.values(), *_CENTRED_BYTES))
            if is_usual and not _is_about(made, _USUAL_RANGES[name]):
                end = replace(end, range=name, normalization=NORMALIZATIONS[name])
                return end.shown_by(f"The graph normalizes it: by {site}, {name} is {made[0]:.3g}..{made[1]:.3g}.")
    if end.dtype == UINT8 and not end.quant:
        return replace(end, range="0..255", normalization=NORMALIZATIONS["0..255"]).shown_by("It takes plain bytes.")
    return _with_calibrated_range(plan, end)


def _with_calibrated_range(plan: Plan, end: End) -> End:
    readers, spec, holder = _readers(plan, end.index), plan.specs[end.index], "Its scale"
    while not spec.quant and len(readers) == 1 and readers[0].is_valid and _only_moves(site := readers[0]):
        readers = [reader for reader in site.consumers() if reader.index > site.index]
        spec, holder = site.output, f"The scale of {site}"
    if not spec.quant or spec.quant.scales.size != 1 or spec.dtype.kind not in "iu":
        return end
    stored = np.iinfo(spec.dtype)
    low, high = ((each - spec.quant.zero_point) * spec.quant.scale for each in (stored.min, stored.max))
    end = replace(end, range=f"{low:.4g}..{high:.4g}").shown_by(f"{holder} holds {low:.4g} to {high:.4g}.")
    usual = next((name for name, ends in _USUAL_RANGES.items() if _is_about((low, high), ends)), None)
    if usual and end.layout:
        end = replace(end, normalization=NORMALIZATIONS[usual])
        return (
            end.shown_by("That fits ImageNet's mean and deviation.")
            if usual == "imagenet"
            else replace(end, range=usual)
        )
    return end


def _output(plan: Plan, end: End, stated: Stated) -> End:
    site = maker_of(plan, end.index)
    if site and site.op in _RESULTS and site.is_valid:
        tensor = end.index
        while tensor not in site.node.outputs:
            tensor = plan.graph.nodes[plan.graph.producers[tensor]].inputs[0]
        result = site.node.outputs.index(tensor)
        role, values = _RESULTS[site.op][result]
        origin = f"It is result {result} of {site}." if len(site.node.outputs) > 1 else f"It comes from {site}."
        end = replace(end, role=role, range=values).shown_by(origin)
        if role == "boxes":
            end = replace(end, layout="ymin, xmin, ymax, xmax")
    elif site and are_logits(plan, end.index):
        end = end.shown_by(f"It comes from {site} with no activation. If these are classes, they are logits.")
    return end.shown_by(f"The metadata names its labels: {stated.labels!r}.") if stated.labels else end
