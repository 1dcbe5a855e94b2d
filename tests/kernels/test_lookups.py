"""Lookups, grouping, detection, spectra, text and the random ops, against the official kernels."""

from dataclasses import replace

import numpy as np
import pytest

from reflite.kernels import dtypes as t
from reflite.kernels.spec import Spec
from reflite.model.build import ModelBuilder
from tests.kernels.structural import (
    assert_agree,
    assert_node_agrees,
    assert_same_verdict,
    built,
    each_type,
    fed,
    name_of,
    node,
    outputs,
    refusal,
    values,
)
from tests.support import Const, Fed, Q, draw, run_ours

SEGMENT_OPS = [f"UNSORTED_SEGMENT_{name}" for name in ("SUM", "PROD", "MAX", "MIN")]
MEL = {
    "lower_frequency_limit": 20,
    "upper_frequency_limit": 7600,
    "filterbank_channel_count": 40,
    "dct_coefficient_count": 13,
}
PARTS = {t.COMPLEX128: t.FLOAT64}

TYPED = {
    "EMBEDDING_LOOKUP": lambda d: node("EMBEDDING_LOOKUP", [2, 0, 2], fed([3, 2, 2], d), dtype=d),
    "HASHTABLE_LOOKUP": lambda d: node(
        "HASHTABLE_LOOKUP", [7, -3, 5, 9], [-3, 0, 7], fed([3], d), outputs=outputs(d, t.UINT8)
    ),
    "TOPK_V2": lambda d: node("TOPK_V2", Fed(np.tile(values([2, 4], d), 2)), 5, outputs=outputs(d, t.INT32)),
    "UNIQUE": lambda d: node("UNIQUE", Fed(values([4], d)[[2, 0, 2, 3, 0, 1]]), outputs=outputs(d, t.INT32)),
    "BUCKETIZE": lambda d: node("BUCKETIZE", fed([4, 5], d), boundaries=[-50.0, 0.0, 0.5, 30.0]),
    "SEGMENT_SUM": lambda d: node("SEGMENT_SUM", fed([4, 2], d), [0, 0, 1, 2]),
    **{op: lambda d, op=op: node(op, fed([2, 2, 3], d), [[2, -1], [0, 2]], 4) for op in SEGMENT_OPS},
    **{
        op: lambda d, op=op: node(op, fed([2, 3], d), dtype=PARTS.get(d, t.FLOAT32))
        for op in ("REAL", "IMAG", "COMPLEX_ABS")
    },
    "RFFT2D": lambda d: node("RFFT2D", fed([2, 5, 6], d), [4, 8]),
    "LSH_PROJECTION": lambda d: node("LSH_PROJECTION", values([4, 6]), fed([5, 2], d), type="DENSE"),
}


def sparse_lookup(combiner):
    coordinates = [[0, 0, 0], [0, 0, 1], [1, 0, 0], [1, 1, 0], [1, 1, 1]]
    operands = [1, 3, 0, 2, 2], coordinates, [2, 2, 2], [1.0, 2.0, 0.5, 4.0, 3.0], fed([4, 2, 3])
    return node("EMBEDDING_LOOKUP_SPARSE", *operands, combiner=combiner, dtype=np.float32)


def table(dtype, quant, out=np.float32):
    return node("EMBEDDING_LOOKUP", Fed([3, 0, 1]), Const(values([4, 8], dtype), quant), dtype=out)


def suppression(seed, iou, sigma=None):
    """Scores in a few steps, so that many are tied."""
    boxes, scores = Fed(draw([60, 4], seed=seed)), Fed(draw([60], np.int32, 0, 9, seed).astype(np.float32) / 9)
    if sigma is None:
        return node("NON_MAX_SUPPRESSION_V4", boxes, scores, 40, iou, 0.2, outputs=outputs("i", "i"))
    return node("NON_MAX_SUPPRESSION_V5", boxes, scores, 40, iou, 0.2, sigma, outputs=outputs("i", "f", "i"))


def detection(dtype=t.FLOAT32, **changes):
    options = {"max_detections": 5, "max_classes_per_detection": 1, "num_classes": 3, "nms_score_threshold": 0.1}
    options |= {"nms_iou_threshold": 0.4, "y_scale": 10.0, "x_scale": 9.0, "h_scale": 5.0, "w_scale": 4.0}
    encodings, scores = (fed([1, 50, 4], dtype, seed, Q(0.01, 100) if dtype == t.UINT8 else None) for seed in (0, 1))
    anchors = Const(abs(values([50, 4], dtype)), Q(1 / 255) if dtype == t.UINT8 else None)
    results = outputs(*"ffff")
    return node(
        "TFLite_Detection_PostProcess", encodings, scores, anchors, outputs=results, custom_options=options | changes
    )


NODES = [
    *(make(t.FLOAT32) for op, make in TYPED.items() if op not in ("REAL", "IMAG", "COMPLEX_ABS")),
    *map(sparse_lookup, ["SUM", "MEAN", "SQRTN"]),
    *(table(dtype, Q(0.25)) for dtype in (t.INT8, t.UINT8, t.INT4, t.INT2)),
    table(t.INT8, Q([0.1, 0.2, 0.3, 0.4])),
    table(t.INT4, Q([0.1, 0.2, 0.3, 0.4]), np.float16),
    node("TOPK_V2", Fed([1.0, np.nan, 3.0, -np.inf]), np.int16(4), outputs=outputs("f", t.INT16)),
    node("TOPK_V2", fed([2, 3]), 0, outputs=outputs("f", "i")),
    node("UNIQUE", [4, 4, 1], idx_out_type=np.int64, outputs=outputs("i", t.INT64)),
    node("RFFT2D", fed([1, 7]), [1, 4]),
    *(
        node(
            "AudioSpectrogram",
            fed([length, 2]),
            custom_options={"window_size": 12, "stride": 5, "magnitude_squared": squared},
        )
        for length, squared in ((50, True), (12, False), (11, False))
    ),
    node("Mfcc", Fed(abs(values([2, 3, 257]))), 16000, custom_options=MEL),
    *(suppression(seed, iou) for seed in range(3) for iou in (0.1, 0.5, 1.5)),
    *(suppression(seed, iou, sigma) for seed in range(2) for iou in (0.5, 1.0) for sigma in (0.0, 0.4)),
    *(detection(dtype, use_regular_nms=regular) for dtype in (t.FLOAT32, t.UINT8) for regular in (False, True)),
    detection(max_classes_per_detection=2, num_classes=4),
    detection(use_regular_nms=True, detections_per_class=1),
    *(
        node("SKIP_GRAM", [text], ngram_size=3, max_skip_size=skip, include_all_ngrams=every)
        for text in ("the quick\tbrown  fox jumps ", " a b c d")
        for skip, every in ((0, False), (2, True))
    ),
    # Each range of key lengths has its own hash.
    *(
        node("LSH_PROJECTION", values([3, 8]), fed([4, width], t.UINT8), values([4]), type="SPARSE")
        for width in (1, 4, 12, 13, 28, 29, 60, 61, 124, 125, 200)
    ),
]

REFUSALS = [
    (node("EMBEDDING_LOOKUP", [-1], fed([3, 2]), dtype=np.float32), r"id -1 is out of range \[0, 3\)"),
    (table(t.INT8, Q(0.25, 3)), "zero point is 3"),
    (node("TOPK_V2", fed([3]), 4, outputs=outputs("f", "i")), "k is 4"),
    (node("SEGMENT_SUM", fed([3]), [0, 2, 2]), "segment id 2 follows 0"),
    (node("UNSORTED_SEGMENT_SUM", fed([2]), [0, 5], 3), "segment id 5 is out of range"),
    (node("BUCKETIZE", fed([2]), boundaries=[1.0, 0.0]), "not sorted"),
    (node("RFFT2D", fed([4, 4]), [4, 6]), "powers of two"),
    (suppression(0, 0.5, -1.0), "sigma is -1"),
    (detection(num_classes=2), "4 scores for 2 classes"),
    (detection(nms_iou_threshold="high"), "must be a number"),
    (node("RANDOM_UNIFORM", [2, -1], dtype=np.float32), "must not be negative"),
]


# The official EMBEDDING_LOOKUP copies bytes, which garbles strings.
@each_type
@pytest.mark.parametrize("op", TYPED)
def test_takes_the_types_that_the_official_kernel_takes(op, dtype):
    if (op, dtype) == ("EMBEDDING_LOOKUP", t.STRING):
        model, inputs = built(TYPED[op](dtype))
        np.testing.assert_array_equal(run_ours(model, inputs)[0], inputs[0][[2, 0, 2]])
    else:
        assert_same_verdict(TYPED[op](dtype))


@pytest.mark.parametrize("row", NODES, ids=name_of)
def test_agrees_with_the_official_kernel(row):
    assert_node_agrees(row)


@pytest.mark.parametrize(("row", "words"), REFUSALS, ids=name_of)
def test_refusal(row, words):
    refusal(row, words)


def test_hadamard_rotation():
    options = {"hadamard_size": 128, "random_binary_vector": [1]}
    assert_node_agrees(node("aeq.hadamard_rotation", fed([2, 3, 256]), custom_options=options), "builtin")


def test_blockwise_embedding_lookup():
    b = ModelBuilder()
    scales, rows = b.constant(draw([4, 2], np.float16, 0.1, 1)), b.constant(values([4, 8], t.INT4), quant=Q(1))
    details = "BlockwiseQuantization", {"scales": scales.index, "zero_points": -1, "block_size": 4}
    b.tensors[rows.index] = replace(b.tensors[rows.index], quant_details=details)
    (found,) = b.ops("EMBEDDING_LOOKUP", b.input("ids", [3], np.int32), rows, outputs=[Spec(t.FLOAT32).like([3, 8])])
    assert_agree(b.build(found), [np.array([3, 0, 1], np.int32)])


@pytest.mark.parametrize("calls", [1, 3])
@pytest.mark.parametrize(("seed", "seed2"), [(1, 0), (-5, 2**40)])
@pytest.mark.parametrize(
    "row",
    [
        node("RANDOM_UNIFORM", Fed([3, 7]), dtype=np.float32),
        node("RANDOM_STANDARD_NORMAL", [3, 7], dtype=np.float32),
        node("MULTINOMIAL", Fed([[0.5, -np.inf, 1.0], [0.0, 0.1, -1.0]]), 21, dtype=np.int32),
        node("MULTINOMIAL", fed([3, 9]), 5, dtype=np.int64),
    ],
    ids=name_of,
)
def test_a_seeded_stream_is_the_official_one(row, seed, seed2, calls):
    op, operands, options = row
    assert_agree(*built((op, operands, options | {"seed": seed, "seed2": seed2})), calls=calls)


def test_an_unseeded_stream_is_new_each_time():
    model, inputs = built(node("RANDOM_UNIFORM", [16], dtype=np.float32))
    assert not np.array_equal(run_ours(model, inputs)[0], run_ours(model, inputs)[0])
