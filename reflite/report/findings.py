"""Findings as a sheet and as JSON."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

from reflite.assessment.case import Case
from reflite.diagnose.explain import Explanation
from reflite.issues.finding import Finding, sentence
from reflite.kernels.shape import shape_text
from reflite.logs.buffers import described
from reflite.model.graph import Model
from reflite.model.walk import path_between
from reflite.report.coverage import coverage_json, coverage_lines, verdict_line
from reflite.report.sheet import Card, Chart, Measure, PathNode, Sheet
from reflite.report.text import as_argument, command_line, counted


def finding_json(finding: Finding) -> dict[str, Any]:
    names = ("code", "severity", "subgraph", "node", "op", "blamed_node", "message", "remedy", "fixable", "nodes")
    chain = finding.chain
    rows = (
        [{"node": i, "op": op, "values": dict(zip(chain.headings, cells, strict=True))} for i, op, cells in chain.rows]
        if chain
        else []
    )
    return {
        **{name: getattr(finding, name) for name in names},
        "effect": finding.effect,
        "defect": finding.defect,
        "evidence": finding.evidence,
        "layer": finding.layer,
        "listing": list(finding.listing),
        "mistakes": list(finding.mistakes),
        "file": finding.line and finding.line[0],
        "line": finding.line and finding.line[1],
        "chain": rows,
        "consequences": [finding_json(consequence) for consequence in finding.consequences],
    }


def explanation_json(explanation: Explanation) -> dict[str, Any]:
    findings = [finding_json(finding) for finding in explanation.findings]
    verdict = {"result": explanation.result, "basis": explanation.basis}
    return {**verdict, "findings": findings, "coverage": coverage_json(explanation.coverage)}


def fix_command(explanation: Explanation, path: str | None, flags: Sequence[str] = ()) -> str:
    """The command that repairs what was found. `flags` are the user's own that say what the inputs are."""
    case = explanation.case
    words = ["reflite", "fix", as_argument(path or "MODEL"), *flags, *(case.target.flags if case else ())]
    words += ["--tolerance", f"{case.policy.tolerance:g}"] if case and case.policy.tolerance is not None else []
    if case and case.guessed_shapes:
        words += [word for shape in case.feed.shapes for word in ("--shape", shape_text(shape))]
    output = "fixed2.tflite" if Path(path or "").name == "fixed.tflite" else "fixed.tflite"
    return command_line([*words, "--output", output])


def explanation_sheet(explanation: Explanation, name: str, command: str) -> Sheet:
    model, faults = explanation.case.model if explanation.case else None, explanation.faults
    headline = sentence(faults[0].title) if faults else "No fault found."
    sheet = Sheet("explain", name, model, headline, faults[0].severity if faults else "fine")
    for finding in explanation.findings:
        sheet.cards.append(finding_card(finding, model, command))
        if finding.chain and finding.chain.shares and finding.subgraph == sheet.subgraph:
            bars = Measure("share of the loss", dict(finding.chain.shares), "{:.0%}".format, frozenset(finding.nodes))
            caption = "Each node was quantized alone, in the model in real numbers, on the worst sample."
            sheet.charts.append(Chart("Where quantization loses accuracy", caption, bars))
            sheet.measures.append(bars)
        for node in dict.fromkeys((*finding.nodes, finding.node)):
            if node is not None:
                sheet.mark((finding.subgraph, node), finding.severity, f"cause: {finding.code}")
        if finding.blamed_node is not None and finding.blamed_node != finding.node:
            sheet.mark((finding.subgraph, finding.blamed_node), "warning", f"blamed for {finding.code}")
    if not faults and (case := explanation.case):
        _describe(sheet, case)
        if explanation.result == "unknown":
            sheet.headline, sheet.tone = f"{sheet.headline.rstrip('.')}, but the result is UNKNOWN.", "warning"
    if case := explanation.case:
        sheet.notes += [release.note] if (release := case.target.release) and release.note else []
        verdict = verdict_line(explanation.result, explanation.basis)
        sheet.notes += [*case.feed.notes, " ".join([verdict, *coverage_lines(explanation.coverage)])]
    return sheet


def _describe(sheet: Sheet, case: Case) -> None:
    """What there is to say of a model without a fault."""
    graph, target = case.model.main, case.target
    sheet.headline = f"No fault found in {counted(sum(len(each.nodes) for each in case.model.subgraphs), 'node')}."
    shapes = {index: case.plan.specs[index].dims for index in graph.outputs if not graph.tensors[index].shape}
    for role, side in (("input", graph.inputs), ("output", graph.outputs)):
        sheet.facts += [
            f"{role} {i}: {described(case.model, index, shapes.get(index))}" for i, index in enumerate(side[:12])
        ]
    untried = {
        "a log (--log)": case.log.text,
        "an old release (--runtime)": target.release or target.micro,
        "a GPU (--delegate, --precision)": target.delegate,
    }
    advice = "A weight that the converter got wrong shows only against the source model (reflite diff)."
    missing = [what for what, tried in untried.items() if not tried]
    sheet.notes.append(f"Not given: {', '.join(missing)}. {advice}" if missing else advice)


def finding_card(finding: Finding, model: Model | None = None, command: str = "") -> Card:
    labels = {finding.blamed_node: "blamed in the log" if finding.claims else "fails here", finding.node: "starts here"}
    path = []
    if chain := finding.chain:
        path = [
            PathNode(i, op, list(zip(chain.headings, c, strict=True)), labels.get(i, "") if chain.is_path else "")
            for i, op, c in chain.rows
        ]
    elif model and finding.node is not None and finding.blamed_node not in (None, finding.node):
        graph = model.subgraphs[finding.subgraph]
        nodes = path_between(graph, finding.node, finding.blamed_node or 0)
        path = [PathNode(index, graph.nodes[index].op, (), labels.get(index, "")) for index in nodes]
    others = [f"Also: {other.title} [{other.code}]." for other in finding.consequences]
    return Card(
        finding.severity,
        finding.code,
        finding.title,
        [finding.cause, *([f"In the source model, it is {finding.layer}."] if finding.layer else [])],
        [text for text in (finding.proof, *others) if text],
        remedy=finding.remedy,
        command=command if finding.fixable and finding.severity != "note" else "",
        path=path,
        is_ranking=bool(chain and not chain.is_path),
        subgraph=finding.subgraph,
        nodes=finding.nodes if model else (),
        listing=finding.listing,
    )
