"""A quantized model against its float original, or else its meaning in real numbers, on every sample."""

from collections.abc import Iterator, Sequence
from contextlib import nullcontext
from dataclasses import dataclass
from functools import cached_property
from pathlib import PurePath

from reflite.assessment.case import Case
from reflite.assessment.quantized.meaning import real_inputs, real_program
from reflite.assessment.quantized.originals import original_constants
from reflite.backends.local import Local
from reflite.backends.protocol import Backend
from reflite.backends.recorded import SecondModel
from reflite.backends.runners import missing_runtime, real_runners
from reflite.backends.stored import as_real
from reflite.errors import UsageError
from reflite.inputs.feed import Call
from reflite.kernels.dtypes import FLOATS, Array
from reflite.measure.origins import before_selections
from reflite.model.graph import Model
from reflite.policy.quality import Quality, SampleLoss, sample_loss
from reflite.rewrites.dequantize import is_quantized
from reflite.runtime.program import Program
from reflite.targets.target import Target

Tensors = dict[int, Array]
_BYTES_KEPT = 256 << 20
_RUNTIMES_FAULT = 2.0
"""If the official runtime loses this many times more than reflite's kernels, the scales are not to blame."""


class Gate:
    def __init__(self, case: Case) -> None:
        self.case, self.model = case, case.model
        self.calls = [sample.call for sample in case.observed.samples()]
        self.originals = original_constants(case.model, case.float_model) if case.float_model else {}
        self.twin = real_program(case.model, self.calls[0].arrays, self.originals)
        """With the float model's weights, where it has them."""
        specs = case.plan.specs
        self.tensors = [t for t in before_selections(case.plan) if specs[t].dtype in FLOATS or is_quantized(specs[t])]
        """Those that are compared."""
        self._kept: dict[int, Tensors] = {}

    @property
    def baseline(self) -> str:
        return "the float model" if self.case.float_model else "the model in real numbers"

    @property
    def judges_outputs(self) -> bool:
        return set(self.tensors) <= set(self.model.main.outputs)

    def runner(self) -> Backend:
        """The official runtime as an app gets it, where that is installed."""
        if self.case.budget.real_runtimes and not missing_runtime(Target()):
            return real_runners(Target(), self.case.work)[0]
        return Local()

    def exposing(self, model: Model) -> Model:
        """The model or its twin, with the compared tensors among its outputs."""
        return model if self.judges_outputs else model.with_outputs([*model.main.outputs, *self.tensors])

    @cached_property
    def quality(self) -> Quality:
        """On the official runtime. A fault of that runtime is its own finding, and not a loss from quantization."""
        model, runner = self.exposing(self.model), self.runner()
        try:
            official = self.measured(model, runner).quality if runner.is_real else None
        except UsageError:
            official = None
        if official and official.is_kept:
            return official
        own = self._own_quality(model)
        return official if official and official.worst.error <= _RUNTIMES_FAULT * own.worst.error else own

    def _own_quality(self, model: Model) -> Quality:
        if not self.judges_outputs:
            return self.measured(model, Local()).quality
        graph, losses = model.main, []
        for (number, wanted), sample in zip(self._all_wanted(), self.case.observed.samples(), strict=True):
            got = {t: as_real(value, graph, t) for t, value in zip(graph.outputs, sample.outputs, strict=True)}
            losses.append(self.loss(number, got, wanted))
        return Quality(losses, self.case.policy.tolerance)

    @property
    def worst_call(self) -> int:
        return self.quality.samples.index(self.quality.worst)

    def measured(self, model: Model, runner: Backend, only: int | None = None) -> "Measured":
        """Of a version of the exposed model, on every sample or on one. It raises `UsageError` if that fails."""
        places = {t: self.exposing(self.model).main.outputs.index(t) for t in self.tensors}
        only = None if self.case.feed.keeps_state else only
        samples = self._all_wanted() if only is None else [(only, self.wanted(only))]
        graph, losses, times = model.main, [], []
        session = runner.remembering() if only is None else None
        with session or nullcontext():
            for number, wanted in samples:
                run = (session or runner).run(model, self.calls[number].arrays)
                if run.failure:
                    raise UsageError(run.failure.message)
                got = {t: as_real(run.tensors[graph.outputs[at]], graph, graph.outputs[at]) for t, at in places.items()}
                losses.append(self.loss(number, got, wanted))
                times.append(run.seconds)
        return Measured(Quality(losses, self.case.policy.tolerance), min(times))

    def loss(self, number: int, got: Tensors, wanted: Tensors) -> SampleLoss:
        call = self.calls[number]
        return sample_loss(PurePath(call.name).name, self.case.plan_for(call), got, wanted, self.case.policy)

    def wanted(self, number: int) -> Tensors:
        if number not in self._kept:
            self._kept[number] = next(tensors for each, tensors in self._all_wanted() if each == number)
        return self._kept[number]

    def _all_wanted(self) -> Iterator[tuple[int, Tensors]]:
        if len(self._kept) == len(self.calls):
            yield from sorted(self._kept.items())
            return
        for number, tensors in enumerate(self._of_the_original() or self.of_twin(self.twin, self.calls)):
            if (number + 1) * sum(value.nbytes for value in tensors.values()) <= _BYTES_KEPT:
                self._kept[number] = tensors
            yield number, tensors

    def _of_the_original(self) -> Iterator[Tensors] | None:
        """Only its outputs can be paired for certain. For tensors inside, the twin with its weights stands in."""
        if self.case.float_model is None or not self.judges_outputs:
            return None
        whole = self.case.feed.entry.view(self.model)
        source = SecondModel("the float model", self.case.float_model)
        session = (source.counterpart(whole, self.case.feed.entry.subgraph) or source).remembering() or source
        runs = ((call, session.run(self.model, call.arrays).tensors) for call in self.calls)
        return ({tensor: self._fitting(call, tensor, run[tensor]) for tensor in self.tensors} for call, run in runs)

    def _fitting(self, call: Call, tensor: int, value: Array) -> Array:
        spec = self.case.plan_for(call).specs[tensor]
        if spec.is_static and value.shape != spec.shape.static:
            raise UsageError(
                f"The float model gives {list(value.shape)} where this one gives {spec.shape}, so it is not its "
                "original. Give the model that was quantized, or leave out --float-model."
            )
        return value

    def of_twin(self, twin: Program, calls: Sequence[Call]) -> Iterator[Tensors]:
        """The compared tensors of the twin, or of a changed one, over consecutive calls."""
        program = twin if self.judges_outputs else Program(self.exposing(twin.model), overrides=twin.overrides)
        program.state.clear()
        for call in calls:
            outputs = dict(
                zip(program.model.main.outputs, program.run(real_inputs(self.model, call.arrays)), strict=True)
            )
            yield {tensor: outputs[tensor] for tensor in self.tensors}


@dataclass(frozen=True)
class Measured:
    quality: Quality
    seconds: float
    """Of the quickest invoke. 0 on reflite's own kernels."""
