"""Networks of the shapes and sizes that people ship, with random weights, and what `check` costs on them."""

import time
from pathlib import Path

import numpy as np
from ai_edge_litert.interpreter import Interpreter

from bench.processes import REFLITE, cost_of
from reflite import Model, ModelBuilder, save
from reflite.inputs.feed import feed_for
from reflite.model.build import Ref


def resnet18() -> Model:
    rng, b = np.random.default_rng(0), ModelBuilder()

    def convolution(x: Ref, size: int, channels: int, stride: int = 1, activation: str = "NONE") -> Ref:
        shape = channels, size, size, x.spec.shape[-1]
        weights = rng.normal(0, np.prod(shape[1:]) ** -0.5, shape).astype(np.float32)
        window = {"padding": "SAME", "stride_h": stride, "stride_w": stride}
        return b.op("CONV_2D", x, weights, np.zeros(channels, np.float32), activation=activation, **window)

    x = convolution(b.input("image", [1, 224, 224, 3]), 7, 64, 2, "RELU")
    x = b.op("MAX_POOL_2D", x, filter_height=3, filter_width=3, stride_h=2, stride_w=2, padding="SAME")
    for channels, stride in ((64, 1), (64, 1), (128, 2), (128, 1), (256, 2), (256, 1), (512, 2), (512, 1)):
        branch = convolution(convolution(x, 3, channels, stride, "RELU"), 3, channels)
        x = b.op("ADD", branch, convolution(x, 1, channels, 2) if stride == 2 else x, activation="RELU")
    head = rng.normal(0, 512**-0.5, (1000, 512)).astype(np.float32)
    return b.build(b.op("FULLY_CONNECTED", b.op("MEAN", x, [1, 2]), head, None))


def transformer(layers: int, width: int, tokens: int, outputs: int) -> Model:
    """Pre-norm blocks in float32, as in DINOv2 and GPT-2, from the embeddings on."""
    rng, b, heads = np.random.default_rng(0), ModelBuilder(), width // 64

    def dense(x: Ref, units: int) -> Ref:
        terms = x.spec.shape[-1]
        weights = rng.standard_normal((units, terms), np.float32) * np.float32(terms**-0.5)
        return b.op("FULLY_CONNECTED", x, weights, None, keep_num_dims=True)

    def normalized(x: Ref) -> Ref:
        centred = b.op("SUB", x, b.op("MEAN", x, [3], keep_dims=True))
        variance = b.op("MEAN", b.op("MUL", centred, centred), [3], keep_dims=True)
        return b.op("MUL", centred, b.op("RSQRT", b.op("ADD", variance, 1e-4)))

    def by_head(x: Ref) -> Ref:
        return b.op("TRANSPOSE", b.op("RESHAPE", dense(x, width), [1, tokens, heads, 64]), [0, 2, 1, 3])

    x = b.input("embeddings", [1, 1, tokens, width])
    for _ in range(layers):
        y = normalized(x)
        scores = b.op("MUL", b.op("BATCH_MATMUL", by_head(y), by_head(y), adj_y=True), 0.125)
        mixed = b.op("TRANSPOSE", b.op("BATCH_MATMUL", b.op("SOFTMAX", scores, beta=1.0), by_head(y)), [0, 2, 1, 3])
        x = b.op("ADD", x, dense(b.op("RESHAPE", mixed, [1, 1, tokens, width]), width))
        x = b.op("ADD", x, dense(b.op("GELU", dense(normalized(x), 4 * width)), width))
    return b.build(dense(normalized(x), outputs))


MODELS = {
    "ResNet-18": resnet18,
    "DINOv2-small": lambda: transformer(12, 384, 257, 384),
    "distilgpt2": lambda: transformer(6, 768, 32, 50_257),
}


def measure_check(scratch: Path) -> None:
    for name, build in MODELS.items():
        model, path, samples = build(), scratch / "model.tflite", scratch / name
        save(model, path)
        samples.mkdir()
        for number, call in enumerate(feed_for(model).calls(0, 12)):
            np.save(samples / f"{number}.npy", call.arrays[0])
        inference = _seconds_of_an_inference(path)
        one, twelve = (cost_of([*REFLITE, "check", path, "--samples", each]) for each in (samples / "0.npy", samples))
        ratios = f"{one.processor_seconds / inference:6.0f}{twelve.processor_seconds / inference:6.0f}"
        print(f"{name:14}{inference * 1e3:6.0f} ms{ratios}{twelve.private_mb:8.0f} MB", flush=True)


def _seconds_of_an_inference(path: Path) -> float:
    interpreter, times = Interpreter(str(path), num_threads=1), []
    interpreter.allocate_tensors()
    for _ in range(5):
        start = time.process_time()
        interpreter.invoke()
        times.append(time.process_time() - start)
    return min(times)
