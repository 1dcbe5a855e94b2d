"""The scale of a sum whose terms may cancel, such as the one logit of a binary classifier."""

import math
from typing import NamedTuple

import numpy as np

from reflite.kernels.numerics.quantization import real_values
from reflite.measure.origins import LINEAR_LAYERS, before_bias, maker_of
from reflite.measure.outputs import FEWEST_VALUES
from reflite.runtime.plan import Plan
from reflite.runtime.site import Site
from reflite.runtime.steps import Step

_REDUCTIONS = ("MEAN", "SUM")
_SUMS = (*LINEAR_LAYERS, *_REDUCTIONS)


class SmallSum(NamedTuple):
    site: Site
    most: float
    """The largest that the output can be."""


def small_sums(plan: Plan) -> dict[int, SmallSum]:
    """The outputs with too few values to tell their own scale, each with the node that sums them up."""
    found = {}
    for tensor in plan.graph.outputs:
        site, most = maker_of(plan, tensor), math.inf
        if site and site.op == "TANH":  # near 0, it passes its operand on
            site, most = maker_of(plan, site.node.inputs[0]), 1.0
        site = before_bias(site)
        if site and site.op in _SUMS and site.output.is_static and site.output.size in range(1, FEWEST_VALUES):
            found[tensor] = SmallSum(site, most)
    return found


def usual_size(site: Site, step: Step) -> float:
    """What a sum of these terms comes to when their signs fall at random."""
    x = real_values(site.input(0), np.asarray(step.inputs[0])).astype(float)
    if not x.size:
        return 0.0
    if site.op in _REDUCTIONS:
        count = x.size / step.outputs[0].size
        size = math.sqrt(count * np.mean(x**2))
        return size / count if site.op == "MEAN" else size
    weights = real_values(site.input(1), np.asarray(step.inputs[1])).astype(float)
    if site.op == "BATCH_MATMUL":
        x = x.swapaxes(-1, -2) if site.option("adj_x") else x
        weights = weights if site.option("adj_y") else weights.swapaxes(-1, -2)
    # Feature by feature, since a large one usually has a small weight.
    depth = weights.shape[-1]
    squares = np.mean(x.reshape(-1, depth) ** 2, axis=0) * np.mean(weights.reshape(-1, depth) ** 2, axis=0)
    taps = math.prod(weights.shape[1:3]) if site.op == "CONV_2D" else 1
    return math.sqrt(taps * squares.sum())
