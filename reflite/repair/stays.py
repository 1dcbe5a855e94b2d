"""The nodes that a target still objects to: why, and what to change in the source model."""

from dataclasses import dataclass

from reflite.repair.state import State
from reflite.runtime.site import Site
from reflite.targets.forms import Forms
from reflite.targets.standing import Objection
from reflite.targets.target import Target

_STATE = "Pass the state in and out as ordinary inputs and outputs, and let the app keep it."
_ADVICE = {
    "VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE CALL_ONCE": _STATE,
    "NON_MAX_SUPPRESSION_V4 NON_MAX_SUPPRESSION_V5 TFLite_Detection_PostProcess": (
        "End the model at its boxes and scores, and suppress overlaps in the app."
    ),
    "WHILE": "Give the loop a fixed count, or let the app call one step at a time.",
    "IF": "Export each branch as a signature, and let the app choose.",
    "WHERE UNIQUE": "Its result's size depends on the values. Use a mask of a fixed size.",
    "QUANTIZE DEQUANTIZE": "Convert with float32 inputs and outputs.",
    "CAST": "Give the model float32 or int32 inputs and outputs.",
}
_BY_OP = {op: advice for ops, advice in _ADVICE.items() for op in ops.split()}


@dataclass(frozen=True)
class Stay:
    """Nodes of one op that stay for one reason. They have the numbers of the file that `fix` leaves."""

    op: str
    signature: str
    subgraph: int
    nodes: tuple[int, ...]
    effect: str
    """One of refused, fails and wrong."""
    reason: str
    declined: tuple[str, ...]
    """Why each rewrite that is meant for it does not apply."""
    advice: str


def stays(state: State, assumed: frozenset[str]) -> tuple[Stay, ...]:
    found = []
    for case, standing in zip(state.cases, state.standings, strict=True):
        first = {each.site.place: (each.site, each) for each in reversed(standing.objections) if each.site}
        alike: dict[tuple[object, ...], list[tuple[Site, Objection]]] = {}
        for _, (site, objection) in sorted(first.items()):
            alike.setdefault((site.plan.number, site.op, objection.rule), []).append((site, objection))
        for group in alike.values():
            site, objection = group[0]
            forms = state.forms(case.feed, assumed)
            declined = forms.reasons(site, [objection]) if site.is_valid else []
            if state.fallbacks and site.is_valid and _is_left_for_opengl(forms, case.target, site, objection):
                declined = ["its other forms would break OpenGL (for OpenCL alone, add --backend opencl)", *declined]
            nodes, entry = tuple(each.index for each, _ in group), case.feed.entry
            place = entry.name, entry.number(site.plan.number), nodes
            found.append(Stay(site.op, *place, objection.effect, objection.reason, tuple(declined), _advice(site)))
    return tuple(found)


def _is_left_for_opengl(forms: Forms, target: Target, site: Site, objection: Objection) -> bool:
    alone = Forms([target], forms.assumed, forms.is_open)
    return bool(alone.choices(site, [objection])) and not forms.choices(site, [objection])


def _is_at_an_end(site: Site) -> bool:
    """Whether just reshapes lie between it and an input or an output of the model."""
    earlier, later = site.producer(), site.consumers()
    is_first = not earlier or (earlier.op == "RESHAPE" and not earlier.producer())
    return is_first or all(reader.op == "RESHAPE" and not reader.consumers() for reader in later)


def _advice(site: Site) -> str:
    if any(spec.variable for spec in (*site.inputs, *site.outputs)):
        return f"Export the cell as plain ops. {_STATE}"
    if site.op == "RESHAPE" and _is_at_an_end(site):
        return "It only reshapes an input or an output. Give those at most four axes, the first of size 1."
    if site.op in _BY_OP:
        return _BY_OP[site.op]
    if any(spec.dtype.kind in "iu" and not (spec.quant or spec.constant) for spec in site.inputs):
        return "Do this integer arithmetic in the app, and hand its result to the model."
    return "Write it with other ops, or cut the model here and do the rest in the app."
