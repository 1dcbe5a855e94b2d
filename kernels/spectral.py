"""The Fourier transform, and the parts of complex numbers."""

from collections.abc import Callable

import numpy as np

from reflite.kernels import dtypes as t
from reflite.kernels.checks import require, require_equal, require_type
from reflite.kernels.contract import Prepared, op
from reflite.kernels.dtypes import Array
from reflite.kernels.movement import vector
from reflite.kernels.spec import Spec


@op("RFFT2D")
def rfft2d(x: Spec, lengths: Spec) -> Prepared:
    """The Fourier transform of real values over the last two axes, cropped or padded to powers of two."""
    require_type(x, [t.FLOAT32])
    require(x.rank >= 2, f"its input ({x.shape}) must have rank 2 or more")
    sizes = vector(lengths, "lengths", [t.INT32])
    require_equal(len(sizes), 2, "it needs two lengths")
    require(all(n is None or (n > 0 and n.bit_count() == 1) for n in sizes), f"lengths {sizes} must be powers of two")
    height, width = sizes
    result = x.like((*x.shape[:-2], height, None if width is None else width // 2 + 1), t.COMPLEX64)

    def run(x: Array, lengths: Array) -> Array:
        return np.fft.rfft2(x.astype(np.float64), lengths.tolist()).astype(np.complex64)

    return Prepared([result], run)


@op("REAL")
def real(x: Spec, *, out: Spec) -> Prepared:
    """The real part of each complex number."""
    return _part(np.real, x, out)


@op("IMAG")
def imag(x: Spec, *, out: Spec) -> Prepared:
    """The imaginary part of each complex number."""
    return _part(np.imag, x, out)


@op("COMPLEX_ABS")
def complex_abs(x: Spec, *, out: Spec) -> Prepared:
    """The magnitude of each complex number."""
    return _part(np.abs, x, out)


def _part(take: Callable[[Array], Array], x: Spec, out: Spec) -> Prepared:
    require_type(x, (t.COMPLEX64, t.COMPLEX128))
    require_type(out, [t.FLOAT32 if x.dtype == t.COMPLEX64 else t.FLOAT64], "output")
    return Prepared([out.like(x.dims)], take)
