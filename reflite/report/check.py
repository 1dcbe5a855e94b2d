"""The table of `check`: as text, a page, Markdown, JUnit XML and JSON."""

import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import groupby
from typing import Any
from xml.etree import ElementTree

from reflite.checking.check import Checked
from reflite.checking.row import Row
from reflite.issues.finding import sentence
from reflite.report.coverage import coverage_json, coverage_lines
from reflite.report.findings import finding_json
from reflite.report.sheet import Card, Sheet, Table, Tone
from reflite.report.text import as_argument, command_line, counted, markdown_table, printable, wrapped

_HEADER = ("target", "result", "basis", "why")
_TONES: dict[str, Tone] = {"right": "fine", "wrong": "error", "fails": "error", "unknown": "warning"}
_LABEL_WIDTH = 13


def checked_json(checked: Checked) -> dict[str, Any]:
    names = (
        "model",
        "target",
        "flags",
        "result",
        "basis",
        "why",
        "fixable",
        "may_be_fixable",
        "accepted",
        "passed",
        "notes",
    )
    rows = [
        {name: getattr(row, name) for name in names}
        | {"causes": [*map(finding_json, row.causes)], "findings": [*map(finding_json, row.findings)]}
        | {"coverage": coverage_json(row.coverage)}
        for row in checked.rows
    ]
    return {"passed": checked.passed, "settings": checked.settings, "notes": checked.notes, "rows": rows}


def _by_model(checked: Checked) -> Iterator[tuple[str, list[Row]]]:
    return ((model, list(rows)) for model, rows in groupby(checked.rows, lambda row: row.model))


def _cells(rows: Sequence[Row]) -> list[tuple[str, str, str, str]]:
    """A file that cannot be read gets one line."""
    is_unread = all(row.result == "unknown" and not row.coverage.nodes and row.why == rows[0].why for row in rows)
    return [("all", *_cells_of(rows[0])[1:])] if is_unread else list(map(_cells_of, rows))


def _cells_of(row: Row) -> tuple[str, str, str, str]:
    return row.target, row.result if row.passed else row.result.upper(), row.basis, _why(row)


def _why(row: Row) -> str:
    code = f" [{row.causes[0].defect or row.causes[0].code}]" if row.causes else ""
    return row.why + code + ("; fixable" if row.fixable else "") + ("; accepted" if row.accepted else "")


def _headline(checked: Checked) -> str:
    counts = Counter("accepted" if row.accepted else row.result for row in checked.rows)
    verbs = {"fails": "failing"}
    parts = [
        f"{counts[k]:,} {verbs.get(k, k)}" for k in ("right", "accepted", "wrong", "fails", "unknown") if counts[k]
    ]
    return f"{counted(len({row.model for row in checked.rows}), 'model')}: {', '.join(parts)}."


def _notes(checked: Checked) -> list[str]:
    notes = [f"The settings are those of {checked.settings}."] if checked.settings else []
    if any("--delegate" in row.flags for row in checked.rows):
        notes.append("No row was run on a phone.")
    return [
        *notes,
        *map(sentence, checked.notes),
        *dict.fromkeys(sentence(note) for row in checked.rows for note in row.notes),
    ]


def _command(verb: str, row: Row, flags: Sequence[str]) -> str:
    output = ["--output", "fixed2.tflite" if row.model.endswith("fixed.tflite") else "fixed.tflite"] * (verb == "fix")
    names = "samples", "normalize", "tolerance", "float_model"
    settled = {f"--{name.replace('_', '-')}": getattr(row.settings, name) for name in names}
    more = [
        word for flag, value in settled.items() if value is not None and flag not in flags for word in (flag, value)
    ]
    return command_line(["reflite", verb, as_argument(row.model), *flags, *map(str, more), *row.flags, *output])


def _fix_for_all(checked: Checked, row: Row, flags: Sequence[str]) -> str:
    """One file for each target on which this row's model is right or fixable."""
    rows = [
        each
        for each in checked.rows
        if each.model == row.model and (each.fixable or each.may_be_fixable or each.passed)
    ]
    if len(rows) == 1 or not all(each.name for each in rows):
        return _command("fix", row, flags)
    return _command("fix", replace(row, flags=("--target", ",".join(str(each.name) for each in rows))), flags)


class RowPrinter:
    """Turns rows into the lines of the table, one at a time, so that each can be shown as soon as it is known."""

    def __init__(self) -> None:
        self._last: Row | None = None

    def lines(self, row: Row) -> list[str]:
        last, self._last = self._last, row
        if last and last.model == row.model:
            is_repeat = not row.coverage.nodes and (last.result, last.why) == (row.result, row.why)
            return [] if is_repeat else [_line(*_cells_of(row))]
        return [*([""] if last else []), printable(row.model), _line(*_HEADER), _line(*_cells_of(row))]


def _line(target: str, result: str, basis: str, why: str) -> str:
    """A long label gets a line of its own, so that the other columns stay in place."""
    label = f"  {printable(target):{_LABEL_WIDTH}}"
    above = f"{label}\n" if len(label) > _LABEL_WIDTH + 2 else ""
    start = f"{' ' * (_LABEL_WIDTH + 2) if above else label}  {result:7}  {basis:8}  "
    return above + wrapped(why, start, " " * len(start))


def closing_text(checked: Checked, flags: Sequence[str] = ()) -> str:
    """`flags` are the user's own that say what the inputs are."""
    closing = [wrapped(" ".join([_headline(checked), *_notes(checked)]))]
    if row := next((row for row in checked.failures if row.causes), None):
        closing.append(f"More: {_command('explain', row, flags)}")
    if row := next((row for row in checked.failures if row.fixable or row.may_be_fixable), None):
        closing.append(f"{'Fix' if row.fixable else 'Try'}: {_fix_for_all(checked, row, flags)}")
    return "\n".join(closing)


def checked_sheet(checked: Checked, name: str, flags: Sequence[str] = ()) -> Sheet:
    sheet = Sheet("check", name, None, _headline(checked), "fine" if checked.passed else "error", notes=_notes(checked))
    for model, rows in _by_model(checked):
        tones = ["note" if row.accepted else _TONES[row.result] for row in rows]
        sheet.tables.append(Table([_HEADER, *_cells(rows)], model, tones=tones))
        for row in (row for row in rows if row.causes and not row.passed):
            cause, command = row.causes[0], _command("fix", row, flags) * row.fixable
            title = f"{model} on {row.target}: {cause.title}"
            closing = [
                *(f"Also: {other.title} [{other.code}]." for other in row.causes[1:6]),
                *coverage_lines(row.coverage),
            ]
            paragraphs = [f"{cause.cause} {cause.proof}"]
            sheet.cards.append(
                Card(_TONES[row.result], cause.code, title, paragraphs, closing, "", command, cause.remedy)
            )
    return sheet


def checked_markdown(checked: Checked) -> str:
    parts = [f"## reflite check\n\n{_headline(checked)}"]
    for model, rows in _by_model(checked):
        cells = [
            (_literal(target), result if result.islower() else f"**{result}**", basis, _literal(why))
            for target, result, basis, why in _cells(rows)
        ]
        parts.append(f"### {_literal(model)}\n\n{markdown_table(_HEADER, cells)}")
    return "\n\n".join([*parts, *map(_literal, _notes(checked))]) + "\n"


def _literal(text: str) -> str:
    """As character references, which neither a table, a link nor a mention can be made of."""
    return re.sub(r"[\\`*_\[\]<>&|#@~$!]|:(?=\S)|(?<=www)\.", lambda match: f"&#{ord(match[0])};", printable(text))


def checked_junit(checked: Checked) -> str:
    """A model is a suite, and a target a test. An accepted finding is a skip, and an unknown result an error."""
    root = ElementTree.Element("testsuites", name="reflite check")
    for model, rows in _by_model(checked):
        suite = ElementTree.SubElement(root, "testsuite", name=printable(model))
        for row in rows:
            case = ElementTree.SubElement(suite, "testcase", classname=printable(model), name=printable(row.target))
            if row.result != "right":
                tag = "skipped" if row.accepted else "error" if row.result == "unknown" else "failure"
                outcome = ElementTree.SubElement(case, tag, message=printable(f"{row.result}: {_why(row)}"))
                outcome.text = "\n".join(printable(f"{cause.message} {cause.remedy}") for cause in row.causes)
            ElementTree.SubElement(case, "system-out").text = printable(" ".join(coverage_lines(row.coverage)))
    for element in (root, *root):
        for name, tag in (("tests", "testcase"), ("failures", "failure"), ("errors", "error"), ("skipped", "skipped")):
            element.set(name, str(len(element.findall(f".//{tag}"))))
    ElementTree.indent(root)
    return f'<?xml version="1.0" encoding="utf-8"?>\n{ElementTree.tostring(root, "unicode")}\n'
