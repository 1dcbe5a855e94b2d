"""Builds the example models, most with one fault: python examples/build.py"""

from dataclasses import replace
from pathlib import Path

import numpy as np
from PIL import Image

import reflite
from reflite import Model, ModelBuilder
from reflite.model.build import GraphBuilder, Ref
from reflite.model.graph import Signature


def weights(*shape: int) -> np.ndarray:
    """Small values that look random, and are the same under every NumPy."""
    steps = np.arange(np.prod(shape)) * 37 % 101
    return ((steps - 50) / 256).astype(np.float32).reshape(shape)


def int64_pad() -> Model:
    """Runtimes up to 2.13 misread the paddings, and RESHAPE gets the blame."""
    b = ModelBuilder()
    padded = b.op("PAD", b.input("image", [1, 30, 46, 8]), np.array([[0, 0], [1, 1], [1, 1], [0, 0]], np.int64))
    channels_first = b.op("TRANSPOSE", padded, [0, 3, 1, 2])
    return b.build(b.op("RESHAPE", channels_first, [1, 8, 32 * 48], name="rows"))


def int64_pad_concat() -> Model:
    """The same misread pads nothing at all, and CONCATENATION gets the blame."""
    b = ModelBuilder()
    x = b.input("features", [1, 2, 12, 12])
    padded = b.op("PADV2", x, np.array([[0, 0], [0, 0], [1, 1], [1, 1]], np.int64), -np.inf)
    window = {"filter_height": 3, "filter_width": 3, "padding": "VALID"}
    pooled = b.op("MAX_POOL_2D", b.op("TRANSPOSE", padded, [0, 2, 3, 1]), **window)
    return b.build(b.op("CONCATENATION", x, b.op("TRANSPOSE", pooled, [0, 3, 1, 2]), axis=1, name="joined"))


def dilated_conv() -> Model:
    """With an open batch size, the converter leaves a dilated convolution as three ops."""
    b = ModelBuilder()
    split = b.op("SPACE_TO_BATCH_ND", b.input("image", [None, 12, 12, 4]), [2, 2], [[2, 2], [2, 2]])
    convolved = b.op("CONV_2D", split, weights(4, 3, 3, 4), np.zeros(4, np.float32), padding="VALID")
    merged = b.op("BATCH_TO_SPACE_ND", convolved, [2, 2], [[0, 0], [0, 0]])
    return b.build(b.op("ADD", merged, weights(4), activation="RELU", name="features"))


def wide_bias() -> Model:
    """A folded [1, 1] scalar has left the bias with rank 2."""
    b = ModelBuilder()
    return b.build(b.op("FULLY_CONNECTED", b.input("x", [1, 8]), weights(5, 8), weights(1, 5), name="scores"))


def sound() -> Model:
    """Nothing is wrong with it, whatever mixed_build.log says."""
    b = ModelBuilder()
    features = b.op("CONV_2D", b.input("image", [1, 8, 8, 3]), weights(4, 3, 3, 3), weights(4), activation="RELU6")
    pooled = b.op("MEAN", features, [1, 2])
    return b.build(b.op("SOFTMAX", b.op("FULLY_CONNECTED", pooled, weights(3, 4), weights(3)), name="scores"))


def classifier() -> Model:
    """A sound model for pixels of 0..255, which it scales itself. logcat.txt has what an app made of scene.png."""
    b = ModelBuilder()
    scaled = b.op("SUB", b.op("MUL", b.input("image", [1, 24, 24, 3]), 1 / 127.5), 1.0)
    window = {"stride_h": 4, "stride_w": 4, "activation": "RELU"}
    features = b.op("RESHAPE", b.op("CONV_2D", scaled, 4 * weights(4, 4, 4, 3), weights(4), **window), [1, 144])
    return b.build(b.op("SOFTMAX", b.op("FULLY_CONNECTED", features, weights(6, 144), weights(6)), name="scores"))


def scene() -> np.ndarray:
    """A sun over a slope."""
    y, x = np.mgrid[:48, :64]
    pixels = np.stack([60 + 2 * y, 120 + 2 * y, 255 - x], -1)
    pixels[(x - 46) ** 2 + (y - 12) ** 2 < 64] = 255, 210, 40
    pixels[y > 26 + x // 4] = 30, 110, 20
    return pixels.astype(np.uint8)


def logcat() -> str:
    """The app swaps red and blue, and divides the pixels by 255."""
    pixels = np.asarray(Image.fromarray(scene()).resize((24, 24), Image.Resampling.NEAREST), np.float32)
    (scores,) = reflite.run(classifier(), pixels[None, :, :, ::-1] / 255)
    return f"D/Classifier( 4711): scores = [{', '.join(f'{score:.5f}' for score in scores[0])}]\n"


def float16_overflow() -> Model:
    """The sum of squares passes 65504, so in float16 the norm's output is clean zeros."""
    b = ModelBuilder()
    x = b.op("MUL", b.input("x", [1, 4, 4, 16]), 400.0)
    variance = b.op("MEAN", b.op("SQUARE", x), [3], keep_dims=True)
    return b.build(b.op("MUL", x, b.op("RSQRT", b.op("ADD", variance, 1e-3)), name="normalized"))


def tiny_llm() -> Model:
    """A sound one-layer decoder with a KV cache of 16 places. `prefill` takes four tokens, and `decode` takes one."""
    b = ModelBuilder()
    decode = b.subgraph("decode")
    decode.returns(*_decoder(decode, 1))
    model = b.build(*_decoder(b, 4))
    signatures = (
        Signature(
            key, number, *(tuple((graph.tensors[t].name, t) for t in side) for side in (graph.inputs, graph.outputs))
        )
        for number, (key, graph) in enumerate(zip(("prefill", "decode"), model.subgraphs, strict=True))
    )
    return replace(model, signatures=tuple(signatures))


def _decoder(b: GraphBuilder, length: int, vocabulary: int = 32, width: int = 8, places: int = 16) -> list[Ref]:
    def dense(x: Ref, name: str, rows: int = width, turn: int = 0, **options: str) -> Ref:
        return b.op("FULLY_CONNECTED", x, 4 * np.roll(weights(rows, width), turn), None, name=name, **options)

    tokens, positions = b.input("tokens", [length], np.int32), b.input("input_pos", [length], np.int32)
    caches = {name: b.input(name, [places, width]) for name in ("k_cache", "v_cache")}
    words = b.op("GATHER", 4 * weights(vocabulary, width), tokens, name="embed/tokens/Gather")
    x = b.op("ADD", words, b.op("GATHER", weights(places, width), positions, name="embed/positions/Gather"))
    start = b.op("PAD", b.op("SLICE", positions, [0], [1]), [[0, 1]])
    keys, values = (
        b.op(
            "DYNAMIC_UPDATE_SLICE", cache, dense(x, f"block/0/attention/{name[0]}/MatMul", turn=turn), start, name=name
        )
        for turn, (name, cache) in enumerate(caches.items(), 1)
    )
    scores = b.op("BATCH_MATMUL", dense(x, "block/0/attention/q/MatMul"), keys, adj_y=True)
    seen = b.op("LESS_EQUAL", list(range(places)), b.op("RESHAPE", positions, [length, 1]), dtype=bool)
    masked = b.op("SELECT_V2", seen, scores, -100.0, dtype=np.float32)
    shares = b.op("SOFTMAX", masked, name="block/0/attention/softmax/Softmax")
    x = b.op("ADD", x, dense(b.op("BATCH_MATMUL", shares, values), "block/0/attention/out/MatMul", turn=3))
    x = b.op("ADD", x, dense(x, "block/0/mlp/MatMul", turn=4, activation="RELU"))
    return [dense(x, "logits", vocabulary, turn=5), keys, values]


EXAMPLES = (int64_pad, int64_pad_concat, dilated_conv, wide_bias, sound, classifier, float16_overflow, tiny_llm)

if __name__ == "__main__":
    for example in EXAMPLES:
        reflite.save(example(), Path(__file__).with_name(f"{example.__name__}.tflite"))
    Image.fromarray(scene()).save(Path(__file__).with_name("scene.png"))
    Path(__file__).with_name("logcat.txt").write_text(logcat(), encoding="utf-8")
