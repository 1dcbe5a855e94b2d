"""Ops that join tensors, or take them apart, along an axis."""

import numpy as np

from reflite.kernels.checks import normalize_axis, require, require_equal_dims, require_same_type
from reflite.kernels.contract import Prepared, op
from reflite.kernels.shape import sum_dims
from reflite.kernels.spec import Spec


@op("CONCATENATION", moves_data=True)
def concatenation(*parts: Spec, axis: int) -> Prepared:
    """Join tensors along an existing axis."""
    require(parts, "it has no inputs")
    axis = normalize_axis(axis, parts[0].rank)
    require_same_type(*parts)
    require_equal_dims(parts, except_axis=axis)
    shape = parts[0].shape.replace(axis, sum_dims(part.shape[axis] for part in parts))
    return Prepared([parts[0].like(shape)], lambda *arrays: np.concatenate(arrays, axis))
