"""What quantization cost one tensor on one sample, in the figures that people quote."""

import math
from dataclasses import dataclass

import numpy as np

from reflite.kernels.dtypes import Array
from reflite.measure.outputs import FEWEST_VALUES, SMALLEST_SCALE, unmasked

_FEWEST_FINDS = 2
"""One score that crosses the threshold is no lost object."""


@dataclass(frozen=True)
class Loss:
    error: float
    """The RMS error as a share of the RMS value. The cosine is about 1 - error^2 / 2."""
    cosine: float
    centred: float = 0.0
    """The same error after each row of logits is centred, since SOFTMAX ignores what a row has in common."""
    rows: int = 0
    """Of logits or probabilities."""
    changed: int = 0
    """The rows whose top choice is another."""
    missed: float = 0.0
    """Of probabilities: the error in the places where either side finds something."""


def loss_of(got: Array, wanted: Array, *, scores: bool = False, least_rms: float = 0.0) -> Loss:
    """`scores` says that the last axis holds logits or probabilities. Only finite wanted values count."""
    finite = np.isfinite(wanted)
    if got.shape != wanted.shape or not np.isfinite(got[finite]).all():
        return Loss(math.inf, 0.0)
    got, wanted = (np.where(finite, each, 0).astype(np.float64) for each in (got, wanted))
    got, wanted = unmasked(got, wanted)
    lengths = float(np.linalg.norm(got) * np.linalg.norm(wanted))
    error = _relative(got, wanted, least_rms)
    # Zeros have no direction, so their error stands in.
    cosine = float(np.vdot(got, wanted)) / lengths if lengths else max(1 - error, 0.0)
    if not scores or not wanted.size or wanted.shape[-1] < 2:
        return Loss(error, cosine)
    chosen = np.take_along_axis(wanted, got.argmax(-1)[..., None], -1)[..., 0]
    changed = int(np.count_nonzero(chosen < wanted.max(-1)))
    if wanted.shape[-1] < FEWEST_VALUES:
        return Loss(error, cosine, error, chosen.size, changed)
    centred = _relative(got - got.mean(-1, keepdims=True), wanted - wanted.mean(-1, keepdims=True), min(least_rms, 1))
    return Loss(error, cosine, centred, chosen.size, changed)


def error_of_finds(got: Array, wanted: Array, *, has_background: bool) -> float:
    """An object may fill 1% of a mask or of a detector's scores, so that an error over all places hardly sees it.

    With `has_background`, the classes of the last axis add up to 1, and the commonest stands for nothing found.
    """
    if got.shape != wanted.shape:
        return math.inf
    found = (got > 0.5) | (wanted > 0.5)
    if has_background:
        found[..., wanted.reshape(-1, wanted.shape[-1]).sum(0).argmax()] = False
    got, wanted = got[found], wanted[found]
    size = max(float(np.linalg.norm(got)), float(np.linalg.norm(wanted)), math.sqrt(_FEWEST_FINDS))
    return float(np.linalg.norm(got - wanted)) / size


def _relative(got: Array, wanted: Array, least_rms: float) -> float:
    least = max(least_rms, SMALLEST_SCALE) * math.sqrt(max(wanted.size, 1))
    return float(np.linalg.norm(got - wanted)) / max(float(np.linalg.norm(wanted)), least)
