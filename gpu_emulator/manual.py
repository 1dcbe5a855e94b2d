"""The rule tables of the manual. `python -m reflite.gpu_emulator.manual > docs/gpu-rules.md` renews them."""

from collections.abc import Iterable, Iterator, Sequence

from reflite.gpu_emulator.backend_limits import WITHOUT_SELECTOR, WITHOUT_SHADER
from reflite.gpu_emulator.delegates import DELEGATES, Delegate, allowed_types
from reflite.gpu_emulator.gate import SIZING_OPERANDS
from reflite.gpu_emulator.graph_hazards import GRAPH_HAZARDS
from reflite.gpu_emulator.hazards import HAZARDS, Known
from reflite.gpu_emulator.rules import Rule, Stage, all_rules
from reflite.kernels.dtypes import type_name

_INTRODUCTION = """\
# GPU rules

This page is generated from the rules themselves: `python -m reflite.gpu_emulator.manual > docs/gpu-rules.md`.
[gpu.md](gpu.md) explains the stages. `gpu` is the classic delegate, and `litert-gpu` is LiteRT's accelerator."""


def rules_markdown() -> str:
    refusing = (rule for rule in all_rules() if rule.stage is not Stage.BUILD)
    building = (rule for rule in all_rules() if rule.stage is Stage.BUILD)
    hazards = [(f"`{h.code}`", _names(h.ops), h.says, *_evidence(h.known)) for h in HAZARDS]
    hazards += [(f"`{code}`", "any", says, *_evidence(known)) for code, (says, known) in GRAPH_HAZARDS.items()]
    sections = [
        _INTRODUCTION,
        "## Operands that must be constant\n\nIf one of these is computed at run time, no node is delegated.",
        _table(("Ops", "Operands"), _grouped((op, ", ".join(roles.values())) for op, roles in SIZING_OPERANDS.items())),
        *(part for delegate in DELEGATES.values() for part in _ops_of(delegate)),
        "## Rules that send a node to the CPU\n\nThey are checked in this order. The log shows the first one broken.",
        _table(("Rule", "Ops", "Delegate", "What must hold"), _rows(refusing)),
        "## Rules that fail the whole delegation",
        _table(("Rule", "Ops", "Delegate", "What must hold"), _rows(building)),
        "## Backends of the classic delegate\n\nThese are the delegate's own names for its operations.",
        _table(
            ("Backend", "Has no kernel for"), [("OpenCL", _names(WITHOUT_SELECTOR)), ("OpenGL", _names(WITHOUT_SHADER))]
        ),
        "## Warnings\n\nEach is measured on the delegate, read in its source, or only reported by its users.",
        _table(("Code", "Ops", "What happens", *(f"`{name}`" for name in DELEGATES)), sorted(hazards)),
    ]
    return "\n\n".join(sections) + "\n"


def _ops_of(delegate: Delegate) -> Iterator[str]:
    def traits(op: str) -> tuple[str, ...]:
        inputs, outputs = (", ".join(map(type_name, types)) for types in allowed_types(delegate, op))
        return op, str(delegate.versions[op] or "any"), inputs, "the same" if outputs == inputs else outputs

    yield f"## Ops of `{delegate.name}`\n\nAny other op stays on the CPU (`has-parser`). Constants may have any type."
    yield _table(("Ops", "Highest version", "Input types", "Output types"), _grouped(map(traits, delegate.versions)))


def _rows(rules: Iterable[Rule]) -> Iterator[tuple[str, ...]]:
    """A rule that is declared alike for each delegate gets one row."""
    rows: dict[tuple[str, str, str], set[str]] = {}
    for rule in rules:
        delegates = [rule.only] if rule.only else DELEGATES.values()
        known = [op for op in rule.ops if any(op in delegate.versions for delegate in delegates)]
        takers = {delegate.name for delegate in delegates if not known or any(op in delegate.versions for op in known)}
        rows.setdefault((rule.name, _names(known) or "all", rule.says), set()).update(takers)
    for (name, ops, says), names in rows.items():
        yield f"`{name}`", ops, "both" if len(names) > 1 else f"`{min(names)}`", says


def _grouped(rows: Iterable[tuple[str, ...]]) -> list[tuple[str, ...]]:
    groups: dict[tuple[str, ...], list[str]] = {}
    for op, *rest in rows:
        groups.setdefault(tuple(rest), []).append(op)
    return sorted((_names(ops), *rest) for rest, ops in groups.items())


def _names(ops: Iterable[str]) -> str:
    return ", ".join(sorted(ops))


def _evidence(known: Known) -> list[str]:
    return [known.get(delegate, "") for delegate in DELEGATES.values()]


def _table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


if __name__ == "__main__":
    print(rules_markdown(), end="")
