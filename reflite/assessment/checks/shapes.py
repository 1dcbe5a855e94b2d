"""Nodes that their kernels refuse as they stand in the file."""

from collections.abc import Iterator
from dataclasses import replace

from reflite.assessment.case import Case, check, numbers_proof, refusals, shape_chain
from reflite.assessment.layout import Suspect, misplaced_axis
from reflite.issues import rules
from reflite.issues.finding import Finding, located, other_nodes_text, sentence
from reflite.kernels.dtypes import type_name
from reflite.logs.claims import Claim
from reflite.model.walk import upstream
from reflite.rewrites.change import first_of, repair_of, with_kernels
from reflite.rewrites.dequantize import in_float, in_real_numbers, required_parameters, works_in_float
from reflite.runtime.failure import NodeError
from reflite.runtime.plan import Plan
from reflite.runtime.site import Site, sites_of

_CHANNELS_LAST = ("CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "CONV_3D", "FULLY_CONNECTED", "PRELU")
_CHANNEL_AXIS = {"CONV_2D": 0, "TRANSPOSE_CONV": 0, "FULLY_CONNECTED": 0, "DEPTHWISE_CONV_2D": 3}


@check
def as_stored(case: Case) -> Iterator[Finding]:
    plans = [case.stored_plan, *case.plans[1:]]
    errors = {(error.subgraph, error.index): error for error in refusals(plans)}
    if case.feed.is_resized and not refusals([case.plan]):  # the stored shapes were only placeholders
        errors = {place: error for place, error in errors.items() if place[0]}
    sites = {Site(plans[number], index): error for (number, index), error in errors.items()}
    if broken := [site for site in sites if works_in_float(site)]:
        yield _broken_quantization(case, broken, sites[broken[0]])
    misstated = [] if case.stored_plan.errors and not errors else list(_misstated(case.stored_plan))
    for site in [site for site in sites if site not in broken][:10]:
        above = upstream(site.graph, site.index) if site.plan.number == 0 else set()
        yield _refused(case, site, sites[site], [earlier for earlier in misstated if earlier.index in above])
    if misstated and not errors:
        yield _stored_shape(misstated)
    for error in [error for plan in plans for error in plan.errors if not error.is_refusal][:1]:
        site = Site(plans[error.subgraph], error.index)
        remedy = "Export the file again. If the official runtime runs it, report this to reflite."
        yield Finding(
            rules.NOT_ANALYZED,
            "warning",
            f"{site} could not be analyzed",
            f"{error.reason}.",
            remedy,
            **located([site]),
        )


def _misstated(plan: Plan) -> Iterator[Site]:
    for site in sites_of(plan):
        for index in site.node.outputs[:1]:
            tensor, dims = plan.graph.tensors[index], plan.specs[index].dims
            if tensor.shape and dims is not None and not tensor.dtype.fields and not tensor.open_shape.admits(dims):
                yield site


def _stored_shape(sites: list[Site]) -> Finding:
    first = sites[0]
    return Finding(
        rules.CONVERTER_BUG,
        "note",
        f"{first} does not make the shape that the converter expected",
        f"The file stores {first.graph.tensors[first.node.outputs[0]].open_shape} for its output, but its inputs and "
        f"options give {first.output.dims}, and the runtime goes by those.",
        "Compare with the source model: `reflite diff --against outputs.npz`. Then convert again.",
        **located(sites),
    )


def _refused(case: Case, site: Site, error: NodeError, misstated: list[Site]) -> Finding:
    claims = case.claims_about(error)
    if misstated:
        return replace(
            _stored_shape(misstated),
            severity="error",
            own_effect="fails",
            title=f"{misstated[0]} is the cause, not {site}",
            proof=numbers_proof(error, claims, "Following that shape"),
            blamed_node=site.index,
            chain=shape_chain({"makes": site.plan}, misstated[0].index, site.index),
            claims=claims,
        )
    if not case.feed.is_resized and (suspect := misplaced_axis(case.model, site)):
        return _misplaced(suspect, site, error, claims)
    pairs = zip(site.node.inputs, error.specs, strict=False)
    origins = "; ".join(f"{spec!r}, {site.graph.origin(tensor)}" for tensor, spec in pairs if spec)
    return Finding(
        rules.REFUSED_NODE,
        "error",
        f"{site} cannot be prepared",
        f"{sentence(error.reason)} Its inputs: {origins or 'none'}.",
        "The inputs' open dimensions count as 1: give their real sizes with --shape."
        if any(None in tensor.open_shape for tensor in case.feed.tensors) and not case.feed.sized
        else "No size of the inputs is open, so the fault is in the file. Convert the model again."
        if not case.feed.sized
        else "Convert the model again.",
        claims=claims,
        **located([site]),
    )


def _misplaced(suspect: Suspect, failing: Site, error: NodeError, claims: tuple[Claim, ...]) -> Finding:
    culprit = suspect.site
    if culprit.op == "TRANSPOSE" and culprit.input(1).has_value and culprit.input(1).is_static:
        order = culprit.input(1).ints()
        moves = (
            " That moves the channels off the last axis, where TFLite's layers expect them."
            if order[-1:] != (len(order) - 1,) and failing.op in _CHANNELS_LAST
            else ""
        )
        cause = f"It changes the layout from {culprit.input(0).dims} to {culprit.output.dims}.{moves}"
    else:
        cause = "It works along the wrong axis. Converters do that when they change the layout between NCHW and NHWC."
    reach = "gets further, with the shapes that the file stores" if suspect.plan.errors else "can be prepared"
    return Finding(
        rules.MISPLACED_AXIS,
        "error",
        f"{culprit} is the cause" + (f", not {failing}" if culprit.index != failing.index else ""),
        f"{cause} At {failing}, {error.reason}.",
        "Check that layer in the source model, and convert again. `reflite diff --against model.onnx` compares the "
        "two.",
        proof=sentence(f"{suspect.change}, the model {reach}"),
        blamed_node=failing.index,
        chain=shape_chain({"in the file": failing.plan, suspect.change: suspect.plan}, culprit.index, failing.index),
        evidence="replayed",
        claims=claims,
        **located([culprit]),
    )


def _broken_quantization(case: Case, sites: list[Site], error: NodeError) -> Finding:
    first = sites[0]
    real = "; ".join(f"{type_name(spec.dtype)} with {spec.quant or 'no scale'}" for spec in first.inputs[:4])
    repair = repair_of(sites, first_of(required_parameters, in_float))
    claims = case.claims_at(sites)
    return Finding(
        rules.QUANT_CONSTRAINT,
        "error",
        f"{first} breaks a quantization rule of its kernel",
        f"{_wrong_axis(first) or sentence(error.reason)} Its inputs are {real}. Its output has "
        f"{first.output.quant or 'no scale'}.{other_nodes_text(sites)}",
        "Quantize again, with scales that keep this rule.",
        proof=(
            "The numbers that the log prints for scales are junk; these are the real ones."
            if any(c.mismatch and "scale" in c.check for c in claims)
            else ""
        ),
        repair=repair and replace(repair, baseline=with_kernels(sites, in_real_numbers)),
        claims=claims,
        **located(sites),
    )


def _wrong_axis(site: Site) -> str | None:
    wanted, quant = _CHANNEL_AXIS.get(site.op), site.input(1).quant if site.has_input(1) else None
    if wanted is None or quant is None or not quant.per_channel or quant.axis == wanted:
        return None
    return (
        f"Its weights' scales run along axis {quant.axis}. The kernel wants them on axis {wanted}, one for each "
        f"output channel."
    )
