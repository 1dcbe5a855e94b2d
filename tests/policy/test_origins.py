"""What the graph says of an output: whether it is logits, joined, rounded, chosen, or a small sum."""

import numpy as np
import pytest
from pytest import approx

from reflite.measure import origins
from reflite.measure.terms import small_sums, usual_size
from reflite.model.build import ModelBuilder
from reflite.policy.roundings import rounded_tensors
from reflite.runtime.program import Program
from tests.diagnose.faults import chain, node
from tests.support import Q

F = np.float32
ABS, TANH = node("ABS"), node("TANH")
QUANTIZE, DEQUANTIZE = node("QUANTIZE", dtype=np.int8, quant=Q(0.5)), node("DEQUANTIZE", dtype=F)
ARG_MAX = node("ARG_MAX", 1, dtype=np.int32, output_type=np.int32)


def dense(units=4, **options):
    return node("FULLY_CONNECTED", np.ones((units, 4), F), None, **options)


def at_the_end(*layers, shape=(2, 4), **options):
    model = chain(shape, *layers, **options)
    return Program(model).plan(), model.main.outputs[0]


@pytest.mark.parametrize(
    ("layers", "expected"),
    [
        ([dense()], True),
        ([node("BATCH_MATMUL", np.ones((4, 4), F))], True),
        ([node("RESHAPE", [1, 1, 2, 4]), node("CONV_2D", np.ones((4, 1, 1, 4), F), np.ones(4, F))], True),
        ([dense(), node("ADD", 1.0), QUANTIZE, DEQUANTIZE, node("EXPAND_DIMS", 0), node("SQUEEZE")], True),
        ([dense(), node("RESHAPE", [1, 2, 4])], True),
        ([dense(), node("RESHAPE", [2, 2, 2])], False),
        ([dense(activation="RELU")], False),
        ([dense(), node("MUL", 2.0)], False),
        ([dense(), lambda b, x: b.op("ADD", x, x)], False),
        ([node("RESHAPE", [2, 4])], False),
        ([node("RESHAPE", [2, 4]), node("SUM", 0, keep_dims=True), dense(1), node("SQUEEZE")], False),
    ],
)
def test_logits_come_straight_from_a_linear_layer(layers, expected):
    assert origins.are_logits(*at_the_end(*layers)) is expected


def test_a_dequantized_output_keeps_its_steps():
    for layers in [QUANTIZE], [QUANTIZE, DEQUANTIZE]:
        assert origins.last_quantization(*at_the_end(*layers)).scales.tolist() == [0.5]
    for layers in [], [QUANTIZE, DEQUANTIZE, ABS], [QUANTIZE, ARG_MAX], [node("ABS", quant=Q(0.5))]:
        assert origins.last_quantization(*at_the_end(*layers)) is None
    assert origins.last_quantization(*at_the_end(DEQUANTIZE, dtype=np.float16, quant=Q(0.5))) is None


def twice(op, axis, **options):
    return lambda b, x: b.op(op, x, x, axis=axis, **options)


@pytest.mark.parametrize(
    ("layers", "parts"),
    [
        ([twice("CONCATENATION", 1)], [[0, 0, 1, 1]]),
        ([twice("PACK", 2, values_count=2)], [[[0, 1], [0, 1]]]),
        ([twice("CONCATENATION", 1), twice("CONCATENATION", 0)], [[0, 0, 1, 1], [2, 2, 3, 3]]),
        ([twice("CONCATENATION", 0), node("TRANSPOSE", [1, 0]), node("RESHAPE", [4])], [0, 1, 0, 1]),
        ([node("TRANSPOSE", [1, 0])], None),
        ([twice("CONCATENATION", 0), node("MUL", 2.0)], None),
        ([twice("CONCATENATION", 0), lambda b, x: b.op("TRANSPOSE", x, b.input("p", [2], "i4"), shape=[2, 2])], None),
        ([], None),
    ],
)
def test_each_value_is_traced_to_its_part(layers, parts):
    found = origins.joined_parts(*at_the_end(*layers, shape=[1, 2]))
    assert (None if found is None else found.tolist()) == parts


@pytest.mark.parametrize(
    ("layer", "is_a_choice"),
    [(node(op, 1.0, dtype=bool), True) for op in ("GREATER", "GREATER_EQUAL", "LESS", "LESS_EQUAL")]
    + [(node(op), True) for op in ("SIGN", "ROUND", "FLOOR", "CEIL")]
    + [(node("CAST", dtype=dtype), dtype != "f2") for dtype in ("i4", "u1", "?", "f2")]
    + [(ARG_MAX, True), (node("ARG_MIN", 1, dtype=np.int32, output_type=np.int32), True), (ABS, False)],
)
def test_a_choice_is_made_from_its_computed_real_operands(layer, is_a_choice):
    assert origins.operands_of_choices(at_the_end(layer)[0]) == ({0} if is_a_choice else set())


def test_quantized_scores_have_ties_and_plain_integers_have_none():
    plans = [at_the_end(ARG_MAX, dtype=np.int8, quant=quant)[0] for quant in (Q(0.5), None)]
    assert [origins.operands_of_choices(plan) for plan in plans] == [{0}, set()]


def top_two(b, x):
    return b.ops("TOPK_V2", x, 2, outputs=[x.spec.like(None), x.spec.like(None, np.dtype(np.int32))])


def test_the_axis_of_a_ranking():
    def by_an_input(b, x):
        return b.op("ARG_MAX", x, b.input("axis", [], np.int32), dtype=np.int32, output_type=np.int32, shape=[2])

    layers = ARG_MAX, top_two, node("SUM", 1), by_an_input
    assert [origins.ranked_axis(at_the_end(each)[0], 0) for each in layers] == [1, -1, None, None]


def test_what_lies_before_and_after_choices():
    b = ModelBuilder()
    scores, plain = b.op("ABS", x := b.input("x", [2, 4])), b.op("NEG", x)
    best = top_two(b, scores)[0]
    index, floor = ARG_MAX(b, later := b.op("ABS", best)), b.op("FLOOR", x)
    plan = Program(b.build(plain, later, index, floor)).plan()
    assert origins.before_selections(plan) == [plain.index, floor.index, scores.index]
    assert origins.before_any_choice(plan) == {x.index, scores.index, plain.index}
    assert origins.after_readers(plan, [best.index]) == {best.index, later.index, index.index}


@pytest.mark.parametrize(
    ("layers", "most"),
    [
        ([dense(7)], np.inf),
        ([dense(1), node("ADD", 1.0), TANH], 1),
        ([node("MEAN", 1)], np.inf),
        ([dense(8)], None),
        ([node("SLICE", [0, 0], [0, 4]), node("SUM", 1)], None),
        ([dense(1), ABS], None),
        ([TANH], None),
        ([], None),
    ],
)
def test_a_small_sum_has_under_eight_values(layers, most):
    plan, output = at_the_end(*layers, shape=[1, 4])
    assert {tensor: each.most for tensor, each in small_sums(plan).items()} == ({output: most} if most else {})


@pytest.mark.parametrize(
    ("layer", "x", "size"),
    [
        (node("SUM", 1), [[3, -4], [4, 3]], 5),
        (node("MEAN", 1), [[3, -4], [4, 3]], 2.5),
        (node("SUM", 1), [[]], 0),
        (node("FULLY_CONNECTED", F([[3, 4, 0]] * 2), None), [[1, 1, 9]], 5),
        (node("FULLY_CONNECTED", F([[0.03, 2]] * 3), None), [[100, -2], [100, 2]], 5),
        (node("BATCH_MATMUL", F([[0.03] * 2, [2] * 2])), [[100, -2]] * 2, 5),
        (node("BATCH_MATMUL", F([[0.03, 2]] * 2), adj_x=True, adj_y=True), [[100] * 2, [-2] * 2], 5),
        (node("CONV_2D", np.full((2, 2, 8, 3), 0.5, F), F([0, 0]), padding="VALID"), np.full((1, 2, 8, 3), 3**0.5), 6),
    ],
)
def test_the_usual_size_of_a_sum_is_the_root_of_its_squared_terms(layer, x, size):
    program = Program(chain(F(x).shape, layer))
    ((_, small),), (step,) = small_sums(program.plan()).items(), program.steps(program.start([F(x)]))
    assert usual_size(small.site, step) == approx(size)


def stored_as(dtype, quant=None):
    return lambda b, x: b.op("ADD", x, DEQUANTIZE(b, b.constant(np.ones(4, dtype), quant=quant)))


def called(*layers):
    def call(b, x):
        inner = b.subgraph("inner")
        y = inner.input("y", [2, 4])
        for layer in layers:
            y = layer(inner, y)
        inner.returns(y)
        return b.op("STABLEHLO_COMPOSITE", x, shape=[2, 4], decomposition_subgraph_index=inner.index)

    return call


@pytest.mark.parametrize(
    ("layers", "changed", "is_rounded"),
    [
        ([ABS, QUANTIZE, DEQUANTIZE, ABS], None, True),
        ([ABS, QUANTIZE, DEQUANTIZE, ABS], {0}, True),
        ([ABS, QUANTIZE, DEQUANTIZE, ABS], {2}, True),
        ([ABS, QUANTIZE, DEQUANTIZE, ABS], {3}, False),
        ([node("CAST", dtype=np.float16), node("CAST", dtype=F)], None, True),
        ([node("CAST", dtype=np.int16), node("CAST", dtype=F)], None, False),
        ([node("ABS", quant=Q(0.5))], None, False),
        ([stored_as(np.int8, Q(0.5)), stored_as(np.float16)], None, False),
        (
            [lambda b, x: b.op("FULLY_CONNECTED", b.constant(np.ones((4, 4), "i1"), quant=Q(1)), x, shape=[4, 2])],
            None,
            True,
        ),
        ([node("FULLY_CONNECTED", np.ones((4, 4), np.float16), None, shape=[2, 4])], None, False),
        ([called(ABS, QUANTIZE, DEQUANTIZE)], set(), True),
        ([called(ABS)], None, False),
    ],
)
def test_an_output_is_rounded_if_a_change_reaches_it_through_a_rounding(layers, changed, is_rounded):
    model = chain([2, 4], *layers)
    assert (model.main.outputs[0] in rounded_tensors(model, 0, changed)) is is_rounded


def test_every_operand_and_every_output_is_looked_at():
    b = ModelBuilder()
    x, y = b.input("x", [1, 4]), b.input("y", [1, 4])
    plan = Program(b.build(b.op("LESS", x, y, dtype=bool), total := b.op("SUM", x, 1))).plan()
    assert (origins.operands_of_choices(plan), list(small_sums(plan))) == ({0, 1}, [total.index])
