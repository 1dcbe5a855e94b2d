import numpy as np
import pytest

import reflite
from examples.build import sound
from reflite import ModelBuilder, Prepared, Spec
from reflite.errors import LimitError, ModelFileError
from reflite.kernels.contract import OPS, Op
from reflite.kernels.packing import packed
from reflite.runtime.failure import NodeError
from reflite.runtime.program import Program
from tests.support import draw


def counting_loop(limit):
    b = ModelBuilder()
    cond, body = b.subgraph("cond"), b.subgraph("body")
    cond.returns(cond.op("LESS", cond.input("i", [], np.int32), limit))
    body.returns(body.op("ADD", body.input("i", [], np.int32), 1))
    start = b.input("start", [], np.int32)
    return b.build(b.op("WHILE", start, shape=[], cond_subgraph_index=cond.index, body_subgraph_index=body.index))


def test_shape_arithmetic_is_folded_even_when_partly_unknown():
    b = ModelBuilder()
    x = b.input("x", [None, 6, 4])
    shape = b.op("SHAPE", x, dtype=np.int32, out_type=np.int32)
    batch, width = (b.op("STRIDED_SLICE", shape, [i], [i + 1], [1], shrink_axis_mask=1) for i in (0, 2))
    y = b.op("FILL", b.op("PACK", batch, b.op("MUL", width, 3), values_count=2), 1.0, dtype=np.float32)
    model = b.build(y)
    assert reflite.shapes(model).tensors[y.index].inferred == (None, 12)
    assert reflite.shapes(model, shapes={"x": [5, 6, 2]}).tensors[y.index].inferred == (5, 6)


def test_stored_shapes_are_not_believed():
    b = ModelBuilder()
    table = reflite.shapes(b.build(b.op("ABS", b.input("x", [2, 3]), shape=[9])))
    assert (table.tensors[1].declared, table.tensors[1].inferred, table.is_sound) == ((9,), (2, 3), False)


def test_an_error_names_the_node_both_shapes_and_their_origins():
    b = ModelBuilder()
    x = b.input("x", [2, 3])
    (error,) = reflite.shapes(b.build(b.op("ADD", b.op("TRANSPOSE", x, [1, 0]), x, shape=[2, 3]))).errors
    for part in ("1 (ADD)", "float32 3x2, tensor 2, from node 0 (TRANSPOSE)", "float32 2x3, tensor 0, input 0"):
        assert part in error


def test_inference_carries_on_past_an_unknown_op():
    b = ModelBuilder()
    model = b.build(b.op("TRANSPOSE", b.op("Mystery", b.input("x", [2]), shape=[4, 5]), [1, 0]))
    table = reflite.shapes(model)
    assert (table.tensors[1].assumed, table.tensors[3].inferred, table.is_sound) == (True, (5, 4), True)
    assert "Mystery" in table.notes[0]
    with pytest.raises(NodeError, match="unresolved custom op: Mystery"):
        reflite.run(model)


def test_tensors_are_freed_after_their_last_use():
    program = Program(sound())
    frame = program.start([draw([1, 8, 8, 3])])
    assert [len(frame.values) for _ in program.steps(frame)] == [2, 2, 2, 2]
    assert list(frame.values) == list(sound().main.outputs)


def test_steps_of_a_subgraph_come_before_their_caller():
    program = Program(counting_loop(1))
    steps = program.steps(program.start([np.array(0, np.int32)]))
    assert [(step.node.op, len(step.callers)) for step in steps] == [("LESS", 1), ("ADD", 1), ("LESS", 1), ("WHILE", 0)]


def test_an_edited_tensor_reaches_the_shapes_that_hang_on_it():
    b = ModelBuilder()
    size = b.op("ADD", [1], [1])
    program = Program(b.build(b.op("FILL", size, 7.0, dtype=np.float32)))
    frame = program.start([])
    next(program.steps(frame))
    frame.assign(size.index, np.array([3], np.int32))
    assert program.finish(frame)[0].tolist() == [7, 7, 7]


def test_users_register_their_own_ops(monkeypatch):
    monkeypatch.setitem(OPS, "Scale", None)

    @reflite.op("Scale")
    def scale(x: Spec, *, attributes) -> Prepared:
        return Prepared([x.like(x.shape)], lambda array: array * np.float32(attributes["by"]))

    b = ModelBuilder()
    model = b.build(b.op("Scale", b.input("x", [2]), custom_options={"by": 3}))
    assert reflite.run(model, np.array([1, 2], np.float32))[0].tolist() == [3, 6]


def test_a_kernel_is_held_to_its_promise():
    liar = Op("SOFTMAX", lambda x: Prepared([x], lambda array: array[0]))
    with pytest.raises(NodeError, match="promised float32 1x3 and made float32 3"):
        Program(sound(), {**OPS, "SOFTMAX": liar}).run([draw([1, 8, 8, 3])])


def test_weights_are_packed_once_within_the_budget():
    calls, weights = [], np.ones(1000)
    pack = packed(lambda array: calls.append(1) or array * 2)
    assert pack(weights) is pack(weights)
    with reflite.limited(packed_bytes=0):
        assert pack(other := weights.copy()) is not pack(other)
    assert len(calls) == 3


def test_limits_name_themselves():
    with reflite.limited(iterations=5), pytest.raises(LimitError, match="--limit iterations"):
        reflite.run(counting_loop(9), np.array(0))
    with reflite.limited(tensor_bytes=1000), pytest.raises(LimitError, match=r"Node 0 \(CONV_2D\) needs 1,024 bytes"):
        reflite.run(sound())
    with reflite.limited(nesting=0), pytest.raises(LimitError, match="--limit nesting"):
        Program(counting_loop(1))


def test_recursion_is_refused():
    b = ModelBuilder()
    model = b.build(b.op("WHILE", b.input("x", [1]), shape=[1], cond_subgraph_index=0, body_subgraph_index=0))
    with pytest.raises(ModelFileError, match="recursively"):
        Program(model)
