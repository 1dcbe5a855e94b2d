"""The model on reflite's own kernels, on every sample. Each target is held against this run."""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar, cast

import numpy as np

from reflite import limits
from reflite.errors import LimitError, ModelFileError, OpError, UsageError
from reflite.inputs.feed import Call, Feed
from reflite.kernels.contract import State
from reflite.kernels.dtypes import FLOAT32, FLOATS, Array
from reflite.measure.coverage import Tally
from reflite.measure.gap import is_all_nan, widened
from reflite.runtime.failure import NodeError
from reflite.runtime.plan import Plan
from reflite.runtime.program import Program
from reflite.runtime.site import sites_of
from reflite.runtime.steps import Step

T = TypeVar("T")
_GENERATED_CALLS = 2
_OUTPUT_BYTES_KEPT = 256 << 20
"""Past this, the outputs are computed again whenever they are needed."""
_WORK_OF_A_VALUE = 40
"""Making or loading one value takes about as long as this many multiply-adds."""
_LAYERS = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "CONV_3D", "FULLY_CONNECTED")


class Reference:
    """Remembers what does not depend on the target, so that several assessments of one model can share it."""

    def __init__(self) -> None:
        self._known: dict[Hashable, tuple[Feed, object]] = {}

    def once(self, feed: Feed, key: Hashable, compute: Callable[[], T]) -> T:
        """`key` must hold all that the result depends on, apart from the feed."""
        if (id(feed), key) not in self._known:
            self._known[id(feed), key] = feed, compute()  # holding the feed keeps its id from being reused
        return cast(T, self._known[id(feed), key][1])

    def __reduce__(self) -> tuple[Any, ...]:
        return Reference, ()


class Sample(NamedTuple):
    call: Call
    outputs: list[Array]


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
    feed: Feed
    seed: int
    usable: list[int] = field(default_factory=list)
    """The numbers of the calls that ran to their end, and gave more than NaN."""
    unusable: list[str] = field(default_factory=list)
    """The names of the others."""
    obstacle: tuple[str, str] | None = None
    """What kept calls from being made at all, and the remedy."""
    failure: Incident | None = None
    not_finite: Incident | None = None
    peak: float = 0.0
    """The largest finite magnitude in any float32 tensor that was computed."""
    spare_runs: int = 0
    """How many runs the search for a cause may take."""
    tally: Tally = field(default_factory=Tally)
    _outputs: dict[int, list[Array]] | None = field(default_factory=dict)

    @property
    def judged(self) -> list[int]:
        """Every usable sample. One generated call stands for the others, unless they build up a state."""
        return self.usable if self.feed.stream or self.feed.keeps_state else self.usable[:1]

    def samples(self) -> Iterator[Sample]:
        return self._replayed(self.judged)

    def all_calls(self) -> Iterator[Sample]:
        return self._replayed(self.usable)

    def _replayed(self, numbers: Sequence[int]) -> Iterator[Sample]:
        program, wanted = Program(self.feed.model), set(numbers)
        calls = self.feed.calls(self.seed, _GENERATED_CALLS)
        for number, call in zip(range(max(wanted, default=-1) + 1), calls, strict=False):
            if number in wanted:
                yield Sample(call, program.run(call.arrays) if self._outputs is None else self._outputs[number])

    def record(self, number: int, call: Call, outputs: list[Array]) -> None:
        if are_all_nan(outputs):
            self.unusable.append(call.name)
            return
        self.usable.append(number)
        if len(self.usable) * sum(value.nbytes for value in outputs) > _OUTPUT_BYTES_KEPT:
            self._outputs = None
        if self._outputs is not None:
            self._outputs[number] = outputs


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


def observe(feed: Feed, plan: Plan, seed: int) -> Observation:
    seen, work = Observation(feed, seed), work_of(plan)
    if work > limits.current("experiment-work"):
        seen.obstacle = (
            "any run, for a model past the limit experiment-work",
            f"Allow it with --limit experiment-work={work}.",
        )
        return seen
    seen.spare_runs = limits.current("experiment-work") // work - 1
    try:
        _run_every_call(seen)
    except (LimitError, ModelFileError, OpError) as error:
        cause, _, remedy = str(error).partition(". ")
        seen.obstacle = f"a whole run ({cause.rstrip('.')})", remedy or "Export the file again."
    except UsageError:
        if feed.stream:  # a sample that cannot be read is the user's to mend
            raise
        seen.obstacle = "a run, since its inputs cannot be generated", "Give them with --input."
    return seen


def _run_every_call(seen: Observation) -> None:
    program, worst = Program(seen.feed.model), (False, 0)
    for number, call in enumerate(seen.feed.calls(seen.seed, _GENERATED_CALLS)):
        state, frame = dict(program.state), program.start(call.arrays)
        seen.tally.fed(call.arrays)
        try:
            for step in program.steps(frame):
                seen.tally.ran(step, seen.feed.entry)
                seen.peak = max([seen.peak, *map(_largest_magnitude, step.outputs)])
        except NodeError:
            seen.failure = seen.failure or _again(program, state, call)
            seen.unusable.append(call.name)
            continue
        if (badness := _badness(frame.outputs)) > worst:  # the infinity of a mask must not hide a later NaN
            seen.not_finite, worst = _again(program, state, call), badness
        seen.record(number, call, frame.outputs)


def _largest_magnitude(value: Array) -> float:
    if value.dtype != FLOAT32:
        return 0.0
    largest = max(float(value.max(initial=0)), -float(value.min(initial=0)))
    return largest if math.isfinite(largest) else float(np.abs(value).max(initial=0, where=np.isfinite(value)))


def are_all_nan(outputs: Sequence[Array]) -> bool:
    return bool(outputs) and all(map(is_all_nan, outputs))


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
