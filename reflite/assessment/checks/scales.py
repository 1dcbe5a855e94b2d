"""Scales that the file alone shows to be useless: those of masks, fill values and probabilities."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from reflite.assessment.case import Case, check
from reflite.issues import rules
from reflite.issues.finding import Finding, located, other_nodes_text
from reflite.kernels.contract import Op, Prepared
from reflite.kernels.dtypes import FLOAT32, Array
from reflite.kernels.numerics.quantization import quantize, real_values
from reflite.kernels.spec import Spec
from reflite.model.build import Ref
from reflite.model.edit import Editor
from reflite.model.graph import Model
from reflite.rewrites.change import Baseline, Change, Repair, input_shapes, pinned, with_changes
from reflite.rewrites.constants import Constants
from reflite.rewrites.dequantize import (
    MOVEMENT,
    as_float,
    forcing_fill,
    is_quantized,
    quantized_like,
    representable_range,
)
from reflite.runtime.program import Program
from reflite.runtime.site import Site

_PASSING = ("RESHAPE", "QUANTIZE", "DEQUANTIZE")
_VANISHED = 1e-6
"""No real bias has so small a range. Calibration gives one to a tensor in which it saw only zero and infinity."""
_MASKED = -1e4
_COARSEST_STEP = 2.0
"""Past this, a step of the scores changes a probability more than sevenfold."""


class _Masking(NamedTuple):
    add: Site
    position: int
    """Of the mask among the ADD's operands."""
    softmax: Site

    @property
    def mask(self) -> Spec:
        return self.add.input(self.position)

    @property
    def tensor(self) -> int:
        return self.add.node.inputs[self.position]

    @property
    def has_vanished(self) -> bool:
        return _span(self.mask) < _VANISHED


def _span(spec: Spec) -> float:
    with np.errstate(over="ignore"):
        low, high = representable_range(spec)
    return high - low


def _masking(softmax: Site) -> _Masking | None:
    add = softmax.producer()
    while add and add.op in _PASSING:
        add = add.producer()
    if not add or add.op != "ADD" or not add.is_valid or not all(map(is_quantized, (*add.inputs, add.output))):
        return None
    spans = [_span(spec) for spec in add.inputs]
    if min(spans) < _VANISHED < max(spans):
        return _Masking(add, spans.index(min(spans)), softmax)
    step = add.output.quant.scale if add.output.quant else 0
    is_erasing = step > _COARSEST_STEP and max(spans) > 8 * min(spans)
    return _Masking(add, spans.index(max(spans)), softmax) if is_erasing else None


@check
def quantized_masks(case: Case) -> Iterator[Finding]:
    found = [masking for site in case.valid_sites("SOFTMAX") if (masking := _masking(site))]
    constants = {plan.number: Constants(plan) for plan in case.plans if found}
    found = [each for each in found if not _selects_nothing(each, constants[each.add.plan.number])]
    if not found:
        return
    first, adds = found[0], [masking.add for masking in found]
    mendable = [each for each in found if each.softmax.output.is_static and _still_marks(each)]
    is_zero = (
        first.has_vanished
        and first.tensor in constants[first.add.plan.number].tensors
        and not _selector(first)
        and not _still_marks(first)
    )
    if is_zero:
        title = f"{first.add} adds an attention mask that is all zeros"
        cause = "That is right if no position is masked. If some held -inf in the source model, calibration lost them."
    elif first.has_vanished:
        title = f"{first.add} adds an attention mask that masks nothing"
        cause = (
            f"The mask has {first.mask.quant}, so it is as good as zero, and {first.softmax} attends to every "
            "position. Calibration gives that scale to a mask of -inf."
        ) + (" The file no longer says which positions were masked." if first not in mendable else "")
    else:
        title = f"{first.add} rounds the attention scores away, to make room for a huge mask"
        cause = (
            f"Its output has {first.add.output.quant}, while the scores span only "
            f"{_span(first.add.input(1 - first.position)):.3g}. So {first.softmax} can hardly tell them apart."
        )
    yield Finding(
        rules.QUANTIZED_MASK,
        "note" if is_zero else "warning",
        title,
        cause + other_nodes_text(adds),
        "Use a finite mask in the source model, about -100 for 16 bits and -30 for 8, and quantize again.",
        blamed_node=first.softmax.index,
        repair=_added_in_float(mendable) if mendable else None,
        covers=tuple(site.place for each in found for site in (each.add, each.softmax)),
        **located(adds),
    )


def _origin(masking: _Masking) -> tuple[Site, int]:
    """The first node that reads the mask before it is moved about, and as which operand."""
    site, position = masking.add, masking.position
    while (maker := site.producer(position)) and maker.op in MOVEMENT and maker.op != "CONCATENATION":
        site, position = maker, 0
    return site, position


def _selector(masking: _Masking) -> Site | None:
    site, position = _origin(masking)
    maker = site.producer(position)
    return maker if maker and maker.op in ("SELECT", "SELECT_V2") else None


def _selects_nothing(masking: _Masking, constants: Constants) -> bool:
    """Exporters give a model without padding a mask all the same, whose condition is the same everywhere."""
    select = _selector(masking)
    if not masking.has_vanished or not select or select.node.inputs[0] not in constants.tensors:
        return False
    return np.unique(constants.value(select.node.inputs[0])).size == 1


def _still_marks(masking: _Masking) -> bool:
    """Whether the stored integers still tell the masked positions from the others."""
    (site, position), select = _origin(masking), _selector(masking)
    sources = select.inputs[1:] if select else [site.input(position)]
    marks = (spec.has_value and (real_values(spec, spec.value) < 0).any() for spec in sources)
    return not masking.has_vanished or any(marks)


def _added_in_float(maskings: Sequence[_Masking]) -> Repair:
    def change(masking: _Masking) -> Change:
        def build(b: Editor) -> Ref:
            scores, mask = (
                as_float(b, b.operand(n, masking.add.node)) for n in (1 - masking.position, masking.position)
            )
            if masking.has_vanished:
                mask = b.op("MUL", mask, np.float32(_MASKED / representable_range(masking.mask)[0]))
            total, out = b.op("ADD", scores, mask), masking.softmax.output
            if total.spec.dims != out.dims:
                total = b.op("RESHAPE", total, list(out.shape.static))
            return quantized_like(b, b.op("SOFTMAX", total, beta=masking.softmax.option("beta")), out)

        return Change("", {masking.softmax.index: build}, "requantizes")

    changes, plan = [(masking.softmax, change(masking)) for masking in maskings], maskings[0].add.plan
    pins = any(each.add.output.dims != each.softmax.output.dims for each in maskings) and not plan.number

    def apply(model: Model) -> Model:
        changed = with_changes(model, changes)
        return pinned(changed, input_shapes(plan)) if pins else changed

    meant = ", taking the mask's negative values for -inf" if any(each.has_vanished for each in maskings) else ""
    return Repair(
        f"add the mask and take the SOFTMAX in float32{meant}",
        apply,
        "requantizes",
        baseline=Baseline(lambda model: _as_meant(model, maskings), "the model with its mask as it was meant"),
        pins=pins,
    )


def _as_meant(model: Model, maskings: Sequence[_Masking]) -> Program:
    """Each SOFTMAX reads the scores and the mask themselves."""
    for add, position, softmax in maskings:
        graph, operands = model.subgraphs[add.plan.number], (add.node.inputs[1 - position], add.node.inputs[position])
        nodes = (
            *graph.nodes[: softmax.index],
            replace(softmax.node, inputs=operands),
            *graph.nodes[softmax.index + 1 :],
        )
        model = model.with_subgraph(add.plan.number, replace(graph, nodes=nodes))
    return Program(model, overrides={each.softmax.place: _masked_softmax(each) for each in maskings})


def _masked_softmax(masking: _Masking) -> Op:
    out, beta = masking.softmax.output, masking.softmax.option("beta")

    def prepare(scores: Spec, mask: Spec) -> Prepared:
        def run(x: Array, m: Array) -> Array:
            bias = real_values(mask, m)
            total = real_values(scores, x) + (
                np.where(bias < 0, np.float32(_MASKED), 0) if masking.has_vanished else bias
            )
            total = total.reshape(-1, out.shape.static[-1]) * beta
            powers = np.exp(total - total.max(-1, keepdims=True))
            result = (powers / powers.sum(-1, keepdims=True)).astype(FLOAT32).reshape(shape)
            return quantize(result, out.quant, out.dtype) if out.quant and is_quantized(out) else result

        is_reshaped = masking.add.output.dims != out.dims
        shape = out.shape.static if is_reshaped else np.broadcast_shapes(scores.shape.static, mask.shape.static)
        return Prepared([out.like(shape)], run)

    return Op("SOFTMAX", prepare)


@check
def forced_scales(case: Case) -> Iterator[Finding]:
    filling = case.valid_sites("PADV2", "SELECT", "SELECT_V2")
    fills = [(site, fill) for site in filling if (fill := forcing_fill(site)) is not None]
    if not fills:
        return
    sites, (first, fill) = [site for site, _ in fills], fills[0]
    maker = first.producer() if first.op == "PADV2" else None
    yield Finding(
        rules.FILL_SETS_SCALE,
        "warning",
        f"the fill value {fill:.3g} of {first} sets a scale that rounds the real values away",
        f"The node shares one scale with its operands, and must make room for that value: {first.output.quant}. "
        f"Calibrating again gives the same scale.{other_nodes_text(sites)}",
        "In the source model, fill with a value just beyond the real ones, or use the layer's own padding. Then "
        "quantize again.",
        covers=tuple(each.place for each in (maker, *first.consumers()) if each),
        **located(sites),
    )


@check
def clipped_probabilities(case: Case) -> Iterator[Finding]:
    """Calibration may see only small probabilities, but never a negative one."""
    for site in case.valid_sites("QUANTIZE"):
        maker = site.producer()
        while maker and maker.op in (*MOVEMENT, *_PASSING) and maker.op not in ("CONCATENATION", "PACK"):
            maker = maker.producer()
        if not maker or maker.op not in ("SOFTMAX", "LOGISTIC") or not is_quantized(site.output):
            continue
        low, high = representable_range(site.output)
        if high < 0.9 and low < -high / 2 and site.output.quant and site.output.quant.zero_point:
            yield Finding(
                rules.CLIPPING,
                "warning",
                f"{site} clips every probability above {high:.3g}",
                f"The values of {maker} lie between 0 and 1. This output has {site.output.quant}, which covers "
                f"{low:.3g} to {high:.3g}. Calibration would not give that, so it is likely a placeholder.",
                "Convert again with a float output, or with calibration data.",
                **located([site]),
            )
