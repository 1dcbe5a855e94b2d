"""A model on its way to being repaired, with what is known of it on each target and in each signature."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from reflite.assessment.case import Case
from reflite.diagnose.explain import Explanation, examine, merged
from reflite.inputs.feed import Feed, feed_for
from reflite.issues.finding import Finding
from reflite.logs.claims import Log
from reflite.measure.coverage import Tally
from reflite.model.entries import entries
from reflite.model.graph import Model
from reflite.model.nesting import reachable
from reflite.targets.standing import Standing, standing
from reflite.targets.target import Target


@dataclass(frozen=True)
class State:
    model: Model
    """As in the file. Its subgraphs keep their numbers until the last repair is done."""
    parts: tuple[Explanation, ...]
    """One for each target and signature."""

    @classmethod
    def of(cls, model: Model, asked: Case, feeds: Sequence[Feed], targets: Sequence[Target]) -> "State":
        """The log is of the first target and signature. What it gives away of the release holds for all signatures."""
        is_narrowed = len(feeds) < len(entries(model))
        parts = []
        for number, target in enumerate(targets):
            case = replace(asked, target=target, log=Log() if number else asked.log, only_reachable=is_narrowed)
            parts.append(examine(case, case.log != Log()))
            case = replace(parts[-1].case or case, log=Log(), guessed_shapes=False, only_reachable=True)
            parts += [examine(replace(case, feed=feed)) for feed in feeds[1:]]
        return cls(model, tuple(parts))

    def of_model(self, model: Model) -> "State":
        """The log was of the old file. What it gave away of the release, the delegate and the sizes still holds."""
        cases = (
            replace(case, feed=on(model, case.feed), log=Log(), guessed_shapes=False, static=True)
            for case in self.cases
        )
        return State(model, tuple(map(examine, cases)))

    def with_experiments(self) -> "State":
        tally = Tally()
        return State(self.model, tuple(examine(replace(case, static=False, tally=tally)) for case in self.cases))

    @property
    def cases(self) -> list[Case]:
        return [part.case for part in self.parts if part.case]

    @property
    def is_static(self) -> bool:
        return self.cases[0].static

    @property
    def tally(self) -> Tally:
        return self.cases[0].tally

    @property
    def faults(self) -> tuple[Finding, ...]:
        return Explanation(merged(self.parts)).faults

    def findings(self) -> Iterator[tuple[Case, Finding]]:
        for case, part in zip(self.cases, self.parts, strict=True):
            yield from ((case, finding) for root in part.findings for finding in (root, *root.consequences))

    def feeds_from(self, first: Feed) -> list[Feed]:
        """This one, then those of all other signatures, also the ones that were not asked for."""
        known = {case.feed.entry.subgraph: case.feed for case in self.cases}
        others = (entry for entry in entries(self.model) if entry.subgraph != first.entry.subgraph)
        return [first, *(known.get(e.subgraph) or feed_for(self.model, signature=e.name or None) for e in others)]

    @cached_property
    def standings(self) -> list[Standing]:
        """One for each case."""
        return [
            standing(
                case.target,
                [case.plans[n] for n in reachable(case.model)],
                case.verdict if case.target.delegate else None,
            )
            for case in self.cases
        ]

    def is_gain_on(self, before: "State") -> bool:
        return any(new.is_gain_on(old) for new, old in zip(self.standings, before.standings, strict=True))

    def loss_from(self, before: "State") -> str | None:
        losses = (new.loss_from(old) for new, old in zip(self.standings, before.standings, strict=True))
        return next(filter(None, losses), None)


def on(model: Model, feed: Feed) -> Feed:
    """The same inputs, for another version of the file."""
    return replace(feed, model=feed.entry.view(model))
