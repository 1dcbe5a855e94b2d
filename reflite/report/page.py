"""A sheet as one HTML page that needs nothing else."""

import base64
import hashlib
import math
import os
import sys
from collections import Counter
from collections.abc import Sequence
from importlib.resources import files
from pathlib import Path
from typing import Any

import jinja2
from markupsafe import escape

from reflite.files import PathLike
from reflite.kernels.dtypes import type_name
from reflite.model.layers import layer_of, shortened_layers
from reflite.report import charts
from reflite.report.sheet import Measure, Sheet
from reflite.report.text import printable

_LAYER_WIDTH = 40


def page(sheet: Sheet, sources: Sequence[PathLike | None] = ()) -> str:
    """A page gets passed on, so it names the user's `sources` without the folders that they lie in."""
    html = _rendered(sheet)
    folders = {Path(source).parent for source in sources if source and Path(source).is_absolute()}
    for folder in sorted(folders, reverse=True):
        if folder != folder.parent:
            html = html.replace(str(escape(f"{folder}{os.sep}")), "")
    return html


def _rendered(sheet: Sheet) -> str:
    template, style, script = (
        files("reflite.report").joinpath(f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    environment = jinja2.Environment(
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters["printable"] = printable
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    axis = charts.Axis(len(sheet.model.subgraphs[sheet.subgraph].nodes) if sheet.model else 0)
    return environment.from_string(template).render(
        sheet=sheet,
        style=style,
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        frame=charts,
        axis=axis,
        drawings=[charts.draw(chart, axis) for chart in sheet.charts if chart.bars.values],
        strip=charts.strip(sheet.sides, axis),
        sides=Counter(sheet.sides),
        table=_table(sheet),
    )


def _table(sheet: Sheet) -> dict[str, Any] | None:
    """A cell is its text, or for a number [value, text, whether it is bad]."""
    if sheet.model is None:
        return None
    model, rows = sheet.model, list[dict[str, Any]]()
    measures = [measure for measure in sheet.measures if measure.values]
    layers = {(number, index): layer_of(model, number, index) for number, index, _ in model.all_nodes()}
    short = shortened_layers(layers.values(), _LAYER_WIDTH)
    has_layers = any(short)
    for number, index, node in model.all_nodes():
        made = [model.subgraphs[number].tensors[tensor] for tensor in node.outputs[:1]]
        tone, remark = sheet.marks.get((number, index), ("", ""))
        cells = [
            [len(rows), f"{number}:{index}" if number else str(index), False],
            printable(node.op),
            *[short[layers[number, index]]] * has_layers,
            "".join(printable(tensor.name) for tensor in made),
            "".join(f"{type_name(tensor.dtype)} {tensor.open_shape}" for tensor in made),
            *([sheet.sides[index] if number == sheet.subgraph else ""] if sheet.sides else []),
            *(_cell(measure, index) if number == sheet.subgraph else "" for measure in measures),
            remark,
        ]
        rows.append({"id": f"{number}:{index}", "tone": tone, "cells": cells})
    columns = [
        ("node", "number"),
        ("op", "op"),
        *[("layer", "op")] * has_layers,
        ("output", "name"),
        ("stored as", "plain"),
    ]
    columns += [("runs on", "plain")] * bool(sheet.sides) + [(measure.title, "number") for measure in measures]
    return {"columns": [*columns, ("remark", "remark")], "rows": rows}


def _cell(measure: Measure, node: int) -> list[object] | str:
    value = measure.values.get(node, math.nan)
    if math.isnan(value):
        return ""
    return [max(min(value, sys.float_info.max), -sys.float_info.max), measure.text(value), node in measure.bad]
