import numpy as np
import pytest
from numpy.testing import assert_array_equal

import reflite
from examples.build import float16_overflow, int64_pad, sound
from reflite import Debugger, ModelBuilder, Spec
from reflite.errors import UsageError
from reflite.kernels.dtypes import RESOURCE
from reflite.runtime.failure import NodeError
from tests.debug.models import X, ladder, lookup, loop, quantized
from tests.diagnose.faults import chain, conv, node

TURN = [(1, 0), (2, 0), (2, 1)]
LOOP_PLACES = [(0, 0), *TURN * 3, (1, 0), (0, 1), (0, 2)]


def place(stop):
    return stop.step.subgraph, stop.step.number


def result_of(debugger):
    debugger.breakpoints.clear()
    assert debugger.resume().kind == "end"
    return debugger.outputs[0]


def accumulator():
    """Adds its input to a variable three times, reading it each time."""
    b = ModelBuilder()
    x, (handle,) = b.input("x", [3]), b.ops("VAR_HANDLE", outputs=[Spec(RESOURCE).like([])], shared_name="sum")
    total = x
    for _ in range(3):
        b.ops("ASSIGN_VARIABLE", handle, total, outputs=[])
        total = b.op("ADD", b.ops("READ_VARIABLE", handle, outputs=[x.spec])[0], x)
    return b.build(total)


def noise():
    b = ModelBuilder()
    return b.build(b.op("NEG", b.op("ADD", b.input("x", [3]), b.op("RANDOM_UNIFORM", [3], dtype=np.float32))))


def test_a_for_loop_sees_every_step():
    debugger = Debugger(loop(), X)
    assert [(step.subgraph, step.number) for step in debugger] == LOOP_PLACES
    assert_array_equal(debugger.outputs[0], 1 - 8 * X)


def test_stepping_over_into_and_out():
    debugger = Debugger(loop(), X)
    assert [place(debugger.next()) for _ in range(2)] == [(0, 0), (0, 1)]
    debugger.restart()
    assert [place(debugger.step()) for _ in range(3)] == LOOP_PLACES[:3]
    assert [frame.plan.number for frame in debugger.frames] == [0, 2]
    assert place(debugger.out()) == (0, 1)
    assert debugger.out().kind == debugger.step().kind == "end"


def test_stepping_into_the_branch_that_is_taken():
    b = ModelBuilder()
    for op in ("NEG", "ABS"):
        branch = b.subgraph(op)
        branch.returns(branch.op(op, branch.input("x", [3])))
    flag, x = b.input("flag", [1], bool), b.input("x", [3])
    model = b.build(*b.ops("IF", flag, x, outputs=[x.spec], then_subgraph_index=1, else_subgraph_index=2))
    assert [step.node.op for step in Debugger(model, [np.array([False]), X])] == ["ABS", "IF"]


@pytest.mark.parametrize("memory", [0, 40, 1 << 20])
@pytest.mark.parametrize("model", [loop, accumulator, noise, lambda: ladder(150)])
def test_going_back_retraces_every_step(model, memory):
    debugger = Debugger(model(), X, memory=memory)

    def seen():
        return place(debugger.stop), [v.tolist() for v in (*debugger.inputs, *debugger.outputs) if v.dtype != RESOURCE]

    history = [seen() for _ in debugger]
    final = debugger.outputs[0]
    for expected in reversed(history):
        debugger.back()
        assert seen() == expected
    assert debugger.back(5).kind == "start"
    assert_array_equal(result_of(debugger), final)


@pytest.mark.parametrize(("memory", "most"), [(10_000, 2), (1 << 30, 63)])
def test_checkpoints_stay_within_their_memory_and_spread_out(memory, most):
    debugger = Debugger(ladder(400, size=1000), memory=memory)
    for _ in debugger:
        assert len(debugger._timeline.checkpoints) - 1 <= most
    positions = [point.position for point in debugger._timeline.checkpoints]
    assert np.diff([*positions, 400]).max() <= 3 * 400 / len(positions)


def test_a_freed_tensor_is_computed_again_without_disturbing_the_run():
    debugger = Debugger(accumulator(), X, memory=0)
    debugger.goto(7)
    assert 3 not in debugger.frames[0].values
    assert_array_equal(debugger[3], 2 * X)
    assert_array_equal(result_of(debugger), 4 * X)


def test_reading_in_a_loop_gives_this_turn_and_sees_the_caller():
    debugger = Debugger(loop(lambda g, i, x: g.op("NEG", g.op("NEG", g.op("MUL", x, 2.0, name="doubled")))), X)
    debugger.break_at(tensor="counter")
    debugger.resume()
    debugger.resume()
    assert [debugger[name].tolist()[0] for name in ("x", "negated", "carried", "doubled")] == [1, -1, -2, -4]
    assert_array_equal(debugger.read(0, subgraph=0), X)


def test_arrays_cannot_be_changed_in_place():
    with pytest.raises(ValueError, match="read-only"):
        Debugger(ladder(), X).step().step.outputs[0][0] = 9


@pytest.mark.parametrize("memory", [0, 1 << 20])
def test_a_change_lasts_until_one_goes_back_past_it(memory):
    debugger = Debugger(ladder(), X, memory=memory)
    debugger.goto(1)
    debugger["rung1"] = 10
    assert_array_equal(result_of(debugger), [12] * 3)
    assert [debugger[f"rung{index}"][0] for index in range(3)] == [2, 10, 11]
    debugger.goto(1)
    assert_array_equal(result_of(debugger), [12] * 3)
    debugger.goto(0)
    assert_array_equal(result_of(debugger), X + 4)


def test_a_change_in_a_loop_is_made_in_that_turn_only():
    debugger = Debugger(loop(), X)
    debugger.goto(0, subgraph=2)
    debugger["doubled"] = 1
    debugger.out()
    debugger.back(2)
    assert_array_equal(result_of(debugger), [5] * 3)


def test_changing_weights_that_were_packed():
    debugger = Debugger(sound())
    before = result_of(debugger)
    debugger.goto(1)
    debugger[6], debugger[7] = 0, 0
    np.testing.assert_allclose(result_of(debugger), 1 / 3, 1e-6)
    debugger.restart()
    assert_array_equal(result_of(debugger), before)


def test_quantized_tensors_raw_and_real():
    debugger = Debugger(quantized(), np.array([1, 2, 3, 4], np.int8))
    debugger.step()
    assert (debugger["doubled"].tolist(), debugger.read("doubled", real=True).tolist()) == ([2, 4, 6, 8], [1, 2, 3, 4])
    with pytest.raises(UsageError, match="real numbers"):
        debugger["doubled"] = 2.5
    debugger.write("doubled", 2.5, real=True)
    assert_array_equal(result_of(debugger), [2.5] * 4)


def test_an_error_stops_with_the_inputs_in_hand_and_can_be_mended():
    debugger = Debugger(lookup(), np.array([6], np.int32))
    assert (debugger.resume().kind, debugger.node, debugger.inputs[1].tolist()) == ("error", 1, [7])
    assert debugger.step().kind == "error"
    debugger["index"] = 1
    assert_array_equal(result_of(debugger), [-2])
    debugger.restart()
    with pytest.raises(NodeError, match="GATHER"):
        list(debugger)
    assert place(debugger.back()) == (0, 0)


def test_an_error_at_the_first_node_of_a_later_turn_can_be_mended():
    debugger = Debugger(loop(lambda g, i, x: g.op("GATHER", np.stack([X, 2 * X]), i)), X)
    debugger.resume()
    assert ([frame.plan.number for frame in debugger.frames], debugger.node, debugger["i"]) == ([0, 2], 0, 2)
    debugger["i"] = 0
    assert debugger.step().kind == "step"
    assert_array_equal(debugger.outputs[0], X)


def test_swapping_a_kernel_goes_back_to_before_it():
    debugger = Debugger(loop(), X)
    debugger.resume()
    assert place(debugger.swap(0, lambda x, factor: x * 3, subgraph=2)) == (1, 0)
    assert_array_equal(result_of(debugger), 1 - 27 * X)
    debugger.swap(0, subgraph=2)
    assert_array_equal(result_of(debugger), 1 - 8 * X)
    debugger.swap(2, lambda *inputs: 1 // 0)
    assert "swapped kernel failed (ZeroDivisionError" in str(debugger.resume().error)


def test_swapping_in_a_kernel_for_an_unknown_op():
    debugger = Debugger(chain([3], node("Mystery", shape=[3]), node("NEG")), X)
    assert debugger.resume().error.is_unknown_op
    debugger.swap(0, np.square)
    assert_array_equal(result_of(debugger), -X * X)


def test_ctrl_c_inside_a_node_loses_nothing():
    interruptions = [KeyboardInterrupt]

    def kernel(x, factor):
        if x[0] == -2 and interruptions:
            raise interruptions.pop()
        return x * factor

    debugger = Debugger(loop(), X)
    debugger.swap(0, kernel, subgraph=2)
    with pytest.raises(KeyboardInterrupt):
        debugger.resume()
    assert_array_equal(result_of(debugger), 1 - 8 * X)


@pytest.mark.parametrize(
    ("where", "stops"),
    [
        ({"node": 1}, [(0, 1)]),
        ({"node": 1, "subgraph": 2}, [(2, 1)] * 3),
        ({"op": "neg"}, [(0, 0)]),
        ({"tensor": "res*"}, [(0, 2)]),
        ({"op": "MUL", "when": lambda step: step.outputs[0].min() < -20}, [(2, 0)]),
        ({"when": "nan"}, []),
    ],
)
def test_breakpoints(where, stops):
    debugger = Debugger(loop(), X)
    debugger.break_at(**where)
    assert [place(debugger.resume()) for _ in stops] == stops
    assert debugger.resume().kind == "end"


def test_nan_stops_where_it_is_made_and_not_where_it_is_passed_on():
    debugger = Debugger(chain([3], node("LOG"), node("NEG"), node("MUL", 0.0), node("NEG")), X - 1)
    debugger.break_at(when="nan")
    assert [debugger.resume().step.number for _ in range(2)] == [0, 2]
    assert debugger.resume().kind == "end"


@pytest.mark.parametrize(
    ("model", "values", "share", "stops"),
    [
        (quantized(), [1, 2, 3, 100], 0.01, True),
        (quantized(), [1, 2, 3, -100], 0.01, True),
        (quantized(), [1, 2, 3, 100], 0.5, False),
        (quantized(), [1, 2, 3, 4], 0, False),
        (quantized("RELU", -128), [-1, -2, -3, 4], 0, False),
    ],
)
def test_saturation(model, values, share, stops):
    debugger = Debugger(model, np.array(values, np.int8))
    debugger.break_at(when="saturation", share=share)
    assert (debugger.resume().kind == "breakpoint") == stops


def test_on_a_replayed_release():
    debugger = Debugger(int64_pad(), runtime="2.11")
    assert (debugger.resume().error.index, debugger.inputs[0].shape) == (2, (1, 9, 30, 47))
    debugger.swap(0)
    assert result_of(debugger).shape == (1, 8, 1536)


def test_on_an_emulated_gpu():
    debugger = Debugger(float16_overflow(), precision="fp16")
    debugger.break_at(when="nan")
    assert debugger.resume().step.node.op == "SQUARE"
    assert_array_equal(result_of(debugger), reflite.run(float16_overflow(), precision="fp16")[0])


def test_a_node_that_the_gpu_fuses_can_be_swapped_and_its_input_changed():
    model = chain([1, 4, 4, 4], conv(4, 4), node("MUL", np.full(4, 2, "f")), node("ADD", np.ones(4, "f")))
    debugger = Debugger(model, precision="fp16")
    debugger.swap(1, lambda x, factors: np.zeros_like(x))
    assert_array_equal(result_of(debugger), 1)
    debugger = Debugger(model, precision="fp16")
    debugger.goto(0)
    with pytest.raises(UsageError, match="Swap node 1"):
        debugger[model.main.nodes[0].outputs[0]] = 3
    debugger.swap(1)
    debugger[model.main.nodes[0].outputs[0]] = 3
    assert_array_equal(result_of(debugger), 7)


def test_side_by_side():
    pairs = Debugger(float16_overflow()).beside(Debugger(float16_overflow(), precision="fp16"))
    assert next(pair.left.number for pair in pairs if pair.gap.error > 0.01) == 1
    with pytest.raises(NodeError, match="RESHAPE"):
        list(Debugger(int64_pad()).beside(Debugger(int64_pad(), runtime="2.11")))
    with pytest.raises(UsageError, match="same nodes"):
        list(Debugger(sound()).beside(Debugger(ladder())))


@pytest.mark.parametrize("hasty", [0, 1])
def test_side_by_side_meet_again_after_loops_of_different_lengths(hasty):
    sides = [Debugger(loop(), X), Debugger(loop(), X)]
    sides[hasty].swap(1, lambda i, one: i + 2, subgraph=2)
    places = [(pair.right.subgraph, pair.right.number) for pair in sides[0].beside(sides[1])]
    assert places == [(0, 0), *TURN * 2, (1, 0), (0, 1), (0, 2)]


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda d: d["negate"], "Did you mean 'negated'"),
        (lambda d: d[99], "no tensor 99"),
        (lambda d: d["result"], "does not exist yet"),
        (lambda d: d["doubled"], "only while subgraph 2 runs"),
        (lambda d: d.write("x", 0), "Go back to before node 0"),
        (lambda d: d.write("negated", [1, 2]), "does not broadcast"),
        (lambda d: d.write("negated", "text"), "do not fit"),
        (lambda d: d.break_at(7), "no node 7"),
        (lambda d: d.break_at(op="CONV_2D"), "no 'CONV_2D' node"),
        (lambda d: d.break_at(tensor="x"), "No node makes"),
        (lambda d: d.break_at(when="never"), "no condition"),
        (lambda d: d.break_at(), "needs a node"),
        (lambda d: d.swap(0, "ABS"), "is a function"),
        (lambda d: d.back(0), "1 or more"),
    ],
)
def test_mistakes_are_named(mistake, message):
    debugger = Debugger(loop(), X)
    debugger.step()
    with pytest.raises(UsageError, match=message):
        mistake(debugger)


def test_jupyter_tables_keep_names_as_text():
    model = chain([3], node("<i>op", shape=[3], name="<b>name"))
    debugger = Debugger(model, X)
    debugger.swap(0, np.abs)
    explanation = reflite.explain(model)
    comparison = reflite.diff(chain([3], node("NEG", name="<b>name")), against="reflite")
    stop = debugger.step()
    for shown in (model, model.main.nodes[0], stop, debugger, explanation, explanation.findings[0], comparison):
        html = shown._repr_html_()
        assert html.startswith("<table>")
        assert "&lt;i&gt;op" in html or "&lt;b&gt;name" in html
        assert "<i>" not in html
        assert "<b>" not in html
    assert "and 940 more" in ladder(1000)._repr_html_()
