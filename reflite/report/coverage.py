"""The grounds of a verdict, in words and in JSON."""

from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from reflite.issues.effect import Basis, Result
from reflite.issues.finding import Finding
from reflite.measure.coverage import Coverage
from reflite.report.text import counted

_MOST_LISTED = 6
BASES = {"measured": "measured on the real runtime", "emulated": "on the emulator", "table": "by the tables"}


def coverage_json(coverage: Coverage) -> dict[str, Any]:
    return asdict(coverage)


def verdict_line(result: Result, basis: Basis, causes: Sequence[Finding] = ()) -> str:
    if result == "unknown" and causes:
        return f"Result: UNKNOWN: {causes[0].title}. {causes[0].remedy}"
    if result == "unknown":
        return "Result: UNKNOWN."
    return f"Result: {result if result == 'right' else result.upper()}, {BASES[basis]}."


def coverage_lines(coverage: Coverage) -> list[str]:
    """One sentence on what was run, and one on what was not, if there is any."""
    ran = f"Ran {coverage.nodes_run:,} of {counted(coverage.nodes, 'node')} on {counted(coverage.inputs, 'input')}"
    if not coverage.nodes_run:
        ran = f"Ran none of {counted(coverage.nodes, 'node')}"
    if len(named := [name for name in coverage.signatures if name]) > 1 or named not in ([], ["serving_default"]):
        ran += f", in signature{'s' * (len(named) > 1)} {_listed(named, ', ')}"
    if coverage.targets:
        ran += f". Asked: {_listed(list(coverage.targets), '; ')}"
    gaps = [f"Not examined: {_listed(list(coverage.not_examined), '; ')}."] if coverage.not_examined else []
    return [f"{ran}.", *(f"Quantization, {figures}." for figures in coverage.quality), *gaps]


def _listed(items: list[str], separator: str) -> str:
    more = [f"and {len(items) - _MOST_LISTED:,} more"] if len(items) > _MOST_LISTED else []
    return separator.join([*items[:_MOST_LISTED], *more])
