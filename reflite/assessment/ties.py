"""A second look at outputs that seem wrong. Rounding may turn a near tie, or move a logit that is nearly 0.

A choice is fair if the values that it chose from are within their bound. So the reference is run again on the runner's
own values at each choice, and the outputs must agree with that run.
"""

from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from reflite.assessment.case import Case
from reflite.backends.protocol import Backend, Run
from reflite.inputs.feed import Call
from reflite.kernels.dtypes import FLOAT16, FLOAT32, Array
from reflite.kernels.numerics.quantization import real_values
from reflite.measure.origins import LINEAR_LAYERS, maker_of, operands_of_choices
from reflite.measure.outputs import FEWEST_VALUES
from reflite.policy.outputs import OutputError, Reading
from reflite.runtime.failure import NodeError
from reflite.runtime.plan import Plan
from reflite.runtime.program import Program
from reflite.runtime.site import Site
from reflite.runtime.steps import Step

_RANKINGS = ("ARG_MAX", "ARG_MIN", "TOPK_V2")


def with_ties_allowed(case: Case, runner: Backend, call: Call, run: Run, reading: Reading) -> list[OutputError] | None:
    """The errors of the values before each choice, and then of the outputs. None if there is nothing to allow for."""
    plan = case.plan_for(call)
    operands, small = operands_of_choices(plan), _small_linear_outputs(plan)
    if not operands and not small:
        return None
    shown = _shown_by(runner, case, call, reading) if operands else {}
    try:
        wanted, own, scales = _rerun(case, call, shown, operands, small)
    except NodeError:
        return None
    before = case.policy.judge(plan, shown, own, reading)
    if any(error.exceeds_bound for error in before):
        return before
    reading = replace(reading, ties_remain=bool(own), least_scales=scales)
    return [*before, *case.policy.judge(plan, run.tensors, wanted, reading)]


def _small_linear_outputs(plan: Plan) -> dict[int, Site]:
    """Such as the one logit of a binary classifier."""
    makers = {tensor: maker_of(plan, tensor) for tensor in plan.graph.outputs}
    return {
        tensor: site
        for tensor, site in makers.items()
        if site and site.op in LINEAR_LAYERS and site.output.is_static and (site.output.size or 0) < FEWEST_VALUES
    }


def _shown_by(runner: Backend, case: Case, call: Call, reading: Reading) -> Mapping[int, Array]:
    shown = dict(runner.run(case.model, call.arrays, keep_all=True).tensors)
    for tensor, value in zip(case.model.main.inputs, call.arrays, strict=True):
        if reading.float16 and value.dtype == FLOAT32:
            with np.errstate(over="ignore"):
                shown[tensor] = value.astype(FLOAT16).astype(FLOAT32)
    return shown


def _rerun(
    case: Case, call: Call, theirs: Mapping[int, Array], operands: set[int], small: Mapping[int, Site]
) -> tuple[dict[int, Array], dict[int, Array], dict[int, float]]:
    """The outputs; our own values of the tensors that were replaced; and the usual size of each small output."""
    program, own, scales = Program(case.model), dict[int, Array](), dict[int, float]()
    frame = program.start(call.arrays)

    def follow(tensor: int, value: Array) -> None:
        # Ids and positions that travel as floats have no ties: they must arrive exactly.
        is_whole = value.dtype == FLOAT32 and np.array_equal(value, np.rint(value))
        if tensor in operands and tensor in theirs and theirs[tensor].shape == value.shape and not is_whole:
            own[tensor] = value
            frame.assign(tensor, theirs[tensor])

    for tensor, value in zip(case.model.main.inputs, call.arrays, strict=True):
        follow(tensor, value)
    for step in program.steps(frame):
        if step.callers:
            continue
        for tensor, value in zip(step.node.outputs, step.outputs, strict=True):
            follow(tensor, value)
        if step.node.op in _RANKINGS and step.node.inputs[0] in own:
            indices = step.node.outputs[-1]
            if indices in theirs and _picks_equal_values(Site(frame.plan, step.number), step, theirs[indices]):
                frame.assign(indices, theirs[indices])
        scales |= {tensor: _usual_size(site, step) for tensor, site in small.items() if site.index == step.number}
    return dict(zip(case.model.main.outputs, frame.outputs, strict=True)), own, scales


def _picks_equal_values(site: Site, step: Step, picked: Array) -> bool:
    """Float16 makes many values equal, and a GPU may then pick any of them."""
    scores, ours = np.asarray(step.inputs[0]), step.outputs[-1]
    axis = -1 if site.op == "TOPK_V2" else int(np.asarray(step.inputs[1]).item())
    if (
        picked.shape != ours.shape
        or picked.dtype != ours.dtype
        or ((picked < 0) | (picked >= scores.shape[axis])).any()
    ):
        return False
    if site.op != "TOPK_V2":
        picked, ours = np.expand_dims(picked, axis), np.expand_dims(ours, axis)
    best, chosen = (np.take_along_axis(scores, indices, axis) for indices in (ours, picked))
    return bool(np.allclose(chosen, best, rtol=2 * np.finfo(FLOAT16).eps, atol=0))


def _usual_size(site: Site, step: Step) -> float:
    """What a sum of these terms comes to when their signs fall at random."""
    x, weights = (real_values(site.input(n), np.asarray(step.inputs[n])).astype(float) for n in (0, 1))
    terms = weights.size / max(site.output.shape.static[-1], 1)
    return float(np.sqrt(terms * np.mean(x**2) * np.mean(weights**2))) if x.size and weights.size else 0.0
