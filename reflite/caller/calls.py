"""Mistakes in the order of a script's calls, and in which tensors it reads."""

import ast
import re
from collections.abc import Iterator
from functools import cache
from pathlib import Path

from reflite.caller.contract import Contract
from reflite.caller.recording import Event, Line, Use
from reflite.issues import rules
from reflite.issues.finding import Finding, listed
from reflite.model.graph import Subgraph

_ROLE_WORDS = {
    "boxes": "box|locat|rect",
    "classes": "class|label|categor",
    "scores": "score|conf|prob",
    "count": "count|num",
}


def mistake(name: str, line: Line | None, title: str, cause: str, remedy: str) -> Finding:
    place = f"line {line[1]} of {Path(line[0]).name} " if line else "the script "
    return Finding(
        rules.CALLER, "error", place + title, cause, remedy, evidence="measured", mistakes=(name,), line=line
    )


def wrong_calls(use: Use, graph: Subgraph, contract: Contract, is_whole: bool) -> Iterator[Finding]:
    if use.calls("signature"):  # it sets, invokes and reads in one call
        return
    yield from _unset_inputs(use, graph)
    yield from _read_too_early(use, graph, is_whole)
    yield from _other_tensors(use, graph)
    yield from _outputs_in_another_order(use, contract)


def _unset_inputs(use: Use, graph: Subgraph) -> Iterator[Finding]:
    """A script that reads nothing is only timing the model."""
    invokes, filled = use.calls("invoke"), {event.tensor for event in use.calls("set_tensor", "tensor")}
    unset = [index for index in graph.inputs if index not in filled]
    if invokes and unset and use.calls("get_tensor", "tensor"):
        names = listed([f"{graph.tensors[index].name!r} (tensor {index})" for index in unset])
        cause = f"Nothing ever sets {names}, so the model reads whatever lies in that memory."
        remedy = 'Call set_tensor for each entry of get_input_details(), with its "index".'
        yield mistake("unset-input", invokes[0].line, "invokes the model without all its inputs", cause, remedy)


def _read_too_early(use: Use, graph: Subgraph, is_whole: bool) -> Iterator[Finding]:
    """One early look does no harm if the script reads that output again once the last input has run."""
    calls = [event.call for event in use.events]
    first = calls.index("invoke") if "invoke" in calls else len(calls)
    last = len(calls) - calls[::-1].index("invoke") if "invoke" in calls else len(calls)
    read_at_last = {event.tensor for event in use.events[last:] if event.call != "set_tensor"} if is_whole else set()
    for place, event in enumerate(use.events[:first]):
        is_read = event.call == "get_tensor" and event.tensor in graph.outputs and event.tensor not in graph.inputs
        if not is_read or event.tensor in read_at_last:
            continue
        later = [each for each in use.events[first:] if each.tensor == event.tensor and each.lines != event.lines]
        if "set_tensor" in calls[:place] and not later:
            cause = "Before the first invoke() an output holds nothing, and after that the previous input's result."
            remedy = "Call set_tensor, then invoke, then get_tensor."
            yield mistake("read-before-invoke", event.line, "reads an output before invoke()", cause, remedy)
            return


def _other_tensors(use: Use, graph: Subgraph) -> Iterator[Finding]:
    calls = [event.call for event in use.events]
    reads = [e for e in use.events[calls.index("invoke") :] if e.call == "get_tensor"] if "invoke" in calls else []
    reads_results = any(event.tensor in graph.outputs for event in use.calls("get_tensor", "tensor"))
    remedy = "Pass get_output_details()[n][\"index\"]: get_tensor takes a tensor's index, not an output's position."
    for event in reads:
        index = event.tensor or 0
        if index in graph.outputs or index not in range(len(graph.tensors)):
            continue
        if not reads_results and index < len(graph.outputs):
            cause = (
                f"Tensor {index} is {graph.origin(index)}. The outputs, tensors {list(graph.outputs)}, are never read."
            )
            yield mistake("wrong-tensor", event.line, f"reads tensor {index}, which is no output", cause, remedy)
            return
        if index in graph.producers and not use.keeps_all:
            cause = f"It comes {graph.origin(index)}, and the runtime reuses its memory, or never fills it."
            remedy = "Create the interpreter with experimental_preserve_all_tensors=True."
            yield mistake("wrong-tensor", event.line, f"reads tensor {index}, which is no output", cause, remedy)
            return


def _outputs_in_another_order(use: Use, contract: Contract) -> Iterator[Finding]:
    """The names that the script gives to a detector's outputs say what it takes them for."""
    roles = {end.index: end.role for end in contract.outputs if end.role in _ROLE_WORDS}
    reads = [event for event in use.calls("get_tensor", "tensor") if event.tensor in roles]
    wrong: dict[str, tuple[Line, str | None]] = {}
    for event, (line, name) in _named(reads):
        meant = [role for role, words in _ROLE_WORDS.items() if re.search(words, name, re.IGNORECASE)]
        if len(meant) == 1 and meant[0] != (role := roles[event.tensor or 0]):
            wrong.setdefault(name, (line, role))
    if len(wrong) > 1:  # one alone may be computed from another output, as in count = len(scores)
        taken = listed([f"`{name}` gets the {role}" for name, (_, role) in wrong.items()])
        order = ", ".join(end.role or "another" for end in contract.outputs)
        cause = f"There, {taken}. Converters differ in the order of a detector's outputs."
        line = next(iter(wrong.values()))[0]
        yield mistake(
            "output-order", line, "reads the outputs in another order", cause, f"This file's order is {order}."
        )


def _named(reads: list[Event]) -> Iterator[tuple[Event, tuple[Line, str]]]:
    """Each read, with each variable that it is assigned to on its way out."""
    by_line: dict[Line, list[Event]] = {}
    for event in reads:
        for line in dict.fromkeys(event.lines):
            by_line.setdefault(line, []).append(event)
    for line, events in by_line.items():
        names = _assigned_at(*line)
        is_one_for_each = len({event.tensor for event in events}) == len(names)
        # A function that reads all outputs may return them in any order.
        if is_one_for_each and (len(names) == 1 or events[0].line == line):
            yield from ((event, (line, name)) for event, name in zip(events, names, strict=False))


@cache
def _assignments(source: bytes) -> list[ast.Assign]:
    return [node for node in ast.walk(ast.parse(source)) if isinstance(node, ast.Assign)]


def _assigned_at(file: str, number: int) -> list[str]:
    try:
        statements = _assignments(Path(file).read_bytes())
    except (OSError, SyntaxError, ValueError):
        return []
    for statement in statements:
        if statement.lineno <= number <= (statement.end_lineno or 0):
            target = statement.targets[0]
            return [
                ast.unparse(each) for each in (target.elts if isinstance(target, ast.Tuple | ast.List) else [target])
            ]
    return []
