"""A defect is a valid model that a runtime gets wrong. Each is stated once, whichever runtime has it.

That one entry gives the finding, the replay, the repair, the row in the manual, the test and the fuzzer's excuse.
"""

import importlib
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, TypeVar

from reflite.errors import OpError, UnknownOpError, UsageError
from reflite.kernels.contract import OPS, Op, OpFunction, Prepared
from reflite.kernels.dtypes import Array
from reflite.kernels.shape import Undetermined
from reflite.kernels.spec import Spec
from reflite.plugins import load_installed_plugins
from reflite.rewrites.change import Rewrite
from reflite.runtime.plan import Plan
from reflite.runtime.site import Site, sites_of
from reflite.targets.defects.examples import ExampleBuilder, Reproducer
from reflite.targets.defects.where import Where

Effect = Literal["wrong", "crash", "error"]
"""A crash is an abort or an access out of bounds. After the latter, the process may live on with wrong values."""
Evidence = Literal["measured", "replayed", "read", "reported"]
"""Seen on the real runtime, reproduced by reflite's kernels, read in a source or the file, or reported by users."""
F = TypeVar("F", bound=Callable[..., Any])


class Occurrence(NamedTuple):
    """One place of a defect in a delegate's graph."""

    node: int | None
    text: str
    message: str = ""
    """What the device logs."""
    tensor: int | None = None
    order: int = 0
    """A backend stops at the first failure that it meets."""
    when: Callable[..., object] | None = None
    """Set if only some values bring it out. It takes the node's operands as real values."""
    replayed_at: tuple[int, ...] | None = None
    """The nodes that the replay changes, if not the one that is named."""
    detail: Any = None
    """For the replay."""


@dataclass(frozen=True, eq=False)
class Defect:
    code: str
    ops: tuple[str, ...]
    """None at all means every op."""
    affects: Callable[[Any], Any]
    on: Where
    effect: Effect
    says: str
    """What is special about the node, and what `{who}` make of it."""
    evidence: Evidence | Mapping[str, Evidence] = "measured"
    """One for all, or one for each delegate."""
    looks_at: Literal["site", "gpu node", "gpu graph"] = "site"
    """What `affects` gets: a `Site`; a `NodeView`, for which it returns words; or a `GpuGraph`, for `Occurrence`s."""
    replay: Any = None
    """What the runtime does: for a site an alteration of the op, else see `gpu/declare.py`. Failures need none."""
    safe: str = ""
    """A sentence on the form that is free of it."""
    definition: Callable[[Site], Op] | None = None
    """Set if reflite's own kernel copies the defect: it gives the kernel that computes what the node means."""
    workaround: Rewrite | None = None
    example: Callable[[ExampleBuilder], Reproducer] | None = None
    log: str | None = None
    """A pattern for what the runtime prints."""
    processor: str = ""
    """The only kind of processor on which it is known to show, if that matters."""
    finding: str = ""
    """The code of its finding, if that is not its own."""

    @property
    def description(self) -> str:
        scope = f" This depends on the processor, and was seen on {self.processor}." if self.processor else ""
        return self.says.replace("{who}", self.on.who) + scope

    @property
    def is_copied(self) -> bool:
        return self.definition is not None

    def evidence_on(self, delegate: str | None) -> Evidence:
        return self.evidence if isinstance(self.evidence, str) else self.evidence[delegate or ""]

    def applies(self, site: Site) -> bool:
        """False also where that depends on a shape or a value that is not known."""
        if self.looks_at != "site" or (self.ops and site.op not in self.ops) or not site.has_operands:
            return False
        try:
            return bool(self.affects(site))
        except Undetermined:
            return False

    def detail(self, site: Site) -> str:
        """The sentence that `affects` returns in place of True, if any."""
        with suppress(Undetermined):
            return found if isinstance(found := self.affects(site), str) else ""
        return ""

    def sites(self, plans: Sequence[Plan]) -> list[Site]:
        return [site for plan in plans for site in sites_of(plan, *self.ops) if self.applies(site)]

    def kernel(self, op: str) -> Op:
        """The op as a runtime with this defect runs it."""
        return OPS[op].altered(self.replay or self._give_up)

    def _give_up(self, original: OpFunction, *inputs: Spec | None) -> Prepared:
        def run(*arrays: Array | None) -> Array:
            if self.effect == "wrong":
                raise UnknownOpError(f"reflite cannot replay the wrong values here. {self.description.rstrip('.')}")
            raise OpError(self.description.rstrip("."))

        return original(*inputs)._replace(run=run)


_DEFECTS: list[Defect] = []


def defect(code: str, *ops: str, on: Where, effect: Effect, says: str, **more: Any) -> Callable[[F], F]:
    """Declare that the targets `on` get those nodes of these ops wrong for which the function is true.

    `more` may hold `evidence`, `replay`, `workaround`, `example`, `log` and `processor`.
    """
    if not isinstance(on, Where) or effect not in ("wrong", "crash", "error"):
        raise UsageError(
            f"The defect {code!r} is declared with on={on!r} and effect={effect!r}. Give Releases, KernelSets, "
            "Stacks or Delegates, and wrong, crash or error."
        )

    def register(affects: F) -> F:
        _DEFECTS.append(Defect(code, ops, affects, on, effect, says, **more))
        return affects

    return register


def all_defects(*, gpu: bool = True) -> list[Defect]:
    """The table. Without `gpu`, the emulator is not loaded, and its entries may be missing."""
    for family in ("cpu", "gpu") if gpu else ("cpu",):
        importlib.import_module(f"{__package__}.{family}")
    load_installed_plugins()
    return list(_DEFECTS)


def replayed_kernels(defects: Sequence[Defect], plans: Sequence[Plan]) -> dict[tuple[int, int], Op]:
    """Overrides that make a program behave as a runtime with these defects."""
    return {site.place: each.kernel(site.op) for each in defects for site in each.sites(plans)}
