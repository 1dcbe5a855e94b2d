"""The legalizer: round after round, each node that a target objects to gets its cheapest form, until none is left."""

from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass, field, replace

from reflite.inputs.feed import Feed
from reflite.model.edit import without_unused_subgraphs
from reflite.model.graph import Model
from reflite.model.nesting import reachable
from reflite.repair.regions import Prover
from reflite.rewrites.change import Change, Changes, Kind, Repair, loosest, pinned, with_changes
from reflite.rewrites.cleanup import cleanups
from reflite.rewrites.control import without_the_call
from reflite.rewrites.detours import kept_on_the_cpu, reshaped_on_the_cpu
from reflite.rewrites.ranges import WHOLE_IN_FLOAT16
from reflite.rewrites.schedule import pushed_to_the_ends
from reflite.rewrites.splitting import split_at_an_end
from reflite.runtime.program import Program
from reflite.runtime.site import Site, sites_of
from reflite.targets.forms import GLUE, Forms, likeness, standings_on
from reflite.targets.standing import Objection

_MOST_ROUNDS = 40
_MOST_CLEANUPS = 8
Troubled = dict[tuple[int, int], tuple[Site, list[Objection]]]


@dataclass
class Legalizer:
    """For one signature. Each rewrite is proved on its own region before it is used."""

    feed: Feed
    forms: Forms
    prover: Prover
    is_wanted: Callable[[Objection], bool]
    model: Model = field(init=False)
    steps: Counter[str] = field(default_factory=Counter)
    disproved: dict[str, str] = field(default_factory=dict)
    """How each rewrite that was not used broke its word."""
    _kind: Kind = "exact"
    _pins: bool = False
    _done: set[Hashable] = field(default_factory=set)
    """A rewrite may look like a way out on its own region, and leave the same node with the same trouble."""
    _has_retreated: bool = False
    """It has put nodes on the CPU, so it leaves alone what a delegate refuses from then on."""

    def __post_init__(self) -> None:
        self.model = self.feed.model

    def repair(self) -> Repair | None:
        """None if it finds nothing to do."""
        seen: set[Hashable] = set()
        for _ in range(_MOST_ROUNDS):
            troubled = self._troubled()
            state = (
                len(self.model.main.nodes),
                *((place, site.op, site.node.version) for place, (site, _) in troubled.items()),
            )
            changes = (state not in seen and self._round(troubled)) or self._split(troubled) or self._retreat(troubled)
            if not changes:
                break
            seen.add(state)
            self.steps.update(change.summary for _, change in changes)
            self._apply(changes)
            self._clean_up()
        else:
            troubled = self._troubled()
        self._fence_edges(troubled)
        self._make_one_partition(troubled)
        if not self.steps:
            return None
        model = replace(without_unused_subgraphs(self.model, renumber=False), unused_codes=())
        model = pinned(model, self.feed.shapes) if self._pins else model
        summary = "; ".join(f"{step} ({count:,} times)" if count > 1 else step for step, count in self.steps.items())
        return Repair(summary, lambda _: model, self._kind, pins=self._pins)

    def _troubled(self) -> Troubled:
        found: Troubled = {}
        for standing in standings_on(self.forms.targets, self.model, self.feed.shapes):
            for objection in filter(self.is_wanted, self.forms.with_the_next_failures(standing.objections)):
                if self._has_retreated and objection.effect == "refused":
                    continue
                if (site := objection.site) and site.is_valid and site.node.outputs:
                    found.setdefault(site.place, (site, []))[1].append(objection)
        return dict(sorted(found.items()))

    def _round(self, troubled: Troubled) -> Changes:
        """Glue waits for the other nodes, since most of it then cancels."""
        others = [each for each in troubled.values() if each[0].op not in GLUE]
        glue = [each for each in reversed(troubled.values()) if each[0].op in GLUE]
        return self._chosen(others) or self._chosen(glue) or self._chosen(self._callers(troubled))

    def _split(self, troubled: Troubled) -> Changes:
        """The search counts refused nodes. It cannot see that these leave the CPU a few integers, and no long rows."""
        if not any(target.delegate and target.may_use_float16 for target in self.forms.targets):
            return []
        if any(target.backend == "opengl" for target in self.forms.targets):  # it cannot hand over integers
            return []
        splits = ((site, split_at_an_end(site)) for site, _ in troubled.values() if not site.plan.number)
        return [
            (site, change)
            for site, change in splits
            if change
            and change.whole_up_to <= WHOLE_IN_FLOAT16
            and not self.forms.unasked(site, change)
            and self._holds(site, change)
        ]

    def _retreat(self, troubled: Troubled) -> Changes:
        """A node with no form that a delegate gets right is better off on the CPU."""
        found = []
        for site, objections in troubled.values() if any(each.delegate for each in self.forms.targets) else ():
            is_broken = any(each.effect != "refused" and not each.at_an_edge for each in objections)
            change = kept_on_the_cpu(site) if is_broken and not site.plan.number else None
            if change and not self.forms.unasked(site, change) and self._holds(site, change):
                found.append((site, change))
        self._has_retreated |= bool(found)
        return found

    def _callers(self, troubled: Troubled) -> list[tuple[Site, list[Objection]]]:
        """What has no form inside a loop or a branch may have one, or fold away, once that is inlined."""
        inner = {number: objections for (number, _), (_, objections) in troubled.items() if number}
        found = []
        for site in sites_of(Program(self.model).plan(self.feed.shapes)) if inner else ():
            called = (number for callee in site.node.called_subgraphs for number in reachable(self.model, callee))
            if objections := next((inner[number] for number in called if number in inner), None):
                found.append((site, [objections[0]._replace(site=site, workaround=without_the_call)]))
        return found

    def _chosen(self, troubled: Sequence[tuple[Site, list[Objection]]]) -> Changes:
        changes: list[tuple[Site, Change]] = []
        taken: set[tuple[int, int]] = set()
        done = frozenset(self._done)
        for site, objections in troubled:
            readers = {reader.place for reader in site.consumers()}
            if site.place in taken or (readers and readers <= taken):  # it may be about to go
                continue
            for _, _, change in self.forms.choices(site, objections):
                if change.writes_steps and any(target.delegate for target in self.forms.targets):
                    continue
                places = {(site.plan.number, index) for index in change.replacements}
                name = site.graph.tensors[site.node.outputs[0]].name
                step = site.plan.number, name, likeness(site), change.summary
                if step not in done and taken.isdisjoint(places) and self._holds(site, change):
                    self._done.update([step] if name else [])
                    changes.append((site, change))
                    taken |= places
                    break
        return changes

    def _holds(self, site: Site, change: Change) -> bool:
        if objection := self.prover.objection(site, change):
            self.disproved.setdefault(change.summary, objection)
        return not objection

    def _apply(self, changes: Changes) -> None:
        self.model = with_changes(self.model, changes)
        self._kind = loosest([self._kind, *(change.kind for _, change in changes)])
        self._pins |= any(change.pins for _, change in changes)

    def _clean_up(self) -> None:
        for _ in range(_MOST_CLEANUPS):
            found = cleanups(Program(self.model).plan(self.feed.shapes), self._may_clean)
            if not (changes := [(site, change) for site, change in found if self._holds(site, change)]):
                return
            self._apply(changes)

    def _may_clean(self, site: Site, change: Change) -> bool:
        """Tidiness alone is no reason to pin a size."""
        return (self._pins or not change.pins) and not self.forms.unasked(site, change)

    def _fence_edges(self, troubled: Troubled) -> None:
        """A fault in how a tensor is copied to or from the GPU is left until its edges are settled."""
        found = []
        for site, objections in troubled.values():
            tensors = {each.tensor for each in objections if each.at_an_edge and each.tensor is not None}
            change = reshaped_on_the_cpu(site, tensors) if tensors else None
            if change and not self.forms.unasked(site, change) and self._holds(site, change):
                found.append((site, change))
        if found:
            self.steps.update(change.summary for _, change in found)
            self._apply(found)

    def _make_one_partition(self, troubled: Troubled) -> None:
        """A delegate takes its largest run of nodes, so those that it refuses go to the ends, if that lengthens it."""
        delegates = [target for target in self.forms.targets if target.delegate]
        if not (troubled or self._has_retreated) or not delegates:
            return
        verdicts = [target.delegation(self.model, self.feed.shapes).verdict for target in delegates]
        refused = {node.index for verdict in verdicts for node in verdict.nodes if node.broken}
        moved = self.model.with_subgraph(0, pushed_to_the_ends(self.model.main, refused))
        taken = [len(target.delegation(moved, self.feed.shapes).verdict.delegated) for target in delegates]
        if sum(taken) > sum(len(verdict.delegated) for verdict in verdicts):
            self.model = moved
            self.steps["move the nodes that stay on the CPU to the start and the end"] += 1
