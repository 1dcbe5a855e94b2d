"""How near a replay must come to the numbers that an app got. Errors are shares of those numbers' scale."""

from typing import NamedTuple

from reflite.policy import bounds
from reflite.policy.outputs import Policy


class ReplayBounds(NamedTuple):
    right: float
    """Within this, the app's numbers pass as the model's."""
    exact: float
    """Within this, a mistake reproduces them."""
    final: float
    """Within this, no other mistake could do clearly better, so the search ends."""
    least: float
    """Smaller errors tell nothing apart."""
    float16: float

    def near(self, spread: float) -> float:
        """For an app on a GPU, or with its own resize filter. `spread` is what the known filters do to the numbers."""
        return max(self.float16, min(spread / 2, bounds.DAMAGE))


def replay_bounds(policy: Policy, *, rounded: bool) -> ReplayBounds:
    right = policy.bound(float16=False, rounded=rounded)
    exact = min(right, bounds.COARSE) if policy.tolerance is None else right
    least = 1 / 255 if rounded else bounds.ROUNDING
    return ReplayBounds(right, exact, bounds.CLEAR_LEAD * least, least, max(right, bounds.FLOAT16_OUTPUT))


def is_clearly_nearer(error: float, other: float) -> bool:
    return error * bounds.CLEAR_LEAD < other
