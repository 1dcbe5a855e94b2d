"""Graphs near the patterns that a GPU delegate folds, fuses or links.

Each function draws one pass's pattern. At each `vary` it mostly takes the first option, which is the one that the pass
was written for. `near_a_pattern` may then give an inner tensor another reader, or make it an output.
"""

import math
import random
from collections.abc import Callable, Sequence
from typing import TypeVar

import numpy as np

from reflite.kernels.dtypes import FLOAT32, Array
from reflite.model.build import Ref
from reflite.targets.defects.examples import ExampleBuilder, Reproducer

T = TypeVar("T")
_CHANGE = 0.2
"""How often a `vary` leaves the pattern. Most graphs then differ from it in one or two things."""


class Sketch(ExampleBuilder):
    def __init__(self, seed: str) -> None:
        super().__init__()
        self.random = random.Random(seed)
        self._values = np.random.default_rng(self.random.getrandbits(32))

    def pick(self, *options: T) -> T:
        return self.random.choice(options)

    def vary(self, usual: T, *others: T) -> T:
        return self.pick(*others) if self.random.random() < _CHANGE else usual

    def noise(self, *shape: int) -> Array:
        """Of either sign, and away from 0 and 1, where a lost factor or term would not show."""
        return np.asarray(self._values.uniform(0.2, 0.8, shape) * self._values.choice([-1, 2], shape), FLOAT32)

    def shape(self, channels: int | None = None) -> list[int]:
        """An image, or else the same channels at another rank."""
        channels = channels or self.pick(3, 4, 6, 8, 16)
        height, width, batch = self.pick(2, 3, 4), self.pick(2, 4, 5), self.vary(1, 2)
        return self.vary([batch, height, width, channels], [batch, width, channels], [width, channels])

    def x(self, *shape: int) -> Ref:
        """An input, or a tensor that a kernel has made."""
        x = self.fed(self.noise(*shape))
        return self.vary(lambda: x, lambda: self.op("TANH", x))()

    def by_channel(self, x: Ref, channels: int | None = None) -> Array:
        c, rank = channels or x.shape.static[-1], x.spec.rank
        shapes = [], [1], [1, c], [1, 1, c], [1, 1, 1, c], [1] * (rank + (rank < 4)), [*x.shape.static[-2:-1], c]
        return self.noise(*self.pick([c], self.pick(*shapes)))

    def either_way(self, op: str, a: Ref, b: Ref | Array) -> Ref:
        operands = self.vary((a, b), (b, a))
        return self.op(op, *operands, activation=self.vary("NONE", "NONE", "RELU"))

    def reduce(self, op: str, x: Ref, axes: Sequence[int] = (-1,), keep: bool = True) -> Ref:
        return self.op(op, x, [axis % x.spec.rank for axis in axes], keep_dims=keep)

    def layer(self, x: Ref, outputs: int | None = None) -> Ref:
        depth, outputs = x.shape.static[-1], outputs or self.pick(4, 6, 8)
        kind = self.pick("convolution", "convolution", "depthwise", "transposed", "dense")
        if x.spec.rank < 4 or kind == "dense":
            if self.vary(False, True):
                return self.op("BATCH_MATMUL", x, self.noise(depth, outputs))
            weights, keep = self.noise(outputs, depth), self.vary(True, False)
            return self.op("FULLY_CONNECTED", x, weights, self.noise(outputs), keep_num_dims=keep)
        size, stride = self.pick(1, 2), self.vary(1, 2)
        padding = self.pick("SAME", "VALID") if min(x.shape.static[1:3]) > 1 else "SAME"
        window = {"padding": padding, "stride_h": stride, "stride_w": stride}
        if kind == "depthwise":
            times = self.vary(1, 2)
            weights, bias = self.noise(1, 2, 2, depth * times), self.noise(depth * times)
            return self.op("DEPTHWISE_CONV_2D", x, weights, bias, depth_multiplier=times, **window)
        if kind == "transposed":
            batch, height, width, _ = x.shape.static
            shape, weights = [batch, height * stride, width * stride, outputs], self.noise(outputs, 2, 2, depth)
            window["padding"] = "SAME"
            return self.op("TRANSPOSE_CONV", shape, weights, x, self.noise(outputs), dtype=FLOAT32, **window)
        groups = self.pick(1, 1, math.gcd(depth, outputs, 2), math.gcd(depth, outputs))
        return self.op("CONV_2D", x, self.noise(outputs, size, size, depth // groups), self.noise(outputs), **window)

    def pool(self, op: str, x: Ref, height: int, width: int) -> Ref:
        return self.op(op, x, filter_height=height, filter_width=width, stride_h=1, stride_w=1, padding="VALID")


def constant_after_layer(b: Sketch) -> Ref:
    outputs = b.vary(b.pick(4, 6, 8), 1)
    y = b.layer(b.x(*b.shape()), outputs)
    for op in b.pick(["MUL"], ["ADD"], ["MUL", "ADD"], b.pick(["SUB"], ["ADD", "MUL"])):
        y = b.either_way(op, y, b.by_channel(y, 4 if y.shape.static[-1] == 1 else None))
    return y


def constant_before_layer(b: Sketch) -> Ref:
    x = b.x(*b.shape(b.vary(b.pick(4, 6, 8, 16), 1)))
    for op in b.pick(["MUL"], ["ADD"], ["MUL", "ADD"], b.pick(["SUB"], ["ADD", "MUL"])):
        x = b.either_way(op, x, b.by_channel(x, b.pick(3, 8) if x.shape.static[-1] == 1 else None))
    if b.vary(False, False, True):  # a dense layer that flattens its input
        return b.op("FULLY_CONNECTED", x, b.noise(4, math.prod(x.shape.static[1:])), b.noise(4))
    return b.layer(x)


def padding_before_window(b: Sketch) -> Ref:
    x = b.x(b.vary(1, 2), 4, 4, b.pick(3, 4))
    x = b.op("RELU", x) if b.vary(False, True) else x
    margins = [[0, 0], [b.pick(0, 1), 1], [b.pick(0, 1), 1], [0, b.vary(0, 4)]]
    value = b.pick(None, None, -np.inf, b.pick(0.0, 1.5, -2e4))
    x = b.op("PAD", x, margins) if value is None else b.op("PADV2", x, margins, np.float32(value))
    x = b.op("TRANSPOSE", x, [0, 2, 1, 3]) if b.vary(False, True) else x
    if value not in (None, 0.0, 1.5) or b.pick(True, False):
        return b.pool("MAX_POOL_2D" if value == -np.inf else b.pick("MAX_POOL_2D", "AVERAGE_POOL_2D"), x, 3, 3)
    return b.layer(x)


def padding_before_sum(b: Sketch) -> Ref:
    shape = [1, 3, 2, b.vary(4, 3)]
    margins, value = [[0, 0], [0, 0], [0, 0], [b.vary(0, 4), b.pick(4, 2)]], b.vary(None, 1.5)
    x = b.x(*shape)
    x = b.op("PAD", x, margins) if value is None else b.op("PADV2", x, margins, np.float32(value))
    whole = list(x.shape.static)
    other = b.x(*b.vary(whole, [*whole[:3], 1], [1, 1, 1, whole[3]]))
    return b.op(b.vary("ADD", "MUL"), *b.pick(list, reversed)([x, other]))


def sum_before_reduction(b: Sketch) -> Ref:
    shape = b.shape()
    other = b.vary(shape, [*shape[:-1], 1], [1] * (len(shape) - 1) + shape[-1:])
    y = b.either_way(b.vary("ADD", "SUB", "MUL"), b.x(*shape), b.x(*other))
    if len(shape) == 4 and b.vary(False, True):
        return b.pool(b.vary("AVERAGE_POOL_2D", "MAX_POOL_2D"), y, *b.vary(shape[1:3], [2, 2]))
    axes = b.pick([-1], [-2], range(1, max(len(shape) - 1, 2)))
    return b.reduce(b.pick("MEAN", "MEAN", "SUM", "REDUCE_MAX", "REDUCE_MIN"), y, axes, b.pick(True, False))


def normalization(b: Sketch) -> Ref:
    shape = b.shape(b.pick(6, 8, 16))
    x, axes = b.x(*shape), b.vary([-1], [-1], [-2])
    x = b.op("ADD", x, b.x(*shape)) if b.vary(False, True) else x

    def same() -> Ref:
        return b.vary(lambda: x, lambda: x, lambda: b.x(*shape))()

    def squared(y: Ref) -> Ref:
        return b.op("SQUARE", y) if b.pick(True, False) else b.op("MUL", y, y)

    def inverse_root(variance: Ref) -> Ref:
        epsilon = np.full(b.vary([1], [], [1] * len(shape)), 0.01, FLOAT32)
        return b.op("RSQRT", b.op("ADD", *b.vary((variance, epsilon), (epsilon, variance))))

    form = b.pick("centred", "centred", "difference", "moments", "keras", "rms")
    if form == "rms":
        y = b.either_way("MUL", same(), inverse_root(b.reduce("MEAN", squared(x), axes)))
    elif form == "keras":
        mean = b.reduce("MEAN", x, axes)
        scale = inverse_root(b.reduce("MEAN", b.op("SQUARED_DIFFERENCE", same(), mean), axes))
        scale = b.op("MUL", scale, b.noise(shape[-1]))
        return b.op("ADD", b.op("MUL", same(), scale), b.op("SUB", b.noise(shape[-1]), b.op("MUL", mean, scale)))
    else:
        mean = b.reduce("MEAN", x, axes)
        centred = b.op("SUB", *b.vary((same(), mean), (x, mean), (mean, x)))
        if form == "centred":
            variance = b.reduce(b.vary("MEAN", "MEAN", "SUM"), squared(centred), axes)
        elif form == "difference":
            variance = b.reduce("MEAN", b.op("SQUARED_DIFFERENCE", same(), mean), axes)
        else:
            variance = b.op("SUB", b.reduce("MEAN", squared(x), axes), squared(mean))
        scale = inverse_root(variance)
        scale = b.op("MUL", scale, b.noise(shape[-1])) if form == "moments" else scale
        y = b.either_way("MUL", centred, scale)
    return b.op("ADD", b.op("MUL", y, b.noise(shape[-1])), b.noise(shape[-1])) if b.pick(True, False) else y


def correlation(b: Sketch) -> Ref:
    channels, reduction = b.pick(3, 4, 8), b.pick("MEAN", "SUM")
    size, whole = [1, b.pick(1, 3), 3, channels], [1, 5, 5, channels + b.vary(0, 4)]
    first, second, branches = b.x(*size), b.x(*whole), []

    def window(image: Ref) -> Ref:
        return b.op("SLICE", image, [0, b.pick(0, 1, 2), b.pick(0, 1, 2), b.pick(0, whole[3] - channels)], size)

    for _ in range(b.pick(2, 3)):
        factor = b.vary(lambda: first, lambda: window(second), lambda: b.x(*size))()
        image = b.vary(lambda: second, lambda: second, lambda: b.x(*whole))()
        product = b.op("MUL", *b.pick(list, reversed)([factor, window(image)]))
        branches.append(b.reduce(b.vary(reduction, reduction, "MEAN", "SUM"), product))
    return b.op("CONCATENATION", *branches, axis=b.vary(3, 3, 2))


def linked_chain(b: Sketch) -> Ref:
    x = b.x(*b.shape())
    made = [b.pick(b.layer, b.layer, lambda x: x, lambda x: b.op("SOFTMAX", x, beta=1.0))(x)]
    steps: list[Callable[[Ref], Ref]] = [
        lambda y: b.op("PRELU", y, b.noise(y.shape.static[-1])),
        lambda y: b.op("LEAKY_RELU", y, alpha=0.3),
        lambda y: b.op(b.pick("RELU", "RELU6", "TANH", "LOGISTIC", "HARD_SWISH", "ABS", "NEG", "GELU"), y),
        lambda y: b.op(b.pick("MUL", "ADD", "SUB", "MAXIMUM"), y, b.noise(y.shape.static[-1])),
        lambda y: b.op(b.pick("MUL", "ADD", "SUB", "MINIMUM"), *b.pick(list, reversed)([y, b.pick(*made[:-1], y)])),
        lambda y: b.op(b.pick("MUL", "ADD", "SUB"), *b.pick(list, reversed)([y, b.x(*y.shape.static)])),
    ]
    for usual in b.pick(steps[:2], steps[2:4], steps[3:]):
        made.append(b.vary(usual, *steps)(made[-1]))
        if b.vary(False, True):
            made.append(b.pick(*steps)(made[-1]))
    return made[-1]


def broadcast_before_cast(b: Sketch) -> Ref:
    shape = b.shape()
    column, row = [*shape[:-1], 1], [1] * (len(shape) - 1) + shape[-1:]
    y = b.op(b.pick("SUB", "MUL", "ADD", "MAXIMUM"), b.x(*b.vary(column, shape)), b.x(*b.vary(row, shape)))
    flags = b.op(b.pick("LESS", "GREATER_EQUAL"), y, np.float32(0.1))
    return b.pick(lambda: flags, lambda: b.op("CAST", flags, dtype=FLOAT32))()


def mask_from_integers(b: Sketch) -> Ref:
    shape = b.shape()
    flags = b.noise(*b.vary([*shape[:-1], 1], shape)) > 0
    mask = b.op("CAST", b.fed(flags, b.vary(np.int32, np.bool_)), dtype=FLOAT32)
    y = b.either_way(b.vary("MUL", "ADD", "SUB"), b.x(*shape), mask)
    return b.reduce("SUM", y, [-2], b.pick(True, False))


def attention(b: Sketch) -> Ref:
    stack, tokens, depth = b.vary([1, b.pick(1, 2)], [2], [1], [2, 2]), b.pick(3, 4, 8), b.pick(4, 6)
    queries, keys, values = (b.x(*stack, tokens, depth) for _ in range(3))
    scores = b.op("MUL", b.op("BATCH_MATMUL", queries, keys, adj_y=True), np.float32(0.4))
    mask = np.triu(np.full((tokens, tokens), b.pick(-1e4, -1e9, np.finfo(FLOAT32).min, -np.inf), FLOAT32), 1)
    mask = mask.reshape(*b.vary([1] * len(stack), []), tokens, tokens)
    scores = b.op("ADD", scores, b.vary(lambda: mask, lambda: b.noise(tokens))())
    return b.op("BATCH_MATMUL", b.op("SOFTMAX", scores, beta=1.0), values)


def layers_joined(b: Sketch) -> Ref:
    """The selectors for two dense layers and their sum, and for a depthwise layer with thin ones after it."""
    if b.pick(True, False):
        rows = b.vary(1, 3)
        parts = (b.op("FULLY_CONNECTED", b.x(rows, depth), b.noise(8, depth), b.noise(8)) for depth in (8, 6))
        return b.either_way("ADD", *parts)
    x = b.x(1, 4, 4, b.pick(4, 8))
    y = b.op("DEPTHWISE_CONV_2D", x, b.noise(1, 3, 3, x.shape.static[3]), b.noise(x.shape.static[3]), padding="SAME")
    y = b.op("RELU", y) if b.pick(True, False) else y
    y = b.op("CONV_2D", y, b.noise(x.shape.static[3], 1, 1, x.shape.static[3]), b.noise(x.shape.static[3]))
    return b.either_way("ADD", y, x) if b.pick(True, False) else y


def idle_node(b: Sketch) -> Ref:
    x = b.layer(b.x(*b.shape()))
    shape = list(x.shape.static)
    zeros = np.zeros([*shape[:-2], 1, shape[-1]], FLOAT32)
    y = b.pick(
        lambda: b.op("RESHAPE", x, b.vary(shape, [shape[0], -1, shape[-1]])),
        lambda: b.op("SLICE", x, [0] * len(shape), shape),
        lambda: b.op("CONCATENATION", *b.pick(list, reversed)([x, zeros]), axis=len(shape) - 2),
    )()
    return b.either_way(b.pick("MUL", "ADD"), y, b.by_channel(y))


PATTERNS = (
    constant_after_layer,
    constant_before_layer,
    padding_before_window,
    padding_before_sum,
    sum_before_reduction,
    normalization,
    correlation,
    linked_chain,
    broadcast_before_cast,
    mask_from_integers,
    attention,
    layers_joined,
    idle_node,
)


def near_a_pattern(pattern: Callable[[Sketch], Ref], seed: str) -> Reproducer:
    b = Sketch(seed)
    outputs = [pattern(b)]
    made = [b.ref(node.outputs[0]) for node in b.nodes[:-1]]
    inner = [y for y in made if y.spec.dtype == FLOAT32 and any(y.index in node.inputs for node in b.nodes)]
    if inner and b.vary(False, True):
        outputs.append(b.pick(*inner))
    if inner and b.vary(False, True):
        outputs.append(b.op("NEG", b.pick(*inner)))
    return Reproducer(b.build(*outputs), b.values)
