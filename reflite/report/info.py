"""What `info` found, as text and JSON."""

from typing import Any

from reflite.caller.contract import Contract, End
from reflite.diagnose.info import Info
from reflite.kernels.dtypes import type_name
from reflite.report.text import counted, wrapped

_MOST_ENDS = 16


def info_json(info: Info) -> dict[str, Any]:
    signatures = [_contract_json(each) for each in info.signatures]
    return {**signatures[0], "signatures": signatures, "code": dict(info.code)}


def _contract_json(contract: Contract) -> dict[str, Any]:
    sides = {"inputs": contract.inputs, "outputs": contract.outputs}
    return {"signature": contract.signature} | {side: list(map(_end_json, ends)) for side, ends in sides.items()}


def _end_json(end: End) -> dict[str, Any]:
    names = ("position", "index", "name", "key", "role", "layout", "range", "bytes", "evidence")
    return {name: getattr(end, name) for name in names} | {
        "dtype": type_name(end.dtype),
        "shape": None if end.shape is None else list(end.shape),
        "scales": end.quant and end.quant.scales.tolist(),
        "zero_points": end.quant and end.quant.zero_points.tolist(),
    }


def info_text(info: Info) -> str:
    parts = []
    for contract in info.signatures:
        parts += [wrapped(f"Signature {contract.signature!r}")] if len(info.signatures) > 1 else []
        for side, ends in (("input", contract.inputs), ("output", contract.outputs)):
            parts += [_end_text(side, end) for end in ends[:_MOST_ENDS]]
            parts += [f"({len(ends) - _MOST_ENDS:,} more {side}s in --json)"] if len(ends) > _MOST_ENDS else []
    for language, code in info.code.items():
        if len(info.inputs) + len(info.outputs) <= _MOST_ENDS:
            lines = (f"  {line}".rstrip() for line in code.split("\n"))
            parts.append("\n".join([f"In {language.title()}:", *lines]))
    return "\n\n".join(parts)


def _end_text(side: str, end: End) -> str:
    key = f" ({end.key!r} in the signature)" if end.key not in (None, end.name) else ""
    form = f"{type_name(end.dtype)} {'of a shape that only a run gives' if end.shape is None else end.shape}"
    unit = " until it is resized" if end.shape is None or None in end.shape else ""
    facts = {
        "role": end.role,
        "form": form if end.bytes is None else f"{form}, {counted(end.bytes, 'byte')}{unit}",
        "layout": end.layout,
        "range": end.range or ("not in the file: use that of the training" if side == "input" and end.layout else None),
        "stored": end.quant and f"with {end.quant}",
        "why": " ".join(end.evidence),
    }
    lines = (wrapped(f"{label:<8}{text}", "  ", " " * 10) for label, text in facts.items() if text)
    return "\n".join([wrapped(f"{side} {end.position}: {end.name!r}{key}", hanging="    "), *lines])
