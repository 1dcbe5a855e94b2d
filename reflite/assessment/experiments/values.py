"""Failures, NaN and infinity in a run, each traced to the node that first made the bad value."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import numpy as np

from reflite.assessment.case import Case, experiment
from reflite.assessment.reference import Incident, is_finite
from reflite.issues import rules
from reflite.issues.finding import Chain, Finding, Severity, located, sentence
from reflite.kernels.dtypes import FLOATS, Array
from reflite.kernels.numerics.quantization import real_values
from reflite.model.walk import upstream
from reflite.rewrites.dequantize import MOVEMENT
from reflite.runtime.failure import NodeError
from reflite.runtime.program import Program
from reflite.runtime.site import Site
from reflite.runtime.steps import Step

Values = Mapping[int, Array]

_NO_NEGATIVES = ("RSQRT", "SQRT", "LOG")
_PASSING = (*MOVEMENT, "CAST", "QUANTIZE", "DEQUANTIZE")
_KEEPING_SIGNS = (*_PASSING, "ADD", "MUL", "DIV", "MEAN", "SUM", "MINIMUM", "AVERAGE_POOL_2D", "PAD")
_GENERATED = " The inputs were generated, and real ones may not do this."


@experiment
def failure_at_invoke(case: Case, found: Sequence[Finding]) -> Iterator[Finding]:
    incident = case.observed.failure
    if incident is None or (error := incident.error) is None:
        return
    blamed = Site(error.frame.plan if error.frame else case.plans[error.subgraph], error.index)
    if error.is_unknown_op or not error.is_refusal:
        case.tally.not_examined.append(f"the values from {blamed} on, which reflite cannot run")
        return
    if any(f.subgraph == error.subgraph and error.index in f.nodes and f.severity == "error" for f in found):
        return
    values = incident.values(error.subgraph)
    position, path, source = _trace(blamed, values)
    claims = (
        *case.claims_about(error),
        *(c for c in case.log.of("node") if error.subgraph and c.op in ("WHILE", "IF")),
    )
    is_certain = bool(claims) or not _depends_on_generated(case, blamed, position)
    from_caller = error.subgraph == 0 and source in blamed.graph.inputs
    who = f"the input {blamed.graph.tensors[source or 0].name!r}" if from_caller else str(path[0])
    is_traced = from_caller or len(path) > 1
    if blamed.op in _NO_NEGATIVES:
        title, remedy = f"{who} gives a negative value, which {blamed} cannot take", _negative_remedy(path[0])
    else:
        title = f"{who} supplies a value that {blamed} cannot take"
        remedy = "Keep the values in range." + (
            " TFLite does not wrap negative indices as NumPy and PyTorch do."
            if position is not None and _has_negatives(blamed, position, values)
            else ""
        )
    if not is_certain:
        case.tally.not_examined.append(f"the values after {blamed}, which fails on generated inputs")
    yield Finding(
        rules.BAD_VALUE,
        "error" if is_certain else "note",
        title if is_traced else f"{blamed} fails when it runs",
        sentence(error.reason) + (_sample(case, incident) if is_certain else _GENERATED),
        remedy if is_certain else "Give real inputs with --input.",
        proof=_without_negatives(case, incident, path) if blamed.op in _NO_NEGATIVES else "",
        blamed_node=error.index,
        chain=_chain(path, values, "fails"),
        evidence="replayed",
        claims=claims,
        **({} if from_caller else located(path[:1])),
    )


def _trace(blamed: Site, values: Values) -> tuple[int | None, list[Site], int | None]:
    """The operand at fault, the nodes from the one that made its value, and the tensor where the trace ended."""
    if blamed.op in _NO_NEGATIVES:
        return 0, *_upstream_while(blamed, 0, lambda site: _negative_operand(site, values))
    # Only indices, sizes and divisors can be at fault: the plain integers, which follow the data.
    suspects = [n for n in range(len(blamed.node.inputs)) if blamed.has_input(n) and _may_be_at_fault(blamed, n)]
    position = max(suspects, key=lambda n: (not blamed.input(n).constant and n > 0, n), default=None)
    if blamed.op == "EMBEDDING_LOOKUP":
        position = 0
    return (
        (None, [blamed], None) if position is None else (position, *_upstream_while(blamed, position, _moved_operand))
    )


def _upstream_while(
    blamed: Site, position: int, passed_on: Callable[[Site], int | None]
) -> tuple[list[Site], int | None]:
    path, next_position = [blamed], position
    while maker := path[0].producer(next_position):
        path.insert(0, maker)
        if (inherited := passed_on(maker)) is None:
            return path, None
        next_position = inherited
    return path, path[0].node.inputs[next_position]


def _moved_operand(site: Site) -> int | None:
    return 0 if site.op in _PASSING and (len(site.node.inputs) == 1 or site.input(1).constant) else None


def _negative_operand(site: Site, values: Values) -> int | None:
    """The operand from which the node only inherits a negative value."""
    positions = range(len(site.node.inputs)) if site.op in _KEEPING_SIGNS else ()
    return next((n for n in positions if not site.input(n).constant and _has_negatives(site, n, values)), None)


def _has_negatives(site: Site, position: int, values: Values) -> bool:
    value = values.get(site.node.inputs[position])
    return (
        value is not None and value.dtype.kind in "iuf" and bool((real_values(site.input(position), value) < 0).any())
    )


def _may_be_at_fault(site: Site, position: int) -> bool:
    spec = site.input(position)
    return spec.dtype.kind in "iu" and (spec.quant is None or (site.op, position) == ("DIV", 1))


def _depends_on_generated(case: Case, site: Site, position: int | None = None) -> bool:
    """Whether that operand, or any, can change with an input that the user did not give."""
    if site.plan.number:
        return case.feed.is_random
    graph, operands = site.graph, site.node.inputs if position is None else [site.node.inputs[position]]
    above = {index for t in operands if t in graph.producers for index in upstream(graph, graph.producers[t])}
    read = {*operands, *(tensor for index in above for tensor in graph.nodes[index].inputs)}
    keeps_state = case.feed.keeps_state and case.feed.is_random and bool(above)
    return keeps_state or any(tensor in read for n, tensor in enumerate(graph.inputs) if n not in case.feed.given)


def _negative_remedy(culprit: Site) -> str:
    if culprit.op == "SUB":
        return "If this is a variance, take it as the mean of (x - mean)^2, which rounding cannot bring below zero."
    return "Clamp the value to a small positive number in the source model."


def _without_negatives(case: Case, incident: Incident, path: Sequence[Site]) -> str:
    """Test the suspect: with its result clamped, the failure must go."""
    culprit, blamed = path[0], path[-1]
    if culprit is blamed or culprit.plan.number or not case.observed.spare_runs:
        return ""
    program, quant = Program(case.model), culprit.output.quant
    least = quant.zero_point + 1 if quant and culprit.output.dtype not in FLOATS else 0
    try:
        for step in program.steps(frame := program.start(incident.call.arrays)):
            if (step.subgraph, step.number) == culprit.place:
                frame.assign(step.node.outputs[0], np.maximum(step.outputs[0], np.array(least, step.outputs[0].dtype)))
            elif (step.subgraph, step.number) == blamed.place and not _has_nan(step.outputs[0]):
                return f"With the results of {culprit} kept from going below zero, {blamed} runs."
    except NodeError:
        pass
    return ""


def _sample(case: Case, incident: Incident) -> str:
    return f" This happens on {incident.call.name}." if case.feed.stream or incident.call.name != "call 1" else ""


def _range(site: Site, tensor: int, values: Values) -> str:
    value = values.get(tensor)
    if value is None or not value.size or value.dtype.kind not in "iuf":
        return "no numbers"
    real = real_values(site.plan.specs[tensor], value)
    return "NaN" if _has_nan(real) else f"{real.min():.6g} to {real.max():.6g}"


def _chain(path: Sequence[Site], values: Values, end: str) -> Chain | None:
    rows = [(site.index, site.op, (_range(site, site.node.outputs[0], values),)) for site in path[:-1]]
    return Chain(("values",), (*rows, (path[-1].index, path[-1].op, (end,)))) if rows else None


def _has_nan(value: Array | None) -> bool:
    return value is not None and value.dtype in FLOATS and bool(np.isnan(value).any())


@experiment
def not_finite(case: Case, found: Sequence[Finding]) -> Iterator[Finding]:
    incident = case.observed.not_finite
    if incident is None:
        return
    values, outputs = incident.values(0), case.model.main.outputs
    is_nan = any(_has_nan(values.get(tensor)) for tensor in outputs)
    is_bad = _has_nan if is_nan else lambda value: value is not None and not is_finite(value)
    origins = (_origin(case, incident, is_bad, tensor) for tensor in outputs if is_bad(values.get(tensor)))
    # An infinity that a node makes comes before one that is stored.
    step = min(filter(None, origins), key=lambda step: not is_nan and any(map(is_bad, step.inputs)), default=None)
    if step is None:
        return
    site, what = Site(step.frame.plan, step.number), "NaN" if is_nan else "infinity"
    values, path = incident.values(step.subgraph), [site]
    operands = [(n, value) for n, value in enumerate(step.inputs) if value is not None]
    inherited = next((n for n, value in operands if is_bad(value)), None)
    stored = inherited is not None and site.input(inherited).constant
    if inherited is not None:
        cause = f"Its input {inherited}, {site.graph.origin(site.node.inputs[inherited])}, holds {what}."
    else:
        cause = f"Its inputs range over: {'; '.join(_range(site, site.node.inputs[n], values) for n, _ in operands)}."
        if is_nan and site.op in _NO_NEGATIVES:
            path, _ = _upstream_while(site, 0, lambda maker: _negative_operand(maker, values))
    generated = not stored and _depends_on_generated(case, site)
    # An infinite constant that reaches an output is usually meant, as in a mask or a padded score.
    severity: Severity = "note" if generated or (stored and not is_nan) else "error" if stored else "warning"
    yield Finding(
        rules.NOT_A_NUMBER if is_nan else rules.INFINITE_OUTPUT,
        severity,
        f"{path[0]} gives a negative value, of which {site} makes NaN"
        if len(path) > 1
        else f"{site} is the first to {'make' if inherited is None else 'read'} {what}, which reaches an output",
        cause + (_GENERATED if generated else _sample(case, incident)),
        "Give real inputs with --input."
        if generated
        else "The value is in the file: check the weights of the source model."
        if stored
        else _negative_remedy(path[0])
        if len(path) > 1
        else "Look at its inputs with `reflite debug`.",
        proof=_without_negatives(case, incident, path),
        blamed_node=site.index if len(path) > 1 else None,
        chain=_chain(path, values, what),
        evidence="replayed",
        **located(path[:1]),
    )


def _origin(case: Case, incident: Incident, is_bad: Callable[[Array | None], bool], output: int) -> Step | None:
    """Follow the bad value back from an output. One that a later node removes is no cause."""
    steps, graph, step = {(s.subgraph, s.number): s for s in incident.steps}, case.model.main, None
    tensor: int | None = output
    while tensor is not None and tensor in graph.producers and (maker := steps.get((0, graph.producers[tensor]))):
        step = maker
        tensor = next((t for t, value in zip(step.node.inputs, step.inputs, strict=True) if is_bad(value)), None)
        if tensor is None and step.node.called_subgraphs:
            inside = (s for s in incident.steps if s.subgraph in step.node.called_subgraphs)
            return next((s for s in inside if any(map(is_bad, s.outputs))), step)
    return step
