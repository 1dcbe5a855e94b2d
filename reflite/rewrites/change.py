"""What a repair is, and how rewrites of single nodes make one.

Like an op, a rewrite has two halves: it looks at a node and returns how to replace it, or why
it declines, or None if it is not meant for that op. So `explain` can say what is fixable without doing the work.
"""

import math
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import numpy as np

from reflite.errors import UsageError
from reflite.kernels.contract import Op
from reflite.model.build import Operand, Ref
from reflite.model.edit import Editor, Replacement, replace_nodes
from reflite.model.graph import Model
from reflite.runtime.plan import Plan
from reflite.runtime.program import Program
from reflite.runtime.sharing import program_for
from reflite.runtime.site import Site

Kind = Literal["exact", "reorders", "requantizes"]
"""A rewrite gives the very same values; computes them in another order; or moves or removes a quantized rounding."""
KINDS: tuple[Kind, ...] = ("exact", "reorders", "requantizes")


@dataclass(frozen=True)
class Change:
    """What a rewrite would do: for each node that it replaces, a function that builds the replacement."""

    summary: str
    replacements: Mapping[int, Replacement]
    """By node number, in the subgraph of the node that was looked at."""
    kind: Kind = "reorders"
    """The verifier holds it to this."""
    pins: bool = False
    """It writes the present shapes into constants, so the inputs can no longer be resized."""
    largest: float = math.inf
    """It holds only for floats up to this size. `FINITE` rules out just infinity. The report says so."""
    within: Mapping[int, tuple[float, float]] = field(default_factory=dict)
    """The ranges that it relies on, by tensor. Range analysis must have shown them."""
    whole: Collection[int] = ()
    """Those of them that it also takes to hold whole numbers."""
    distinct: Collection[int] = ()
    """The tensors that it takes to hold no value twice. `remark` must say so."""
    whole_up_to: float = 0
    """It carries integers as floats, so the target's floats must hold them exactly up to here."""
    needs: frozenset[str] = frozenset()
    """The assumptions about the data that the user must grant, since the graph does not prove them."""
    remark: str = ""
    """Where it may give another answer that is as valid. The report says so."""
    writes_steps: bool = False
    """It casts into an 8-bit quantized tensor. A GPU holds real values there, and would quantize them once more."""
    retypes: bool = False
    """It gives an output of the model another type, which is only for a target that cannot run the file otherwise."""


FINITE = float(np.finfo(np.float32).max)


@dataclass(frozen=True)
class Declined:
    """Why a rewrite that is meant for this op does not apply. It is false, like None."""

    reason: str

    def __bool__(self) -> Literal[False]:
        return False


Outcome = Change | Declined | None
Rewrite = Callable[[Site], Outcome]
Changes = Sequence[tuple[Site, Change]]


@dataclass(frozen=True)
class Baseline:
    """What a repaired model is held against."""

    program: Callable[[Model], Program]
    words: str
    """For the report, since the original itself gives other outputs or none."""

    def __call__(self, model: Model) -> Program:
        return self.program(model)


ORIGINAL = Baseline(program_for, "the original")


@dataclass(frozen=True)
class Repair:
    summary: str
    apply: Callable[[Model], Model]
    kind: Kind = "exact"
    changes: Changes = ()
    """Its rewrites, each of which the verifier tries on its own region."""
    baseline: Baseline = ORIGINAL
    """What the model should compute, for one that cannot run as it is, or that means something else than it gives."""
    tolerance: float | None = None
    """The user's bound on the outputs, in place of that of its kind."""
    cures_nan: bool = False
    """Outputs that were NaN or infinite may become finite."""
    pins: bool = False
    resizes: bool = False
    """It makes the model work at a new size, for which the verifier must find a truth of its own."""
    advice: str = ""
    """A sentence on how to get the same from the source model's tools."""
    otherwise: "Repair | None" = None
    """What to try if this one is rejected."""
    worked_out: "Callable[[], Repair] | None" = None
    """For one that takes a search: the repair that this stands for. It raises `UsageError` if it finds none."""
    recipe: Sequence[Mapping[str, Any]] = ()
    """The rules with which ai-edge-quantizer gives the same from the float model."""

    def __reduce__(self) -> tuple[Any, ...]:
        """Its functions cannot be pickled. A copy says what it would do, and `fix` finds the repair again."""
        return Repair, (self.summary, _only_described, self.kind)


def _only_described(model: Model) -> Model:
    raise UsageError("A repair that was pickled cannot be applied. Call reflite.fix on the model.")


REWRITES: list[Rewrite] = []
"""Those that plugins add. They are tried on any node that a target refuses or gets wrong."""


def rewrite(function: Rewrite) -> Rewrite:
    """Offer a rewrite to `fix`. The function takes a `Site`, and returns a `Change`, or None if it does not apply."""
    REWRITES.append(function)
    return function


def with_kernels(
    sites: Sequence[Site], kernel: Callable[[Site], Op], does: str = "computing what is meant"
) -> Baseline:
    """A baseline in which these nodes have other kernels."""
    if not sites:
        return ORIGINAL
    nodes = f"{sites[0]} and {len(sites) - 1:,} more" if len(sites) > 1 else sites[0]
    words = f"the model with {nodes} {does}"
    return Baseline(lambda model: Program(model, overrides={site.place: kernel(site) for site in sites}), words)


def first_of(*rewrites: Rewrite) -> Rewrite:
    def first(site: Site) -> Outcome:
        declined: Outcome = None
        for each in rewrites:
            if outcome := each(site):
                return outcome
            declined = outcome if declined is None else declined
        return declined

    return first


def loosest(kinds: Iterable[Kind]) -> Kind:
    return max(kinds, key=KINDS.index, default="exact")


def repair_of(sites: Iterable[Site], rewrite: Rewrite) -> Repair | None:
    """Rewrite all the nodes that can be, in one pass."""
    changes = [(site, change) for site in sites if (change := rewrite(site)) and not (change.pins and site.plan.number)]
    if not changes:
        return None
    shapes = next((input_shapes(site.plan) for site, change in changes if change.pins), None)

    def apply(model: Model) -> Model:
        changed = with_changes(model, changes)
        return changed if shapes is None else pinned(changed, shapes)

    summary = "; ".join(dict.fromkeys(change.summary for _, change in changes))
    return Repair(summary, apply, loosest(change.kind for _, change in changes), changes, pins=shapes is not None)


def with_changes(model: Model, changes: Changes) -> Model:
    for number, plan in {site.plan.number: site.plan for site, _ in changes}.items():
        replacements = {
            i: how for site, c in changes if site.plan.number == number for i, how in c.replacements.items()
        }
        model = replace_nodes(model, number, plan.specs, replacements)
    return model


def input_shapes(plan: Plan) -> list[tuple[int, ...]]:
    return [plan.specs[index].shape.static for index in plan.graph.inputs]


def pinned(model: Model, shapes: Sequence[Sequence[int]]) -> Model:
    tensors = list(model.main.tensors)
    for index, shape in zip(model.main.inputs, shapes, strict=True):
        tensors[index] = replace(tensors[index], shape=tuple(shape), signature=None)
    return model.with_subgraph(0, replace(model.main, tensors=tuple(tensors)))


def with_shapes_restated(model: Model) -> Model:
    """Store the shapes that now follow from the inputs. Some runtimes trust them."""
    graph, program = model.main, program_for(model)
    stored, opened = program.plan(), program.plan([graph.tensors[index].open_shape for index in graph.inputs])
    tensors = list(graph.tensors)
    for index in graph.producers:
        if stored.specs[index].is_static and index not in stored.assumed and not tensors[index].dtype.fields:
            shape, dims = stored.specs[index].shape.static, opened.specs[index].dims
            marks = tuple(-1 if dim is None else dim for dim in dims or [None] * len(shape))
            signature, old = marks if -1 in marks else None, tensors[index]
            if (old.shape, old.signature, old.has_rank) != (shape, signature, True):
                tensors[index] = replace(old, shape=shape, signature=signature, has_rank=True)
    is_changed = any(new is not old for new, old in zip(tensors, graph.tensors, strict=True))
    return model.with_subgraph(0, replace(graph, tensors=tuple(tensors))) if is_changed else model


def same_op_on(b: Editor, *operands: Operand, version: int | None = None, **changes: Any) -> list[Ref]:
    """The node being replaced, on other operands. Its outputs keep their types and quantization."""
    outputs = [b.ref(index).spec.like(None) for index in b.node.outputs]
    options = {**b.node.options, **changes}
    return b.ops(b.node.op, *operands, outputs=outputs, op_version=version or b.node.version, **options)
