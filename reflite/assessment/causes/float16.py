"""Where float16 runs out of range or precision on the GPU."""

from dataclasses import replace

import numpy as np

from reflite.assessment.case import Case
from reflite.assessment.trials import Trial
from reflite.issues import rules
from reflite.issues.finding import Finding, listed, located, sentence
from reflite.kernels.dtypes import FLOAT32
from reflite.model.walk import upstream
from reflite.precision.blame import Blame, Fault
from reflite.rewrites.float16 import scaling_repair
from reflite.runtime.program import Program
from reflite.runtime.site import Site

_SHARE_EXPLAINED = 1 / 3
"""Float16 gets the blame if emulating it alone gives this much of the error."""


def float16_fault(case: Case, trial: Trial, proof: str) -> Finding | None:
    """None if float16 does not explain the error."""
    assert trial.call and trial.worst
    blame = case.blame(trial.variant, trial.call)
    if not blame.nodes or blame.error < _SHARE_EXPLAINED * min(trial.error, trial.worst.bound):
        return None
    overflow = blame.first("overflow")
    finding = _overflow(case, blame, overflow) if overflow else _drift(case, blame, trial.worst.tensor)
    if case.target.precision is None:
        finding = replace(finding, cause=f"{finding.cause} No precision was named, and most apps use float16.")
    if trial.variant.device and not case.target.device:
        finding = replace(finding, title=f"{finding.title}, on {trial.variant.device.title()}")
    return replace(finding, proof=proof, evidence="measured" if trial.runner.is_real else "replayed")


def _remedy(blame: Blame) -> str:
    return (
        "Turn precision loss off in the delegate's options. "
        f"`reflite gpu --precision {blame.precision} --tolerance 0.01` lists the nodes that need float32."
    )


def _overflow(case: Case, blame: Blame, fault: Fault) -> Finding:
    site, nan = Site(case.plan, fault.node), blame.first("nan")
    later = f" The first NaN comes only at {Site(case.plan, nan.node)}." if nan and nan.node > fault.node else ""
    return Finding(
        rules.FLOAT16_OVERFLOW,
        "warning" if case.feed.is_random else "error",
        f"{site} is the first to overflow float16",
        sentence(fault.text) + later,
        _remedy(blame),
        blamed_node=nan.node if nan else None,
        repair=scaling_repair(case.plan, _peaks(case, blame)),
        **located([site]),
    )


def _peaks(case: Case, blame: Blame) -> dict[int, float]:
    """The max absolute value in each float tensor that the GPU computes, over all samples, had it enough range."""
    program, on_gpu, peaks = Program(case.model), {node.index for node in blame.nodes}, dict[int, float]()
    for sample in case.observed.samples():
        for step in program.steps(program.start(sample.call.arrays)):
            for tensor, value in zip(step.node.outputs, step.outputs, strict=True):
                if not step.callers and step.number in on_gpu and value.dtype == FLOAT32:
                    peaks[tensor] = max(float(np.abs(value).max(initial=0)), peaks.get(tensor, 0))
    return peaks


def _drift(case: Case, blame: Blame, output: int) -> Finding:
    graph = case.model.main
    above = upstream(graph, graph.producers[output]) if output in graph.producers else set()
    ranked = sorted(blame.nodes, key=lambda node: (node.index not in above, -node.own_error))[:3]
    sites = [Site(case.plan, node.index) for node in ranked]
    errors = listed([f"{node.own_error:.2g} at {site}" for node, site in zip(ranked, sites, strict=True)])
    cause = f"Nothing overflows. The largest own errors, as a share of the peak, are {errors}."
    if underflow := blame.first("underflow"):
        cause += f" At node {underflow.node}, {underflow.text}."
    title = f"{sites[0]} loses the most precision in float16"
    return Finding(rules.FLOAT16_DRIFT, "warning", title, cause, _remedy(blame), **located(sites[:1]))
