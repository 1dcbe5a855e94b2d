"""What the file alone shows to be lost, each beside a sound model that looks like it."""

import numpy as np
import pytest

import reflite
from tests.diagnose.faults import chain, node
from tests.diagnose.test_quantization import dequantize, quantize
from tests.support import Q, draw

NOISE = np.random.default_rng(0).normal(size=(16, 64))


def two_inputs(columns):
    b, weights = reflite.ModelBuilder(), draw([3, 12])
    joined = b.op("CONCATENATION", b.input("text", [1, 8]), b.input("speaker", [1, 4]), axis=1)
    return b.build(b.op("FULLY_CONNECTED", joined, weights * (np.arange(12) < columns), None))


def dense(steps):
    def layer(b, x):
        return b.op("FULLY_CONNECTED", x, b.constant(np.rint(steps), np.int8, Q(0.01)), None)

    return chain([1, 64], layer)


def normalized(axes):
    def norm(b, x):
        mean = b.op("MEAN", x, axes, keep_dims=True)
        variance = b.op("MEAN", b.op("SQUARED_DIFFERENCE", x, mean), axes, keep_dims=True)
        return b.op("MUL", b.op("SUB", x, mean), b.op("RSQRT", b.op("ADD", variance, 1e-3)))

    return chain([2, 4, 8], node("FULLY_CONNECTED", draw([8, 8]), None, keep_num_dims=True), norm)


def with_noise(drops):
    def noisy(b, x):
        drawn = b.op("RANDOM_UNIFORM", [1, 8], dtype=np.float32)
        return b.op("SELECT_V2", b.op("GREATER_EQUAL", drawn, 0.5), x, 0.0) if drops else b.op("ADD", x, drawn)

    return chain([1, 8], noisy)


def padded(fill):
    scale = Q(-fill / 250, 122)

    def pad(b, x):
        return b.op("PADV2", x, [[0, 0], [1, 1]], b.constant(-128, np.int8, scale), quant=scale)

    return chain([1, 8], quantize(-fill / 250, 122), pad, dequantize)


PLANTED = [
    (two_inputs(8), two_inputs(9), "ignored-input", "'speaker'"),
    (
        dense(np.where(np.arange(64), NOISE / 2, 127)),
        dense(40 * NOISE * (abs(NOISE) > 1.7)),
        "collapsed-weights",
        "zero",
    ),
    (dense(0 * NOISE), dense(np.sign(NOISE) * (abs(NOISE) > 1)), "collapsed-weights", "all zero"),
    (normalized([0, 1]), normalized([1]), "training-mode", "statistics"),
    (with_noise(drops=True), with_noise(drops=False), "training-mode", "dropout"),
    (padded(-1e4), padded(-80), "fill-sets-scale", "-1e+04 of node 1 (PADV2)"),
]


@pytest.mark.parametrize(("faulty", "sound", "code", "words"), PLANTED, ids=[row[2] for row in PLANTED])
def test_the_loss_is_found_and_its_lookalike_is_not(faulty, sound, code, words):
    (finding,) = (each for each in reflite.explain(faulty, static=True).findings if each.code == code)
    assert words in finding.title
    assert code not in {each.code for each in reflite.explain(sound, static=True).findings}
