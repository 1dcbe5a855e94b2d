"""The search for forms that an outside tool accepts. The tool only says yes or no, and each call may be slow."""

from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace

from reflite.errors import LimitError, UsageError
from reflite.model.cut import cut
from reflite.model.edit import without_unused_subgraphs
from reflite.model.graph import Model
from reflite.rewrites.change import Change, Repair, Rewrite, repair_of, with_changes, with_shapes_restated
from reflite.rewrites.library import rules_for
from reflite.rewrites.region import region_of
from reflite.runtime.plan import Plan
from reflite.runtime.site import Site, sites_of
from reflite.targets.forms import likeness

_MOST_BLIND_TRIES = 24
Chosen = dict[int, Change]
"""By the number of the node that was looked at."""


@dataclass
class Inquiry:
    """About a model that the tool refuses as a whole."""

    plan: Plan
    accepts: Callable[[Model], bool]
    _chosen: Chosen = field(default_factory=dict)

    def refused_node(self, start: int = 0) -> Site | None:
        """The last node of the shortest prefix that it refuses. None if it seems to refuse any part of a model."""
        count = len(self.plan.graph.nodes)
        index = bisect_left(range(count - 1), True, lo=start, key=lambda last: not self._takes(self._chosen, last + 1))
        if not count or (index == 0 and count > 1 and not self.accepts(cut(self.plan.model, [count - 1]).model)):
            return None
        return Site(self.plan, index)

    def repair(self) -> Repair:
        """Raises `UsageError` if no form is accepted."""
        count, start = len(self.plan.graph.nodes), 0
        while site := self.refused_node(start):
            tries = (self._with(form, [site, *self._like(site)]) for form in _forms(site))
            whole = (each for each in tries if site.index in each)
            if (chosen := next((each for each in whole if self._takes(each, _end(each[site.index]))), None)) is None:
                break
            self._chosen, start = chosen, _end(chosen[site.index])
            if self._takes(chosen, count):
                return self._as_repair(chosen)
            if start == count:
                break
        for _, chosen in zip(range(_MOST_BLIND_TRIES), self._blind_tries(), strict=False):
            if self._takes(chosen, count):
                return self._as_repair(chosen)
        raise UsageError(f"it accepts no form that reflite knows of {site or 'any node'}")

    def _blind_tries(self) -> Iterator[Chosen]:
        """A test that needs the model's own outputs refuses every part. So each op is rewritten in the whole model."""
        for op in dict.fromkeys(node.op for node in self.plan.graph.nodes):
            sites = list(sites_of(self.plan, op))
            for form in dict.fromkeys(form for site in sites for form in _forms(site)):
                yield self._with(form, sites)

    def _like(self, site: Site) -> list[Site]:
        """Networks repeat their layers."""
        return [other for other in sites_of(self.plan, site.op) if likeness(other) == likeness(site)]

    def _with(self, form: Rewrite, sites: list[Site]) -> Chosen:
        chosen = dict(self._chosen)
        for site in sites:
            chosen.pop(site.index, None)
            taken = {index for change in chosen.values() for index in change.replacements}
            if (change := form(site)) and _assumes_nothing(change) and taken.isdisjoint(change.replacements):
                chosen[site.index] = change
        return chosen

    def _takes(self, chosen: Chosen, count: int) -> bool:
        """Whether it accepts the first nodes, with these changes."""
        model, graph = self.plan.model, self.plan.graph
        if count < len(graph.nodes):
            outputs = tuple(cut(model, range(count)).outputs)
            model = replace(model, signatures=(), metadata=())
            model = model.with_subgraph(0, replace(graph, nodes=graph.nodes[:count], outputs=outputs))
        changes = [(Site(self.plan, index), change) for index, change in chosen.items() if _end(change) <= count]
        if changes:
            model = with_shapes_restated(with_changes(model, changes))
        if count < len(graph.nodes):
            model = cut(model, range(len(model.main.nodes)), model.main.outputs).model
        return self.accepts(without_unused_subgraphs(model))

    def _as_repair(self, chosen: Chosen) -> Repair:
        repair = repair_of((Site(self.plan, index) for index in sorted(chosen)), lambda site: chosen[site.index])
        assert repair
        return repair


def _end(change: Change) -> int:
    return max(change.replacements) + 1


def _assumes_nothing(change: Change) -> bool:
    return not (change.needs or change.retypes)


def _forms(site: Site) -> list[Rewrite]:
    """Those that keep the quantization come first, and of those the ones with the fewest nodes."""
    costs = {}
    for form in rules_for(site.op) if site.is_valid else ():
        if (change := form(site)) and _assumes_nothing(change):
            try:
                costs[form] = change.kind == "requantizes", len(region_of(site, change).after.main.nodes)
            except (UsageError, LimitError):  # the ops of that form do not take these operands
                continue
    return sorted(costs, key=costs.__getitem__)
