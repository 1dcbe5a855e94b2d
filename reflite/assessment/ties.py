"""A second look at outputs that seem wrong. Rounding may turn a near tie, or move a logit that is nearly 0.

A choice is fair if the values that it chose from are within their bound. So the reference is run again on the runner's
own values at each choice, and the outputs must agree with that run.
"""

from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from reflite.assessment.case import Case
from reflite.backends.protocol import Backend, Run
from reflite.inputs.feed import Call
from reflite.kernels.dtypes import FLOAT16, FLOAT32, INT32, Array
from reflite.kernels.numerics.quantization import real_values
from reflite.measure.origins import RANKINGS, after_readers, operands_of_choices
from reflite.measure.terms import small_sums, usual_size
from reflite.model.graph import Model
from reflite.policy.outputs import OutputError, Reading, scale_of_a_sum
from reflite.runtime.failure import NodeError
from reflite.runtime.program import Program
from reflite.runtime.site import Site, sites_of
from reflite.runtime.steps import Step


class _Rerun(NamedTuple):
    outputs: dict[int, Array]
    theirs: Mapping[int, Array]
    own: dict[int, Array]
    """Our own values of the tensors that were replaced by theirs."""
    scales: dict[int, float]
    """The usual size of each small output."""


class SecondLook(ExitStack):
    """At the consecutive calls of one runner. It runs only when an output seems wrong, and then catches up."""

    def __init__(self, case: Case, runner: Backend) -> None:
        super().__init__()
        self._case, self._runner = case, runner
        self._program = Program(case.model)
        self._session: Backend | None = None
        self._behind: list[Call] = []

    def skip(self, call: Call) -> None:
        if self._case.feed.keeps_state:
            self._behind.append(call)

    def errors(self, call: Call, run: Run, reading: Reading) -> list[OutputError] | None:
        """Those of the values before each choice, and then of the outputs. None if there is nothing to allow for."""
        plan, policy = self._case.plan_for(call), self._case.policy
        if not operands_of_choices(plan) and not small_sums(plan):
            return None
        try:
            while self._behind:
                self._rerun(self._behind.pop(0), reading)
            again = self._rerun(call, reading)
        except NodeError:
            return None
        before = policy.judge(plan, again.theirs, again.own, reading)
        if any(error.exceeds_bound for error in before):
            return before
        turned, errors = after_readers(plan, again.own), before
        for tensor, wanted in again.outputs.items():
            allowing = replace(reading, ties_remain=tensor in turned, least_scales=again.scales)
            errors += policy.judge(plan, run.tensors, {tensor: wanted}, allowing)
        return errors

    @cached_property
    def _showing_choices(self) -> Model:
        """A real GPU shows only outputs. With every tensor as one, its shaders may not compile, and give zeros."""
        plan = self._case.plan
        operands = sorted(operands_of_choices(plan) & plan.graph.producers.keys())
        rankings = sites_of(plan, *RANKINGS)
        picks = [site.node.outputs[-1] for site in rankings if site.outputs[-1].dtype == INT32]  # it shows no int64
        return self._case.model.with_outputs([*plan.graph.outputs, *operands, *picks])

    def _shown(self, call: Call, reading: Reading) -> Mapping[int, Array]:
        if self._session is None:
            remembering = self._runner.remembering() if self._case.feed.keeps_state else None
            self._session = self.enter_context(remembering) if remembering else self._runner
        model, target = self._case.model, self._runner.target
        if self._runner.is_real and target and target.delegate:
            shown = dict(self._session.run(self._showing_choices, call.arrays).tensors)
        else:
            shown = dict(self._session.run(model, call.arrays, keep_all=True).tensors)
        for tensor, value in zip(model.main.inputs, call.arrays, strict=True):
            shown[tensor] = value
            if reading.float16 and value.dtype == FLOAT32:
                with np.errstate(over="ignore"):
                    shown[tensor] = value.astype(FLOAT16).astype(FLOAT32)
        return shown

    def _rerun(self, call: Call, reading: Reading) -> _Rerun:
        plan, graph = self._case.plan_for(call), self._case.model.main
        operands, small = operands_of_choices(plan), small_sums(plan)
        theirs = self._shown(call, reading) if operands else {}
        own, scales = dict[int, Array](), dict[int, float]()
        frame = self._program.start(call.arrays)

        def follow(tensor: int, value: Array) -> None:
            # Ids and positions that travel as floats have no ties: they must arrive exactly.
            is_whole = value.dtype == FLOAT32 and np.array_equal(value, np.rint(value))
            if tensor in operands and tensor in theirs and theirs[tensor].shape == value.shape and not is_whole:
                own[tensor] = value
                frame.assign(tensor, theirs[tensor])

        for tensor, value in zip(graph.inputs, call.arrays, strict=True):
            follow(tensor, value)
        for step in self._program.steps(frame):
            if step.callers:
                continue
            for tensor, value in zip(step.node.outputs, step.outputs, strict=True):
                follow(tensor, value)
            if step.node.op in RANKINGS and step.node.inputs[0] in own:
                indices = step.node.outputs[-1]
                if indices in theirs and _picks_equal_values(Site(frame.plan, step.number), step, theirs[indices]):
                    frame.assign(indices, theirs[indices])
            for tensor, each in small.items():
                if each.site.index == step.number:
                    result = real_values(each.site.output, step.outputs[0])
                    scales[tensor] = scale_of_a_sum(min(usual_size(each.site, step), each.most), result)
        return _Rerun(dict(zip(graph.outputs, frame.outputs, strict=True)), theirs, own, scales)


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
