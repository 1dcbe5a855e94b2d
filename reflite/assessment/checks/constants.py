"""Constants, scales and state that do harm without an error, and that the file alone shows."""

from collections.abc import Iterator

import numpy as np

from reflite.assessment.case import Case, check, shape_chain
from reflite.issues import rules
from reflite.issues.finding import Chain, Finding, listed, located, other_nodes_text
from reflite.kernels.dtypes import FLOAT16, INT8, UINT8
from reflite.policy.sizes import are_too_few_levels
from reflite.rewrites.change import repair_of
from reflite.rewrites.constants import BIAS_OPERAND, Constants, flat_bias, has_wide_bias
from reflite.rewrites.dequantize import MOVEMENT, split_scale
from reflite.rewrites.float16 import clamping_repair
from reflite.runtime.site import Site


@check
def bias_rank(case: Case) -> Iterator[Finding]:
    if sites := [site for site in case.valid_sites(*BIAS_OPERAND) if has_wide_bias(site)]:
        claims = (*case.log.of("arm_nn"), *(claim for claim in case.log.of("xnnpack") if claim.op == sites[0].op))
        constants = {plan.number: Constants(plan) for plan in case.plans}
        yield Finding(
            rules.BIAS_RANK,
            "error" if claims else "warning",
            f"{sites[0]} has a bias of shape {sites[0].input(BIAS_OPERAND[sites[0].op]).shape} instead of rank 1",
            "Folding a [1,1] scalar into a layer broadcasts its bias. The builtin kernels do not mind, but XNNPACK in "
            f"2.8 to 2.15 skips the node, and Arm NN is reported to refuse it.{other_nodes_text(sites)}",
            "Give such scalars the shape [] in the source model.",
            repair=repair_of(sites, lambda site: flat_bias(site, constants[site.plan.number])),
            claims=claims,
            own_effect="fails" if claims else None,
            **located(sites),
        )


@check
def shared_scale(case: Case) -> Iterator[Finding]:
    crushed = {
        end.index: (start, end)
        for start in case.valid_sites("LOGISTIC", "SOFTMAX")
        if (end := _first_lossy_reader(start))
    }
    for start, end in list(crushed.values())[:1]:
        sites, scale = [site for _, site in crushed.values()], end.output.quant.scale if end.output.quant else 0
        path = shape_chain({"": end.plan}, start.index, end.index).rows
        yield Finding(
            rules.SHARED_SCALE,
            "warning",
            f"{end} rounds probabilities to steps of {scale:.3g}",
            f"The values of {start} lie between 0 and 1. They are put on one scale "
            f"with far larger values, such as boxes in pixels, which leaves them {int(1 / scale) + 1} of 256 levels."
            + other_nodes_text(sites),
            "Normalize the boxes to 0..1, or give scores and boxes separate outputs, and quantize again.",
            chain=Chain(("output",), tuple((i, op, (str(Site(end.plan, i).output.quant),)) for i, op, _ in path)),
            repair=repair_of(sites[:1], split_scale),
            **located(sites),
        )


def _first_lossy_reader(start: Site) -> Site | None:
    """The first node that only moves or requantizes these values, and leaves them too few levels."""
    pending, seen = [start], {start.index}
    while pending:
        site = pending.pop()
        quant = site.output.quant
        if quant is None or site.output.dtype not in (INT8, UINT8):
            continue
        if are_too_few_levels(1 / quant.scale if quant.scale else np.inf):
            return None if site is start else site
        readers = [
            r for r in site.consumers() if r.index not in seen and r.is_valid and r.op in (*MOVEMENT, "QUANTIZE")
        ]
        seen.update(reader.index for reader in readers)
        pending += readers
    return None


@check
def infinite_weights(case: Case) -> Iterator[Finding]:
    def overflowed(site: Site) -> bool:
        x = site.input(0)
        # A padding of minus infinity is meant. Comparing bits is much quicker than float16 arithmetic.
        meant = all(reader.op == "PADV2" for reader in site.consumers())
        return x.constant and x.dtype == FLOAT16 and not meant and bool((x.value.view(np.uint16) << 1 == 0xF800).any())

    if sites := [site for site in case.valid_sites("DEQUANTIZE") if overflowed(site)]:
        yield Finding(
            rules.INFINITE_WEIGHTS,
            "warning",
            f"{sites[0]} unpacks a float16 constant that holds infinity",
            f"A value beyond 65504, usually a mask, overflowed when the weights were halved. It goes to "
            f"{listed(sites[0].consumers()) or 'an output'}; where it meets a zero or another infinity, the result is "
            f"NaN, on the CPU too.{other_nodes_text(sites)}",
            "Use a mask of about -1e4 in the source model.",
            repair=clamping_repair(case.plans, [(site.plan.number, site.node.inputs[0]) for site in sites]),
            **located(sites),
        )


@check
def stateful(case: Case) -> Iterator[Finding]:
    if sites := [s for s in case.sites() if s.op == "ASSIGN_VARIABLE" or any(spec.variable for spec in s.inputs)]:
        yield Finding(
            rules.STATEFUL,
            "note",
            f"{sites[0]} keeps state between calls",
            f"The same input can give another result each time.{other_nodes_text(sites)}",
            "Between sequences, call reset_all_variables(); resource variables need a new interpreter.",
            **located(sites),
        )
