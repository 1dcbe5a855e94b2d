"""Where the other side has a known defect, someone else must vouch for our result. A defect never excuses us."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from reflite.backends.process.official import KERNEL_SETS, Official
from reflite.backends.protocol import Run
from reflite.compare.localize import run_node
from reflite.extras import installed
from reflite.fuzz.definitions import DEFINITIONS
from reflite.fuzz.generators.values import UNCARRIED
from reflite.kernels.dtypes import FLOATS, Array
from reflite.kernels.folding import as_arrays
from reflite.kernels.native_float16 import is_native_float16
from reflite.kernels.numerics.quantization import real_values
from reflite.kernels.spec import Spec
from reflite.measure.gap import gap_between
from reflite.model.binding import keywords_for
from reflite.policy.nodes import Tolerance, is_a_sum, operand_size
from reflite.policy.sizes import node_bound, quantization_bound
from reflite.rewrites.dequantize import in_real_numbers, is_quantized, representable_range
from reflite.rewrites.integers import in_float32
from reflite.rewrites.region import region_of
from reflite.runtime.program import Program
from reflite.runtime.site import Site


@dataclass(frozen=True)
class Ours:
    """One node, as reflite ran it."""

    site: Site
    """With its values."""
    operands: Sequence[Array | None]
    results: Sequence[Array]


class Testimony(NamedTuple):
    witness: str
    fault: str | None
    """How our result differs from the witness's, if it does."""


class Witnesses:
    def __init__(self, timeout: float) -> None:
        self._runtimes = [Official(kernels, None, timeout) for kernels in KERNEL_SETS if installed("ai_edge_litert")]
        self._departures = {each: each.target.departures for each in self._runtimes if each.target}

    def heard(self, ours: Ours, inputs: Sequence[Array], values: Mapping[int, Array]) -> Testimony | None:
        """A kernel set that has no defect at that node, or else the op's definition. None if there is neither."""
        site = ours.site
        if any(spec.dtype in UNCARRIED for spec in site.outputs):
            return by_definition(ours)
        # XNNPACK rounds each partial sum to float16, which is too coarse to vouch for a sum that cancels.
        if is_a_sum(site.op) and (testimony := self._in_float32(ours, inputs, values)):
            return testimony
        for runtime in (r for r in self._runtimes if not any(each.applies(site) for each in self._departures[r])):
            run: Run | None
            if any(spec.variable for spec in site.inputs):
                whole = site.plan.model.with_outputs(site.node.outputs)
                run = runtime.run(whole, inputs)
            elif (run := run_node(runtime, site.plan.model, site.index, values)) is None:
                break
            if not run.failure and run.tensors.keys() >= set(site.node.outputs):
                tolerance, pairs = Tolerance(runtime.fidelity), zip(site.node.outputs, ours.results, strict=True)
                faults = (tolerance.outlier(site, run.tensors[t], result, ours.operands) for t, result in pairs)
                return Testimony(runtime.name, next(filter(None, faults), None))
        return by_definition(ours) or self._in_float32(ours, inputs, values)

    def _in_float32(self, ours: Ours, inputs: Sequence[Array], values: Mapping[int, Array]) -> Testimony | None:
        """A float16 node that the reference kernels refuse is run there between casts."""
        if not (self._runtimes and is_native_float16(ours.site.op, ours.site.plan.inputs_of(ours.site.index))):
            return None
        site = Site(Program(ours.site.plan.model).plan([value.shape for value in inputs]), ours.site.index)
        if not (change := in_float32(site)):
            return None
        region, runtime = region_of(site, change), self._runtimes[0]
        run = runtime.run(region.after, [values[tensor] for tensor in region.inputs])
        if run.failure:
            return None
        wanted = run.tensors[region.after.main.outputs[0]]
        fault = Tolerance(runtime.fidelity).outlier(ours.site, wanted, ours.results[0], ours.operands)
        return Testimony(f"{runtime.name} in float32", fault)

    def close(self) -> None:
        for runtime in self._runtimes:
            runtime.close()


def by_definition(ours: Ours, *, integer_cells: bool = False) -> Testimony | None:
    """An integer cell rounds so often that it is held against real numbers only on request."""
    site, specs = ours.site, ours.site.plan.inputs_of(ours.site.index)
    if not integer_cells and any(spec.variable and spec.quant for spec in site.inputs):
        return None
    meant = None
    if site.op in DEFINITIONS:
        real = [None if s is None or x is None else _real(s, x) for s, x in zip(specs, ours.operands, strict=True)]
        meant = DEFINITIONS[site.op](site.node.options, *real)
    elif site.is_hybrid:  # the float kernel, which the campaign holds against the official one
        op = in_real_numbers(site)
        prepared = op.prepare(specs, keywords_for(op, site.node, site.graph.tensors))
        meant = as_arrays(prepared.run(*ours.operands, *[None] * (op.arity - len(specs))))[: len(ours.results)]
    if meant is None:
        return None
    triples = zip(site.outputs, ours.results, meant if isinstance(meant, list) else [meant], strict=True)
    faults = (_fault(ours, spec, _real(spec, got), np.asarray(wanted)) for spec, got, wanted in triples)
    return Testimony("its definition", next(filter(None, faults), None))


def _real(spec: Spec, value: Array) -> Array:
    return real_values(spec, value) if is_quantized(spec) or value.dtype in FLOATS else value


def _fault(ours: Ours, spec: Spec, got: Array, wanted: Array) -> str | None:
    site, allowed, least_peak = ours.site, 0.0, 0.0
    if got.dtype.kind in "fc":
        wanted = wanted.astype(complex if got.dtype.kind == "c" else got.dtype)
        allowed, least_peak = (
            node_bound(),
            max(operand_size(site, ours.operands), float(any(s.variable for s in site.inputs))),
        )
        if spec.quant and is_quantized(spec):  # two steps
            wanted, allowed, least_peak = wanted.clip(*representable_range(spec)), 2 / 2**20, spec.quant.scale * 2**20
        elif site.is_hybrid and site.op != "EMBEDDING_LOOKUP":  # its input was rounded to int8
            allowed, least_peak = quantization_bound(), least_peak * 3
        elif spec.dtype in FLOATS and spec.dtype.itemsize == 2:
            with np.errstate(over="ignore"):
                got, wanted, allowed = got.astype(spec.dtype), wanted.astype(spec.dtype), 2**-7
    else:
        wanted = wanted.astype(got.dtype)
    gap = gap_between(got.astype(wanted.dtype) if got.dtype.kind == "c" else got, wanted, least_peak=least_peak)
    return f"a difference of {gap}" if gap.error > allowed else None
