"""How much larger a repair may make the file, its arithmetic, and the arena on Micro."""

import math

from reflite.model.format.write import content_of
from reflite.repair.state import State
from reflite.repair.summary import arena, arithmetic

MAX_GROWTH = 5.0
"""Enough for int8 weights to become float32."""
_FREE_ON_A_PHONE, _FREE_ON_A_CHIP = 5_000_000, 4096
"""Bytes. Unless the user sets a bound, a file or an arena may always grow to this. On a chip that is one page."""
_LITTLE_ARITHMETIC = 10_000_000
"""Any less counts as this much, since it takes next to no time."""


def excess(before: State, after: State, max_growth: float | None) -> str | None:
    """What would grow too much, and how to allow it."""
    free = _FREE_ON_A_PHONE if arena(before) is None else _FREE_ON_A_CHIP
    sizes = {
        "file": (len(content_of(before.model)), len(content_of(after.model))),
        "arena": (arena(before) or 0, arena(after) or 0),
    }
    growths = {what: new / max(old, 1) for what, (old, new) in sizes.items() if max_growth or new > free}
    growths["arithmetic"] = arithmetic(after) / max(arithmetic(before), _LITTLE_ARITHMETIC)
    what = max(growths, key=growths.__getitem__)
    if growths[what] <= (max_growth or MAX_GROWTH):
        return None
    return f"the {what} would grow {growths[what]:.1f} times. Allow that with --max-growth {math.ceil(growths[what])}"
