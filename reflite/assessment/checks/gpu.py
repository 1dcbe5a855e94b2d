"""Why a GPU delegate refuses, fails on or miscomputes a model, grouped by origin."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from difflib import SequenceMatcher
from typing import TYPE_CHECKING

from reflite.assessment.case import Case, check, shape_chain
from reflite.assessment.checks.variables import REFUSAL_OF_VARIABLES, variable_tensors
from reflite.issues import rules
from reflite.issues.finding import EVIDENCE, Finding, Severity, listed, located, other_nodes_text, sentence
from reflite.logs.claims import Claim, logged_batch
from reflite.model.walk import upstream
from reflite.rewrites.change import repair_of
from reflite.rewrites.constants import Constants, foldable, folding_repair
from reflite.rewrites.dilation import dilated_pattern, one_dilated_convolution
from reflite.rewrites.ranks import has_high_rank
from reflite.runtime.site import Site, sites_of
from reflite.targets.forms import form_repair

if TYPE_CHECKING:
    from reflite.gpu_emulator.verdict import GpuWarning, Verdict


@check
def dynamic_tensor(case: Case) -> Iterator[Finding]:
    if case.target.delegate is None or (dynamic := case.verdict.dynamic) is None or dynamic.node is None:
        return
    site = Site(case.plan, dynamic.node)
    feeder = case.plan.graph.producers.get(dynamic.operand) if dynamic.operand is not None else None
    shape_readers = (
        [i for i in sorted(upstream(site.graph, feeder)) if site.graph.nodes[i].op == "SHAPE"]
        if feeder is not None
        else []
    )
    foldable_away = dynamic.operand in Constants(case.plan).tensors
    culprit = Site(case.plan, shape_readers[-1]) if shape_readers and foldable_away else site
    yield Finding(
        rules.DYNAMIC_TENSOR,
        "error",
        f"{culprit} makes tensor {dynamic.tensor} dynamic, so the GPU delegate takes nothing",
        f"At {site}, {dynamic.reason}. "
        + (
            "That is only shape arithmetic: once the inputs' sizes are pinned it folds into a constant."
            if foldable_away
            else "Pinning the inputs' sizes would not make it static."
        ),
        "Convert again with every dimension fixed."
        if foldable_away
        else "Cut the model there with `reflite reduce --nodes`.",
        blamed_node=site.index,
        chain=shape_chain({"makes": case.plan}, culprit.index, site.index) if culprit is not site else None,
        repair=folding_repair(case.plan) if foldable_away else None,
        claims=tuple(case.log.of("dynamic")),
        **located([culprit]),
    )


@check
def refused_nodes(case: Case) -> Iterator[Finding]:
    """Each troubled node goes to the first origin that accounts for it."""
    if case.target.delegate is None or case.verdict.dynamic:
        return
    verdict, plan, error = case.verdict, case.plan, case.verdict.error
    if error and error.stage == "prepare":
        return
    if error and REFUSAL_OF_VARIABLES in error.message:
        yield from variable_tensors(case, "LiteRT's accelerator")
        return
    troubled = {node.index for node in verdict.refused} | ({error.node} if error and error.node is not None else set())
    patterns = [found for site in sites_of(plan, "BATCH_TO_SPACE_ND") if (found := dilated_pattern(site))]
    constant = foldable(plan, Constants(plan)) if troubled else []
    origins = {
        _dilated: [site for found in patterns for site in (found.split, found.convolution, found.merge)],
        _unfolded: [
            *constant,
            *(reader for site in constant for reader in site.consumers() if _wants_constant(verdict, site, reader)),
        ],
        _high_rank: [site for site in sites_of(plan) if has_high_rank(site)],
    }
    for explain, sites in origins.items():
        if mine := troubled.intersection(site.index for site in sites):
            troubled -= mine
            yield _with_cost(case, explain(case, sites), mine)
    if error and (error.node is None or error.node in troubled):
        troubled.discard(-1 if error.node is None else error.node)
        yield _cannot_build(case)
    alike: dict[tuple[str, str], list[Site]] = {}
    for index in sorted(troubled):
        alike.setdefault((verdict.nodes[index].op, verdict.nodes[index].broken[0].rule), []).append(Site(plan, index))
    worst = verdict.stranding.alike if verdict.stranding else ()
    for sites in sorted(alike.values(), key=lambda sites: sites[0].index not in worst):
        yield _with_cost(case, _unsupported(case, sites), {site.index for site in sites})


def _wants_constant(verdict: "Verdict", feeder: Site, reader: Site) -> bool:
    return any(rule.wants_constant or rule.tensor in feeder.node.outputs for rule in verdict.nodes[reader.index].broken)


def _dilated(case: Case, sites: list[Site]) -> Finding:
    return Finding(
        rules.DILATED_CONV,
        "warning",
        f"{sites[0]} starts a dilated convolution that the converter did not fold",
        f"Together, {listed(sites[:3])} are one dilated convolution, which the GPU would take. "
        f"An open batch size keeps the converter from folding them.{other_nodes_text(sites[::3])}",
        "Convert again with a fixed batch size.",
        repair=repair_of(sites[2::3], one_dilated_convolution),
        **located(sites),
    )


def _unfolded(case: Case, sites: list[Site]) -> Finding:
    return Finding(
        rules.UNFOLDED_CONSTANT,
        "warning",
        f"{sites[0]} gives a constant that was never folded",
        "Its result is the same on every run. The delegate wants an op's data computed, and its parameters stored.",
        "Convert again with fixed shapes and constant folding.",
        repair=folding_repair(case.plan),
        **located(sites),
    )


def _high_rank(case: Case, sites: list[Site]) -> Finding:
    tensors = (*sites[0].node.outputs, *sites[0].node.inputs)
    index = next(t for t in tensors if t >= 0 and len(case.plan.specs[t].dims or ()) > 4)
    name, spec = case.plan.graph.tensors[index].name, case.plan.specs[index]
    return Finding(
        rules.GPU_RANK,
        "warning",
        f"{sites[0]} brings in a tensor of rank {spec.rank}",
        f"Tensor {index} ({name!r}) is {spec.dims}, and the GPU delegate holds at most four dimensions. That costs it "
        f"{listed(sites)}. Older releases of the delegate accept such nodes, and then fail as a whole.",
        "Merge two axes in the source model.",
        repair=form_repair([site for site in sites if site.op != "RESHAPE"], case.target),
        claims=tuple(claim for claim in case.log.of("gpu_init") if "bad input dims size" in claim.quote),
        **located(sites),
    )


def _unsupported(case: Case, sites: list[Site]) -> Finding:
    node = case.verdict.nodes[sites[0].index]
    return Finding(
        rules.GPU_UNSUPPORTED,
        "warning",
        f"{sites[0]} cannot run on the GPU",
        f'{sentence(node.reason)} The delegate says: "{node.message}"{other_nodes_text(sites)}',
        "Replace the op in the source model, or cut it off and run it in the app.",
        repair=form_repair(sites, case.target),
        **located(sites),
    )


def _with_cost(case: Case, finding: Finding, nodes: set[int]) -> Finding:
    verdict, error = case.verdict, case.verdict.error
    ops = {verdict.nodes[index].op for index in nodes}
    claims = [*finding.claims, *(claim for claim in case.log.of("gpu_refusal") if claim.op in ops)]
    claims += case.log.of("gpu_list", "gpu_count")
    if error and error.node in nodes:
        proof = f"The delegate then fails as a whole: {error.reason}."
        claims += _same_words(case, error.message)
        return replace(finding, severity="error", own_effect="fails", proof=proof, claims=tuple(claims))
    taken = f"{len(verdict.delegated)} of {len(verdict.nodes)} nodes"
    proof = f"The GPU gets {taken}, {verdict.gpu_share:.0%} of the arithmetic."
    if verdict.stranding and verdict.stranding.node in nodes and verdict.stranding.share_gained >= 0.01:
        proof += f" This node keeps the most work off the GPU: {verdict.stranding.share_gained:.0%} of the arithmetic."
    if case.log.of("gpu_list"):
        proof += " The log's list of refused ops is a warning, not a failure."
    if finding.claims:  # the log shows an older delegate failing on it
        return replace(finding, severity="error", own_effect="fails", proof=proof, claims=tuple(claims))
    return replace(finding, proof=proof, claims=tuple(claims))


def _same_words(case: Case, message: str) -> list[Claim]:
    """Numbers and op prefixes vary between releases."""

    def words(text: str) -> str:
        return re.sub(r'^\w+: |"[^"]*"|[^a-z]', "", text.lower())

    def is_alike(logged: str) -> bool:
        """A log may cut a message short, and a later release may add to it."""
        shorter, longer = sorted((words(logged), words(message)), key=len)
        return bool(shorter) and SequenceMatcher(None, shorter, longer[: len(shorter)]).ratio() > 0.7

    return [claim for claim in case.log.of("gpu_init") if message and is_alike(claim.fields["message"])]


def _logged_batch(case: Case) -> tuple[int, str] | None:
    """Where older releases log the size of the batch that they met, the first node that has a tensor of that size."""
    error = case.verdict.error
    sizes = (logged_batch(claim) for claim in case.log.of("gpu_init"))
    if not (error and error.rule == "opengl-batch" and (size := next(filter(None, sizes), None))):
        return None
    for index in case.verdict.delegated:
        node = case.plan.graph.nodes[index]
        for tensor in (t for t in (*node.inputs, *node.outputs) if t >= 0 and not case.plan.specs[t].constant):
            if tuple(case.plan.specs[tensor].dims or ())[:1] == (size,):
                return index, f"OpenGL takes every first axis for the batch, and the log's {size} is tensor {tensor}'s"
    return None


def _cannot_build(case: Case) -> Finding:
    error = case.verdict.error
    assert error
    node, reason = _logged_batch(case) or (error.node, error.reason)
    sites = [] if node is None else [Site(case.plan, node)]
    fallback = case.log.of("no_opencl") if error.stage == "backend" else []
    outcome = "The process crashes without a word." if error.crashes else f'The delegate says: "{error.message}"'
    return Finding(
        rules.GPU_INIT,
        "error",
        f"the GPU delegate accepts {sites[0] if sites else 'the model'} and then cannot build it",
        f"{sentence(reason)} {outcome}",
        "This limit is OpenGL's, so first make OpenCL loadable: declare libOpenCL.so with uses-native-library."
        if case.target.backend == "opengl" and error.stage == "backend"
        else "Change that op in the source model, or run this model on the CPU.",
        repair=form_repair(sites, case.target),
        claims=(*_same_words(case, error.message), *fallback),
        defect=error.rule or None,
        **(located(sites) if sites else {}),
    )


@check
def gpu_warnings(case: Case) -> Iterator[Finding]:
    if case.target.delegate is None:
        return
    alike: dict[str, list[GpuWarning]] = {}
    for warning in case.verdict.warnings:
        if warning.effect != "unknown":
            alike.setdefault(warning.code, []).append(warning)
    for warnings in alike.values():
        is_fault = any(each in case.verdict.faults for each in warnings)
        yield _warning(case, warnings, "warning" if is_fault else "note")
    yield from filter(None, (_in_callee(case, verdict) for verdict in case.verdict.called))


@check
def triggered_by_values(case: Case) -> Iterator[Finding]:
    if case.target.delegate is None:
        return
    triggered = case.verdict_on_values.warnings[len(case.verdict.warnings) :]
    for code, warning in {each.code: each for each in triggered}.items():
        sites = [Site(case.plan, each.node) for each in triggered if each.code == code and each.node is not None]
        workaround = next(each.workaround for each in case.target.defects if each.code == code)
        yield Finding(
            rules.GPU_VALUES,
            "warning",
            f"{sites[0]} goes wrong on the GPU with these inputs",
            f"{sentence(warning.text)} {EVIDENCE[warning.evidence]}{other_nodes_text(sites)}",
            "Dump the outputs on the device, and compare: `reflite diff --against dump.npz`.",
            defect=code,
            evidence=warning.evidence,
            repair=repair_of(sites, workaround) if workaround else None,
            **located(sites),
        )


def _in_callee(case: Case, verdict: "Verdict") -> Finding | None:
    """The delegate is applied to a loop's body or a branch by itself."""
    if verdict.expect == "right":
        return None
    error, fails = verdict.error, verdict.expect == "fails"
    node, text = (error.node, error.reason) if error else (verdict.faults[0].node, verdict.faults[0].text)
    place = (
        f"subgraph {verdict.subgraph}"
        if node is None
        else f"node {node} ({verdict.nodes[node].op}) of subgraph {verdict.subgraph}"
    )
    return Finding(
        rules.GPU_INIT if fails else rules.GPU_MISCOMPUTE,
        "error" if fails else "warning",
        f"{place} {'keeps the GPU delegate from starting' if fails else 'may go wrong on the GPU'}",
        sentence(text),
        "Change that op in the source model, or run this model on the CPU.",
        defect=(error.rule or None) if error else verdict.faults[0].code,
        subgraph=verdict.subgraph,
        node=node,
        op=None if node is None else verdict.nodes[node].op,
        claims=tuple(_same_words(case, error.message if error else "")),
    )


def _warning(case: Case, warnings: Sequence["GpuWarning"], severity: Severity) -> Finding:
    first, fails = warnings[0], warnings[0].effect != "wrong"
    only = f", with {first.backend}" if first.backend and (fails or severity == "note") else ""
    sites = [Site(case.plan, warning.node) for warning in warnings if warning.node is not None]
    claims = [claim for warning in warnings for claim in _same_words(case, warning.message)]
    return Finding(
        rules.GPU_INIT if fails else rules.GPU_MISCOMPUTE,
        "error" if claims else severity,
        f"{sites[0] if sites else 'the model'} {'fails' if fails else 'may go wrong'} on the GPU{only}",
        f"{sentence(first.text)} {EVIDENCE[first.evidence]}{other_nodes_text(sites)}",
        _remedy(first),
        defect=first.code,
        evidence=first.evidence,
        repair=form_repair(
            sites, case.target, next((d.workaround for d in case.target.defects if d.code == first.code), None)
        ),
        claims=tuple(claims),
        **(located(sites) if sites else {}),
    )


def _remedy(warning: "GpuWarning") -> str:
    if warning.effect == "wrong":
        return "Dump the outputs on the device, and compare: `reflite diff --against dump.npz`."
    if warning.backend == "opengl":
        return "Make OpenCL loadable, and name the device's backend with --backend."
    return "Change that op in the source model, or run this model on the CPU."
