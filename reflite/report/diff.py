"""A comparison as a sheet and as JSON."""

from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import asdict
from statistics import median_low
from typing import Any

from reflite.compare.result import Comparison, Divergence, NodeDiff
from reflite.measure.gap import Gap
from reflite.model.graph import Model
from reflite.model.layers import node_text, shortened_layers
from reflite.report.coverage import coverage_json, coverage_lines
from reflite.report.sheet import RANDOM_INPUTS, Card, Chart, Measure, Sheet, Table, path_onwards
from reflite.report.text import WIDTH, counted, table, wrapped

_MOST_ROWS = 20
_MOST_SAMPLES = 5


def diff_json(result: Comparison) -> dict[str, Any]:
    first = result.first_divergence
    return {
        "result": result.result,
        "basis": result.basis,
        "base": result.base,
        "against": result.against,
        "first_divergence": first and asdict(first) | {"layer": first.layer or None},
        "nodes": [_node_json(row) for row in result.nodes],
        "would_pass": {"tolerance": result.least_passing(False), "steps": result.least_passing(True)},
        "drift": result.drift,
        "random_inputs": result.random_inputs,
        "notes": result.notes,
        "coverage": coverage_json(result.coverage),
        "samples": [asdict(sample) for sample in result.samples],
        "matched": result.matched and asdict(result.matched),
    }


def _node_json(row: NodeDiff) -> dict[str, Any]:
    gap = row.own or row.total
    return {
        "subgraph": row.subgraph,
        "index": row.index,
        "layer": row.layer or None,
        "op": row.op,
        "tensor": row.tensor,
        "name": row.name,
        "own_error": row.own and row.own.error,
        "total_error": row.total and row.total.error,
        "unit": "steps" if gap and gap.in_steps else "peak",
        "allowed": row.allowed,
        "cosine": row.total and row.total.cosine,
        "snr_db": row.total and row.total.snr_db,
        "mismatch": gap and gap.mismatch,
    }


def diff_sheet(result: Comparison, name: str, model: Model, every_node: bool = False) -> Sheet:
    pair, first = f"{result.base} and {result.against}", result.first_divergence
    sheet = Sheet("diff", name, model, f"{pair} agree on {counted(len(result.nodes), 'compared node')}.", "fine")
    if result.coverage.not_examined:
        sheet.headline, sheet.tone = f"{sheet.headline[:-1]}, but not all was examined.", "note"
    if result.drift:
        sheet.headline = f"{pair} agree node by node, but their outputs differ."
        sheet.tone = "error" if result.result == "wrong" else "warning"
        sheet.cards.append(_drift_card(result))
    sheet.subgraph = first.subgraph if first else next((row.subgraph for row in result.nodes), 0)
    sheet.facts = coverage_lines(result.coverage)
    if matched := result.matched:
        sheet.facts.append(f"Matched {matched.tensors:,} of {counted(matched.of, 'tensor')} with {result.against}.")
    sheet.notes = [*result.notes, *[RANDOM_INPUTS] * result.random_inputs]
    rows = {row.index: row for row in result.nodes if row.subgraph == sheet.subgraph}
    if first:
        sheet.headline, sheet.tone = f"{pair} first diverge at {first.place}.", "error"
        sheet.cards.append(_card(first, model, rows))
        if first.node is not None:
            sheet.mark((first.subgraph, first.node), "error", f"first divergence: {first.kind}")
    is_related = first is not None and first.kind == "relation"
    if shown := result.nodes if every_node else _notable(result, is_related):
        sheet.tables.append(_node_table(result, shown))
    sheet.tables += _sample_tables(result)
    for row in result.nodes:
        if row.diverges:
            sheet.marks.setdefault((row.subgraph, row.index), ("error", "diverges"))
    _add_measures(sheet, rows)
    return sheet


def _card(first: Divergence, model: Model, rows: Mapping[int, NodeDiff]) -> Card:
    def facts(node: int) -> list[tuple[str, str]]:
        gaps = {"own": rows[node].own, "total": rows[node].total} if node in rows else {}
        return [(title, str(gap)) for title, gap in gaps.items() if gap]

    lines = first.message.split("\n")
    lines += [f"It is inside {node_text(model, *caller)}." for caller in reversed(first.callers)]
    lines += [f"It is in signature {first.signature}."] * (len(model.signatures) > 1 and bool(first.signature))
    lines += [f"It shows in {first.sample}."] * bool(first.sample)
    path = [] if first.node is None else path_onwards(model.subgraphs[first.subgraph], first.node, facts)
    return Card("error", first.kind, f"first at {first.place}", lines, path=path, subgraph=first.subgraph)


def _drift_card(result: Comparison) -> Card:
    size = "in NaN or infinity" if result.drift == float("inf") else f"by {result.drift:.2g} of their peak"
    text = "No node is past its tolerance when it gets the other side's inputs, but the network makes small errors "
    text += "large, as a cancellation or a threshold does. The total error shows where."
    return Card("warning", "drift", f"the outputs differ {size}", [text])


def _node_table(result: Comparison, shown: Sequence[NodeDiff]) -> Table:
    legend = "Own error is a node's error when it gets the other side's inputs. Floats are a share of the peak. "
    legend += "2:5 is node 5 of subgraph 2. " if any(row.subgraph for row in shown) else ""
    if hidden := len(result.nodes) - len(shown):
        legend += f"--all shows {counted(hidden, 'more node')}. "
    legend += _would_pass(result)
    if not any(row.layer for row in shown):
        return Table([("node", "own error", "total error", "cosine", "SNR dB", ""), *map(_cells, shown)], "", legend)
    # The layer takes the cosine's room. The SNR says much the same.
    cells = [("node", "own", "total", "", "SNR dB", ""), *map(_cells, shown)]
    room = WIDTH - 2 - sum(max(len(line[column]) for line in cells) + 2 for column in (0, 1, 2, 4, 5))
    short = shortened_layers((row.layer for row in shown), room)
    layers = ["layer", *(short[row.layer] for row in shown)]
    lines = [(line[0], layer, *line[1:3], *line[4:]) for line, layer in zip(cells, layers, strict=True)]
    return Table(lines, "", legend, elastic=1)


def _sample_tables(result: Comparison) -> Iterator[Table]:
    """For each signature that was called more than once, the worst calls and the spread."""
    groups = defaultdict(list)
    for sample in result.samples:
        groups[sample.signature].append(sample)
    for signature, samples in groups.items():
        errors = [sample.output_error for sample in samples if sample.output_error is not None]
        failing = sum(sample.diverges for sample in samples)
        if len(samples) < 2 or not (failing or any(errors)):
            continue
        worst = sorted(samples, key=lambda each: (not each.diverges, -(each.output_error or 0)))[:_MOST_SAMPLES]
        rows = [
            (s.name, "" if s.output_error is None else f"{s.output_error:.2g}", ("<-" if s.diverges else ""))
            for s in worst
        ]
        where = f" of signature {signature}" if len(groups) > 1 else ""
        legend = f"{failing:,} of {len(samples):,} diverge."
        if errors:
            legend += f" The outputs' error is {min(errors):.2g} to {max(errors):.2g}, median {median_low(errors):.2g}."
        yield Table([("sample", "output error", ""), *rows], f"The worst samples{where}:", legend, elastic=0)


def _add_measures(sheet: Sheet, rows: Mapping[int, NodeDiff]) -> None:
    bad = frozenset(index for index, row in rows.items() if row.diverges)
    for in_steps, unit in ((False, "As a share of the peak"), (True, "In quantization steps")):
        suffix = " (steps)" if in_steps else ""
        own, total = (
            {
                index: gap.error
                for index, row in rows.items()
                if (gap := getattr(row, side)) and gap.in_steps == in_steps
            }
            for side in ("own", "total")
        )
        if own or total:
            text = ("{:.4g}" if in_steps else "{:.2g}").format
            bars, dots = Measure(f"own error{suffix}", own, text, bad), Measure(f"total error{suffix}", total, text)
            allowed = {rows[index].allowed for index in own}
            limit = (min(allowed), "allowed") if len(allowed) == 1 and 0 < min(allowed) < 1e6 else None
            caption = f"{unit}. Own error is a node's error when it gets the other side's inputs."
            sheet.charts.append(Chart(f"Error along the graph{suffix}", caption, bars, dots, limit))
            sheet.measures += [bars, dots]
    sheet.measures.sort(key=lambda measure: not measure.bad.intersection(measure.values))
    for title, field, form in (("cosine", "cosine", "{:.6f}"), ("SNR dB", "snr_db", "{:.1f}")):
        values = {i: value for i, row in rows.items() if (value := getattr(row.total, field, None)) is not None}
        sheet.measures.append(Measure(title, values, form.format, lower_is_worse=True))


def folder_text(results: Mapping[str, Comparison | str]) -> str:
    """One row for each model. A string stands for a model that could not be compared."""
    rows = [("model", "nodes", "float", "steps", "verdict")]
    for name, result in results.items():
        if isinstance(result, str):
            rows.append((name, "", "", "", "not compared"))
            continue
        first = result.first_divergence
        verdict = "agrees in part" if result.coverage.not_examined else "agrees"
        verdict = "outputs drift" if result.drift else verdict
        if first:
            verdict = first.kind + (f" at {_number(first.subgraph, first.node)} {first.op}" if first.op else "")
        worst = (f"{result.least_passing(in_steps):.2g}" for in_steps in (False, True))
        rows.append((name, str(len(result.nodes)), next(worst), next(worst), verdict))
    reasons = [wrapped(f"note: {name}: {why.splitlines()[0]}") for name, why in results.items() if isinstance(why, str)]
    reasons += [
        wrapped(f"note: {name}: {coverage_lines(result.coverage)[-1]}")
        for name, result in results.items()
        if not isinstance(result, str) and result.agrees and result.coverage.not_examined
    ]
    return "\n\n".join([table(rows, elastic=0), *reasons])


def _notable(result: Comparison, is_related: bool) -> list[NodeDiff]:
    """The first nodes that diverge, then the last node, then those with the largest own errors."""
    if is_related:  # the nodes' errors are only the relation's doing
        return []
    last = result.nodes[-1:]
    ranked = sorted(result.nodes, key=lambda n: (not n.diverges, n not in last, 0 if n.diverges else -_own(n)))
    return sorted(ranked[:_MOST_ROWS], key=lambda row: (row.subgraph, row.index))


def _number(subgraph: int, node: int | None) -> str:
    return f"{subgraph}:{node}" if subgraph else str(node)


def _own(row: NodeDiff) -> float:
    return row.own.error if row.own else 0


def _cells(row: NodeDiff) -> tuple[str, ...]:
    cosine, snr = (row.total.cosine, row.total.snr_db) if row.total else (None, None)
    return (
        f"{_number(row.subgraph, row.index)} {row.op}",
        _error(row.own),
        _error(row.total),
        "" if cosine is None else f"{cosine:.6f}",
        "" if snr is None else f"{snr:.1f}",
        "<-" if row.diverges else "",
    )


def _error(gap: Gap | None) -> str:
    if gap is None:
        return ""
    return gap.mismatch.split()[0] if gap.mismatch else str(gap) if gap.in_steps else f"{gap.error:.2g}"


def _would_pass(result: Comparison) -> str:
    share, steps = result.least_passing(False), result.least_passing(True)
    if float("inf") in (share, steps) or (result.first_divergence and result.first_divergence.kind == "relation"):
        return "No tolerance would pass."
    # Rounded up, so that the printed figure does pass.
    flags = [f"--tolerance {share * 1.06:.2g}"] * bool(share) + [f"--steps {-int(-steps // 1)}"] * bool(steps)
    if not flags and result.coverage.not_examined:
        return ""
    return f"Every compared node passes with {' '.join(flags)}." if flags else "Every compared node is bit-identical."
