"""The least time that NumPy needs for a quantized model's layers, beside the time that reflite takes.

NumPy has no integer matrix product. So each value of a layer is widened to a float, multiplied, scaled in float64
(float32 would not be bit-exact), and narrowed again. The floor times only those passes, on data that stays in the
cache, and the bare products. It leaves out padding, unfolding and Python's own overhead.
"""

import time
import timeit
from collections.abc import Callable

import numpy as np

from reflite import Model
from reflite.inputs.feed import feed_for
from reflite.runtime.program import Program
from reflite.runtime.site import Site, sites_of

_BLOCK = 1 << 15


def floor_and_time(model: Model) -> tuple[float, float]:
    program, inputs = Program(model), feed_for(model).arrays()
    layers = list(sites_of(program.plan(), "CONV_2D", "DEPTHWISE_CONV_2D", "FULLY_CONNECTED"))
    widening, narrowing = _seconds_for_each_value()
    floor = 0.0
    for site in layers:
        if site.is_hybrid:  # its weights are too large to keep as floats
            floor += widening * site.input(1).size
        else:
            floor += widening * site.input(0).size + narrowing * site.output.size
        floor += _product(site)
    return floor, _best(lambda: program.run(inputs))


def _best(work: Callable[[], object], repeats: int = 15) -> float:
    return min(timeit.repeat(work, timer=time.thread_time, number=1, repeat=repeats))


def _seconds_for_each_value() -> tuple[float, float]:
    stored, floats = np.ones(_BLOCK, np.int8), np.ones(_BLOCK, np.float32)
    wide, whole = np.ones(_BLOCK), np.ones(_BLOCK, np.int32)

    def narrow() -> None:
        wide[...] = floats
        np.add(np.multiply(wide, 0.5, wide), 0.5, wide)
        whole[...] = wide
        stored[...] = whole.clip(0, 100, whole)

    return _best(lambda: np.copyto(floats, stored), 200) / _BLOCK, _best(narrow, 200) / _BLOCK


def _product(site: Site) -> float:
    if site.op == "DEPTHWISE_CONV_2D":  # one multiply-add for each tap and value, along rows that stay in the cache
        taps, row = site.input(1).size // site.output.shape[-1], np.ones(_BLOCK // 8, np.float32)
        stack = np.ones((taps, row.size), np.float32)
        return _best(lambda: np.einsum("tx,tx->x", stack, stack), 50) * site.output.size / row.size
    units = site.output.shape[-1]
    rows, terms = site.output.size // units, site.input(1).size // units
    cached = min(units, max((1 << 18) // terms, 1)) if site.is_hybrid else units
    a, b = np.ones((rows, terms), np.float32), np.ones((terms, cached), np.float32)
    return _best(lambda: a @ b) * units / cached
