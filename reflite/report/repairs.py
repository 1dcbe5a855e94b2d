"""What `fix` did, as text and JSON."""

from collections.abc import Iterator
from dataclasses import asdict
from itertools import groupby
from pathlib import Path
from typing import Any

from reflite.issues.finding import listed, sentence
from reflite.repair.fix import Fixed, recipe_path
from reflite.repair.stays import Stay
from reflite.repair.summary import Comparison, Measures, Share
from reflite.repair.work import Attempt
from reflite.report.coverage import coverage_json, coverage_lines, verdict_line
from reflite.report.findings import finding_json
from reflite.report.text import table, wrapped

_MOST_STEPS = 6


def fixed_json(result: Fixed, output: str) -> dict[str, Any]:
    def attempt_json(attempt: Attempt) -> dict[str, Any]:
        verification = attempt.verification
        return {
            "code": attempt.code,
            "summary": attempt.summary,
            "difference": verification.difference,
            "verification": str(verification),
            "advice": attempt.advice or None,
            "guess": verification.is_guess,
        }

    return {
        "result": result.result,
        "basis": result.basis,
        "output": output if result.model else None,
        "recipe": _recipe_file(result, output),
        "applied": [attempt_json(attempt) for attempt in result.applied],
        "rejected": [attempt_json(attempt) for attempt in result.rejected],
        "official": result.official and str(result.official),
        "remaining": [finding_json(finding) for finding in result.remaining],
        "stays": [asdict(stay) for stay in result.stays],
        "sound": result.is_sound,
        "changes": result.changes and asdict(result.changes),
        "coverage": coverage_json(result.coverage),
    }


def fixed_text(result: Fixed, output: str) -> str:
    """The one verdict comes first, and the grounds after it."""
    verb = "repaired" if result.result == "right" else "changed"
    parts = [
        _attempts_text(word, list(alike))
        for word, attempts in ((verb, result.applied), ("rejected", result.rejected))
        for _, alike in groupby(attempts, lambda attempt: (attempt.summary, id(attempt.verification)))
    ]
    if result.changes:
        parts.append(_changes_text(result.changes))
    if result.remaining:
        left = (wrapped(f"{f.severity}[{f.code}]: {f.title}", "  ", "      ") for f in result.remaining)
        parts.append("\n".join(["Not repaired (see reflite explain):", *left]))
    if result.stays:
        parts.append("\n".join(["What stays, and why:", *map(_stay_text, result.stays)]))
    opening = [verdict_line(result.result, result.basis, result.causes), *_fate(result, output)]
    grounds = [f"Cross-check: {result.official}."] if result.model and result.official else []
    grounds += coverage_lines(result.coverage) if result.model or result.is_cut_short or not parts else []
    if recipe := _recipe_file(result, output):
        grounds.append(f"The same as a recipe for ai-edge-quantizer is in {recipe}.")
    blocks = ["\n".join(map(wrapped, opening)), *parts, "\n".join(map(wrapped, grounds))]
    return "\n\n".join(filter(None, blocks))


def _fate(result: Fixed, output: str) -> list[str]:
    """What is now under the output's name."""
    if result.model and result.result in ("wrong", "fails"):
        return [f"Wrote {output}, which is NOT yet right on its target."]
    if result.model:
        return [f"Wrote {output}."]
    why = "Nothing to repair"
    if result.rejected:
        why = "That is the original. No repair passed verification"
    elif result.remaining:
        why = "reflite has no repair for that"
    if result.result == "unknown" and not result.rejected:
        why = "No repair was verified"
    elif result.is_cut_short:
        why = "No repair was verified in the time"
    if not Path(output).exists():
        return [f"{why}, so nothing was written."]
    if result.is_sound:
        return [f"{why}. {output} was there already, and now holds the model unchanged."]
    return [f"{why}, so nothing was written.", f"{output} is an older file, and NOT the result of this run."]


def _recipe_file(result: Fixed, output: str) -> str | None:
    return str(recipe_path(output)) if any(attempt.recipe for attempt in result.applied) else None


def _stay_text(stay: Stay) -> str:
    nodes = f"node{'s' * (len(stay.nodes) > 1)} {listed(stay.nodes)}"
    nodes += f" of subgraph {stay.subgraph}" if stay.subgraph else ""
    effect = {"refused": "on the CPU", "fails": "fails", "wrong": "goes wrong"}[stay.effect]
    declined = f" No rewrite applies, as {stay.declined[0]}." if stay.declined else ""
    return wrapped(f"{stay.op}, {nodes} ({effect}): {sentence(stay.reason)}{declined} {stay.advice}", "  ", "      ")


def _attempts_text(verb: str, attempts: list[Attempt]) -> str:
    """One repair may answer several findings."""
    attempt = attempts[0]
    verification, advice = attempt.verification, attempt.advice
    label = {"repaired": "Verified", "rejected": "Because"}.get(verb, "Checked")
    label = "Checked" if verification.is_guess and verification.passed else label
    verb = "guessed" if verification.is_guess else verb
    lines = [wrapped(f"{verb}[{each.code}]: {each.title}", hanging="    ") for each in attempts]
    lines += [
        wrapped(f"Repair: {_briefly(attempt.summary)}.", "  ", "    "),
        wrapped(f"{label}: {verification}.", "  ", "    "),
    ]
    if advice and verification.passed:
        lines.append(wrapped(advice, "  ", "    "))
    return "\n".join(lines)


def _briefly(summary: str) -> str:
    steps = summary.split("; ")
    if len(steps) <= _MOST_STEPS + 1:
        return summary
    return "; ".join([*steps[:_MOST_STEPS], f"and {len(steps) - _MOST_STEPS} more steps, which --json lists"])


def _changes_text(changes: Comparison) -> str:
    def column(side: Measures) -> list[str]:
        shares = [f"{each.delegated:,} of {each.nodes:,} nodes, {each.arithmetic:.0%}" for each in side.gpu]
        return [f"{side.nodes:,}", f"{side.file_bytes / 1000:,.1f} kB", f"{side.arithmetic:,}", *shares]

    def name(share: Share) -> str:
        target = f" {share.target}" if any(other.target != share.target for other in changes.after.gpu) else ""
        is_one_of_several = any(other.signature != share.signature for other in changes.after.gpu)
        return f"on the GPU{target} ({share.signature})" if is_one_of_several else f"on the GPU{target}"

    names = map(name, changes.after.gpu)
    rows = zip(["nodes", "file", "multiply-adds", *names], column(changes.before), column(changes.after), strict=True)
    notes = (wrapped(f"The {phrase}.", hanging="  ") for phrase in changes.interface)
    return "\n".join([table([("", "before", "after"), *rows, *_costs(changes)], elastic=0), *notes])


def _costs(changes: Comparison) -> Iterator[tuple[str, str, str]]:
    """A dash stands for a file that the runtime does not run."""
    before, after = changes.before, changes.after
    rows = (
        ("arena, for tensors", before.arena_bytes, after.arena_bytes, 1e-3, "{:,.1f} kB"),
        ("time on this CPU", before.seconds, after.seconds, 1e3, "{:,.3f} ms"),
        ("peak memory on this CPU", before.peak_bytes, after.peak_bytes, 1e-6, "{:,.1f} MB"),
    )
    for name, *values, scale, layout in rows:
        if values != [None, None]:
            old, new = ("-" if value is None else layout.format(value * scale) for value in values)
            yield name, old, new
