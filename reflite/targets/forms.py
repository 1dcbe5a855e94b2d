"""The search for the cheapest form of a node that all targets take and get right.

Each rewrite is built on its own region and shown to the targets. Nodes that they still object to are searched in turn.
"""

import math
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import NamedTuple

from reflite.errors import LimitError, UsageError
from reflite.gpu_emulator.stages.cost import work_of
from reflite.gpu_emulator.view import GraphView
from reflite.kernels.dtypes import FLOAT32, INT32, INT64
from reflite.model.graph import ABSENT, Model
from reflite.rewrites.assumptions import FINITE_VALUES, SMALL_INTEGERS, USUAL, catches_nan, unproved
from reflite.rewrites.carriers import compared_into_floats
from reflite.rewrites.change import FINITE, Change, Declined, Repair, Rewrite, repair_of, with_changes
from reflite.rewrites.cleanup import cleanups
from reflite.rewrites.library import instead, rules_for
from reflite.rewrites.ranges import WHOLE_IN_FLOAT16, WHOLE_IN_FLOAT32, magnitude
from reflite.rewrites.ranks import COMPARISONS
from reflite.rewrites.region import Region, region_of
from reflite.rewrites.stored import is_stored, unpacking_nodes
from reflite.runtime.program import InputShapes, Program
from reflite.runtime.site import Site, sites_of
from reflite.targets.standing import Objection, Standing, standing_of
from reflite.targets.target import Target

GLUE = ("RESHAPE", "CAST", "QUANTIZE", "DEQUANTIZE")
"""These lead to a new form and back from it. Between two rewritten nodes they cancel."""
_DEEPEST = 5
_MOST_CLEANUPS = 8
_NODE, _BYTE = 2_000, 20
"""What starting a kernel and storing a byte cost, in multiply-adds."""
_CAVEAT = 20 * _NODE
"""What it costs that a form holds only for some values."""
_RETYPING = 10**9
"""In caveats. The app must change, so any other way is better."""
_BROKEN = 1_000
"""To fail or be wrong is worse than this many refusals."""


class Cost(NamedTuple):
    trouble: float = 0
    """For the objections that are left."""
    work: float = 0

    def plus(self, other: "Cost") -> "Cost":
        return Cost(self.trouble + other.trouble, self.work + other.work)


_NEVER = Cost(math.inf)


class Choice(NamedTuple):
    cost: Cost
    rewrite: Rewrite
    change: Change


def trouble_of(objections: Sequence[Objection]) -> int:
    return max((1 if each.effect == "refused" else _BROKEN for each in objections), default=0)


def cleaned(model: Model) -> Model:
    for _ in range(_MOST_CLEANUPS):
        if not (changes := list(cleanups(Program(model).plan(), lambda site, change: True))):
            break
        model = with_changes(model, changes)
    return model


@dataclass
class Forms:
    """Networks repeat their layers, so what is found out about a node holds for all that are like it."""

    targets: Sequence[Target]
    assumed: frozenset[str] = frozenset()
    """What the user vouches for."""
    is_open: Callable[[Site, Change], bool] = lambda site, change: False
    """Whether a change would fix a size that the user has left open."""
    _costs: dict[Hashable, Cost] = field(default_factory=dict)
    _alone: dict[Hashable, list[Objection]] = field(default_factory=dict)
    _open: list[Hashable] = field(default_factory=list)
    """The nodes that are being searched. A form that leads back to one of them is no way out."""
    _has_small_integers: bool = False
    """Of the first of them. A region has lost the ranges that the whole graph proves."""

    def choices(self, site: Site, objections: Sequence[Objection]) -> list[Choice]:
        """The rewrites that leave less trouble than there is, the best first."""
        key = likeness(site)
        if key in self._open or len(self._open) > _DEEPEST:
            return []
        if not self._open:
            self._has_small_integers = _has_small_integers(site)
        self._open.append(key)
        found, trouble = [], trouble_of(objections)
        for rewrite, outcome in self._outcomes(site, objections):
            if isinstance(outcome, Change):
                form = key, rewrite, outcome.summary, self._has_small_integers
                if form not in self._costs:
                    self._costs[form] = self._cost(site, outcome)
                found.append(Choice(self._costs[form], rewrite, outcome))
        self._open.pop()
        return sorted((each for each in found if each.cost.trouble < trouble), key=lambda each: each.cost)

    def reasons(self, site: Site, objections: Sequence[Objection]) -> list[str]:
        """Why the rewrites that are meant for it decline."""
        found = []
        for _, outcome in self._outcomes(site, objections):
            if isinstance(outcome, Declined):
                found.append(outcome.reason)
            elif outcome:
                try:
                    region_of(site, outcome)
                except UsageError as error:
                    if error.__cause__ is None:  # the rewrite's own words, and not a kernel's
                        found.append(str(error))
        return sorted(dict.fromkeys(found), key=lambda reason: "--" not in reason)  # those that an option lifts

    def objections_alone(self, site: Site) -> list[Objection]:
        """With none, a fault lies in how it meets other nodes, and only the defect's own workaround can help."""
        if (key := likeness(site)) not in self._alone:
            alone = region_of(site, instead(site, "", lambda b: b.keep())).before
            self._alone[key] = self._objections(alone)[0].get(len(alone.main.nodes) - 1, [])
            self._alone[key] += self._failures_of_a_comparison(site) if site.op in COMPARISONS else []
        return [each._replace(site=site) for each in self._alone[key]]

    def _failures_of_a_comparison(self, site: Site) -> list[Objection]:
        """The classic delegate refuses one that has no reader, which hides that it would fail with one."""
        if site.input(0).dtype != FLOAT32 or not (change := compared_into_floats(site)):
            return []
        found = chain.from_iterable(self._objections(region_of(site, change).after)[0].values())
        return [each for each in found if each.stops and each.site and each.site.op == site.op]

    def with_the_next_failures(self, objections: Sequence[Objection]) -> Iterator[Objection]:
        """A delegate stops at its first failure. Waiting for each of the others in turn would take quadratic time."""
        yield from objections
        if first := next((each.site for each in objections if each.stops and each.site), None):
            known = {each.site.place for each in objections if each.site}
            others = (site for site in sites_of(first.plan) if site.is_valid and site.place not in known)
            alone = (each for site in others if _is_computed(site) for each in self.objections_alone(site))
            yield from (each for each in alone if each.effect != "refused")  # refusals are all known already

    def _outcomes(
        self, site: Site, objections: Sequence[Objection]
    ) -> Iterator[tuple[Rewrite, Change | Declined | None]]:
        own = [each.workaround for each in objections if each.workaround]
        is_own_fault = any(each.effect == "refused" for each in objections) or bool(self.objections_alone(site))
        for rewrite in dict.fromkeys([*own, *rules_for(site.op)] if is_own_fault else own):
            outcome = rewrite(site)
            if isinstance(outcome, Change) and outcome.retypes and not self._may_retype(site, objections):
                outcome = None
            if isinstance(outcome, Change) and (reason := self._harm(site, outcome)):
                outcome = Declined(reason)
            yield rewrite, outcome

    def _harm(self, site: Site, change: Change) -> str | None:
        """What a target's node would lose by this change."""
        exact = WHOLE_IN_FLOAT16 if any(target.may_use_float16 for target in self.targets) else WHOLE_IN_FLOAT32
        if change.whole_up_to > exact:
            return f"its integers reach {change.whole_up_to:,.0f}, and the GPU's floats hold {exact:,}"
        is_for_a_gpu = any(target.delegate for target in self.targets)
        if is_for_a_gpu and FINITE_VALUES not in self.assumed and catches_nan(site):
            return f"it tests for NaN or infinity, which a GPU need not see, and {unproved(FINITE_VALUES)}"
        if len(self._open) > 1:
            proved = {SMALL_INTEGERS} if self._has_small_integers else set()
            return next(map(unproved, change.needs - self.assumed - proved), None)
        return self.unasked(site, change)

    def unasked(self, site: Site, change: Change) -> str | None:
        """What a change of the user's graph takes for granted, though the user has not said so."""
        if change.pins and self.is_open(site, change):
            return "it needs sizes that the model leaves open (give them with --shape or --input)"
        return next(map(unproved, sorted(change.needs - self.assumed)), None)

    def _may_retype(self, site: Site, objections: Sequence[Objection]) -> bool:
        """Beside a GPU, the CPU can make that type. The outputs of a callee or of a region are not the app's."""
        is_fatal = any(each.effect == "fails" for each in objections)
        return is_fatal and not site.plan.number and len(self._open) <= 1

    def _cost(self, site: Site, change: Change) -> Cost:
        try:
            region = region_of(site, change)
            whole = cleaned(region.after)
            core = _without_glue(whole, site.op)
            objected, doubts = self._objections(core, past_failures=True)
        except (UsageError, LimitError):  # the ops of that form do not take these operands
            return _NEVER
        plan = Program(core).plan()
        if any(not error.is_unknown_op for error in plan.errors):
            return _NEVER
        caveats = (
            doubts
            + (change.largest <= FINITE)
            + (change.kind == "requantizes")
            + len(change.needs)
            + bool(change.remark)
        )
        caveats += _RETYPING * change.retypes
        caveats -= 2 * self._spared(region)
        stored = sum(len(tensor.buffer.data) for tensor in whole.main.tensors if tensor.buffer)
        total = Cost(0, _BYTE * stored + _CAVEAT * caveats + _NODE * len(whole.main.nodes))
        for inner, view in zip(sites_of(plan), GraphView(plan, {}).nodes, strict=True):
            if inner.index not in objected:
                total = total.plus(Cost(0, work_of(view)))
            elif best := self.choices(inner, objected[inner.index]):
                total = total.plus(best[0].cost)
            elif inner.op in GLUE and site.op not in GLUE and any(index in objected for index in _beyond_glue(inner)):
                total = total.plus(Cost(0, _CAVEAT))  # it will cancel once its neighbour is rewritten
            else:
                total = total.plus(Cost(trouble_of(objected[inner.index])))
        return total

    def _spared(self, region: Region) -> int:
        """How many other nodes of its pattern go with it, that would have needed a form of their own."""
        others = (Site(region.site.plan, index) for index in region.nodes if index not in region.change.replacements)
        return sum(
            bool(each.op in GLUE and not is_stored(each, 0) and each.sole_consumer() and self.objections_alone(each))
            for each in others
        )

    def _objections(self, model: Model, past_failures: bool = False) -> tuple[dict[int, list[Objection]], int]:
        """By node, for a region. Also how many nodes some values would make go wrong."""
        found: dict[int, list[Objection]] = {}
        doubts = 0
        for each in standings_on(self.targets, model):
            doubts += len(each.suspicions)
            for objection in self.with_the_next_failures(each.objections) if past_failures else each.objections:
                if objection.site and not objection.site.plan.number and not objection.at_an_edge:
                    found.setdefault(objection.site.index, []).append(objection)
        return found, doubts


def _is_computed(site: Site) -> bool:
    return bool(site.node.outputs) and not unpacking_nodes(site.graph, site.node.outputs[0])


def _has_small_integers(site: Site) -> bool:
    wide = (t for t in site.node.inputs if t != ABSENT and site.plan.specs[t].dtype in (INT32, INT64))
    return all(site.plan.specs[tensor].has_value or magnitude(site.plan, tensor) <= USUAL for tensor in wide)


def _beyond_glue(site: Site) -> Iterator[int]:
    """The nearest nodes on either side that are no glue."""
    earlier = site.producer()
    while earlier and earlier.op in GLUE:
        earlier = earlier.producer()
    yield from [earlier.index] if earlier else []
    later = site.consumers()
    while later:
        reader = later.pop()
        if reader.op in GLUE:
            later += reader.consumers()
        else:
            yield reader.index


def standings_on(targets: Sequence[Target], model: Model, shapes: InputShapes | None = None) -> list[Standing]:
    """What each target objects to, in every node that it could get. The search asks nothing else of a target."""
    return [standing_of(taking_all(target), model, shapes) for target in targets]


def taking_all(target: Target) -> Target:
    """With no limit on its partitions, it shows its faults also in nodes that it does not get yet."""
    return replace(target, max_delegated_partitions=1 << 30) if target.delegate else target


def likeness(site: Site) -> Hashable:
    """All that a target can object to in a node. Of its constants, only the small ones count."""

    def of(tensor: int) -> Hashable:
        if tensor == ABSENT:
            return None
        spec, maker = site.plan.specs[tensor], site.graph.producers.get(tensor)
        is_unpacked = maker is not None and tensor in site.node.inputs and site.graph.nodes[maker].op == "DEQUANTIZE"
        source = site.plan.specs[site.graph.nodes[maker or 0].inputs[0]] if is_unpacked else spec
        is_small = spec.has_value and spec.is_static and (spec.size or 0) <= (1 if spec.dtype.kind == "f" else 64)
        quant = spec.quant and (spec.quant.per_channel, spec.quant.block_size, spec.quant in results)
        value = spec.value.tobytes() if is_small and not spec.quant else None
        return spec.dtype, spec.dims, source.constant and source.dtype, spec.variable, spec.sparse, quant, value

    node, results = site.node, [spec.quant for spec in site.outputs]
    operands = tuple(map(of, (*node.inputs, *node.outputs)))
    return node.op, node.version, repr(node.options), operands, len(set(node.inputs))


def _without_glue(model: Model, op: str) -> Model:
    """Take off the nodes that only lead from a region's inputs and to its outputs. `op` was rewritten there."""
    graph = model.main
    glue = set(GLUE) if op not in GLUE else {"CAST", "DEQUANTIZE", "QUANTIZE"} if op == "RESHAPE" else {"RESHAPE"}
    outside, dropped = set(graph.inputs), set()
    for index, node in enumerate(graph.nodes):
        if node.op in glue and node.inputs[0] in outside:
            dropped.add(index)
            outside.update(node.outputs)
    for index, node in reversed(list(enumerate(graph.nodes))):
        is_unpacking = node.op == "DEQUANTIZE" and graph.tensors[node.inputs[0]].is_constant
        if node.op in glue and not is_unpacking and dropped.issuperset(graph.consumers.get(node.outputs[0], ())):
            dropped.add(index)
    nodes = tuple(node for index, node in enumerate(graph.nodes) if index not in dropped)
    read = {tensor for node in nodes for tensor in node.inputs}
    owed = {*graph.outputs, *(graph.nodes[index].inputs[0] for index in dropped)}
    outputs = tuple(tensor for node in nodes for tensor in node.outputs if tensor in owed)
    return model.with_subgraph(0, replace(graph, nodes=nodes, inputs=tuple(sorted(outside & read)), outputs=outputs))


def form_repair(sites: Sequence[Site], target: Target, workaround: Rewrite | None = None) -> Repair | None:
    """For nodes with the same trouble: the first step that the legalizer would take, if there is one."""
    if not (sites := [site for site in sites if site.is_valid]):
        return None
    choices = Forms([target]).choices(sites[0], [Objection(sites[0], "", "refused", "", workaround)])
    return repair_of(sites, choices[0].rewrite) if choices else None
