"""What an error of some size means, for the experiments and the verifier. Errors are shares of a peak."""

from reflite.policy import bounds


def is_more_than_reordering(error: float) -> bool:
    """Float32 sums in another order do not explain it."""
    return error > bounds.ONE_NODE


def is_more_than_float16(error: float) -> bool:
    """Computing one node in float16 would cost less."""
    return error > bounds.COARSE


def is_damage(error: float) -> bool:
    """Quantization costs a sound model less."""
    return error > bounds.DAMAGE


def are_too_few_levels(levels: float) -> bool:
    return levels < bounds.FEWEST_LEVELS


def quantization_bound(tolerance: float | None = None) -> float:
    return bounds.DAMAGE if tolerance is None else tolerance


def node_bound(*, coarse: bool = False) -> float:
    """For one node's own error. A coarse node computes in float16."""
    return bounds.COARSE if coarse else bounds.ONE_NODE


def reordering_of(size: float) -> float:
    """How far a rewrite that reorders float32 arithmetic may move values of this size."""
    return bounds.ROUNDING * size


def rewrite_bound(*, exact: bool, rounded: bool) -> float:
    """For an output of the whole model. `rounded` means that a changed value reaches it through a rounding."""
    if rounded:
        return bounds.QUANTIZED_OUTPUT
    # Even after an exact rewrite, a later sum may run in another order, since its operand lies otherwise in memory.
    return bounds.ROUNDING if exact else bounds.ONE_NODE
