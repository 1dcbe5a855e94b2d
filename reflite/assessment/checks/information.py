"""Information that the file has lost: an input that no output depends on, and weights that have collapsed."""

from collections.abc import Iterator

import numpy as np

from reflite.assessment.case import Case, check
from reflite.issues import rules
from reflite.issues.finding import Finding, located, other_nodes_text
from reflite.kernels.dtypes import Array
from reflite.kernels.numerics.quantization import real_values
from reflite.kernels.spec import Spec
from reflite.model.edit import has_effects
from reflite.policy.outputs import percent
from reflite.rewrites.dequantize import is_quantized
from reflite.runtime.plan import Plan
from reflite.runtime.site import Site, sites_of

_LAYERS = ("FULLY_CONNECTED", "CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "CONV_3D")
_KEEPING_CHANNELS = ("QUANTIZE", "DEQUANTIZE", "CAST", "RESHAPE", "RELU", "RELU6", "TANH", "LOGISTIC")
_FEWEST_WEIGHTS = 64
_ROWS_READ = 64
"""Enough to judge a layer by, without reading all of a large file."""
_ALL: Array = np.ones(1, bool)


@check
def ignored_inputs(case: Case) -> Iterator[Finding]:
    """With a single input, the outputs are constant, which a run shows."""
    graph = case.model.main
    if len(graph.inputs) < 2 or case.plan.errors:
        return
    live = _live_channels(case.plan)
    for position, tensor in enumerate(graph.inputs):
        if tensor in live and live[tensor].any():
            continue
        is_read = tensor in live
        yield Finding(
            rules.IGNORED_INPUT,
            "warning" if is_read else "note",
            f"no output depends on input {position}, {graph.tensors[tensor].name!r}",
            f"Every path from {graph.tensors[tensor].name!r} to an output goes through weights that are all zero."
            if is_read
            else f"No node that leads to an output reads {graph.tensors[tensor].name!r}.",
            "If it should matter, check that its weights were loaded, and that the export did not trace a constant "
            "in its place.",
        )


def _live_channels(plan: Plan) -> dict[int, Array]:
    """For each tensor that leads to an output, the places on its last axis that can change one."""
    live = dict.fromkeys(plan.graph.outputs, _ALL)
    for site in reversed(list(sites_of(plan))):
        results = [live[tensor] for tensor in site.node.outputs if tensor in live]
        if has_effects(plan.graph, site.node):
            masks = [_ALL] * len(site.node.inputs)
        elif not results:
            continue
        elif any(result.any() for result in results):
            masks = _read_channels(site, results[0])
        else:
            masks = [~_ALL] * len(site.node.inputs)
        for tensor, mask in zip(site.node.inputs, masks, strict=True):
            live[tensor] = live.get(tensor, ~_ALL) | mask
    return live


def _read_channels(site: Site, result: Array) -> list[Array]:
    masks = [_ALL] * len(site.node.inputs)
    if not site.is_valid or not all(spec.dims and spec.dims[-1] for spec in (*site.inputs[:1], site.output)):
        return masks
    channels = site.input(0).shape[-1] if site.has_input(0) else None
    if site.op in ("FULLY_CONNECTED", "CONV_2D") and (weights := _weights(site)) and weights.shape[-1] == channels:
        masks[0] = np.asarray(_steps(weights, weights.value).reshape(-1, weights.value.shape[-1]).any(0))
    elif site.op == "MUL" and any(spec.constant and not real_values(spec, spec.value).any() for spec in site.inputs):
        return [~_ALL] * len(masks)
    elif site.op == "CONCATENATION" and site.option("axis") in (-1, site.output.rank - 1) and result.size > 1:
        return np.split(result, np.cumsum([spec.shape[-1] or 0 for spec in site.inputs[:-1]]))
    elif site.op in _KEEPING_CHANNELS and site.output.shape[-1] == channels:
        masks[0] = result
    return masks


def _weights(site: Site) -> Spec | None:
    """As they are stored, also where a DEQUANTIZE unpacks them."""
    maker = site.producer(1)
    spec = maker.input(0) if maker and maker.op == "DEQUANTIZE" else site.input(1)
    return spec if spec.constant and not spec.sparse and spec.rank > 1 else None


def _steps(weights: Spec, stored: Array) -> Array:
    """How far each is from zero: in steps if they are quantized."""
    zero = weights.quant.zero_point if weights.quant and is_quantized(weights) else 0
    if weights.quant and is_quantized(weights) and (weights.quant.zero_points != zero).any():
        return np.ones(stored.shape, np.float32)  # each channel has its own zero, so nothing is claimed
    with np.errstate(invalid="ignore"):  # a damaged file may hold a signalling NaN
        return np.asarray(np.abs(stored.astype(np.float32) - zero))


@check
def collapsed_weights(case: Case) -> Iterator[Finding]:
    empty, crushed = [], []
    for site in case.valid_sites(*_LAYERS):
        weights = _weights(site)
        if weights is None or (weights.size or 0) < _FEWEST_WEIGHTS:
            continue
        steps = _steps(weights, weights.value[:: max(len(weights.value) // _ROWS_READ, 1)])
        if not steps.any() and not _steps(weights, weights.value).any():
            empty.append(site)
        elif is_quantized(weights) and _is_crushed(steps):
            crushed.append((site, float(np.mean(steps == 0))))
    if empty:
        yield Finding(
            rules.COLLAPSED_WEIGHTS,
            "note",
            f"the weights of {empty[0]} are all zero",
            f"Its result is only its bias, whatever its input is.{other_nodes_text(empty)}",
            "Check that the weights were loaded before the export. Some layers start at zero, and are then trained.",
            **located(empty),
        )
    if crushed:
        sites = [site for site, _ in crushed]
        yield Finding(
            rules.COLLAPSED_WEIGHTS,
            "warning",
            f"the weights of {sites[0]} have collapsed: {percent(crushed[0][1])} of them are rounded to zero",
            f"A few large weights set the scale, and leave most others three levels.{other_nodes_text(sites)}",
            "Quantize this layer with a scale for each block, or with more bits. --float-model measures the loss.",
            **located(sites),
        )


def _is_crushed(steps: Array) -> bool:
    """Pruning also leaves zeros, but the weights that it keeps are the large ones. Ternary weights have no outliers."""
    zeros, ones, larger = (float(np.mean(each)) for each in (steps == 0, steps == 1, steps > 1))
    return zeros > 0.5 and ones > larger and steps.max() >= 7
