"""LSTM, RNN and SVDF against the official kernels, over several calls so that their state counts."""

from dataclasses import replace
from itertools import count

import numpy as np
import pytest
from ai_edge_litert.interpreter import Interpreter

import reflite
from reflite.kernels import dtypes as t
from reflite.kernels.spec import Spec
from reflite.model.build import ModelBuilder
from reflite.model.format.write import to_bytes
from reflite.runtime.failure import NodeError
from tests.kernels.structural import assert_agree
from tests.support import RESOLVERS, Q, assert_same, draw, run_official, run_ours

BATCH, TIME, DEPTH, CELLS = 3, 4, 10, 12
FLOAT_FORMS = ["float", "symmetric", "asymmetric", "uint8"]
FEATURES = ["", "cifg", "peephole", "projection", "norm", "cifg peephole projection norm clip", "peephole norm clip"]


def assert_steps_agree(model, inputs, time_axis):
    """Each step starts from the official state."""
    content = to_bytes(model)
    official = Interpreter(model_content=content, experimental_op_resolver_type=RESOLVERS["reference"])
    sides = reflite.Interpreter(model_content=content), official
    states = [index for index, tensor in enumerate(model.main.tensors) if tensor.is_variable]
    steps = [[x.take([time], time_axis) if x.ndim == 3 else x for x in inputs] for time in range(TIME)]
    for side in sides:
        for index, x in zip(model.main.inputs, steps[0], strict=True):
            side.resize_tensor_input(index, x.shape)
        side.allocate_tensors()
    for step in steps:
        given = [*zip(model.main.inputs, step, strict=True), *((index, official.get_tensor(index)) for index in states)]
        for side in sides:
            for index, x in given:
                side.set_tensor(index, x)
            side.invoke()
        for index in model.main.outputs:
            assert_same(*(side.get_tensor(index) for side in sides))


class Layers(ModelBuilder):
    """Makes seeded operands in one of the forms: float, the three dynamic-range ones, 8x8_16 and 8x8_8."""

    def __init__(self, form, seed=0):
        super().__init__()
        self.form, self.integer, self.seeds, self.values = form, "x" in form, count(1000 * seed), []
        self.options = {"asymmetric_quantize_inputs": form == "asymmetric"}

    def drawn(self, shape, dtype, scale, low=None, high=None):
        seed = next(self.seeds)
        return self.constant(draw(shape, dtype, low, high, seed), quant=Q(scale * (1 + seed % 7 / 9)))

    def fed(self, *shape):
        self.values.append(draw(shape, np.int8 if self.integer else np.float32, seed=next(self.seeds)))
        return self.input("x", shape, self.values[-1].dtype, Q(0.011, -7) if self.integer else None)

    def floats(self, *shape):
        return draw(shape, low=-0.6, high=0.6, seed=next(self.seeds))

    def weights(self, *shape):
        if self.form == "float":
            return self.floats(*shape)
        return self.drawn(shape, np.uint8 if self.form == "uint8" else np.int8, 0.003)

    def bias(self, size):
        return self.drawn([size], np.int32, 1e-5, -9000, 9000) if self.integer else self.floats(size)

    def factors(self):
        return self.drawn([CELLS], np.int16, 2e-5) if self.integer else self.floats(CELLS)

    def lstm(self, features, batch=BATCH):
        """The 17 weights, the 2 states and the 4 layer norm coefficients."""
        size = 8 if "projection" in features else CELLS

        def gates(make, count=4, wanted=True):
            return [make() if wanted and (i or "cifg" not in features) else None for i in range(count)]

        weights = gates(lambda: self.weights(CELLS, DEPTH))
        weights += gates(lambda: self.floats(CELLS) if "diagonal" in features else self.weights(CELLS, size))
        weights += gates(self.factors if self.integer else lambda: self.weights(CELLS), 3, "peephole" in features)
        weights += gates(lambda: self.bias(CELLS))
        weights += [self.weights(size, CELLS), self.bias(size)] if "projection" in features else [None, None]
        states = [self.variable([batch, size]), self.variable([batch, CELLS])]
        if self.integer:
            cell = Q(2.0 ** (-15 if self.form == "8x8_8" else -13 if "clip" in features else -11))
            states = [self.variable([batch, size], np.int8, Q(0.008, 5)), self.variable([batch, CELLS], np.int16, cell)]
        self.options |= {"activation": "TANH"} | ({"cell_clip": 0.7, "proj_clip": 0.4} if "clip" in features else {})
        return weights, states, gates(self.factors, wanted="norm" in features)

    def intermediates(self):
        if self.form == "8x8_8":
            return [Spec(t.INT8, quant=Q(0.02 + i / 999, i - 5) if i % 3 else Q(2e-4 + i * 1e-5)) for i in range(12)]
        gates = [Spec(t.INT16, quant=Q(2e-4 + i * 1e-5)) for i in range(4)]
        return [*gates, Spec(t.INT8, quant=Q(0.007, 4))] if self.integer else []

    def sequence(self, time_major, depth=DEPTH, batch=BATCH):
        return self.fed(TIME, batch, depth) if time_major else self.fed(batch, TIME, depth)

    def finished(self, op, *operands, outputs=1, **options):
        out = Spec(t.INT8, quant=Q(0.008, 5)) if self.integer else Spec(t.FLOAT32)
        return self.build(*self.ops(op, *operands, outputs=[out] * outputs, **self.options | options)), self.values

    def check(self, *node, **options):
        model, inputs = self.finished(*node, **options)
        if self.form not in FLOAT_FORMS[1:]:
            assert_agree(model, inputs, calls=3)
            return
        # A last-bit difference in the state can move one of its int8 steps. So only single steps can be held tightly.
        for got, want in zip(run_ours(model, inputs, 3), run_official(model, inputs, calls=3), strict=True):
            assert_same(got, want, 1e-2)
        assert_steps_agree(model, inputs, 0 if options.get("time_major") else 1)


@pytest.mark.parametrize("features", FEATURES)
@pytest.mark.parametrize("form", [*FLOAT_FORMS, "8x8_16"])
@pytest.mark.parametrize("time_major", [None, True, False], ids=["one step", "time major", "batch major"])
def test_lstm(form, features, time_major):
    b = Layers(form)
    weights, states, norms = b.lstm(features)
    if time_major is None:
        b.check("LSTM", b.fed(BATCH, DEPTH), *weights, *states, *norms, intermediates=b.intermediates())
    else:
        operands = b.sequence(time_major), *weights, *states, *(norms if "norm" in features else [])
        b.check("UNIDIRECTIONAL_SEQUENCE_LSTM", *operands, time_major=time_major, intermediates=b.intermediates())


@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize("features", ["cifg projection norm", "cifg projection norm clip"])
def test_lstm_with_8_bit_gates(features, seed):
    b = Layers("8x8_8", seed)
    weights, states, norms = b.lstm(features)
    b.check("LSTM", b.fed(BATCH, DEPTH), *weights, *states, *norms, intermediates=b.intermediates())


@pytest.mark.parametrize("form", ["float", "symmetric"])
def test_lstm_with_diagonal_recurrent_weights(form):
    b = Layers(form)
    weights, states, _ = b.lstm("diagonal")
    b.check("UNIDIRECTIONAL_SEQUENCE_LSTM", b.sequence(True), *weights, *states, time_major=True, activation="RELU6")


@pytest.mark.parametrize("form", FLOAT_FORMS[:3])
@pytest.mark.parametrize("aux", ["none", "stacked", "backward input"])
@pytest.mark.parametrize(("time_major", "merge"), [(True, True), (False, False), (False, True)])
def test_bidirectional_lstm(form, aux, time_major, merge):
    # With merged outputs and batch-major input, the official kernel overruns its state from the second batch on.
    b, batch = Layers(form), 1 if merge and not time_major else BATCH
    (ahead, states, _), (behind, back_states, _) = b.lstm("peephole projection", batch), b.lstm("projection", batch)
    x, second = b.sequence(time_major, batch=batch), None if aux == "none" else b.sequence(time_major, batch=batch)
    extra = [b.weights(CELLS, DEPTH) if aux == "stacked" else None for _ in range(8)]
    operands = x, *ahead, *behind, *states, *back_states, second, *extra
    b.check("BIDIRECTIONAL_SEQUENCE_LSTM", *operands, time_major=time_major, merge_outputs=merge, outputs=2 - merge)


@pytest.mark.parametrize("quantized", [False, True])
def test_basic_lstm(quantized):
    b = Layers("float")
    small, sums, cell = (t.UINT8, t.INT32, t.INT16) if quantized else [t.FLOAT32] * 3
    quants = [Q(1 / 128, 128), Q(0.01, 120), Q(0.01 / 128), Q(2**-11)] if quantized else [None] * 4
    x = b.input("x", [40, DEPTH], small, quants[0])
    weights = b.constant(draw([4 * CELLS, DEPTH + CELLS], small), quant=quants[1])
    states = b.variable([40, CELLS], small, quants[0]), b.variable([40, CELLS], cell, quants[3])
    operands = x, states[0], weights, b.constant(draw([4 * CELLS], sums), quant=quants[2]), states[1]
    results = [Spec(small, quant=quants[0]), Spec(cell, quant=quants[3])] * 2
    model = b.build(*b.ops("LSTM", *operands, outputs=results, kernel_type="BASIC", activation="TANH"))
    assert_agree(model, [draw([40, DEPTH], small)], calls=4)


def rnn_operands(b, units=CELLS):
    return b.weights(units, DEPTH), b.weights(units, units), b.bias(units), b.variable([BATCH, units])


@pytest.mark.parametrize("form", FLOAT_FORMS)
@pytest.mark.parametrize("activation", ["NONE", "RELU", "RELU_N1_TO_1", "TANH", "SIGN_BIT"])
def test_rnn(form, activation):
    b = Layers(form)
    b.check("RNN", b.fed(BATCH, DEPTH), *rnn_operands(b), activation=activation)


@pytest.mark.parametrize("form", FLOAT_FORMS)
@pytest.mark.parametrize("time_major", [True, False])
def test_sequence_rnn(form, time_major):
    b = Layers(form)
    b.check(
        "UNIDIRECTIONAL_SEQUENCE_RNN",
        b.sequence(time_major),
        *rnn_operands(b),
        time_major=time_major,
        activation="TANH",
    )


# Left out are two faults of the official kernel. With dynamic-range weights and time-major input, it runs the whole
# sequence once for each time step. With batch-major input, its backward layer ignores the second input.
@pytest.mark.parametrize(
    ("form", "time_major", "aux"),
    [
        *(("float", True, aux) for aux in ("none", "stacked", "backward input")),
        *((form, False, aux) for form in FLOAT_FORMS[:3] for aux in ("none", "stacked")),
    ],
)
@pytest.mark.parametrize("merge", [True, False])
def test_bidirectional_rnn(form, time_major, aux, merge):
    b = Layers(form)
    x, second = b.sequence(time_major), None if aux == "none" else b.sequence(time_major)
    extra = [b.weights(units, DEPTH) if aux == "stacked" else None for units in (CELLS, 5)]
    options = {"time_major": time_major, "merge_outputs": merge, "outputs": 2 - merge, "activation": "TANH"}
    b.check("BIDIRECTIONAL_SEQUENCE_RNN", x, *rnn_operands(b), *rnn_operands(b, 5), second, *extra, **options)


@pytest.mark.parametrize("form", [*FLOAT_FORMS, "8x8_16"])
@pytest.mark.parametrize(("rank", "biased"), [(1, False), (3, True)])
def test_svdf(form, rank, biased):
    b = Layers(form)
    times = b.drawn([CELLS, 2], np.int16, 1e-5) if b.integer else b.weights(CELLS, 2)
    state = b.variable([BATCH, CELLS * 2], *([np.int16, Q(2e-4)] if b.integer else []))
    bias = b.bias(CELLS // rank) if biased else None
    b.check("SVDF", b.fed(BATCH, DEPTH), b.weights(CELLS, DEPTH), times, bias, state, rank=rank, activation="RELU")


@pytest.mark.parametrize(
    ("position", "operand", "words"),
    [
        (5, None, "needs recurrent weights for the gates input, forget, cell, output"),
        (10, np.zeros(CELLS, np.float32), "needs peepholes"),
        (2, np.zeros((CELLS, 9), np.float32), "input weights of the forget gate .* 9 != 10"),
        (17, np.zeros(CELLS, np.float32), "projection bias but no projection"),
        (18, np.zeros((BATCH, CELLS), np.float32), "not marked as a variable"),
    ],
)
def test_lstm_refusal(position, operand, words):
    b = Layers("float")
    weights, states, _ = b.lstm("")
    operands = [b.fed(BATCH, DEPTH), *weights, *states]
    operands[position] = operand
    with pytest.raises(NodeError, match=words):
        run_ours(b.build(b.op("LSTM", *operands, shape=[])), b.values)


def test_a_state_that_is_dequantized_from_a_constant_is_not_reset_by_each_call():
    b = Layers("float")
    b.op("DEQUANTIZE", b.floats(BATCH, CELLS).astype(np.float16), dtype=np.float32)
    state = b.variable([BATCH, CELLS])
    operands = b.fed(BATCH, DEPTH), b.weights(CELLS, DEPTH), b.weights(CELLS, CELLS), b.bias(CELLS), state
    model, inputs = b.finished("RNN", *operands, activation="TANH")
    start, cell = model.main.nodes
    start = replace(start, outputs=(state.index,))
    assert_agree(model.with_subgraph(0, replace(model.main, nodes=(start, cell))), inputs, calls=3)
