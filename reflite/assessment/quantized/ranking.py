"""Which nodes lose the accuracy, and what forces their scales."""

from collections.abc import Mapping, Sequence
from functools import cached_property

import numpy as np

from reflite.assessment.quantized.gate import Gate, Tensors
from reflite.assessment.quantized.meaning import as_quantized, rounded
from reflite.assessment.quantized.rounding import Result, is_rounding
from reflite.kernels.contract import OPS, Op, OpFunction, Prepared
from reflite.kernels.folding import as_arrays
from reflite.kernels.numerics.quantization import real_values
from reflite.kernels.spec import Spec
from reflite.measure.gap import output_error
from reflite.measure.outputs import FEWEST_VALUES
from reflite.rewrites.dequantize import MOVEMENT, forcing_fill, is_quantized
from reflite.runtime.program import Program
from reflite.runtime.site import Site, sites_of

_WORK, _FEWEST_TRIED, _MOST_TRIED = 5e10, 16, 256
"""Each node that is tried costs one run."""
_HUGE = 8
"""A channel this many times larger than the usual one takes three bits from it."""


class Effects:
    """What one change does to the model in real numbers, on the worst sample."""

    def __init__(self, gate: Gate, number: int) -> None:
        self.gate, self.number = gate, number
        first = 0 if gate.case.feed.keeps_state else number
        self._calls = gate.calls[first : number + 1]
        self._integers = Program(gate.model)

    @cached_property
    def _unchanged(self) -> Tensors:
        return list(self.gate.of_twin(self.gate.twin, self._calls))[-1]

    def _with(self, site: Site, op: Op) -> Tensors:
        twin = self.gate.twin
        changed = Program(twin.model, overrides=twin.overrides | {site.place: op})
        with np.errstate(all="ignore"):
            return list(self.gate.of_twin(changed, self._calls))[-1]

    def of_node(self, site: Site) -> float:
        """The loss with only that node quantized: it runs its integer kernel on rounded operands."""
        got = self._with(site, as_quantized(self._integers, site.place))
        return self.gate.loss(self.number, got, self._unchanged).error

    def of_tensor(self, result: Result) -> float:
        """With only that tensor rounded to its scale, as a share of the outputs' peak."""
        spec, site = result.spec, result.site
        position = site.node.outputs.index(result.tensor)

        def prepare(original: OpFunction, *inputs: Spec | None) -> Prepared:
            prepared: Prepared = original(*inputs)

            def run(*arrays: object) -> list[object]:
                made: list[object] = list(values := as_arrays(prepared.run(*arrays)))
                made[position] = real_values(spec, rounded(spec, values[position]))
                return made

            return prepared._replace(run=run)

        got = self._with(site, OPS[self.gate.twin.model.main.nodes[site.index].op].altered(prepare))
        return max((output_error(got[t], self._unchanged[t], rounded=True) for t in got), default=0.0)


def rounding_sites(gate: Gate) -> list[Site]:
    """The nodes that round, and have a float form."""
    sites = (site for site in sites_of(gate.case.plan) if is_rounding(site) and site.place not in gate.twin.overrides)
    return [site for site in sites if site.node.inputs[0] in gate.originals or not all(s.constant for s in site.inputs)]


def node_effects(effects: Effects, sites: Sequence[Site], noise: Mapping[int, float]) -> dict[int, float]:
    """By node, the largest first. Of a large model, only the nodes with the most `noise` of their own are tried."""
    count = int(np.clip(_WORK // effects.gate.case.work, _FEWEST_TRIED, _MOST_TRIED))
    suspects = [site for site in sites if site.op != "DEQUANTIZE" or site.input(0).constant]
    tried = sorted(suspects, key=lambda site: -noise.get(site.index, 0))[:count]
    found = {site.index: effects.of_node(site) for site in sorted(tried, key=lambda site: site.index)}
    return dict(sorted(found.items(), key=lambda item: -item[1]))


def shares(effects: Mapping[int, float]) -> dict[int, float]:
    """Independent errors add in their squares."""
    squares = {index: min(effect, 1e6) ** 2 for index, effect in effects.items()}
    total = sum(squares.values()) or 1.0
    return {index: square / total for index, square in squares.items()}


def huge_channel(result: Result) -> str:
    """A sentence, if one channel sets the scale of this tensor."""
    if not is_quantized(result.spec) or result.meant.ndim < 2 or result.meant.shape[-1] < FEWEST_VALUES:
        return ""
    peaks = np.abs(np.nan_to_num(result.meant), dtype=float).reshape(-1, result.meant.shape[-1]).max(0)
    usual = float(np.median(peaks))
    if not usual or peaks.max() < _HUGE * usual or 2 * peaks.max() < max(map(abs, result.limits)):
        return ""
    return (
        f"Channel {peaks.argmax()} of {result.site} reaches {peaks.max():.3g}, and the usual one {usual:.3g}. "
        "They share one scale, so calibrating again will not help."
    )


def scale_cause(site: Site, huge_channels: Mapping[int, str]) -> str:
    """What forces the scale of a node's result or operands, as a sentence. Empty if nothing stands out."""
    makers = [maker for position in range(len(site.node.inputs)) if (maker := site.producer(position))]
    near = [site, *makers, *site.consumers()]
    for each in near:
        if (fill := forcing_fill(each)) is not None:
            return f"The fill value {fill:.3g} of {each} sets the scale."
    for maker in makers:
        while maker.op in MOVEMENT and (earlier := maker.producer()):
            maker = earlier
        near.append(maker)
    return next((huge_channels[each.index] for each in near if huge_channels.get(each.index)), "")
