"""Comparing two backends on one subgraph, a call at a time."""

import math
import sys
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from itertools import zip_longest

from reflite.backends.protocol import Backend, Failure, Matches, Run
from reflite.backends.stored import as_real
from reflite.compare import opinions
from reflite.compare.answers import Answers
from reflite.compare.bodies import Visit, stands_alone, visits
from reflite.compare.localize import first_bad_node
from reflite.compare.lockstep import NodePair, Tensors, cut_by_cut, lockstep
from reflite.compare.result import Divergence, NodeDiff
from reflite.compare.shown import Shown, windows
from reflite.errors import LimitError, UsageError
from reflite.kernels.dtypes import FLOATS, Array
from reflite.kernels.numerics.quantization import dequantize
from reflite.measure.gap import Gap, gap_between, is_all_nan, output_error, real_error
from reflite.measure.origins import before_any_choice
from reflite.model.binding import quantization_of
from reflite.model.edit import has_effects
from reflite.model.entries import alone
from reflite.model.graph import Model
from reflite.model.layers import layer_of
from reflite.model.nesting import keeps_state
from reflite.policy.nodes import Tolerance, is_unseeded, operand_size
from reflite.policy.outputs import Policy, Reading
from reflite.policy.quality import Quality, is_rounding_noise, sample_loss
from reflite.runtime.failure import NodeError
from reflite.runtime.program import Program
from reflite.runtime.site import Site

Place = tuple[int, int]


@dataclass
class Outcome:
    """What one call shows. Subgraphs have their numbers in the file."""

    rows: list[NodeDiff] = field(default_factory=list)
    found: list[Divergence] = field(default_factory=list)
    """In running order."""
    notes: list[str] = field(default_factory=list)
    not_examined: list[str] = field(default_factory=list)
    ran: set[Place] = field(default_factory=set)
    blank: dict[Place, str] = field(default_factory=dict)
    """Nodes whose agreement means nothing, and why."""
    output_error: float | None = None
    """As a share of the peak, inherited error included."""
    exceeds_bound: bool = False
    """By the policy, float16 has moved an output too far."""
    is_usable: bool = False
    """Some output holds more than NaN."""
    matches: Matches | None = None
    outputs: dict[int, Array] = field(default_factory=dict)
    """Ours, in a plain run."""


class Differ(ExitStack):
    """`numbers` holds the number in the file of each of the model's subgraphs."""

    def __init__(
        self, model: Model, numbers: Sequence[int], base: Backend, other: Backend, tolerance: Tolerance
    ) -> None:
        super().__init__()
        self.model, self.numbers, self.base, self.other, self.tolerance = model, numbers, base, other, tolerance
        self.on_node: Callable[[int], None] = lambda index: None
        self._shapes: list[tuple[int, ...]] | None = None
        self._programs: list[Program] = []
        self._tracer = Program(model)
        self._opinions: dict[int, list[str]] = {}
        self._remembering: Backend | None = None
        self._calls = 0
        self._judged: set[int] | None = None

    def remember(self, shapes: Sequence[Sequence[int]]) -> bool:
        """Keep the state of both sides from one call to the next. False if one of them cannot."""
        if self.base.program(self.model, shapes) and (twin := self.other.remembering()):
            self._remembering = self.enter_context(twin)
        return self._remembering is not None

    def compare(self, inputs: Sequence[Array]) -> Outcome:
        self._prepare([value.shape for value in inputs])
        outcome, theirs = Outcome(), self._their_tensors(inputs)
        self._compare_nodes(inputs, theirs, outcome)
        if outcome.matches and self._programs:
            self._compare_answers(inputs, outcome.matches, outcome)
        if self.other.is_original_of(self.model) and self.tolerance.steps is None:
            self._compare_quality(inputs, theirs, outcome)
        if theirs.failure:
            self._stop(self.other, theirs.failure, theirs.failed_node, outcome)
        if not outcome.found and not (self._remembering and self._calls):
            self._compare_untouched(inputs, theirs, outcome)
        if self.model.main.callees:
            self._compare_bodies(inputs, outcome)
        # A node that differs comes before a failure at the same node or later, which it may have caused.
        outcome.found.sort(key=lambda divergence: divergence.order)
        if outcome.found and not outcome.found[0].callers and (index := outcome.found[0].node) is not None:
            outcome.notes += self._opinions_on(index, inputs, theirs, outcome)
        self._calls += 1
        return outcome

    def _prepare(self, shapes: list[tuple[int, ...]]) -> None:
        """One program runs plainly, and one follows the other side. Without any state, one can do both."""
        if shapes != self._shapes:
            self._shapes, self._windows, old = shapes, windows(self.model, shapes), self._programs
            plain = self.base.program(self.model, shapes)
            is_pure = not any(has_effects(self.model.main, node) for node in self.model.main.nodes)
            following = plain if is_pure and not self.model.main.callees else self.base.program(self.model, shapes)
            self._programs = [plain, following] if plain and following else []
            for before, after in zip(old, self._programs, strict=False):
                after.state.update(before.state)
        for program in () if self._remembering else (*self._programs, self._tracer):
            program.state.clear()

    def _their_tensors(self, inputs: Sequence[Array]) -> Shown:
        return Shown(self.other, self.model, inputs, self._windows, self._remembering)

    def _compare_nodes(self, inputs: Sequence[Array], theirs: Shown, outcome: Outcome) -> None:
        graph, errors, ours = self.model.main, list[NodeError](), None
        if self._programs:
            plain = _until_failure(lockstep(self._programs[0], inputs, theirs, follow=False), errors)
            # When following, a node that fails was fed a wrong tensor, which an earlier node answers for.
            following = _until_failure(lockstep(self._programs[1], inputs, theirs, follow=True), [])
        else:
            ours = Shown(self.base, self.model, inputs, self._windows)
            plain, following = (
                cut_by_cut(self.base, self.model, inputs, ours, theirs, follow=f) for f in (False, True)
            )
        outputs, reached = set(graph.outputs), 0
        is_random = any(is_unseeded(node) for *_, node in self.model.all_nodes())
        for index, (total, own) in enumerate(zip_longest(plain, following)):
            reached += total is not None
            if self._programs or (own and own.ours):
                outcome.ran.add((self.numbers[0], index))
            if (own and own.gaps) or (total and total.gaps):
                outcome.rows.append(self._row(index, _as_read(own) if own else {}, total.gaps if total else {}))
                if why := opinions.emptiness(own or total):
                    outcome.blank[self.numbers[0], index] = why
            for tensor in outputs.intersection(total.gaps) if total and not is_random else ():
                outcome.output_error = max(outcome.output_error or 0.0, _share(total, tensor))
            if total:
                outcome.outputs |= _of(total.ours, sorted(outputs.intersection(total.ours)))
                outcome.is_usable |= any(not is_all_nan(total.ours[t]) for t in outputs.intersection(total.ours))
                if self.tolerance.fidelity == "half" and not is_random:
                    outcome.exceeds_bound |= self._exceeds_bound(total)
            self.on_node(index)
        outcome.matches = theirs.matches
        outcome.found += [self._divergence(row, outcome) for row in outcome.rows if row.diverges][:1]
        if ours is not None and ours.failure:
            self._stop(self.base, ours.failure, ours.failed_node, outcome)
        for error in errors:
            self._own_failure(error, reached, outcome)
        unseen = len(graph.nodes) - len(outcome.rows)
        if unseen and not (errors or theirs.failure or theirs.matches or (ours is not None and ours.failure)):
            outcome.notes.append(
                f"{self.other.name} shows no result for {unseen} of {len(graph.nodes)} nodes{self._where}. "
                "Their errors count towards the next node that it shows."
            )
        if any(map(is_unseeded, graph.nodes)):
            outcome.not_examined.append("the values of random ops without a seed, only their shapes and types")

    def _compare_answers(self, inputs: Sequence[Array], matches: Matches, outcome: Outcome) -> None:
        """Tensors are matched in any layout, but an app reads the outputs as they lie."""
        if any(found.side or found.kind not in ("value", "shape") for found in outcome.found):
            return
        bound = self.tolerance.end_to_end(Gap(0.0))
        related = Answers(self._tracer, inputs, outcome.outputs, matches, self.other.name, bound).relation()
        if related is None:
            return
        is_inside = any(row.diverges and row.tensor not in self.model.main.outputs for row in outcome.rows)
        if is_inside or not related.clears_nodes:
            outcome.notes += [related.message] if outcome.found else []
        elif not outcome.found or matches.shows_only_outputs or not self._only_moves(outcome.found[0].node):
            outcome.found = [self._at(0, related.node, "relation", related.message)]
            outcome.rows = [replace(row, own=None) if row.diverges else row for row in outcome.rows]
        else:
            outcome.found[0] = replace(outcome.found[0], message=f"{outcome.found[0].message}\n{related.message}")

    def _only_moves(self, index: int | None) -> bool:
        return index is not None and self.model.main.nodes[index].op in ("RESHAPE", "TRANSPOSE")

    def _compare_quality(self, inputs: Sequence[Array], theirs: Tensors, outcome: Outcome) -> None:
        """Every quantized node is off from its float original. The outputs say whether that matters."""
        graph, policy = self.model.main, Policy(self.tolerance.share)
        got = {t: as_real(value, graph, t) for t, value in outcome.outputs.items() if t in theirs}
        got = {tensor: value for tensor, value in got.items() if value.dtype in FLOATS}
        rows = [row for row in outcome.rows if row.own]
        if len(got) < len(set(graph.outputs)) or not rows or any(found.kind != "value" for found in outcome.found):
            return
        plan = self._tracer.plan([value.shape for value in inputs])
        is_kept = Quality([sample_loss("", plan, got, _of(theirs, list(got)), policy)], policy.tolerance).is_kept
        harmful = [row for row in rows if row.own and row.own.error and not is_rounding_noise(row.own.snr_db)]
        outcome.exceeds_bound = not is_kept
        culprit: NodeDiff | None
        if not is_kept:
            culprit = harmful[0] if harmful else min(rows, key=lambda row: (row.own and row.own.snr_db) or math.inf)
        elif policy.tolerance is None:
            culprit = next((row for row in harmful if row.diverges), None)
        else:
            culprit = None
        outcome.rows = [row if row is culprit else replace(row, allowed=sys.float_info.max) for row in outcome.rows]
        outcome.found = []
        if culprit and culprit.own:
            noise = "" if culprit.own.snr_db is None else f", a signal-to-noise ratio of {culprit.own.snr_db:.0f} dB"
            message = f"Given the same inputs, tensor {culprit.tensor} is off by {culprit.own}{noise}."
            message += " `reflite explain --float-model` ranks the nodes by their share of the loss."
            outcome.found = [self._at(0, culprit.index, "value", message)]

    def _exceeds_bound(self, pair: NodePair) -> bool:
        """What follows a choice is left to each node's own error, which near ties do not touch."""
        plan = pair.site.plan
        self._judged = before_any_choice(plan) if self._judged is None else self._judged
        judged = [tensor for tensor in pair.gaps if tensor in self._judged]
        if not judged:
            return False
        errors = Policy(self.tolerance.share).judge(plan, pair.theirs, _of(pair.ours, judged), Reading(float16=True))
        return any(error.exceeds_bound for error in errors)

    @property
    def _where(self) -> str:
        return f" of subgraph {self.numbers[0]}" if self.numbers[0] else ""

    def _own_failure(self, error: NodeError, reached: int, outcome: Outcome) -> None:
        if error.is_unknown_op or not error.is_refusal:
            if not outcome.found and (self.other.runs_any_model or not outcome.rows):
                raise error
            outcome.not_examined.append(
                f"the nodes from {reached}{self._where} on, as reflite cannot run {error.node.op}"
            )
            return
        found = self._at(error.subgraph, error.index, "error", f"{self.base.name} fails: {error}")
        callers = ((self.numbers[0], reached),) if error.subgraph else ()
        outcome.found.append(replace(found, side=self.base.name, callers=callers))

    def _stop(self, backend: Backend, failure: Failure, index: int | None, outcome: Outcome) -> None:
        if failure.out_of_memory and not outcome.found:
            raise LimitError(
                f"{backend.name} could not finish: {failure.message}. That is no divergence. "
                "Free some memory, or try smaller inputs with --shape."
            )
        verb = {"error": "fails", "crash": "crashes", "timeout": "hangs"}[failure.kind]
        found = self._at(0, index, failure.kind, f"{backend.name} {verb}: {failure.message}")
        outcome.found.append(replace(found, side=backend.name))

    def _at(self, subgraph: int, index: int | None, kind: str, message: str) -> Divergence:
        if index is None:
            return Divergence(None, None, kind, message, self.numbers[subgraph])
        op, layer = self.model.subgraphs[subgraph].nodes[index].op, layer_of(self.model, subgraph, index)
        return Divergence(index, op, kind, message, self.numbers[subgraph], layer=layer, span=(index,))

    def _row(self, index: int, own: dict[int, Gap], total: dict[int, Gap]) -> NodeDiff:
        graph, gaps = self.model.main, own or total
        allowed = {tensor: self.tolerance.allowed(graph, index, gap) for tensor, gap in gaps.items()}
        worst = max(gaps, key=lambda tensor: (gaps[tensor].error > allowed[tensor], gaps[tensor].error))
        op, name, layer = graph.nodes[index].op, graph.tensors[worst].name, layer_of(self.model, 0, index)
        return NodeDiff(
            index, op, worst, name, own.get(worst), total.get(worst), allowed[worst], self.numbers[0], layer
        )

    def _divergence(self, row: NodeDiff, outcome: Outcome) -> Divergence:
        assert row.own
        if row.own.mismatch:
            kind = "shape" if row.own.other_shape else "value"
            detail = f"{row.own} ({self.base.name} against {self.other.name})"
        else:
            kind, detail = "value", f"a difference of {row.own}, where {row.allowed:g} is allowed"
        message, graph = f"Given the same inputs, tensor {row.tensor} has {detail}.", self.model.main
        if outcome.matches and (name := outcome.matches.names.get(row.tensor)):
            message += f" In {self.other.name} it is {name!r}."
        span = opinions.span_of(graph, row.index, {each.index for each in outcome.rows})
        index = opinions.likeliest(graph, span) if outcome.matches and kind == "value" else row.index
        if len(span) > 1:
            message += (
                f"\nIt shows at node {row.index}. The fault lies in the span of {len(span)} nodes from {span[0]} to "
                f"{row.index}, inside which no tensor could be compared."
            ) + (f" Of these, only node {index} has weights." if index != row.index else "")
        return replace(self._at(0, index, kind, message), span=tuple(span))

    def _compare_untouched(self, inputs: Sequence[Array], kept: Tensors, outcome: Outcome) -> None:
        """Keeping every tensor turns off fusions and memory reuse, so a bug in those shows only in a plain run."""
        if not self.other.is_real or any(map(is_unseeded, self.model.main.nodes)):
            return

        def differs(run: Run) -> bool:
            tensors = self.model.main.tensors
            gaps = (gap_between(run.tensors[t], kept[t], quantization_of(tensors, t)) for t in run.tensors if t in kept)
            return run.failure is not None or any(gap.error > self.tolerance.end_to_end(gap) for gap in gaps)

        untouched = self.other.run(self.model, inputs)
        if untouched.failure and untouched.failure.out_of_memory:
            outcome.not_examined.append(f"an untouched run of {self.other.name}: {untouched.failure.message}")
        elif differs(untouched):
            index = first_bad_node(self.other, self.model, inputs, differs)
            result = f"fails ({untouched.failure.message})" if untouched.failure else "gives other outputs"
            message = (
                f"Every node agrees while all tensors are kept, but an untouched run of {self.other.name} {result}. "
                + (
                    "No cut of the graph shows it."
                    if index is None
                    else "This node ends the shortest cut that shows it."
                )
            )
            outcome.found.append(self._at(0, index, "hidden", message))

    def _compare_bodies(self, inputs: Sequence[Array], outcome: Outcome) -> None:
        """No runtime shows the inside of a subgraph, so each is run as a model of its own."""
        called, places = visits(self._tracer, inputs)
        outcome.ran |= {(self.numbers[subgraph], index) for subgraph, index in places if subgraph}
        at_fault = {divergence.order[0] for divergence in outcome.found if divergence.node is not None}
        for visit in called:
            inner = self._compare_body(visit)
            # Alone, a body may fail for want of its caller, or on inputs that its condition would have kept out.
            fails = inner is None or any(found.side for found in inner.found[:1])
            if inner is None or (fails and (visit.is_forced or visit.caller not in at_fault)):
                if not visit.is_forced and self.model.subgraphs[visit.subgraph].outputs:
                    number = self.numbers[visit.subgraph]
                    outcome.notes.append(
                        f"Subgraph {number} cannot be compared alone, so only its caller's results are."
                    )
                continue
            outcome.rows += inner.rows
            outcome.ran |= inner.ran
            outcome.blank |= inner.blank
            outcome.not_examined += inner.not_examined
            forced = "\nThe inputs did not take this branch. It was run alone, on the operands of its caller."
            for found in inner.found[:1]:
                callers = ((self.numbers[0], visit.caller), *found.callers)
                outcome.found.append(replace(found, callers=callers, message=found.message + forced * visit.is_forced))
                outcome.notes += inner.notes

    def _compare_body(self, visit: Visit) -> Outcome | None:
        body, kept = alone(self.model, visit.subgraph)
        sides = [side.counterpart(self.model, visit.subgraph) for side in (self.base, self.other)]
        if not (sides[0] and sides[1] and stands_alone(body)):
            return None
        differ = Differ(body, [self.numbers[number] for number in kept], sides[0], sides[1], self.tolerance)
        try:
            return differ.compare(visit.inputs)
        except (UsageError, NodeError):
            return None

    def _opinions_on(self, index: int, inputs: Sequence[Array], theirs: Tensors, outcome: Outcome) -> list[str]:
        if index not in self._opinions:
            values = ChainMap(dict(zip(self.model.main.inputs, inputs, strict=True)), theirs)  # type: ignore[arg-type]
            row = next((row for row in outcome.rows if row.index == index and row.diverges), None)
            peers = self.other.peers() if outcome.found[0].kind == "value" and not keeps_state(self.model) else []
            site = Site(self._tracer.plan([value.shape for value in inputs]), index)
            self._opinions[index] = [
                *(opinions.vote(self.model, row, values, peers) if row else ()),
                *opinions.known_defects(site, values, (self.base, self.other)),
            ]
        return self._opinions[index]


def _until_failure(pairs: Iterator[NodePair], errors: list[NodeError]) -> Iterator[NodePair]:
    try:
        yield from pairs
    except NodeError as error:
        errors.append(error)


def _of(tensors: Tensors, chosen: Sequence[int]) -> Tensors:
    return {tensor: tensors[tensor] for tensor in chosen}


def _as_read(pair: NodePair) -> dict[int, Gap]:
    """A model's output is measured piece by piece, so that a box cannot hide the score beside it."""
    gaps, plan = dict(pair.gaps), pair.site.plan
    for tensor in set(gaps).intersection(plan.graph.outputs):
        gap, ours = gaps[tensor], pair.ours[tensor]
        if 0 < gap.error < math.inf and ours.dtype in FLOATS and not gap.in_steps:
            least = {tensor: operand_size(pair.site, pair.operands)}
            (error,) = Policy().judge(plan, pair.theirs, {tensor: ours}, Reading(least_scales=least))
            gaps[tensor] = replace(gap, error=max(gap.error, error.error)) if error.where else gap
    return gaps


def _share(pair: NodePair, tensor: int) -> float:
    ours, theirs, quant = pair.ours[tensor], pair.theirs[tensor], pair.site.plan.specs[tensor].quant
    if quant and ours.dtype not in FLOATS and theirs.dtype in FLOATS:
        ours = dequantize(ours, quant)
    if not pair.gaps[tensor].error:
        return 0.0
    return real_error(ours, theirs, quant) if quant else output_error(ours, theirs, rounded=True)
