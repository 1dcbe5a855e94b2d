"""Finding the source tensor that a wrong tensor should have been: the one that makes later tensors match again."""

from collections import ChainMap
from collections.abc import Iterator

from reflite.backends.source.layouts import channels_last, usual_layouts
from reflite.backends.source.matching import Match, Matcher, Walk
from reflite.backends.stored import as_stored
from reflite.kernels.dtypes import FLOATS, Array
from reflite.measure.gap import gap_between
from reflite.model.binding import quantization_of
from reflite.model.graph import ABSENT

_MOST_SUSPECTS = 32
_MOST_CANDIDATES = 8
_MOST_NODES_TRIED = 32
_MOST_MIXINGS_MISSED = 6
_CLOSER = 10
"""How many times closer a tensor that matched already must come, to count as healed."""

Guess = dict[int, Match]


def heal(matcher: Matcher, walk: Walk) -> Guess:
    """The first substitution that is proved. Empty if nothing is wrong, or none is found."""
    for index in _suspects(matcher, walk)[:_MOST_SUSPECTS]:
        for guess in _guesses(matcher, walk, index):
            if _heals(matcher, walk, index, guess):
                return guess
    return {}


def named_guess(matcher: Matcher, walk: Walk) -> dict[int, str]:
    """The first tensor on the way to a wrong output that has a namesake, with other values, in the source."""
    graph, trace = matcher.graph, matcher.trace
    for tensor in (t for index in sorted(_lost(matcher, walk)) for t in graph.nodes[index].outputs):
        name = trace.named_like(graph.tensors[tensor].name)
        is_open = tensor in walk.values and tensor not in walk.matches and matcher.is_real(tensor)
        if is_open and name and name not in walk.claimed and trace.tensors[name].size == walk.values[tensor].size:
            return {tensor: name}
    return {}


def _lost(matcher: Matcher, walk: Walk) -> set[int]:
    """The nodes that lead, through no matched tensor, to a failure or to an output that is wrong or was not found."""
    graph = matcher.graph
    ends = {*graph.outputs, *matcher.pinned}.difference(matcher.proved)
    wrong = [t for t in ends if t in graph.producers and (t not in walk.matches or walk.matches[t].excess > 1)]
    pending = [*walk.failed, *(graph.producers[tensor] for tensor in wrong if tensor in walk.values)]
    found = set(pending)
    while pending:
        for tensor in graph.nodes[pending.pop()].inputs:
            if tensor in graph.producers and tensor not in walk.matches and graph.producers[tensor] not in found:
                found.add(graph.producers[tensor])
                pending.append(graph.producers[tensor])
    return found


def _suspects(matcher: Matcher, walk: Walk) -> list[int]:
    graph, nodes = matcher.graph, _lost(matcher, walk)
    # A tensor that matched may have matched the wrong one, as when its node has lost an activation.
    for depth in range(2):
        readers = [index for index in nodes if not depth or matcher.only_moves(index)]
        nodes |= {graph.producers[t] for index in readers for t in graph.nodes[index].inputs if t in graph.producers}
    # Under the wide bound of a quantized model, a residual sum can hide the fault of a whole branch.
    if matcher.tolerance.fidelity == "half":
        missed = (index for tensor, index in graph.producers.items() if tensor not in walk.matches)
        nodes |= {index for index in missed if _has_matrix(matcher, index)}
    varying = set(graph.inputs)
    for node in graph.nodes:
        varying.update(node.outputs if not varying.isdisjoint(node.inputs) else ())

    def is_open(tensor: int) -> bool:
        settled = tensor in matcher.proved or tensor in matcher.pinned
        return tensor in varying and tensor in walk.values and matcher.is_real(tensor) and not settled

    return [index for index in sorted(nodes) if any(map(is_open, graph.nodes[index].outputs))]


def _has_matrix(matcher: Matcher, index: int) -> bool:
    tensors = [matcher.graph.tensors[t] for t in matcher.graph.nodes[index].inputs if t != ABSENT]
    return not matcher.only_moves(index) and any(tensor.is_constant and len(tensor.shape) > 1 for tensor in tensors)


def _guesses(matcher: Matcher, walk: Walk, index: int) -> Iterator[Guess]:
    outputs = matcher.graph.nodes[index].outputs
    for tensor in filter(matcher.is_real, outputs):
        ours = walk.values[tensor]
        names = _candidates(matcher, walk, index, tensor)
        for position, name in enumerate(names):
            for layout, value in enumerate(_forms(matcher.trace.tensors[name], ours, tensor in walk.matches)):
                if not _is_wrong(matcher, tensor, ours, value):
                    continue
                yield {tensor: Match(name, value, float("inf"))}
                if len(outputs) > 1 and tensor == outputs[0]:  # the parts of a split are wrong together
                    parts = zip(outputs, names[position:], strict=False)
                    forms = ((t, n, _forms(matcher.trace.tensors[n], walk.values[t], False)) for t, n in parts)
                    yield {t: Match(n, each[layout], float("inf")) for t, n, each in forms if layout < len(each)}


def _is_wrong(matcher: Matcher, tensor: int, ours: Array, theirs: Array) -> bool:
    gap = gap_between(ours, theirs, quantization_of(matcher.graph.tensors, tensor))
    return gap.error > matcher.tolerance.allowed(matcher.graph, matcher.graph.producers[tensor], gap)


def _candidates(matcher: Matcher, walk: Walk, index: int, tensor: int) -> list[str]:
    """Its namesake, and the source's next tensors after those that this node comes from."""
    graph, trace, ours = matcher.graph, matcher.trace, walk.values[tensor]
    start, pending, seen = -1, [index], {index}
    while pending:
        for operand in graph.nodes[pending.pop()].inputs:
            if operand in walk.matches:
                start = max(start, trace.order[walk.matches[operand].name])
            elif operand in graph.producers and graph.producers[operand] not in seen:
                seen.add(graph.producers[operand])
                pending.append(graph.producers[operand])
    names = [name for name, value in trace.tensors.items() if value.dtype in FLOATS]
    names.sort(key=lambda name: (trace.order[name] < start, abs(trace.order[name] - start)))
    own = trace.twins(walk.matches[tensor].name) if tensor in walk.matches else []
    # If the right values only lie in the wrong order, a node that moves them is at fault, and not one that computes.
    rearranged = own if matcher.only_moves(index) else []
    free = [name for name in names if name not in walk.claimed or name in rearranged]
    same_size = [name for name in free if trace.tensors[name].size == ours.size][:_MOST_CANDIDATES]
    same_rank = [
        name for name in free if trace.tensors[name].ndim == ours.ndim and trace.tensors[name].size != ours.size
    ]
    namesake = [name for name in [trace.named_like(graph.tensors[tensor].name)] if name in free]
    return list(dict.fromkeys(filter(None, [*namesake, *same_size, *same_rank[: 0 if own else 2]])))


def _forms(theirs: Array, ours: Array, keep_shape: bool) -> list[Array]:
    """In the tensor's shape; or in its own, since the shape may be what is wrong."""
    fitted = usual_layouts(theirs, ours.shape)
    if (
        keep_shape
        or theirs.ndim != ours.ndim
        or any(each.shape == ours.shape for each in (theirs, channels_last(theirs)))
    ):
        return fitted
    return [theirs, *([channels_last(theirs)] if theirs.ndim > 2 else []), *fitted]


def _heals(matcher: Matcher, walk: Walk, index: int, guess: Guess) -> bool:
    """Whether a later tensor then matches. It must mix the guess with other values, or any tensor would do."""
    graph = matcher.graph
    fed = {tensor: as_stored(match.value, graph, tensor) for tensor, match in guess.items()}
    earlier = {
        name
        for t, match in walk.matches.items()
        if graph.producers[t] <= index
        for name in matcher.trace.twins(match.name)
    }
    trial = Walk(ChainMap(fed, walk.values), claimed=earlier | {match.name for match in guess.values()})
    changed, mixed, tried, missed = set(guess), set[int](), 0, 0
    overruling = {match.name for tensor, match in guess.items() if tensor in walk.matches}
    matcher.program.state.clear()
    for later in range(index + 1, len(graph.nodes)):
        node = graph.nodes[later]
        if changed.isdisjoint(node.inputs):
            continue
        matcher.advance(trial, later)
        if trial.failed or (tried := tried + 1) > _MOST_NODES_TRIED or missed > _MOST_MIXINGS_MISSED:
            return False
        others = [t for t in node.inputs if t != ABSENT and t not in changed and matcher.is_real(t)]
        mixes = not matcher.only_moves(later) and any(_varies(matcher, walk, tensor) for tensor in others)
        changed.update(node.outputs)
        mixed.update(node.outputs if mixes or not mixed.isdisjoint(node.inputs) else ())
        for tensor in node.outputs:
            now, before = trial.matches.get(tensor), walk.matches.get(tensor)
            # A node that passes the guess through unchanged should have made it, and its sound operand is not at fault.
            if now and now.name in overruling and not matcher.only_moves(later):
                return False
            if now is None or now.excess > 1 or not (tensor in mixed or tensor in matcher.pinned):
                continue
            if before is None or before.excess > 1 or now.excess * _CLOSER < before.excess:
                return True
        missed += mixes
    return False


def _varies(matcher: Matcher, walk: Walk, tensor: int) -> bool:
    spec = matcher.plan.specs[tensor]
    value = spec.value if spec.constant else walk.values.get(tensor)
    return value is not None and value.size > 1 and bool((value != value.flat[0]).any())
