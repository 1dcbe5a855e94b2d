"""The expected answer, and how it relates to the model's. The truths here are NumPy's."""

import importlib.util

import numpy as np
import pytest

import reflite
from reflite.compare.relations import applied, axis_orders, relations, scaling
from tests.support import Q, draw

X = draw([1, 4, 4])


def model_of(*ops):
    b = reflite.ModelBuilder()
    x = b.input("x", X.shape)
    return b.build(*(b.op(op, x) for op in ops))


def against(tmp_path, model, *values, inputs=X):
    np.savez(tmp_path / "wanted.npz", *(value.astype(np.float32) for value in values))
    return reflite.diff(model, inputs, against=tmp_path / "wanted.npz")


def test_an_npy_file_is_the_output_that_it_fits(tmp_path):
    np.save(tmp_path / "y.npy", np.cos(X))
    assert reflite.diff(model_of("COS"), X, against=tmp_path / "y.npy").result == "right"
    assert reflite.diff(model_of("SIN", "COS"), X, against=tmp_path / "y.npy").agrees
    assert reflite.diff(model_of("SIN"), X, against=tmp_path / "y.npy").result == "wrong"


Y = np.sin(X)


@pytest.mark.parametrize(
    ("op", "wanted", "words"),
    [
        ("SIN", np.exp(Y) / np.exp(Y).sum(1, keepdims=True), "after a softmax over axis 1"),
        ("SIN", Y * 320, "times 320."),
        ("SIN", Y * 127.5 + 127.5, "times 127.5 plus 127.5"),
        ("SIN", Y.transpose(0, 2, 1), "permutation [0, 2, 1]"),
        ("SIN", 3 * Y.transpose(0, 2, 1), "[0, 2, 1], and then times 3"),
        ("LOGISTIC", X * 1, "does more"),
    ],
)
def test_the_relation_is_named_and_no_node_is_blamed(tmp_path, op, wanted, words):
    result = against(tmp_path, model_of(op), wanted)
    assert result.result == "wrong" and result.first_divergence.node is None
    assert words in result.first_divergence.message


def test_an_unrelated_answer_has_no_relation(tmp_path):
    first = against(tmp_path, model_of("SIN"), np.cos(7 * X)).first_divergence
    assert (first.kind, first.node) == ("value", 0)


def test_outputs_in_another_order(tmp_path):
    first = against(tmp_path, model_of("SIN", "COS"), np.cos(X), Y).first_divergence
    assert first.node is None and "output 0 is its 'arr_1'" in first.message


def test_a_flatten_in_the_other_order_is_found_from_the_outputs_alone(tmp_path):
    b, weights = reflite.ModelBuilder(), draw([5, 16])
    flat = b.op("RESHAPE", b.op("SIN", b.input("x", X.shape)), [1, 16])
    model = b.build(b.op("FULLY_CONNECTED", flat, weights, None))
    first = against(tmp_path, model, Y.transpose(0, 2, 1).reshape(1, 16) @ weights.T).first_divergence
    assert (first.op, first.kind) == ("RESHAPE", "relation")


def test_the_search_gives_only_the_shortest_relations():
    families = [axis_orders(X.shape), [scaling(1), scaling(2), scaling(255)]]
    for wanted, names in ((2 * X, ["scale:2,0"]), (255 * X.transpose(0, 2, 1), ["axes:0,2,1", "scale:255,0"])):
        (found,) = relations(families, lambda each, y=wanted: np.allclose(applied(each, X).ravel(), y.ravel()))
        assert [transform.name for transform in found] == names


@pytest.mark.parametrize(("scale", "node"), [(0.007, None), (0.7, 0)])
def test_against_the_float_original_the_outputs_decide(scale, node):
    b, x = reflite.ModelBuilder(), np.linspace(-1, 1, 64, dtype=np.float32)[None] ** 3
    rounded = b.op("QUANTIZE", b.input("x", x.shape), dtype=np.int8, quant=Q(scale))
    model = b.build(b.op("DEQUANTIZE", rounded, dtype=np.float32))
    b = reflite.ModelBuilder()
    original = b.build(b.op("MUL", b.input("x", x.shape), 1.0))
    first = reflite.diff(model, x, against=original, tolerance=0.12).first_divergence
    assert first is None if node is None else node in (*first.span, first.node - 1)


@pytest.mark.skipif(not importlib.util.find_spec("tensorflow"), reason="TensorFlow is not installed")
def test_tensorflow_sources(tmp_path):
    import keras

    source = keras.Sequential([keras.Input(X.shape[1:]), keras.layers.Activation("tanh")])
    source.save(tmp_path / "m.keras")
    source.export(tmp_path / "saved")
    for path in (tmp_path / "m.keras", tmp_path / "saved"):
        assert reflite.diff(model_of("TANH"), X, against=path).agrees
        assert not reflite.diff(model_of("COS"), X, against=path).agrees
