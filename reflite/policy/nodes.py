"""How far apart two valid results of one node may be."""

import math
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

import numpy as np

from reflite.errors import UsageError
from reflite.kernels import dtypes as t
from reflite.kernels.dtypes import Array, type_name
from reflite.kernels.numerics.quantization import real_values
from reflite.kernels.shape import shape_text
from reflite.measure.gap import Gap, peak, widened
from reflite.model.graph import ABSENT, Node, Subgraph
from reflite.policy.bounds import (
    BOUNDS,
    COARSE,
    EXACT,
    FUNCTION,
    ONE_NODE,
    RECURRENT,
    REQUANTIZED_STATE,
    SUM,
    WHOLE_MODEL,
    Bound,
)
from reflite.runtime.site import Site

Fidelity = Literal["exact", "reordered", "half"]
"""A backend means to equal the reference kernels; sums and rounds in its own way; or computes in about 16 bits."""

_TERMS_SHARE = 0.1
"""A sum that cancels is still only as exact as its terms. So its peak counts as at least this share of them."""
_BY_FIDELITY = {"reordered": Bound(ONE_NODE, 1e-5, ONE_NODE), "half": Bound(COARSE, 1e-3, COARSE)}
_LAST_PLACE = {t.FLOAT16: 2.0**-10, t.BFLOAT16: 2.0**-7}
_RANDOM_OPS = ("RANDOM_UNIFORM", "RANDOM_STANDARD_NORMAL", "MULTINOMIAL")
_FACTORS = {
    **dict.fromkeys(("BATCH_MATMUL", "CONV_2D", "CONV_3D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"), (0, 1)),
    **dict.fromkeys(("CONV_3D_TRANSPOSE", "TRANSPOSE_CONV"), (1, 2)),
}
"""The two operands whose products an op sums."""
_ADDING = ("ADD", "SUB", "ADD_N", "AVERAGE_POOL_2D", "CUMSUM", "GELU", "MEAN", "RESIZE_BILINEAR", "RFFT2D", "SUM")


def operand_size(site: Site, operands: Sequence[Array | None]) -> float:
    """The least peak against which a node's float error is judged. It is 0 for ops that cannot cancel."""
    if site.op not in _ADDING and site.op not in _FACTORS:
        return 0.0
    pairs = [(spec, value) for spec, value in zip(site.plan.inputs_of(site.index), operands, strict=True)]
    if site.op in _FACTORS:
        factors = (pairs[position] for position in _FACTORS[site.op])
        return _TERMS_SHARE * math.prod(peak(real_values(s, v)) for s, v in factors if s and v is not None)
    return _TERMS_SHARE * max((peak(v) for _, v in pairs if v is not None and v.dtype in t.FLOATS), default=0.0)


@dataclass(frozen=True)
class Tolerance:
    """What may lie between two backends. `share` and `steps` are the user's own bounds."""

    fidelity: Fidelity
    share: float | None = None
    steps: float | None = None

    def __post_init__(self) -> None:
        require_tolerance(self.share)
        require_tolerance(self.steps)

    @classmethod
    def between(cls, *sides: Fidelity, share: float | None = None, steps: float | None = None) -> "Tolerance":
        return cls(max(sides, key=("exact", "reordered", "half").index), share, steps)

    def allowed(self, graph: Subgraph, index: int, gap: Gap) -> float:
        """The largest own error of a node."""
        node = graph.nodes[index]
        if is_unseeded(node):
            return sys.float_info.max
        tensors = [graph.tensors[tensor] for tensor in (*node.inputs, *node.outputs) if tensor != ABSENT]
        result = graph.tensors[node.outputs[0]]
        if gap.in_steps:
            return self.steps if self.steps is not None else self._steps(result.dtype) if result.quant else 0
        if self.share is not None:
            return self.share
        weighted = node.op != "DEQUANTIZE" and any(x.quant and x.is_constant and x.dtype != t.FLOAT32 for x in tensors)
        rounded = weighted or (node.called_subgraphs and self.fidelity != "exact") or result.dtype in _LAST_PLACE
        return COARSE if self.fidelity == "half" or rounded else ONE_NODE

    def end_to_end(self, gap: Gap) -> float:
        """Between two runs of one backend, whose fusions may move a rounding."""
        if gap.in_steps:
            return self.steps if self.steps is not None else 0 if self.fidelity == "exact" else 2
        return self.share if self.share is not None else COARSE if self.fidelity == "half" else WHOLE_MODEL

    def outlier(self, site: Site, got: Array, expected: Array, operands: Sequence[Array | None]) -> str | None:
        """The first value of a node's result that is out of its op's bound, in words. `expected` is ours."""
        if got.shape != expected.shape:
            return f"shape {shape_text(got.shape)} where reflite has {shape_text(expected.shape)}"
        if got.dtype != expected.dtype:
            return f"type {type_name(got.dtype)} where reflite has {type_name(expected.dtype)}"
        with np.errstate(all="ignore"):
            wrong = np.asarray(got.view(np.uint8) != expected if got.dtype == t.BOOL else got != expected)
            if expected.dtype.kind in "fc":
                # The reference kernels must clamp infinity just where ours do.
                a, b = (x.astype(complex) if self.fidelity == "exact" else widened(x) for x in (got, expected))
                bound = self._bound(site)
                terms = max(peak(x) for x in (expected, *operands) if x is not None and x.dtype.kind in "fc")
                allowed = bound.relative * np.abs(b) + bound.absolute + bound.of_terms * terms
                close = (np.isfinite(b) & (np.abs(a - b) <= allowed)) | (a == b) | (np.isnan(a) & np.isnan(b))
                if self.fidelity != "exact":  # a last place below the largest float is not infinitely far from it
                    close |= np.isclose(got.astype(complex), expected.astype(complex), bound.relative, 0)
                wrong = wrong & ~close.reshape(wrong.shape)
            elif expected.dtype.kind in "iu" and site.output.quant and (steps := self._steps(expected.dtype)):
                wrong = np.abs(got.astype(float) - expected) > steps
        if not wrong.any():
            return None
        place = tuple(np.argwhere(wrong)[0].tolist())
        return (
            f"{got[place]} at {list(place)} where reflite has {expected[place]} ({wrong.sum()} of {wrong.size} differ)"
        )

    def _steps(self, dtype: t.DType) -> int:
        levels = 2**16 if dtype.itemsize == 2 else 2**8
        return {"exact": 0, "reordered": levels // 2**8, "half": int(COARSE * levels)}[self.fidelity]

    def _bound(self, site: Site) -> Bound:
        bound = BOUNDS.get(site.op, FUNCTION if site.op == "MUL" and site.output.dtype.kind == "c" else EXACT)
        if bound is RECURRENT and site.is_hybrid:
            bound = REQUANTIZED_STATE
        elif self.fidelity != "exact":
            bound = _BY_FIDELITY["half" if site.is_hybrid else self.fidelity]
        if bound is not EXACT and (ulp := _LAST_PLACE.get(site.output.dtype)):
            bound = Bound(4 * ulp, ulp * (1 if self.fidelity == "exact" else 4), bound.of_terms)
        return bound


def require_tolerance(tolerance: float | None) -> None:
    """No error is greater than NaN, so under that tolerance everything would pass."""
    if tolerance is not None and not tolerance >= 0:
        raise UsageError(f"The tolerance {tolerance} is not a number from 0 on. Give one such as 0.01.")


def is_a_sum(op: str) -> bool:
    """Its error depends on the order of its terms."""
    return BOUNDS.get(op) is SUM


def is_unseeded(node: Node) -> bool:
    return node.op in _RANDOM_OPS and not (node.options.get("seed") or node.options.get("seed2"))
