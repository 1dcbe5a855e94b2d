"""Where float16 runs out of range or precision on the GPU."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from reflite.assessment.case import Case, Code, check, experiment
from reflite.inputs.feed import Call
from reflite.issues.finding import Finding, listed, located, other_nodes_text, sentence
from reflite.kernels.dtypes import FLOAT32
from reflite.model.walk import upstream
from reflite.policy.nodes import COARSE, DAMAGE, computes_in_steps
from reflite.rewrites.float16 import clamping_repair, scaling_repair
from reflite.runtime.failure import NodeError
from reflite.runtime.program import Program
from reflite.runtime.site import Site

if TYPE_CHECKING:
    from reflite.precision.blame import Blame, Fault

RUNS_OF_AN_EMULATION = 30
"""What emulating float16 costs, in plain runs."""
_RANDOM = " This rests on random inputs: give real ones with --input."
_PRECISE = "Turn precision loss off in the delegate's options"


def _runs_in_float16(case: Case) -> bool:
    return case.target.uses_float16 and case.verdict.outcome in ("full", "partial")


@check(
    float16_constant=Code(
        "A constant is beyond float16's range, so the GPU makes it infinity or zero.", effect="harmless"
    )
)
def constants(case: Case) -> Iterator[Finding]:
    if not _runs_in_float16(case):
        return
    from reflite.precision.constants import constant_faults

    faults = constant_faults(case.target.emulator(case.model, case.feed.shapes))
    for kind in ("overflow", "underflow"):
        if alike := [fault for fault in faults if fault.kind == kind]:
            sites = [Site(case.plan, fault.node) for fault in alike]
            masks = [
                (0, fault.tensor)
                for fault in alike
                if case.plan.specs[fault.tensor].dtype == FLOAT32 and kind == "overflow"
            ]
            yield Finding(
                "float16-constant",
                "warning" if kind == "overflow" else "note",
                f"{sites[0]} has a constant that float16 cannot hold",
                sentence(alike[0].text) + other_nodes_text(sites),
                f"{_PRECISE}, or use a mask of about -1e4 and an epsilon of at least 1e-4.",
                repair=clamping_repair(case.plans, masks),
                **located(sites),
            )


@experiment(
    float16_overflow=Code(
        "A value passes 65504 in float16. The result can be infinity, NaN or clean zeros.", effect="wrong"
    ),
    float16_drift=Code(
        "Float16 rounding or underflow moves an output by more than 2% of its peak (10% in a quantized model), or "
        "than --tolerance.",
        effect="wrong",
    ),
)
def values(case: Case, found: Sequence[Finding]) -> Iterator[Finding]:
    if case.target.uses_float16 and case.verdict.delegates_bodies:
        case.tally.not_examined.append("float16 in the subgraphs that are called, of which the GPU takes a part")
    if not _runs_in_float16(case):
        return
    from reflite.precision.blame import are_all_nan, blame

    most = max(case.observed.spare_runs // RUNS_OF_AN_EMULATION, 1) if case.feed.stream else 1
    if case.feed.stream and most < case.feed.call_count():
        case.tally.not_examined.append(f"float16 on all but {most:,} of the samples (raise --limit experiment-work)")

    if case.feed.keeps_state:
        case.tally.not_examined.append("float16 in the state that builds up from call to call")

    def emulated(call: Call, by_node: bool = False) -> tuple[Call, "Blame", bool]:
        """The last says whether float32 gives any number to compare with."""
        emulator = case.target.emulator(case.model, [value.shape for value in call.arrays])
        result, wanted = blame(emulator, call.arrays, case.target.precision or "fp16", by_node=by_node)
        return call, result, not are_all_nan(wanted)

    try:
        runs = map(emulated, islice(case.feed.calls(case.seed), most))
        call, result, is_telling = max(runs, key=lambda run: (run[1].error, run[2]))
        result = emulated(call, by_node=True)[1] if result.error > _allowed(case) else result
    except NodeError as error:
        title = "the model does not run, so its float16 arithmetic was not examined"
        yield Finding("not-analyzed", "note", title, sentence(error.reason), "Give valid inputs with --input.")
        return
    if not (is_telling or result.error):
        case.tally.not_examined.append("float16, since the outputs are all NaN in float32 too")
        return
    overflow = result.first("overflow")
    matters, where = result.error > _allowed(case), (f" That is on {call.name}, the worst." if case.feed.stream else "")
    case.tally.targets.append(f"{case.target} ({result.error:.2g} of the peak from float32)")
    case.tally.float16_error = max(result.error, case.tally.float16_error or 0)
    if overflow and (overflow.place != "constant" or matters):
        yield replace(finding := _overflow(case, result, overflow), proof=finding.proof + where)
    elif matters and result.nodes:
        yield replace(finding := _drift(case, result), proof=finding.proof + where)


def _allowed(case: Case) -> float:
    if case.tolerance is not None:
        return case.tolerance
    return DAMAGE if computes_in_steps(case.model.main) else COARSE


def _effect(case: Case, result: "Blame") -> str:
    moved = "hold NaN or infinity" if result.error == np.inf else f"are off by {result.error:.2g} of their peak"
    return f"Emulated in {result.precision}, the outputs {moved}." + _RANDOM * case.feed.is_random


def _overflow(case: Case, result: "Blame", fault: "Fault") -> Finding:
    site, nan = Site(case.plan, fault.node), result.first("nan")
    later = f" The first NaN comes only at {Site(case.plan, nan.node)}." if nan and nan.node > fault.node else ""
    matters = result.error > _allowed(case)
    return Finding(
        "float16-overflow",
        "note" if not matters else "warning" if case.feed.is_random else "error",
        f"{site} is the first to overflow float16",
        sentence(fault.text) + later,
        f"{_PRECISE}. `reflite gpu --precision {result.precision} --tolerance 0.01` lists the nodes that need float32.",
        proof=_effect(case, result),
        blamed_node=nan.node if nan else None,
        repair=scaling_repair(case.plan, _peaks(case, result)) if matters else None,
        **located([site]),
    )


def _peaks(case: Case, result: "Blame") -> dict[int, float]:
    """The max absolute value in each float tensor that the GPU computes, over all samples, had it enough range."""
    program, on_gpu, peaks = Program(case.model), {node.index for node in result.nodes}, dict[int, float]()
    for call in case.feed.calls(case.seed):
        for step in program.steps(program.start(call.arrays)):
            for tensor, value in zip(step.node.outputs, step.outputs, strict=True):
                if not step.callers and step.number in on_gpu and value.dtype == FLOAT32:
                    peaks[tensor] = max(float(np.abs(value).max(initial=0)), peaks.get(tensor, 0))
    return peaks


def _drift(case: Case, result: "Blame") -> Finding:
    graph = case.model.main
    worst_output = max(result.outputs, key=lambda output: output.error).tensor
    above = upstream(graph, graph.producers[worst_output]) if worst_output in graph.producers else set()
    ranked = sorted(result.nodes, key=lambda node: (node.index not in above, -node.own_error))[:3]
    sites = [Site(case.plan, node.index) for node in ranked]
    errors = listed([f"{node.own_error:.2g} at {site}" for node, site in zip(ranked, sites, strict=True)])
    underflow = result.first("underflow")
    return Finding(
        "float16-drift",
        "warning",
        f"{sites[0]} loses the most precision in float16",
        f"Nothing overflows. The largest own errors, as a share of the peak, are {errors}."
        + (f" At node {underflow.node}, {underflow.text}." if underflow else ""),
        f"{_PRECISE}. `reflite gpu --precision {result.precision} --tolerance 0.01` lists the nodes that need float32.",
        proof=_effect(case, result),
        **located(sites[:1]),
    )
