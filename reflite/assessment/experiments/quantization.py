"""Compare each quantized node with what it means, and test each suspect by its effect on the outputs."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from reflite.assessment.case import Case, experiment
from reflite.assessment.quantized.meaning import has_quantized_tensors, real_twin
from reflite.assessment.quantized.mixed import kept_in_float
from reflite.assessment.quantized.rounding import Result, Roundings, distance, is_rounding, results
from reflite.issues import rules
from reflite.issues.finding import Chain, Finding, located, not_run
from reflite.kernels.dtypes import Array
from reflite.kernels.numerics.quantization import integer_range
from reflite.policy.sizes import are_too_few_levels, is_damage, is_more_than_float16, quantization_bound
from reflite.rewrites.change import repair_of, with_kernels
from reflite.rewrites.dequantize import MOVEMENT, in_float, in_real_numbers, is_quantized, representable_range
from reflite.runtime.failure import NodeError
from reflite.runtime.program import Program
from reflite.runtime.site import Site, sites_of

_MOST_SUSPECTS = 4
_ROWS = 8
_FEWEST_VALUES = 32
_PLACEHOLDERS = np.array([1, 1 / 127, 1 / 128, 1 / 255, 1 / 256], np.float32)


@experiment
def quantization(case: Case, found: Sequence[Finding]) -> Iterator[Finding]:
    if not has_quantized_tensors(case.model) or not case.observed.usable:
        return
    if any(is_quantized(spec) for site in case.valid_sites("CAST") for spec in (site.input(0), site.output)):
        case.tally.not_examined.append("quantization, since a CAST works on a quantized tensor's stored integers")
        return
    calls = [sample.call.arrays for sample in case.observed.samples()]
    try:
        yield from _findings(case, found, calls)
    except NodeError as error:
        gap = f"quantization, since node {error.index} ({error.node.op}) has no float form"
        case.tally.not_examined.append(gap)
        if case.policy.tolerance is not None:
            yield not_run(gap, "Compare it with the float model: `reflite diff --against float.tflite`.")


def _findings(case: Case, found: Sequence[Finding], calls: list[list[Array]]) -> Iterator[Finding]:
    model, has_inputs, twin = case.model, not case.feed.is_random, real_twin(case.model)
    known = {n for f in found if f.severity != "note" and not f.subgraph for n in (*f.nodes, f.blamed_node)}
    wrong: dict[int, Result] = {}
    cramped: dict[int, Result] = {}
    for result in (r for inputs in calls for r in results(model, twin, inputs) if r.site.index not in known):
        if is_damage(result.miss) and len(wrong) < _MOST_SUSPECTS:
            wrong.setdefault(result.site.index, result)
        elif is_damage(_loss(result)) and (has_inputs or _is_placeholder(result)):
            cramped[result.tensor] = max(cramped.get(result.tensor, result), result, key=_loss)
            cramped = {r.tensor: r for r in sorted(cramped.values(), key=_loss)[-2 * _MOST_SUSPECTS :]}
    yield from (_nonsense(case, result, calls) for result in wrong.values())
    if has_inputs and (misfits := list(_misfits(case, calls))):
        yield from misfits
        cramped = {}
    if not (cramped or has_inputs or case.policy.tolerance is not None):
        case.tally.not_examined.append("the loss from quantization, which needs real inputs")
        return
    roundings = Roundings(model, real_twin(model, case.float_model) if case.float_model else twin, calls)
    effects = [(roundings.of_tensor(result), result) for result in cramped.values()]
    for effect, result in sorted(effects, key=lambda pair: -pair[0])[:1]:
        if is_damage(effect):
            yield _cramped(result, effect, has_inputs)
    if has_inputs or case.policy.tolerance is not None:
        yield from _total_loss(case, roundings)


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


def _nonsense(case: Case, result: Result, calls: Sequence[Sequence[Array]]) -> Finding:
    site, meant = Site(case.plan, result.site.index), with_kernels([result.site], in_real_numbers)
    effect = distance(Program(case.model), meant(case.model), calls)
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
        f"{'your' if has_inputs else 'generated'} inputs, its values go from {least:.4g} to {most:.4g}.{placeholder}",
        "Calibrate again on inputs like the app's. With --tolerance, `reflite fix` keeps the worst nodes in float.",
        proof=f"With only this tensor rounded, the outputs move by {effect:.2g} of their peak.",
        evidence="replayed",
        **located([site]),
    )


def _total_loss(case: Case, roundings: Roundings) -> Iterator[Finding]:
    error, tolerance = roundings.error_of(Program(case.model)), case.policy.tolerance
    weights = "" if case.float_model else ", with the weights as they were rounded"
    case.tally.targets.append(f"the model in real numbers ({error:.2g} of the peak away)")
    sites = [site for site in sites_of(case.plan) if is_rounding(site) and not all(s.constant for s in site.inputs)]
    if error <= quantization_bound(tolerance) or not sites:
        return
    runs = case.observed.spare_runs // len(roundings.calls) // (1 if tolerance is not None else 4)
    tried = sorted(sites, key=lambda site: site.op in MOVEMENT)[: max(runs // 2, 1)]
    if len(tried) < len(sites):
        case.tally.not_examined.append(
            f"the effect of {len(sites) - len(tried):,} quantized nodes (raise --limit experiment-work)"
        )
    effects = {site.index: roundings.of_node(site) for site in tried}
    ranked = sorted(sites, key=lambda site: -effects.get(site.index, 0))
    repair, proof = (None, "") if tolerance is None else kept_in_float(roundings, ranked, tolerance, runs // 2)
    rows = tuple((s.index, s.op, (f"{effects[s.index]:.2g}",)) for s in ranked[:_ROWS] if s.index in effects)
    yield Finding(
        rules.QUANTIZATION_LOSS,
        "note" if tolerance is None else "warning",
        f"quantization moves the outputs by {error:.2g} of their peak, most of all at {ranked[0]}",
        f"That is against the same model in real numbers{weights}, on the worst of "
        f"{'the generated' if case.feed.is_random else 'your'} inputs. Each row gives the error with only that "
        "node quantized.",
        "Quantize those nodes to 16 bits, or leave them in float."
        + (" With --tolerance, `reflite fix` keeps the fewest in float that reach it." if tolerance is None else ""),
        proof=proof,
        chain=Chain(("effect",), rows, is_path=False),
        evidence="replayed",
        repair=repair,
        **located(ranked[:1]),
    )
