"""Following a bad axis upstream. Each suspect is tested: it is changed, and the failure must go."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import islice, permutations
from typing import NamedTuple

import numpy as np

from reflite.errors import LimitError
from reflite.kernels.contract import OPS, OpFunction, Prepared
from reflite.kernels.dtypes import INT32
from reflite.kernels.spec import Spec
from reflite.model.graph import Model
from reflite.model.walk import upstream
from reflite.runtime.plan import Plan
from reflite.runtime.program import Program
from reflite.runtime.site import Site

_MOST_NODES_PREPARED = 30_000
_AXIS_OPERAND = {"SPLIT": 0, "SPLIT_V": 2, "EXPAND_DIMS": 1, "ARG_MAX": 1, "ARG_MIN": 1}
_AXIS_OPTION = ("CONCATENATION", "PACK", "UNPACK", "GATHER")


class Suspect(NamedTuple):
    site: Site
    change: str
    """Such as "without it"."""
    plan: Plan
    """With that change."""


def misplaced_axis(model: Model, failing: Site) -> Suspect | None:
    """A node at or above the failing one with whose other axis or permutation the whole subgraph can be prepared.

    Where the graph has several such faults, it is enough that the shapes that the file stores are met again.
    """
    plan, above = failing.plan, upstream(failing.graph, failing.index)
    shapes = [plan.specs[tensor].dims for tensor in plan.graph.inputs]
    sites = (Site(plan, index) for index in sorted(above, reverse=True))
    trials = ((site, *change) for site in sites for change in _changes(site))
    found: list[tuple[int, int, int, Suspect]] = []
    for site, words, alteration in islice(trials, max(_MOST_NODES_PREPARED // len(plan.graph.nodes), 4)):
        try:
            tried = Program(model, overrides={site.place: OPS[site.op].altered(alteration)}).plan(shapes, plan.number)
        except LimitError:
            continue
        if all(error.index > failing.index for error in tried.errors) and Site(tried, failing.index).is_valid:
            unmet = sum(not _is_as_stored(tried, index) for index in range(site.index, len(plan.graph.nodes)))
            if not tried.errors or _is_as_stored(tried, failing.index):
                found.append((len(tried.errors), unmet, len(found), Suspect(site, words, tried)))
    return min(found)[-1] if found else None


def _is_as_stored(plan: Plan, index: int) -> bool:
    pairs = ((plan.graph.tensors[t], plan.specs[t].dims) for t in plan.graph.nodes[index].outputs)
    return all(dims is not None and (not tensor.shape or tensor.open_shape.admits(dims)) for tensor, dims in pairs)


def _changes(site: Site) -> Iterator[tuple[str, OpFunction]]:
    if not site.inputs or site.op not in ("TRANSPOSE", *_AXIS_OPERAND, *_AXIS_OPTION):
        return
    rank = max(len(spec.dims or ()) for spec in site.inputs)
    if site.op == "TRANSPOSE" and rank <= 5:
        same = tuple(range(rank))
        for order in dict.fromkeys([same, *((0, *rest) for rest in permutations(same[1:]))]):
            yield "without it" if order == same else f"with the permutation {list(order)}", _with_operand(1, order)
    for axis in range(rank) if site.op != "TRANSPOSE" else ():
        position = _AXIS_OPERAND.get(site.op)
        yield f"on axis {axis}", _with_axis(axis) if position is None else _with_operand(position, axis)


def _with_operand(position: int, value: object) -> OpFunction:
    def prepare(original: OpFunction, *inputs: Spec | None) -> Prepared:
        return original(
            *inputs[:position], replace(Spec.of(np.array(value, INT32)), constant=True), *inputs[position + 1 :]
        )

    return prepare


def _with_axis(axis: int) -> OpFunction:
    return lambda original, *inputs: original(*inputs, axis=axis)
