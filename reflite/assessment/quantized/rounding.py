"""Each quantized node beside its op in real numbers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from reflite.assessment.quantized.meaning import real_inputs
from reflite.compare.lockstep import Streamed, lockstep
from reflite.kernels.dtypes import FLOAT32, Array
from reflite.kernels.numerics.quantization import real_values
from reflite.kernels.spec import Spec
from reflite.model.graph import Model
from reflite.rewrites.dequantize import is_quantized, representable_range
from reflite.runtime.program import Program
from reflite.runtime.site import Site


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

    @cached_property
    def noise(self) -> float:
        """Its own error in a typical channel, as a share of that channel. One huge channel cannot hide it."""
        channels = self.meant.shape[-1] if self.meant.ndim > 1 and self.meant.size > self.meant.shape[-1] else 1
        meant, got = (each.reshape(-1, channels) for each in (self.meant, self.got))
        with np.errstate(all="ignore"):
            shares = np.linalg.norm(got - meant, axis=0) / np.linalg.norm(meant - meant.mean(), axis=0)
            return float(np.median(np.nan_to_num(shares, posinf=0)))


def results(model: Model, twin: Program, inputs: Sequence[Array]) -> Iterator[Result]:
    twin.state.clear()
    real = _Real(Program(model), inputs)
    for pair in lockstep(twin, real_inputs(model, inputs), real, follow=True):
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
