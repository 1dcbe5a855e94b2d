"""How far a sound result may lie from ours: each op's stated bound."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from reflite.kernels import dtypes as t
from reflite.kernels.dtypes import Array, type_name
from reflite.kernels.shape import shape_text
from reflite.runtime.site import Site


@dataclass(frozen=True)
class Bound:
    """A float may be off by `relative` times its own size, plus `of_terms` times that of the largest term."""

    relative: float = 0.0
    absolute: float = 0.0
    of_terms: float = 0.0


EXACT = Bound()
FUNCTION = Bound(relative=2e-6, absolute=1e-6)
SUM = Bound(of_terms=1e-5)
RECURRENT = Bound(of_terms=1e-4)
REQUANTIZED_STATE = Bound(of_terms=3e-2)
"""A dynamic-range recurrent op rounds its own state to int8, so a last bit there can move a whole step."""
_OPS = {
    FUNCTION: "ATAN2 COMPLEX_ABS COS ELU EXP GELU HARD_SWISH LOG LOGISTIC POW RSQRT SIN TANH L2_NORMALIZATION SOFTMAX "
    "LOCAL_RESPONSE_NORMALIZATION NON_MAX_SUPPRESSION_V5 RANDOM_STANDARD_NORMAL",
    SUM: "ADD_N AVERAGE_POOL_2D BATCH_MATMUL CONV_2D CONV_3D CONV_3D_TRANSPOSE CUMSUM DEPTHWISE_CONV_2D "
    "EMBEDDING_LOOKUP_SPARSE FULLY_CONNECTED L2_POOL_2D LOG_SOFTMAX MEAN REDUCE_PROD REDUCE_WINDOW RESIZE_BILINEAR "
    "RFFT2D STABLEHLO_REDUCE_WINDOW SUM TRANSPOSE_CONV",
    RECURRENT: "BIDIRECTIONAL_SEQUENCE_LSTM BIDIRECTIONAL_SEQUENCE_RNN LSTM RNN SVDF UNIDIRECTIONAL_SEQUENCE_LSTM "
    "UNIDIRECTIONAL_SEQUENCE_RNN",
}
BOUNDS = {op: bound for bound, ops in _OPS.items() for op in ops.split()}
"""Every other op is exact."""
_OTHER_KERNELS = Bound(1e-4, 1e-5, 1e-4)
_COARSE = Bound(2e-2, 1e-3, 2e-2)
_LAST_PLACE = {t.FLOAT16: 2.0**-10, t.BFLOAT16: 2.0**-7}


@dataclass(frozen=True)
class Strictness:
    exact: bool
    """The other side means to equal the reference kernels. If not, it may round in its own way."""
    coarse: bool = False
    """It computes in float16."""

    def fault(self, site: Site, got: Array, expected: Array, operands: Sequence[Array | None]) -> str | None:
        """What is wrong with a result of the node, if anything. `expected` is ours."""
        if got.shape != expected.shape:
            return f"shape {shape_text(got.shape)} where reflite has {shape_text(expected.shape)}"
        if got.dtype != expected.dtype:
            return f"type {type_name(got.dtype)} where reflite has {type_name(expected.dtype)}"
        with np.errstate(all="ignore"):
            wrong = np.asarray(got.view(np.uint8) != expected if got.dtype == t.BOOL else got != expected)
            if expected.dtype.kind in "fc":
                a, b = got.astype(complex), expected.astype(complex)
                if not self.exact:  # only some kernels clamp infinity to the largest number
                    largest = float(np.finfo(expected.dtype).max)
                    a, b = (np.where(np.isinf(x.real), np.copysign(largest, x.real), x) for x in (a, b))
                allowed = self._allowed(site, np.abs(b), operands)
                wrong = wrong & ~(np.isfinite(b) & (np.abs(a - b) <= allowed)) & ~(np.isnan(a) & np.isnan(b))
            elif expected.dtype.kind in "iu" and not self.exact and site.output.quant:
                levels = 2 ** min(8 * expected.itemsize, 16)
                wrong = np.abs(got.astype(float) - expected) > (levels // 50 if self.coarse else levels // 256)
        if not wrong.any():
            return None
        place = tuple(np.argwhere(wrong)[0].tolist())
        return (
            f"{got[place]} at {list(place)} where reflite has {expected[place]} ({wrong.sum()} of {wrong.size} differ)"
        )

    def _allowed(self, site: Site, sizes: Array, operands: Sequence[Array | None]) -> Array:
        bound = BOUNDS.get(site.op, FUNCTION if site.op == "MUL" and site.output.dtype.kind == "c" else EXACT)
        if bound is RECURRENT and site.is_hybrid:
            bound = REQUANTIZED_STATE
        elif not self.exact:
            bound = _COARSE if self.coarse or site.is_hybrid else _OTHER_KERNELS
        if bound is not EXACT and (last_place := _LAST_PLACE.get(site.output.dtype)):
            bound = Bound(4 * last_place, last_place * (1 if self.exact else 4), bound.of_terms)
        peaks = [_peak(np.abs(x)) for x in operands if x is not None and x.dtype.kind in "fc"]
        return np.asarray(bound.relative * sizes + bound.absolute + bound.of_terms * max(_peak(sizes), *peaks, 0))


def _peak(sizes: Array) -> float:
    peak = float(sizes.max(initial=0))
    return peak if math.isfinite(peak) else float(sizes[np.isfinite(sizes)].max(initial=0))
