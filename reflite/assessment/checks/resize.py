"""Inputs that were resized, and the nodes that cannot follow."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any

from reflite.assessment.case import Case, check, numbers_proof, refusals, shape_chain
from reflite.errors import LimitError, OpError
from reflite.issues import rules
from reflite.issues.finding import Finding, located, other_nodes_text, sentence
from reflite.kernels.shape import shape_text
from reflite.model.graph import ABSENT
from reflite.model.walk import upstream
from reflite.rewrites.replicate import replicating_repair
from reflite.rewrites.unfreeze import Followed, Frozen, batch_of, followed, unfreezing_repair
from reflite.runtime.failure import NodeError
from reflite.runtime.plan import Plan
from reflite.runtime.program import Program
from reflite.runtime.site import Site, sites_of

_FARTHEST, _NODES_TRIED = 64, 20_000


@check
def resizing(case: Case) -> Iterator[Finding]:
    if refusals([case.stored_plan]):
        return
    if not case.feed.is_resized:
        yield from _frozen_open_dimensions(case)
        return
    error = next(iter(refusals([case.plan])), None)
    if any(len(shape) != len(t.shape) for shape, t in zip(case.feed.shapes, case.feed.tensors, strict=True)):
        yield from [_other_rank(case, error)] if error else ()
        return
    shapes, is_batch = case.feed.shapes, batch_of(case.model, case.feed.shapes) is not None
    result = followed(Program(case.model).all_plans(), shapes)
    stuck = result.stuck or next(_misfed_layers(result), None)
    copies = replicating_repair(case.stored_plan, shapes)
    if stuck and (not result.frozen or (error and stuck[0].index == error.index)):
        site, reason = stuck
        failure = error or NodeError(case.model, 0, site.index, site.inputs, OpError(reason), "prepare")
        yield replace(_cannot_follow(case, failure), repair=copies)
    elif result.frozen:
        finding = _frozen(case, result.frozen, shapes, case.plan, error)
        is_open = all(t.open_shape.admits(shape) for t, shape in zip(case.feed.tensors, shapes, strict=True))
        if not error and not is_batch and all(frozen.site.op.startswith("RESIZE") for frozen in result.frozen):
            return  # a fixed RESIZE is how a model accepts any image
        if not error and is_open and not is_batch:
            finding = replace(finding, severity="note")
        if stuck:
            cause = f"{finding.cause} Even so, node {stuck[0].index} would fail: {stuck[1]}."
            yield replace(finding, cause=cause, repair=copies)
        elif is_batch and result.merges:
            yield replace(finding, repair=copies)
        else:
            yield replace(finding, repair=replace(unfreezing_repair(result, shapes), otherwise=copies))
    elif error:
        yield replace(_cannot_follow(case, error), repair=copies)


def _misfed_layers(result: Followed) -> Iterator[tuple[Site, str]]:
    """FULLY_CONNECTED cuts any input into rows of its own depth and drops the rest, without a word."""
    assert result.specs
    for site in sites_of(result.plans[0], "FULLY_CONNECTED"):
        before, now = site.input(0), result.specs(site.node.inputs[0])
        if site.is_valid and before.is_static and now.is_static and before.shape[1:] != now.shape[1:]:
            depth = site.input(1).shape.static[1]
            if depth and now.shape[-1] != depth and depth in (before.shape[-1], before.shape.replace(0, 1).size):
                yield site, f"it silently cuts its input {now.shape} into rows of {depth}, which its weights fix"


def _frozen_open_dimensions(case: Case) -> Iterator[Finding]:
    """The file says that some dimensions may change. Try that."""
    opened = [tensor.open_shape for tensor in case.feed.tensors]
    if case.feed.sized or not any(None in shape for shape in opened):
        return
    shapes = [
        tuple(dim or 2 * size for dim, size in zip(o, s, strict=True))
        for o, s in zip(opened, case.feed.shapes, strict=True)
    ]
    try:
        result = followed(case.plans, shapes)
        resized = Program(case.model).plan(shapes)
    except LimitError:
        return
    # Only a RESHAPE is sure to be a mistake: a fixed RESIZE is how a model accepts any image.
    if any(frozen.site.op == "RESHAPE" for frozen in result.frozen) and not result.stuck:
        finding = _frozen(case, result.frozen, shapes, resized, next(iter(refusals([resized])), None))
        remedy = f"The file marks that size as open. If the app resizes it, add --shape {shape_text(shapes[0])}."
        yield replace(finding, severity="note", remedy=remedy)


def _resize_in_words(case: Case, shapes: Sequence[Sequence[int]]) -> str:
    changes = [(t, s) for t, s in zip(case.feed.tensors, shapes, strict=True) if t.shape != tuple(s)]
    return " and ".join(f"input {t.name!r} from {shape_text(t.shape)} to {shape_text(s)}" for t, s in changes)


def _failure_fields(case: Case, error: NodeError, shapes: Sequence[Sequence[int]]) -> dict[str, Any]:
    claims = case.claims_about(error)
    proof = numbers_proof(error, claims, f"Resizing {_resize_in_words(case, shapes)}")
    if case.guessed_shapes:
        proof += " That size is a guess which fits the log; give the real one with --shape."
    reshaping = [claim for claim in case.log.of("xnnpack") if claim.fields.get("action") == "reshape"]
    return {"proof": proof, "blamed_node": error.index, "claims": (*claims, *reshaping)}


def _frozen(
    case: Case, found: list[Frozen], shapes: Sequence[Sequence[int]], resized: Plan, error: NodeError | None
) -> Finding:
    above = upstream(resized.graph, error.index) if error else set()
    found = sorted(found, key=lambda frozen: frozen.site.index not in above)
    first, sites = found[0], [frozen.site for frozen in found]
    end = error.index if error and first.site.index in above else first.site.index
    need = f"gets {first.source}, and should make {first.intended}" if first.intended else "still holds the old size"
    finding = Finding(
        rules.FROZEN_SHAPE,
        "error" if error else "warning",
        f"{first.site} has a frozen size" + (f", and node {end} gets the blame" if end != first.site.index else ""),
        f"Its {first.what} was fixed at conversion. After resizing {_resize_in_words(case, shapes)} it {need}."
        + other_nodes_text(sites),
        "Convert again at the size that the app uses, or with that dimension open.",
        own_effect="fails" if error else "wrong",
        proof="No node objects, so the new size is swallowed without an error.",
        chain=shape_chain({"as stored": case.stored_plan, "after the resize": resized}, first.site.index, end),
        **located(sites),
    )
    return replace(finding, **_failure_fields(case, error, shapes)) if error else finding


def _other_rank(case: Case, error: NodeError) -> Finding:
    return Finding(
        rules.IMPLICIT_RESIZE,
        "error",
        f"the input was given another rank; node {error.index} ({error.node.op}) is not at fault",
        "The model prepares at its stored shapes. The Java and Dart bindings silently resize an input to the shape of "
        "the array that they are handed, so a flat or over-nested array makes an early node fail.",
        "The model is valid; change the app. Pass a byte buffer, or an array nested exactly as the input.",
        **_failure_fields(case, error, case.feed.shapes),
    )


def _cannot_follow(case: Case, error: NodeError) -> Finding:
    site = Site(case.plan, error.index)
    resized = [t for t in dict.fromkeys(site.node.inputs) if t != ABSENT and _new_sizes(case, t)]
    origins = list({origin.index: origin for t in resized if (origin := _origin(case, t))}.values())
    fixed = [f"{spec!r}" for spec in site.inputs if spec.constant and (spec.dtype.kind != "i" or spec.quant)]
    why = [f"This node's constants ({', '.join(fixed)}) fit only those."] if fixed else []
    why += ["Its operands now disagree in size."] * (len(resized) > 1) + [_how_it_sizes(each) for each in origins]
    culprit = origins[0] if len(resized) == len(origins) == 1 and not fixed and _has_window(origins[0]) else site
    nearest = _nearest_sizes(case)
    return Finding(
        rules.BAD_RESIZE,
        "error",
        f"{site} cannot follow the resize of the input"
        if culprit is site
        else f"{culprit} has a fixed window, and leaves {site} a size that it cannot take",
        " ".join(["The model prepares at its stored shapes.", *why]),
        (f"The nearest size that prepares is {nearest}." if nearest else "Keep the stored size.")
        + (" For another, a dense layer needs training again." if site.op == "FULLY_CONNECTED" else "")
        + (
            " To take any size, pool the whole image in the source model."
            if "POOL" in culprit.op and culprit is not site
            else ""
        ),
        chain=shape_chain({"after the resize": case.plan}, culprit.index, site.index) if culprit is not site else None,
        **_failure_fields(case, error, case.feed.shapes),
        **located([culprit]),
    )


def _new_sizes(case: Case, tensor: int) -> set[int | None]:
    """Those of its axes that the resize has changed."""
    old, new = case.stored_plan.specs[tensor].dims, case.plan.specs[tensor].dims
    return {now for stored, now in zip(old or (), new or (), strict=False) if stored != now}


def _origin(case: Case, tensor: int) -> Site | None:
    """The node that last worked a changed size out. Those after it only hand that size on."""
    graph, sizes = case.plan.graph, _new_sizes(case, tensor)
    while (index := graph.producers.get(tensor)) is not None:
        handing = (t for t in graph.nodes[index].inputs if t != ABSENT and sizes <= _new_sizes(case, t))
        if (tensor := next(handing, ABSENT)) == ABSENT:
            return Site(case.plan, index)
    return None


def _has_window(site: Site) -> bool:
    return site.option("stride_h") is not None


def _how_it_sizes(site: Site) -> str:
    window = (
        f"a window of {site.option('filter_height')}x{site.option('filter_width')} and " if "POOL" in site.op else ""
    )
    how = (
        f", with {window}a stride of {site.option('stride_h')}x{site.option('stride_w')}," if _has_window(site) else ""
    )
    source = site.input(2 if site.op == "TRANSPOSE_CONV" else 0)
    return sentence(f"{site}{how} makes {site.output.dims} of {source.dims}")


def _nearest_sizes(case: Case) -> str | None:
    """Found by trial, moving all resized axes alike."""
    program, reach = Program(case.model), min(_FARTHEST, _NODES_TRIED // (2 * len(case.plan.graph.nodes)))
    for step in (sign * distance for distance in range(1, reach + 1) for sign in (-1, 1)):
        shapes = [
            [new if new == old else max(new + step, 1) for old, new in zip(tensor.shape, shape, strict=True)]
            for tensor, shape in zip(case.feed.tensors, case.feed.shapes, strict=True)
        ]
        plan = program.plan(shapes)
        misfed = Followed([case.stored_plan], [], specs=plan.specs.__getitem__)
        if not refusals([plan]) and not any(_misfed_layers(misfed)):
            return ", ".join(map(shape_text, shapes))
    return None
