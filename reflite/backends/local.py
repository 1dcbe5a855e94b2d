"""reflite's own kernels as a backend: plain, as an old release, or as a GPU."""

from collections.abc import Collection, Iterable, Iterator, Sequence
from itertools import islice
from typing import Any, overload

from typing_extensions import Unpack

from reflite.backends.protocol import Backend, Failure, Run
from reflite.files import PathLike
from reflite.inputs.feed import Feed, Given, GivenShapes, Samples, feed_for
from reflite.kernels.contract import State
from reflite.kernels.dtypes import Array
from reflite.model.format.read import ModelSource, load
from reflite.model.graph import Model
from reflite.runtime.failure import NodeError
from reflite.runtime.program import Program
from reflite.runtime.steps import Progress
from reflite.targets.target import Target, TargetOptions


class Local(Backend):
    is_real = False
    target: Target

    def __init__(self, target: Target | None = None) -> None:
        self.target = target or Target()
        self.name = str(self.target)
        self.fidelity = "half" if self.target.uses_float16 else "reordered" if self.target.delegate else "exact"
        self._state: State | None = None
        """What its latest run left behind, if it remembers."""
        self._programs: dict[tuple[tuple[int, ...], ...], Program] = {}
        """If it remembers, the one for the latest sizes."""

    def remembering(self) -> Backend:
        twin = Local(self.target)
        twin._state = {}
        return twin

    def program(self, model: Model, shapes: Sequence[Sequence[int]]) -> Program:
        return self.target.program(model, shapes)

    def delegated(self, model: Model, shapes: Sequence[Sequence[int]]) -> Collection[int] | None:
        if not self.target.delegate:
            return None
        verdict = self.target.delegation(model, shapes).verdict
        return () if verdict.error else verdict.delegated

    def run(self, model: Model, inputs: Sequence[Array], *, keep_all: bool = False) -> Run:
        shapes = tuple(value.shape for value in inputs)
        program = self._programs.get(shapes) or self.program(model, shapes)
        if self._state is not None:
            self._programs = {shapes: program}
            program.state.update(self._state)
            self._state = program.state
        frame = program.start(inputs, keep=keep_all)
        try:
            for _ in program.steps(frame):
                pass
        except NodeError as error:
            is_our_own = error.is_unknown_op or not error.is_refusal
            failure = Failure("error", str(error), frame.position, is_our_own=is_our_own)
            return Run(frame.values if keep_all else {}, failure)
        tensors = frame.values | dict(zip(model.main.outputs, frame.outputs, strict=True))
        return Run(tensors, shapes={index: value.shape for index, value in tensors.items()})


class _RunOptions(TargetOptions, total=False):
    shapes: GivenShapes
    normalize: str | None
    seed: int
    signature: str | None
    progress: Progress | None


@overload
def run(
    model: ModelSource, inputs: Given = None, *, samples: None = None, **options: Unpack[_RunOptions]
) -> list[Array]: ...
@overload
def run(
    model: ModelSource, inputs: Given = None, *, samples: PathLike | Iterable[Any], **options: Unpack[_RunOptions]
) -> Iterator[list[Array]]: ...
def run(
    model: ModelSource,
    inputs: Given = None,
    *,
    shapes: GivenShapes = None,
    normalize: str | None = None,
    seed: int = 0,
    signature: str | None = None,
    samples: Samples = None,
    progress: Progress | None = None,
    **target: Unpack[TargetOptions],
) -> list[Array] | Iterator[list[Array]]:
    """Run a model's first signature once, or the named one. The outputs come in output order, in their declared types.

    With `samples`, the result yields the outputs of each in turn. They are consecutive calls, which keep any state.
    """
    feed = feed_for(load(model), inputs, shapes, normalize, signature=signature, samples=samples)
    results = (outputs for _, outputs in run_calls(feed, Target.of(**target), seed, progress))
    return next(results) if samples is None else results


def run_calls(feed: Feed, target: Target, seed: int, progress: Progress | None) -> Iterator[tuple[str, list[Array]]]:
    """The name and the outputs of each sample, or else of one call."""
    count, nodes = feed.call_count() if feed.stream else 1, len(feed.model.main.nodes)
    program, sizes = target.program(feed.model, feed.shapes), feed.shapes
    for number, call in enumerate(islice(feed.calls(seed), count)):
        new_sizes = tuple(value.shape for value in call.arrays)
        if new_sizes != sizes:
            sizes, state = new_sizes, program.state
            program = target.program(feed.model, sizes)
            program.state.update(state)
        frame = program.start(call.arrays)
        for _ in program.steps(frame):
            if progress:
                progress(number * nodes + frame.position, count * nodes)
        yield call.name, frame.outputs
