"""A GPU delegate's verdict, and float16's blame, as a sheet and as JSON."""

from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from dataclasses import asdict, replace
from itertools import groupby
from typing import Any, TypeVar

from reflite.diagnose.gpu import GpuSurvey
from reflite.gpu_emulator.delegates import DELEGATES
from reflite.gpu_emulator.verdict import NodeVerdict, Verdict
from reflite.issues import rules
from reflite.issues.finding import EVIDENCE, sentence
from reflite.model.entries import Entry
from reflite.model.graph import Model, Subgraph
from reflite.precision.blame import Blame
from reflite.precision.expectation import Setting
from reflite.report.coverage import coverage_json, verdict_line
from reflite.report.findings import finding_json
from reflite.report.sheet import RANDOM_INPUTS, Card, Chart, Measure, Sheet, Table, Tone, path_onwards
from reflite.report.text import counted

T = TypeVar("T")
_MOST_ROWS = 8
_MOST_CAUSES, _MOST_REFUSALS, _MOST_PARTITIONS = 5, 3, 3
_BACKEND_NAMES = {"opencl": "OpenCL", "opengl": "OpenGL"}
_STAGES = {
    "load": "LiteRT does not load the model",
    "prepare": "the model fails before the delegate is asked",
    "gate": "a dynamic tensor keeps the delegate out",
    "build": "the graph build fails",
    "transform": "the delegate fails while it rewrites its graph",
    "backend": "the backend cannot run the delegate's graph",
}


def gpu_json(survey: GpuSurvey) -> dict[str, Any]:
    """`expect` is over every signature. The other fields are of the first, and `signatures` has the rest."""
    return {
        **_signature_json(survey),
        "result": survey.result,
        "basis": survey.basis,
        "coverage": coverage_json(survey.coverage),
        "expect": survey.expect,
        "precision": survey.precision,
        "notes": survey.notes,
        "settings": list(map(asdict, survey.settings)),
        "signatures": list(map(_signature_json, survey.others)),
    }


def _signature_json(survey: GpuSurvey) -> dict[str, Any]:
    return {
        "signature": survey.entry.name,
        **_verdict_json(survey.verdict, survey.entry),
        "expect": survey.own_expect,
        "findings": [finding_json(finding) for finding in survey.findings],
        "device": survey.device,
        "spared": survey.spared,
        "untried": survey.untried,
        "called": [_verdict_json(each, survey.entry) for each in survey.verdict.called],
        "float16": _float16_json(survey) if survey.blame or survey.not_run else None,
    }


def _verdict_json(verdict: Verdict, entry: Entry) -> dict[str, Any]:
    on_gpu = set(verdict.delegated)
    return {
        "delegate": verdict.delegate,
        "backend": verdict.backend,
        "subgraph": entry.number(verdict.subgraph),
        "expect": verdict.expect,
        "outcome": verdict.outcome,
        "delegated": verdict.delegated,
        "error": verdict.error and asdict(verdict.error),
        "nodes": [_node_json(node, node.index in on_gpu) for node in verdict.nodes],
        "dynamic_tensor": verdict.dynamic and asdict(verdict.dynamic),
        "partitions": list(map(asdict, verdict.partitions)),
        "gpu_share": verdict.gpu_share,
        "crossings": list(map(asdict, verdict.crossings)),
        "stranding": verdict.stranding and asdict(verdict.stranding),
        "lost_outputs": verdict.lost_outputs,
        "warnings": list(map(asdict, verdict.warnings)),
        "other_subgraphs": verdict.other_subgraphs,
        "log": verdict.log,
    }


def _node_json(node: NodeVerdict, delegated: bool) -> dict[str, Any]:
    return {
        "index": node.index,
        "op": node.op,
        "supported": node.supported,
        "delegated": delegated,
        "message": node.message,
        "reason": node.reason,
        "broken": list(map(asdict, node.broken)),
        "work": node.work,
    }


def _float16_json(survey: GpuSurvey) -> dict[str, Any]:
    blame = survey.blame
    return {
        "constants": list(map(asdict, survey.constants)),
        "not_run": survey.not_run,
        "random_inputs": survey.random_inputs,
        "all_nan": survey.all_nan,
        "drifts": survey.drifts,
        "precision": blame and blame.precision,
        "profile": blame and blame.profile,
        "faults": list(map(asdict, blame.faults)) if blame else [],
        "nodes": [{**asdict(node), "headroom": node.headroom} for node in blame.nodes] if blame else [],
        "outputs": list(map(asdict, blame.outputs)) if blame else [],
        "keep_float32": survey.keep and asdict(survey.keep),
    }


def gpu_sheet(survey: GpuSurvey, name: str, model: Model, every_node: bool = False, fix: str = "") -> Sheet:
    """What will happen, the causes in order, and the command `fix` that repairs them."""
    verdict, surveys = survey.verdict, (survey, *survey.others)
    is_bad = survey.result != "right" or any(each.spared or each.is_out_of_range or each.all_nan for each in surveys)
    tone: Tone = "fine" if survey.is_sound else "error" if is_bad else "warning"
    sheet = Sheet("gpu", name, model, _expectation(survey), tone, subgraph=survey.entry.subgraph)
    for each in surveys:
        lead = f"Signature {each.entry.name!r}, {each.own_result}: it" if survey.others else "It"
        sheet.facts += [f"{lead} {_share(each.verdict)}."] * bool(survey.others or not each.verdict.error)
        sheet.facts += filter(None, [_float16_fact(each)])
    sheet.facts += _other_settings(survey)
    sheet.notes.append(verdict_line(survey.result, survey.basis))
    cards = [card for each in surveys for card in _cards(each, model, every_node)]
    for card in cards if every_node else _shortened(cards):
        sheet.add(card)
    if verdict.outcome == "partial" and (every_node or survey.expect == "right"):
        sheet.tables.append(_partitions(verdict, every_node))
    if every_node and verdict.nodes:
        sheet.tables.append(_node_table(verdict))
    if survey.blame and survey.blame.nodes and not survey.all_nan:
        sheet.tables.append(_blame_table(survey.blame, every_node))
    add_survey(sheet, survey)
    if survey.precision != "fp32" and any(each.verdict.delegates_bodies for each in surveys):
        sheet.notes.append("The GPU also takes nodes of a called subgraph. The table of own errors leaves those out.")
    sheet.notes += survey.notes
    if untried := dict.fromkeys(code for each in surveys for code in each.untried if each.own_result == "right"):
        sheet.notes.append(f"Some values would bring out {', '.join(untried)}. Give --input to try yours.")
    if fix and any(each.verdict.expect != "right" or each.verdict.outcome != "full" for each in surveys):
        sheet.next_command = fix
    return sheet


def _expectation(survey: GpuSurvey) -> str:
    verdict, delegate = survey.verdict, DELEGATES[survey.verdict.delegate]
    backend = verdict.backend or next(iter(delegate.backends), "")
    on = f" on {_BACKEND_NAMES[backend]}" if backend else ""
    word = survey.result if survey.result == "right" else survey.result.upper()
    if survey.result == "right" and any(each.spared for each in (survey, *survey.others)):
        word = "right on these inputs ONLY"
    return f"Expect: {word}, with {delegate.title}{on} in {survey.precision}."


def _other_settings(survey: GpuSurvey) -> list[str]:
    """A line for each backend, with the precisions that fare alike together."""
    lines, own = [], survey.verdict.backend or (survey.settings and survey.settings[0].backend)
    for backend, rows in groupby(survey.settings, lambda each: each.backend):
        rest = [each for each in rows if (each.backend, each.precision) != (own, survey.precision)]
        parts = [_in_words(alike) for alike in _alike(rest, lambda each: (each.expect, each.cause), False)]
        lines.append(f"{_BACKEND_NAMES.get(backend or '', 'Other precisions')}: {'; '.join(parts)}.")
    return lines


def _in_words(alike: Sequence[Setting]) -> str:
    """These settings were only looked up in the tables, which cannot call them right."""
    first, precisions = alike[0], " and ".join(each.precision for each in alike)
    if first.expect == "right":
        return f"no known fault in {precisions} (not run)"
    return f"{first.expect} in {precisions}" + (f" ({first.cause})" if first.cause else "")


def _float16_fact(survey: GpuSurvey) -> str:
    if not (blame := survey.blame):
        return ""
    if survey.all_nan:
        return "Its outputs are all NaN in float32 too, so float16's error is unknown. Run `reflite explain`."
    size = f"the outputs differ from float32 by {blame.error:.2g} of their peak"
    outcome = "the outputs hold NaN or infinity where float32 has numbers" if blame.error == float("inf") else size
    apart = ", apart from its defects" if survey.verdict.faults else ""
    device = f"on {survey.device.title()}, " if survey.device else ""
    return f"In {blame.precision}, {device}with the driver profile {blame.profile}, {outcome}{apart}."


def _cards(survey: GpuSurvey, model: Model, separately: bool) -> Iterator[Card]:
    for verdict in (survey.verdict, *survey.verdict.called):
        number = survey.entry.number(verdict.subgraph)
        cards = list(_verdict_cards(verdict, separately))
        if survey.spared:
            cards = [replace(card, tone="note") if card.tone == "error" else card for card in cards]
        if verdict is survey.verdict:
            cards += _other_causes(survey)
            cards += _float16_cards(survey, model.subgraphs[number], separately)
        elif not separately:
            cards = [card for card in cards if card.tone == "error"]
        for card in cards:
            yield replace(card, subgraph=number, title=card.title + (f", in subgraph {number}" if number else ""))


def _other_causes(survey: GpuSurvey) -> Iterator[Card]:
    """What decides the result, and is not among the delegate's own details."""
    for finding in survey.findings:
        is_shown = finding.rule.phase == "delegate" or finding.rule in (rules.FLOAT16_DRIFT, rules.FLOAT16_OVERFLOW)
        is_shown |= finding.rule is rules.GPU_VALUES and finding.defect is not None
        if finding.effect in ("fails", "wrong", "unknown") and not is_shown:
            tone: Tone = "warning" if finding.effect == "unknown" else "error"
            nodes = () if finding.subgraph else finding.nodes
            closing = [finding.proof] if finding.proof else []
            yield Card(tone, finding.code, finding.title, [finding.cause], closing, remedy=finding.remedy, nodes=nodes)


def _shortened(cards: Sequence[Card]) -> list[Card]:
    """Errors first, each kind once, and of the refusals those that cost most nodes."""
    first = [alike[0] for alike in _alike(cards, lambda card: (card.code, card.log, card.tone), False)]
    errors, warnings, notes = ([card for card in first if card.tone == tone] for tone in ("error", "warning", "note"))
    warnings.sort(key=lambda card: -len(card.nodes))
    shown = [*errors[:_MOST_CAUSES], *warnings[:_MOST_REFUSALS], *notes]
    if hidden := [card for card in cards if not any(card is each for each in shown)]:
        codes = list(dict.fromkeys(card.code for card in hidden))
        title = f"--all shows {len(hidden):,} more: {', '.join(codes[:4])}{' and others' * (len(codes) > 4)}"
        shown.append(Card("note", "more", title))
    return shown


def add_survey(sheet: Sheet, survey: GpuSurvey) -> None:
    """The partitions, and float16's headroom and error."""
    verdict = survey.verdict
    on_gpu, refused = set(() if verdict.error else verdict.delegated), {node.index for node in verdict.refused}
    sheet.sides = ["GPU" if n.index in on_gpu else "refused" if n.index in refused else "CPU" for n in verdict.nodes]
    sheet.notes += [] if sheet.command == "gpu" else [f"{_expectation(survey)} It {_share(verdict)}."]
    sheet.notes += [f"Float16 was not emulated, because {survey.not_run}."] * bool(survey.not_run)
    sheet.notes += [RANDOM_INPUTS] * (survey.random_inputs and RANDOM_INPUTS not in sheet.notes)
    if (blame := survey.blame) and not survey.all_nan:
        room = {node.index: node.headroom for node in blame.nodes if node.peak}
        overflowing = frozenset(index for index, factor in room.items() if factor < 1)
        headroom = Measure("float16 headroom", room, _factor, overflowing, lower_is_worse=True)
        errors = {node.index: node.own_error for node in blame.nodes}
        error = Measure("own error", errors, bad=frozenset(i for i in errors if errors[i] == float("inf")))
        growth = "By what factor each node's values could still grow. Below 1 they overflow."
        adds = f"What each node adds in {blame.precision} when it gets float32's inputs, as a share of its peak."
        charts = [Chart("Float16 headroom", growth, headroom, limit=(1.0, "overflow"))]
        if not sheet.charts:  # a diff has its own errors
            charts.append(Chart("Float16 error along the graph", adds, error))
        sheet.charts += charts
        sheet.measures += [chart.bars for chart in charts]


def _share(verdict: Verdict) -> str:
    total = counted(len(verdict.nodes), "node")
    outcomes = {
        "fails": "fails on this model",
        "partial": f"takes {len(verdict.delegated):,} of {total}: {_percent(verdict.gpu_share)} of the arithmetic",
        "full": f"takes the whole model ({total})",
        "none": f"takes nothing ({total})",
    }
    return outcomes[verdict.outcome]


def _verdict_cards(verdict: Verdict, separately: bool) -> Iterator[Card]:
    def card(tone: Tone, code: str, nodes: Iterable[int | None], texts: list[str], log: str, lead: str = "") -> Card:
        places = list(dict.fromkeys(node for node in nodes if node is not None))
        where = f"node {places[0]} ({verdict.nodes[places[0]].op})" if places else "the model"
        return Card(tone, code, lead + where, texts, _likewise(places[1:]), log, nodes=places)

    if error := verdict.error:
        texts = [sentence(error.reason), *["The process crashes, with no message of its own."] * error.crashes]
        yield card("error", error.rule or error.stage, [error.node], texts, error.message, f"{_STAGES[error.stage]}: ")
    faults = list(verdict.faults) if separately or not verdict.error else []
    faults.sort(key=lambda fault: (fault.effect == "wrong", fault.node or 0))  # a failure comes before any value
    rest = [each for each in verdict.warnings if each not in faults and (separately or each.is_note)]
    for same in _alike([*faults, *rest], lambda warning: warning.code, separately):
        first = same[0]
        tone: Tone = "error" if first in faults else "note"
        lead = "" if first.is_note else "wrong values: " if first.effect == "wrong" else "it cannot start: "
        only = f"On {_BACKEND_NAMES[first.backend]} only. " if first.backend and tone == "note" else ""
        text = f"{only}{sentence(first.text)} {EVIDENCE[first.evidence]}"
        yield card(tone, first.code, (warning.node for warning in same), [text], first.message, lead)
    for alike in _alike(verdict.refused, lambda node: (node.op, node.broken[0].rule), separately):
        node = alike[0]
        reasons = [sentence(node.reason)]
        reasons += [f"{sentence(broken.reason)} [{broken.rule}]" for broken in node.broken[1:] if separately]
        nodes = (each.index for each in alike)
        yield card("warning", node.broken[0].rule, nodes, reasons, f"{node.op}: {node.message}", "refused: ")


def _float16_cards(survey: GpuSurvey, graph: Subgraph, separately: bool) -> Iterator[Card]:
    for first, *others in _alike(survey.constants, lambda fault: (fault.kind, fault.op), separately):
        nodes = [first.node, *(other.node for other in others)]
        title, closing = f"node {first.node} ({first.op})", _likewise(nodes[1:])
        yield Card("warning", rules.FLOAT16_CONSTANT.code, title, [sentence(first.text)], closing, nodes=nodes)
    rooms = {node.index: [("headroom", _factor(node.headroom))] for node in survey.blame.nodes} if survey.blame else {}
    for fault in survey.blame.faults if survey.blame else ():
        is_mild, title = fault.kind == "underflow", f"first at node {fault.node} ({fault.op})"
        path = [] if is_mild else path_onwards(graph, fault.node, lambda node: rooms.get(node, ()))
        tone: Tone = "note" if is_mild else "error"
        yield Card(
            tone,
            fault.kind if is_mild else rules.FLOAT16_OVERFLOW.code,
            title,
            [sentence(fault.text)],
            path=path,
            nodes=[fault.node],
        )
    if survey.drifts and survey.blame and survey.blame.nodes and not survey.is_out_of_range:
        worst = max(survey.blame.nodes, key=lambda node: node.own_error)
        text = f"Nothing overflows. This node adds the largest error: {worst.own_error:.2g} of its peak."
        yield Card(
            "error", rules.FLOAT16_DRIFT.code, f"most at node {worst.index} ({worst.op})", [text], nodes=[worst.index]
        )
    if keep := survey.keep:
        title = f"keep {_plural('node', keep.nodes, 12)} in float32" if keep.nodes else "no node needs float32"
        text = f"The error is then {keep.error:.2g}, within the tolerance of {keep.tolerance:g}."
        yield Card("note", "keep-float32", title, [text], nodes=keep.nodes)


def _partitions(verdict: Verdict, every_node: bool) -> Table:
    total = sum(node.work for node in verdict.nodes) or 1
    ranked = sorted(verdict.partitions, key=lambda partition: (not partition.delegated, -len(partition.nodes)))
    shown = ranked if every_node else ranked[:_MOST_PARTITIONS]
    rows = [
        ("GPU" if p.delegated else "CPU", len(p.nodes), _percent(p.work / total), _ranges(p.nodes, 4)) for p in shown
    ]
    sentences = [f"{len(ranked) - len(shown):,} more are not shown."] if len(ranked) > len(shown) else []
    for side, words in (("gpu", "to the GPU"), ("cpu", "back to the CPU")):
        if tensors := [crossing for crossing in verdict.crossings if crossing.to == side]:
            size, numbers = sum(crossing.size_bytes for crossing in tensors), [crossing.tensor for crossing in tensors]
            sentences.append(f"Copied {words}: {_plural('tensor', numbers)} ({counted(size, 'byte')}).")
    if (worst := verdict.stranding) and worst.nodes_gained > 0:
        company = f", with {len(worst.alike) - 1:,} more like it," if len(worst.alike) > 1 else ""
        sentences.append(
            f"Node {worst.node} ({verdict.nodes[worst.node].op}){company} keeps the most work off the GPU. "
            f"If it were supported, the GPU would have {len(verdict.delegated) + worst.nodes_gained:,} nodes and "
            f"{_percent(verdict.gpu_share + worst.share_gained)} of the arithmetic."
        )
    title = f"{counted(len(ranked), 'partition')} of supported nodes:"
    return Table([("on", "nodes", "arithmetic", "which"), *rows], title, " ".join(sentences))


def _node_table(verdict: Verdict) -> Table:
    on_gpu = set() if verdict.error else set(verdict.delegated)

    def why(node: NodeVerdict) -> str:
        if node.index in on_gpu or verdict.error:
            return "" if node.supported or node.unpacks_float16 else node.broken[0].rule
        return node.broken[0].rule if node.broken else "supported, but not in a chosen partition"

    rows = [(node.index, node.op, "GPU" if node.index in on_gpu else "CPU", why(node)) for node in verdict.nodes]
    return Table([("node", "op", "on", "why"), *rows])


def _blame_table(blame: Blame, every_node: bool) -> Table:
    worst = sorted(blame.nodes, key=lambda node: -node.own_error)[: _MOST_ROWS - 2]
    tightest = sorted(blame.nodes, key=lambda node: node.headroom)[:2]
    shown = blame.nodes if every_node else sorted({*worst, *tightest}, key=lambda node: node.index)
    rows = [(n.index, n.op, f"{n.own_error:.2g}", f"{n.peak:.5g}", _factor(n.headroom)) for n in shown]
    hidden = len(blame.nodes) - len(shown)
    legend = "Own error is what a node adds when it gets float32's inputs, as a share of its peak."
    legend += f" --all shows {counted(hidden, 'more node')}." if hidden else ""
    return Table([("node", "op", "own error", "largest value", "headroom"), *rows], legend=legend)


def _alike(items: Iterable[T], key: Callable[[T], Hashable], separately: bool) -> list[list[T]]:
    groups: dict[Hashable, list[T]] = {}
    for position, item in enumerate(items):
        groups.setdefault(position if separately else key(item), []).append(item)
    return list(groups.values())


def _likewise(nodes: Sequence[int]) -> list[str]:
    return [f"Likewise {_plural('node', nodes)}."] if nodes else []


def _percent(share: float) -> str:
    """Never 0% or 100% unless it is."""
    return "<1%" if 0 < share < 0.01 else ">99%" if 0.99 < share < 1 - 1e-12 else f"{share:.0%}"


def _factor(headroom: float) -> str:
    return "ample" if headroom > 1e6 else f"{headroom:,.0f}x" if headroom >= 10 else f"{headroom:.2g}x"


def _plural(noun: str, numbers: Sequence[int], most: int = _MOST_ROWS) -> str:
    return f"{noun}{'s' * (len(set(numbers)) != 1)} {_ranges(numbers, most)}"


def _ranges(numbers: Sequence[int], most: int) -> str:
    runs = [[n for _, n in run] for _, run in groupby(enumerate(sorted(set(numbers))), lambda pair: pair[1] - pair[0])]
    words = [str(run[0]) if len(run) == 1 else f"{run[0]}-{run[-1]}" for run in runs[:most]]
    rest = sum(map(len, runs[most:]))
    return ", ".join(words) + (f" and {rest:,} more" if rest else "")
