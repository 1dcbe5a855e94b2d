"""A small set of nodes that, kept in float32, brings the outputs within a tolerance."""

from collections.abc import Sequence
from dataclasses import dataclass

from reflite.gpu_emulator.emulate import Emulator
from reflite.kernels.dtypes import Array
from reflite.minimize import few_that_suffice
from reflite.policy.nodes import require_tolerance
from reflite.precision.blame import Blame, Calls, after, output_errors
from reflite.runtime.steps import Progress

MOST_RUNS = 32


@dataclass(frozen=True)
class Keep:
    nodes: tuple[int, ...]
    tolerance: float
    error: float
    """Of the outputs, measured with these nodes in float32."""
    runs: int


def search(
    emulator: Emulator,
    inputs: Sequence[Array],
    blame: Blame,
    wanted: Sequence[Array],
    tolerance: float,
    progress: Progress | None = None,
    earlier: Calls = (),
) -> Keep:
    """Take the worst nodes until that is enough, then drop those that were not needed. Small, but not the smallest."""
    require_tolerance(tolerance)
    # With every node in float32, the program is the one that gave the wanted outputs.
    errors: dict[frozenset[int], float] = {frozenset(): blame.error, frozenset(n.index for n in blame.nodes): 0.0}
    known = len(errors)

    def suffices(nodes: Sequence[int]) -> bool:
        if (key := frozenset(nodes)) not in errors:
            if len(errors) - known >= MOST_RUNS:
                return False
            got = after(emulator.program(blame.precision, key), earlier).run(inputs)
            errors[key] = max((output.error for output in output_errors(emulator, got, wanted)), default=0.0)
            if progress:
                progress(len(errors) - known, MOST_RUNS)
        return errors[key] <= tolerance

    ranked = sorted(blame.nodes, key=lambda node: (node.headroom < 1, node.own_error), reverse=True)
    kept = few_that_suffice([node.index for node in ranked], suffices)
    return Keep(tuple(sorted(kept)), tolerance, errors[frozenset(kept)], len(errors) - known)
