"""A campaign's result, and the table of known divergences."""

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict
from pathlib import Path
from typing import TYPE_CHECKING, Any

from reflite.diagnose.divergences import DIVERGENCES
from reflite.report.text import counted, wrapped

if TYPE_CHECKING:
    from reflite.fuzz import Campaign, Disagreement


def fuzz_json(result: "Campaign") -> dict[str, Any]:
    unexplained = [asdict(found) for found in result.unexplained]
    return {**vars(result), "ops_covered": result.ops_covered, "unexplained": unexplained}


def fuzz_text(result: "Campaign", folder: Path | None, every_op: bool = False) -> str:
    blocks = [_disagreement(found, folder) for found in result.unexplained]
    by_op = {op: sum(by_type.values()) for op, by_type in sorted(result.coverage.items())}
    if every_op:
        blocks.append("\n".join(wrapped(f"{op}: {_tally(result.coverage[op])}", "", "    ") for op in by_op))
    rows = {
        "By type": _tally(sum(map(Counter, result.coverage.values()), Counter())),
        "Fewest": _tally(dict(sorted(by_op.items(), key=lambda item: item[1])[:3])),
        "Invalid on purpose, and refused by both": f"{result.refusals:,}" if result.refusals else "",
        "Known divergences": _tally(result.known),
        "Refused by the other side, not counted": _tally(result.declined),
        "Not compared, not counted": _tally(result.skipped),
    }
    headline = (
        f"{counted(result.cases, 'case')} over {counted(result.ops_covered, 'op')} against "
        f"{result.settings['against']}, seed {result.settings['seed']}, in {result.seconds:.0f} s."
    )
    blocks.append("\n".join([wrapped(headline), *(wrapped(f"{k}: {v}", "  ", "    ") for k, v in rows.items() if v)]))
    if not result.unexplained:
        return "\n\n".join([*blocks, "No unexplained disagreement." if result.cases else "Nothing was compared."])
    advice = "" if folder else " To save their reproducers, add --output FOLDER."
    return "\n\n".join([*blocks, wrapped(f"{counted(len(result.unexplained), 'unexplained disagreement')}.{advice}")])


def _disagreement(found: "Disagreement", folder: Path | None) -> str:
    lines = [f"error[{found.kind}]: {found.op} on {found.type}, in {counted(found.count, 'case')}"]
    lines.append(wrapped(" ".join(found.message.split()), "  "))
    nodes = found.example.removeprefix("<Example ").removesuffix(">").split("; ")
    lines += [wrapped(node, "    ", "        ") for node in nodes if node]
    if not found.example:
        lines.append(wrapped(f"Case {found.case} did not fail when it was run again.", "  "))
    if folder and found.reproducer:
        lines.append(f"  Saved as {folder / found.reproducer}")
    return "\n".join(lines)


def _tally(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{name} {count:,}" for name, count in Counter(counts).most_common())


def divergences_markdown() -> str:
    intro = (
        "Where the kernels of ai-edge-litert 2.4.1 on x86-64 contradict an op's definition or each other, and\n"
        "reflite follows the definition. `reflite explain` and `reflite diff` cite these codes, and\n"
        "[`reflite fuzz`](fuzzing.md) counts them as known. `xnnpack` is the default interpreter, which falls back\n"
        "on the builtin kernels. An effect of `crash` is an access out of bounds, which may also just give wrong\n"
        "values. Each entry has a minimal model, and `pytest tests/fuzz/test_divergences.py` runs them all.\n"
    )
    rows = (
        f"| `{code}` | {', '.join(known.ops)} | {', '.join(known.kernels)} | {known.effect} | {known.says} |"
        for code, known in sorted(DIVERGENCES.items())
    )
    return "\n".join([intro, "| Code | Ops | Kernel sets | Effect | What happens |", "|---|---|---|---|---|", *rows])
