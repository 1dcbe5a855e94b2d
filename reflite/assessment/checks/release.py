"""What the app's release cannot load, and what it loads and gets wrong."""

import re
from collections.abc import Iterator

from reflite.assessment.case import Case, check
from reflite.assessment.log.hypotheses import LAST_WITHOUT_APPENDED_DATA, claims_due_to
from reflite.issues import rules
from reflite.issues.finding import Finding, listed, located, other_nodes_text
from reflite.kernels import dtypes as t
from reflite.kernels.dtypes import type_name
from reflite.model.format.layout import TENSOR_TYPES
from reflite.rewrites.change import Repair, repair_of
from reflite.rewrites.constants import with_weights_inside
from reflite.rewrites.dequantize import in_float
from reflite.runtime.site import Site
from reflite.targets.forms import form_repair
from reflite.targets.releases import CURRENT, Release
from reflite.targets.target import Target
from reflite.targets.versions import accepted_versions, releases_accepting

_RUNTIME_TYPES = {1: t.FLOAT32, 2: t.INT32, 3: t.UINT8, 4: t.INT64, 6: t.BOOL, 7: t.INT16, 9: t.INT8, 10: t.FLOAT16}
"""By their numbers in a log, which are not the file's."""


@check
def op_versions(case: Case) -> Iterator[Finding]:
    if case.target.micro:  # it ignores versions, and the ops that it lacks are among its defects
        return
    release = case.target.release or CURRENT
    codes = {(node.op, node.version) for _, _, node in case.model.all_nodes() if not node.is_custom}
    too_new = {(op, version) for op, version in codes if not case.target.loads_op(op, version)}
    types = {tensor.dtype for graph in case.model.subgraphs for tensor in graph.tensors}
    unknown_types = {dtype for dtype in types if not case.target.loads_type(dtype)}
    if not too_new and not unknown_types:
        return
    claims = case.log.of("op_version", "op_code", "data_type", "no_interpreter")
    sites = [
        site
        for site in case.sites()
        if (site.op, site.node.version) in too_new or any(spec.dtype in unknown_types for spec in site.inputs)
    ]
    sites.sort(key=lambda site: not any(claim.op == site.op for claim in claims))
    lacks = [_lack(release, op, version) for op, version in sorted(too_new)]
    lacks += [f"It does not know the type {type_name(dtype)}." for dtype in unknown_types]
    able = set.intersection(*(set(releases_accepting(*code)) for code in too_new)) if too_new else {CURRENT}
    yield Finding(
        rules.OP_VERSION,
        "error",
        f"{sites[0] if sites else 'the file'} needs a newer runtime than {release}",
        " ".join(lacks[:12]) + (f" {_feature(sites[0])}{other_nodes_text(sites)}" if sites else ""),
        (f"Ship {min(able)} or later." if able else "No release that reflite knows loads it: convert it again.")
        + " Never lower the version number alone: the model then loads and is silently wrong.",
        repair=form_repair(sites, Target(release)),
        claims=tuple(claims),
        **(located(sites) if sites else {}),
    )


def _lack(release: Release, op: str, version: int) -> str:
    accepted = accepted_versions(release, op)
    has = f"knows versions {accepted[0]} to {accepted[-1]}" if accepted else "has no kernel for it"
    return f"The file uses {op} version {version}, and {release} {has}."


def _feature(site: Site) -> str:
    per_channel = any(spec.quant and spec.quant.per_channel for spec in site.inputs)
    types = listed(list(dict.fromkeys(type_name(spec.dtype) for spec in site.inputs)))
    return (
        f"The node reads {types or 'nothing'}" + (", with a weight scale for each channel" if per_channel else "") + "."
    )


@check
def appended_weights(case: Case) -> Iterator[Finding]:
    release = case.target.release
    if not case.target.micro and (release is None or release > LAST_WITHOUT_APPENDED_DATA):
        return
    buffers = [tensor.buffer for graph in case.model.subgraphs for tensor in graph.tensors if tensor.buffer]
    if outside := [buffer for buffer in buffers if buffer.after_flatbuffer]:
        fits = sum(len(buffer.data) for buffer in buffers) < 2**31 - 2**24
        yield Finding(
            rules.APPENDED_WEIGHTS,
            "error",
            f"the weights are stored after the flatbuffer, where {release or 'TFLite Micro'} does not look",
            f"{len(outside)} tensors give an offset in place of their data. "
            + (
                f'Runtimes up to {LAST_WITHOUT_APPENDED_DATA} ignore it, and fail with "Input tensor N lacks data".'
                if release
                else "Micro ignores it, and silently computes with whatever its arena holds."
            ),
            "Ship 2.14 or later." if release else "Convert again with the weights inside the flatbuffer.",
            own_effect="fails" if release else "wrong",
            repair=Repair("move the weights into the flatbuffer", with_weights_inside) if fits else None,
            claims=tuple(case.log.of("lacks_data")),
        )


@check
def refused_types(case: Case) -> Iterator[Finding]:
    """The log refuses the very types that a node has, and today's kernel takes them."""
    for claim in case.log.of("node"):
        index = claim.number("node")
        if index is None or index >= len(case.model.main.nodes) or not re.search(r"(?i)\btypes?\b", claim.check):
            continue
        site = Site(case.plan, index)
        if claim.op not in (None, site.op) or not site.is_valid or site.invoke_error:
            continue
        types = {spec.dtype for spec in (*site.inputs, *site.outputs)}
        said = {_RUNTIME_TYPES.get(number) for number in claim.mismatch or ()}
        said |= {dtype for dtype in TENSOR_TYPES if re.search(rf"\b{type_name(dtype).upper()}\b", claim.check)}
        if said and said <= types and not any(claims_due_to(case, each) for each in case.target.defects):
            yield Finding(
                rules.OP_VERSION,
                "error",
                f"the app's runtime does not take the types of {site}",
                f'It says "{claim.check}". {_feature(site)} {CURRENT} takes that, so the app has an older kernel.',
                "Ship a newer runtime.",
                repair=repair_of([site], in_float),
                claims=(claim,),
                **located([site]),
            )
