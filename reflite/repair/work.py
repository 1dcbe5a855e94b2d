"""The loop of `fix`: findings that have a repair of their own, one at a time, and the legalizer for all the rest."""

from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from reflite.assessment.budget import Budget
from reflite.assessment.case import Case
from reflite.errors import UsageError
from reflite.inputs.feed import Feed
from reflite.issues import rules
from reflite.issues.finding import Finding
from reflite.model.graph import Model
from reflite.repair.growth import excess
from reflite.repair.legalize import Legalizer
from reflite.repair.regions import Prover
from reflite.repair.sizes import open_inputs, reopened, with_the_batch_settled
from reflite.repair.state import State
from reflite.repair.verify import Verification, refused, verify
from reflite.rewrites.change import ORIGINAL, Repair, loosest, with_shapes_restated
from reflite.runtime.site import Site
from reflite.targets.standing import Objection

_MOST_ROUNDS = 50


@dataclass(frozen=True)
class Attempt:
    code: str
    title: str
    summary: str
    verification: Verification
    advice: str = ""
    recipe: Sequence[Mapping[str, Any]] = ()


@dataclass
class Work:
    state: State
    only: Collection[str]
    guess: bool
    max_growth: float | None
    budget: Budget
    """For the runs, which are made once the tables show nothing more to repair."""
    assumed: frozenset[str] = frozenset()
    for_speed: bool = True
    """Also move the nodes that a delegate leaves to the CPU."""
    keeps_outputs: bool = True
    """No repair so far is meant to change what the model gives."""
    applied: list[Attempt] = field(default_factory=list)
    rejected: dict[tuple[str, str | None], Attempt] = field(default_factory=dict)
    _legalized: dict[int, Model] = field(default_factory=dict)
    """For each signature's subgraph, the model that the legalizer last left."""

    def __post_init__(self) -> None:
        self._first = self.state

    @property
    def original(self) -> State:
        """With its runs made."""
        self._first = self._first.after_runs(self.budget)
        return self._first

    def repair(self, static: bool) -> None:
        """Experiments are costly, so they wait until the file and the tables show nothing more to repair."""
        for _ in range(_MOST_ROUNDS):
            if found := next(self._with_own_repairs(), None):
                self._attempt(*found)
            elif case := next(self._to_legalize(), None):
                self._legalize(case)
                self._legalized[case.feed.entry.subgraph] = self.state.model
            elif static or not self.state.is_static:
                return
            else:
                self.state = self.state.after_runs(self.budget)
                self._first = self._first if self.applied else self.state

    def _chosen(self) -> Iterator[tuple[Case, Finding]]:
        for case, finding in self.state.findings():
            is_fault = finding.severity != "note" or finding.is_latent
            if finding.is_among(self.only) if self.only else is_fault:
                yield case, finding

    def _with_own_repairs(self) -> Iterator[tuple[Case, Finding]]:
        for case, finding in self._chosen():
            is_own = not finding.rule.legalized or (self.only and finding.severity == "note")
            if is_own and finding.repair and (finding.code, finding.op) not in self.rejected:
                yield case, finding

    def _attempt(self, case: Case, finding: Finding) -> None:
        def extent(state: State) -> int:
            return sum(len(other.nodes) or 1 for _, other in state.findings() if other.code == finding.code)

        repair, key = finding.repair, (finding.code, finding.op)
        while repair:
            prover = Prover(case.seed)
            try:
                repair = repair.worked_out() if repair.worked_out else repair
            except UsageError as error:
                self.rejected.setdefault(key, Attempt(finding.code, finding.title, repair.summary, refused(str(error))))
                return
            try:
                after = self._after(case, repair)
                if after.loss_from(self.state):
                    repair = self._made_legal(case, repair, after, prover)
                    after = self._after(case, repair)
                after = after if case.static else after.after_runs(self.budget)
                objection = "the fault would still be there" if extent(after) >= extent(self.state) else None
                objection = objection or after.loss_from(self.state)
            except UsageError as error:  # the builder refused a replacement
                objection = str(error)
            verification = refused(objection) if objection else self._verified(case, after, repair, prover)
            attempt = Attempt(finding.code, finding.title, repair.summary, verification, repair.advice, repair.recipe)
            if verification.passed:
                self.applied.append(attempt)
                self.rejected.pop(key, None)
                self._accept(after, repair)
                if finding.rule.blocks_runs:
                    self.rejected.clear()
                return
            self.rejected.setdefault(key, attempt)
            repair = repair.otherwise

    def _made_legal(self, case: Case, repair: Repair, after: State, prover: Prover) -> Repair:
        """A repair knows no target, so its new nodes may need another form there."""
        if self.only or repair.resizes:  # the legalizer could touch other nodes too, and pin the new size
            return repair
        view = case.feed.entry.view(after.model)
        forms = after.forms(self._sizes(case), self.assumed)
        legalizer = Legalizer(
            replace(case.feed, model=view), forms, prover, lambda each: self.for_speed or each.effect != "refused"
        )
        if not (legal := legalizer.repair()):
            return repair
        return replace(
            repair,
            summary=f"{repair.summary}; {legal.summary}",
            apply=legal.apply,
            kind=loosest([repair.kind, legal.kind]),
            pins=repair.pins or legal.pins,
        )

    def _accept(self, after: State, repair: Repair) -> None:
        self.state = after
        is_meant_to_differ = repair.resizes or repair.cures_nan or repair.baseline is not ORIGINAL
        self.keeps_outputs &= not (is_meant_to_differ or repair.kind == "requantizes" or repair.tolerance is not None)

    def _sizes(self, case: Case) -> Feed:
        """Where an open batch itself keeps the delegate from starting, no size works there, so none is lost."""
        findings = (finding for other, finding in self._first.findings() if other.feed.entry == case.feed.entry)
        is_fatal = any(
            finding.rule in (rules.DYNAMIC_TENSOR, rules.TARGET_LIMIT) and finding.effect == "fails"
            for finding in findings
        )
        return with_the_batch_settled(case.feed) if is_fatal else case.feed

    def _after(self, case: Case, repair: Repair) -> State:
        model = with_shapes_restated(reopened(repair.apply(case.model), self._sizes(case)))
        return self.state.of_model(case.feed.entry.view(model))

    def _verified(self, case: Case, after: State, repair: Repair, prover: Prover | None = None) -> Verification:
        feeds, repaired = self.state.feeds_from(case.feed), case.feed.entry.view(after.model)
        must_stay_open = repair.pins and bool(open_inputs(self._sizes(case)))
        repair = replace(repair, pins=False) if must_stay_open and not case.feed.sized else repair
        found = verify(case.model, repaired, repair, feeds, case.seed, guess=self.guess, prover=prover)
        if must_stay_open and not found.passed:
            return replace(found, remarks=(*found.remarks, "if you use just one size, give it with --shape"))
        return found

    def _to_legalize(self) -> Iterator[Case]:
        for case, standing in zip(self.state.cases, self.state.standings, strict=True):
            last, number = self._legalized.get(case.feed.entry.subgraph), case.feed.entry.subgraph
            is_new = last is None or last.subgraphs[number] != self.state.model.subgraphs[number]
            if is_new and standing.objections and self._answered(case):
                yield case

    def _answered(self, case: Case) -> list[Finding]:
        """The chosen findings at whose nodes a target objects, in this signature."""
        pairs = zip(self.state.cases, self.state.standings, strict=True)
        objections = (
            each for other, standing in pairs if other.feed.entry == case.feed.entry for each in standing.objections
        )
        places = {each.site.place for each in objections if each.site}
        return [
            finding
            for other, finding in self._chosen()
            if other.feed.entry == case.feed.entry
            and (finding.rule.legalized or not places.isdisjoint(_places(finding)))
        ]

    def _legalize(self, case: Case) -> None:
        """First for all objections. If that is no better, then only for those that make a target fail or go wrong."""
        findings = self._answered(case)
        forms = self.state.forms(self._sizes(case), self.assumed)
        is_chosen = self._choice(case, findings)
        plans: list[Callable[[Objection], bool]] = [is_chosen] if self.for_speed else []
        if any(each.result != "right" for each in self.state.standings) and (
            not plans or any(t.delegate for t in forms.targets)
        ):
            plans.append(lambda objection: objection.effect != "refused" and is_chosen(objection))
        for is_wanted in plans:
            legalizer = Legalizer(case.feed, forms, Prover(case.seed), is_wanted)
            repair = legalizer.repair()
            after = self._after(case, repair) if repair else self.state
            if any(each.objections for each in after.standings):
                for summary, objection in legalizer.disproved.items():
                    self._reject(findings[:1], summary, refused(objection))
            if not repair or not self._is_better(after):
                continue
            growth = excess(self.state, after, self.max_growth)
            verification = refused(growth) if growth else self._verified(case, after, repair, legalizer.prover)
            if verification.passed:
                left = {(finding.code, finding.op, len(finding.nodes)) for _, finding in after.findings()}
                cured = [f for f in findings if (f.code, f.op, len(f.nodes)) not in left] or findings[:1]
                for finding in cured:
                    self.rejected.pop((finding.code, finding.op), None)
                self.applied += _attempts(cured, repair.summary, verification)
                self._accept(after, repair)
                return
            self._reject(findings, repair.summary, verification)

    def _is_better(self, after: State) -> bool:
        """To be right is worth a part of the GPU's share."""
        moves = {(old.result, new.result) for old, new in zip(self.state.standings, after.standings, strict=True)}
        breaks_one = any(new not in ("right", old) for old, new in moves)
        breaks_a_fallback = any(each.result in ("wrong", "fails") for each in after.fallbacks)
        if ("wrong", "right") in moves and not (breaks_one or breaks_a_fallback):
            return True
        return not after.loss_from(self.state) and after.is_gain_on(self.state)

    def _choice(self, case: Case, findings: Sequence[Finding]) -> Callable[[Objection], bool]:
        """With `only`, the other nodes that are objected to now are spared. They are known by their results' names."""

        def name(site: Site) -> tuple[str, ...]:
            return site.op, *(site.graph.tensors[tensor].name for tensor in site.node.outputs)

        chosen = {place for finding in findings for place in _places(finding)}
        sites = (each.site for standing in self.state.standings for each in standing.objections if each.site)
        spared = {name(site) for site in sites if site.place not in chosen} if self.only else set()
        return lambda objection: not (spared and objection.site and name(objection.site) in spared)

    def _reject(self, findings: Sequence[Finding], summary: str, verification: Verification) -> None:
        for attempt in _attempts(findings, summary, verification):
            self.rejected.setdefault((attempt.code, summary), attempt)


def _places(finding: Finding) -> set[tuple[int, int]]:
    return {(finding.subgraph, node) for node in (*finding.nodes, finding.blamed_node) if node is not None}


def _attempts(findings: Sequence[Finding], summary: str, verification: Verification) -> list[Attempt]:
    """One for each code."""
    first = {finding.code: finding for finding in reversed(findings)}
    return [Attempt(f.code, f.title, summary, verification) for f in findings if first[f.code] is f]
