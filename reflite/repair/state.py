"""A model on its way to being repaired, with its assessment on each target."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import chain

from reflite.assessment.assess import Assessment
from reflite.assessment.budget import STATIC, Budget
from reflite.assessment.case import Case
from reflite.assessment.grouping import merged, with_its_signature
from reflite.inputs.feed import Feed, feed_for
from reflite.issues.effect import Basis, Result, worst_result
from reflite.issues.finding import Finding, flattened
from reflite.model.entries import entries
from reflite.model.graph import Model
from reflite.model.nesting import reachable
from reflite.repair.sizes import follows_an_open_size
from reflite.targets.forms import Forms
from reflite.targets.names import label_of
from reflite.targets.standing import Standing, standing


@dataclass(frozen=True)
class State:
    model: Model
    """As in the file. Its subgraphs keep their numbers until the last repair is done."""
    assessments: tuple[Assessment, ...]
    fallbacks: tuple[Assessment, ...] = ()
    """On targets that an app may fall back to, and on which the original works. No repair may break those."""

    @property
    def guarded(self) -> tuple[Assessment, ...]:
        return *self.assessments, *self.fallbacks

    def of_model(self, model: Model, budget: Budget = STATIC) -> "State":
        assessments = tuple(assessment.again(model, budget) for assessment in self.assessments)
        return State(model, assessments, tuple(assessment.again(model, budget) for assessment in self.fallbacks))

    def after_runs(self, budget: Budget) -> "State":
        return self if self.cases[0].budget == budget else self.of_model(self.model, budget)

    @property
    def cases(self) -> list[Case]:
        """One for each target and signature."""
        return [part.case for assessment in self.assessments for part in assessment.parts]

    @property
    def is_static(self) -> bool:
        return self.cases[0].static

    @property
    def result(self) -> Result:
        return worst_result(assessment.result for assessment in self.assessments)

    @property
    def basis(self) -> Basis:
        return next(assessment.basis for assessment in self.assessments if assessment.result == self.result)

    @property
    def causes(self) -> tuple[Finding, ...]:
        return tuple(cause for assessment in self.assessments for cause in assessment.causes)

    @property
    def faults(self) -> tuple[Finding, ...]:
        parts = [(part.case, part.findings) for assessment in self.assessments for part in assessment.parts]
        return tuple(finding for finding in merged(parts) if finding.severity != "note")

    def findings(self) -> Iterator[tuple[Case, Finding]]:
        for part in (part for assessment in self.assessments for part in assessment.parts):
            yield from ((part.case, with_its_signature(finding, part.case)) for finding in flattened(part.findings))

    def feeds_from(self, first: Feed) -> list[Feed]:
        """This one, then those of all other signatures, also the ones that were not asked for."""
        known = {case.feed.entry.subgraph: case.feed for case in self.cases}
        others = (entry for entry in entries(self.model) if entry.subgraph != first.entry.subgraph)
        return [first, *(known.get(e.subgraph) or feed_for(self.model, signature=e.name or None) for e in others)]

    @cached_property
    def standings(self) -> list[Standing]:
        """The legalizer's view of each case."""
        return [
            standing(
                case.target,
                [case.plans[n] for n in reachable(case.model)],
                case.verdict if case.target.delegate else None,
            )
            for case in self.cases
        ]

    def forms(self, feed: Feed, assumed: frozenset[str]) -> Forms:
        """The search for what all its targets take, in one signature."""
        targets = dict.fromkeys(assessment.target for assessment in self.guarded)
        return Forms(list(targets), assumed, partial(follows_an_open_size, feed))

    def is_gain_on(self, before: "State") -> bool:
        return any(new.is_gain_on(old) for new, old in zip(self.standings, before.standings, strict=True))

    def loss_from(self, before: "State") -> str | None:
        losses = (new.loss_from(old) for new, old in zip(self.standings, before.standings, strict=True))
        broken = (
            f"it would no longer work on {label_of(each.target)} (for OpenCL alone, add --backend opencl)"
            for each in self.fallbacks
            if each.result in ("wrong", "fails")
        )
        return next(filter(None, chain(losses, broken)), None)
