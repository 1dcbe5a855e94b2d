"""SOFTMAX(x + s * huge), where `s` is a float that nothing proves to be 0 or 1.

SOFTMAX ignores what all of a row share. So the least `s` of each row is taken off first, and the product is then
bounded. Whatever `s` holds, the same places stay open, and the others are still shut out.
"""

import math
from collections.abc import Iterable
from functools import partial

from reflite.kernels.dtypes import FLOAT32
from reflite.model.build import Ref
from reflite.model.edit import Editor, Replacement
from reflite.model.graph import Model
from reflite.rewrites.change import FINITE, Change, Repair, with_changes
from reflite.rewrites.decompose import clamped
from reflite.runtime.site import Site

MASK_VALUE = 1e4
"""Large enough that its exponential vanishes, and small enough that sums of a few masks stay finite."""
_SWALLOWS_LOGITS = 1e9
"""In float32, a row with this much added throughout has lost its logits, and gives equal shares."""
_LARGEST_FACTOR = 2.0**14
_LEAST_BESIDE_ONE = 2.0**-24
_MOVING = ("RESHAPE", "EXPAND_DIMS", "SQUEEZE", "TRANSPOSE", "TILE", "BROADCAST_TO", "SLICE", "STRIDED_SLICE")


def bounding_repair(products: Iterable[Site]) -> Repair | None:
    """For those of the nodes that make such a mask."""
    changes = [(site, change) for site in products if (change := _bounded(site))]
    places = [(site.plan.number, index) for site, change in changes for index in change.replacements]
    if len(set(places)) < len(places):
        return None  # two masks meet in one ADD, and a row's least is then that of their sum

    def apply(model: Model) -> Model:
        return with_changes(model, changes)

    return Repair(changes[0][1].summary, apply, "reorders", cures_nan=True) if changes else None


def _is_plain(site: Site, op: str) -> bool:
    is_float = site.op == op and site.is_valid and site.output.dtype == FLOAT32
    return is_float and site.option("activation") in (None, "NONE")


def _bounded(site: Site) -> Change | None:
    if not _is_plain(site, "MUL"):
        return None
    position = int(site.input(1).constant)
    factor, source = site.input(position), site.input(1 - position)
    if not (factor.constant and factor.size == 1 and 0 < source.rank == site.output.rank):
        return None
    huge, sums = float(factor.value.item()), _sums_before_a_softmax(site)
    if not (sums and math.isfinite(huge)):
        return None
    gain = abs(huge) / MASK_VALUE
    if _is_a_complement(site.producer(1 - position)):
        gain = min(gain, 1 / _LEAST_BESIDE_ONE)
    builders: dict[int, Replacement] = {site.index: partial(_unscaled, side=1 - position, huge=huge)}
    for index, side in sums.items():
        builders[index] = partial(_masked, side=side, gain=gain, swallows=abs(huge) >= _SWALLOWS_LOGITS)
    summary = (
        f"take each row's least off the masks before a SOFTMAX, and bound them at {MASK_VALUE:g}, which still shuts "
        "out logits of up to thousands"
    )
    return Change(summary, builders)


def _is_a_complement(site: Site | None) -> bool:
    """As 1 - mask is. Two of its values are equal, or at least `_LEAST_BESIDE_ONE` apart."""
    if site is None or site.op not in ("SUB", "ADD"):
        return False
    return any(spec.constant and bool((abs(spec.value) == 1).all()) for spec in site.inputs)


def _sums_before_a_softmax(product: Site) -> dict[int, int]:
    """The ADD nodes that it reaches, each with the position of the mask. Empty if it is put to any other use."""
    found: dict[int, int] = {}
    pending = [product]
    while pending:
        site = pending.pop()
        if (tensor := site.node.outputs[0]) in site.graph.outputs:
            return {}
        for reader in site.consumers():
            if reader.op in _MOVING:
                pending.append(reader)
            elif _feeds_a_softmax(reader) and reader.index not in found and site.output.rank:
                found[reader.index] = reader.node.inputs.index(tensor)
            else:
                return {}
    return found


def _feeds_a_softmax(site: Site) -> bool:
    if not _is_plain(site, "ADD") or site.node.inputs[0] == site.node.inputs[1]:
        return False
    softmax = site.sole_consumer()
    return softmax is not None and softmax.op == "SOFTMAX" and softmax.option("beta") > 0


def _unscaled(b: Editor, side: int, huge: float) -> Ref:
    """`s`, with the sign by which more means more masked. Values whose products overflowed were equal, and stay so."""
    mask = b.op("MUL", b.operand(side), -math.copysign(1.0, huge))
    limit = FINITE / abs(huge)
    return clamped(b, mask, -limit, limit) if limit < MASK_VALUE else mask


def _saturated(b: Editor, x: Ref, gain: float) -> Ref:
    """min(x * gain, 1), by factors that float16 holds."""
    steps = math.ceil(math.log(gain, _LARGEST_FACTOR))
    for _ in range(steps):
        x = b.op("MINIMUM", b.op("MUL", x, gain ** (1 / steps)), 1.0)
    return x


def _masked(b: Editor, side: int, gain: float, swallows: bool) -> Ref:
    mask, logits = b.operand(side), b.operand(1 - side)
    least = b.op("REDUCE_MIN", mask, [mask.spec.rank - 1], keep_dims=True)
    if swallows:
        logits = b.op("MUL", logits, b.op("SUB", 1.0, _saturated(b, b.op("ABS", least), gain)))
    return b.op("ADD", logits, b.op("MUL", _saturated(b, b.op("SUB", mask, least), gain), -MASK_VALUE))
