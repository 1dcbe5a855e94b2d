"""What a rewrite may believe about the data only if the user vouches for it, and the nodes that exist to doubt it."""

from collections.abc import Iterable

import numpy as np

from reflite.errors import UsageError
from reflite.rewrites.stored import is_stored, stored_value
from reflite.runtime.site import Site

SMALL_INTEGERS, FINITE_VALUES = "small-integers", "finite"
USUAL = 2**20
ASSUMPTIONS = {
    SMALL_INTEGERS: f"integer inputs are within {USUAL:,} of 0",
    FINITE_VALUES: "no value is NaN or infinite",
}
_EQUALITIES = ("EQUAL", "NOT_EQUAL")
_ORDERINGS = ("LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL")


def assumptions_named(names: str | Iterable[str]) -> frozenset[str]:
    chosen = frozenset([names] if isinstance(names, str) else names)
    if unknown := chosen - ASSUMPTIONS.keys():
        raise UsageError(f"There is no assumption {min(unknown)!r}. Choose {' or '.join(ASSUMPTIONS)}.")
    return chosen


def unproved(name: str) -> str:
    """Why a rewrite that needs it declines."""
    return f"the graph does not show that {ASSUMPTIONS[name]} (if you know so, add --assume {name})"


def catches_nan(site: Site) -> bool:
    """As isnan and isfinite are converted: x != x, x - x == 0, or a comparison with infinity."""
    if site.op not in (*_EQUALITIES, *_ORDERINGS) or site.input(0).dtype.kind != "f":
        return False
    if site.node.inputs[0] == site.node.inputs[1]:
        return True
    if any(is_stored(site, at) and not np.isfinite(stored_value(site, at)).all() for at in (0, 1)):
        return True
    makers = filter(None, (site.producer(0), site.producer(1)))
    return any(maker.op == "SUB" and maker.node.inputs[0] == maker.node.inputs[1] for maker in makers)
