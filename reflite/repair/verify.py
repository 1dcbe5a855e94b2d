"""The one routine that every repair must pass. It shares none of the repair's assumptions."""

import math
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain, islice

import numpy as np

from reflite.errors import LimitError
from reflite.inputs.feed import Feed
from reflite.kernels.dtypes import Array
from reflite.kernels.spec import Spec
from reflite.measure.coverage import Tally
from reflite.measure.gap import output_error, peak
from reflite.model.binding import declared
from reflite.model.graph import Model, Node, Subgraph
from reflite.model.nesting import reachable
from reflite.policy.roundings import rounded_tensors
from reflite.policy.sizes import is_more_than_reordering, rewrite_bound
from reflite.repair.regions import Prover
from reflite.repair.trials import harsh_trials, trial_with_a_loud_item, trials, trials_at_other_sizes
from reflite.repair.truth import Truth, as_it_runs, item_by_item, joined, real_outputs
from reflite.rewrites.change import ORIGINAL, Repair
from reflite.rewrites.dequantize import is_quantized, meant_program
from reflite.rewrites.unfreeze import batch_of
from reflite.runtime.failure import NodeError
from reflite.runtime.program import Program
from reflite.runtime.sharing import program_for


@dataclass(frozen=True)
class Verification:
    passed: bool
    runs: int
    """The distinct inputs that reached the change, and gave outputs that say something."""
    difference: float
    """The largest change of an output, as a share of its peak."""
    remarks: tuple[str, ...] = ()
    regions: int = 0
    """The rewrites that kept their word on their own regions."""
    is_guess: bool = False
    """No truth exists at the new size."""
    tally: Tally = field(default_factory=Tally, compare=False, repr=False)

    def __str__(self) -> str:
        measured = "bit-identical" if self.difference == 0 else f"outputs differ by {self.difference:.2g} of their peak"
        whole = [f"{measured} on {self.runs} input{'s' * (self.runs != 1)}"] if self.runs else []
        alone = "the rewrite holds" if self.regions == 1 else f"each of {self.regions:,} rewrites holds"
        regions = [f"{alone} on its own region"] if self.regions else []
        return "; ".join([*whole, *regions, *self.remarks])


def refused(reason: str) -> Verification:
    return Verification(False, 0, math.inf, (reason,))


def verify(
    before: Model,
    after: Model,
    repair: Repair,
    feeds: Sequence[Feed],
    seed: int = 0,
    *,
    guess: bool = False,
    prover: Prover | None = None,
) -> Verification:
    """The models are views of the first feed's signature. `prover` has already tried a search's rewrites."""
    prover, baseline = prover or Prover(seed), repair.baseline(before)
    meaning = None if repair.baseline is ORIGINAL else baseline
    for site, change in repair.changes:
        if objection := prover.objection(site, change, meaning):
            return refused(objection)
    comparison = _Comparison(before, after, repair, feeds, seed, has_caveats=bool(prover.caveats))
    if repair.resizes and batch_of(before, feeds[0].shapes):
        result = comparison.against(item_by_item(lambda: repair.baseline(before)))
        result = replace(result, remarks=("the truth is the original, run item by item", *result.remarks))
    elif repair.resizes and (guess or not _runs(baseline, feeds[0].arrays(seed))):
        return _as_a_guess(comparison, as_it_runs(baseline), guess)
    else:
        result = comparison.against(as_it_runs(baseline))
    if not result.passed and repair.kind == "requantizes" and repair.tolerance is None and result.runs:
        # Taking a rounding away can move the outputs far. It is right if the original, without that rounding, agrees.
        meant = comparison.against(as_it_runs(meant_program(repair.baseline(before))))
        remark = f"that is the rounding's own doing: without it, the original is within {meant.difference:.2g}"
        result = replace(meant, difference=result.difference, remarks=(remark,)) if meant.passed else result
    if result.passed and not result.runs and not (prover.proved and not prover.untried):
        return refused(f"nothing shows it to be right: {'; '.join(result.remarks)}")
    if result.passed and repair.tolerance is not None:
        result = replace(result, remarks=(*result.remarks, "the tolerance is promised on those inputs only"))
    result.tally.not_examined += [
        f"{count:,} place{'s' * (count != 1)} of the rewrite '{summary}' apart from the whole model"
        for summary, count in prover.untried.items()
    ]
    if repair.baseline is not ORIGINAL:
        result = replace(
            result, remarks=(f"that is against {repair.baseline.words}, not the original", *result.remarks)
        )
    if not result.passed:
        return result
    caveats = [f"it holds while {', and while '.join(prover.caveats)}"] if prover.caveats else []
    return replace(result, remarks=(*result.remarks, *caveats), regions=prover.proved)


def _runs(program: Program, inputs: Sequence[Array]) -> bool:
    try:
        Program(program.model, program.ops, program.overrides).run(inputs)
    except NodeError:
        return False
    return True


def _as_a_guess(comparison: "_Comparison", truth: Truth, chosen: bool) -> Verification:
    """All that can be shown is that it runs at the new size, and is unchanged at the old."""
    if not chosen:
        return refused(
            "the original does not run at that size, so nothing says what it should give. Add --guess to let each "
            "size follow the axis that it came from, and check the result against your source model"
        )
    feed, *others = comparison.feeds
    if not _runs(Program(comparison.after), feed.arrays(comparison.seed)):
        return refused("the repaired model does not run at that size either")
    stored = replace(feed, shapes=tuple(t.shape for t in feed.tensors), given={}, stream=None, links={})
    result = replace(comparison, feeds=[stored, *others], repair=replace(comparison.repair, pins=True)).against(truth)
    remark = "that is at the stored size. At the new size it is a GUESS: it runs, and no truth exists to check it by"
    result.tally.not_examined.append("whether the outputs at the new size are the ones meant")
    return replace(result, remarks=(*result.remarks, remark), is_guess=True) if result.passed else result


class _Objection(Exception):
    """The repaired model fails, or gives other shapes."""


@dataclass
class _Evidence:
    """What the trials of the whole model have shown so far."""

    tally: Tally = field(default_factory=Tally)
    remarks: dict[str, None] = field(default_factory=dict)
    worst: float = 0.0
    broken_bound: float | None = None
    counted: int = 0
    doubt: str = "no trial reached the change"
    """Why the latest trial that said nothing did so."""

    def verification(self) -> Verification:
        if self.broken_bound is not None:
            return Verification(False, max(self.counted, 1), self.worst, (f"{self.broken_bound:g} is allowed",))
        if not self.counted:
            self.remarks[f"the whole model says nothing, as {self.doubt}"] = None
            self.tally.not_examined.append(f"the whole model's outputs, as {self.doubt}")
        return Verification(True, self.counted, self.worst, tuple(islice(self.remarks, 3)), tally=self.tally)


@dataclass
class _Comparison:
    """The whole model, before against after, in every signature."""

    before: Model
    after: Model
    repair: Repair
    feeds: Sequence[Feed]
    seed: int
    has_caveats: bool = False
    """Some rewrite holds only for some values."""

    def against(self, truth: Truth) -> Verification:
        new, evidence = program_for(self.after), _Evidence()
        try:
            for feed in self.feeds:
                self._signature(feed, truth, new, evidence)
            counted = evidence.counted
            for feed in self.feeds[:-1]:  # a later signature may have written its state
                if feed.keeps_state:
                    self._signature(feed, truth, new, evidence)
            evidence.counted = counted  # those were the same inputs
            for feed in self.feeds if self.has_caveats else ():
                self._stays_finite(feed, truth, new)
        except _Objection as objection:
            return refused(str(objection))
        return evidence.verification()

    def _signature(self, feed: Feed, truth: Truth, new: Program, evidence: _Evidence) -> None:
        entry, tally, old = self.feeds[0].entry, evidence.tally, self.before.subgraphs
        number = entry.number(feed.entry.subgraph)
        changed = {n for n in reachable(self.after, number) if n >= len(old) or self.after.subgraphs[n] != old[n]}
        bounds, tried, ran, flat = self._bounds(number), Tally(), set(), []
        specs = [declared(old[number].tensors, tensor) for tensor in old[number].outputs]
        peaks: list[float] = []  # of the first trial: an output that others all but silence is still rounded as much
        for inputs in self._trials(feed, bool(changed) or not number):
            if not (is_new := tried.fed(inputs)) and not feed.keeps_state:
                continue
            try:
                items = truth(inputs, number)
            except (NodeError, LimitError) as error:  # generated values and sizes may not be valid ones
                evidence.doubt = f"the original cannot be run: {str(error).splitlines()[0]}"
                continue
            outputs, entered = _watched(new, inputs, number)
            tally.fed(inputs)
            ran |= entered
            got = real_outputs(self.after, number, outputs)
            wanted = [joined(each, y.shape) for each, y in zip(zip(*items, strict=True), got, strict=True)]
            peaks = peaks or [peak(y) if y.dtype.kind == "f" else 0 for y in wanted]
            allowed = map(self._at_least_a_step, bounds, specs, wanted)
            self._judge(got, wanted, list(zip(allowed, peaks, strict=True)), evidence)
            if is_new and (not entered.isdisjoint(changed) if changed else not number):
                evidence.doubt = "the outputs were NaN or the same on every input"
                finite = [y[np.isfinite(y)] if y.dtype.kind in "fc" else y.ravel() for y in wanted]
                if any(y.size and (y != y[0]).any() for y in finite):
                    evidence.counted += 1
                elif any(y.size for y in finite):
                    flat.append(tuple(str(y[:1]) for y in finite))
        if len(set(flat)) > 1:  # a single value says something once it is seen to move
            evidence.counted += len(flat)
        if ran:
            tally.signatures.append(feed.entry.name)
        tally.places.update((entry.number(n), i) for n in ran for i in range(len(self.after.subgraphs[n].nodes)))

    def _stays_finite(self, feed: Feed, truth: Truth, new: Program) -> None:
        """A caveat is about the user's values. It does not cover an infinity that the model itself makes and drops."""
        number = self.feeds[0].entry.number(feed.entry.subgraph)
        for inputs in harsh_trials(feed, self.seed):
            try:
                (wanted, *_) = truth(inputs, number)
            except (NodeError, LimitError):
                continue
            for position, (a, b) in enumerate(zip(_watched(new, inputs, number)[0], wanted, strict=True)):
                if a.dtype.kind == "f" and np.isfinite(b).all() and not np.isfinite(a).all():
                    raise _Objection(f"on zeros or large inputs, output {position} would become NaN or infinite")

    def _at_least_a_step(self, bound: float, spec: Spec, wanted: Array) -> float:
        """A rounding that may move can move an output by one step, however few of its levels that output uses."""
        may_move = is_more_than_reordering(bound) and self.repair.tolerance is None
        if not (may_move and spec.quant and is_quantized(spec)):
            return bound
        step = 1.001 * float(spec.quant.scales.max())
        return max(bound, step / max(peak(wanted), step))

    def _judge(
        self, got: Sequence[Array], wanted: Sequence[Array], bounds: list[tuple[float, float]], evidence: _Evidence
    ) -> None:
        for position, (a, b, (bound, usual)) in enumerate(zip(got, wanted, bounds, strict=True)):
            if a.shape != b.shape:
                raise _Objection(f"output {position} would be {list(a.shape)}, and not {list(b.shape)}")
            if self.repair.cures_nan and b.dtype.kind == "f" and (cured := np.isfinite(a) & ~np.isfinite(b)).any():
                evidence.remarks[f"{int(cured.sum()):,} values of output {position} were NaN or infinite"] = None
                a, b = a[~cured], b[~cured]
            error = output_error(a, b, rounded=is_more_than_reordering(bound), least_peak=usual)
            evidence.worst = max(evidence.worst, error)
            evidence.broken_bound = bound if error > bound else evidence.broken_bound

    def _trials(self, feed: Feed, thorough: bool) -> Iterator[list[Array]]:
        if not thorough:
            return islice(trials(feed, self.seed), 1)
        if self.repair.tolerance is not None:  # that is a promise about the user's inputs, and not about all
            return (call.arrays for call in feed.calls(self.seed, 3))
        resizable = not self.repair.pins and not feed.keeps_state
        is_batch = self.repair.resizes and feed is self.feeds[0] and batch_of(self.before, feed.shapes)
        return chain(
            trials(feed, self.seed),
            [trial_with_a_loud_item(feed, self.seed)] if is_batch else (),
            trials_at_other_sizes(feed, self.seed) if resizable else (),
        )

    def _bounds(self, number: int) -> list[float]:
        """A quantized rounding loosens only the outputs that a changed value reaches through it."""
        graph, repair = self.before.subgraphs[number], self.repair
        if repair.tolerance is not None:
            return [repair.tolerance] * len(graph.outputs)
        changed = _changed_nodes(graph, self.after.subgraphs[number]) if repair.kind != "exact" else set()
        loose = rounded_tensors(self.before, number, changed) if repair.kind != "exact" else set()
        return [rewrite_bound(exact=repair.kind == "exact", rounded=tensor in loose) for tensor in graph.outputs]


def _changed_nodes(before: Subgraph, after: Subgraph) -> set[int]:
    """Found by comparing the graphs, and not by asking the repair."""

    def described(graph: Subgraph, node: Node) -> Hashable:
        tensors = (graph.tensors[t] for t in (*node.inputs, *node.outputs) if t >= 0)
        return node.op, repr(node.options), *((t.name, t.dtype, t.shape, id(t.buffer)) for t in tensors)

    kept = {described(after, node) for node in after.nodes}
    return {index for index, node in enumerate(before.nodes) if described(before, node) not in kept}


def _watched(program: Program, inputs: Sequence[Array], number: int) -> tuple[list[Array], set[int]]:
    """The outputs, and the subgraphs that ran."""
    try:
        if not program.model.subgraphs[number].callees:
            return program.run(inputs, number), {number}
        frame = program.start(inputs, number)
        entered = {number, *(step.subgraph for step in program.steps(frame))}
    except NodeError as error:
        sizes = ", ".join(str(list(value.shape)) for value in inputs)
        raise _Objection(f"on inputs of {sizes}, the repaired model fails: {str(error).splitlines()[0]}") from None
    return frame.outputs, entered
