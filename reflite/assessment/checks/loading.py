"""Files whose shapes are sound, and that the runtime refuses all the same: when it loads them, or at every invoke."""

from collections.abc import Iterator
from dataclasses import replace

from reflite.assessment.case import Case, check
from reflite.issues import rules
from reflite.issues.finding import Finding, listed, located, other_nodes_text, sentence
from reflite.model.format.external import self_contained, weight_files
from reflite.rewrites.change import Repair, repair_of, with_kernels
from reflite.rewrites.dequantize import in_float, in_real_numbers
from reflite.rewrites.scales import layout_fault, relabelled, with_scales_relabelled


@check
def scale_layout(case: Case) -> Iterator[Finding]:
    if case.target.trusts_the_file or case.target.is_compiled:
        return
    graphs = case.model.subgraphs
    places = [(n, i) for n, graph in enumerate(graphs) for i, t in enumerate(graph.tensors) if layout_fault(t)]
    if not places:
        return
    first, *others = tensors = [graphs[number].tensors[index] for number, index in places]
    users = [s for s in case.sites() if s.plan.number == places[0][0] and places[0][1] in s.node.inputs]
    repair = Repair("name the axis that the scales run along", with_scales_relabelled)
    yield Finding(
        rules.SCALE_LAYOUT,
        "error",
        f"tensor {places[0][1]} has scales that the runtime refuses to load",
        f"Tensor {first.name!r} {layout_fault(first)}."
        + (f" {len(others):,} more tensors are alike." if others else "")
        + " TFLite Micro does not check this, so a model that was made for it may run there.",
        "Convert the model again with a current converter.",
        repair=repair if all(map(relabelled, tensors)) else None,
        claims=tuple(case.log.of("scale_layout")),
        **(located(users[:1]) if users else {}),
    )


@check
def fails_at_invoke(case: Case) -> Iterator[Finding]:
    reasons = {site: reason for site in case.sites() if (reason := site.invoke_error)}
    if sites := list(reasons):
        repair = repair_of(sites, in_float)
        yield Finding(
            rules.FAILS_AT_INVOKE,
            "error",
            f"{sites[0]} allocates, and then fails at every invoke",
            sentence(reasons[sites[0]]) + other_nodes_text(sites),
            "Convert the model again, with this op in float.",
            repair=repair and replace(repair, baseline=with_kernels(sites, in_real_numbers)),
            claims=case.claims_at(sites),
            **located(sites),
        )


@check
def newer_schema(case: Case) -> Iterator[Finding]:
    model = case.model
    if model.schema_version != 3:
        yield Finding(
            rules.NEWER_SCHEMA,
            "error" if model.schema_version > 3 and not case.target.trusts_the_file else "note",
            f"the file has schema version {model.schema_version}"
            + (", which is newer than reflite" if model.schema_version > 3 else ""),
            "The releases that reflite knows are made for version 3. reflite read the file as if it had that version.",
            "Use the runtime that belongs to its converter.",
        )
    if model.unknown_fields:
        yield Finding(
            rules.NEWER_SCHEMA,
            "note",
            "the file is newer than reflite",
            f"reflite does not know {listed(model.unknown_fields)}, and ignored that. A runtime of the same age would "
            "too, and a newer one may compute something else.",
            "Update reflite. Until then it can examine this file, but not write a repaired one.",
        )


@check
def external_weights(case: Case) -> Iterator[Finding]:
    tensors = [tensor for graph in case.model.subgraphs for tensor in graph.tensors if tensor.external_buffer]
    if not tensors:
        return
    files, claims = listed([repr(name) for name in weight_files(case.model)]), tuple(case.log.of("lacks_data"))
    is_found, is_read = all(tensor.buffer for tensor in tensors), case.target.delegate == "litert-gpu"
    is_sure = claims or case.target.release or case.target.delegate or case.target.trusts_the_file
    yield Finding(
        rules.EXTERNAL_WEIGHTS,
        "error" if not is_found else "note" if is_read else "error" if is_sure else "warning",
        f"the weights are kept in {files}" + ("" if is_found else ", which reflite did not find or cannot read"),
        f"The data of {len(tensors):,} of its tensors is outside the model. LiteRT's CompiledModel and LiteRT-LM read "
        'it. The Interpreter does not, and fails with "Input tensor N lacks data".',
        "Use CompiledModel, and ship the weights too." if is_found else "Put the weights beside the model.",
        repair=Repair("move the weights into the file", self_contained) if is_found else None,
        claims=claims,
    )
