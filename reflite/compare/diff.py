"""Comparing two backends node by node, over every signature and sample."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from itertools import islice

from typing_extensions import Unpack

from reflite.backends.choose import BackendChoice, opened
from reflite.backends.local import Local
from reflite.backends.process.official import DEFAULT_TIMEOUT
from reflite.backends.protocol import Backend
from reflite.compare.differ import Differ, Outcome, Place
from reflite.compare.result import Comparison, Divergence, Matched, NodeDiff, SampleDiff
from reflite.errors import UsageError
from reflite.inputs.feed import Feed, Given, GivenShapes, Samples, feeds_for
from reflite.issues.effect import Result
from reflite.measure.coverage import Tally
from reflite.model.entries import alone
from reflite.model.format.read import ModelSource, load
from reflite.model.graph import Model
from reflite.model.layers import node_text
from reflite.policy.nodes import Tolerance
from reflite.runtime.steps import Progress
from reflite.targets.target import Target, TargetOptions

_MOST_LATER_FAULTS = 5
_MOST_DRAWS = 3
"""Generated inputs are drawn again while some node's agreement is empty, as after a padding token."""


def diff(
    model: ModelSource,
    inputs: Given = None,
    *,
    against: BackendChoice | None = None,
    base: BackendChoice | None = None,
    shapes: GivenShapes = None,
    normalize: str | None = None,
    seed: int = 0,
    signature: str | None = None,
    samples: Samples = None,
    tolerance: float | None = None,
    steps: float | None = None,
    timeout: float = DEFAULT_TIMEOUT,
    progress: Progress | None = None,
    **target: Unpack[TargetOptions],
) -> Comparison:
    """Name the first node whose result differs between two backends, given the same inputs.

    `against` is the official reference kernels by default, or XNNPACK for a model that only it runs. `base` is reflite
    itself, as the given runtime and delegate. `tolerance` is a share of a float tensor's peak, and `steps` is for
    integers; their defaults depend on the two backends.
    """
    feeds = feeds_for(load(model), inputs, shapes, normalize, signature=signature, samples=samples)

    def compare(ours: Backend, choice: BackendChoice) -> Comparison:
        with opened(choice, timeout) as theirs:
            return _Survey(feeds, ours, theirs, Tolerance("exact", tolerance, steps), seed, progress).result()

    with opened(first_side(base, Target.of(**target)), timeout) as ours:
        if not ours.runs_any_model:
            raise UsageError(f"{ours.name} cannot run single nodes, so it cannot be the base. Give it as --against.")
        result = compare(ours, "reference" if against is None else against)
        if against is not None or not (refusal := _refusal(result)):
            return result
        if _refusal(second := compare(ours, "xnnpack")):
            return result
    note = f"Compared with XNNPACK, which apps get by default, since only it runs this model. {refusal.message}"
    return replace(second, notes=(note, *second.notes))


def first_side(base: BackendChoice | None, target: Target) -> BackendChoice:
    if base is not None and target != Target():
        raise UsageError(f"--base and {target.flags[0]} each name the first side. Give only one of them.")
    return Local(target) if base is None else base


def _refusal(result: Comparison) -> Divergence | None:
    first = result.first_divergence
    return first if first and first.kind == "error" and first.side == result.against else None


@dataclass
class _Survey:
    """Folds the outcomes of all calls into one result. It keeps the worst row of each node, and no tensor."""

    feeds: Sequence[Feed]
    base: Backend
    other: Backend
    bounds: Tolerance
    seed: int
    progress: Progress | None
    tally: Tally = field(default_factory=Tally)
    rows: dict[Place, NodeDiff] = field(default_factory=dict)
    telling: set[Place] = field(default_factory=set)
    blank: dict[Place, str] = field(default_factory=dict)
    """The other compared nodes: why their agreement has meant nothing so far."""
    samples: list[SampleDiff] = field(default_factory=list)
    found: list[Divergence] = field(default_factory=list)
    notes: dict[str, None] = field(default_factory=dict)
    matched: Matched | None = None
    is_random: bool = False
    done: int = 0
    total: int = 0

    def result(self) -> Comparison:
        whole = self.feeds[0].entry.view(self.feeds[0].model)
        self.total = sum(feed.call_count() * len(feed.model.main.nodes) for feed in self.feeds)
        for feed in self.feeds:
            other = self.other.counterpart(whole, feed.entry.subgraph)
            if other or feed is self.feeds[0]:
                self._signature(whole, feed, other or self.other)
        if not self.rows and not self.found and any(feed.model.main.nodes for feed in self.feeds):
            raise UsageError(f"{self.other.name} shows no tensor of this model, so nothing could be compared.")
        self._state_limits(whole)
        # What one signature does to the loading of the file is best named in that signature.
        first = next((found for found in self.found if found.node is not None), next(iter(self.found), None))
        later = [found for found in self.found if found is not first]
        notes = [f"Also, at {found.place}: {found.message}" for found in later[:_MOST_LATER_FAULTS]]
        notes += [*self.notes, *self.feeds[0].notes]
        rows, coverage = tuple(self.rows[place] for place in sorted(self.rows)), self.tally.coverage(whole)
        summary = self.base.name, self.other.name, rows, first, self.is_random, tuple(notes)
        is_measured = any(side.is_real or not side.runs_any_model for side in (self.base, self.other))
        return Comparison(
            *summary, coverage, tuple(self.samples), self.matched, "measured" if is_measured else "emulated"
        )

    def _signature(self, whole: Model, feed: Feed, other: Backend) -> None:
        # The first one runs in the file as it is. The others are cut out, or each would cost as much as all.
        model, numbers = alone(whole, feed.entry.subgraph) if feed.entry.subgraph else (whole, None)
        if other.needs_given_inputs and (feed.is_random or (feed.stream and feed.call_count() > 1)):
            raise UsageError(f"{other.name} was recorded for particular inputs. Give every one of them with --input.")
        other = other.adapted(model, feed.arrays(self.seed), self.bounds)
        fidelities = self.base.fidelity_on(model), other.fidelity_on(model)
        tolerance = Tolerance.between(*fidelities, share=self.bounds.share, steps=self.bounds.steps)
        self.tally.signatures += [feed.entry.name] if feed.entry.name else []
        self.is_random |= feed.is_random
        calls = feed.calls(self.seed, _MOST_DRAWS)
        worst: Outcome | None = None
        worst_rank = None
        with Differ(model, numbers or range(len(whole.subgraphs)), self.base, other, tolerance) as differ:
            differ.on_node = self._advance
            is_sequence = feed.keeps_state and feed.call_count() > 1
            if feed.keeps_state and not is_sequence:
                self.tally.not_examined.append("the state after the first call, for want of a second sample")
            if is_sequence and not differ.remember(feed.shapes):
                self.tally.not_examined.append("the state after the first call, which one side does not keep")
                calls, is_sequence = calls if feed.stream else islice(calls, 1), False
            for number, call in enumerate(calls):
                outcome = differ.compare(call.arrays)
                self.tally.fed(call.arrays)
                self.done += len(model.main.nodes)
                sample = self._count(outcome, feed, call.name)
                if outcome.found:
                    name = call.name if feed.stream or is_sequence else None
                    outcome.found = [replace(each, signature=feed.entry.name, sample=name) for each in outcome.found]
                    # With state, a later call inherits the fault of an earlier one.
                    rank = number if is_sequence else 0, outcome.found[0].order, -sample.excess
                    if worst_rank is None or rank < worst_rank:
                        worst, worst_rank = outcome, rank
                    if any(each.side for each in outcome.found):
                        if left := feed.call_count() - number - 1:
                            self.tally.not_examined.append(f"the {left:,} calls after the failure in {call.name}")
                        break
                else:
                    self.notes |= dict.fromkeys(outcome.notes)
                if not (feed.stream or is_sequence) and (outcome.found or outcome.blank.keys() <= self.telling):
                    break
        if not (worst and any(each.side for each in worst.found)):
            self.tally.not_examined += [*_left_to_cpu(self.base, model, feed), *_left_to_cpu(other, model, feed)]
        if worst:
            self.found += _distinct(worst.found)
            self.notes = dict.fromkeys(worst.notes) | self.notes

    def _count(self, outcome: Outcome, feed: Feed, name: str) -> SampleDiff:
        self.tally.places |= outcome.ran
        self.tally.not_examined += outcome.not_examined
        for row in outcome.rows:
            place = row.subgraph, row.index
            if place not in self.rows or _badness(row) > _badness(self.rows[place]):
                self.rows[place] = row
            if place in outcome.blank and place not in self.telling:
                self.blank[place] = outcome.blank[place]
            else:
                self.telling.add(place)
                self.blank.pop(place, None)
        if matches := outcome.matches:
            outcome.notes += matches.notes
            self.tally.not_examined += matches.not_examined
            count = Matched(len(matches.names), len(feed.model.main.producers), matches.unmatched)
            self.matched = min(self.matched or count, count, key=lambda each: each.tensors)
        excess = max((row.excess for row in outcome.rows), default=0.0)
        result: Result = "right" if outcome.is_usable else "unknown"
        result = "wrong" if outcome.exceeds_bound else result
        diverges = bool(outcome.found)
        self.samples.append(SampleDiff(name, feed.entry.name, outcome.output_error, excess, diverges, result))
        return self.samples[-1]

    def _state_limits(self, whole: Model) -> None:
        """Say where agreement would be empty."""
        gaps = self.tally.not_examined
        for why in dict.fromkeys(self.blank.values()):
            places = [place for place, reason in self.blank.items() if reason == why]
            first = node_text(whole, *min(places))
            gaps.insert(0, f"{len(places):,} of the compared nodes, which {why}, starting at {first}")
        for side in (self.base, self.other):
            self.tally.targets.append(side.name)
            if side.target and side.target.release and not side.is_real and not side.target.loads(whole):
                gaps.insert(0, f"loading: the real {side.target.release} lacks an op's version, and refuses the file")

    def _advance(self, index: int) -> None:
        if self.progress:
            self.progress(min(self.done + index + 1, self.total), self.total)


def _left_to_cpu(side: Backend, model: Model, feed: Feed) -> list[str]:
    """The agreement of such nodes says nothing of the delegate. Those that only unpack a constant do not count."""
    if (taken := side.delegated(model, feed.shapes)) is None:
        return []
    graph = model.main
    computing = [i for i, node in enumerate(graph.nodes) if not all(graph.tensors[t].is_constant for t in node.inputs)]
    left, where = (
        [i for i in computing if i not in taken],
        (f" of signature {feed.entry.name}" if feed.entry.subgraph else ""),
    )
    if len(left) == len(computing) > 0:
        return [f"{side.name} itself, which takes no node{where} or does not start, so that the CPU ran all"]
    if not left:
        return []
    return [f"{len(left):,} of the nodes{where} on {side.name}, which leaves them to the CPU"]


def _badness(row: NodeDiff) -> tuple[float, float]:
    return row.excess, row.total.error if row.total else 0.0


def _distinct(found: Sequence[Divergence]) -> list[Divergence]:
    """One for each node of the signature and each kind: a fault in a body also shows at its caller."""
    return list({(each.order[0], each.side is None): each for each in reversed(found)}.values())[::-1]
