"""The activation that an op applies to its own output."""

from enum import Enum

import numpy as np

from reflite.errors import OpError
from reflite.kernels.dtypes import Array


class Activation(Enum):
    NONE = "NONE"
    RELU = "RELU"
    RELU_N1_TO_1 = "RELU_N1_TO_1"
    RELU6 = "RELU6"
    TANH = "TANH"
    SIGN_BIT = "SIGN_BIT"

    @classmethod
    def named(cls, name: object) -> "Activation":
        try:
            return cls(name)
        except ValueError:
            raise OpError(f"its fused activation is {name!r}, which does not exist") from None

    @property
    def bounds(self) -> tuple[int | None, int | None]:
        """The range that it clamps to. Outside the recurrent ops, the official kernels ignore TANH and SIGN_BIT."""
        return _BOUNDS.get(self, (None, None))

    def __call__(self, x: Array) -> Array:
        low, high = self.bounds
        return x if low is None else np.clip(x, low, high).astype(x.dtype, copy=False)


_BOUNDS = {Activation.RELU: (0, None), Activation.RELU_N1_TO_1: (-1, 1), Activation.RELU6: (0, 6)}
