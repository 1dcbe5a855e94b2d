"""What a repair cost and gained, before against after."""

from dataclasses import dataclass

from reflite.backends.process.official import Cost, Official
from reflite.backends.runners import missing_runtime
from reflite.deadline import OutOfTime
from reflite.errors import UsageError
from reflite.gpu_emulator.stages.cost import work_of
from reflite.gpu_emulator.view import GraphView
from reflite.kernels.dtypes import type_name
from reflite.model.format.write import content_of
from reflite.model.graph import Model
from reflite.repair.state import State
from reflite.targets.micro.arena import tensor_arena
from reflite.targets.names import name_of
from reflite.targets.target import Target


@dataclass(frozen=True)
class Share:
    """What a delegate takes of one signature."""

    target: str
    signature: str
    delegated: int
    nodes: int
    arithmetic: float


@dataclass(frozen=True)
class Measures:
    nodes: int
    file_bytes: int
    arithmetic: int
    """Multiply-adds, or for an op without any the values that it touches. A loop's body counts once."""
    gpu: tuple[Share, ...]
    arena_bytes: int | None = None
    """What Micro's planner gives to tensors, if that is a target."""
    seconds: float | None = None
    """The best time of one call on the real CPU runtime, with one thread. None if it was not run, or failed."""
    peak_bytes: int | None = None
    """How much that runtime's process grew to load and run the model."""


@dataclass(frozen=True)
class Comparison:
    before: Measures
    after: Measures
    interface: tuple[str, ...]
    """A phrase for each input or output whose type, stored shape or dynamic dimensions have changed."""


def compared(before: State, after: State, written: Model) -> Comparison:
    measured = after.cases[0].budget.real_runtimes and not missing_runtime(Target())
    phrases = [p for a, b in zip(before.cases, after.cases, strict=True) for p in _interface(a.model, b.model)]
    return Comparison(
        _measures(before, before.model, measured), _measures(after, written, measured), tuple(dict.fromkeys(phrases))
    )


def arithmetic(state: State) -> int:
    return sum(work_of(node) for plan in state.cases[0].plans for node in GraphView(plan, {}).nodes)


def arena(state: State) -> int | None:
    return tensor_arena(state.model) if any(case.target.micro for case in state.cases) else None


def _cost(state: State) -> Cost | None:
    """Of the first signature, in a process of its own."""
    case = state.cases[0]
    try:
        with Official("xnnpack") as runtime:
            return runtime.cost(case.model, case.feed.arrays(case.seed))
    except (UsageError, OutOfTime):  # the runtime does not start, or the inputs cannot be generated
        return None


def _measures(state: State, file: Model, measured: bool) -> Measures:
    shares = tuple(
        Share(
            name_of(case.target) or " ".join(case.target.flags),
            case.feed.entry.name,
            len(v.delegated),
            len(v.nodes),
            v.gpu_share,
        )
        for case, each in zip(state.cases, state.standings, strict=True)
        if (v := each.verdict)
    )
    nodes = sum(len(graph.nodes) for graph in state.model.subgraphs)
    cost = _cost(state) if measured else None
    seconds, peak_bytes = cost or (None, None)
    return Measures(nodes, len(content_of(file)), arithmetic(state), shares, arena(state), seconds, peak_bytes)


def _interface(before: Model, after: Model) -> list[str]:
    phrases = []
    for role, ends in (
        ("input", (before.main.inputs, after.main.inputs)),
        ("output", (before.main.outputs, after.main.outputs)),
    ):
        for old, new in ((before.main.tensors[a], after.main.tensors[b]) for a, b in zip(*ends, strict=True)):
            was, now = (f"{type_name(tensor.dtype)} {tensor.open_shape}" for tensor in (old, new))
            is_pinned = role == "input" and old.open_shape.count(None) > new.open_shape.count(None)
            if was != now:
                phrases.append(f"{role} {old.name!r} was {was}, and is {now}{' (pinned)' if is_pinned else ''}")
    return phrases
