"""Outputs that stay the same whatever the inputs are."""

from collections.abc import Iterator, Sequence

from reflite.assessment.case import Case, experiment
from reflite.assessment.reference import is_finite
from reflite.compare.lockstep import Streamed, is_identical, lockstep
from reflite.inputs.feed import Call
from reflite.issues import rules
from reflite.issues.finding import Finding, listed, located
from reflite.kernels.numerics.quantization import real_values
from reflite.model.walk import upstream
from reflite.runtime.program import Program
from reflite.runtime.site import Site

_WEIGHTED = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "CONV_3D", "FULLY_CONNECTED", "BATCH_MATMUL", "MUL")


@experiment
def constant_outputs(case: Case, found: Sequence[Finding]) -> Iterator[Finding]:
    """One constant output among others is common: a count, or the anchors."""
    samples = case.observed.all_calls()
    first, others = next(samples, None), []
    if not first or not first.outputs or not all(map(is_finite, first.outputs)) or case.feed.keeps_state:
        return
    for call, outputs in samples:
        if not all(map(is_identical, outputs, first.outputs)):
            return
        if not all(map(is_identical, call.arrays, first.call.arrays)):
            others.append(call)
    if not others:
        return
    case.tally.not_examined.append("values that differ, since every output was the same on all inputs")
    site = _where_it_is_lost(case, first.call, others[0]) if case.observed.spare_runs >= 2 else None
    if site and site.op == "SHAPE":
        return
    zeros = (
        site and site.op in _WEIGHTED and any(s.has_value and not real_values(s, s.value).any() for s in site.inputs)
    )
    faults = [finding for finding in found if finding.severity != "note"]
    if site and any(site.index in fault.nodes or site.place in fault.covers for fault in faults):
        return
    is_sure = zeros or not case.feed.is_random
    where = " That node reads different values, and gives the same result." if site else ""
    yield Finding(
        rules.CONSTANT_OUTPUT,
        "warning" if is_sure else "note",
        f"{site} loses the input, so the outputs ignore it" if site else "the outputs ignore the input",
        f"They are the same for {listed([call.name for call in (first.call, *others)])}, whose inputs differ.{where}"
        + (" Its weights are all zero." if zeros else ""),
        "Check that the weights were loaded before the export."
        if zeros
        else "Check the inputs' range and normalization."
        if is_sure
        else "Generated inputs may just be too far from real ones. Give some with --samples.",
        evidence="replayed",
        **(located([site]) if site else {}),
    )


def _where_it_is_lost(case: Case, one: Call, other: Call) -> Site | None:
    """The last node above an output that reads different values and gives the same."""
    graph = case.model.main
    above = {index for t in graph.outputs if t in graph.producers for index in upstream(graph, graph.producers[t])}
    differing = {t for t, a, b in zip(graph.inputs, one.arrays, other.arrays, strict=True) if not is_identical(a, b)}
    lost = None
    for pair in lockstep(Program(case.model), one.arrays, Streamed(Program(case.model), other.arrays), follow=False):
        changed = {
            t for t, value in pair.ours.items() if not value.dtype.names and not is_identical(value, pair.theirs[t])
        }
        if not changed and pair.site.index in above and not differing.isdisjoint(pair.site.node.inputs):
            lost = Site(case.plan, pair.site.index)
        differing |= changed
    return lost
