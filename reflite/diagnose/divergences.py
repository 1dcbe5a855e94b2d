"""Where the current official kernels are wrong, and reflite does not follow them.

Each entry is stated once: where it strikes, in which kernel sets, its words, and the smallest model that shows it.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

from reflite.kernels.dtypes import Array
from reflite.kernels.shape import Shape, Undetermined
from reflite.model.graph import Model
from reflite.runtime.plan import Plan
from reflite.runtime.site import Site

Affects = Callable[[Site], object]
Reproducer = Callable[[], tuple[Model, list[Array]]]
ALL = ("reference", "builtin", "xnnpack")


@dataclass(frozen=True)
class KnownDivergence:
    code: str
    ops: tuple[str, ...]
    kernels: tuple[str, ...]
    effect: Literal["wrong", "crash", "error"]
    says: str
    affects: Affects
    reproducer: Reproducer

    def strikes(self, site: Site) -> bool:
        """False also where that depends on a shape or a value that is not known."""
        try:
            return site.op in self.ops and site.is_sound and bool(self.affects(site))
        except Undetermined:
            return False


DIVERGENCES: dict[str, KnownDivergence] = {}


def divergences_at(site: Site, kernels: str | None = None) -> Iterator[KnownDivergence]:
    return (known for known in DIVERGENCES.values() if kernels in (None, *known.kernels) and known.strikes(site))


def with_values(plan: Plan, values: Mapping[int, Array]) -> Plan:
    """The plan with what a run has shown, for the entries that depend on values."""
    specs = list(plan.specs)
    for index, value in values.items():
        specs[index] = replace(specs[index], dims=Shape(value.shape), source=value)
    return replace(plan, specs=specs)
