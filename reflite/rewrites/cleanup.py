"""What the legalizer does after each round: it folds constants, and cancels reshapes, transposes and casts."""

from collections.abc import Callable, Iterator

import numpy as np

from reflite.model.build import Ref
from reflite.model.edit import Editor
from reflite.rewrites.arrange import as_output
from reflite.rewrites.change import Change, Outcome, first_of, same_op_on
from reflite.rewrites.constants import constants_of
from reflite.rewrites.integers import cast
from reflite.rewrites.library import instead, rule
from reflite.rewrites.ranges import is_whole, on_small_integers, range_of, relying_on, whole_range
from reflite.rewrites.ranks import RESHAPES
from reflite.rewrites.stored import UNPACKING, unpacking_nodes
from reflite.runtime.plan import Plan
from reflite.runtime.site import Site, sites_of

_FEW_VALUES = 1024


@rule(static=False)
def folded(site: Site) -> Outcome:
    constants, plan = constants_of(site.plan), site.plan
    if site.op in UNPACKING and unpacking_nodes(site.graph, site.node.outputs[0]):
        return None
    if not constants.has_all(site.node.outputs) or not set(site.node.outputs).isdisjoint(site.graph.outputs):
        return None

    def fold(b: Editor) -> list[Ref]:
        return [b.constant(constants.value(tensor), quant=plan.specs[tensor].quant) for tensor in b.node.outputs]

    return instead(site, "fold constants", fold, pins=not constants.of_the_file.issuperset(site.node.outputs))


def _folded_if_small(site: Site) -> Outcome:
    """Folding a FILL, a TILE or the reader of packed weights would make the file larger."""
    is_small = all(spec.is_static and (spec.size or 0) <= _FEW_VALUES for spec in site.outputs)
    shrinks = site.op in (*RESHAPES, "TRANSPOSE", "CAST") and site.input(0).constant
    return folded(site) if is_small or shrinks else None


def _is_output(site: Site) -> bool:
    return site.node.outputs[0] in site.graph.outputs


def one_reshape(site: Site) -> Outcome:
    if site.op != "RESHAPE" or not (site.output.is_static and site.output.size):
        return None
    first = site
    while (earlier := first.producer()) and earlier.op == "RESHAPE" and earlier.is_valid:
        first = earlier
    if first.input(0).quant != site.output.quant:
        return None
    is_idle = first.input(0).dims == site.output.dims and not _is_output(site)
    if first is site and not is_idle:
        return None
    return instead(site, "cancel reshapes", lambda b: as_output(b, b.operand(0, first.node)), pins=True)


def one_transpose(site: Site) -> Outcome:
    earlier = site.producer() if site.op == "TRANSPOSE" else None
    if not (
        earlier
        and earlier.op == "TRANSPOSE"
        and earlier.is_valid
        and site.input(1).has_value
        and earlier.input(1).has_value
    ):
        return None
    order = earlier.input(1).value[site.input(1).value] % site.input(1).value.size

    def transpose(b: Editor) -> Ref:
        x = b.operand(0, earlier.node)
        return x if (np.diff(order) == 1).all() else same_op_on(b, x, order)[0]

    return instead(site, "cancel transposes", transpose)


@on_small_integers
def one_cast(site: Site, usual: bool) -> Outcome:
    """Where the first CAST loses nothing. A way round by floats is left alone, since it was taken for a reason."""
    if site.op != "CAST" or site.input(0).quant or site.output.quant:
        return None
    if site.input(0).dtype == site.output.dtype and not _is_output(site):
        return instead(site, "cancel casts", lambda b: b.operand(0))
    if not (earlier := site.producer()) or earlier.op != "CAST" or not earlier.is_valid or earlier.input(0).quant:
        return None
    tensor, first, middle = earlier.node.inputs[0], earlier.input(0).dtype, site.input(0).dtype
    if middle.kind not in "fiub" or (first != site.output.dtype and "f" in (first.kind, middle.kind)):
        return None
    (low, high), (least, most) = range_of(site.plan, tensor, usual=usual), whole_range(middle)
    if low < least or high > most or not is_whole(site.plan, tensor):
        return None

    def convert(b: Editor) -> Ref:
        return cast(b, b.ref(tensor), site.output.dtype)

    return instead(site, "cancel casts", convert, **relying_on(site.plan, [tensor], usual))


def without_empty_operands(site: Site) -> Outcome:
    if site.op != "CONCATENATION" or site.option("activation") != "NONE" or not all(s.is_static for s in site.inputs):
        return None
    kept = [at for at, spec in enumerate(site.inputs) if spec.size]
    if not kept or len(site.inputs) == len(kept) > 1 or site.input(kept[0]).quant != site.output.quant:
        return None

    def join(b: Editor) -> list[Ref]:
        return same_op_on(b, *map(b.operand, kept)) if kept[1:] else [b.operand(kept[0])]

    return instead(site, "drop empty tensors", join, pins=True)


CLEANUPS = (_folded_if_small, one_reshape, one_transpose, one_cast, without_empty_operands)
_clean = first_of(*CLEANUPS)


def cleanups(plan: Plan, is_allowed: Callable[[Site, Change], bool]) -> Iterator[tuple[Site, Change]]:
    for site in sites_of(plan):
        if site.is_valid and site.node.outputs and (change := _clean(site)) and is_allowed(site, change):
            yield site, change
