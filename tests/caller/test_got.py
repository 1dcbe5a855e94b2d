"""An app is written out here by hand, on the official runtime, and `explain` must name what it did."""

import numpy as np
import pytest
from PIL import Image

import reflite
from examples.build import classifier, scene, weights
from reflite.caller.got import read_got
from tests.support import Q


def outputs(model, *inputs):
    from ai_edge_litert.interpreter import Interpreter

    app = Interpreter(model_content=bytes(reflite.to_bytes(model)))
    app.allocate_tensors()
    for slot, value in zip(app.get_input_details(), inputs, strict=True):
        app.set_tensor(slot["index"], np.ascontiguousarray(value).reshape(slot["shape"]))
    app.invoke()
    return app.get_tensor(app.get_output_details()[0]["index"])


def verdict(model, inputs, got, **options):
    return next(f for f in reflite.explain(model, inputs, got=got, **options).findings if f.code == "caller")


@pytest.fixture
def photo(tmp_path):
    Image.fromarray(scene()).save(tmp_path / "scene.png")
    return tmp_path / "scene.png"


APPS = {
    (): lambda x: x,
    ("bgr",): lambda x: x[..., ::-1],
    ("layout",): lambda x: x.transpose(2, 0, 1),
    ("rotated",): lambda x: np.rot90(x, -1),
    ("signed-bytes",): lambda x: x.astype(np.uint8).view(np.int8).astype("f"),
    ("range:-128..127",): lambda x: x - 127.5,
    ("bgr", "range:0..1"): lambda x: x[..., ::-1] / 255,
}


@pytest.mark.parametrize("mistakes", APPS)
@pytest.mark.parametrize("resize", [Image.Resampling.NEAREST, Image.Resampling.HAMMING])
def test_the_mistakes_are_named_whatever_the_filter(photo, mistakes, resize):
    pixels = np.asarray(Image.open(photo).resize((24, 24), resize), np.float32)
    got = outputs(classifier(), APPS[mistakes](pixels))
    found = verdict(classifier(), photo, f"I/App( 12): {got[0, :5].tolist()}", normalize="0..255")
    if (mistakes, resize) == (("signed-bytes",), Image.Resampling.HAMMING):
        # A pixel near 128 jumps by 255 under a filter that reflite lacks, so it can only give the nearest.
        assert not found.mistakes and "nearest" in found.cause and "signed bytes" in found.cause
    else:
        assert found.mistakes == mistakes
    assert found.severity == ("error" if mistakes else "note")


def test_numbers_of_another_photo_are_blamed_on_no_mistake(photo):
    got = outputs(classifier(), np.random.default_rng(0).uniform(0, 255, (24, 24, 3)).astype("f"))
    found = verdict(classifier(), photo, got, normalize="0..255")
    assert (found.severity, found.mistakes) == ("error", ())


def test_zeros_do_not_clear_the_inputs(photo):
    found = verdict(classifier(), photo, "[0, 0, 0]", normalize="0..255")
    assert found.mistakes == ("output:empty",) and "rightly" not in found.title


def test_swapped_inputs_and_a_second_softmax():
    b = reflite.ModelBuilder()
    difference = b.op("SUB", b.input("a", [1, 8]), b.input("b", [1, 8]))
    model = b.build(b.op("SOFTMAX", b.op("FULLY_CONNECTED", difference, 8 * weights(6, 8), None)))
    first, second = np.random.default_rng(0).normal(size=(2, 1, 8)).astype("f")
    assert verdict(model, [first, second], outputs(model, second, first)).mistakes == ("swapped-inputs",)
    twice = np.exp(outputs(model, first, second))
    assert verdict(model, [first, second], twice / twice.sum()).mistakes == ("softmax:1",)


def test_values_that_are_cast_and_not_quantized():
    b = reflite.ModelBuilder()
    x = b.op("DEQUANTIZE", b.input("x", [1, 8], np.int8, quant=Q(0.05, 3)), dtype=np.float32)
    model, real = b.build(b.op("TANH", x)), np.linspace(-4.5, 4.5, 8, dtype="f")[None]
    assert verdict(model, real, outputs(model, real.astype(np.int8))).mistakes == ("not-quantized",)


@pytest.mark.parametrize(
    ("text", "values", "places"),
    [
        ("06-02 09:30:11.317 12 13 D Net: shape [1, 3] out [[0.5, -1.0E-4, 2]]", [0.5, -1e-4, 2], [0, 1, 2]),
        ("[0.25 0.5\n 0.75 ... 0.1]", [0.25, 0.5, 0.75], [0, 1, 2]),
        ("out[7] = 0.5\r\nout[2] = 0.25", [0.5, 0.25], [7, 2]),
        ("cat: 0,25\ndog: 0,5\n", [0.25, 0.5], [0, 1]),
        ("10:14:02.118 -> 0.25, 0.5", [0.25, 0.5], [0, 1]),
        ("input [1, 224, 224, 3]\n[0.25, 0.5] (12 ms)", [0.25, 0.5], [0, 1]),
        ("[2026-01-31 11:07:14.123] [info] [3, \u22127]", [3, -7], [0, 1]),
        ("2026-01-31 11:07:14,123 INFO app.py:42 scores 0.25 0.5\nfound 2 things", [0.25, 0.5], [0, 1]),
        ("tf.Tensor([[0.25 0.5]], shape=(1, 1, 2))", [0.25, 0.5], [0, 1]),
        ("[np.float32(0.25), np.float32(0.5)]", [0.25, 0.5], [0, 1]),
        ("I (310) main: out[0][3] = 25, out[0][7] = 50", [25, 50], [3, 7]),
        ("{'cat': 25.0%, 'dog': 50.0%}", [0.25, 0.5], [0, 1]),
        ("[(281, 0.5), (7, 0.25)]", [0.5, 0.25], [281, 7]),
        ("0.5: 653 military uniform\n0.25: 907 Windsor tie", [0.5, 0.25], [653, 907]),
        ("[1, 2, 3]", [1, 2, 3], [0, 1, 2]),
    ],
)
def test_numbers_as_logs_print_them(text, values, places):
    got = read_got(text)
    assert (got.values.tolist(), got.places.tolist()) == (values, places)


def test_what_cannot_be_replayed_is_refused(photo):
    for inputs, got, words in (
        (None, "[1, 2]", "--input"),
        (photo, "none", "no numbers"),
        (photo, np.ones(7), "over 6"),
    ):
        with pytest.raises(reflite.UsageError, match=words):
            reflite.explain(classifier(), inputs, got=got, normalize="0..255")


def test_a_sound_app_is_not_accused_for_how_it_prints_or_resizes(photo):
    got = outputs(classifier(), np.asarray(Image.open(photo).resize((24, 24), Image.Resampling.LANCZOS), "f"))[0]
    best = np.sort(got)[::-1]
    for text in (str(got), f"cat: {best[0]:.5f}\ndog: {best[1]:.5f}"):
        assert "rightly" in verdict(classifier(), photo, text, normalize="0..255").title


def test_scores_that_print_as_zero_are_no_empty_buffer():
    b = reflite.ModelBuilder()
    model, x = b.build(b.op("SOFTMAX", b.input("x", [1, 4]))), np.float32([[0, 0, 0, 20]])
    found = reflite.explain(model, x, got="[0.0000, 0.0000, 0.0000]")
    assert (found.result, found.faults) == ("unknown", ())


def test_one_number_near_a_mistake_does_not_name_it(photo):
    pixels = np.asarray(Image.open(photo).resize((24, 24), Image.Resampling.BILINEAR), "f")
    got = outputs(classifier(), pixels[..., ::-1])[0]
    found = reflite.explain(
        classifier(), photo, got=f"out[{got.argmax()}] = {got.max() - 1e-3:.7f}", normalize="0..255"
    )
    assert found.result != "right" and not any(each.mistakes for each in found.findings)


def test_saturated_scores_clear_an_app_only_with_a_doubt():
    b = reflite.ModelBuilder()
    model, x = b.build(b.op("SOFTMAX", b.input("x", [1, 8]))), np.float32([[0, 0, 0, 0, 0, 0, 200, 195]])
    assert "cannot be ruled out" in verdict(model, x, outputs(model, x)).cause
