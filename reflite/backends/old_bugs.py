"""Models that an old release loads and then gets wrong. Each bug is stated once: who has it, where, and its replay."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from reflite.backends.releases import RELEASES, Release, release_named
from reflite.errors import OpError, UnknownOpError
from reflite.kernels.contract import OPS, Op, OpFunction, Prepared
from reflite.kernels.dtypes import INT8, INT16, INT32, INT64, Array
from reflite.kernels.spec import Spec
from reflite.runtime.plan import Plan
from reflite.runtime.site import Site, sites_of

Effect = Literal["wrong", "abort", "error"]
Affects = Callable[[Site], object]


@dataclass(frozen=True)
class Bug:
    code: str
    ops: tuple[str, ...]
    first: Release
    last: Release
    effect: Effect
    says: str
    """What is special about the node, and what `{releases}` make of it."""
    affects: Affects
    replay: OpFunction | None = None
    """An alteration of the op that does what the release does. Failures need none."""
    log: str | None = None
    """A pattern for what the release prints."""

    def is_in(self, release: Release) -> bool:
        return self.first <= release <= self.last

    @property
    def releases(self) -> str:
        return f"up to {self.last}" if self.first == RELEASES[0] else f"{self.first} to {self.last}"

    @property
    def fixed_in(self) -> Release:
        return RELEASES[self.last.age + 1]

    @property
    def description(self) -> str:
        return self.says.format(releases=f"Runtimes {self.releases}")

    def sites(self, plans: Sequence[Plan]) -> list[Site]:
        return [
            site for plan in plans for site in sites_of(plan, *self.ops) if _is_checkable(site) and self.affects(site)
        ]

    def kernel(self, op: str) -> Op:
        return OPS[op].altered(self.replay or self._give_up)

    def _give_up(self, original: OpFunction, *inputs: Spec | None) -> Prepared:
        def run(*arrays: Array | None) -> Array:
            if self.effect == "wrong":
                raise UnknownOpError(f"reflite cannot replay the wrong values here. {self.description.rstrip('.')}")
            raise OpError(self.description.rstrip("."))

        return original(*inputs)._replace(run=run)


BUGS: dict[str, Bug] = {}


def bug(
    code: str,
    *ops: str,
    until: str,
    effect: Effect,
    says: str,
    since: str = RELEASES[0].series,
    replay: OpFunction | None = None,
    log: str | None = None,
) -> Callable[[Affects], Affects]:
    def register(affects: Affects) -> Affects:
        BUGS[code] = Bug(code, ops, release_named(since), release_named(until), effect, says, affects, replay, log)
        return affects

    return register


def bugs_in(release: Release) -> Iterator[Bug]:
    return (known for known in BUGS.values() if known.is_in(release))


def replayed_kernels(bugs: Sequence[Bug], plans: Sequence[Plan]) -> dict[tuple[int, int], Op]:
    """Overrides that make a program behave as a release with these bugs."""
    return {(site.plan.number, site.index): known.kernel(site.op) for known in bugs for site in known.sites(plans)}


def _is_checkable(site: Site) -> bool:
    return site.plan.stages[site.index] is not None


def _read_as_int32(original: OpFunction, x: Spec, paddings: Spec, *fill: Spec | None) -> Prepared:
    """Each int64 is taken for two int32s, so only the first half of the paddings is ever seen."""

    def misread(values: Array) -> Array:
        return np.ascontiguousarray(values).view(INT32).ravel()[: values.size].reshape(values.shape)

    seen = replace(paddings, dtype=INT32, source=misread(paddings.value))
    prepared = original(x, seen, *fill)
    return prepared._replace(run=lambda data, amounts, *rest: prepared.run(data, misread(amounts), *rest))


@bug(
    "int64-paddings",
    "PAD",
    "PADV2",
    until="2.13",
    effect="wrong",
    says="Its paddings are stored as int64. {releases} read them as int32.",
    replay=_read_as_int32,
)
def int64_paddings(site: Site) -> bool:
    paddings = site.input(1)
    return paddings.dtype == INT64 and (not paddings.has_value or bool(paddings.value.any()))


def _zero_multiplier(original: OpFunction, *inputs: Spec | None) -> Prepared:
    """The release looks for one scale, finds 0, and so makes every output stand for zero."""
    prepared = original(*inputs)
    (out,) = prepared.outputs
    zero = out.quant.zero_point if out.quant else 0
    return prepared._replace(run=lambda *arrays: np.full_like(prepared.run(*arrays), zero))


@bug(
    "per-channel-dense",
    "FULLY_CONNECTED",
    until="2.9",
    effect="wrong",
    says="Its weights have a scale for each channel. {releases} know only one scale here, and silently give zeros.",
    replay=_zero_multiplier,
)
def per_channel_dense(site: Site) -> bool:
    quant = site.input(1).quant
    return site.input(0).dtype in (INT8, INT16) and quant is not None and quant.per_channel


@bug(
    "plain-int16-add",
    "ADD",
    until="2.12",
    effect="abort",
    says="It adds int16 tensors that are not quantized. {releases} abort the process on that.",
)
def plain_int16_add(site: Site) -> bool:
    return site.output.dtype == INT16 and site.output.quant is None


@bug(
    "rank-5-broadcast",
    "ADD",
    until="2.12",
    effect="abort",
    says="It broadcasts in more than four dimensions. {releases} abort the process on that, unless XNNPACK takes it.",
)
def rank_5_broadcast(site: Site) -> bool:
    return len(site.output.dims or ()) > 4 and site.input(0).dims != site.input(1).dims


@bug(
    "int8-div",
    "DIV",
    until="2.17",
    effect="error",
    says="It divides int8 tensors. {releases} allocate that, and then fail at invoke.",
    log=r"Div only supports|Unsupported combination of input and output types in Div",
)
def int8_div(site: Site) -> bool:
    return site.output.dtype == INT8


@bug(
    "hybrid-transpose-conv",
    "TRANSPOSE_CONV",
    until="2.15",
    effect="error",
    says="It is dynamic-range (hybrid): float input with int8 weights. {releases} refuse that with a type error.",
    log=r"weights->type != input->type",
)
def hybrid_transpose_conv(site: Site) -> bool:
    return site.input(1).dtype == INT8 and site.input(2).dtype != INT8 and site.input(2).quant is None
