"""Items of a batch that affect each other, in a model that was made for one item."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from reflite.assessment.case import Case, experiment
from reflite.compare.lockstep import Streamed, lockstep
from reflite.issues import rules
from reflite.issues.finding import Finding, located
from reflite.kernels.dtypes import FLOATS, Array
from reflite.measure.gap import peak, real_error
from reflite.model.walk import upstream
from reflite.policy.sizes import is_more_than_reordering
from reflite.rewrites.replicate import replicating_repair
from reflite.rewrites.unfreeze import batch_of
from reflite.runtime.failure import NodeError
from reflite.runtime.program import Program
from reflite.runtime.site import Site

_QUESTION = "whether the items of the batch affect each other"
_PROBES = {"first": (0, 1), "last": (-1, -1)}
"""The item that is kept, and the way that the others move. Both are needed for a minimum, or a running sum."""


@experiment
def mixed_batch(case: Case, found: Sequence[Finding]) -> Iterator[Finding]:
    count = batch_of(case.model, case.feed.shapes) or 0
    grown = [t.shape != tuple(shape) for t, shape in zip(case.feed.tensors, case.feed.shapes, strict=True)]
    if count < 2 or any(t.shape[0] != 1 for t, grew in zip(case.feed.tensors, grown, strict=True) if grew):
        return
    if not case.observed.usable or any(finding.rule is rules.FROZEN_SHAPE for finding in found):
        return
    if case.observed.spare_runs < 2 * len(_PROBES):
        case.tally.not_examined.append(_QUESTION)
        return
    inputs = next(case.observed.samples()).call.arrays
    generated = replace(case.feed, given={}, stream=None, links={}).arrays(case.seed + 1)
    for which, (item, sign) in _PROBES.items():
        triples = zip(inputs, generated, grown, strict=True)
        others = [_with_other_items(x, y, item, sign) if grew else x for x, y, grew in triples]
        try:
            mixing, errors = _one_item_in(case, inputs, others, count, item)
        except NodeError:  # the other items were not valid ones
            case.tally.not_examined.append(_QUESTION)
            return
        if changed := [tensor for tensor, error in errors.items() if is_more_than_reordering(error)]:
            is_open = all(t.open_shape[0] is None for t, grew in zip(case.feed.tensors, grown, strict=True) if grew)
            yield _finding(case, which, mixing, changed[0], errors[changed[0]], is_open)
            return
    graph = case.model.main
    if unchecked := [tensor for tensor in graph.outputs if tensor in graph.producers and tensor not in errors]:
        name = graph.tensors[unchecked[0]].name
        case.tally.not_examined.append(f"{_QUESTION}, since they cannot be told apart in output {name!r}")


def _finding(case: Case, which: str, mixing: Sequence[int], tensor: int, error: float, is_open: bool) -> Finding:
    """An axis that the file leaves open may hold tokens or points, which are meant to affect each other."""
    graph = case.model.main
    above = upstream(graph, graph.producers[tensor])
    site = next((Site(case.plan, index) for index in mixing if index in above), None)
    return Finding(
        rules.MIXED_BATCH,
        "note" if is_open else "warning",
        f"{site} mixes the items of the batch" if site else "the items of the batch affect each other",
        (
            "The first axis is dynamic, and need not be a batch. If it is one, an item's result depends on the others."
            if is_open
            else "The model was stored for one item, and runs on more. But an item's result depends on the others."
        ),
        "Unless that is meant, leave the first axis out of that step in the source model, or run one at a time.",
        proof=f"With only the other items changed, the {which} item's output {graph.tensors[tensor].name!r} "
        + (f"moved by {error:.2g} of its peak." if np.isfinite(error) else "changed."),
        evidence="replayed",
        repair=replicating_repair(case.stored_plan, case.feed.shapes),
        **(located([site]) if site else {}),
    )


def _with_other_items(x: Array, generated: Array, item: int, sign: int) -> Array:
    """Floats also go beyond all that there were, so that an extreme over the whole batch moves."""
    changed = generated.copy()
    if x.dtype in FLOATS:
        changed = (x + sign * (2 * peak(x) + 1 + np.abs(generated))).astype(x.dtype)
    changed[item] = x[item]
    return changed


def _one_item_in(
    case: Case, inputs: Sequence[Array], others: Sequence[Array], count: int, item: int
) -> tuple[list[int], dict[int, float]]:
    """The nodes that leave too little unchanged to hold that item, and how far that moved in each output that shows it.

    Counting equal values needs no knowledge of where the batch lies in each tensor.
    """
    graph, mixing, errors = case.model.main, [], dict[int, float]()
    for pair in lockstep(Program(case.model), inputs, Streamed(Program(case.model), others), follow=False):
        for tensor, ours in pair.ours.items():
            theirs, stored = pair.theirs[tensor], case.stored_plan.specs[tensor].dims
            if ours.dtype.names or ours.shape != theirs.shape:
                continue
            if np.count_nonzero((ours == theirs) | (ours != ours)) * count < ours.size:
                mixing.append(pair.site.index)
            is_batched = stored and stored[0] == 1 and ours.shape[:1] == (count,)
            if tensor in graph.outputs and (is_batched or ours.shape == stored):
                own = [item] if is_batched else ...  # an output that did not grow is all that each item gets
                errors[tensor] = real_error(theirs[own], ours[own], case.plan.specs[tensor].quant)
    return mixing, errors
