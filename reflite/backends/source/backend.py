"""A source as a backend: its tensors, under the numbers of those in the model that should equal them."""

import copy
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import replace
from itertools import islice, permutations

from reflite.backends.protocol import Backend, Matches, Run
from reflite.backends.source.healing import heal, named_guess
from reflite.backends.source.layouts import channels_first
from reflite.backends.source.matching import Matcher, Walk
from reflite.backends.source.trace import Trace
from reflite.backends.stored import as_real
from reflite.errors import UsageError
from reflite.kernels.dtypes import FLOATS, Array
from reflite.kernels.shape import shape_text
from reflite.model.graph import Model
from reflite.policy.nodes import Fidelity, Tolerance
from reflite.runtime.program import Program

_MOST_FAULTS = 4
_MOST_ORDERS = 24


class Source(Backend):
    """A subclass gives `name` and `traces`."""

    is_real = runs_any_model = False
    _bounds = Tolerance("exact")

    def traces(self, model: Model, inputs: dict[str, Array]) -> Iterator[Trace]:
        """A run for each layout of the inputs that the source accepts. It raises `UsageError` if there is none."""
        raise NotImplementedError

    def unnamed(self, inputs: dict[str, Array]) -> list[str]:
        """The inputs that the source takes by their order, where that order is in doubt."""
        return []

    def pins(self, model: Model, trace: Trace) -> dict[int, str]:
        """The pairs that names settle."""
        return {tensor: name for name, tensor in _end_names(model, "outputs") if name in trace.outputs}

    def fidelity_on(self, model: Model) -> Fidelity:
        rounds = any(t.quant or (t.dtype in FLOATS and t.dtype.itemsize < 4) for t in model.main.tensors)
        return "half" if rounds else "reordered"

    def adapted(self, model: Model, inputs: Sequence[Array], tolerance: Tolerance) -> Backend:
        twin = copy.copy(self)
        twin._bounds = tolerance
        return twin

    def run(self, model: Model, inputs: Sequence[Array], *, keep_all: bool = False) -> Run:
        graph, program = model.main, Program(model)
        tolerance = Tolerance(self.fidelity_on(model), self._bounds.share, self._bounds.steps)
        values = dict(zip(graph.inputs, inputs, strict=True))
        named = {name: as_real(values[t], graph, t) for t, name in _in_source_order(model, "inputs").items()}
        tried: list[tuple[Matcher, Walk]] = []
        for trace in self._traces_in_any_order(model, named):
            matcher = Matcher(program, inputs, trace, tolerance)
            matcher.pinned = self.pins(model, trace)
            walk = _with_outputs_paired(matcher)
            is_right = all(t in walk.matches and walk.matches[t].excess <= 1 for t in graph.outputs)
            tried = [max([*tried, (matcher, walk)], key=_count_matched)]  # a trace is large, so only the best is kept
            if is_right:
                break
        ((matcher, walk),) = tried
        while len(matcher.proved) < _MOST_FAULTS and (guess := heal(matcher, walk)):
            matcher.proved |= guess
            walk = matcher.walk()
        if hint := {} if matcher.proved else named_guess(matcher, walk):
            matcher.pinned |= hint
            walk = matcher.walk()
        return Run({t: match.value for t, match in walk.matches.items()}, matches=self._matches(matcher, walk))

    def _traces_in_any_order(self, model: Model, inputs: dict[str, Array]) -> Iterator[Trace]:
        """Converters shuffle the inputs. So where names do not pair them, each order is tried, the given one first."""
        loose, refusals, has_run = self.unnamed(inputs), [], False
        for order in islice(permutations(loose), _MOST_ORDERS):
            moved = dict(zip(loose, order, strict=True))
            note = f"No names pair the inputs, so {self.name} got them in the order {', '.join(map(repr, order))}."
            try:
                for trace in self.traces(model, {name: inputs[moved.get(name, name)] for name in inputs}):
                    has_run = True
                    yield replace(trace, notes=[*trace.notes, *[note] * (len(loose) > 1)])
            except UsageError as error:
                refusals.append(error)
        if refusals and not has_run:
            raise refusals[0]

    def _matches(self, matcher: Matcher, walk: Walk) -> Matches:
        graph, trace = matcher.graph, matcher.trace
        unmatched = tuple(name for name in trace.tensors if name not in walk.claimed)
        gaps = [
            f"output {position}, for which {self.name} has no tensor"
            for position, tensor in enumerate(graph.outputs)
            if tensor not in walk.matches and tensor in graph.producers and tensor in walk.values
        ]
        gaps += [f"{name!r} of {self.name}, which matches no tensor" for name in self.expected(trace, unmatched, walk)]
        notes = [
            f"With {match.name!r} of {self.name} in the place of tensor {tensor}, later tensors match again."
            for tensor, match in list(matcher.proved.items())[:1]
        ]
        notes += [*trace.notes, *self._rearranged(matcher, walk)]
        names = {tensor: match.name for tensor, match in walk.matches.items()}
        answers = {tensor: trace.tensors[names[tensor]] for tensor in graph.outputs if tensor in names}
        return Matches(
            names,
            unmatched,
            tuple(notes),
            tuple(gaps),
            {tensor: value for tensor, value in answers.items() if value.dtype.kind in "fiub"},
            trace.moved_inputs,
            shows_only_outputs=len(trace.tensors) <= len(graph.outputs),
        )

    def _rearranged(self, matcher: Matcher, walk: Walk) -> Iterator[str]:
        """An app that reads an output as the source gives it would go wrong here, though the values agree."""
        for position, tensor in enumerate(matcher.graph.outputs):
            if (match := walk.matches.get(tensor)) is None or match.excess > 1:
                continue
            if (shape := matcher.trace.tensors[match.name].shape) != match.value.shape:
                yield (
                    f"Output {position} is {shape_text(match.value.shape)}, and {match.name!r} of {self.name} is "
                    f"{shape_text(shape)}. Its values were rearranged to compare them."
                )

    def expected(self, trace: Trace, unmatched: Sequence[str], walk: Walk) -> list[str]:
        """Those of the unmatched tensors that the model should have had."""
        return [] if walk.failed else [name for name in unmatched if name in trace.outputs]


def _count_matched(attempt: tuple[Matcher, Walk]) -> int:
    return sum(match.excess <= 1 for match in attempt[1].matches.values())


def layout_notes(given: Iterable[Array], fed: Iterable[Array], name: str) -> list[str]:
    is_moved = any(ours is not theirs for ours, theirs in zip(given, fed, strict=True))
    return [f"{name} got its inputs in another layout, such as channels first. Check that it takes them so."] * is_moved


def is_numbered(inputs: Iterable[str]) -> bool:
    """litert-torch names the inputs by their positions, which settles their order."""
    return all(re.fullmatch(r"args_\d+", name) for name in inputs)


def input_layouts(inputs: dict[str, Array]) -> Iterator[dict[str, Array]]:
    """As they are; and with channels first, since converters move those last."""
    yield inputs
    for least in (4, 3):
        if any(value.ndim == least or value.ndim > least > 3 for value in inputs.values()):
            yield {name: channels_first(value) if value.ndim >= least else value for name, value in inputs.items()}


def _with_outputs_paired(matcher: Matcher) -> Walk:
    """Outputs that no name settles are paired by their values, and the rest by their sizes and order."""
    walk, trace = matcher.walk(), matcher.trace
    free = [name for name in trace.outputs if name not in matcher.pinned.values()]
    unpaired = [t for t in _in_source_order(matcher.program.model, "outputs") if t not in matcher.pinned]
    if not (free and unpaired):
        return walk

    def pair(fits: Callable[[int, str], bool]) -> None:
        for tensor in list(unpaired):
            if (name := next((name for name in free if fits(tensor, name)), None)) is not None:
                matcher.pinned[tensor] = name
                free.remove(name)
                unpaired.remove(tensor)

    pair(lambda t, name: t in walk.matches and name in trace.twins(walk.matches[t].name))
    pair(lambda t, name: t in walk.values and walk.values[t].size == trace.tensors[name].size)
    pair(lambda t, name: len(free) == len(unpaired))
    return matcher.walk()


def _end_names(model: Model, side: str) -> list[tuple[str, int]]:
    """The names of the inputs or outputs: their tensors' own, and then those in the signature."""
    published = [pair for each in model.signatures if each.subgraph == 0 for pair in getattr(each, side)]
    return [*((model.main.tensors[tensor].name, tensor) for tensor in getattr(model.main, side)), *published]


def _in_source_order(model: Model, side: str) -> dict[int, str]:
    """A name for each. A graph may list args_10 before args_2, so numbered names are put in their order."""
    names = {tensor: name for name, tensor in _end_names(model, side)}
    if len(set(names.values())) < len(names):
        return {tensor: str(position) for position, tensor in enumerate(names)}
    numbers = {tensor: re.fullmatch(r"(?:args|output)_(\d{1,9})", name) for tensor, name in names.items()}
    order = {tensor: int(number[1]) for tensor, number in numbers.items() if number}
    return {t: names[t] for t in sorted(order, key=order.__getitem__)} if len(order) == len(names) else names
