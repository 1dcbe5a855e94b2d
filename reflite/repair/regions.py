"""Trying each rewrite on its own region, at the bound that it declares."""

import math
from collections import Counter
from collections.abc import Hashable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from reflite.errors import UsageError
from reflite.kernels.dtypes import FLOAT16, FLOATS, OPAQUE, Array
from reflite.kernels.numerics.quantization import real_values
from reflite.measure.gap import peak, widened
from reflite.model.binding import declared
from reflite.model.graph import Model
from reflite.policy.nodes import operand_size
from reflite.policy.sizes import reordering_of
from reflite.repair.hostile import hostile_inputs
from reflite.rewrites.assumptions import ASSUMPTIONS
from reflite.rewrites.change import FINITE, Change
from reflite.rewrites.constants import constants_of
from reflite.rewrites.dequantize import in_real_numbers, is_quantized, meant_program, representable_range
from reflite.rewrites.ranges import WHOLE_IN_FLOAT16
from reflite.rewrites.region import Region, region_of
from reflite.runtime.failure import NodeError
from reflite.runtime.program import Program
from reflite.runtime.site import Site, sites_of

MOST_REGIONS = 200
"""For each rewrite. Its further places are checked only as part of the whole model, and the report says so."""
_FEWEST_PEAK = 1e-6
_FLOAT16_PLACE = 2.0**-10


@dataclass
class Prover:
    """Remembers what it has tried, since networks repeat their layers."""

    seed: int = 0
    proved: int = 0
    untried: Counter[str] = field(default_factory=Counter)
    """The places of each rewrite that were too many, or that could not be run alone."""
    _largest: float = math.inf
    _conditions: dict[str, None] = field(default_factory=dict)
    _seen: Counter[str] = field(default_factory=Counter)
    _results: dict[Hashable, tuple[int, str | None]] = field(default_factory=dict)

    def objection(self, site: Site, change: Change, baseline: Program | None = None) -> str | None:
        """How the change breaks its word, if it does. `baseline` holds the meaning of the site's model."""
        objection = self._objection(site, change, baseline)
        if not objection:
            self._largest = min(self._largest, change.largest)
            self._conditions |= dict.fromkeys(_conditions(change))
        return objection

    @property
    def caveats(self) -> list[str]:
        """What the rewrites that it let pass take for granted. Of their limits on values, the lowest stands for all."""
        if self._largest > FINITE:
            return list(self._conditions)
        limit = "values are finite" if self._largest == FINITE else f"values stay below {self._largest:g}"
        return [limit, *self._conditions]

    def _objection(self, site: Site, change: Change, baseline: Program | None) -> str | None:
        self._seen[change.summary] += 1
        if self._seen[change.summary] > MOST_REGIONS:
            self.untried[change.summary] += 1
            return None
        try:
            region = region_of(site, change)
        except UsageError as error:
            return f"at {site}, the new nodes cannot be built: {error}"
        constants = constants_of(site.plan)
        fixed = {i: constants.value(t) for i, t in enumerate(region.inputs) if t in constants.tensors}
        within = {i: change.within[t] for i, t in enumerate(region.inputs) if t in change.within}
        promise = change.kind, change.largest, tuple(within.items()), *(x.tobytes() for x in fixed.values())
        key = _fingerprint(region.before), _fingerprint(region.after), promise, baseline is None
        if key not in self._results:
            self._results[key] = _tried(region, _truth(region, baseline), fixed, within, self.seed)
        trials, objection = self._results[key]
        if objection:
            return f"at {site}, on its own, {objection}"
        self.proved += bool(trials)
        self.untried.update([] if trials else [change.summary])
        return None


def _conditions(change: Change) -> Iterator[str]:
    if change.whole_up_to > WHOLE_IN_FLOAT16:
        yield "floats are float32, since they carry integers"
    yield from (ASSUMPTIONS[name] for name in sorted(change.needs))
    if change.remark:
        yield change.remark


def _fingerprint(model: Model) -> Hashable:
    graph = model.main
    tensors = (
        (t.dtype, t.shape, t.buffer and hash(bytes(t.buffer.data)), t.is_variable)
        + ((t.quant.scales.tobytes(), t.quant.zero_points.tobytes(), t.quant.axis) if t.quant else ())
        for t in graph.tensors
    )
    nodes = ((n.op, n.inputs, n.outputs, repr(n.options), id(n.custom_options)) for n in graph.nodes)
    return *tensors, *nodes, graph.inputs, graph.outputs


def _truth(region: Region, baseline: Program | None) -> Program:
    if baseline is None:
        return Program(region.before)
    number, given = region.site.plan.number, baseline.overrides
    overrides = {(0, new): given[number, old] for new, old in enumerate(region.nodes) if (number, old) in given}
    return Program(region.before, baseline.ops, {**{at: op for at, op in given.items() if at[0]}, **overrides})


def _tried(
    region: Region, old: Program, fixed: dict[int, Array], within: dict[int, tuple[float, float]], seed: int
) -> tuple[int, str | None]:
    """How many trials said something, and what went wrong in one."""
    change, graph = region.change, region.before.main
    if any(graph.tensors[index].dtype in OPAQUE for index in graph.inputs):
        return 0, None
    new = _with_unrounded_inputs(region.after) if change.kind == "requantizes" else Program(region.after)
    meant = meant_program(old) if change.kind == "requantizes" else None
    counted = 0
    # Far beyond its range, the reference QUANTIZE wraps around, which is a defect and no truth.
    largest = min(change.largest, *(2.0**28 * step for step in _steps(region) if meant), math.inf)
    for drawn in hostile_inputs([region.before, region.after], largest, within, change.kind == "exact", seed):
        promised = (_as_promised(change, t, x) for t, x in zip(region.inputs, drawn, strict=True))
        inputs = [fixed.get(position, value) for position, value in enumerate(promised)]
        if (ran := _run(old, inputs)) is None:
            continue
        wanted, least_peak = ran
        ideal = _run(meant, inputs) if meant else None
        try:
            got = new.run(inputs)
        except NodeError as error:
            return counted, f"the new nodes fail: {error.reason}"
        for position in range(len(wanted)):
            sides = got[position], wanted[position], ideal[0][position] if ideal else None
            if fault := _fault(region, position, *sides, least_peak):
                return counted, f"it gives {fault}, which is not {_PROMISES[change.kind]}"
        counted += any(y.dtype.kind != "f" or not y.size or not np.isnan(y).all() for y in wanted)
        if len(fixed) == len(inputs) and not old.state:
            break
    return counted, None


def _as_promised(change: Change, tensor: int, x: Array) -> Array:
    if tensor in change.distinct:
        x, firsts = x.copy(), np.unique(x, return_index=True)[1]
        repeats = np.setdiff1d(np.arange(x.size), firsts)
        spare = np.setdiff1d(np.linspace(-1, 1, 2 * x.size, dtype=x.dtype), x)
        x.flat[repeats] = np.random.default_rng(0).choice(spare, repeats.size, replace=False)
    return np.asarray(np.rint(x)) if tensor in change.whole and x.dtype.kind == "f" else x


def _with_unrounded_inputs(model: Model) -> Program:
    """A dynamic-range kernel picks its own rounding, so no rewrite can get that wrong. The whole model bounds it."""
    sites = sites_of(Program(model).plan())
    return Program(model, overrides={s.place: in_real_numbers(s) for s in sites if s.is_valid and s.is_hybrid})


_PROMISES = {"exact": "exact", "reorders": "within float32's rounding", "requantizes": "within one rounding"}


def _run(program: Program, inputs: Sequence[Array]) -> tuple[list[Array], float] | None:
    """The outputs, and the size of the terms that the last node sums. None if these inputs are not valid."""
    state, terms = dict(program.state), 0.0
    try:
        frame = program.start(inputs)
        for step in program.steps(frame):
            terms = terms if step.callers else operand_size(Site(frame.plan, step.number), step.inputs)
        return frame.outputs, terms
    except (NodeError, UsageError):
        program.state.clear()
        program.state.update(state)
        return None


def _fault(region: Region, position: int, got: Array, old: Array, ideal: Array | None, terms: float) -> str | None:
    specs = [declared(m.main.tensors, m.main.outputs[position]) for m in (region.after, region.before)]
    if got.shape != old.shape:
        return f"the shape {list(got.shape)} in place of {list(old.shape)}"
    if old.dtype.kind not in "fc" and not is_quantized(specs[1]):
        return _first(got, old, np.asarray(got != old)) if old.dtype not in OPAQUE else None

    def real(value: Array, side: int) -> Array:
        return widened(value if value.dtype in FLOATS else real_values(specs[side], value))

    a, b, kind = real(got, 0), real(old, 1), region.change.kind
    if is_quantized(specs[1]):  # a result that is now a float need not saturate
        a = a.clip(*representable_range(specs[1]))
    allowed = 0.0 if kind == "exact" else reordering_of(max(peak(b), terms, _FEWEST_PEAK))
    if kind != "exact" and any(region.before.main.tensors[t].dtype == FLOAT16 for t in _rounded(region)):
        allowed = _FLOAT16_PLACE * peak(b)
    step = 1.001 * max(_steps(region), default=0) if kind == "requantizes" else 0.0
    with np.errstate(all="ignore"):
        wrong = ~((np.abs(a - b) <= allowed + step) | (a == b) | np.isnan(b))
        if kind != "exact":  # a sum with infinite terms may be infinite in one order, and NaN in another
            wrong &= np.isfinite(b) | ~np.isnan(a)
        if ideal is not None and wrong.any():  # it may differ from the original by being closer to real arithmetic
            c = real(ideal, 1)
            slack = peak(b - c) + step + 10 * allowed
            wrong &= ~((np.abs(a - c) <= slack) | (a == c) | np.isnan(c))
    return _first(a, b, wrong)


def _rounded(region: Region) -> Iterable[int]:
    graph = region.before.main
    return graph.producers if region.change.kind == "requantizes" else graph.outputs


def _steps(region: Region) -> list[float]:
    graph = region.before.main
    specs = (declared(graph.tensors, tensor) for tensor in graph.producers)
    return [float(spec.quant.scales.max()) for spec in specs if spec.quant and is_quantized(spec)]


def _first(got: Array, wanted: Array, wrong: Array) -> str | None:
    if not wrong.any():
        return None
    place = int(np.argmax(wrong))
    a, b = (f"{x:.9g}" if isinstance(x, float) else str(x) for x in (got.item(place), wanted.item(place)))
    return f"{a} in place of {b}"
