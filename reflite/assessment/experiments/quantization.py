"""Whether quantization kept the model. If not, which nodes lose it, each tested by its effect on the outputs."""

from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from reflite.assessment.case import Case, experiment
from reflite.assessment.quantized.gate import Gate
from reflite.assessment.quantized.meaning import real_program
from reflite.assessment.quantized.originals import quantized_weights
from reflite.assessment.quantized.ranking import (
    Effects,
    huge_channel,
    node_effects,
    rounding_sites,
    scale_cause,
    shares,
)
from reflite.assessment.quantized.rounding import Result, results
from reflite.assessment.quantized.search import searched_repair
from reflite.backends.stored import as_real
from reflite.inputs.feed import Call
from reflite.issues import rules
from reflite.issues.finding import Chain, Finding, located, not_run
from reflite.kernels.dtypes import Array
from reflite.kernels.numerics.quantization import integer_range
from reflite.measure.gap import output_error
from reflite.model.binding import has_quantized_tensors
from reflite.policy.nodes import is_unseeded
from reflite.policy.outputs import percent
from reflite.policy.sizes import are_too_few_levels, is_damage, is_more_than_float16
from reflite.rewrites.change import repair_of, with_kernels
from reflite.rewrites.dequantize import in_float, in_real_numbers, is_quantized, representable_range
from reflite.runtime.failure import NodeError
from reflite.runtime.program import Program
from reflite.runtime.site import Site

_MOST_SUSPECTS = 4
_ROWS = 8
_FEWEST_VALUES = 32
_PLACEHOLDERS = np.array([1, 1 / 127, 1 / 128, 1 / 255, 1 / 256], np.float32)


@experiment
def quantization(case: Case, found: Sequence[Finding]) -> Iterator[Finding]:
    if not (has_quantized_tensors(case.model) or case.float_model) or not case.observed.usable:
        return
    if any(is_unseeded(node) for *_, node in case.model.all_nodes()):
        case.tally.not_examined.append("the loss from quantization, since the outputs are random")
        return
    try:
        yield from _findings(Gate(case), found)
    except NodeError as error:
        gap = f"quantization, since node {error.index} ({error.node.op}) does not run in real numbers"
        case.tally.not_examined.append(gap)
        if _is_gated(case):
            yield not_run(gap, "Compare it with the float model: `reflite diff --against float.tflite`.")


def _is_gated(case: Case) -> bool:
    """Random inputs need not fit the calibration, so their loss says little, unless the user asks for it."""
    return case.feed.is_real_data or case.policy.tolerance is not None or case.float_model is not None


def _findings(gate: Gate, found: Sequence[Finding]) -> Iterator[Finding]:
    case, has_inputs = gate.case, gate.case.feed.is_real_data
    is_gated = _is_gated(case) and bool(gate.tensors)
    if is_gated:
        case.tally.quality.append(f"against {gate.baseline}: {gate.quality}")
    else:
        need = "needs real inputs, and yours are random bytes" if case.feed.is_given_noise else "needs real inputs"
        reason = need if gate.tensors else "does not show in outputs that are whole numbers"
        case.tally.not_examined.append(f"the loss from quantization, which {reason}")
    is_lost = is_gated and not gate.quality.is_kept
    effects = Effects(gate, gate.worst_call if is_gated else 0)
    known = {n for f in found if f.severity != "note" and not f.subgraph for n in (*f.nodes, f.blamed_node)}
    survey = _surveyed(gate, gate.calls[effects.number], known, ranks=is_lost)
    calls = [call.arrays for call in gate.calls]
    yield from (_nonsense(case, result, gate.calls[effects.number].arrays) for result in survey.wrong)
    misfits = list(_misfits(case, calls)) if has_inputs else []
    yield from misfits
    # Calibration cuts off rare values on purpose. That is a fault only if the model is the worse for it.
    cramped = [each for each in survey.cramped if is_lost or not has_inputs or _clipped(each) < _loss(each)]
    tried = [] if misfits else [(effects.of_tensor(result), result) for result in cramped]
    for effect, result in sorted(tried, key=lambda pair: -pair[0])[:1]:
        if is_damage(effect):
            yield _cramped(result, effect, has_inputs)
    if is_lost and (not misfits or case.policy.tolerance is not None):
        loss = _total_loss(gate, effects, survey)
        # Under such a scale the quantizer has also rounded biases away, and only the float model would show that.
        is_unverifiable = case.float_model is None and any(each.rule is rules.FILL_SETS_SCALE for each in found)
        yield replace(loss, repair=None, remedy="Mend the fill value first.") if is_unverifiable else loss


@dataclass
class _Survey:
    """What one pass over the quantized nodes shows, each on its own operands."""

    wrong: list[Result] = field(default_factory=list)
    cramped: list[Result] = field(default_factory=list)
    noise: dict[int, float] = field(default_factory=dict)
    huge_channels: dict[int, str] = field(default_factory=dict)


def _surveyed(gate: Gate, call: Call, known: Collection[int | None], *, ranks: bool) -> _Survey:
    survey, has_inputs = _Survey(), gate.case.feed.is_real_data
    twin = real_program(gate.model, call.arrays) if gate.originals else gate.twin
    for result in results(gate.model, twin, call.arrays):
        index = result.site.index
        if ranks:
            survey.noise[index] = result.noise
            survey.huge_channels[index] = huge_channel(result)
        if index in known or result.site.place in twin.overrides:
            continue
        if is_damage(result.miss):
            survey.wrong = [*survey.wrong, result][:_MOST_SUSPECTS]
        elif is_damage(_loss(result)) and (has_inputs or _is_placeholder(result)):
            survey.cramped = sorted([*survey.cramped, result], key=_loss)[-_MOST_SUSPECTS:]
    if ranks and gate.originals:  # the weights' rounding is noise too
        survey.noise = {result.site.index: result.noise for result in results(gate.model, gate.twin, call.arrays)}
    return survey


def _clipped(result: Result) -> float:
    """What is cut off, as a share of the peak."""
    (low, high), (least, most) = result.limits, result.extremes
    return max(low - least, most - high, 0) / (max(most, -least) or 1)


def _levels(result: Result) -> float:
    least, most = result.extremes
    return (most - least) / result.spec.quant.scale + 1 if result.spec.quant and most > least else np.inf


def _loss(result: Result) -> float:
    if not is_quantized(result.spec) or result.spec.dtype.itemsize > 2:
        return 0.0
    return max(_clipped(result), 1 / _levels(result) if are_too_few_levels(_levels(result)) else 0)


def _is_placeholder(result: Result) -> bool:
    """A round scale on a QUANTIZE, where calibration would have left an odd one."""
    quant = result.spec.quant
    is_round = quant and np.isclose(quant.scale, _PLACEHOLDERS, rtol=1e-5, atol=0).any()
    return bool(is_round) and result.site.op == "QUANTIZE" and result.site.producer() is not None


def _nonsense(case: Case, result: Result, inputs: Sequence[Array]) -> Finding:
    site, meant = Site(case.plan, result.site.index), with_kernels([result.site], in_real_numbers)
    graph = case.model.main
    runs = zip(graph.outputs, Program(case.model).run(inputs), meant(case.model).run(inputs), strict=True)
    errors = [output_error(as_real(a, graph, t), as_real(b, graph, t), rounded=True) for t, a, b in runs]
    effect = max(errors, default=0.0)
    worst = np.abs(np.nan_to_num(result.got - np.clip(result.meant, *result.limits), nan=np.inf)).argmax()
    repair = repair_of([site], in_float)
    matters = is_damage(effect) if case.feed.is_random else is_more_than_float16(effect)
    return Finding(
        rules.KERNEL_NONSENSE,
        "warning" if matters else "note",
        f"{site} does not compute what its op means",
        f"On the same operands, the op in real numbers gives {result.meant.flat[worst]:.4g} where the quantized kernel "
        f"gives {result.got.flat[worst]:.4g}. That is {result.miss:.0%} of its range, which no rounding explains. An "
        "accumulator that overflows does this, and so do scales that the kernel cannot express."
        + (" The inputs were generated." if case.feed.is_random else ""),
        "Leave this node in float when you quantize.",
        proof=f"With only this node in real numbers, the outputs move by {effect:.2g} of their peak.",
        evidence="replayed",
        repair=repair and replace(repair, baseline=meant),
        **located([site]),
    )


def _misfits(case: Case, calls: Sequence[Sequence[Array]]) -> Iterator[Finding]:
    """Inputs that do not fit the range which they were calibrated on."""
    for position, tensor in enumerate(case.model.main.inputs):
        readers = (Site(case.plan, index) for index in case.model.main.consumers.get(tensor, ()))
        site = next((s for s in readers if s.op == "QUANTIZE" and not is_quantized(s.input(0))), None)
        spec, values = site.output if site else case.plan.specs[tensor], [call[position] for call in calls]
        if spec.quant is None or not is_quantized(spec) or spec.dtype.itemsize > 2 or values[0].size < _FEWEST_VALUES:
            continue
        real = np.concatenate(
            [(v if site else (v - float(spec.quant.zero_point)) * spec.quant.scale).ravel() for v in values]
        )
        real = real[~np.isnan(real)]
        if not real.size:
            continue
        (low, high), (first, last) = representable_range(spec), integer_range(spec.dtype)
        levels = round(float(np.clip(real.max(), low, high) - np.clip(real.min(), low, high)) / spec.quant.scale) + 1
        outside = float(np.mean((real < low - spec.quant.scale) | (real > high + spec.quant.scale)))
        if outside > 0.25 or (are_too_few_levels(levels) and real.max() > real.min()):
            name = case.model.main.tensors[tensor].name
            harm = (
                f"{outside:.0%} of them are clipped"
                if outside > 0.25
                else f"they keep {levels} of {last - first + 1} levels"
            )
            yield Finding(
                rules.CALIBRATION_RANGE,
                "warning",
                f"the input {name!r} is not in the range that it was calibrated on",
                f"Its scale covers {low:.4g} to {high:.4g}. Your values go from {real.min():.4g} to {real.max():.4g}, "
                f"so {harm}.",
                "Normalize the input as in calibration, or calibrate again on inputs that are prepared as in the app.",
                evidence="replayed",
                **(located([site]) if site else {}),
            )


def _cramped(result: Result, effect: float, has_inputs: bool) -> Finding:
    (low, high), (least, most), site = result.limits, result.extremes, result.site
    clips = _clipped(result) >= _loss(result)
    placeholder = (
        " Such a round scale looks like a placeholder, and not like calibration." if _is_placeholder(result) else ""
    )
    return Finding(
        rules.CLIPPING if clips else rules.COARSE_SCALE,
        "warning",
        f"{site} clips its values" if clips else f"{site} leaves its values {max(round(_levels(result)), 1)} levels",
        f"Its output has {result.spec.quant}, which covers {low:.4g} to {high:.4g}. On "
        f"{'your' if has_inputs else 'random'} inputs, its values go from {least:.4g} to {most:.4g}.{placeholder}",
        "Calibrate again on inputs like the app's. If the values need that range, give this node a finer scheme.",
        proof=f"With only this tensor rounded, the outputs move by {effect:.2g} of their peak.",
        evidence="replayed",
        **located([site]),
    )


def _total_loss(gate: Gate, effects: Effects, survey: _Survey) -> Finding:
    case, sites = gate.case, rounding_sites(gate)
    losses = node_effects(effects, sites, survey.noise)
    parts = shares(losses)
    ranked = [Site(case.plan, index) for index in losses]
    rows = tuple((s.index, s.op, (percent(parts[s.index]), percent(losses[s.index]))) for s in ranked[:_ROWS])
    cause = [f"That is against {gate.baseline}."]
    if len(gate.calls) > 1:
        cause.append(f"The nodes are ranked on {gate.quality.worst.name}, which has the largest error.")
    weights = quantized_weights(case.model)
    is_foreign = case.float_model is not None and 2 * len(weights - gate.originals.keys()) > len(weights)
    if is_foreign:
        cause.append("Most weights are not the float model's, rounded. Check that it is the one that was quantized.")
    elif ranked:
        cause.append(scale_cause(ranked[0], survey.huge_channels))
    is_sure = case.feed.is_real_data or case.policy.tolerance is not None
    return Finding(
        rules.QUANTIZATION_LOSS,
        "warning" if is_sure else "note",
        f"quantization loses the model: {gate.quality}",
        " ".join(filter(None, cause)),
        "Give the nodes that lose most a finer scheme: dynamic range, int16 activations or float.",
        proof=f"Each row has only that node quantized, in {gate.baseline}. {len(losses):,} of {len(sites):,} "
        f"nodes were tried{'' if is_sure else ', on random inputs'}.",
        chain=Chain(("share", "loss alone"), rows, is_path=False, shares=tuple(parts.items())),
        evidence="replayed",
        repair=None if is_foreign or not sites else searched_repair(gate, sites, losses),
        **(located(ranked[:1]) if ranked and not is_foreign else {}),
    )
