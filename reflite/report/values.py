"""A tensor's values in a few words."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from reflite.backends.stored import as_real
from reflite.kernels.dtypes import Array, type_name
from reflite.kernels.shape import shape_text
from reflite.model.graph import Subgraph
from reflite.report.labels import Labels
from reflite.report.text import counted, table, wrapped
from reflite.runtime.timing import OpTime

_MOST_LABELLED = 20


def statistics(value: Array) -> dict[str, Any]:
    """The minimum, maximum and mean of the finite values, and counts of the others. Empty for non-numbers."""
    if value.dtype.hasobject or value.size == 0:
        return {}
    numbers = np.abs(value) if value.dtype.kind == "c" else value if value.dtype.kind in "iuf" else value.astype("f")
    finite = numbers[np.isfinite(numbers)]
    counts = {"nan": int(np.isnan(numbers).sum()), "infinite": int(np.isinf(numbers).sum())}
    if finite.size == 0:
        return counts
    return {"min": finite.min().item(), "max": finite.max().item(), "mean": finite.mean(dtype="d").item(), **counts}


def summary(value: Array) -> str:
    return _in_words(statistics(value))


def _in_words(stats: Mapping[str, Any]) -> str:
    parts = [f"{stats['min']:.4g} to {stats['max']:.4g}"] if "min" in stats else []
    parts += [f"{stats[kind]} {label}" for kind, label in (("nan", "NaN"), ("infinite", "infinite")) if stats.get(kind)]
    return ", ".join(parts)


def outputs_text(graph: Subgraph, outputs: list[Array], labels: Mapping[int, Labels] | None = None) -> str:
    rows = [
        (position, graph.tensors[index].name, type_name(value.dtype), shape_text(value.shape), summary(value))
        for position, (index, value) in enumerate(zip(graph.outputs, outputs, strict=True))
    ]
    real = (_real_line(graph, position, value) for position, value in enumerate(outputs))
    named = ((position, _top(graph, outputs, labels or {}, position)) for position in labels or ())
    lines = [wrapped(f"Output {position}: {', '.join(top)}", hanging="  ") for position, top in named if top]
    return "\n".join(
        [table([("output", "name", "type", "shape", "values"), *rows], elastic=1), *filter(None, real), *lines]
    )


def _real_statistics(graph: Subgraph, position: int, value: Array) -> dict[str, Any] | None:
    """None unless the output is quantized."""
    real = as_real(value, graph, graph.outputs[position])
    return None if real is value else statistics(real)


def _real_line(graph: Subgraph, position: int, value: Array) -> str:
    if not (stats := _real_statistics(graph, position, value)):
        return ""
    quant = graph.tensors[graph.outputs[position]].quant
    return wrapped(f"Output {position} in real numbers: {_in_words(stats)} ({quant}).", hanging="  ")


def samples_text(samples: Sequence[Mapping[str, Any]]) -> str:
    """Each output over all the samples, which are in their JSON form; then those that deserve a look."""
    rows: list[tuple[object, ...]] = [("output", "name", "values", "means")]
    for position, seen in enumerate(zip(*(sample["outputs"] for sample in samples), strict=True)):
        stats = {kind: sum(each.get(kind, 0) for each in seen) for kind in ("nan", "infinite")}
        means = {}
        if finite := [each for each in seen if "min" in each]:
            stats |= {"min": min(each["min"] for each in finite), "max": max(each["max"] for each in finite)}
            means = {"min": min(each["mean"] for each in finite), "max": max(each["mean"] for each in finite)}
        rows.append((position, seen[0]["name"], _in_words(stats), _in_words(means)))
    parts = [f"Ran {counted(len(samples), 'sample')}.\n{table(rows, elastic=1)}"]
    if bad := [s["name"] for s in samples if any(each.get("nan") or each.get("infinite") for each in s["outputs"])]:
        parts.append(wrapped(f"warning: NaN or infinity in {len(bad):,} of them, first in {bad[0]}."))
    if named := [(s["name"], each["labels"][0]) for s in samples for each in s["outputs"] if each["labels"]]:
        more = [(f"({len(named) - _MOST_LABELLED:,} more in --json)", "")] * (len(named) > _MOST_LABELLED)
        parts.append(table([("sample", "label"), *named[:_MOST_LABELLED], *more], elastic=0))
    return "\n\n".join(parts)


def profile_text(rows: Sequence[OpTime]) -> str:
    total = sum(row.seconds for row in rows) or 1
    cells = [(row.op, row.calls, f"{row.seconds * 1e3:.2f}", f"{row.seconds / total:.0%}") for row in rows]
    return table([("op", "calls", "ms", "share"), *cells])


def outputs_json(graph: Subgraph, outputs: list[Array], labels: Mapping[int, Labels]) -> list[dict[str, Any]]:
    return [
        {"index": i, "name": graph.tensors[i].name, "dtype": type_name(v.dtype), "shape": v.shape, **statistics(v)}
        | {"labels": _top(graph, outputs, labels, position), "real": _real_statistics(graph, position, v)}
        for position, (i, v) in enumerate(zip(graph.outputs, outputs, strict=True))
    ]


def _top(graph: Subgraph, outputs: list[Array], labels: Mapping[int, Labels], position: int) -> list[str]:
    if position not in labels:
        return []
    return labels[position].top(as_real(outputs[position], graph, graph.outputs[position]))
