"""What running a model on reflite's kernels shows. Every experiment starts from it."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from reflite import limits
from reflite.errors import LimitError, ModelFileError, OpError, UsageError
from reflite.inputs.feed import Call, Feed
from reflite.kernels.contract import State
from reflite.kernels.dtypes import FLOATS, Array
from reflite.measure.coverage import Tally
from reflite.measure.gap import widened
from reflite.runtime.failure import NodeError
from reflite.runtime.plan import Plan
from reflite.runtime.program import Program
from reflite.runtime.site import sites_of
from reflite.runtime.steps import Step

_CALLS_KEPT = 8
_GENERATED_CALLS = 2
_WORK_OF_A_VALUE = 40
"""Making or loading one value takes about as long as this many multiply-adds."""
_LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "CONV_3D", "FULLY_CONNECTED")


@dataclass
class Incident:
    """A call that fails, or whose outputs are not finite, run again with every tensor kept."""

    call: Call
    steps: list[Step]
    error: NodeError | None

    def values(self, subgraph: int) -> dict[int, Array]:
        """The latest value of each tensor."""
        found: dict[int, Array | None] = {}
        for step in (step for step in self.steps if step.subgraph == subgraph):
            found.update(zip((*step.node.inputs, *step.node.outputs), (*step.inputs, *step.outputs), strict=True))
        if self.error and self.error.subgraph == subgraph:
            found.update(zip(self.error.node.inputs, self.error.inputs, strict=False))
        return {tensor: value for tensor, value in found.items() if value is not None}


@dataclass
class Observation:
    calls: list[tuple[Call, list[Array]]] = field(default_factory=list)
    """The first few that ran to their end, with their outputs."""
    failure: Incident | None = None
    not_finite: Incident | None = None
    spare_runs: int = 0
    """How many more the budget allows."""


def work_of(plan: Plan) -> int:
    """About how many multiply-adds one run takes. A loop counts as one node."""
    total = sum(spec.size or 0 for spec in plan.specs if spec.dims is not None) * _WORK_OF_A_VALUE
    for site in sites_of(plan, *_LAYERS, "BATCH_MATMUL"):
        if site.is_valid and site.output.is_static and site.input(1).is_static:
            *rows, channels = site.output.shape.static or (1,)
            weights = site.input(1).shape.static
            total += (
                math.prod(rows) * math.prod(weights[-2:] if site.op == "BATCH_MATMUL" else weights) * bool(channels)
            )
    return max(total, 1)


def observe(feed: Feed, plan: Plan, seed: int, tally: Tally) -> Observation:
    runs, wanted = limits.current("experiment-work") // work_of(plan), feed.call_count(_GENERATED_CALLS)
    if runs < wanted:
        what = f"{wanted - runs:,} of {wanted:,} calls" if runs else "any run"
        tally.not_examined.append(f"{what}, for a model of this size (raise --limit experiment-work)")
    seen, program = Observation(spare_runs=max(runs - wanted, 0)), Program(feed.model)
    worst = False, 0
    try:
        for _, call in zip(range(runs), feed.calls(seed, _GENERATED_CALLS), strict=False):
            state, frame = dict(program.state), program.start(call.arrays)
            tally.fed(call.arrays)
            try:
                for step in program.steps(frame):
                    tally.ran(step, feed.entry)
            except NodeError:
                seen.failure = seen.failure or _again(program, state, call)
                continue
            if (badness := _badness(frame.outputs)) > worst:  # the infinity of a mask must not hide a later NaN
                seen.not_finite, worst = _again(program, state, call), badness
            if len(seen.calls) < _CALLS_KEPT:
                seen.calls.append((call, frame.outputs))
    except (LimitError, ModelFileError, OpError) as error:
        tally.not_examined.append(f"a whole run ({str(error).split('. ')[0].rstrip('.')})")
    except UsageError:
        if feed.stream:  # a sample that cannot be read is the user's to mend
            raise
        tally.not_examined.append("a run, since its inputs cannot be generated")
    return seen


def _badness(outputs: Sequence[Array]) -> tuple[bool, int]:
    """Whether there is a NaN, and how many outputs are not finite."""
    bad = [value for value in outputs if not is_finite(value)]
    return any(np.isnan(value).any() for value in bad), len(bad)


def is_finite(value: Array) -> bool:
    """The largest float counts as infinity, since most kernels clamp to it."""
    return value.dtype not in FLOATS or bool(np.isfinite(widened(value)).all())


def _again(program: Program, state: State, call: Call) -> Incident:
    """On a program of its own, so that the next call finds the state that the first run left."""
    twin, latest = Program(program.model), dict[tuple[int, int], Step]()
    twin.state.update(state)
    try:
        for step in twin.steps(twin.start(call.arrays)):
            earlier = latest.get(place := (step.subgraph, step.number))
            if earlier is None or all(map(is_finite, earlier.outputs)):  # in a loop, keep the first bad round
                latest[place] = step
    except NodeError as error:
        return Incident(call, list(latest.values()), error)
    return Incident(call, list(latest.values()), None)
