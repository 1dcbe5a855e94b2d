"""One signature of a model on one target, and the register of the checks that look at it."""

import importlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache, cached_property
from itertools import permutations, takewhile
from typing import TYPE_CHECKING

from reflite.assessment.budget import Budget
from reflite.assessment.reference import Observation, Reference, observe, work_of
from reflite.inputs.feed import Call, Feed
from reflite.issues.finding import Chain, Finding
from reflite.kernels.dtypes import Array
from reflite.logs.claims import Claim, Log
from reflite.measure.coverage import Tally
from reflite.model.entries import alone
from reflite.model.graph import Model, Subgraph
from reflite.model.walk import path_between
from reflite.plugins import import_all
from reflite.policy.outputs import Policy
from reflite.runtime.failure import NodeError
from reflite.runtime.plan import Plan
from reflite.runtime.program import Program
from reflite.runtime.sharing import program_for
from reflite.runtime.site import Site, sites_of
from reflite.runtime.steps import Progress
from reflite.targets.target import Target

if TYPE_CHECKING:
    from reflite.gpu_emulator.stages.decide import Delegation
    from reflite.gpu_emulator.verdict import Verdict
    from reflite.precision.blame import Blame


@dataclass(frozen=True, kw_only=True)
class Case:
    feed: Feed
    target: Target
    log: Log
    policy: Policy
    budget: Budget
    reference: Reference = field(compare=False)
    seed: int = 0
    float_model: Model | None = None
    """The model that this one was quantized from."""
    also: frozenset[str] = frozenset()
    """Codes to look for though the target is free of them."""
    guessed_shapes: bool = False
    """The inputs' shapes were found by searching for ones that reproduce the log."""
    only_reachable: bool = False
    """Look only at the subgraphs that this signature calls."""
    tally: Tally = field(default_factory=Tally, compare=False)
    """What was run, and what was left out."""

    @property
    def static(self) -> bool:
        return not self.budget.runs

    @property
    def model(self) -> Model:
        return self.feed.model

    @cached_property
    def file(self) -> Model:
        """What a runtime gets. Micro runs only a first subgraph, so another signature needs a file of its own."""
        return alone(self.model)[0] if self.target.micro and self.feed.entry.subgraph else self.model

    @cached_property
    def plans(self) -> list[Plan]:
        program = program_for(self.model)
        if not self.only_reachable:
            return program.all_plans(self.feed.shapes)
        main, nothing = program.plan(self.feed.shapes), Plan(self.model, -1, Subgraph((), (), (), ()), [])
        return [main, *(next(reversed(called.values()), nothing) for called in program.plans[1:])]

    @cached_property
    def observed(self) -> Observation:
        """Empty if the case is static, or the model cannot be prepared."""
        if self.static or refusals([self.plan]):
            return Observation(self.feed, self.seed)
        return self.reference.once(self.feed, ("run", self.seed), lambda: observe(self.feed, self.plan, self.seed))

    @property
    def plan(self) -> Plan:
        return self.plans[0]

    @cached_property
    def stored_plan(self) -> Plan:
        """At the shapes that the file gives its inputs."""
        return Program(self.model).plan() if self.feed.is_resized else self.plan

    def plan_for(self, call: Call) -> Plan:
        """A sample may have other sizes than the first."""
        shapes = tuple(value.shape for value in call.arrays)
        return self.plan if shapes == self.feed.shapes else Program(self.model).plan(shapes)

    @cached_property
    def work(self) -> int:
        return work_of(self.plan)

    @cached_property
    def delegation(self) -> "Delegation":
        return self.target.delegation(self.model, self.feed.shapes)

    @property
    def verdict(self) -> "Verdict":
        return self.delegation.verdict

    @cached_property
    def verdict_on_values(self) -> "Verdict":
        """With the defects that only some values trigger. Generated ones would prove nothing about the user's."""
        from reflite.precision.expectation import on_values

        if self.feed.is_random or self.verdict.error or not self.observed.usable:
            return self.verdict
        return on_values(self.delegation, self.model, (call.arrays for call in self.feed.calls(self.seed))).verdict

    @property
    def replays_every_defect(self) -> bool:
        """A run on the emulator shows all that the delegate's table foresees."""
        verdict = self.verdict_on_values
        return all(fault.replayed for each in (verdict, *verdict.called) for fault in each.faults)

    @property
    def may_hide_overflow(self) -> bool:
        from reflite.gpu_emulator.shaders.half import OVERFLOWS_AT

        if self.target.profile or not self.verdict.is_built or self.observed.peak < OVERFLOWS_AT:
            return False
        return self.target.emulator(self.model, self.feed.shapes).profile.truncates_stores

    def blame(self, variant: Target, call: Call, progress: Progress | None = None) -> "Blame":
        """What float16 does to each node, on one call."""
        from reflite.precision.blame import blame

        def compute() -> "Blame":
            emulator = variant.emulator(self.model, [value.shape for value in call.arrays])
            return blame(emulator, call.arrays, variant.precision or "fp16", progress, self.calls_before(call))[0]

        return self.reference.once(self.feed, ("blame", variant, call.name, self.seed), compute)

    def calls_before(self, call: Call) -> list[Sequence[Array]]:
        """The inputs of the calls whose state it goes on with."""
        calls = (sample.call for sample in self.observed.samples()) if self.feed.keeps_state else ()
        return [each.arrays for each in takewhile(lambda each: each.name != call.name, calls)]

    def __getstate__(self) -> dict[str, object]:
        return {each.name: getattr(self, each.name) for each in fields(self)}  # plans hold kernels, and are made again

    def sites(self, *ops: str) -> Iterator[Site]:
        return (site for plan in self.plans for site in sites_of(plan, *ops))

    def valid_sites(self, *ops: str) -> Iterator[Site]:
        return (site for site in self.sites(*ops) if site.is_valid)

    def claims_about(self, error: NodeError) -> tuple[Claim, ...]:
        return tuple(claim for claim in self.log.of("node") if reproduces(error, claim))

    def claims_at(self, sites: Iterable[Site]) -> tuple[Claim, ...]:
        places: set[tuple[int, str | None]] = {(site.index, site.op) for site in sites}
        places |= {(index, None) for index, _ in places}  # the oldest releases name no op
        return tuple(claim for claim in self.log.of("node") if (claim.number("node"), claim.op) in places)


def refusals(plans: Iterable[Plan]) -> list[NodeError]:
    return [error for plan in plans for error in plan.errors if error.is_refusal and not error.is_unknown_op]


def reproduces(error: NodeError, claim: Claim) -> bool:
    """The same node, failing for the same reason. Releases word a check in different ways, and print other numbers."""
    if claim.number("node") not in (None, error.index) or claim.op not in (None, error.node.op):
        return False
    if claim.mismatch is None or error.mismatch is None:
        return claim.number("node") is not None or (claim.op is not None and claim.mismatch is None)
    return same_numbers(error, claim) or are_its_sizes(error, claim.mismatch)


def same_numbers(error: NodeError, claim: Claim) -> bool:
    return bool(error.mismatch and claim.mismatch and sorted(claim.mismatch) == sorted(error.mismatch))


def are_its_sizes(error: NodeError, numbers: tuple[int, int]) -> bool:
    """Whether two of its operands have those sizes on the same axis, or one leaves that remainder by the other."""
    shapes = [spec.dims for spec in error.specs if spec and spec.dims]
    pairs = {pair for a, b in permutations(shapes, 2) for pair in zip(a[::-1], b[::-1], strict=False)}
    return numbers in pairs or any(a and b and numbers == (a % b, 0) for a, b in pairs)


def numbers_proof(error: NodeError, claims: Sequence[Claim], replaying: str) -> str:
    if not claims:
        return f"Node {error.index} ({error.node.op}) then fails: {error.reason}."
    if (mismatch := claims[0].mismatch) and (same_numbers(error, claims[0]) or are_its_sizes(error, mismatch)):
        return f"{replaying} gives the log's own numbers: {mismatch[0]} != {mismatch[1]}."
    return f"{replaying} fails at the very node that the log blames: {error.reason}."


def shape_chain(plans: Mapping[str, Plan], start: int, end: int) -> Chain:
    """How the shapes go from one node to another, in each of several plans of one subgraph."""
    graph = next(iter(plans.values())).graph

    def cell(plan: Plan, index: int) -> str:
        site = Site(plan, index)
        if index == end and site.op == "RESHAPE" and site.input(0).is_static and any(p.errors for p in plans.values()):
            return f"{site.input(0).size} values"
        if plan.stages[index] is None:
            return "fails"
        return str(site.output.dims) if site.node.outputs and site.output.dims is not None else "unknown"

    path = path_between(graph, start, end) or [start]
    rows = tuple((index, graph.nodes[index].op, tuple(cell(plan, index) for plan in plans.values())) for index in path)
    return Chain(tuple(plans), rows)


Check = Callable[[Case], Iterable[Finding]]
CHECKS: list[Check] = []
Experiment = Callable[[Case, Sequence[Finding]], Iterable[Finding]]
_EXPERIMENTS: list[Experiment] = []


def check(function: Check) -> Check:
    """Register a function that reads the file, the tables and the log."""
    CHECKS.append(function)
    return function


def experiment(function: Experiment) -> Experiment:
    """Register one that runs the model on reflite's kernels, whatever the target. It gets the faults found so far."""
    _EXPERIMENTS.append(function)
    return function


@cache
def experiments() -> list[Experiment]:
    """They are loaded on first use, so that a static run starts quickly."""
    import_all(importlib.import_module(f"{__package__}.experiments").__name__)
    return _EXPERIMENTS
