"""Kernels of the classic delegate that a mask breaks. In float16, every mask beyond 65504 is infinite."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from reflite.gpu_emulator import delegates as d
from reflite.gpu_emulator.shaders.half import OVERFLOWS_AT
from reflite.gpu_emulator.shaders.replay import Call
from reflite.gpu_emulator.shaders.sums import SLICE
from reflite.gpu_emulator.view import NodeView, Operand
from reflite.kernels.dtypes import Array
from reflite.rewrites import unfusing
from reflite.rewrites.constants import constants_of
from reflite.targets.defects.defect import Occurrence
from reflite.targets.defects.gpu.declare import noise, wrong_node
from reflite.targets.defects.where import Delegates

_TOO_LOW = 1.4e9
"""From here on, float32 rounds n ln 2 so coarsely that exp(x - n ln 2) can overflow."""
_FEW_ROWS = 256
_PASS_A_MASK_ON = (
    *d.SELECTS,
    *d.ops(
        "ADD SUB MUL MINIMUM BROADCAST_TO CONCATENATION EXPAND_DIMS PADV2 RESHAPE SLICE STRIDED_SLICE TILE TRANSPOSE"
    ),
)


def _mask_before(node: NodeView, size: float) -> Operand | None:
    """A constant of at least this size that reaches the node's input. One that was never folded counts by its value."""
    constants, pending, seen = constants_of(node.graph.plan), [node.input(0)], set()
    while pending:
        if not (maker := node.graph.producer(pending.pop())) or maker.op not in _PASS_A_MASK_ON or maker.index in seen:
            continue
        seen.add(maker.index)
        for operand in (each for each in maker.inputs if each.is_float and each.size):
            if not operand.constant and not constants.has_all([operand.index]):
                pending.append(operand)
                continue
            values = operand.spec.value if operand.constant else constants.value(operand.index)
            if float(-values.min() if maker.op == "MINIMUM" else np.abs(values).max()) >= size:
                return operand
    return None


def _masked(node: NodeView, size: float, text: str, shows: Callable[..., object]) -> Occurrence:
    """With a mask in the file it is a fault. Without one, only the inputs can tell."""
    if mask := _mask_before(node, size):
        return Occurrence(node.index, f"{text}, and the mask {mask} reaches it")
    return Occurrence(node.index, text, when=shows)


def _in_each_precision(
    code: str, *ops: str, affects: Callable[..., Any], size: float, device: str | None = None, **more: Any
) -> None:
    """`size` is the least that does harm in float32."""
    says = more.pop("says")
    for precisions, least, words in ((["fp32"], size, "in float32"), (["fp16", "mixed"], OVERFLOWS_AT, "in float16")):
        on = Delegates("gpu", backend="opencl", device=device, precisions=precisions)
        wrong_node(code, *ops, on=on, evidence="read", says=f"{words}, {says}", **more)(partial(affects, size=least))


def _without_a_maximum(call: Call, x: Array) -> Array:
    return np.where((x <= -_TOO_LOW).any(-1, keepdims=True), np.float32(np.nan), call.compute(x))


def _masked_softmax(node: NodeView, size: float) -> Occurrence | None:
    _, height, width, channels = node.input(0).bhwc
    if height * width <= min(_FEW_ROWS, channels) or not node.input(0).is_float:
        return None
    text = "Adreno's kernel subtracts no maximum, so one masked logit makes its row NaN"
    return _masked(node, size, text, lambda x: np.any(x <= -size))


_in_each_precision(
    "masked-softmax",
    "SOFTMAX",
    affects=_masked_softmax,
    size=_TOO_LOW,
    device="adreno",
    says="on Adreno, with more rows than channels or than 256, a logit of -inf or below -1.4e9 makes its row NaN",
    safe="A mask of -1e4 is safe.",
    workaround=unfusing.with_bounded_logits,
    replay=_without_a_maximum,
    example=lambda b: b.one("SOFTMAX", b.op("ADD", b.ramp(1, 2, 4, 4), [0.0, 0.0, 0.0, -np.inf]), beta=1.0),
)


def _with_groups_spoiled(call: Call, x: Array, axes: Array) -> Array:
    """A driver's max may also pass over the group, which is wrong as soon as that holds the winner."""
    spoiled = np.isinf(x[..., ::SLICE]).any(tuple({axis % x.ndim for axis in axes.ravel().tolist()}))
    result = np.asarray(call.compute(x, axes))
    return np.where(spoiled.reshape(result.shape), np.float32(np.nan), result)


def _beside_infinity(node: NodeView, size: float) -> Occurrence | None:
    x = node.input(0)
    if x.bhwc[3] == 1 or not x.is_float or x.rank - 1 not in {axis % x.rank for axis in node.input(1).ints()}:
        return None
    text = "the kernel adds 0 times the first of each four channels to all four, which is NaN for an infinity"
    return _masked(node, size, text, lambda values, axes: np.any(np.abs(values[..., ::SLICE]) >= size))


_in_each_precision(
    "beside-infinity",
    "REDUCE_MAX",
    "REDUCE_MIN",
    affects=_beside_infinity,
    size=np.inf,
    says="over the channels, an infinity in channel 0, 4, 8... makes its group of four NaN",
    safe="Reduce along another axis, or mask with -1e4.",
    workaround=unfusing.reduced_as_columns,
    replay=_with_groups_spoiled,
    example=lambda b: b.one(
        "REDUCE_MAX", b.op("ADD", b.fed(noise(1, 8)), [0.0, 0.0, 0.0, 0.0, -np.inf, 3.0, 0.0, 0.0]), [1]
    ),
)
