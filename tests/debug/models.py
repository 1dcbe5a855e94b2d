"""Small models to step through."""

import numpy as np

from reflite import ModelBuilder, Spec
from tests.support import Q

X = np.array([1, 2, 3], np.float32)


def ladder(length=4, size=3):
    """Node k makes `rung{k}`, which is x + k + 1."""
    b = ModelBuilder()
    value = b.input("x", [size])
    for index in range(length):
        value = b.op("ADD", value, 1.0, name=f"rung{index}")
    return b.build(value)


def loop(turn=lambda g, i, x: g.op("MUL", x, 2.0, name="doubled")):
    """Node 0 negates, node 1 is a WHILE of three turns (subgraphs 1 and 2), and node 2 adds 1."""
    b = ModelBuilder()
    condition, body = b.subgraph("condition"), b.subgraph("body")
    (i, _), (j, y) = ((graph.input("i", [], np.int32), graph.input("carried", [3])) for graph in (condition, body))
    condition.returns(condition.op("LESS", i, 3, dtype=bool))
    turned = turn(body, j, y)
    body.returns(body.op("ADD", j, 1, name="counter"), turned)
    carried = [Spec(np.dtype(np.int32)).like([]), Spec(np.dtype(np.float32)).like([3])]
    start = b.op("NEG", b.input("x", [3]), name="negated")
    _, result = b.ops("WHILE", 0, start, outputs=carried, cond_subgraph_index=1, body_subgraph_index=2)
    return b.build(b.op("ADD", result, 1.0, name="result"))


def lookup():
    """Node 1 fails on an index above 1."""
    b = ModelBuilder()
    index = b.op("ADD", b.input("i", [1], np.int32), 1, name="index")
    return b.build(b.op("NEG", b.op("GATHER", X, index)))


def quantized(activation="NONE", zero_point=0):
    """Doubles its input at the same scale."""
    b = ModelBuilder()
    x = b.input("x", [4], np.int8, Q(0.5))
    doubled = b.op("ADD", x, x, name="doubled", activation=activation, quant=Q(0.5, zero_point))
    return b.build(b.op("DEQUANTIZE", doubled, dtype=np.float32))
