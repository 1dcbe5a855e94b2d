"""All that is known of one failure, and the register of checks that look at it."""

import importlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, fields
from functools import cache, cached_property
from itertools import permutations
from typing import TYPE_CHECKING, Literal, NamedTuple

from reflite.assessment.reference import Observation, observe
from reflite.inputs.feed import Feed
from reflite.issues.finding import Chain, Effect, Finding
from reflite.logs.claims import Claim, Log
from reflite.measure.coverage import Tally
from reflite.model.graph import Model, Subgraph
from reflite.model.walk import path_between
from reflite.plugins import import_all
from reflite.policy.nodes import require_tolerance
from reflite.runtime.failure import NodeError
from reflite.runtime.plan import Plan
from reflite.runtime.program import Program
from reflite.runtime.sharing import program_for
from reflite.runtime.site import Site, sites_of
from reflite.targets.defects.defect import all_defects
from reflite.targets.target import Target

if TYPE_CHECKING:
    from reflite.gpu_emulator.verdict import Verdict


@dataclass(frozen=True)
class Case:
    feed: Feed
    target: Target
    log: Log
    seed: int = 0
    guessed_shapes: bool = False
    """The inputs' shapes were found by searching for ones that reproduce the log."""
    static: bool = False
    """Run nothing: use only the file and the tables."""
    tolerance: float | None = None
    """How far quantization may move an output, as a share of its peak."""
    tally: Tally = field(default_factory=Tally, compare=False)
    """What the checks ran, and what they left out."""
    only_reachable: bool = False
    """Look only at the subgraphs that this signature calls."""
    float_model: Model | None = None
    """The model that this one was quantized from."""

    def __post_init__(self) -> None:
        require_tolerance(self.tolerance)

    @property
    def model(self) -> Model:
        return self.feed.model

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
            return Observation()
        return observe(self.feed, self.plan, self.seed, self.tally)

    @property
    def plan(self) -> Plan:
        return self.plans[0]

    @cached_property
    def stored_plan(self) -> Plan:
        """At the shapes that the file gives its inputs."""
        return Program(self.model).plan() if self.feed.is_resized else self.plan

    @cached_property
    def verdict(self) -> "Verdict":
        return self.target.delegation(self.model, self.feed.shapes).verdict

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


class Code(NamedTuple):
    """A finding's code, declared once."""

    meaning: str
    stage: int = 9
    """Findings of one severity are sorted by this: a file is loaded, then prepared, then run, then delegated."""
    progress: Literal["fewer nodes", "legalizer"] = "fewer nodes"
    """What shows that a repair did some good. The legalizer takes several steps, and judges them by the target."""
    blocks_runs: bool = False
    """While the model has it, no other repair can be verified."""
    effect: Effect = "fails"
    """What it does on its target. A harmless one costs speed at most, unless it is an error."""


Check = Callable[[Case], Iterable[Finding]]
CHECKS: list[Check] = []
_CODES: dict[str, Code] = {}


def declare(**codes: str | Code) -> None:
    """Underscores in a code become hyphens."""
    _CODES.update({name.replace("_", "-"): Code(c) if isinstance(c, str) else c for name, c in codes.items()})


def check(**codes: str | Code) -> Callable[[Check], Check]:
    """Register a check, with each code that it can give."""
    declare(**codes)

    def register(function: Check) -> Check:
        CHECKS.append(function)
        return function

    return register


Experiment = Callable[[Case, Sequence[Finding]], Iterable[Finding]]
_EXPERIMENTS: list[Experiment] = []


def experiment(**codes: str | Code) -> Callable[[Experiment], Experiment]:
    """Register a check that runs the model. It comes after the others, and gets the findings so far."""
    declare(**codes)

    def register(function: Experiment) -> Experiment:
        _EXPERIMENTS.append(function)
        return function

    return register


@cache
def experiments() -> list[Experiment]:
    """They are loaded on first use, so that a static run starts quickly."""
    import_all(importlib.import_module(f"{__package__}.experiments").__name__)
    return _EXPERIMENTS


def codes(static: bool = False) -> dict[str, Code]:
    """Those of the checks, of the defects that have their own and, unless `static`, of the experiments."""
    if not static:
        experiments()
    own = (each for each in all_defects(gpu=False) if not each.finding)
    return {each.code: Code(f"{', '.join(each.ops) or 'Any op'}. {each.description}") for each in own} | _CODES
