"""Whether a model's outputs are right: each is measured by what it is, and bounded by what lies on the way to it."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from reflite.kernels.dtypes import FLOATS, Array
from reflite.measure.gap import gap_between, peak, widened
from reflite.measure.origins import are_logits, joined_parts, last_quantization, maker_of, ranked_axis
from reflite.measure.outputs import Deviation, deviation, spread
from reflite.policy import bounds
from reflite.policy.nodes import require_tolerance
from reflite.policy.roundings import rounded_tensors
from reflite.runtime.plan import Plan

Tensors = Mapping[int, Array]


@dataclass(frozen=True, slots=True)
class OutputError:
    tensor: int
    error: float
    """As a share of its scale. Infinite for another shape, other indices, or NaN and infinity in other places."""
    bound: float
    where: str = ""
    spread: float = math.inf
    """About how many values share the error."""

    @property
    def exceeds_bound(self) -> bool:
        return self.error > self.bound

    @property
    def excess(self) -> float:
        """In multiples of the bound."""
        if not self.error:
            return 0.0
        return self.error / self.bound if self.bound else math.inf

    def __str__(self) -> str:
        if self.error == math.inf:
            return f"has {self.where}"
        return f"is off by {percent(self.error)} {self.where}".strip()


def percent(share: float) -> str:
    return f"{share:,.0%}" if share >= 0.1 else f"{100 * share:.2g}%"


@dataclass(frozen=True, kw_only=True)
class Reading:
    """What is known of a run, beyond its graph."""

    float16: bool = False
    generated: bool = False
    """Generated inputs may make NaN where real ones do not, so what a runtime makes of those places says nothing."""
    ties_remain: bool = False
    """Near ties may have turned, so indices and flags count by the share that changes."""
    counts_steps: bool = True
    """A quantized output may always be some steps off. Not so where its own rounding is in question."""
    least_scales: Mapping[int, float] = field(default_factory=dict)
    """For outputs whose own values say too little of their scale."""


@dataclass(frozen=True)
class Policy:
    tolerance: float | None = None
    """The user's own bound, in place of all others."""

    def __post_init__(self) -> None:
        require_tolerance(self.tolerance)

    def bound(self, *, float16: bool, rounded: bool) -> float:
        if self.tolerance is not None:
            return self.tolerance
        allowed = bounds.QUANTIZED_OUTPUT if rounded else 0.0
        if float16:
            allowed += bounds.FLOAT16_OUTPUT
        return max(allowed, bounds.FLOAT32_OUTPUT)

    def judge(self, plan: Plan, got: Tensors, wanted: Tensors, reading: Reading) -> list[OutputError]:
        """One for each wanted tensor that the other side shows."""
        rounded = rounded_tensors(plan.model, plan.number)
        errors = []
        for tensor in wanted:
            if tensor in got:
                error, where = _measured(plan, tensor, got[tensor], wanted[tensor], reading)
                bound = self.bound(float16=reading.float16, rounded=tensor in rounded)
                shared_by = spread(got[tensor], wanted[tensor]) if reading.float16 else math.inf
                errors.append(OutputError(tensor, error, bound, where, shared_by))
        return errors


def is_too_close_to_call(estimates: Sequence[OutputError]) -> bool:
    """Only the exact order of the sums can tell on which side of its bound the worst of them lies."""
    if any(each.excess > _margin(each) for each in estimates):
        return False
    return any(each.excess >= 1 / _margin(each) for each in estimates)


def _margin(estimate: OutputError) -> float:
    return bounds.ESTIMATE_MARGIN if estimate.spread >= bounds.MANY_VALUES else bounds.FEW_VALUES_MARGIN


def scale_of_a_sum(terms: float, result: Array) -> float:
    """Terms that cancel excuse a small error in their sum, but never one that would change a decision."""
    return min(terms, bounds.LOGIT_SCALE * max(peak(result), 1.0))


def far_steps(plan: Plan) -> float:
    """How far one quantized node must be off for that to be no rounding."""
    is_16_bit = any(spec.quant and spec.dtype.itemsize == 2 for spec in plan.specs)
    return bounds.QUANTIZED_OUTPUT * (2**16 if is_16_bit else 2**8)


def _measured(plan: Plan, tensor: int, got: Array, wanted: Array, reading: Reading) -> Deviation:
    quant = plan.specs[tensor].quant
    if got.shape != wanted.shape or not (wanted.dtype in FLOATS or wanted.dtype.kind == "c" or quant):
        return _as_choices(got, wanted, reading)
    if wanted.dtype.kind == "c":
        gap = gap_between(got, wanted)
        return Deviation(gap.error, gap.mismatch or "")
    with np.errstate(all="ignore"):
        got, wanted = widened(got, quant), widened(wanted, quant)
        finite = np.isfinite(wanted)
        is_same = np.array_equal(got[~finite], wanted[~finite], equal_nan=True)
        if not np.isfinite(got[finite]).all() or not (is_same or reading.generated):
            return Deviation(math.inf, "NaN or infinity in other places")
        got, wanted = np.where(finite, got, 0), np.where(finite, wanted, 0)
        parts = joined_parts(plan, tensor)
        steps = _scale_of_steps(plan, tensor, wanted) if reading.counts_steps else 0.0
        faintest = bounds.FAINTEST_SCORE if reading.float16 and _are_scores(plan, tensor) else 0.0
        return deviation(
            got,
            wanted,
            parts=parts if parts is not None and parts.shape == wanted.shape else None,
            logits=are_logits(plan, tensor),
            ranked_axis=ranked_axis(plan, tensor),
            least_scale=max(steps, faintest, reading.least_scales.get(tensor, 0.0)),
            outlier_weight=bounds.PIXEL_WEIGHT if reading.float16 and parts is None and _is_a_map(wanted) else 1.0,
        )


def _are_scores(plan: Plan, tensor: int) -> bool:
    maker = maker_of(plan, tensor)
    return maker is not None and maker.op == "LOGISTIC"


def _is_a_map(value: Array) -> bool:
    """An image, a mask or a heatmap."""
    return value.ndim == 4 and sorted(value.shape)[-2] >= 16


def _as_choices(got: Array, wanted: Array, reading: Reading) -> Deviation:
    gap = gap_between(got, wanted)
    if gap.mismatch or not gap.error:
        return Deviation(gap.error, gap.mismatch or "")
    changed = int(np.count_nonzero(got != wanted))
    if reading.ties_remain:
        return Deviation(changed / wanted.size, "of its values")
    return Deviation(math.inf, f"{changed:,} of {wanted.size:,} values changed")


def _scale_of_steps(plan: Plan, tensor: int, wanted: Array) -> float:
    """The scale on which the bound for quantized outputs comes to the steps that are always allowed."""
    quant = last_quantization(plan, tensor)
    if quant is None or not quant.scales.size:
        return 0.0
    # A wide type may use little of its range, so an 8-bit step is one of the range in use.
    is_wide = plan.specs[tensor].dtype.itemsize == 2
    step = max(float(quant.scales.max()), peak(wanted) / 128 if is_wide else 0.0)
    return step * (bounds.OUTPUT_STEPS + 0.01) / bounds.QUANTIZED_OUTPUT
