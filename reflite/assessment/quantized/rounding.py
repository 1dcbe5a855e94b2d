"""What one rounding, or one node's integer arithmetic, does to the outputs of a model in real numbers."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import chain

import numpy as np

from reflite.compare.lockstep import Streamed, lockstep
from reflite.kernels.dtypes import FLOAT32, Array
from reflite.kernels.folding import as_arrays
from reflite.kernels.numerics.quantization import quantize, real_values
from reflite.kernels.spec import Spec
from reflite.measure.gap import output_error
from reflite.model.binding import declared
from reflite.model.graph import Model
from reflite.rewrites.dequantize import is_quantized, representable_range
from reflite.runtime.program import Program
from reflite.runtime.site import Site
from reflite.runtime.steps import Step


@dataclass(frozen=True)
class Result:
    """One output of a quantized node, beside its op in real numbers on the very same operands."""

    site: Site
    tensor: int
    meant: Array
    got: Array

    @property
    def spec(self) -> Spec:
        return self.site.plan.specs[self.tensor]

    @cached_property
    def limits(self) -> tuple[float, float]:
        return representable_range(self.spec) if is_quantized(self.spec) else (-np.inf, np.inf)

    @cached_property
    def extremes(self) -> tuple[float, float]:
        finite = self.meant[np.isfinite(self.meant)]
        return (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)

    @cached_property
    def miss(self) -> float:
        """How far it is from the nearest value that it could hold, as a share of its range."""
        low, high = self.limits if is_quantized(self.spec) else self.extremes
        distance = np.abs(self.got - np.clip(self.meant, low, high))
        distance = np.where(np.isfinite(self.meant), np.nan_to_num(distance, nan=np.inf), 0)
        return float(distance.max(initial=0)) / (max(high, 0) - min(low, 0) or np.inf)


def results(model: Model, twin: Model, inputs: Sequence[Array]) -> Iterator[Result]:
    real = _Real(Program(model), inputs)
    for pair in lockstep(Program(twin), real_inputs(model, inputs), real, follow=True):
        site = Site(real.frame.plan, pair.site.index)
        for tensor, meant in pair.ours.items() if is_rounding(site) else ():
            if meant.dtype == FLOAT32 and meant.size and meant.shape == pair.theirs[tensor].shape:
                yield Result(site, tensor, meant, pair.theirs[tensor])


class _Real(Streamed):
    def __getitem__(self, tensor: int) -> Array:
        spec, value = self.frame.plan.specs[tensor], super().__getitem__(tensor)
        return real_values(spec, value) if is_quantized(spec) else value


def is_rounding(site: Site) -> bool:
    """Nodes with state or subgraphs are left out: their operands are not all in sight."""
    stage, specs = site.plan.stages[site.index], (*site.inputs, *site.outputs)
    return bool(stage and stage.op.pure) and any(map(is_quantized, specs)) and not any(s.variable for s in specs)


def real_inputs(model: Model, inputs: Sequence[Array]) -> list[Array]:
    return _real(model, model.main.inputs, inputs)


def _real(model: Model, tensors: Sequence[int], values: Sequence[Array]) -> list[Array]:
    specs = (declared(model.main.tensors, tensor) for tensor in tensors)
    return [real_values(s, v) if is_quantized(s) else v for s, v in zip(specs, values, strict=True)]


class Roundings:
    """Errors against the twin's outputs, over consecutive calls: the worst output's, on the worst call."""

    def __init__(self, model: Model, twin: Model, calls: Sequence[Sequence[Array]]) -> None:
        self.model, self.twin, self.calls = model, Program(twin), calls
        self.wanted = [self.twin.run(real_inputs(model, inputs)) for inputs in calls]

    def error_of(self, program: Program) -> float:
        """Of a model that takes the quantized one's inputs."""
        return _error(_outputs(program, self.calls), self.wanted)

    def of_tensor(self, result: Result) -> float:
        """With only that tensor rounded to its scale."""
        spec = result.spec
        return self._changing(
            result.site,
            lambda step: [
                real_values(spec, _stored(spec, value)) if tensor == result.tensor else value
                for tensor, value in zip(step.node.outputs, step.outputs, strict=True)
            ],
        )

    def of_node(self, site: Site) -> float:
        """With only that node quantized: it runs its integer kernel on rounded operands."""
        program, specs = Program(self.model), site.plan.inputs_of(site.index)

        def quantized(step: Step) -> list[Array]:
            pairs = zip(specs, step.inputs, strict=True)
            operands = [None if s is None or v is None else s.value if s.constant else _stored(s, v) for s, v in pairs]
            held = [
                s if s is None or v is None or s.constant else Spec.of(v, s.quant)
                for s, v in zip(specs, operands, strict=True)
            ]
            made = as_arrays(program.prepare(0, site.index, held).run(operands))
            return _real(self.model, site.node.outputs, made)

        return self._changing(site, quantized)

    def _changing(self, site: Site, change: Callable[[Step], Sequence[Array]]) -> float:
        self.twin.state.clear()
        outputs = []
        for inputs in self.calls:
            for step in self.twin.steps(frame := self.twin.start(real_inputs(self.model, inputs))):
                if (step.subgraph, step.number) == site.place:
                    with np.errstate(all="ignore"):
                        frame.values.update(zip(step.node.outputs, change(step), strict=True))
            outputs.append(frame.outputs)
        return _error(outputs, self.wanted)


def distance(program: Program, other: Program, calls: Sequence[Sequence[Array]]) -> float:
    return _error(_outputs(program, calls), _outputs(other, calls))


def _outputs(program: Program, calls: Sequence[Sequence[Array]]) -> list[list[Array]]:
    return [_real(program.model, program.model.main.outputs, program.run(inputs)) for inputs in calls]


def _error(outputs: Sequence[Sequence[Array]], wanted: Sequence[Sequence[Array]]) -> float:
    pairs = zip(chain.from_iterable(outputs), chain.from_iterable(wanted), strict=True)
    return max((output_error(a, b, rounded=True) for a, b in pairs), default=0.0)


def _stored(spec: Spec, real: Array) -> Array:
    if spec.quant is None or not is_quantized(spec):
        return real
    return quantize(np.clip(np.nan_to_num(real), *representable_range(spec)), spec.quant, spec.dtype)
